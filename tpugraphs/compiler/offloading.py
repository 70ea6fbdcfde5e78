"""Finds which arrays lie in the host's memory, and adds the transfers that this takes.

JAX only marks where an array goes to the host or comes back. Like XLA's HostOffloader, this pass
follows the array from there through tuples, loops, slices and updates, so that a scan's whole stack
of residuals is on the host.
"""

from collections.abc import Sequence

from tpugraphs.compiler.opcodes import HOST_COMPUTE, is_broadcast_constant
from tpugraphs.xla import messages, protos
from tpugraphs.xla.attributes import placement_of, runs_on_host
from tpugraphs.xla.kernels import COLLECTIVES, CONTROL, FREE
from tpugraphs.xla.program import Body, Op
from tpugraphs.xla.shapes import HOST_SPACE, Shape

Shapes = tuple[Shape, ...]

# On an array in the host's memory, these only choose what a transfer takes.
_VIEWS = {"reshape", "transpose", "slice", "dynamic-slice", "copy", "reduce-precision"}
_ALLOCATE = b"AllocateBuffer"


def offloaded(entry: Body) -> Body:
    """Returns the entry with a copy wherever an array crosses the host's link, and no marks."""
    if not _uses_host(entry):
        return entry
    placer = _Placer(entry, None)
    return placer.finished(placer.as_result(placer.root))


def _uses_host(body: Body) -> bool:
    """Says whether any op of the body, or of one that it calls, names a memory or the host."""
    for op in body.ops:
        if op.shape.space or placement_of(op.proto) or runs_on_host(op.proto):
            return True
        if op.opcode in CONTROL and any(map(_uses_host, op.called)):
            return True
    return False


class _Placer:
    """Copies a body's ops, and gives each copy the memory spaces of its arrays.

    Args:
        body: the body to copy.
        parameter_shapes: the shapes that a loop or a conditional passes to the body. They are None
            for the entry, whose parameters say themselves where they lie.

    Attributes:
        root: the copy of the body's root.
    """

    def __init__(self, body: Body, parameter_shapes: Shapes | None) -> None:
        self._name = body.name
        self._parameter_shapes = parameter_shapes
        self._ops: list[Op] = []
        self._transfers: dict[Op, Op] = {}  # Each array crosses the link once for all its users.
        self._computed_by_host: set[Op] = set()
        self._superseded: set[Op] = set()  # These are dropped unless something still reads them.
        copies: dict[Op, Op] = {}
        for op in body.ops:
            copy = op.with_operands([copies[operand] for operand in op.operands])
            copies[op] = self._placed(copy)
        self.root = copies[body.root]

    def finished(self, root: Op) -> Body:
        """Returns the new body, without the device's arrays that the host's have superseded."""
        read = {root}
        kept = []
        for op in reversed(self._ops):
            if op in read or op not in self._superseded:
                read.update(op.operands)
                kept.append(op)
        return Body(self._name, kept[::-1], root)

    def returning(self, shapes: Shapes) -> Body:
        """Returns the new body, with each of its results in the memory that `shapes` names."""
        return self.finished(self._moved_like(self.root, shapes))

    def as_result(self, op: Op) -> Op:
        """Returns the op as a program's result.

        What the host computes comes back to the device, unless the program says otherwise.
        """
        if op.opcode == "tuple":
            return self._add_tuple(op, [self.as_result(element) for element in op.operands])
        if op in self._computed_by_host:
            return self._moved(op, to_host=False)
        return op

    def _placed(self, op: Op) -> Op:
        """Adds the op, after any transfers of its operands. Returns the op that holds its value."""
        placement = placement_of(op.proto)
        if placement:
            return self._follow_mark(op, to_host=placement == "host")
        if op.opcode == "parameter":
            op.shapes = self._parameter_shapes or op.shapes
        elif op.opcode == "get-tuple-element":
            op.shapes = op.operands[0].shapes[op.offset : op.offset + len(op.shapes)]
        elif op.opcode in ("tuple", "opt-barrier"):
            op.shapes = _shapes_of(op.operands)
        elif op.opcode == "while":
            self._place_loop(op)
        elif op.opcode == "conditional":
            self._place_branches(op)
        elif op.opcode == "dynamic-update-slice" and _updates_on_host(op):
            # The transfer of the update writes it into place, so nothing is left to do.
            arrays = [self._moved(operand, to_host=True) for operand in op.operands[:2]]
            _make_host_view(op, "add-dependency", arrays)
        elif op.opcode in _VIEWS and op.operands[0].shape.space:
            _make_host_view(op, "bitcast", op.operands[:1])
        elif op.opcode not in FREE:
            self._place_computation(op)
        return self._add(op)

    def _follow_mark(self, mark: Op, *, to_host: bool) -> Op:
        """Returns the operand of one of JAX's marks, in the memory that the mark names."""
        moved = self._moved(mark.operands[0], to_host=to_host)
        if not moved.origin.source:
            moved.origin = mark.origin
        if moved not in self._computed_by_host:
            return moved
        # Behind a view, the host's result is not brought back when the program returns it.
        _make_host_view(mark, "bitcast", [moved])
        return self._add(mark)

    def _place_computation(self, op: Op) -> None:
        """Runs an op on the host if it is marked so or, as in XLA, reads only the host's arrays."""
        arrays = [operand for operand in op.operands if operand.shape.dims]
        reads_only_host = bool(arrays) and all(array.shape.space for array in arrays)
        on_host = (runs_on_host(op.proto) or reads_only_host) and op.opcode not in COLLECTIVES
        op.operands = [self._moved(operand, to_host=on_host) for operand in op.operands]
        if on_host:
            _make_host_call(op, HOST_COMPUTE)
            self._computed_by_host.add(op)

    def _place_loop(self, loop: Op) -> None:
        """Keeps a carried array on the host if it enters the loop or leaves a round there."""
        carried = loop.operands[0].shapes
        while True:  # This ends, since each attempt can only move more arrays to the host.
            body = _Placer(loop.called[0], carried)
            next_carried = _on_host_in_any([carried, body.root.shapes])
            if next_carried == carried:
                break
            carried = next_carried
        condition = _Placer(loop.called[1], carried)
        loop.called = [body.returning(carried), condition.finished(condition.root)]
        loop.operands = [self._moved_like(loop.operands[0], carried)]
        loop.shapes = carried

    def _place_branches(self, conditional: Op) -> None:
        """Keeps a result on the host if any branch leaves it there."""
        pairs = zip(conditional.called, conditional.operands[1:], strict=True)
        branches = [_Placer(body, operand.shapes) for body, operand in pairs]
        conditional.shapes = _on_host_in_any([branch.root.shapes for branch in branches])
        conditional.called = [branch.returning(conditional.shapes) for branch in branches]

    def _moved(self, op: Op, *, to_host: bool) -> Op:
        """Returns an op that holds this op's array on the host, or on the device."""
        is_on_host = bool(op.shape.space)
        if is_on_host == to_host or len(op.shapes) != 1:
            return op
        if op not in self._transfers:
            copy = op.copied_as(op.shape._replace(space=HOST_SPACE if to_host else 0))
            if to_host and _is_blank(op):
                copy.operands = []
                _make_host_call(copy, _ALLOCATE)
                self._superseded.add(op)
            self._transfers[op] = self._add(copy)
        return self._transfers[op]

    def _moved_like(self, op: Op, shapes: Shapes) -> Op:
        """Returns an op that holds each of this op's arrays in the memory that `shapes` names."""
        if op.opcode != "tuple":
            is_array = len(op.shapes) == len(shapes) == 1
            return self._moved(op, to_host=bool(shapes[0].space)) if is_array else op
        elements = []
        start = 0
        for element in op.operands:
            end = start + len(element.shapes)
            elements.append(self._moved_like(element, shapes[start:end]))
            start = end
        return self._add_tuple(op, elements)

    def _add_tuple(self, original: Op, elements: list[Op]) -> Op:
        """Adds a tuple of these elements, which supersedes the original one."""
        op = original.with_operands(elements)
        op.shapes = _shapes_of(elements)
        self._superseded.add(original)
        return self._add(op)

    def _add(self, op: Op) -> Op:
        self._ops.append(op)
        return op


def _make_host_call(op: Op, target: bytes) -> None:
    """Turns the op into a custom call whose results are on the host."""
    op.opcode = "custom-call"
    op.proto = messages.new(protos.Instruction, custom_call_target=target)
    op.called = []
    op.shapes = _on_host(op.shapes)


def _make_host_view(op: Op, opcode: str, operands: list[Op]) -> None:
    """Turns the op into one that only names memory on the host."""
    op.opcode = opcode
    op.operands = operands
    op.shapes = _on_host(op.shapes)


def _updates_on_host(update: Op) -> bool:
    """Says whether the array that is updated, or its new part, is on the host."""
    return any(operand.shape.space for operand in update.operands[:2])


def _is_blank(op: Op) -> bool:
    """Says whether an array holds nothing that was computed, so the host can make its own."""
    is_constant = op.opcode == "constant" or is_broadcast_constant(op)
    return is_constant or op.proto.custom_call_target == _ALLOCATE


def _shapes_of(ops: list[Op]) -> Shapes:
    return tuple(shape for op in ops for shape in op.shapes)


def _on_host(shapes: Shapes) -> Shapes:
    return tuple(shape._replace(space=HOST_SPACE) for shape in shapes)


def _on_host_in_any(alternatives: Sequence[Shapes]) -> Shapes:
    """Returns shapes in which an array is on the host if it is so in any of the alternatives."""
    by_array = zip(*alternatives, strict=False)
    return tuple(max(shapes, key=lambda shape: shape.space) for shapes in by_array)
