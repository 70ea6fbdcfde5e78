"""Counts the cost of elementwise ops, matmuls, collectives, moves and custom calls.

Each registered function adds one op's work to that of its kernel. The bytes of a kernel's operands
and results are counted elsewhere, once for the whole kernel.
"""

from math import log2, prod

from tpugraphs.compiler import opcodes
from tpugraphs.hardware.attention import attention_of
from tpugraphs.hardware.links import group_size, traffic_of
from tpugraphs.hardware.matrix_unit import Matmul, dot_matmul, matmul_of, matmul_rate
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.hardware.tiles import LANES, minor_axes, stored_elements
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, UNKNOWN_COUNT, Work
from tpugraphs.xla.attributes import StatedCost, backend_setting, stated_cost
from tpugraphs.xla.control import trip_count
from tpugraphs.xla.kernels import COLLECTIVES, FREE, MATMULS
from tpugraphs.xla.messages import text
from tpugraphs.xla.pallas_cost import PallasCost, pallas_cost
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape

# The shipped model has learned from no measurement of these opcodes on these platforms.
_UNCHECKED_MATMULS = {"tpu": ("ragged-dot", "scaled-dot"), "gpu": ("convolution", "scaled-dot")}
# These are XLA's names for NumPy's narrow types. A Pallas kernel multiplies any other as bfloat16.
_NARROW_TYPES = {"int8": "s8", "int4": "s4", "float8": "f8"}


@register(*opcodes.ELEMENTWISE)
def _elementwise(op: Op, work: Work) -> None:
    simple_ops, transcendental_ops = opcodes.elementwise_cost(op, work.device)
    elements = work.elements(op) * work.needed[op]
    work.add_vector("elementwise", elements * simple_ops)
    work.add_vector("transcendental", elements * transcendental_ops)


@register(*MATMULS)
def _matmul(op: Op, work: Work) -> None:
    work.add_matmul(op, matmul_of(op), work.needed[op])
    if op.opcode in _UNCHECKED_MATMULS.get(work.device.platform, ()) or _is_mostly_zeros(op, work):
        work.mark_unchecked()


def _is_mostly_zeros(matmul: Op, work: Work) -> bool:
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
        op = op.reading(op.operands)  # This is a copy.
        op.opcode = "reduce-scatter"
    for term, amount in traffic_of(op, work.cluster)._asdict().items():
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
        work.add_vector("reduction", op.shape.elements * share * LANES)


@register("reduce-window", "select-and-scatter")
def _window(op: Op, work: Work) -> None:
    """Combines a whole window for each output, unless it is a cumulative sum done as a tree."""
    window_size = prod(dimension.size for dimension in op.proto.window.dimensions)
    # A select-and-scatter has one window for each element of its second operand.
    windows = work.elements(op.operands[1] if op.opcode == "select-and-scatter" else op)
    is_cumulative = window_size > LANES and op.shape.dims == op.operands[0].shape.dims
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
    """Adds the work of a loop that the CPU's compiler has put inside a kernel.

    In each round, an op costs one operation, and one more for each element that it makes.
    """
    ops = [op for body in loop.called for op in body.ops if op.opcode not in FREE]
    elements = sum(op.shape.elements for op in ops if not opcodes.updates_in_place(op))
    rounds = trip_count(loop)
    if rounds is None:
        rounds = 1
        work.unknown = UNKNOWN_COUNT
    work.add_vector("elementwise", rounds * (len(ops) + elements))


@register("fusion")
def _closed_fusion(op: Op, work: Work) -> None:
    """Adds the stated work of a fusion whose inside the profile does not show."""
    if opcodes.moves_nothing(op):
        return
    has_matmul = op.proto.fusion_kind in (b"kOutput", b"kConvolution")
    stated = stated_cost(op)
    if stated:
        _add_stated(stated, "matmul" if has_matmul else "elementwise", work)
    elif has_matmul:
        work.count_only_bytes("a fusion whose matmul is not shown")


@register("custom-call")
def _custom_call(op: Op, work: Work) -> None:
    """Adds the work that a custom call's backend config gives, if no pattern matches the call."""
    if opcodes.moves_nothing(op):
        return
    counted = pallas_cost(op)
    stated = stated_cost(op)
    if counted:
        _add_pallas_kernel(counted, work)
    elif stated and (stated.flops or stated.bytes_accessed):
        _add_stated(stated, "custom", work)
    else:
        work.count_only_bytes(text(op.proto.custom_call_target) or op.opcode)


def _add_pallas_kernel(cost: PallasCost, work: Work) -> None:
    """Adds the work that was counted in a Pallas kernel while it was lowered."""
    device = work.device
    # A device's rates are those of all its cores, so a grid that runs on only one takes longer.
    uses_all_cores = cost.is_parallel or work.assumed.shares_grids_among_cores
    slowdown = 1 if uses_all_cores else device.cores

    for block, count in cost.matmuls.items():
        matmul = Matmul(count, block.m, block.k, block.n)
        type_family = block.dtype.partition("_")[0]  # That of "float8_e4m3fn" is "float8".
        rate = device.flops_in(_NARROW_TYPES.get(type_family, "bf16"))
        padded_flops = matmul.padded_flops(device.matrix_size)
        work.flops += matmul.flops
        work.padded_flops += padded_flops
        work.terms["matmul"] += slowdown * padded_flops / rate

    if cost.matmuls:
        operations = cost.vector_ops + work.assumed.ops_with_exponential * cost.transcendental_ops
        work.add_vector("between_matmuls", slowdown * operations)
    else:
        work.add_vector("elementwise", slowdown * cost.vector_ops)
        work.add_vector("transcendental", slowdown * cost.transcendental_ops)

    work.terms["grid_step"] += MICROSECOND * cost.steps * slowdown / device.cores
    # A block is fetched only one step ahead, so a short step waits for it.
    work.terms["fetch"] += work.assumed.fetch_seconds * cost.fetches * slowdown / device.cores
    work.derived_bytes = (cost.read_bytes, cost.written_bytes)
    if cost.has_unknown_count:
        work.unknown = "the kernel has a loop or a grid of no known count, which counts once"


def _add_stated(cost: StatedCost, flops_term: str, work: Work) -> None:
    """Adds a stated cost, whose FLOPs count towards this term of the roofline."""
    work.stated_bytes += cost.bytes_accessed
    work.add_vector("transcendental", cost.transcendentals)
    if flops_term in UNITS["vector"]:
        work.add_vector(flops_term, cost.flops)
    else:
        work.add_flops(flops_term, cost.flops, work.device.matrix_flops)


@register(custom_call=text(opcodes.HOST_COMPUTE))
def _on_host(op: Op, work: Work) -> None:
    work.add_host_work(0, "what the host computes")


@register(custom_call=r"\S*callback")
def _callback(op: Op, work: Work) -> None:
    """Adds the transfer of a callback's operands to the host, and of its results back."""
    moved_bytes = sum(array.bytes for array in (op, *op.operands))
    work.add_host_work(moved_bytes, "a callback")


@register(custom_call=r"__cublas\$(?!triangular)")
def _cublas_matmul(op: Op, work: Work) -> None:
    axes = backend_setting(op, "gemm_backend_config", "dot_dimension_numbers")
    if not axes:
        work.count_only_bytes(text(op.proto.custom_call_target))
        return
    # Protobuf's JSON has 64-bit integers as text.
    batch_axes = [int(axis) for axis in axes.get("lhs_batch_dimensions", ())]
    contracting_axes = [int(axis) for axis in axes.get("lhs_contracting_dimensions", ())]
    left, right = op.operands[:2]
    if _is_mostly_zeros(op, work):
        work.mark_unchecked()
    work.add_matmul(op, dot_matmul(left.shape.dims, right.shape.dims, batch_axes, contracting_axes))


@register(custom_call=r"__cudnn\$fmha")
def _cudnn_attention(op: Op, work: Work) -> None:
    """Adds the work of cuDNN's flash attention, forwards or backwards."""
    attention = attention_of(op)
    if attention is None:
        work.count_only_bytes(text(op.proto.custom_call_target))
        return
    work.product = attention
    work.terms["launch"] += work.assumed.attention_launches * MICROSECOND
    for keys_or_values in op.operands[1:3]:
        work.needed[keys_or_values] *= attention.read_share
    work.add_vector("transcendental", attention.scores)
    rate = work.device.flops_in("f8" if op.shape.bits == 8 else "bf16")
    slowdown = work.assumed.backward_attention_slowdown if attention.is_backward else 1
    work.add_flops("custom", attention.flops, rate / slowdown)


@register(custom_call=r"__cudnn\$conv")
def _cudnn_convolution(op: Op, work: Work) -> None:
    """Adds the work of cuDNN's convolution, or of either of its gradients.

    All three take as many FLOPs as the forward pass. They differ in which of their arrays have the
    shapes of that pass's output and of its filter.
    """
    first, second = op.operands[:2]
    if b"BackwardInput" in op.proto.custom_call_target:
        output_shape = first.shape
        filter_shape = second.shape
    elif b"BackwardFilter" in op.proto.custom_call_target:
        output_shape = second.shape
        filter_shape = op.shape
    else:
        output_shape = op.shape
        filter_shape = second.shape
    output_features = max(1, filter_shape.dims[op.proto.convolution.kernel_output_feature])
    flops = 2 * output_shape.elements * filter_shape.elements / output_features
    work.add_flops("convolution", flops, matmul_rate(op, work.device))
    work.mark_unchecked()
