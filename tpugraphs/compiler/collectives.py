"""Rewrites collectives, so that they send less, or so that their results take less memory.

The passes stand for XLA's AllReduceReassociate, ReduceScatterCreator and HloRematerialization.
"""

from dataclasses import replace

from tpugraphs.xla.attributes import group_of
from tpugraphs.xla.program import Body, BodyEditor, Op
from tpugraphs.xla.shapes import shape_of

# These hand on every element of their one operand, in another type or order.
_RECASTS = ("convert", "reshape", "transpose")


def with_reassociated_all_reduces(body: Body) -> Body:
    """Returns the body with partial sums added on each device, so that one all-reduce serves both.

    As in XLA's AllReduceReassociate, add(all_reduce(a), all_reduce(b)) becomes
    all_reduce(add(a, b)). A longer sum collapses one add at a time.
    """
    editor = BodyEditor(body)
    for add in body.ops:
        if add.opcode != "add":
            continue
        all_reduces = [op for op in add.operands if _is_removable_all_reduce(op, editor)]
        if len(all_reduces) != 2:
            continue
        first, second = sorted(all_reduces, key=editor.position)
        if str(group_of(first)) != str(group_of(second)):
            continue
        # Each new op keeps the name and the origin of the op whose position it takes.
        partial_sums = [*first.operands, *second.operands]
        local_sum = replace(second, opcode="add", operands=partial_sums, proto=add.proto, called=[])
        total = replace(
            add, opcode="all-reduce", operands=[local_sum], proto=second.proto, called=second.called
        )
        editor.replace(second, local_sum)
        editor.replace(add, total)
        editor.drop(first)
    return editor.finished()


def with_reduce_scatters(body: Body) -> Body:
    """Returns the body with a reduce-scatter wherever each device keeps only its part of a sum.

    As in XLA's ReduceScatterCreator, dynamic_slice(all_reduce(a)) becomes reduce_scatter(a). If
    there are fewer parts than devices, the devices that keep the same part then add up their small
    pieces of it.
    """
    editor = BodyEditor(body)
    for op in body.ops:
        if op.opcode == "dynamic-slice":
            _scatter_sliced_sum(op, editor)
    return editor.finished()


def regathered(entry: Body) -> Body | None:
    """Returns a copy of the entry in which an argument is gathered anew for each op that reads it.

    This stands for XLA's HloRematerialization of all-gathers. The result is None if it would add
    no ops, as when no gathered argument is read twice.
    """
    if all(op.opcode != "all-gather" for op in entry.ops):
        return None
    gathered = _gathered_arguments(entry)
    ops: list[Op] = []
    copies: dict[Op, Op] = {}

    def value_of(op: Op) -> Op:
        """Returns the op's copy. For a gathered argument, it adds new ops on each call."""
        if op not in gathered:
            return copies[op]
        fresh_copy = op.with_operands([value_of(op.operands[0])])
        ops.append(fresh_copy)
        return fresh_copy

    for op in entry.ops:
        if op not in gathered:
            values = {operand: value_of(operand) for operand in dict.fromkeys(op.operands)}
            copies[op] = op.with_operands([values[operand] for operand in op.operands])
            ops.append(copies[op])
    root = value_of(entry.root)
    return Body(entry.name, ops, root) if len(ops) > len(entry.ops) else None


def _is_removable_all_reduce(op: Op, editor: BodyEditor) -> bool:
    """Says whether the op is an all-reduce that only one user needs."""
    return op.opcode == "all-reduce" and editor.is_used_once(op)


def _scatter_sliced_sum(dynamic_slice: Op, editor: BodyEditor) -> None:
    """Replaces the slice by a reduce-scatter, if it takes a part of an all-reduce's result."""
    recasts = []
    source = dynamic_slice.operands[0]
    while source.opcode in _RECASTS and editor.is_used_once(source):
        recasts.append(source)
        source = source.operands[0]
    if not _is_removable_all_reduce(source, editor) or len(source.shapes) != 1:
        return
    parts = source.shape.elements // max(1, dynamic_slice.shape.elements)
    if parts <= 1:
        return

    reduce_scatter = replace(
        dynamic_slice,
        name=dynamic_slice.name.replace("dynamic-slice", "reduce-scatter"),
        opcode="reduce-scatter",
        operands=source.operands,
        proto=source.proto,
        origin=source.origin,
    )
    editor.replace(dynamic_slice, reduce_scatter)
    for op in (*recasts, source):
        editor.drop(op)
    _scatter_preceding_sum(reduce_scatter, parts, editor)


def _scatter_preceding_sum(reduce_scatter: Op, parts: int, editor: BodyEditor) -> None:
    """Also scatters an all-reduce that feeds the reduce-scatter, if `parts` is enough for both.

    A sum over two axes of the mesh is two all-reduces, one after the other.
    """
    preceding = reduce_scatter.operands[0]
    if not _is_removable_all_reduce(preceding, editor):
        return
    first_group = group_of(preceding)
    second_group = group_of(reduce_scatter)
    if first_group is None or second_group is None:
        return
    if parts >= len(first_group) * len(second_group):
        part = shape_of(preceding.shape.dtype, (preceding.shape.elements // len(first_group),))
        editor.replace(preceding, replace(preceding, opcode="reduce-scatter", shapes=(part,)))


def _gathered_arguments(entry: Body) -> set[Op]:
    """Returns the all-gathers of arguments, and the recasts and all-gathers of their results."""
    shards = set(entry.parameters)  # These are a device's parts of arguments, in any type or shape.
    gathered: set[Op] = set()
    for op in entry.ops:
        if len(op.operands) != 1:
            continue
        source = op.operands[0]
        if op.opcode in _RECASTS and source in shards:
            shards.add(op)
        elif op.opcode in (*_RECASTS, "all-gather") and (source in shards or source in gathered):
            gathered.add(op)
    return gathered
