"""A GPU's timeline, divided into the calls of a program and the runs of its ops.

Its events are CUDA kernels, of which one op may launch several, and none says which call it is of.
"""

import re
from statistics import median_low

import numpy as np

from tpugraphs.data.profiles.events import Spans, timings_by_name, whole_seconds
from tpugraphs.data.profiles.profile import KernelTime, Profile, profile_of, stated_runs
from tpugraphs.xla.kernels import Schedule, compiled_schedule
from tpugraphs.xla.program import Program

_BETWEEN = "\n"  # The two parts of a span's name.


def span_name(op: str, cuda_kernel: str) -> str:
    return f"{op}{_BETWEEN}{cuda_kernel}"


def gpu_profile(device: str, program: Program, spans: Spans) -> Profile:
    """The spans have their `span_name`."""
    schedule = compiled_schedule(program.entry)
    ops = _ops_of(spans, schedule)
    names, _, starts, durations = spans.columns()
    stated = {kernel.op.name: runs for kernel, runs in stated_runs(schedule) if runs}
    calls = _calls(schedule, ops, stated, names, starts)
    launches, whole = timings_by_name(names, calls, durations)
    by_op: dict[str, list[KernelTime]] = {}
    for number, timing in launches.items():
        by_op.setdefault(ops[number], []).append(timing)
    timed = {}
    for op, own in by_op.items():
        runs = stated.get(op) or min(timing.runs for timing in own)
        timed[op] = KernelTime(runs, sum(timing.runs * timing.seconds for timing in own) / runs)
    is_divided = any(op in stated for op in ops)
    seconds = whole_seconds(calls, whole, starts, starts + durations) if is_divided else None
    return profile_of(program, timed, device, seconds, len(whole))


def _ops_of(spans: Spans, schedule: Schedule) -> list[str]:
    """For each name. Within a CUDA graph only the kernel's own name tells, as `fusion_2` does."""
    names = [kernel.op.name for kernel in schedule.walk() if not kernel.called]
    by_symbol = {re.sub(r"\W", "_", name): name for name in names}
    ops = []
    for op, _, cuda_kernel in (name.partition(_BETWEEN) for name in spans.numbers):
        ops.append(by_symbol.get(cuda_kernel, op) if op.startswith("command_buffer") else op)
    return ops


def _calls(
    schedule: Schedule,
    ops: list[str],
    stated: dict[str, int],
    names: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """Each event's call. One begins with the first op whose count of runs the program states."""
    counts = np.bincount(names)
    if not (regular := [number for number, op in enumerate(ops) if op in stated]):
        return np.zeros(len(names), int)
    calls = median_low(counts[number] / stated[ops[number]] for number in regular)
    # What was launched in few of the calls, as a first call's set-up is, cannot mark them.
    regular = [number for number in regular if counts[number] / stated[ops[number]] > calls / 2]
    kernels = {kernel.op.name: kernel for kernel in schedule.walk()}
    places = {name: place for place, name in enumerate(kernels)}

    first_op = min((ops[n] for n in regular), key=lambda op: (kernels[op].is_async, places[op]))
    launches = [number for number in regular if ops[number] == first_op]
    marker = _first_launch(launches, names, starts)
    begins = np.sort(starts[names == marker])[:: max(1, round(counts[marker] / calls))]

    latest = np.searchsorted(begins, starts, side="right")
    following = np.searchsorted(begins, starts) + 1
    nearest = np.searchsorted((begins[1:] + begins[:-1]) / 2, starts) + 1
    is_earlier = np.array([places.get(op, len(places)) < places[first_op] for op in ops])
    is_async = np.array([op in kernels and kernels[op].is_async for op in ops])
    # A transfer that is started before the marker may begin on either side of it.
    of_earlier = np.where(is_async[names], nearest, following)
    return np.where(is_earlier[names], of_earlier, latest)


def _first_launch(launches: list[int], names: np.ndarray, starts: np.ndarray) -> int:
    """Of one op's kernels: the one after the longest pause, as a recording may begin anywhere."""
    own = np.flatnonzero(np.isin(names, launches))
    own = own[np.argsort(starts[own], kind="stable")]
    pauses = np.diff(starts[own])
    return int(names[own[pauses.argmax() + 1 if len(own) > len(launches) else 0]])
