"""From a profiler's timeline, in whichever format, to the times of each program's kernels."""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tpugraphs.base.errors import InputError
from tpugraphs.data.profiles.profile import KernelTime, Profile, profile_of
from tpugraphs.xla.expressions import parse_expression
from tpugraphs.xla.kernels import CONTROL, Kernel, compiled_schedule, kernel_of
from tpugraphs.xla.origins import Origin
from tpugraphs.xla.program import Op, Program

# Ops that overlap divide that time by weight. One that only waits for its threads weighs 1,
# so that it gets the time when it is alone, and next to none of it beside an op that works.
_BUSY = 200


class Spans:
    """Named stretches of time, in seconds. There may be tens of millions."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._columns = array("i"), array("i"), array("d"), array("d")

    def __len__(self) -> int:
        return len(self._columns[0])

    def add(self, name: str, start: float, seconds: float, run: int = 0) -> None:
        names, runs, starts, durations = self._columns
        names.append(self.numbers.setdefault(name, len(self.numbers)))
        runs.append(run)
        starts.append(start)
        durations.append(seconds)

    def columns(self) -> list[np.ndarray]:
        """Each span's name (as a number), run, start and duration."""
        return [np.asarray(column) for column in self._columns]


def no_device_events() -> InputError:
    return InputError(
        "holds no device events: no XLA op ran while it was recorded. Call the compiled function "
        "inside `jax.profiler.trace`, and wait there with `jax.block_until_ready`."
    )


def timed_op(expression: str, flops: Any, bytes_accessed: Any, source: Any) -> Op | None:
    """Profiles give the work of an op even where they do not show what is inside it."""
    if op := parse_expression(expression):
        op.origin = Origin(str(source or "") or None)
        if b"cost_estimate" not in op.proto.backend_config:
            cost = {"flops": flops or 0, "bytes_accessed": bytes_accessed or 0}
            op.proto.backend_config = json.dumps({"cost_estimate": cost}).encode()
    return op


def tpu_profiles(
    device: str | None,
    modules: Spans,
    ops: Spans,
    program_named: Callable[[str], Program | None],
    op_named: Callable[[str], Op | None],
    known: Collection[str],
) -> dict[str, Profile]:
    """A TPU records each run of a module, and within it each op, named by its HLO expression.

    The profiles go by the modules' names. Those that are `known` from another device are left out.
    """
    if not len(ops):
        raise no_device_events()
    module_names, _, begins, lengths = modules.columns()
    names, _, starts, durations = ops.columns()
    order = np.argsort(begins)
    if not len(order):
        raise InputError("holds ops but no whole run of a program. Record for longer.")
    runs = order[np.maximum(np.searchsorted(begins[order], starts + durations / 2) - 1, 0)]
    is_inside = np.abs(starts + durations / 2 - (begins + lengths / 2)[runs]) <= lengths[runs] / 2
    expressions, profiles = list(ops.numbers), {}
    for module, number in modules.numbers.items():
        if module in known:
            continue
        own = is_inside & (module_names[runs] == number)
        timed, whole_runs = timings_by_name(names[own], runs[own], durations[own])
        parsed = {op: timing for n, timing in timed.items() if (op := op_named(expressions[n]))}
        if not parsed:
            continue
        seconds = float(np.median(lengths[whole_runs]))
        if program := program_named(module):
            named = {op.name: timing for op, timing in parsed.items()}
            profiles[module] = profile_of(program, named, device, seconds, len(whole_runs))
        else:
            name = re.sub(r"\(\d+\)$", "", module)
            timings = kernel_timings(parsed)
            profiles[module] = Profile(name, device, seconds, timings, calls=len(whole_runs))
    if not profiles and not known:
        raise InputError("its ops do not carry their HLO text. Give the .xplane.pb file instead.")
    return profiles


def kernel_timings(timed: Mapping[Op, KernelTime]) -> dict[Kernel, KernelTime]:
    return {kernel_of(op): timing for op, timing in timed.items() if op.opcode not in CONTROL}


def cpu_profile(program: Program, ops: Spans, finishes: Spans) -> Profile:
    """A CPU records ops by name.

    An op that hands its work to other threads ends at its entry in `finishes`. Ops that run at once
    share that time between them, so that the kernels add up to the time that the device was busy.
    """
    names, runs, starts, durations = ops.columns()
    ends = _ends(ops, finishes)
    kernels = {k.op.name: k for k in compiled_schedule(program.entry).walk() if not k.called}
    own = np.array([name in kernels for name in ops.numbers])[names]
    # A loop fusion's caller takes on what the other threads are too busy for, and then waits.
    loops = {name for name, kernel in kernels.items() if kernel.op.proto.fusion_kind == b"kLoop"}
    waits = np.array([1 if name in loops else _BUSY for name in ops.numbers])[names[own]]
    returns = (starts + durations)[own]
    weights = np.append(np.full(len(waits), _BUSY), waits)
    parts = _shared(np.append(starts[own], returns), np.append(returns, ends[own]), weights)
    timed, whole = timings_by_name(names[own], runs[own], parts.reshape(2, -1).sum(axis=0))
    named = {name: timed[number] for name, number in ops.numbers.items() if number in timed}
    seconds = whole_seconds(runs, whole, starts, ends) if timed else None
    return profile_of(program, named, "cpu", seconds, len(whole))


def whole_seconds(
    runs: np.ndarray, whole: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> float:
    """The median, over the `whole` runs, of the time from the first event to the last."""
    first, last = np.full(runs.max() + 1, np.inf), np.full(runs.max() + 1, -np.inf)
    np.minimum.at(first, runs, starts)
    np.maximum.at(last, runs, ends)
    return float(np.median((last - first)[whole]))


def _ends(ops: Spans, finishes: Spans) -> np.ndarray:
    names, _, starts, durations = ops.columns()
    ends = starts + durations
    finished, _, times, _ = finishes.columns()
    own, theirs = _places(names, starts), _places(finished, times)
    for name, number in finishes.numbers.items():
        if name in ops.numbers:
            spans, marks = own[ops.numbers[name]], np.append(times[theirs[number]], np.inf)
            following = marks[np.searchsorted(marks, starts[spans])]
            is_own = following < np.append(starts[spans][1:], np.inf)
            ends[spans] = np.where(is_own, np.maximum(ends[spans], following), ends[spans])
    return ends


def _places(names: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
    """For each name, where its spans are, in order of time."""
    return np.split(np.lexsort((times, names)), np.cumsum(np.bincount(names))[:-1])


def _shared(starts: np.ndarray, ends: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each span's part of the time, which those that run at once divide by their whole weights."""
    times = np.concatenate([starts, ends])
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.concatenate([weights, -weights])[order])
    times[order[1:]] = np.cumsum(np.diff(times[order]) / np.maximum(running[:-1], 1))
    times[order[:1]] = 0
    return weights * (times[len(starts) :] - times[: len(starts)])


def timings_by_name(
    names: np.ndarray, runs: np.ndarray, durations: np.ndarray
) -> tuple[dict[int, KernelTime], np.ndarray]:
    """Each op's median over the runs, and these runs. Those that the recording cut are left out."""
    sizes = np.bincount(runs)
    if not len(whole := np.flatnonzero(sizes)):
        return {}, whole
    whole = whole[sizes[whole] >= np.median(sizes[whole]) * 0.98]
    kept = np.isin(runs, whole)
    pairs, pair = np.unique(names[kept].astype(np.int64) << 32 | runs[kept], return_inverse=True)
    counts = np.bincount(pair)
    means = np.bincount(pair, durations[kept]) / counts
    rows: dict[int, list[int]] = defaultdict(list)
    for row, name in enumerate((pairs >> 32).tolist()):
        rows[name].append(row)
    timings = {
        name: KernelTime(float(counts[own].sum() / len(whole)), float(np.median(means[own])))
        for name, own in rows.items()
    }
    return timings, whole
