"""Works out each kernel's time from a profiler's trace of a program that ran on a CPU.

The trace has a *span* for each run of an op: its name, start and duration, on the thread that
started it. An op that hands its work to other threads returns before that work is done, and a
separate event marks when it finishes. While several ops run at once, the elapsed time is divided
among them, so that the kernels' times add up to the time for which the device was busy.
"""

import numpy as np

from tpugraphs.data.profiles.events import Spans, median_call_seconds, timings_by_name
from tpugraphs.data.profiles.profile import Profile, profile_of
from tpugraphs.xla.kernels import compiled_schedule
from tpugraphs.xla.program import Program

# Ops that overlap divide the elapsed time in proportion to these weights. An op that only waits for
# its threads gets all of the time while it runs alone, and almost none while another op works.
_WORKING_WEIGHT = 200
_WAITING_WEIGHT = 1


def cpu_profile(program: Program, ops: Spans, finishes: Spans) -> Profile:
    """Returns a program's profile, from its ops' spans and the events that mark their finish."""
    # Each array has an entry for each span. `names` holds numbers, which `ops.numbers` assigns.
    names, calls, starts, durations = ops.columns()
    ends = _finish_times(ops, finishes)
    schedule = compiled_schedule(program.entry)
    kernels = {kernel.op.name: kernel for kernel in schedule.walk() if not kernel.called}
    is_kernel = np.array([name in kernels for name in ops.numbers])[names]

    # A run of an op has two phases: until the op returns, and from then until it finishes. Both
    # count as work, except in a loop fusion (XLA's kind "kLoop"). There the thread that starts the
    # op does any parts that the other threads are too busy to take, so the second phase is a wait.
    loop_fusions = {
        name for name, kernel in kernels.items() if kernel.op.proto.fusion_kind == b"kLoop"
    }
    weight_by_name = [
        _WAITING_WEIGHT if name in loop_fusions else _WORKING_WEIGHT for name in ops.numbers
    ]
    second_weights = np.array(weight_by_name)[names[is_kernel]]
    first_weights = np.full(len(second_weights), _WORKING_WEIGHT)
    returns = (starts + durations)[is_kernel]
    phase_seconds = _shares_of_time(
        starts=np.append(starts[is_kernel], returns),
        ends=np.append(returns, ends[is_kernel]),
        weights=np.append(first_weights, second_weights),
    )
    span_seconds = phase_seconds.reshape(2, -1).sum(axis=0)

    timings, whole_calls = timings_by_name(names[is_kernel], calls[is_kernel], span_seconds)
    by_name = {name: timings[number] for name, number in ops.numbers.items() if number in timings}
    seconds = median_call_seconds(calls, whole_calls, starts, ends) if timings else None
    return profile_of(program, by_name, "cpu", seconds, len(whole_calls))


def _finish_times(ops: Spans, finishes: Spans) -> np.ndarray:
    """Returns `[spans]`: when each op's work was done, which may be after its span has ended."""
    names, _, starts, durations = ops.columns()
    ends = starts + durations
    finish_names, _, finish_times, _ = finishes.columns()
    spans_by_name = _indices_by_name(names, starts)
    finishes_by_name = _indices_by_name(finish_names, finish_times)
    for name, finish_number in finishes.numbers.items():
        if name not in ops.numbers:
            continue
        spans = spans_by_name[ops.numbers[name]]
        marks = np.append(finish_times[finishes_by_name[finish_number]], np.inf)
        next_marks = marks[np.searchsorted(marks, starts[spans])]
        # A mark is the time of a finish event. The first one after a span starts belongs to that
        # span, unless the same op has started again by then.
        next_starts = np.append(starts[spans][1:], np.inf)
        has_mark = next_marks < next_starts
        ends[spans] = np.where(has_mark, np.maximum(ends[spans], next_marks), ends[spans])
    return ends


def _indices_by_name(names: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
    """Returns, for each name's number, the indices of its spans in order of time."""
    order = np.lexsort((times, names))
    return np.split(order, np.cumsum(np.bincount(names))[:-1])


def _shares_of_time(starts: np.ndarray, ends: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each span's seconds, if spans that overlap divide the time by their integer weights.

    This is generalised processor sharing. A virtual clock advances by the real time over the total
    weight that is running, and a span gets its weight times the virtual time that it lasts.
    """
    times = np.concatenate([starts, ends])
    order = np.argsort(times, kind="stable")
    running_weight = np.cumsum(np.concatenate([weights, -weights])[order])
    virtual_steps = np.diff(times[order]) / np.maximum(running_weight[:-1], 1)
    virtual_times = np.zeros_like(times)
    virtual_times[order[1:]] = np.cumsum(virtual_steps)
    return weights * (virtual_times[len(starts) :] - virtual_times[: len(starts)])
