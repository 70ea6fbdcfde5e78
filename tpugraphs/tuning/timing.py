"""Timing compiled functions against each other."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

_WARM_UP_ROUNDS = 1
# In each round a function is called until this much time has passed, since its first call finds
# the processor's caches filled by the function before.
_TURN_SECONDS = 0.005
_BOOTSTRAPS = 100


class Timing(NamedTuple):
    """Disturbances only ever slow a call, so the time is the lower quartile of all calls."""

    seconds: float
    noise: float  # The standard error of that time, relative to it.


def time_interleaved(calls: Sequence[Callable[[], Any]], rounds: int) -> list[Timing | Exception]:
    """Each round gives every call a turn, in a new order, so that drift touches all alike.

    A call that raises is given up, and its error stands in for its timing.
    """
    # glibc maps every large buffer afresh, page by page, until it has freed a larger one, up to
    # 32 MiB. Freeing one now keeps the times from depending on what the process did before.
    np.empty(31 << 20, np.uint8)
    rng = np.random.default_rng(0)
    turns: list[list[list[float]]] = [[] for _ in calls]
    errors: dict[int, Exception] = {}
    for _ in range(_WARM_UP_ROUNDS + rounds):
        for index in rng.permutation(len(calls)).tolist():
            try:
                if index not in errors:
                    turns[index].append(_turn(calls[index]))
            except Exception as error:
                errors[index] = error
    return [errors.get(i) or _summary(own[_WARM_UP_ROUNDS:], rng) for i, own in enumerate(turns)]


def describe_device(device: Any) -> str:
    """The hardware and software that a timing holds for."""
    hardware = device.device_kind
    if device.platform == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        hardware = f"{_processor()}, {cores} cores"
    flags = os.environ.get("XLA_FLAGS", "").strip()
    return f"{device.platform} ({hardware}), JAX {jax.__version__}" + f", {flags}" * bool(flags)


def _turn(call: Callable[[], Any]) -> list[float]:
    ticks = [time.perf_counter()]
    while ticks[-1] - ticks[0] < _TURN_SECONDS:
        jax.block_until_ready(call())
        ticks.append(time.perf_counter())
    return np.diff(ticks).tolist()


def _summary(turns: Sequence[list[float]], rng: np.random.Generator) -> Timing:
    def quartile(picked: Iterable[int]) -> float:
        times = sorted(chain.from_iterable(turns[index] for index in picked))
        return max(times[len(times) // 4], 1e-9)

    seconds = quartile(range(len(turns)))
    # Whole turns are resampled, since the calls within one are disturbed together.
    resampled = [*map(quartile, rng.integers(len(turns), size=(_BOOTSTRAPS, len(turns))))]
    return Timing(seconds, float(np.std(resampled)) / seconds)


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
