"""What a profile says of one program: which kernels ran, how often and for how long."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

from tpugraphs.data.hlo.details import trip_count
from tpugraphs.data.hlo.kernels import Kernel, Schedule, compiled_schedule
from tpugraphs.data.hlo.program import Program
from tpugraphs.errors import InputError


class Timing(NamedTuple):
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
    """

    name: str
    device: str | None
    seconds: float | None
    timings: dict[Kernel, Timing]
    schedule: Schedule | None = None
    path: Path | None = None

    def __repr__(self) -> str:
        return f"Profile({self.name!r}, device={self.device!r}, {len(self.timings)} kernels)"

    @property
    def kernel_seconds(self) -> float:
        """The sum over its kernels. Those that overlap count each in full."""
        return sum(timing.runs * timing.seconds for timing in self.timings.values())


def profile_of(
    program: Program, named: Mapping[str, Timing], device: str | None, seconds: float | None
) -> Profile:
    """Joins a compiled program to the times of its ops, by name."""
    schedule = compiled_schedule(program.entry)
    timings, taken = {}, set()
    for kernel in schedule.walk():
        if kernel.called:  # A loop's time is that of its body, over again.
            continue
        # A transfer that is wrapped to run beside other work is timed under its own name.
        names = [kernel.op.name, *(op.name for op in kernel.outputs if kernel.is_async)]
        if name := next((name for name in names if name in named and name not in taken), None):
            timings[kernel] = named[name]
            taken.add(name)
    if not timings:
        raise InputError(
            f"none of the timed ops is a kernel of {program.name[:80]!r}. Give the optimised HLO "
            "of the program that was profiled."
        )
    if device == "cpu":  # It records a sort once for each thread that takes part.
        for kernel, runs in _stated_runs(schedule):
            if kernel in timings and timings[kernel].runs > runs > 0:
                timings[kernel] = Timing(runs, prod(timings[kernel]) / runs)
    return Profile(program.name, device, seconds, timings, schedule)


def _stated_runs(schedule: Schedule, repeats: int = 1) -> Iterator[tuple[Kernel, int]]:
    """Of the kernels whose count the program itself tells."""
    for kernel in schedule.kernels:
        yield kernel, repeats
        if kernel.called and kernel.op.opcode == "while" and (count := trip_count(kernel.op)):
            yield from _stated_runs(kernel.called[0], repeats * count)
