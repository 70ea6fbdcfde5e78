"""The costs of elementwise ops, matmuls, collectives, moves and custom calls."""

from math import log2, prod
from typing import Any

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
from tpugraphs.xla.program import Op

_UNCHECKED_MATMULS = {"tpu": ("ragged-dot", "scaled-dot"), "gpu": ("convolution", "scaled-dot")}
_NARROW = {"int8": "s8", "int4": "s4", "float8": "f8"}


@register(*opcodes.ELEMENTWISE)
def _elementwise(op: Op, work: Work) -> None:
    simple, transcendental = opcodes.elementwise_cost(op, work.device)
    work.add_vector("elementwise", (elements := work.elements(op) * work.needed[op]) * simple)
    work.add_vector("transcendental", elements * transcendental)


@register(*MATMULS)
def _matmul(op: Op, work: Work) -> None:
    work.add_matmul(op, matmul_of(op), work.needed[op])
    if op.opcode in _UNCHECKED_MATMULS.get(work.device.platform, ()) or _is_mostly_zeros(op, work):
        work.mark_unchecked()


def _is_mostly_zeros(matmul: Op, work: Work) -> bool:
    """An expanded ragged dot draws less power than the random matrices that were timed."""
    return work.assumed.expands_ragged_dots and b"ragged_dot" in matmul.proto.metadata.op_name


@register(*COLLECTIVES)
def _collective(op: Op, work: Work) -> None:
    kernel, share = work.kernel, 1.0
    # A fusion starts or ends a ring, and the matmuls between carry its other steps unseen.
    if steps := opcodes.ring_steps(kernel.op, work.assumed):
        share = steps / max(1, group_size(op, work.cluster) - 1)
    elif work.has_matmul:
        share = 0
    elif op.opcode == "all-reduce" and kernel.op.bytes < op.bytes:
        op = op.reading(op.operands)
        op.opcode = "reduce-scatter"
    for term, seconds in traffic_of(op, work.cluster)._asdict().items():
        work.terms[term] += share * (seconds * MICROSECOND if term == "hops" else seconds)


@register("send", "recv", "infeed", "outfeed")
def _transfer(op: Op, work: Work) -> None:
    size = (op.operands[0] if op.opcode in ("send", "outfeed") else op).shape.bytes
    if op.opcode in ("send", "recv") and not op.proto.is_host_transfer:
        work.terms["neighbour"] += size / work.device.link_bandwidth
    else:
        work.add_host_work(size, f"the host's side of a {op.opcode}")


@register("reduce")
def _reduce(op: Op, work: Work) -> None:
    source, share = op.operands[0], work.needed[op]
    work.add_vector("elementwise", work.elements(source) * share * opcodes.combiner_steps(op))
    if {*minor_axes(source.shape)[:1]} & {*op.proto.dimensions}:  # Across lanes.
        work.add_vector("reduction", op.shape.elements * share * LANES)


@register("reduce-window", "select-and-scatter")
def _window(op: Op, work: Work) -> None:
    window: float = prod(dimension.size for dimension in op.proto.window.dimensions)
    outputs = work.elements(op.operands[1] if op.opcode == "select-and-scatter" else op)
    is_cumulative = window > LANES and op.shape.dims == op.operands[0].shape.dims
    if is_cumulative and work.assumed.cumulative_tree_ops:
        window = work.assumed.cumulative_tree_ops * log2(window)
    work.add_vector("reduction", outputs * work.needed[op] * window * opcodes.combiner_steps(op))


@register("batch-norm-training", "batch-norm-grad")
def _batch_norm(op: Op, work: Work) -> None:
    forward, backward = work.assumed.batch_norm_ops
    steps = backward if op.opcode == "batch-norm-grad" else forward
    work.add_vector("elementwise", work.elements(op.operands[0]) * steps)


@register(*opcodes.MOVES)
def _rearrangement(op: Op, work: Work) -> None:
    elements = work.elements(op) * work.needed[op]
    if op.opcode == "dynamic-update-slice":
        whole, update = op.shape, op.operands[1].shape
        elements, rows = stored_elements(update, work.device), minor_axes(whole)[1:]
        height = whole.tile[0] if len(whole.tile) > 1 and rows else 0
        if height and update.dims[rows[0]] < min(height, whole.dims[rows[0]]):  # A tile a row.
            work.terms["partial_tiles"] += update.bytes * height / work.device.memory_bandwidth
    if op.operands and not work.has_matmul and opcodes.moves_lanes(op):
        work.add_vector("relayout", elements)
    elif op.opcode not in ("broadcast", "reshape", "transpose", "copy"):
        work.add_vector("elementwise", elements * work.assumed.moving_ops)


@register("while")
def _small_loop(loop: Op, work: Work) -> None:
    """One that the CPU's compiler has put inside a kernel."""
    ops = [op for body in loop.called for op in body.ops if op.opcode not in FREE]
    sizes = (op.shape.elements for op in ops if not opcodes.updates_in_place(op))
    if (count := trip_count(loop)) is None:
        count, work.unknown = 1, UNKNOWN_COUNT
    work.add_vector("elementwise", count * (len(ops) + sum(sizes)))


@register("fusion")
def _closed_fusion(op: Op, work: Work) -> None:
    """One whose inside the profile does not show."""
    is_matmul = op.proto.fusion_kind in (b"kOutput", b"kConvolution")
    if opcodes.moves_nothing(op):
        return
    if stated := stated_cost(op):
        _add_stated(stated, "matmul" if is_matmul else "elementwise", work)
    elif is_matmul:
        work.count_only_bytes("a fusion whose matmul is not shown")


@register("custom-call")
def _custom_call(op: Op, work: Work) -> None:
    target, stated = text(op.proto.custom_call_target), stated_cost(op)
    if opcodes.moves_nothing(op):
        return
    if isinstance(derived := backend_setting(op, "derived"), dict):
        _add_derived(derived, work)
    elif stated and (stated.flops or stated.bytes_accessed):
        _add_stated(stated, "custom", work)
    else:
        work.count_only_bytes(target or op.opcode)


def _add_derived(derived: dict[str, Any], work: Work) -> None:
    """Of a Pallas kernel, as `compiler/pallas.py` found it."""
    device = work.device
    alone = 1 if derived["is_parallel"] or work.assumed.shares_grids_among_cores else device.cores
    for dtype, m, k, n, count in derived["matmuls"]:
        matmul, rate = (
            Matmul(count, m, k, n),
            device.flops_in(_NARROW.get(dtype.partition("_")[0], "bf16")),
        )
        work.flops += matmul.flops
        work.padded_flops += (padded := matmul.padded_flops(device.matrix_size))
        work.terms["matmul"] += alone * padded / rate
    if derived["matmuls"]:
        operations = (
            derived["vector"] + work.assumed.ops_with_exponential * derived["transcendental"]
        )
        work.add_vector("between_matmuls", alone * operations)
    else:
        work.add_vector("elementwise", alone * derived["vector"])
        work.add_vector("transcendental", alone * derived["transcendental"])
    work.terms["grid_step"] += MICROSECOND * derived["steps"] * alone / device.cores
    # A block is fetched only one step ahead, so a short step waits for it.
    work.terms["fetch"] += (
        work.assumed.fetch_seconds * derived.get("fetches", 0) * alone / device.cores
    )
    work.derived_bytes = derived["read"], derived["written"]
    if derived["has_unknown_count"]:
        work.unknown = "the kernel has a loop or a grid of no known count, which counts once"


def _add_stated(cost: StatedCost, term: str, work: Work) -> None:
    work.stated_bytes += cost.bytes_accessed
    work.add_vector("transcendental", cost.transcendentals)
    if term in UNITS["vector"]:
        work.add_vector(term, cost.flops)
    else:
        work.add_flops(term, cost.flops, work.device.matrix_flops)


@register(custom_call=text(opcodes.HOST_COMPUTE))
def _on_host(op: Op, work: Work) -> None:
    work.add_host_work(0, "what the host computes")


@register(custom_call=r"\S*callback")
def _callback(op: Op, work: Work) -> None:
    work.add_host_work(sum(each.bytes for each in (op, *op.operands)), "a callback")


@register(custom_call=r"__cublas\$(?!triangular)")
def _cublas(op: Op, work: Work) -> None:
    if not (axes := backend_setting(op, "gemm_backend_config", "dot_dimension_numbers")):
        return work.count_only_bytes(text(op.proto.custom_call_target))
    roles = (map(int, axes.get(f"lhs_{role}_dimensions", ())) for role in ("batch", "contracting"))
    left, right = (operand.shape.dims for operand in op.operands[:2])
    if _is_mostly_zeros(op, work):
        work.mark_unchecked()
    return work.add_matmul(op, dot_matmul(left, right, *roles))


@register(custom_call=r"__cudnn\$fmha")
def _cudnn_attention(op: Op, work: Work) -> None:
    if (attention := attention_of(op)) is None:
        return work.count_only_bytes(text(op.proto.custom_call_target))
    work.product = attention
    work.terms["launch"] += work.assumed.attention_launches * MICROSECOND
    for cached in op.operands[1:3]:
        work.needed[cached] *= attention.read_share
    work.add_vector("transcendental", attention.scores)
    rate = work.device.flops_in("f8" if op.shape.bits == 8 else "bf16")
    slower = work.assumed.backward_attention_slowdown if attention.is_backward else 1
    return work.add_flops("custom", attention.flops, rate / slower)


@register(custom_call=r"__cudnn\$conv")
def _cudnn_convolution(op: Op, work: Work) -> None:
    """Forwards or backwards, it has an image, a filter and a result, in some order."""
    first, second = (operand.shape for operand in op.operands[:2])
    result, kernel = op.shape, second
    if b"BackwardInput" in op.proto.custom_call_target:
        result = first
    elif b"BackwardFilter" in op.proto.custom_call_target:
        result, kernel = second, op.shape
    features = max(1, kernel.dims[op.proto.convolution.kernel_output_feature])
    flops = 2 * result.elements * kernel.elements / features
    work.add_flops("convolution", flops, matmul_rate(op, work.device))
    work.mark_unchecked()
