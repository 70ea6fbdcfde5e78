"""When transfers run on their links, and for how long they hold the device up.

Nothing here decides what may overlap. A predicted schedule says so in each transfer's `Overlap`. In
a real compiler's schedule, a transfer begins when the device comes to the kernel that starts it.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.links import crosses_hosts, group_size
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla.kernels import COLLECTIVES, Kernel, Overlap


class Transfers:
    """The transfers of one pass through a schedule. Times are seconds from the start of the pass.

    While a transfer with an `Overlap` holds the device up, the device brings weights to the chip
    for later kernels. That saves as much time later, which is taken off the wait itself.

    Args:
        fetching_seconds: how long the pass's kernels wait for their weights, and so the most that
            can be saved in all.
        filling_seconds: how long it takes to fill the room for weights on the chip, and so the
            most that one wait can save.
    """

    def __init__(self, fetching_seconds: float, filling_seconds: float) -> None:
        self._fetching_seconds = fetching_seconds
        self._filling_seconds = filling_seconds
        self._earliest_start = 0.0
        self._ends: dict[Kernel, float] = {}
        self._link_free_at: dict[Hashable, float] = defaultdict(float)
        self._turns: dict[Kernel, float] = {}  # This is when the device came to each transfer.
        self._computations: dict[Kernel, tuple[float, float]] = {}
        self._by_consumer: dict[Kernel, list[Kernel]] = defaultdict(list)

    def note_computation(self, kernel: Kernel, began: float, ended: float) -> None:
        """Records when a kernel ran that is no transfer, since a transfer may follow it."""
        self._computations[kernel] = began, ended

    def started(self) -> list[Kernel]:
        """Returns the transfers since the last barrier, in the order of the schedule."""
        return list(self._ends)

    def add_barrier(self, now: float) -> None:
        """Forgets the transfers so far, which must have ended, and lets none begin before `now`."""
        self._ends.clear()
        self._earliest_start = now

    def start(self, transfer: Kernel, seconds: float, now: float) -> float:
        """Puts a transfer on its link, when the device comes to it. Returns when it begins."""
        overlap = transfer.overlap
        if overlap:
            link = overlap.link
            ready = self._ready_time(overlap, now)
            self._turns[transfer] = now
            if overlap.consumer:
                self._by_consumer[overlap.consumer].append(transfer)
        else:
            is_collective = any(op.opcode in COLLECTIVES for op in transfer.body)
            link = "collectives" if is_collective else "copies"
            ready = now
        begin = max(ready, self._link_free_at[link])
        self._ends[transfer] = begin + seconds
        self._link_free_at[link] = begin + seconds
        return begin

    def needed_by(self, kernel: Kernel) -> Sequence[Kernel]:
        """Returns the transfers whose consumer this kernel is."""
        return self._by_consumer.get(kernel, ())

    def wait(self, transfer: Kernel, now: float, consumer_seconds: float = 0) -> float:
        """Returns the seconds that the device loses if it needs the transfer's result at `now`.

        A consumer that runs beside the transfer needs the last part only when it ends itself,
        which is `consumer_seconds` later.
        """
        end = self._ends.get(transfer, 0)
        if transfer.overlap and transfer.overlap.runs_beside_consumer:
            end -= consumer_seconds
        waiting_seconds = end - now
        if waiting_seconds > 0:
            saved = self.fetch_weights(transfer, waiting_seconds)
            self._ends[transfer] -= saved
            return waiting_seconds - saved
        return 0

    def fetch_weights(self, transfer: Kernel, held_seconds: float) -> float:
        """Fetches weights while the transfer holds the device up. Returns the seconds saved."""
        if not transfer.overlap:
            return 0
        saved = min(held_seconds, self._filling_seconds, self._fetching_seconds)
        self._fetching_seconds -= saved
        return saved

    def _ready_time(self, overlap: Overlap, now: float) -> float:
        """Returns when a transfer could begin if its link were free."""
        if overlap.start == "with_round":
            return self._earliest_start
        if overlap.start == "ahead":
            has_room = self._turns[overlap.takes_room_of] if overlap.takes_room_of else 0
            has_input = self._ends.get(overlap.producer, 0) if overlap.producer else 0
            return max(self._earliest_start, has_room, has_input)
        if overlap.producer not in self._computations:  # It is a loop, a transfer or None.
            return now
        began, ended = self._computations[overlap.producer]
        return began if overlap.start == "with_producer" else ended


def _sums_replicas(transfer: Kernel, cluster: Slice) -> bool:
    """Says whether a predicted transfer is the all-reduce of plain data parallelism.

    One between slices of TPUs is not counted as such, since their hosts carry it out.
    """
    op = transfer.body[-1]
    device = cluster.device
    if op.opcode != "all-reduce" or not transfer.overlap or transfer.overlap.payload != "weights":
        return False
    is_left_to_hosts = device.assumptions.drives_collectives and crosses_hosts(op, cluster)
    return not is_left_to_hosts and not device.offloads_collectives


def held_share(
    transfer: Kernel, cluster: Slice, assumed: Assumptions, *, is_profiled: bool
) -> float:
    """Returns the share of an asynchronous transfer's time that it takes from the work beside it.

    On a GPU, a collective takes cores from other kernels, unless these are a profile's, whose
    times include that. A TPU's own core drives the steps of a ring, between the blocks of its
    matmuls.
    """
    op = transfer.body[-1]
    overlap = transfer.overlap
    if overlap and overlap.payload == "offloaded":
        return assumed.host_contention
    if op.opcode not in COLLECTIVES or op.opcode == "collective-permute":
        return 0
    if _sums_replicas(transfer, cluster):
        return assumed.exposed_gradient_share
    if assumed.collectives_take_cores:
        return 0 if is_profiled else assumed.weight_contention
    if not assumed.drives_collectives or cluster.device.offloads_collectives:
        return 0
    if not overlap and op.opcode != "all-gather":
        return 0

    ring_steps = max(1, group_size(op, cluster) - 1)
    share = assumed.held_ring_steps / ring_steps
    if overlap:
        is_of_weights = overlap.payload == "weights"
        share += assumed.weight_contention if is_of_weights else assumed.activation_contention
    return min(1, share)
