"""Finds matmuls in float32, in a program that is otherwise in bfloat16.

One float32 weight or constant is enough to cause these, since JAX promotes all that it meets.
"""

from collections.abc import Iterator

from tpugraphs.hardware.matrix_unit import matmul_rate
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding
from tpugraphs.xla.kernels import Kernel
from tpugraphs.xla.program import Op

_NARROWED_SHARE = 0.5  # An array in bfloat16 takes half the bytes that it does in float32.
_TERMS_THAT_MOVE_BYTES = (*UNITS["memory"], "ring", "exchange", "neighbour")
_ADVICE = (
    "Values become float32 here and reach a matmul in that type, while the rest is bfloat16. Cast "
    "them, or the weight or constant that widens them."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    """Yields one finding for all matmuls of the forward pass that read float32."""
    if evidence.plan.cluster.device.platform == "cpu" or not _uses_bfloat16(evidence):
        return
    forward_matmuls = [op for op in evidence.matmuls if evidence.phase(op) == "forward"]
    matmuls = [op for op in forward_matmuls if _multiplies_float32(op)]
    if not matmuls:
        return

    def would_narrow(op: Op) -> bool:
        if evidence.is_state(op):
            return False  # Master weights and an optimiser's moments are in float32 on purpose.
        return _is_float32_array(op) or (op in evidence.matmuls and _multiplies_float32(op))

    flow = evidence.flow
    narrowed = set(flow.connected(matmuls, would_narrow))
    readers = [user for op in narrowed for user in flow.users[op]]
    saved_seconds = sum(
        evidence.seconds_saved(kernel, _factors_in_bfloat16(kernel, narrowed, evidence))
        for kernel in evidence.kernels_with([*narrowed, *readers])
    )
    scales = {op: _NARROWED_SHARE for op in narrowed if _is_float32_array(op)}
    source = _widening_op(matmuls[0], evidence).origin.source
    yield Finding("precision", source, _ADVICE, saved_seconds, evidence.bytes_saved(scales))


def _uses_bfloat16(evidence: Evidence) -> bool:
    """Says whether any argument, or any operand of a matmul, is in bfloat16."""
    operands = [operand for op in evidence.matmuls for operand in op.operands[:2]]
    return any(op.shape.dtype == "bf16" for op in (*evidence.plan.usage.arguments, *operands))


def _is_float32_array(op: Op) -> bool:
    """Says whether an op's result is in float32, and is more than a scalar."""
    return op.shape.dtype == "f32" and op.shape.elements > 1


def _multiplies_float32(matmul: Op) -> bool:
    return any(_is_float32_array(operand) for operand in matmul.operands[:2])


def _widening_op(matmul: Op, evidence: Evidence) -> Op:
    """Returns the op at which a matmul's operand becomes float32, or else the matmul itself.

    That is a conversion, or else a broadcast, that is at least as large as the operand. It must
    have a line, which the compiler's own conversions do not.
    """
    operand_elements = max(op.shape.elements for op in matmul.operands[:2] if _is_float32_array(op))
    nearest_first = reversed(evidence.flow.upstream([matmul], _is_float32_array))
    candidates = [
        op for op in nearest_first if op.shape.elements >= operand_elements and op.origin.source
    ]
    for opcode in ("convert", "broadcast"):
        for op in candidates:
            if op.opcode == opcode:
                return op
    return matmul


def _factors_in_bfloat16(kernel: Kernel, narrowed: set[Op], evidence: Evidence) -> dict[str, float]:
    """Returns the factors by which a kernel's terms change if the `narrowed` ops are bfloat16."""

    def would_shrink(op: Op) -> bool:
        return _is_float32_array(op) and not narrowed.isdisjoint(evidence.flow.behind(op))

    moved = [*kernel.reads, *kernel.outputs]
    moved_bytes = sum(op.bytes for op in moved)
    shrinking_bytes = sum(op.bytes for op in moved if would_shrink(op))
    saved_bytes = shrinking_bytes * (1 - _NARROWED_SHARE)
    factors = dict.fromkeys(_TERMS_THAT_MOVE_BYTES, 1 - saved_bytes / max(1, moved_bytes))
    if kernel.hero in evidence.matmuls and _multiplies_float32(kernel.hero):
        device = evidence.plan.cluster.device
        share_of_bfloat16_rate = matmul_rate(kernel.hero, device) / device.matrix_flops
        factors["reread"] = _NARROWED_SHARE
        factors |= dict.fromkeys(UNITS["matrix"], share_of_bfloat16_rate)
    return factors
