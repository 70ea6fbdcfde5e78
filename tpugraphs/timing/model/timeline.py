"""A walk of the schedule: loops repeat, and transfers run beside the kernels that follow them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.links import group_size
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla.control import trip_count
from tpugraphs.xla.kernels import COLLECTIVES, MATMULS, Kernel, Overlap, Schedule

_GATHERS, _SUMS = ("all-gather", "all-reduce"), ("reduce-scatter", "all-reduce")


class Span(NamedTuple):
    """A kernel's stretch of time. A loop's has its body, and how often that repeats."""

    kernel: Kernel
    start: float
    seconds: float
    inner: "Timeline | None" = None
    repeats: float = 1


@dataclass
class Timeline:
    """One pass through a schedule.

    Attributes:
        exposed: how long each kernel holds the device up.
        not_taken: the branches that are left out, each with how often it would run.
        slack: how long before the slowest each device is done, if devices take different branches.
        has_collective: the devices wait for each other somewhere in it.
    """

    seconds: float = 0
    spans: list[Span] = field(default_factory=list)
    exposed: dict[Kernel, float] = field(default_factory=lambda: defaultdict(float))
    unknown_loops: list[Kernel] = field(default_factory=list)
    not_taken: list[tuple["Timeline", float]] = field(default_factory=list)
    slack: np.ndarray | float = 0.0
    has_collective: bool = False

    @classmethod
    def of_list(cls, seconds: Mapping[Kernel, float], runs: Mapping[Kernel, float]) -> "Timeline":
        """For a profile that has kernels but not their order. Transfers count as hidden."""
        line = cls()
        for kernel, count in runs.items():
            if kernel.body:
                held = 0 if kernel.is_async else seconds[kernel]
                once = cls(held, [Span(kernel, 0, seconds[kernel])], {kernel: held})
                line.spans.append(Span(kernel, line.seconds, held * count, once, count))
                line.seconds += held * count
        return line

    def hold(self, kernel: Kernel, seconds: float) -> None:
        self.exposed[kernel] += seconds
        self.seconds += seconds

    def run_side_by_side(self, seconds: np.ndarray | float) -> float:
        """Gives each device so much to do. Returns how much later the slowest is then done."""
        ends = seconds - self.slack
        delay = max(0.0, float(np.max(ends)))
        self.slack = delay - ends
        self.seconds += delay
        return delay

    def synchronise(self) -> None:
        """Makes all devices wait for the slowest."""
        self.slack = 0.0
        self.has_collective = True

    def totals(self, repeats: float = 1) -> Iterator[tuple[Kernel, float, float]]:
        """Each kernel that ran, with its runs and the seconds that these add to the whole."""
        for span in self.spans:
            if span.inner:
                yield from span.inner.totals(repeats * span.repeats)
            else:
                yield span.kernel, repeats, repeats * self.exposed[span.kernel]

    def possible_runs(self) -> Iterator[tuple[Kernel, float]]:
        """Each kernel with its runs, also those of the branches that are not taken."""
        for line, repeats in [(self, 1), *self.not_taken]:
            for kernel, runs, _ in line.totals(repeats):
                yield kernel, runs


class Walk(NamedTuple):
    """What a pass through a schedule needs to know.

    Attributes:
        fetching: the share of a kernel's time in which it only waits for its weights.
        runs: a profile's counts, which tell what loops and branches did in fact.
    """

    seconds: Mapping[Kernel, float]
    cluster: Slice
    assumed: Assumptions
    fetching: Mapping[Kernel, float]
    runs: Mapping[Kernel, float] | None = None

    def through(self, schedule: Schedule, repeats: float = 1) -> Timeline:
        line, device = Timeline(), self.cluster.device
        fetches = sum(self.seconds[each] * self.fetching.get(each, 0) for each in schedule.kernels)
        filling = (
            self.assumed.prefetched_share * device.on_chip_mib * 2**20 / device.memory_bandwidth
        )
        transfers = _Transfers(line, fetches, filling, self.assumed)
        for kernel in schedule.kernels:
            if kernel.called:
                transfers.finish()
                self._control(line, kernel, repeats)
                transfers.earliest = line.seconds
            elif kernel.awaits:
                transfers.wait_for(kernel.awaits)
            elif kernel.body:
                own = self.seconds[kernel]
                if kernel.body[-1].opcode in COLLECTIVES:
                    line.synchronise()
                transfers.before(kernel, own)
                if kernel.is_async:
                    transfers.start(kernel, own)
                    transfers.hold(kernel, own * self._held_share(kernel))
                elif kernel.op.opcode in COLLECTIVES:
                    transfers.start(kernel, own)
                    transfers.wait_for(kernel)
                else:
                    transfers.computed[kernel] = line.seconds, line.seconds + own
                    line.spans.append(Span(kernel, line.seconds, own))
                    line.hold(kernel, own)
        transfers.finish()
        return line

    def _control(self, line: Timeline, kernel: Kernel, repeats: float) -> None:
        """A loop of unknown count runs once, and a conditional takes its slowest branch."""
        count = kernel.stated
        if count is None:
            count = trip_count(kernel.op) if kernel.op.opcode == "while" else 1
        is_counted = self.runs is not None and (count is None or kernel.op.opcode == "conditional")
        if count is None and not is_counted:
            line.unknown_loops.append(kernel)
        parts = []
        for inner in kernel.called:
            times: float = 1 if count is None else count
            if self.runs is not None and is_counted:
                most = max((self.runs.get(each, 0) for each in inner.kernels), default=0)
                times = most / max(repeats, 1e-9)
            parts.append((self.through(inner, repeats * times), times))
        for part, _ in parts:
            line.unknown_loops += part.unknown_loops
            line.not_taken += part.not_taken
        if any(part.has_collective for part, _ in parts):
            line.synchronise()
        if kernel.op.opcode == "conditional" and not is_counted:
            _branch(line, kernel, [part for part, _ in parts], repeats)
            return
        for part, times in parts:
            # Devices that meet in each round are ahead only by what they gain in the last.
            gain = part.slack * (min(1, times) if part.has_collective else times)
            _add_span(line, kernel, part, times, part.seconds * times - gain)

    def _held_share(self, kernel: Kernel) -> float:
        """A TPU's own core drives the steps of a ring, between the blocks of its matmuls."""
        op, device = kernel.body[-1], self.cluster.device
        overlap = kernel.overlap
        assumed = self.assumed
        if op.opcode not in COLLECTIVES or op.opcode == "collective-permute":
            return assumed.host_contention if overlap and op.opcode == "copy" else 0
        if assumed.collectives_take_cores:
            return assumed.weight_contention if self.runs is None else 0
        is_driven = assumed.drives_collectives and not device.offloads_collectives
        if not is_driven or not (overlap or op.opcode == "all-gather"):
            return 0
        share = assumed.held_ring_steps / max(1, group_size(op, self.cluster) - 1)
        if overlap:
            is_of_weights = overlap.is_ahead or overlap.is_pipelined or not overlap.before
            share += assumed.weight_contention if is_of_weights else assumed.activation_contention
        return min(1, share)


def _branch(line: Timeline, conditional: Kernel, branches: list[Timeline], repeats: float) -> None:
    """Each device takes its own branch if its number decides that, and otherwise the slowest."""
    seconds = np.array([branch.seconds for branch in branches])
    slowest = len(branches) - 1 - int(seconds[::-1].argmax())
    taken = np.array([slowest]) if conditional.branches is None else conditional.branches
    by_device = seconds[taken] - sum(
        (taken == number) * branch.slack for number, branch in enumerate(branches)
    )
    # The timeline follows the device that is done last.
    ends = by_device - line.slack
    followed = np.broadcast_to(taken, ends.shape)[ends.argmax()]
    line.not_taken += [(branch, repeats) for n, branch in enumerate(branches) if n != followed]
    _add_span(line, conditional, branches[followed], 1, by_device)


def _add_span(
    line: Timeline, kernel: Kernel, inner: Timeline, times: float, by_device: np.ndarray | float
) -> None:
    """Only that share of its runs counts which does not lie beside another device's work."""
    start = line.seconds
    delay = line.run_side_by_side(by_device)
    whole = inner.seconds * times
    share = delay / whole if delay < whole else 1
    line.spans.append(Span(kernel, start, delay, inner, times * share))


class _Transfers:
    """Those of one pass through a schedule. Nothing runs beside a loop.

    While the device waits for one, it brings weights to the chip: for at most `filling` seconds
    each time, and `fetches` in all. That saves as much time later.

    Attributes:
        earliest: when the last loop ended.
        computed: when each kernel that is no transfer began and ended.
    """

    def __init__(
        self, line: Timeline, fetches: float, filling: float, assumed: Assumptions
    ) -> None:
        self._assumed = assumed
        self.earliest = 0.0
        self.computed: dict[Kernel, tuple[float, float]] = {}
        self._line, self._fetches, self._filling = line, fetches, filling
        self._ends: dict[Kernel, float] = {}
        self._free_at: dict[object, float] = defaultdict(float)
        self._needed_by: dict[Kernel, list[Kernel]] = defaultdict(list)
        self._arrivals: list[float] = []  # When each that came early was due.

    def start(self, kernel: Kernel, seconds: float) -> None:
        overlap, now = kernel.overlap, self._line.seconds
        link = overlap.link if overlap else any(op.opcode in COLLECTIVES for op in kernel.body)
        start = max(self._ready(kernel, overlap) if overlap else now, self._free_at[link])
        self._ends[kernel] = self._free_at[link] = start + seconds
        self._line.spans.append(Span(kernel, start, seconds))
        if overlap and overlap.before and not overlap.is_pipelined:
            self._needed_by[overlap.before].append(kernel)

    def before(self, kernel: Kernel, seconds: float) -> None:
        """A matmul can begin on the first parts of a gather."""
        for transfer in self._needed_by.pop(kernel, ()):
            is_collective_matmul = transfer.op.opcode in _GATHERS and kernel.hero.opcode in MATMULS
            self.wait_for(
                transfer,
                seconds if is_collective_matmul and self._assumed.splits_collective_matmuls else 0,
            )

    def wait_for(self, transfer: Kernel, slack: float = 0) -> None:
        if (wait := self._ends.get(transfer, 0) - slack - self._line.seconds) > 0:
            self._ends[transfer] -= self.hold(transfer, wait)

    def hold(self, transfer: Kernel, seconds: float) -> float:
        """Returns how many of those are saved."""
        saved = min(seconds, self._filling, self._fetches) if transfer.overlap else 0
        self._fetches -= saved
        self._line.hold(transfer, seconds - saved)
        return saved

    def finish(self) -> None:
        for transfer in self._ends:
            self.wait_for(transfer)
        self._ends.clear()

    def _ready(self, kernel: Kernel, overlap: Overlap) -> float:
        if overlap.is_pipelined:
            return self.earliest
        if overlap.is_ahead:
            self._arrivals.append(self._line.seconds)
            ahead = self._assumed.weights_fetched_ahead
            made_room = self._arrivals[-ahead - 1 : -ahead]
            return max([self.earliest, *made_room, self._ends.get(overlap.after or kernel, 0)])
        if overlap.after not in self.computed:
            return self._line.seconds
        began, ended = self.computed[overlap.after]
        # A sum can begin on the first parts of a matmul's result.
        is_collective_matmul = kernel.op.opcode in _SUMS and overlap.after.hero.opcode in MATMULS
        return began if is_collective_matmul and self._assumed.splits_collective_matmuls else ended
