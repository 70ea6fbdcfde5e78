"""Adds the copies that a program's arguments and results need.

As in XLA's CopyInsertion, an argument that is not donated is copied before it is overwritten or
returned. As in XLA's LayoutAssignment, arguments and results keep the default layout, so they are
copied to and from the layouts that the matrix unit needs. As in XLA's CopyFusion, loops that start
from the same constant array get all their copies of it at once.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.hardware.matrix_unit import matmul_of
from tpugraphs.hardware.tiles import LANES, SUBLANES, minor_axes
from tpugraphs.xla.program import Body, Op, changed_loop_state
from tpugraphs.xla.shapes import Shape, shape_of

# The axis along a tile's lanes and that along its sublanes. It is empty if no copy is needed.
_TiledAxes = tuple[int, ...]
_Place = tuple[Op, int]  # A loop's first state, and the index of an array in it.


def with_copies(entry: Body, donated: frozenset[int], assumed: Assumptions) -> Body:
    """Returns the entry with copies added, given the numbers of the donated parameters.

    The entry's ops are rewired in place.
    """
    inserter = _CopyInserter(donated, assumed)
    loops_by_state = {op.operands[0]: op for op in entry.ops if op.opcode == "while"}
    starts = _constant_starts(loops_by_state) if assumed.fuses_copies else {}
    for op in entry.ops:
        inserter.copy_arguments(op, _overwritten_operands(op, loops_by_state))
        if op is entry.root and op.opcode == "tuple":
            op.operands = [inserter.as_result(operand) for operand in op.operands]
        inserter.ops.append(op)
        if len(starts.get(op, ())) > 1:
            inserter.fill_at_once(op, starts[op])
    root = entry.root
    if root.opcode != "tuple":
        root = inserter.as_result(root)
    return Body(entry.name, inserter.ops, root)


class _CopyInserter:
    """Makes copies, and adds them to `ops`, which is the new entry so far."""

    def __init__(self, donated: frozenset[int], assumed: Assumptions) -> None:
        self.ops: list[Op] = []
        self._donated = donated
        self._assumed = assumed
        self._layout_copies: dict[tuple[Op, Shape], Op] = {}

    def copy_arguments(self, op: Op, overwritten: Collection[int]) -> None:
        """Makes the op read copies of the arguments that it overwrites or needs tiled otherwise."""
        for index, operand in enumerate(op.operands):
            if operand.opcode != "parameter" and not _is_pmapped_argument(operand):
                continue
            if index in overwritten and self._must_be_preserved(operand):
                op.operands[index] = self._copy(operand, operand.shape)
            elif self._assumed.copies_into_layouts:
                axes = _axes_for_matrix_unit(op, index, self._assumed)
                if axes:
                    op.operands[index] = self._in_layout(operand, _tiled(operand.shape, axes))

    def fill_at_once(self, constant: Op, places: list[_Place]) -> None:
        """Gives each of these places in a loop's state an array of its own, and fills all now."""
        arrays = [constant.with_operands(constant.operands) for _ in places]
        for (state, index), array in zip(places, arrays, strict=True):
            state.operands[index] = array
        # An op that only names its operands' memory makes fusion store them at this point.
        shapes = constant.shapes * len(arrays)
        self.ops += [*arrays, replace(constant, opcode="tuple", operands=arrays, shapes=shapes)]

    def as_result(self, op: Op) -> Op:
        """Returns the op, or the copy of it that the program must return in its place."""
        if self._assumed.copies_into_layouts and self._assumed.pads_to_tiles:
            axes = _axes_after_convolution(op, self._assumed)
            if axes:
                default_shape = op.shape
                op.shapes = (_tiled(default_shape, axes),)
                return self._copy(op, default_shape)
        return self._copy(op, op.shape) if self._must_be_preserved(op) else op

    def _must_be_preserved(self, op: Op) -> bool:
        is_argument = op.opcode == "parameter" and len(op.shapes) == 1
        return is_argument and op.proto.parameter_number not in self._donated

    def _in_layout(self, argument: Op, shape: Shape) -> Op:
        """Returns the argument's copy with this shape, which all its users share."""
        key = (argument, shape)
        if key not in self._layout_copies:
            self._layout_copies[key] = self._copy(argument, shape)
        return self._layout_copies[key]

    def _copy(self, op: Op, shape: Shape) -> Op:
        copy = op.copied_as(shape)
        self.ops.append(copy)
        return copy


def _is_pmapped_argument(op: Op) -> bool:
    """Says whether an op only drops an argument's first axis, as `pmap` does on each device."""
    if op.opcode not in ("reshape", "bitcast") or op.operands[0].opcode != "parameter":
        return False
    return op.operands[0].shape.dims == (1, *op.shape.dims)


def _constant_starts(loops_by_state: dict[Op, Op]) -> dict[Op, list[_Place]]:
    """Returns, for each array that is filled with a constant, where loops overwrite it."""
    places = defaultdict(list)
    for state in loops_by_state:
        for index in sorted(_overwritten_operands(state, loops_by_state)):
            if state.opcode == "tuple" and opcodes.is_broadcast_constant(state.operands[index]):
                places[state.operands[index]].append((state, index))
    return places


def _overwritten_operands(op: Op, loops_by_state: dict[Op, Op]) -> Collection[int]:
    """Returns the indices of the operands that an update, or a tuple's loop, overwrites."""
    if op.opcode == "tuple" and op in loops_by_state:
        loop_body = loops_by_state[op].called[0]
        return changed_loop_state(loop_body.root)
    return (0,) if op.opcode in opcodes.UPDATES else ()


def _axes_for_matrix_unit(op: Op, index: int, assumed: Assumptions) -> _TiledAxes:
    """Returns the axes that the matrix unit needs tiled in this operand, unless they are."""
    shape = op.operands[index].shape
    if op.opcode == "convolution" and index == 0 and assumed.pads_to_tiles:
        axes = op.proto.convolution
        return _convolution_axes(shape, axes.input_feature, axes.input_batch)
    if op.opcode == "dot" and len(shape.dims) > 2:
        # A copy pays only if the operand meets at least a tile's rows of the other one. Otherwise,
        # as in decoding from a cache, the matmul reads it where it lies.
        matmul = matmul_of(op)
        if (matmul.m if index else matmul.n) < SUBLANES:
            return ()
        batch_axes = op.proto.dot.rhs_batch if index else op.proto.dot.lhs_batch
        matrix_axes = tuple(
            axis for axis in shape.layout if axis not in batch_axes and shape.dims[axis] > 1
        )
        if len(matrix_axes) > 1 and any(axis in batch_axes for axis in minor_axes(shape)):
            return matrix_axes[:2]
    return ()


def _axes_after_convolution(result: Op, assumed: Assumptions) -> _TiledAxes:
    """Returns the axes that a convolution tiles, if the result is elementwise on its output.

    The search is breadth-first. It finds no axes if the default layout tiles the same ones.
    """
    queue = [result]
    seen = {result}
    for op in queue:
        if op.opcode == "convolution":
            axes = op.proto.convolution
            return _convolution_axes(result.shape, axes.output_feature, axes.output_batch)
        keeps_layout = op.opcode in opcodes.ELEMENTWISE and len(op.shape.dims) > 2
        if keeps_layout and len(queue) < assumed.longest_convolution_tail:
            queue += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return ()


def _convolution_axes(shape: Shape, feature_axis: int, batch_axis: int) -> _TiledAxes:
    """Returns these two axes in the order in which to tile them, unless no copy is needed."""
    if set(minor_axes(shape)) == {feature_axis, batch_axis}:
        return ()
    batch = shape.dims[batch_axis]
    if batch < SUBLANES:  # With a small batch, the compiler takes rows from the image instead.
        return ()
    if shape.dims[feature_axis] >= min(LANES, batch):
        return feature_axis, batch_axis
    return batch_axis, feature_axis


def _tiled(shape: Shape, axes: _TiledAxes) -> Shape:
    """Returns the shape in a layout that tiles these two axes."""
    other_axes = [axis for axis in shape.layout if axis not in axes]
    rows = shape.dims[axes[1]]
    next_power_of_two = 1 << max(0, rows - 1).bit_length()
    tile = (min(SUBLANES, next_power_of_two), LANES)
    return shape_of(shape.dtype, shape.dims, (*axes, *other_axes), tile)
