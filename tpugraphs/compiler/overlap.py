"""Decides which transfers run beside other work, and between which kernels.

This stands for XLA's LatencyHidingScheduler, its CollectivePipeliner, and the collective matmuls
of its partitioner's windowed einsum, and for its AllReduceCombiner. Every decision is recorded in
the transfer's kernel. None depends on how long a kernel takes, so the timeline can play them out
under any time model.

Light kernels, such as the conversion of a weight, move along with their transfer. So a transfer of
weights is held only by the *heavy* ones around it: matmuls, custom calls, loops and other
transfers. Activations are on the critical path, and so the light kernels around them count too.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.compiler.scheduling import dependencies
from tpugraphs.xla.attributes import group_of, pairs_of
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import (
    COLLECTIVES,
    FREE,
    MATMULS,
    Kernel,
    Overlap,
    Payload,
    Schedule,
    Start,
)
from tpugraphs.xla.program import Op, changed_loop_state, parameter_index
from tpugraphs.xla.shapes import HOST_SPACE

# An all-reduce is a reduce-scatter and then an all-gather, so it is in both.
_GATHERS = ("all-gather", "all-reduce")
_SUMS = ("reduce-scatter", "all-reduce")


def overlap_transfers(
    schedule: Schedule, free_bytes: float, assumed: Assumptions, *, is_loop: bool = False
) -> float:
    """Gives each transfer its `Overlap`, also inside loops and branches.

    Args:
        schedule: the kernels, in their final order.
        free_bytes: the memory that is left for arrays that arrive early. If not one of them fits,
            nothing is fetched for a loop's next round.
        assumed: the platform's table.
        is_loop: whether the schedule is a round of a loop.

    Returns:
        The most bytes that have arrived early at any one time.
    """
    inner_bytes = [
        overlap_transfers(inner, free_bytes, assumed, is_loop=kernel.op.opcode == "while")
        for kernel in schedule.kernels
        for inner in kernel.called
    ]
    transfers = [kernel for kernel in schedule.kernels if _is_transfer(kernel)]
    if not transfers:
        return max(inner_bytes, default=0)

    flow = _Dataflow(schedule, is_loop=is_loop)
    early_sizes = _early_sizes(schedule, flow, free_bytes, assumed)
    may_pipeline = is_loop and assumed.pipelines_transfers
    prefetches: list[Kernel] = []
    for transfer in transfers:
        is_for_next_round = transfer in flow.prefetchable and bool(early_sizes)
        is_of_last_round = transfer in flow.only_stored and flow.consumers[transfer] is None
        is_pipelined = may_pipeline and (is_for_next_round or is_of_last_round)
        transfer.is_async = True
        transfer.overlap = _overlap(transfer, flow, prefetches, assumed, is_pipelined=is_pipelined)
        if transfer.overlap.start == "ahead":
            prefetches.append(transfer)
    if assumed.combines_all_reduces:
        _combine_all_reduces(transfers, flow, assumed)
    return max([sum(early_sizes), *inner_bytes])


def _combine_all_reduces(transfers: list[Kernel], flow: "_Dataflow", assumed: Assumptions) -> None:
    """Fills buckets with all-reduces over the same devices, which the same kernel waits for.

    A bucket is sent as one all-reduce, so only its first member pays the latency.
    """
    filled_bytes: dict[Hashable, float] = {}
    for transfer in transfers:
        op = transfer.op
        if op.opcode != "all-reduce":
            continue
        group = group_of(op)
        devices = None if group is None else group.tobytes()
        key = (devices, op.shape.dtype, flow.consumers[transfer])
        together_bytes = filled_bytes.get(key, math.inf) + op.bytes
        transfer.shares_latency = together_bytes <= assumed.combined_bytes
        filled_bytes[key] = together_bytes if transfer.shares_latency else op.bytes


class _Dataflow:
    """What the kernels of one schedule need of each other.

    Attributes:
        producers: for each kernel, the last heavy one that it needs, also through light ones.
        consumers: for each kernel, the first heavy one that needs it, in the same way.
        prefetchable: the kernels that need no heavy work but transfers, and no array that their
            loop changes. They read only arguments, so they can run early.
        only_stored: the kernels whose results only go to the host, or into a scan's stack.
    """

    def __init__(self, schedule: Schedule, *, is_loop: bool) -> None:
        self.producers: dict[Kernel, Kernel | None] = {}
        self.consumers: dict[Kernel, Kernel | None] = {}
        self.prefetchable: set[Kernel] = set()
        self.only_stored: set[Kernel] = set()
        self._users: dict[Kernel, list[Kernel]] = defaultdict(list)
        self._needs = dependencies(schedule.kernels)
        self._positions = {kernel: position for position, kernel in enumerate(schedule.kernels)}
        self._heavy = {kernel for kernel in schedule.kernels if _is_heavy(kernel)}
        self._changed_state = changed_loop_state(schedule.root) if is_loop else set()

        for kernel in schedule.kernels:
            self._look_back(kernel, self._needs[kernel])
            for needed in self._needs[kernel]:
                self._users[needed].append(kernel)
        for kernel in reversed(schedule.kernels):
            self._look_ahead(kernel, self._users[kernel])

    def last_needed(self, kernel: Kernel) -> Kernel | None:
        """Returns the last kernel whose result this one reads, whether it is heavy or light."""
        return max(self._needs[kernel], key=self._positions.__getitem__, default=None)

    def first_user(self, kernel: Kernel) -> Kernel | None:
        """Returns the first kernel that reads this one's result, whether it is heavy or light."""
        return min(self._users[kernel], key=self._positions.__getitem__, default=None)

    def _look_back(self, kernel: Kernel, needs: set[Kernel]) -> None:
        """Finds the kernel's producer, and whether it is prefetchable."""
        nearest = (needed if needed in self._heavy else self.producers[needed] for needed in needs)
        producers = filter(None, nearest)
        self.producers[kernel] = max(producers, key=self._positions.__getitem__, default=None)

        has_early_inputs = needs <= self.prefetchable and all(
            map(_is_transfer, needs & self._heavy)
        )
        if has_early_inputs and not self._reads_changed_state(kernel):
            self.prefetchable.add(kernel)

    def _look_ahead(self, kernel: Kernel, users: list[Kernel]) -> None:
        """Finds the kernel's consumer, and whether its results are only stored."""
        nearest = (user if user in self._heavy else self.consumers[user] for user in users)
        consumers = filter(None, nearest)
        self.consumers[kernel] = min(consumers, key=self._positions.__getitem__, default=None)

        if users:
            is_stacked = self.only_stored.issuperset(users)
        else:
            is_stacked = kernel.hero.opcode == "dynamic-update-slice"
        goes_to_host = _is_transfer(kernel) and kernel.op.shape.space == HOST_SPACE
        if is_stacked or goes_to_host:
            self.only_stored.add(kernel)

    def _reads_changed_state(self, kernel: Kernel) -> bool:
        """Says whether the kernel reads an array that its loop changes. A counter is no array."""
        if not self._changed_state:
            return False
        sources = depth_first(kernel.reads, lambda op: op.operands if op.opcode in FREE else ())
        return any(parameter_index(op) in self._changed_state and op.shape.dims for op in sources)


def _early_sizes(
    schedule: Schedule, flow: _Dataflow, free_bytes: float, assumed: Assumptions
) -> list[float]:
    """Returns the bytes of the largest arrays that may all have arrived early at once."""
    has_work = any(_is_heavy(kernel) and not _is_transfer(kernel) for kernel in schedule.kernels)
    if not has_work:
        return []
    prefetched = [kernel.op for kernel in flow.prefetchable if _is_transfer(kernel)]
    sizes_in_main_memory = [op.bytes for op in prefetched if not op.shape.space]
    sizes = heapq.nlargest(round(assumed.weights_fetched_ahead), sizes_in_main_memory)
    # A program that does not fit anyway keeps them all, since its time is still of interest.
    while 0 <= free_bytes < sum(sizes):
        sizes.pop()
    return sizes


def _overlap(
    transfer: Kernel,
    flow: _Dataflow,
    earlier_prefetches: list[Kernel],
    assumed: Assumptions,
    *,
    is_pipelined: bool,
) -> Overlap:
    """Returns all decisions about one transfer."""
    link = _link(transfer.op, assumed)
    payload = _payload(transfer, flow, is_pipelined=is_pipelined)
    if is_pipelined:  # What makes its input, or needs its result, belongs to another round.
        return Overlap(link, payload, "with_round")

    opcode = transfer.op.opcode
    producer = flow.producers[transfer]
    consumer = flow.consumers[transfer]
    start: Start = "after_producer"
    takes_room_of = None
    if transfer in flow.prefetchable:
        start = "ahead"
        if 0 < round(assumed.weights_fetched_ahead) <= len(earlier_prefetches):
            takes_room_of = earlier_prefetches[-round(assumed.weights_fetched_ahead)]
    elif opcode in _SUMS and _is_split_matmul(producer, transfer, assumed):
        start = "with_producer"
    runs_beside_consumer = opcode in _GATHERS and _is_split_matmul(consumer, transfer, assumed)
    if payload == "activations" and start == "after_producer":
        producer = flow.last_needed(transfer)
    if payload == "activations" and not runs_beside_consumer:
        consumer = flow.first_user(transfer)
    return Overlap(link, payload, start, producer, takes_room_of, consumer, runs_beside_consumer)


def _payload(transfer: Kernel, flow: _Dataflow, *, is_pipelined: bool) -> Payload:
    """Returns what a transfer carries. What no heavy kernel needs counts as a weight's gradient."""
    if transfer.op.opcode not in COLLECTIVES:
        return "offloaded"
    if is_pipelined or transfer in flow.prefetchable or flow.consumers[transfer] is None:
        return "weights"
    return "activations"


def _is_split_matmul(kernel: Kernel | None, transfer: Kernel, assumed: Assumptions) -> bool:
    """Says whether the kernel is a matmul that is worked in parts, in step with the transfer.

    A vector, such as the sums of a batch norm, is neither a matmul's operand nor its result.
    """
    if not assumed.splits_collective_matmuls or kernel is None:
        return False
    return kernel.hero.opcode in MATMULS and len(transfer.op.shape.dims) > 1


def _is_transfer(kernel: Kernel) -> bool:
    return kernel.op.opcode in COLLECTIVES or opcodes.is_host_transfer(kernel.op)


def _is_heavy(kernel: Kernel) -> bool:
    is_call = kernel.op.opcode == "custom-call" and not opcodes.is_idle(kernel.op)
    return is_call or bool(kernel.called) or _is_transfer(kernel) or kernel.hero.opcode in MATMULS


def _link(op: Op, assumed: Assumptions) -> Hashable:
    """Returns a key that is equal for transfers that must take turns.

    Each axis of a mesh has links of its own, and is known by the stride between the devices along
    it. The host's link carries both directions at once.
    """
    if op.opcode not in COLLECTIVES:
        return "host", op.shape.space
    if op.bytes < assumed.small_transfer_bytes:
        return op  # It slips in between the packets of others, as if it had a link to itself.
    devices = pairs_of(op)[:1].ravel() if op.opcode == "collective-permute" else group_of(op)
    if devices is None or len(devices) < 2:
        return 1
    return abs(int(devices[1] - devices[0]))
