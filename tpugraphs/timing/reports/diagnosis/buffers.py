"""Describes to a user the arrays that fill the memory at its peak."""

from dataclasses import dataclass

from tpugraphs.compiler import opcodes
from tpugraphs.compiler.memory import Buffer
from tpugraphs.compiler.planning import Plan
from tpugraphs.timing.reports.diagnosis.dataflow import Dataflow
from tpugraphs.xla.program import Op

# What the peak holds besides the arrays that are known by name, on each route.
_REMAINDER_BY_ROUTE = {
    "predicted": "weights that arrive early, and gaps between arrays",
    "compiled": "the compiler's temporaries",
}


@dataclass(frozen=True)
class BufferEstimate:
    """An array that is alive at the peak of memory, as `Estimate.buffers` lists it.

    The peak may also include memory beyond the listed arrays, such as the compiler's temporaries.
    One further entry then stands for all of that memory, and its `source` says what it is.

    Attributes:
        bytes: the size of one device's part of the array, with its padding.
        shape: the type and the sizes of that part, as in "bf16[4096,4096]".
        source: the "file:line" that computes the array, or "argument" and the argument's name. It
            is None if the program does not say.
        module: the path of the module that computes the array, as in "Block/gate", or None if the
            program does not say.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> def total(table):
        ...     return table.sum()
        >>> table = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
        >>> tg.estimate(total, table, device="tpu-v5e").buffers[0]
        BufferEstimate(bytes=4194304, shape='f32[1024,1024]', source='argument table', module=None)
    """

    bytes: int
    shape: str
    source: str | None
    module: str | None = None


def buffer_rows(plan: Plan, flow: Dataflow) -> list[BufferEstimate]:
    """Returns a row for each array that is alive at the peak, largest first."""
    rows = [_buffer_row(buffer, flow) for buffer in plan.usage.alive]
    kept_bytes = round(plan.usage.kept_bytes)
    if kept_bytes:
        rows.append(BufferEstimate(kept_bytes, f"u8[{kept_bytes}]", "other arrays of the script"))
    remainder = plan.peak_bytes - sum(row.bytes for row in rows)
    if remainder > len(rows):  # Rounding alone can leave up to a byte for each row.
        rows.append(BufferEstimate(remainder, f"u8[{remainder}]", _REMAINDER_BY_ROUTE[plan.route]))
    return sorted(rows, key=lambda row: -row.bytes)


def argument_name(op: Op) -> str:
    """Returns the name of one of the program's arguments, or its number if it has no name."""
    return op.origin.scope or f"number {op.proto.parameter_number}"


def _buffer_row(buffer: Buffer, flow: Dataflow) -> BufferEstimate:
    producers = flow.producers(buffer.op, buffer.leaf)
    producer = producers[0] if producers else buffer.op
    op = _op_behind_moves(producer, flow)
    size = round(buffer.size)
    shape = str(buffer.shape)
    if op.opcode != "parameter":
        return BufferEstimate(size, shape, op.origin.source, op.origin.module)
    source = f"argument {argument_name(op)}"
    if op is not buffer.op:
        source = f"a copy of {source}"
    return BufferEstimate(size, shape, source)


def _op_behind_moves(op: Op, flow: Dataflow) -> Op:
    """Returns the op that computed the values which this op only moves.

    A user knows a copy, or the stack that a scan builds, by the line that computes its values. The
    search also passes ops that have no line, but never leaves an op with a line for one without.
    """
    seen = {op}
    while op.operands and (not op.origin.source or op.opcode in opcodes.MOVES):
        is_update = op.opcode == "dynamic-update-slice"
        moved_operand = op.operands[1] if is_update else op.operands[0]
        producers = flow.behind(moved_operand)
        if not producers:
            break
        earlier = producers[0]
        would_lose_line = op.origin.source and not earlier.origin.source
        if earlier in seen or would_lose_line:
            break
        seen.add(earlier)
        op = earlier
    return op
