"""Rewrites of a whole module, before it is compiled for an accelerator.

They give the compiler what the device's own lowering would have given it. Such a module is only
ever costed, and never run.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from tpugraphs.hardware.devices import Device
from tpugraphs.xla import messages, protos
from tpugraphs.xla.computations import instructions_of
from tpugraphs.xla.shapes import TYPE_NAMES

# JAX's random number generator has five groups of four rounds, each of which rotates and mixes.
_THREEFRY_GROUPS = 5
_THREEFRY_ROUNDS_IN_GROUP = 4
_THREEFRY_OPCODES = (b"shift-left", b"shift-right-logical", b"or", b"xor")
_COLLECTIVES = (b"all-reduce", b"all-gather", b"reduce-scatter")
_LOCAL_ID_BITS = 32  # An instruction's id has that of its computation above these.


def prepare(module: Any, device: Device, devices: int) -> None:
    """Changes an `HloModuleProto` in place, for a TPU or a GPU."""
    writer = _Writer(module)
    computations = {computation.id: computation for computation in module.computations}
    for computation in module.computations:
        by_id = {op.id: op for op in computation.instructions}
        for op in [*computation.instructions]:
            if op.opcode == b"dot":
                _restore_ragged_dot(op, by_id, computation, writer)
            if op.opcode == b"while" and _is_threefry(op, computations):
                _unroll(op, computation, writer)
            elif op.opcode == b"ragged-dot" and device.assumptions.expands_ragged_dots:
                _expand_ragged_dot(op, computation, writer)
            elif op.opcode in _COLLECTIVES and device.platform == "gpu" and _is_alone(op, devices):
                _pass_through(op)


class _Writer:
    """Adds instructions to a module, with ids and names of their own."""

    def __init__(self, module: Any) -> None:
        local_ids = (op.id % 2**_LOCAL_ID_BITS for op in instructions_of(module))
        self._local_ids: Iterator[int] = count(max(local_ids, default=0) + 1)

    def add_before(self, user: Any, computation: Any, opcode: bytes, **fields: Any) -> Any:
        """Returns a new instruction, which stands before `user` and has its line of source."""
        local_id = next(self._local_ids)
        new_id = (user.id >> _LOCAL_ID_BITS << _LOCAL_ID_BITS) + local_id
        name = b"%b.prepared%d" % (opcode, local_id)
        op = messages.new(
            protos.Instruction,
            name=name,
            opcode=opcode,
            id=new_id,
            metadata=user.metadata,
            **fields,
        )
        place = next(n for n, other in enumerate(computation.instructions) if other.id == user.id)
        computation.instructions.insert(place, op)
        return op


def _is_threefry(loop: Any, computations: dict[int, Any]) -> bool:
    """Only for a CPU does JAX roll the generator into a loop, which no fusion can see through."""
    body = computations.get(loop.called_computation_ids[0]) if loop.called_computation_ids else None
    if body is None:
        return False
    calls = [op for op in body.instructions if op.opcode == b"call"]
    called = [computations.get(number) for op in calls for number in op.called_computation_ids]
    ops = [op for part in (body, *called) if part is not None for op in part.instructions]
    mixing = [op for op in ops if op.shape.element_type == TYPE_NAMES.index("u32")]
    counts = (sum(op.opcode == opcode for op in mixing) for opcode in _THREEFRY_OPCODES)
    is_whole = all(op.shape.element_type != TYPE_NAMES.index("f32") for op in ops)
    return is_whole and all(number == _THREEFRY_ROUNDS_IN_GROUP for number in counts)


def _unroll(loop: Any, computation: Any, writer: _Writer) -> None:
    """Turns the loop into a chain of calls of its body."""
    body_id = loop.called_computation_ids[0]
    state_id = loop.operand_ids[0]
    for _ in range(_THREEFRY_GROUPS - 1):
        fields = {"operand_ids": [state_id], "called_computation_ids": [body_id]}
        state_id = writer.add_before(loop, computation, b"call", shape=loop.shape, **fields).id
    _replace(loop, b"call", operand_ids=[state_id], called_computation_ids=[body_id])


def _restore_ragged_dot(op: Any, by_id: dict[int, Any], computation: Any, writer: _Writer) -> None:
    """For a CPU, JAX lowers a ragged dot to a plain one over a masked copy for each group."""
    if len(op.operand_ids) != 2:
        return
    left, right = (_unmasked(by_id.get(number), by_id) for number in op.operand_ids)
    axes = messages.new(protos.DotAxes)
    axes.CopyFrom(op.dot)
    ragged = messages.new(protos.RaggedAxes)
    if left and right and [*axes.lhs_batch[:1], *axes.rhs_batch[:1]] == [0, 0]:
        operand_ids = [left[0], right[0]]
        del axes.lhs_batch[0], axes.rhs_batch[0]
        _shift(axes.rhs_contracting, axes.rhs_batch, by=-1)
    elif left and 0 in axes.lhs_contracting:
        operand_ids = [left[0], op.operand_ids[1]]
        place = [*axes.lhs_contracting].index(0)
        ragged.rhs_group.append(axes.rhs_contracting[place])
        del axes.lhs_contracting[place], axes.rhs_contracting[place]
    else:
        return
    _shift(axes.lhs_contracting, axes.lhs_batch, by=-1)
    ragged.dot.CopyFrom(axes)
    ragged.lhs_ragged.append(left[1])
    groups = by_id[op.operand_ids[0]].shape.dimensions[0]
    shape = _array(TYPE_NAMES.index("s32"), [groups])
    sizes = writer.add_before(op, computation, b"iota", shape=shape, dimensions=[0])
    fields = {"operand_ids": [*operand_ids, sizes.id], "ragged": ragged, "precision": op.precision}
    _replace(op, b"ragged-dot", **fields)


def _unmasked(op: Any, by_id: dict[int, Any]) -> tuple[int, int] | None:
    """Returns an array's id and its ragged axis, if `op` has a copy of it for each run of rows."""

    def operands(user: Any, opcode: bytes) -> list[Any]:
        is_match = user is not None and user.opcode == opcode
        return [by_id.get(number) for number in user.operand_ids] if is_match else [None] * 3

    mask, copies, *_ = operands(op, b"select")
    # The mask is `start <= row and row < end`.
    above_start, below_end, *_ = operands(mask, b"and")
    rows = operands(above_start, b"compare")[1]
    source = operands(copies, b"broadcast")[0]
    if source is None or rows is None or rows is not operands(below_end, b"compare")[0]:
        return None
    has_group_axis = [*copies.dimensions] == [*range(1, len(copies.shape.dimensions))]
    if not has_group_axis or len(rows.dimensions) != 1 or rows.dimensions[0] == 0:
        return None
    return source.id, rows.dimensions[0] - 1


def _expand_ragged_dot(op: Any, computation: Any, writer: _Writer) -> None:
    """As XLA's RaggedDotRewriter: each group gets a masked copy of all rows, for one dense dot."""
    by_id = {other.id: other for other in computation.instructions}
    left, right = (by_id[number] for number in op.operand_ids[:2])
    groups = by_id[op.operand_ids[2]].shape.dimensions[-1]
    axes = messages.new(protos.DotAxes)
    axes.CopyFrom(op.ragged.dot)
    ragged_axis = op.ragged.lhs_ragged[0]

    def masked_copies(operand: Any, axis: int) -> Any:
        dims = [groups, *operand.shape.dimensions]
        shape = _array(operand.shape.element_type, dims)
        whole = _array(TYPE_NAMES.index("s32"), dims)

        def add(opcode: bytes, **fields: Any) -> int:
            return writer.add_before(op, computation, opcode, **fields).id

        # The true mask comes from the groups' sizes, and costs as little as this one.
        places = [add(b"iota", shape=whole, dimensions=[number]) for number in (0, axis + 1)]
        predicates = _array(TYPE_NAMES.index("pred"), dims)
        mask = add(b"compare", shape=predicates, operand_ids=places, direction=b"LT")
        kept = range(1, len(dims))
        copies = add(b"broadcast", shape=shape, operand_ids=[operand.id], dimensions=kept)
        factors = add(b"convert", shape=shape, operand_ids=[mask])
        return add(b"multiply", shape=shape, operand_ids=[copies, factors])

    operand_ids = [left.id, right.id]
    if ragged_axis in axes.lhs_contracting:  # Each group has a result of its own.
        right_axis = axes.rhs_contracting[[*axes.lhs_contracting].index(ragged_axis)]
        operand_ids = [masked_copies(left, ragged_axis), masked_copies(right, right_axis)]
        _shift(axes.lhs_contracting, axes.lhs_batch, axes.rhs_contracting, axes.rhs_batch)
        axes.lhs_batch.insert(0, 0)
        axes.rhs_batch.insert(0, 0)
    elif ragged_axis not in axes.lhs_batch:  # The groups' results are added up.
        operand_ids[0] = masked_copies(left, ragged_axis)
        _shift(axes.lhs_contracting, axes.lhs_batch)
        axes.lhs_contracting.insert(0, 0)
        axes.rhs_contracting.insert(0, op.ragged.rhs_group[0])
    _replace(op, b"dot", operand_ids=operand_ids, dot=axes, precision=op.precision)
    op.metadata.op_name += b"_of_ragged_dot"


def _shift(*axis_lists: Any, by: int = 1) -> None:
    """Renumbers axes, after a first one has been added or removed."""
    for axes in axis_lists:
        axes[:] = [axis + by for axis in axes]


def _is_alone(collective: Any, devices: int) -> bool:
    """A file's module may be one device's share of a program, whose groups are then larger."""
    groups = collective.groups or collective.group_list.groups
    return devices == 1 and len(groups) == 1 and len(groups[0].members) == 1


def _pass_through(collective: Any) -> None:
    """A collective of one device does nothing, and XLA's GPU compiler may fail on it."""
    opcode = b"tuple" if collective.shape.tuple_shapes else b"reshape"
    _replace(collective, opcode, operand_ids=collective.operand_ids)


def _replace(op: Any, opcode: bytes, **fields: Any) -> None:
    """Makes it another instruction with the same result, which its users need not know of."""
    kept = ("name", "id", "shape", "metadata", "sharding", "frontend_attributes")
    fields |= {name: getattr(op, name) for name in kept}
    op.CopyFrom(messages.new(protos.Instruction, opcode=opcode, **fields))


def _array(element_type: int, dims: Sequence[int]) -> Any:
    layout = messages.new(protos.Layout, minor_to_major=reversed(range(len(dims))))
    return messages.new(protos.Shape, element_type=element_type, dimensions=dims, layout=layout)
