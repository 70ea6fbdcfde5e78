"""What a profile says of one program: which kernels ran, how often and for how long."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from tpugraphs.base.errors import InputError, first_few, warn
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.control import trip_count
from tpugraphs.xla.kernels import Kernel, Schedule, compiled_schedule
from tpugraphs.xla.program import Program


class KernelTime(NamedTuple):
    runs: float  # For each run of the program.
    seconds: float  # Of one of these.


@dataclass(eq=False, repr=False)
class Profile:
    """The measured times of one program. `load_profiles` reads them from files.

    Attributes:
        name: the program's name.
        device: the device's name or kind, if the file says it.
        seconds: one run of the whole program, if the file says it.
        timings: for each kernel that was timed, its `runs` and the `seconds` of one. The keys are
            opaque: `TimeModel.evaluate` gives a table of the kernels by name.
        schedule: opaque, or None if the file has kernels but not their program.
        path: the file.
        calls: how many whole runs of the program the times are the medians of, if the file says it.
        ran_on: opaque, and None but for a profile from `Estimate.measured`.
    """

    name: str
    device: str | None
    seconds: float | None
    timings: dict[Kernel, KernelTime]
    schedule: Schedule | None = None
    path: Path | None = None
    calls: int | None = None
    ran_on: Any = None

    def __repr__(self) -> str:
        return f"Profile({self.name!r}, device={self.device!r}, {len(self.timings)} kernels)"

    @property
    def kernel_seconds(self) -> float:
        """The sum over its kernels. Those that overlap count each in full."""
        return sum(timing.runs * timing.seconds for timing in self.timings.values())


def profile_of(
    program: Program,
    named: Mapping[str, KernelTime],
    device: str | None,
    seconds: float | None,
    calls: int | None = None,
) -> Profile:
    """Joins a compiled program to the times of its ops, by name."""
    schedule, left = compiled_schedule(program.entry), dict(named)
    # A loop's time is that of its body, over again.
    kernels = [kernel for kernel in schedule.walk() if not kernel.called]
    timings = {kernel: left.pop(kernel.op.name) for kernel in kernels if kernel.op.name in left}
    for kernel in kernels if left else ():
        # A wrapped transfer, or a library call within a fusion, is timed under its own name.
        if inner := [left.pop(op.name) for op in kernel.body if op.name in left]:
            timings.setdefault(
                kernel, KernelTime(inner[0].runs, sum(each.seconds for each in inner))
            )
    timings = {kernel: timings[kernel] for kernel in kernels if kernel in timings}
    if not timings:
        raise InputError(
            f"none of the timed ops is a kernel of {program.name[:80]!r}. Give the optimised HLO "
            "of the program that was profiled."
        )
    if left:
        _warn_of_strangers(program, left, timings)
    if device == "cpu":  # It records a sort once for each thread that takes part.
        for kernel, runs in stated_runs(schedule):
            if kernel in timings and timings[kernel].runs > runs > 0:
                timings[kernel] = KernelTime(runs, prod(timings[kernel]) / runs)
    return Profile(program.name, device, seconds, timings, schedule, calls=calls)


def stated_runs(schedule: Schedule, repeats: int = 1) -> Iterator[tuple[Kernel, int]]:
    """Of the kernels whose count the program itself tells."""
    for kernel in schedule.kernels:
        yield kernel, repeats
        if kernel.called and kernel.op.opcode == "while" and (count := trip_count(kernel.op)):
            yield from stated_runs(kernel.called[0], repeats * count)


def _warn_of_strangers(
    program: Program, left: Mapping[str, KernelTime], timings: Mapping[Kernel, KernelTime]
) -> None:
    """Of times that are of no op of the program, and so cannot be set beside a prediction."""
    bodies = depth_first([program.entry], lambda body: (x for op in body.ops for x in op.called))
    known = {op.name for body in bodies for op in body.ops}
    if strangers := {name: prod(timing) for name, timing in left.items() if name not in known}:
        lost = sum(strangers.values())
        share = lost / max(lost + sum(map(prod, timings.values())), 1e-30)
        longest = sorted(strangers, key=strangers.__getitem__, reverse=True)
        warn(
            f"{program.name[:80]} has no op for {len(strangers):,} of the times, which are "
            f"{share:.0%} of the whole and are left out: {first_few([n[:80] for n in longest])}. "
            "Is it the optimised HLO of the program that was profiled?"
        )
