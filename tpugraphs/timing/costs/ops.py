"""Counts the cost of elementwise ops, matmuls, collectives, reductions and moves.

Each registered function adds one op's work to that of its kernel. The bytes of a kernel's operands
and results are counted elsewhere, once for the whole kernel.
"""

from math import log2, prod

from tpugraphs.compiler import opcodes
from tpugraphs.hardware.links import group_size, traffic_of
from tpugraphs.hardware.matrix_unit import matmul_of, with_stacked_taps
from tpugraphs.hardware.tiles import minor_axes, stored_elements
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, UNKNOWN_COUNT, Work
from tpugraphs.xla.control import trip_count
from tpugraphs.xla.kernels import COLLECTIVES, FREE, MATMULS
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape


@register(*opcodes.ELEMENTWISE)
def _elementwise(op: Op, work: Work) -> None:
    simple_ops, transcendental_ops = opcodes.elementwise_cost(op, work.device)
    elements = work.elements(op) * work.needed[op]
    work.add_vector("elementwise", elements * simple_ops)
    work.add_vector("transcendental", elements * transcendental_ops)


@register(*MATMULS)
def _matmul(op: Op, work: Work) -> None:
    matmul = matmul_of(op)
    if op.opcode == "convolution" and work.assumed.stacks_filter_taps:
        matmul = with_stacked_taps(op, matmul)
    work.add_matmul(op, matmul, work.needed[op])
    if op.opcode in work.assumed.unchecked_matmuls or is_mostly_zeros(op, work):
        work.mark_unchecked()


def is_mostly_zeros(matmul: Op, work: Work) -> bool:
    """Says whether a matmul is an expanded ragged dot.

    Its masked operand is mostly zeros, so it draws less power than the random matrices that were
    timed, and their rate may not hold for it.
    """
    return work.assumed.expands_ragged_dots and b"ragged_dot" in matmul.proto.metadata.op_name


@register(*COLLECTIVES)
def _collective(op: Op, work: Work) -> None:
    """Adds the part of a collective's traffic that its kernel waits for.

    A TPU's compiler may spread a ring over several fusions. One starts it and one ends it, and the
    matmuls in between carry its other steps unseen.
    """
    kernel_op = work.kernel.op
    awaited_steps = opcodes.ring_steps(kernel_op, work.assumed)
    share = 1.0
    if awaited_steps:
        ring_steps = max(1, group_size(op, work.cluster) - 1)
        share = awaited_steps / ring_steps
    elif work.has_matmul:
        share = 0
    elif op.opcode == "all-reduce" and kernel_op.bytes < op.bytes:
        # The kernel keeps only a part of the sum, so it is costed as a reduce-scatter.
        op = op.with_operands(op.operands)  # This is a copy.
        op.opcode = "reduce-scatter"
    traffic = traffic_of(op, work.cluster, has_latency=not work.kernel.shares_latency)
    for term, amount in traffic._asdict().items():
        seconds = amount * MICROSECOND if term == "hops" else amount  # Hops come as a count.
        work.terms[term] += share * seconds


@register("send", "recv", "infeed", "outfeed")
def _transfer(op: Op, work: Work) -> None:
    """Adds a transfer to or from a neighbouring device, or else the host."""
    payload = op.operands[0] if op.opcode in ("send", "outfeed") else op
    if op.opcode in ("send", "recv") and not op.proto.is_host_transfer:
        work.terms["neighbour"] += payload.shape.bytes / work.device.link_bandwidth
    else:
        work.add_host_work(payload.shape.bytes, f"the host's side of a {op.opcode}")


@register("reduce")
def _reduce(op: Op, work: Work) -> None:
    """Combines each element once. Reducing the most minor axis must also combine across lanes."""
    operand = op.operands[0]
    share = work.needed[op]
    work.add_vector("elementwise", work.elements(operand) * share * opcodes.combiner_steps(op))
    axes = minor_axes(operand.shape)
    if axes and axes[0] in op.proto.dimensions:
        work.add_vector("reduction", op.shape.elements * share * work.assumed.lane_reduction_ops)


@register("reduce-window", "select-and-scatter")
def _window(op: Op, work: Work) -> None:
    """Combines a whole window for each output, unless it is a cumulative sum done as a tree."""
    window_size = prod(dimension.size for dimension in op.proto.window.dimensions)
    # A select-and-scatter has one window for each element of its second operand.
    by_window = op.operands[1] if op.opcode == "select-and-scatter" else op
    windows = stored_elements(by_window.shape, work.device)
    is_long = window_size > work.assumed.longest_plain_window
    is_cumulative = is_long and op.shape.dims == op.operands[0].shape.dims
    ops_per_window: float = window_size
    if is_cumulative and work.assumed.cumulative_tree_ops:
        ops_per_window = work.assumed.cumulative_tree_ops * log2(window_size)
    combinations = windows * work.needed[op] * ops_per_window
    work.add_vector("reduction", combinations * opcodes.combiner_steps(op))


@register("batch-norm-training", "batch-norm-grad")
def _batch_norm(op: Op, work: Work) -> None:
    forward_ops, backward_ops = work.assumed.batch_norm_ops
    ops_per_element = backward_ops if op.opcode == "batch-norm-grad" else forward_ops
    work.add_vector("elementwise", work.elements(op.operands[0]) * ops_per_element)


@register(*opcodes.MOVES)
def _rearrangement(op: Op, work: Work) -> None:
    """Adds the work of an op that only moves elements, which costs most if they change lanes."""
    if op.opcode == "dynamic-update-slice":  # Only the update's elements move.
        update = op.operands[1].shape
        elements = stored_elements(update, work.device)
        _add_partial_tiles(op.shape, update, work)
    else:
        elements = work.elements(op) * work.needed[op]
    if op.operands and not work.has_matmul and opcodes.moves_lanes(op):
        work.add_vector("relayout", elements)
    elif op.opcode not in ("broadcast", "reshape", "transpose", "copy"):
        work.add_vector("elementwise", elements * work.assumed.moving_ops)


def _add_partial_tiles(array: Shape, update: Shape, work: Work) -> None:
    """Adds a whole tile's traffic for each row, if an update has fewer rows than a tile."""
    axes = minor_axes(array)
    if len(array.tile) < 2 or len(axes) < 2:
        return
    tile_rows = array.tile[0]
    row_axis = axes[1]
    if tile_rows and update.dims[row_axis] < min(tile_rows, array.dims[row_axis]):
        work.terms["partial_tiles"] += update.bytes * tile_rows / work.device.memory_bandwidth


@register("while")
def _small_loop(loop: Op, work: Work) -> None:
    """Adds the work of a loop that the CPU's compiler has put inside a kernel."""
    ops = [op for body in loop.called for op in body.ops if op.opcode not in FREE]
    elements = sum(op.shape.elements for op in ops if not opcodes.updates_in_place(op))
    rounds = trip_count(loop)
    if rounds is None:
        rounds = 1
        work.unknown = UNKNOWN_COUNT
    per_op, per_element = work.assumed.inner_loop_ops
    work.add_vector("elementwise", rounds * (per_op * len(ops) + per_element * elements))
