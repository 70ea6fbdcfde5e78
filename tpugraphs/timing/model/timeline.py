"""Plays a schedule out in time: loops repeat, and transfers run beside other kernels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.slices import Slice
from tpugraphs.timing.model.transfers import Transfers, held_share
from tpugraphs.xla.control import trip_count
from tpugraphs.xla.kernels import COLLECTIVES, Kernel, Schedule

_BYTES_PER_MIB = 2**20
_FEWEST_REPEATS = 1e-9  # This avoids a division by zero inside a branch that never ran.

# Seconds for each device, `[devices]`, or one number that holds for all.
_ByDevice = np.ndarray | float


class Span(NamedTuple):
    """A kernel's stretch of time.

    Attributes:
        kernel: the kernel that runs.
        start: when it begins, in seconds from the start of its timeline.
        seconds: how long it lasts.
        inner: for a loop or a conditional, the timeline of one run of its body.
        repeats: how often that body runs.
    """

    kernel: Kernel
    start: float
    seconds: float
    inner: "Timeline | None" = None
    repeats: float = 1


@dataclass
class Timeline:
    """One pass through a schedule.

    Attributes:
        seconds: how long the pass takes on the slowest device.
        spans: when each kernel runs.
        exposed: how long each kernel holds the device up.
        unknown_loops: the loops whose count is not known, and which are taken to run once.
        not_taken: the branches that are left out, each with how often it would run.
        slack: how long before the slowest each device is done, if devices take different branches.
        has_collective: whether the devices wait for each other somewhere in the pass.
    """

    seconds: float = 0
    spans: list[Span] = field(default_factory=list)
    exposed: dict[Kernel, float] = field(default_factory=lambda: defaultdict(float))
    unknown_loops: list[Kernel] = field(default_factory=list)
    not_taken: list[tuple["Timeline", float]] = field(default_factory=list)
    slack: _ByDevice = 0.0
    has_collective: bool = False

    @classmethod
    def of_unordered(
        cls, seconds: Mapping[Kernel, float], runs: Mapping[Kernel, float]
    ) -> "Timeline":
        """Returns the timeline of a profile that lists kernels but not their order.

        Asynchronous transfers count as hidden.
        """
        timeline = cls()
        for kernel, count in runs.items():
            if kernel.body:
                held = 0 if kernel.is_async else seconds[kernel]
                one_run = cls(held, [Span(kernel, 0, seconds[kernel])], {kernel: held})
                timeline.spans.append(Span(kernel, timeline.seconds, held * count, one_run, count))
                timeline.seconds += held * count
        return timeline

    def hold(self, kernel: Kernel, seconds: float) -> None:
        """Lets the kernel hold the device up for so long."""
        self.exposed[kernel] += seconds
        self.seconds += seconds

    def synchronise(self) -> None:
        """Makes all devices wait for the slowest."""
        self.slack = 0.0
        self.has_collective = True

    def add_body(
        self, kernel: Kernel, inner: "Timeline", repeats: float, seconds: _ByDevice
    ) -> None:
        """Adds the runs of a loop's body or of a branch, which take each device so many seconds.

        Devices run side by side, so the pass grows only by how much later the slowest is done.
        Only that share of the runs counts which does not lie beside another device's work.
        """
        ends = seconds - self.slack
        delay = max(0.0, float(np.max(ends)))
        all_runs_seconds = inner.seconds * repeats
        share = delay / all_runs_seconds if delay < all_runs_seconds else 1
        self.spans.append(Span(kernel, self.seconds, delay, inner, repeats * share))
        self.slack = delay - ends
        self.seconds += delay

    def totals(self, repeats: float = 1) -> Iterator[tuple[Kernel, float, float]]:
        """Yields each kernel that ran, with its runs and the seconds that they add to the whole."""
        for span in self.spans:
            if span.inner:
                yield from span.inner.totals(repeats * span.repeats)
            else:
                yield span.kernel, repeats, repeats * self.exposed[span.kernel]

    def possible_runs(self) -> Iterator[tuple[Kernel, float]]:
        """Yields each kernel with its runs, also those of the branches that are not taken."""
        for timeline, repeats in [(self, 1), *self.not_taken]:
            for kernel, runs, _ in timeline.totals(repeats):
                yield kernel, runs


class Walk(NamedTuple):
    """What it takes to make the timeline of a schedule.

    Attributes:
        seconds: how long one run of each kernel takes by itself.
        cluster: the slice that the program runs on.
        assumed: the time model's table.
        fetching: the share of each kernel's time in which it only waits for its weights.
        runs: a profile's count for each kernel, which tells what loops and branches did in fact.
    """

    seconds: Mapping[Kernel, float]
    cluster: Slice
    assumed: Assumptions
    fetching: Mapping[Kernel, float]
    runs: Mapping[Kernel, float] | None = None

    def through(self, schedule: Schedule, repeats: float = 1) -> Timeline:
        """Returns one pass through a schedule that the whole program runs `repeats` times."""
        timeline = Timeline()
        transfers = self._transfers_of(schedule)
        for kernel in schedule.kernels:
            if kernel.called:  # No transfer runs beside a loop or a conditional.
                _wait_for_all(timeline, transfers)
                self._run_control(timeline, kernel, repeats)
                transfers.add_barrier(timeline.seconds)
            elif kernel.awaits:
                _wait_for(kernel.awaits, timeline, transfers)
            elif kernel.body:
                self._run_kernel(timeline, kernel, transfers)
        _wait_for_all(timeline, transfers)
        return timeline

    def _transfers_of(self, schedule: Schedule) -> Transfers:
        device = self.cluster.device
        fetching_seconds = sum(
            self.seconds[kernel] * self.fetching.get(kernel, 0) for kernel in schedule.kernels
        )
        room_bytes = self.assumed.prefetched_share * device.on_chip_mib * _BYTES_PER_MIB
        return Transfers(fetching_seconds, filling_seconds=room_bytes / device.memory_bandwidth)

    def _run_kernel(self, timeline: Timeline, kernel: Kernel, transfers: Transfers) -> None:
        """Adds a computation or a transfer, after waiting for the transfers that it needs."""
        seconds = self.seconds[kernel]
        if kernel.body[-1].opcode in COLLECTIVES:
            timeline.synchronise()
        for transfer in transfers.needed_by(kernel):
            timeline.hold(transfer, transfers.wait(transfer, timeline.seconds, seconds))

        now = timeline.seconds
        if not kernel.is_async and kernel.op.opcode not in COLLECTIVES:
            transfers.note_computation(kernel, now, now + seconds)
            timeline.spans.append(Span(kernel, now, seconds))
            timeline.hold(kernel, seconds)
            return

        begin = transfers.start(kernel, seconds, now)
        timeline.spans.append(Span(kernel, begin, seconds))
        if kernel.is_async:
            is_profiled = self.runs is not None
            held = seconds * held_share(kernel, self.cluster, self.assumed, is_profiled=is_profiled)
            timeline.hold(kernel, held - transfers.fetch_weights(kernel, held))
        else:
            _wait_for(kernel, timeline, transfers)

    def _run_control(self, timeline: Timeline, kernel: Kernel, repeats: float) -> None:
        """Adds a loop, a conditional or a call.

        Without a profile, a loop of unknown count runs once, and a conditional takes one branch.
        """
        is_conditional = kernel.op.opcode == "conditional"
        count = _known_count(kernel)
        if self.runs is not None and (count is None or is_conditional):
            counts = [_profiled_count(inner, self.runs, repeats) for inner in kernel.called]
        else:
            if count is None:
                timeline.unknown_loops.append(kernel)
                count = 1
            counts = [count] * len(kernel.called)

        bodies = [
            self.through(inner, repeats * inner_count)
            for inner, inner_count in zip(kernel.called, counts, strict=True)
        ]
        for body in bodies:
            timeline.unknown_loops += body.unknown_loops
            timeline.not_taken += body.not_taken
        # Where a device's number picks the branch, it meets only the devices that take the same.
        if kernel.branches is None and any(body.has_collective for body in bodies):
            timeline.synchronise()

        if is_conditional and self.runs is None:
            _add_branch(timeline, kernel, bodies, repeats)
        else:
            for body, rounds in zip(bodies, counts, strict=True):
                _add_rounds(timeline, kernel, body, rounds)


def _wait_for(transfer: Kernel, timeline: Timeline, transfers: Transfers) -> None:
    timeline.hold(transfer, transfers.wait(transfer, timeline.seconds))


def _wait_for_all(timeline: Timeline, transfers: Transfers) -> None:
    for transfer in transfers.started():
        _wait_for(transfer, timeline, transfers)


def _known_count(kernel: Kernel) -> float | None:
    """Returns how often a kernel runs what it calls, or None for a loop whose count is unknown."""
    if kernel.stated is not None:
        return kernel.stated
    return trip_count(kernel.op) if kernel.op.opcode == "while" else 1


def _profiled_count(body: Schedule, runs: Mapping[Kernel, float], caller_runs: float) -> float:
    """Returns how often a profile shows the body to have run, for each run of its caller."""
    most_runs = max((runs.get(kernel, 0) for kernel in body.kernels), default=0)
    return most_runs / max(caller_runs, _FEWEST_REPEATS)


def _add_rounds(timeline: Timeline, loop: Kernel, body: Timeline, rounds: float) -> None:
    """Adds so many runs of a body."""
    # Devices that meet in each round are ahead only by what they gain in the last.
    gaining_rounds = min(1, rounds) if body.has_collective else rounds
    seconds_by_device = body.seconds * rounds - body.slack * gaining_rounds
    timeline.add_body(loop, body, rounds, seconds_by_device)


def _add_branch(
    timeline: Timeline, conditional: Kernel, branches: list[Timeline], repeats: float
) -> None:
    """Adds a conditional. Each device takes the slowest branch, unless its number decides."""
    seconds = np.array([branch.seconds for branch in branches])
    taken = conditional.branches  # [devices]
    if taken is None:
        last_of_slowest = len(branches) - 1 - int(seconds[::-1].argmax())
        taken = np.array([last_of_slowest])
    slack = sum((taken == number) * branch.slack for number, branch in enumerate(branches))
    seconds_by_device = seconds[taken] - slack

    # The timeline follows the device that is done last.
    ends = seconds_by_device - timeline.slack
    followed = np.broadcast_to(taken, ends.shape)[ends.argmax()]
    for number, branch in enumerate(branches):
        if number != followed:
            timeline.not_taken.append((branch, repeats))
    timeline.add_body(conditional, branches[followed], 1, seconds_by_device)
