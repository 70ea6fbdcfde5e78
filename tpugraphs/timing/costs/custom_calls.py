"""Counts the cost of custom calls: Pallas kernels, cuBLAS, cuDNN, and work on the host.

A fusion whose inside a profile does not show is costed here too, since it also states its own cost.
"""

from tpugraphs.compiler import opcodes
from tpugraphs.hardware.attention import attention_of
from tpugraphs.hardware.matrix_unit import Matmul, dot_matmul
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.timing.costs.ops import is_mostly_zeros
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.attributes import StatedCost, backend_setting, stated_cost
from tpugraphs.xla.messages import text
from tpugraphs.xla.pallas_cost import PallasCost, pallas_cost
from tpugraphs.xla.program import Op

# These are XLA's names for NumPy's narrow types. A Pallas kernel multiplies any other as bfloat16.
_NARROW_TYPES = {"int8": "s8", "int4": "s4", "float8": "f8"}


@register("fusion")
def _closed_fusion(op: Op, work: Work) -> None:
    """Adds the stated work of a fusion whose inside the profile does not show."""
    if opcodes.is_idle(op):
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
    if opcodes.is_idle(op):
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
        padded_flops = matmul.padded_flops(device)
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
    work.pallas_bytes = (cost.read_bytes, cost.written_bytes)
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
    if is_mostly_zeros(op, work):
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
    axes = op.proto.convolution
    groups = max(1, op.proto.feature_group_count)
    output_features = max(1, filter_shape.dims[axes.kernel_output_feature])
    pixels = output_shape.elements / output_features
    inputs_per_output = filter_shape.elements / output_features
    taps = inputs_per_output / max(1, filter_shape.dims[axes.kernel_input_feature])
    work.add_matmul(op, Matmul(groups, pixels, inputs_per_output, output_features / groups, taps))
