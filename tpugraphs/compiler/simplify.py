"""Drops and rewrites needless ops, as a device's compiler does before it fuses.

One walk over a body stands for XLA's AlgebraicSimplifier, HloConstantFolding and HloCSE, and for
the smaller passes that are named below. HloDCE and the rewrites of all-reduces follow it.
"""

import json
from collections import defaultdict
from functools import lru_cache

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.compiler.collectives import with_reassociated_all_reduces, with_reduce_scatters
from tpugraphs.xla import messages, protos
from tpugraphs.xla.attributes import attributes_of, group_of, placement_of
from tpugraphs.xla.control import fixed_branch, trip_count
from tpugraphs.xla.kernels import CONTROL, synchronous
from tpugraphs.xla.program import Body, Op
from tpugraphs.xla.shapes import FLOAT_WIDTHS, HOST_SPACE, Shape, shape_of

_EFFECTS = {"infeed", "outfeed", "send", "send-done", "recv", "recv-done"}
_NEVER_MERGED = {*_EFFECTS, *CONTROL, "parameter", "rng", "custom-call", "opt-barrier", "after-all"}
# A compiler splits each of these into a start and an end.
_TRANSFERS = ("all-gather", "all-reduce", "collective-permute", "copy")
_TRANSFER_STARTS = {f"{opcode}-start" for opcode in _TRANSFERS}
_TRANSFER_ENDS = {f"{opcode}-done" for opcode in _TRANSFERS}
# These do nothing if their result has the type and the sizes of their operand.
_RESHAPING = {"copy", "convert", "reshape", "broadcast", "slice", "dynamic-slice", "bitcast"}


def simplified(body: Body, assumed: Assumptions) -> Body:
    """Returns a simpler body. Its ops are copies, which later passes may change."""
    equivalents: dict[Op, Op] = {}
    merger = _Merger(assumed)
    for original in body.ops:
        op = original.with_operands([equivalents[operand] for operand in original.operands])
        _skip_inner_cast(op)
        equivalent = _already_computed(op, assumed)
        if equivalent is None:
            _rewrite(op, original, assumed)
            equivalent = merger.first_equal_to(op)
        equivalents[original] = equivalent

    root = equivalents[body.root]
    distinct_ops = list(dict.fromkeys(equivalents.values()))
    body = Body(body.name, _live_ops(distinct_ops, root), root)
    if any(op.opcode == "all-reduce" for op in body.ops):
        if assumed.reassociates_all_reduces:
            body = with_reassociated_all_reduces(body)
        if assumed.creates_reduce_scatters:
            body = with_reduce_scatters(body)
    return body


class _Merger:
    """Finds ops that repeat an earlier one, as XLA's HloCSE (common subexpression elimination)."""

    def __init__(self, assumed: Assumptions) -> None:
        self._assumed = assumed
        # The ops under one key can differ only in their attributes, which are slow to compare.
        self._candidates: dict[object, list[Op]] = defaultdict(list)

    def first_equal_to(self, op: Op) -> Op:
        """Returns an earlier op that computes the same value, or else this op."""
        if not self._assumed.merges_repeated_ops or op.opcode in _NEVER_MERGED:
            return op
        values = None
        if op.opcode == "constant":
            values = (op.proto.literal, op.proto.backend_config)
            if not any(values):  # The reader left its values out.
                return op
        combiner = tuple(inner.opcode for inner in op.called[0].ops) if op.called else ()
        key = (op.opcode, op.shapes, values, op.offset, combiner, *op.operands)
        candidates = self._candidates[key]
        for candidate in candidates[: self._assumed.most_merge_candidates]:
            if op.opcode == "constant" or attributes_of(candidate) == attributes_of(op):
                return candidate
        candidates.append(op)
        return op


def _live_ops(ops: list[Op], root: Op) -> list[Op]:
    """Returns the parameters, and the ops that the root or a side effect needs, as XLA's HloDCE."""
    live = {root}
    for op in reversed(ops):
        if op in live or op.opcode == "parameter" or _has_side_effect(op):
            live.add(op)
            live.update(op.operands)
    return [op for op in ops if op in live]


def _has_side_effect(op: Op) -> bool:
    if op.opcode in CONTROL:
        return any(_has_side_effect(inner) for body in op.called for inner in body.ops)
    is_marked = op.proto.has_side_effect and not placement_of(op.proto)
    return is_marked or op.opcode in _EFFECTS or opcodes.is_callback(op)


def _skip_inner_cast(op: Op) -> None:
    """Turns reshape(reshape(a)) into reshape(a), and likewise a convert of a widening convert."""
    if op.opcode not in ("convert", "reshape") or not op.operands:
        return
    inner = op.operands[0]
    if inner.opcode != op.opcode:
        return
    source = inner.operands[0]
    if op.opcode == "reshape" or inner.shape.bits >= source.shape.bits:
        op.operands[0] = source


def _already_computed(op: Op, assumed: Assumptions) -> Op | None:
    """Returns the op whose value this one only hands on, or None if this one does any work."""
    if not op.operands:
        return None
    opcode = op.opcode
    operand = op.operands[0]
    if opcode == "get-tuple-element" and operand.opcode == "tuple":  # As XLA's TupleSimplifier.
        return operand.operands[op.proto.tuple_index]

    if opcode in _RESHAPING:
        does_nothing = operand.shape.dims == op.shape.dims and operand.shape.dtype == op.shape.dtype
    elif opcode == "reduce-precision":
        does_nothing = assumed.drops_lossless_roundings and _keeps_every_bit(op)
    elif opcode == "all-reduce" and len(op.operands) == 1:  # As XLA's AllReduceSimplifier.
        group = group_of(op)
        does_nothing = group is not None and len(group) == 1
    elif opcode == "custom-call" and len(op.operands) == 1:  # As XLA's ShardingRemover.
        target = op.proto.custom_call_target
        does_nothing = target in opcodes.MARKERS or target.startswith(b"xla.sdy.")
    else:
        does_nothing = opcode in _TRANSFER_ENDS  # Its start has become the whole transfer.
    return operand if does_nothing else None


def _keeps_every_bit(rounding: Op) -> bool:
    """Says whether a `reduce-precision` rounds to the very type that its array has."""
    widths = (rounding.proto.exponent_bits, rounding.proto.mantissa_bits)
    return widths == FLOAT_WIDTHS.get(rounding.shape.dtype)


def _rewrite(op: Op, original: Op, assumed: Assumptions) -> None:
    """Changes `op`, which is our copy of `original`, into its simplest form."""
    if op.opcode in _TRANSFER_STARTS:  # Our own schedule decides what overlaps.
        whole_transfer = synchronous(op)
        op.opcode = whole_transfer.opcode
        op.shapes = whole_transfer.shapes
    if op.opcode != "parameter" or op.shape.space != HOST_SPACE:
        op.shapes = _in_default_layouts(op.shapes)

    if op.opcode in CONTROL:
        _simplify_control(op, original, assumed)
    elif _is_foldable(op, assumed):
        _fold(op)
    elif op.opcode == "subtract" and _has_constant_right_side(op):
        op.opcode = "add"  # As XLA's AlgebraicSimplifier, which negates the constant.
        op.proto = _attributes_holding(b"negated")
    elif op.opcode == "divide" and _is_float(op.shape) and _has_constant_right_side(op):
        op.opcode = "multiply"  # As XLA's AlgebraicSimplifier, which takes the reciprocal.
        op.proto = _attributes_holding(b"reciprocal")
    elif op.opcode == "bitcast":  # It was free only in another device's layouts.
        op.opcode = "reshape"
    elif op.opcode == "transpose" and _is_from_cudnn_attention(op.operands[0]):
        op.opcode = "bitcast"  # cuDNN writes its results in the layout that the transpose asks for.


def _simplify_control(op: Op, original: Op, assumed: Assumptions) -> None:
    """Simplifies the bodies of a loop, a conditional or a call.

    A fixed branch and a trip count are read from the original op, since folding does not work out
    the values of constants.
    """
    if op.opcode == "conditional":  # As XLA's ConditionalSimplifier.
        branch = fixed_branch(original)
        if branch is not None:
            op.called = [op.called[branch]]
            op.operands = [op.operands[0], op.operands[branch + 1]]
    op.called = [simplified(body, assumed) for body in op.called]
    if op.opcode == "while":  # As XLA's WhileLoopTripCountAnnotator.
        count = trip_count(original)
        if count is not None:
            config = json.dumps({"known_trip_count": {"n": count}})
            op.proto = _attributes_holding(config.encode())


def _is_foldable(op: Op, assumed: Assumptions) -> bool:
    return (
        op.shape.elements <= assumed.largest_folded_constant
        and bool(op.operands)
        and all(operand.opcode == "constant" for operand in op.operands)
        and (op.opcode in opcodes.ELEMENTWISE or op.opcode in opcodes.MOVES)
        and op.opcode not in _NEVER_MERGED
    )


def _fold(op: Op) -> None:
    """Makes an op on constants a constant itself, as XLA's HloConstantFolding.

    In place of its values it holds the recipe for them, so that equal constants still merge.
    """
    operand_ids = [id(operand) for operand in op.operands]
    recipe = repr((op.opcode, operand_ids)).encode() + attributes_of(op)
    op.proto = _attributes_holding(recipe)
    op.opcode = "constant"
    op.operands = []


def _attributes_holding(backend_config: bytes) -> protos.Instruction:
    """Returns attributes with only this config, which keeps the op from merging with others."""
    return messages.new(protos.Instruction, backend_config=backend_config)


def _has_constant_right_side(op: Op) -> bool:
    return opcodes.is_broadcast_constant(op.operands[1])


def _is_float(shape: Shape) -> bool:
    return shape.dtype.startswith(("f", "b"))  # As in "f32" and "bf16".


def _is_from_cudnn_attention(op: Op) -> bool:
    call = op.operands[0] if op.opcode == "get-tuple-element" else op
    return call.proto.custom_call_target.startswith(b"__cudnn$fmha")


@lru_cache(1 << 14)
def _in_default_layouts(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
    """Returns the shapes in row-major layout, since any other was chosen for another device."""
    return tuple(shape_of(shape.dtype, shape.dims) for shape in shapes)
