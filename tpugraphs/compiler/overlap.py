"""Which transfers a TPU's compiler would run beside other work, and between which kernels.

Light kernels, such as the conversion of a weight, move along with their transfer. So a transfer is
held only by the *heavy* ones around it: matmuls, custom calls, loops and other transfers.
"""

import heapq
from collections import defaultdict

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.compiler.scheduling import dependencies
from tpugraphs.compiler.simplify import changed_places
from tpugraphs.xla.attributes import group_of, pairs_of
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import COLLECTIVES, FREE, MATMULS, Kernel, Overlap, Schedule
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import HOST_SPACE


def overlap_transfers(
    schedule: Schedule, room: float, assumed: Assumptions, *, is_loop: bool = False
) -> float:
    """Marks each transfer. Returns the most bytes that arrive early.

    They must fit in `room`. If not one does, nothing is fetched for a loop's next round.
    """
    kernels = schedule.kernels
    inner = [
        overlap_transfers(each, room, assumed, is_loop=kernel.op.opcode == "while")
        for kernel in kernels
        for each in kernel.called
    ]
    if not (transfers := [*filter(_is_transfer, kernels)]):
        return max(inner, default=0)
    needs, users = dependencies(kernels), defaultdict(list)
    places = {kernel: place for place, kernel in enumerate(kernels)}
    changing = {*changed_places(schedule.root)} if is_loop else set()

    after: dict[Kernel, Kernel | None] = {}
    is_ahead: dict[Kernel, bool] = {}
    for kernel in kernels:
        found = (each if _is_heavy(each) else after[each] for each in needs[kernel])
        after[kernel] = max(filter(None, found), key=places.__getitem__, default=None)
        is_ahead[kernel] = not _reads_state(kernel, changing) and all(
            is_ahead[each] and (_is_transfer(each) or not _is_heavy(each)) for each in needs[kernel]
        )
        for each in needs[kernel]:
            users[each].append(kernel)

    before: dict[Kernel, Kernel | None] = {}
    is_stacked: dict[Kernel, bool] = {}  # All that becomes of it is an entry of a scan's results.
    for kernel in reversed(kernels):
        found = (each if _is_heavy(each) else before[each] for each in users[kernel])
        before[kernel] = min(filter(None, found), key=places.__getitem__, default=None)
        is_stacked[kernel] = kernel.hero.opcode == "dynamic-update-slice"
        if users[kernel]:
            is_stacked[kernel] = all(is_stacked[each] for each in users[kernel])
        is_stacked[kernel] |= _is_transfer(kernel) and kernel.op.shape.space == HOST_SPACE

    arriving = (k.op.bytes for k in transfers if is_ahead[k] and not k.op.shape.space)
    has_work = any(_is_heavy(kernel) and not _is_transfer(kernel) for kernel in kernels)
    early = heapq.nlargest(assumed.weights_fetched_ahead if has_work else 0, arriving)
    while 0 <= room < sum(early):  # If it does not fit anyway, its time is still of interest.
        early.pop()
    for kernel in transfers:
        is_of_next_round = is_ahead[kernel] and bool(early)
        is_pipelined = is_loop and (is_of_next_round or (is_stacked[kernel] and not before[kernel]))
        is_pipelined &= assumed.pipelines_transfers
        kernel.is_async = True
        kernel.overlap = Overlap(
            _link(kernel.op, assumed), after[kernel], before[kernel], is_ahead[kernel], is_pipelined
        )
    return max([sum(early), *inner])


def _is_transfer(kernel: Kernel) -> bool:
    return kernel.op.opcode in COLLECTIVES or opcodes.is_host_transfer(kernel.op)


def _is_heavy(kernel: Kernel) -> bool:
    is_call = kernel.op.opcode == "custom-call" and not opcodes.moves_nothing(kernel.op)
    return is_call or bool(kernel.called) or _is_transfer(kernel) or kernel.hero.opcode in MATMULS


def _reads_state(kernel: Kernel, changing: set[int]) -> bool:
    """Whether it reads an array that the rounds of its loop change. Their counter is none."""
    views = depth_first(
        kernel.reads if changing else (), lambda op: op.operands if op.opcode in FREE else ()
    )
    return any(
        op.opcode == "get-tuple-element"
        and op.operands[0].opcode == "parameter"
        and op.proto.tuple_index in changing
        and bool(op.shape.dims)
        for op in views
    )


def _link(op: Op, assumed: Assumptions) -> object:
    """Groups along different axes of a mesh have links of their own. The host's goes both ways."""
    if op.opcode not in COLLECTIVES:
        return "host", op.shape.space
    if op.bytes < assumed.small_transfer_bytes:
        return op  # It slips in between the packets of others.
    group = pairs_of(op)[:1].ravel() if op.opcode == "collective-permute" else group_of(op)
    return 1 if group is None or len(group) < 2 else abs(int(group[1] - group[0]))
