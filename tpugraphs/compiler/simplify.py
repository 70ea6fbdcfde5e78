"""What a TPU's compiler does before it fuses: it drops needless ops, and adds needed copies."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.compiler.offloading import offloaded
from tpugraphs.hardware.tiles import LANES, SUBLANES, minor_axes
from tpugraphs.xla import messages, protos
from tpugraphs.xla.attributes import attributes_of, group_of, placement_of
from tpugraphs.xla.control import fixed_branch, trip_count
from tpugraphs.xla.kernels import CONTROL, synchronous
from tpugraphs.xla.program import Body, Op, Program
from tpugraphs.xla.shapes import HOST_SPACE, Shape, shape_of

_EFFECTS = {"infeed", "outfeed", "send", "send-done", "recv", "recv-done"}
_NEVER_MERGED = {*_EFFECTS, *CONTROL, "parameter", "rng", "custom-call", "opt-barrier", "after-all"}
_STARTED = ("all-gather", "all-reduce", "collective-permute", "copy")
_RECASTS = ("convert", "reshape", "transpose")


def simplified(program: Program, assumed: Assumptions) -> Body:
    """Its entry, in ops of its own, which later passes may change."""
    return _with_copies(offloaded(_simplified(program.entry, assumed)), program.donated, assumed)


def regathered(entry: Body) -> Body | None:
    """With an argument gathered anew for each op that reads it. None if none is read twice."""
    if all(op.opcode != "all-gather" for op in entry.ops):
        return None
    ops: list[Op] = []
    copies: dict[Op, Op] = {}
    # The arguments in any type or shape: a device's own parts, and those that are gathered.
    own = {op for op in entry.ops if op.opcode == "parameter"}
    gathered: set[Op] = set()

    def read(op: Op) -> Op:
        if op not in gathered:
            return copies[op]
        ops.append(op.reading([read(op.operands[0])]))
        return ops[-1]

    for op in entry.ops:
        source = op.operands[0] if len(op.operands) == 1 else None
        if op.opcode in _RECASTS and source in own:
            own.add(op)
        elif op.opcode in (*_RECASTS, "all-gather") and (source in own or source in gathered):
            gathered.add(op)
        if op not in gathered:
            operands = {each: read(each) for each in dict.fromkeys(op.operands)}
            copies[op] = op.reading([operands[each] for each in op.operands])
            ops.append(copies[op])
    root = read(entry.root)
    return Body(entry.name, ops, root) if len(ops) > len(entry.ops) else None


def _simplified(body: Body, assumed: Assumptions) -> Body:
    copies: dict[Op, Op] = {}
    alike: dict[object, list[Op]] = defaultdict(list)
    for op in body.ops:
        copy = op.reading([*map(copies.__getitem__, op.operands)])
        if (same := _already_computed(copy)) is None:
            _rewrite(copy, op, assumed)
            may_merge = assumed.merges_repeated_ops and copy.opcode not in _NEVER_MERGED
            same = _merged(copy, alike) if may_merge else copy
        copies[op] = same
    root = copies[body.root]
    live = {root}
    ops = list(dict.fromkeys(copies.values()))
    for op in reversed(ops):
        if op in live or op.opcode == "parameter" or _has_effect(op):
            live.update((op, *op.operands))
    ops = [op for op in ops if op in live]
    if assumed.reassociates_all_reduces:
        _reassociate_sums(ops)
    if assumed.creates_reduce_scatters:
        _scatter_reductions([op for op in ops if op.opcode])
    return Body(body.name, [op for op in ops if op.opcode], root)


def _has_effect(op: Op) -> bool:
    if op.opcode in CONTROL:
        return any(_has_effect(inner) for body in op.called for inner in body.ops)
    is_marked = op.proto.has_side_effect and not placement_of(op.proto)
    return is_marked or op.opcode in _EFFECTS or opcodes.is_callback(op)


def _already_computed(op: Op) -> Op | None:
    if not op.operands:
        return None
    opcode, first = op.opcode, op.operands[0]
    if opcode == "get-tuple-element" and first.opcode == "tuple":
        return first.operands[op.proto.tuple_index]
    if opcode.endswith("-done") and opcode.removesuffix("-done") in _STARTED:
        return first
    if opcode == "all-reduce" and len(op.operands) == 1 and (group := group_of(op)) is not None:
        return first if len(group) == 1 else None
    if opcode in ("convert", "reshape") and first.opcode == opcode:
        inner = first.operands[0]
        if opcode == "reshape" or first.shape.bits >= inner.shape.bits:
            op.operands[0] = first = inner
    if opcode == "custom-call":
        target = op.proto.custom_call_target
        is_marker = target in opcodes.MARKERS or target.startswith(b"xla.sdy.")
        return first if is_marker and len(op.operands) == 1 else None
    if opcode in ("copy", "convert", "reshape", "broadcast", "slice", "dynamic-slice", "bitcast"):
        return first if first.shape[:2] == op.shape[:2] else None
    return None


def _rewrite(op: Op, original: Op, assumed: Assumptions) -> None:
    if op.opcode.endswith("-start") and op.opcode.removesuffix("-start") in _STARTED:
        at_once = synchronous(op)  # Our own schedule decides what overlaps.
        op.opcode, op.shapes = at_once.opcode, at_once.shapes
    if op.opcode != "parameter" or op.shape.space != HOST_SPACE:
        op.shapes = _in_default_layouts(op.shapes)
    if op.opcode == "conditional" and (taken := fixed_branch(original)) is not None:
        op.called, op.operands = [op.called[taken]], [op.operands[0], op.operands[taken + 1]]
    if op.opcode in CONTROL:
        op.called = [_simplified(body, assumed) for body in op.called]
        # Found before constants are folded, since folding does not work out their values.
        if op.opcode == "while" and (count := trip_count(original)) is not None:
            config = json.dumps({"known_trip_count": {"n": count}}).encode()
            op.proto = messages.new(protos.Instruction, backend_config=config)
    elif (
        op.shape.elements <= assumed.largest_folded_constant
        and op.operands
        and all(operand.opcode == "constant" for operand in op.operands)
        and (op.opcode in opcodes.ELEMENTWISE or op.opcode in opcodes.MOVES)
        and op.opcode not in _NEVER_MERGED
    ):
        folded = repr((op.opcode, [id(operand) for operand in op.operands])).encode()
        op.proto = messages.new(protos.Instruction, backend_config=folded + attributes_of(op))
        op.opcode, op.operands = "constant", []
    elif op.opcode == "subtract" and _is_constant(op.operands[1]):
        op.opcode = "add"  # As XLA's AlgebraicSimplifier, which negates the constant.
        op.proto = messages.new(protos.Instruction, backend_config=b"negated")
    elif op.opcode == "divide" and _is_constant(op.operands[1]) and op.shape.dtype[0] in "fb":
        op.opcode = "multiply"  # As XLA's AlgebraicSimplifier, which takes the reciprocal.
        op.proto = messages.new(protos.Instruction, backend_config=b"reciprocal")
    elif op.opcode == "bitcast":
        op.opcode = "reshape"
    elif op.opcode == "transpose" and _is_of_cudnn_attention(op.operands[0]):
        op.opcode = "bitcast"  # It writes its results in the layout that this asks for.


def _is_constant(op: Op) -> bool:
    """Says whether it is an array of one value that is known."""
    return op.opcode == "broadcast" and op.operands[0].opcode == "constant"


def _is_of_cudnn_attention(op: Op) -> bool:
    call = op.operands[0] if op.opcode == "get-tuple-element" else op
    return call.proto.custom_call_target.startswith(b"__cudnn$fmha")


@lru_cache(1 << 14)
def _in_default_layouts(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
    """Any others were chosen for another device."""
    return tuple(shape_of(*shape[:2]) for shape in shapes)


def _merged(op: Op, alike: dict[object, list[Op]]) -> Op:
    """An earlier op that computes the same, or else this one."""
    constant = op.opcode == "constant" and (op.proto.literal, op.proto.backend_config)
    if constant and not any(constant):  # The reader left its values out.
        return op
    reducers = tuple(inner.opcode for inner in op.called[0].ops) if op.called else ()
    earlier = alike[op.opcode, op.shapes, constant, op.offset, reducers, *op.operands]
    for other in earlier[:8]:
        if constant or attributes_of(other) == attributes_of(op):
            return other
    earlier.append(op)
    return op


def _reassociate_sums(ops: list[Op]) -> None:
    """Partial sums are added on each device first, so that one all-reduce serves for several."""
    users = Counter(operand for op in ops for operand in op.operands)
    places = {op: place for place, op in enumerate(ops) if op.opcode in ("add", "all-reduce")}
    for op in places:
        sums = [each for each in op.operands if each.opcode == "all-reduce" and users[each] == 1]
        groups = {str(group_of(each)) for each in sums}
        if op.opcode == "add" and len(sums) == 2 and len(groups) == 1:
            first, second = sorted(sums, key=places.__getitem__)
            op.opcode, second.opcode, first.opcode = "all-reduce", "add", ""
            op.proto, second.proto = second.proto, op.proto
            op.called, second.called = second.called, []
            second.operands = [*first.operands, *second.operands]
            op.operands, first.operands = [second], []


def _scatter_reductions(ops: list[Op]) -> None:
    """An all-reduce of which each device keeps only its own part becomes a reduce-scatter."""
    users = Counter(operand for op in ops for operand in op.operands)
    for op in ops:
        if op.opcode != "dynamic-slice":
            continue
        chain = [op.operands[0]]
        while chain[-1].opcode in ("reshape", "transpose", "convert") and users[chain[-1]] == 1:
            chain.append(chain[-1].operands[0])
        total = chain[-1]
        is_sum = total.opcode == "all-reduce" and users[total] == 1 and len(total.shapes) == 1
        # With fewer parts than devices, the copies then add up their small parts.
        if is_sum and (parts := total.shape.elements // max(1, op.shape.elements)) > 1:
            op.opcode, op.proto, op.operands = "reduce-scatter", total.proto, total.operands
            op.name, op.origin = op.name.replace("dynamic-slice", op.opcode), total.origin
            for replaced in chain:
                replaced.opcode = ""
            if users[earlier := op.operands[0]] == 1 and earlier.opcode == "all-reduce":
                _scatter_earlier(earlier, parts, total)


def _scatter_earlier(earlier: Op, parts: int, later: Op) -> None:
    """Of a sum over two axes of the mesh, one after the other, that ends in so many parts."""
    first, second = group_of(earlier), group_of(later)
    if first is not None and second is not None and parts >= len(first) * len(second):
        own = shape_of(earlier.shape.dtype, (earlier.shape.elements // len(first),))
        earlier.opcode, earlier.shapes = "reduce-scatter", (own,)


def _with_copies(entry: Body, donated: frozenset[int], assumed: Assumptions) -> Body:
    """Arguments and results keep the default layout, and an argument must be left as it came."""
    ops: list[Op] = []
    relaid: dict[tuple[Op, Shape], Op] = {}

    def copied(op: Op, shape: Shape) -> Op:
        ops.append(op.copied_as(shape))
        return ops[-1]

    def is_kept(op: Op) -> bool:
        is_argument = op.opcode == "parameter" and len(op.shapes) == 1
        return is_argument and op.proto.parameter_number not in donated

    def returned(op: Op) -> Op:
        if assumed.copies_into_layouts and (axes := _convolved_axes(op, assumed)):
            default, op.shapes = op.shape, (_tiled(op.shape, axes),)
            return copied(op, default)
        return copied(op, op.shape) if is_kept(op) else op

    loops = {op.operands[0]: op for op in entry.ops if op.opcode == "while"}
    for op in entry.ops:
        overwritten = [0] if op.opcode in opcodes.UPDATES else []
        if op in loops and op.opcode == "tuple":
            overwritten = [*changed_places(loops[op].called[0].root)]
        for place, operand in enumerate(op.operands):
            if place in overwritten and is_kept(operand):
                op.operands[place] = copied(operand, operand.shape)
            elif (
                assumed.copies_into_layouts
                and operand.opcode == "parameter"
                and (axes := _wanted_axes(op, place))
            ):
                key = operand, _tiled(operand.shape, axes)
                op.operands[place] = relaid[key] = relaid.get(key) or copied(*key)
        if op is entry.root and op.opcode == "tuple":
            op.operands = [*map(returned, op.operands)]
        ops.append(op)
    root = entry.root if entry.root.opcode == "tuple" else returned(entry.root)
    return Body(entry.name, ops, root)


def changed_places(root: Op) -> Iterator[int]:
    """Of the values that a loop carries, those that its body does not hand on as they came."""
    for place, op in enumerate(root.operands if root.opcode == "tuple" else [root]):
        is_element = op.opcode == "get-tuple-element" and op.operands[0].opcode == "parameter"
        if not (is_element and op.proto.tuple_index == place):
            yield place


def _wanted_axes(op: Op, place: int) -> tuple[int, ...]:
    """The axes that must be tiled for the matrix unit to take this operand, if they are not yet."""
    shape = op.operands[place].shape
    if op.opcode == "convolution" and place == 0:
        axes = op.proto.convolution
        return _unless_tiled(shape, (axes.input_feature, axes.input_batch))
    if op.opcode == "dot" and len(shape.dims) > 2:
        batch = op.proto.dot.rhs_batch if place else op.proto.dot.lhs_batch
        others = tuple(axis for axis in shape.layout if axis not in batch and shape.dims[axis] > 1)
        if len(others) > 1 and {*minor_axes(shape)} & {*batch}:
            return others[:2]
    return ()


def _convolved_axes(result: Op, assumed: Assumptions) -> tuple[int, ...]:
    """If it is elementwise on a convolution's output: the axes that that has tiled, if others."""
    ops, seen = [result], {result}
    for op in ops:
        if op.opcode == "convolution":
            axes = op.proto.convolution
            return _unless_tiled(result.shape, (axes.output_feature, axes.output_batch))
        if (
            op.opcode in opcodes.ELEMENTWISE
            and len(op.shape.dims) > 2
            and len(ops) < assumed.longest_convolution_tail
        ):
            ops += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return ()


def _unless_tiled(shape: Shape, axes: tuple[int, ...]) -> tuple[int, ...]:
    # With a small batch, the compiler takes rows from the image instead.
    if {*minor_axes(shape)} == {*axes} or shape.dims[axes[1]] < SUBLANES:
        return ()
    return axes if shape.dims[axes[0]] >= min(LANES, shape.dims[axes[1]]) else axes[::-1]


def _tiled(shape: Shape, axes: tuple[int, ...]) -> Shape:
    layout = (*axes, *(axis for axis in shape.layout if axis not in axes))
    rows = min(SUBLANES, 1 << max(0, shape.dims[axes[1]] - 1).bit_length())
    return shape_of(shape.dtype, shape.dims, layout, (rows, LANES))
