"""Rewrites a whole module before it is compiled for an accelerator.

The rewrites give the compiler what the device's own lowering would have given it. Such a module is
only ever costed and never run, so a rewrite must keep an op's cost, but need not keep its values.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from tpugraphs.hardware.devices import Device
from tpugraphs.xla import messages, protos
from tpugraphs.xla.computations import instructions_of
from tpugraphs.xla.shapes import TYPE_NAMES

# Threefry, which is JAX's random number generator, has five groups of four rounds.
_THREEFRY_GROUPS = 5
_THREEFRY_ROUNDS_IN_GROUP = 4
# Each round rotates and mixes its words, with one op of each of these.
_THREEFRY_OPCODES = (b"shift-left", b"shift-right-logical", b"or", b"xor")
_COLLECTIVES = (b"all-reduce", b"all-gather", b"reduce-scatter")
_LOCAL_ID_BITS = 32  # An instruction's id has that of its computation above these bits.
# An instruction keeps these fields when it is rewritten.
_KEPT_FIELDS = ("name", "id", "shape", "metadata", "sharding", "frontend_attributes")

_PRED = TYPE_NAMES.index("pred")
_S32 = TYPE_NAMES.index("s32")
_U32 = TYPE_NAMES.index("u32")
_F32 = TYPE_NAMES.index("f32")


def prepare(module: protos.HloModuleProto, device: Device, devices: int) -> None:
    """Rewrites a module in place, for a TPU or a GPU.

    Args:
        module: a whole program, which may have been lowered for a CPU.
        device: the accelerator that it is for.
        devices: how many devices it is sharded over.
    """
    writer = _Writer(module)
    computations = {computation.id: computation for computation in module.computations}
    for computation in module.computations:
        ops_by_id = {op.id: op for op in computation.instructions}
        for op in list(computation.instructions):  # The rewrites insert further instructions.
            if op.opcode == b"dot":
                _restore_ragged_dot(op, ops_by_id, computation, writer)
            # A ragged dot that was just restored may be expanded again, in the device's own way.
            if op.opcode == b"while" and _is_threefry(op, computations):
                _unroll_threefry(op, computation, writer)
            elif op.opcode == b"ragged-dot" and device.assumptions.expands_ragged_dots:
                _expand_ragged_dot(op, computation, writer)
            elif op.opcode in _COLLECTIVES and device.platform == "gpu" and _is_alone(op, devices):
                _remove_collective(op)


class _Writer:
    """Adds instructions to a module, each with a new id and a new name."""

    def __init__(self, module: protos.HloModuleProto) -> None:
        local_ids = (op.id % 2**_LOCAL_ID_BITS for op in instructions_of(module))
        self._unused_local_ids: Iterator[int] = count(max(local_ids, default=0) + 1)

    def add_before(
        self,
        user: protos.Instruction,
        computation: protos.Computation,
        opcode: bytes,
        **fields: Any,
    ) -> int:
        """Inserts an instruction before `user`, with the same line of source. Returns its id."""
        local_id = next(self._unused_local_ids)
        computation_id = user.id >> _LOCAL_ID_BITS
        op = messages.new(
            protos.Instruction,
            name=b"%b.prepared%d" % (opcode, local_id),
            opcode=opcode,
            id=(computation_id << _LOCAL_ID_BITS) + local_id,
            metadata=user.metadata,
            **fields,
        )
        ops = computation.instructions
        position = next(position for position, other in enumerate(ops) if other.id == user.id)
        ops.insert(position, op)
        return op.id


def _is_threefry(loop: protos.Instruction, computations: Mapping[int, protos.Computation]) -> bool:
    """Says whether the loop's body is one group of Threefry's rounds, and has no float32."""
    if not loop.called_computation_ids:
        return False
    body = computations.get(loop.called_computation_ids[0])
    if body is None:
        return False

    ops = list(body.instructions)
    calls = [op for op in ops if op.opcode == b"call"]
    for call in calls:
        for callee_id in call.called_computation_ids:
            if callee_id in computations:
                ops += computations[callee_id].instructions
    if any(op.shape.element_type == _F32 for op in ops):
        return False
    word_opcodes = [op.opcode for op in ops if op.shape.element_type == _U32]
    return all(
        word_opcodes.count(opcode) == _THREEFRY_ROUNDS_IN_GROUP for opcode in _THREEFRY_OPCODES
    )


def _unroll_threefry(
    loop: protos.Instruction, computation: protos.Computation, writer: _Writer
) -> None:
    """Turns the loop into a chain of calls of its body.

    Only for a CPU does JAX roll the generator into a loop, which no fusion can see through.
    """
    body_id = loop.called_computation_ids[0]
    state_id = loop.operand_ids[0]
    for _ in range(_THREEFRY_GROUPS - 1):
        state_id = writer.add_before(
            loop,
            computation,
            b"call",
            shape=loop.shape,
            operand_ids=[state_id],
            called_computation_ids=[body_id],
        )
    _rewrite(loop, b"call", operand_ids=[state_id], called_computation_ids=[body_id])


class _RaggedArray(NamedTuple):
    """An operand of a ragged dot: its id, and the axis whose rows fall into groups."""

    id: int
    ragged_axis: int


def _restore_ragged_dot(
    dot: protos.Instruction,
    ops_by_id: Mapping[int, protos.Instruction],
    computation: protos.Computation,
    writer: _Writer,
) -> None:
    """Turns a dot back into the ragged dot that it was lowered from, if there was one.

    For a CPU, JAX lowers a ragged dot to a plain one over a masked copy of the rows for each
    group. The copies are stacked along a new first axis, which this takes away again.
    """
    if len(dot.operand_ids) != 2:
        return
    left_id, right_id = dot.operand_ids
    left = _array_before_masking(ops_by_id.get(left_id), ops_by_id)
    if left is None:
        return
    right = _array_before_masking(ops_by_id.get(right_id), ops_by_id)

    axes = messages.new(protos.DotAxes)
    axes.CopyFrom(dot.dot)
    ragged = messages.new(protos.RaggedAxes)
    are_groups_batched = list(axes.lhs_batch[:1]) == list(axes.rhs_batch[:1]) == [0]
    if right is not None and are_groups_batched:  # Each group has a result of its own.
        operand_ids = [left.id, right.id]
        del axes.lhs_batch[0]
        del axes.rhs_batch[0]
        _shift_axes(axes.rhs_contracting, axes.rhs_batch, by=-1)
    elif 0 in axes.lhs_contracting:  # The groups' results are added up.
        operand_ids = [left.id, right_id]
        position = list(axes.lhs_contracting).index(0)
        ragged.rhs_group.append(axes.rhs_contracting[position])
        del axes.lhs_contracting[position]
        del axes.rhs_contracting[position]
    else:
        return
    _shift_axes(axes.lhs_contracting, axes.lhs_batch, by=-1)
    ragged.dot.CopyFrom(axes)
    ragged.lhs_ragged.append(left.ragged_axis)

    # Only the number of groups decides the cost, so an iota stands in for their sizes.
    groups = ops_by_id[left_id].shape.dimensions[0]
    sizes_shape = _array_shape(_S32, [groups])
    sizes_id = writer.add_before(dot, computation, b"iota", shape=sizes_shape, dimensions=[0])
    operand_ids.append(sizes_id)
    _rewrite(dot, b"ragged-dot", operand_ids=operand_ids, ragged=ragged, precision=dot.precision)


def _array_before_masking(
    masked: protos.Instruction | None, ops_by_id: Mapping[int, protos.Instruction]
) -> _RaggedArray | None:
    """Returns the array of which `masked` holds a copy for each group, or None if there is none.

    The pattern is `select(and(start <= rows, rows < end), broadcast(array), zeros)`.
    """

    def operand(
        op: protos.Instruction | None, opcode: bytes, position: int
    ) -> protos.Instruction | None:
        if op is None or op.opcode != opcode or position >= len(op.operand_ids):
            return None
        return ops_by_id.get(op.operand_ids[position])

    mask = operand(masked, b"select", 0)
    copies = operand(masked, b"select", 1)
    array = operand(copies, b"broadcast", 0)
    after_start = operand(mask, b"and", 0)
    before_end = operand(mask, b"and", 1)
    rows = operand(after_start, b"compare", 1)
    if copies is None or array is None or rows is None:
        return None
    if rows is not operand(before_end, b"compare", 0):
        return None

    has_group_axis = list(copies.dimensions) == list(range(1, len(copies.shape.dimensions)))
    if not has_group_axis or len(rows.dimensions) != 1 or rows.dimensions[0] == 0:
        return None
    return _RaggedArray(array.id, ragged_axis=rows.dimensions[0] - 1)


def _expand_ragged_dot(
    ragged_dot: protos.Instruction, computation: protos.Computation, writer: _Writer
) -> None:
    """Turns a ragged dot into one dense dot, in which each group has a masked copy of all rows.

    This stands for XLA's RaggedDotRewriter.
    """
    ops_by_id = {op.id: op for op in computation.instructions}
    left = ops_by_id[ragged_dot.operand_ids[0]]
    right = ops_by_id[ragged_dot.operand_ids[1]]
    group_sizes = ops_by_id[ragged_dot.operand_ids[2]]
    groups = group_sizes.shape.dimensions[-1]
    axes = messages.new(protos.DotAxes)
    axes.CopyFrom(ragged_dot.ragged.dot)
    ragged_axis = ragged_dot.ragged.lhs_ragged[0]

    def add(opcode: bytes, shape: protos.Shape, **fields: Any) -> int:
        return writer.add_before(ragged_dot, computation, opcode, shape=shape, **fields)

    def add_masked_copies(operand: protos.Instruction, row_axis: int) -> int:
        """Adds an array `[groups, *operand's axes]`, and returns its id."""
        dims = [groups, *operand.shape.dimensions]
        shape = _array_shape(operand.shape.element_type, dims)
        # The true mask comes from the groups' sizes, and costs as little as this one.
        group_numbers = add(b"iota", _array_shape(_S32, dims), dimensions=[0])
        row_numbers = add(b"iota", _array_shape(_S32, dims), dimensions=[row_axis + 1])
        mask_shape = _array_shape(_PRED, dims)
        mask = add(
            b"compare", mask_shape, operand_ids=[group_numbers, row_numbers], direction=b"LT"
        )
        copies = add(b"broadcast", shape, operand_ids=[operand.id], dimensions=range(1, len(dims)))
        factors = add(b"convert", shape, operand_ids=[mask])
        return add(b"multiply", shape, operand_ids=[copies, factors])

    if ragged_axis in axes.lhs_contracting:  # Each group has a result of its own.
        right_axis = axes.rhs_contracting[list(axes.lhs_contracting).index(ragged_axis)]
        operand_ids = [add_masked_copies(left, ragged_axis), add_masked_copies(right, right_axis)]
        _shift_axes(
            axes.lhs_contracting, axes.lhs_batch, axes.rhs_contracting, axes.rhs_batch, by=1
        )
        axes.lhs_batch.insert(0, 0)
        axes.rhs_batch.insert(0, 0)
    elif ragged_axis in axes.lhs_batch:  # The groups make no difference to a batch.
        operand_ids = [left.id, right.id]
    else:  # The groups' results are added up.
        operand_ids = [add_masked_copies(left, ragged_axis), right.id]
        _shift_axes(axes.lhs_contracting, axes.lhs_batch, by=1)
        axes.lhs_contracting.insert(0, 0)
        axes.rhs_contracting.insert(0, ragged_dot.ragged.rhs_group[0])
    _rewrite(ragged_dot, b"dot", operand_ids=operand_ids, dot=axes, precision=ragged_dot.precision)
    ragged_dot.metadata.op_name += b"_of_ragged_dot"  # The cost of a matmul looks for this mark.


def _shift_axes(*axis_lists: list[int], by: int) -> None:
    """Renumbers axes in place, after a first axis has been added or removed."""
    for axes in axis_lists:
        axes[:] = [axis + by for axis in axes]


def _is_alone(collective: protos.Instruction, devices: int) -> bool:
    """Says whether only one device takes part in a collective.

    The count of devices does not settle that, since a file's module may be one device's share of
    a program. Its groups are then larger.
    """
    groups = collective.groups or collective.group_list.groups
    return devices == 1 and len(groups) == 1 and len(groups[0].members) == 1


def _remove_collective(collective: protos.Instruction) -> None:
    """Makes a collective of one device pass on its operands. XLA's GPU compiler may fail on it."""
    opcode = b"tuple" if collective.shape.tuple_shapes else b"reshape"
    _rewrite(collective, opcode, operand_ids=collective.operand_ids)


def _rewrite(op: protos.Instruction, opcode: bytes, **fields: Any) -> None:
    """Turns `op` into another instruction with the same id and shape, so its users stay valid."""
    fields |= {name: getattr(op, name) for name in _KEPT_FIELDS}
    op.CopyFrom(messages.new(protos.Instruction, opcode=opcode, **fields))


def _array_shape(element_type: int, dims: Sequence[int]) -> protos.Shape:
    """Returns the shape of an array in row-major layout."""
    layout = messages.new(protos.Layout, minor_to_major=reversed(range(len(dims))))
    return messages.new(protos.Shape, element_type=element_type, dimensions=dims, layout=layout)
