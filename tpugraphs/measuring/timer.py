"""Timing calls against each other, on a machine whose speed changes from moment to moment."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from math import inf
from typing import Any, NamedTuple

import jax
import numpy as np

from tpugraphs.measuring.runnable import Repeatable

_FEWEST_ROUNDS = 3
# In each round a function is called until this much time has passed, since its first call finds
# the processor's caches filled by the function before.
_TURN_SECONDS = 0.005
_BOOTSTRAPS = 100


class Timing(NamedTuple):
    """Disturbances only ever slow a call, so the time is the lower quartile of all calls."""

    seconds: float
    noise: float  # The standard error of that time, relative to it.


def time_once(call: Callable[[], Any]) -> float:
    if isinstance(call, Repeatable):
        call.prepare()
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def time_interleaved(
    calls: Sequence[Callable[[], Any]], rounds: int, seconds: float = inf, most_calls: float = inf
) -> list[Timing | Exception]:
    """Each round gives every call a turn, in a new order, so that drift touches all alike.

    The first round warms up. A slow call then skips rounds, so as to take about `seconds`, and a
    turn has at most `most_calls`. A call that raises is given up, and its error is its result.
    """
    # glibc maps every large buffer afresh until it has freed a larger one, of up to 32 MiB. Freeing
    # one now keeps the times from depending on what the process did before.
    np.empty(31 << 20, np.uint8)
    rng = np.random.default_rng(0)
    turns: list[list[list[float]]] = [[] for _ in calls]
    errors: dict[int, Exception] = {}
    for number in range(1 + rounds):
        for index in rng.permutation(len(calls)).tolist():
            own = turns[index]
            affordable = max(seconds / max(min(own[-1]), 1e-9), _FEWEST_ROUNDS) if own else rounds
            is_due = len(own) - 1 <= (number - 1) * min(affordable / rounds, 1)
            try:
                if is_due and index not in errors:
                    own.append(_turn(calls[index], most_calls))
            except Exception as error:
                errors[index] = error
    return [errors.get(index) or _summary(own[1:], rng) for index, own in enumerate(turns)]


def succeeded(timings: Iterable[Timing | Exception]) -> Iterator[Timing]:
    """Raises the first error."""
    for timing in timings:
        if isinstance(timing, Exception):
            raise timing
        yield timing


def _turn(call: Callable[[], Any], most_calls: float) -> list[float]:
    start, times = time.perf_counter(), [time_once(call)]
    while time.perf_counter() - start < _TURN_SECONDS and len(times) < most_calls:
        times.append(time_once(call))
    return times


def _summary(turns: Sequence[list[float]], rng: np.random.Generator) -> Timing:
    def quartile(picked: Iterable[int]) -> float:
        times = sorted(chain.from_iterable(turns[index] for index in picked))
        return max(times[len(times) // 4], 1e-9)

    seconds = quartile(range(len(turns)))
    # Whole turns are resampled, since the calls within one are disturbed together.
    resampled = [*map(quartile, rng.integers(len(turns), size=(_BOOTSTRAPS, len(turns))))]
    return Timing(seconds, float(np.std(resampled)) / seconds)
