"""A module as ops that point at each other: the form in which a program is timed."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

from tpugraphs.xla import computations, protos
from tpugraphs.xla.messages import text
from tpugraphs.xla.origins import Origin, Origins
from tpugraphs.xla.shapes import Shape, leaf_offset, leaves, shape_of

_NO_ARRAY = shape_of("token", ())
_UNKNOWN_ORIGIN = Origin()


@dataclass(eq=False, slots=True)
class Op:
    """An instruction, linked to its operands and to the computations that it runs.

    Attributes:
        name: the instruction's name.
        opcode: what it does, as in "dot".
        shapes: the arrays of its result, with tuples flattened.
        operands: the ops that it reads.
        proto: holds its attributes.
        called: the computations that it runs.
        origin: where in the user's program it comes from.
        offset: for a get-tuple-element, where its result starts among its operand's arrays.
    """

    name: str
    opcode: str
    shapes: tuple[Shape, ...]
    operands: list["Op"]
    proto: protos.Instruction
    called: list["Body"] = field(default_factory=list)
    origin: Origin = _UNKNOWN_ORIGIN
    offset: int = 0

    @property
    def shape(self) -> Shape:
        """The first array of the result, or a token if the result has none."""
        return self.shapes[0] if self.shapes else _NO_ARRAY

    @property
    def bytes(self) -> float:
        """The size of all arrays of the result."""
        shapes = self.shapes
        if len(shapes) == 1:  # This is by far the usual case, and quicker than a sum.
            return shapes[0].bytes
        return sum(shape.bytes for shape in shapes)

    def with_operands(self, operands: list["Op"]) -> "Op":
        """Returns a copy of the op that reads other operands."""
        return Op(
            self.name,
            self.opcode,
            self.shapes,
            operands,
            self.proto,
            self.called,
            self.origin,
            self.offset,
        )

    def copied_as(self, shape: Shape) -> "Op":
        """Returns a `copy` op that takes this op's result into another layout or memory."""
        no_attributes = type(self.proto)()
        return Op(f"copy.{self.name}", "copy", (shape,), [self], no_attributes, [], self.origin)


@dataclass(eq=False, slots=True)
class Body:
    """A computation. Each op comes after its operands, and in the order of the schedule if any."""

    name: str
    ops: list[Op]
    root: Op

    @property
    def parameters(self) -> list[Op]:
        """The parameter ops, in the order of `ops`, which need not be that of their numbers."""
        return [op for op in self.ops if op.opcode == "parameter"]


class BodyEditor:
    """Replaces and drops the ops of a body, for a compiler pass.

    An op does not know its users, so each change to a `Body` itself would take a search of all its
    ops. The editor finds the users once, and keeps them up to date. It rewires users in place, so
    the body that it was made from must not be used again.

    >>> from tpugraphs.xla.messages import new
    >>> def scalar_op(opcode, *operands):
    ...     return Op(opcode, opcode, (shape_of("f32", ()),), [*operands], new(protos.Instruction))
    >>> argument = scalar_op("parameter")
    >>> negated = scalar_op("negate", argument)
    >>> size = scalar_op("abs", negated)
    >>> editor = BodyEditor(Body("main", [argument, negated, size], size))
    >>> editor.replace(size, size.with_operands([argument]))
    >>> editor.drop(negated)
    >>> [op.opcode for op in editor.finished().ops]
    ['parameter', 'abs']
    """

    def __init__(self, body: Body) -> None:
        self._name = body.name
        self._root = body.root
        self._positions = {op: position for position, op in enumerate(body.ops)}
        self._users: dict[Op, list[Op]] = defaultdict(list)  # A user is listed once for each use.
        for op in body.ops:
            self._add_uses(op)

    def position(self, op: Op) -> int:
        """Returns a number by which the op sorts into the body's order."""
        return self._positions[op]

    def is_used_once(self, op: Op) -> bool:
        """Says whether just one operand of one op is this op."""
        return len(self._users[op]) == 1

    def replace(self, old: Op, new: Op) -> None:
        """Gives a new op the position and the users of an old one, which leaves the body.

        The new op's operands must come before that position.
        """
        self._positions[new] = self._positions[old]
        self._add_uses(new)
        self._users[new] = self._users.pop(old, [])
        for user in self._users[new]:
            user.operands = [new if operand is old else operand for operand in user.operands]
        if self._root is old:
            self._root = new
        self.drop(old)

    def drop(self, op: Op) -> None:
        """Removes an op that has no users."""
        del self._positions[op]
        for operand in op.operands:
            self._users[operand].remove(op)

    def finished(self) -> Body:
        """Returns the body with all changes made."""
        return Body(self._name, sorted(self._positions, key=self.position), self._root)

    def _add_uses(self, user: Op) -> None:
        for operand in user.operands:
            self._users[operand].append(user)


@dataclass(eq=False)
class Program:
    """A whole module.

    Attributes:
        name: the module's name.
        entry: the computation that a call of the program runs.
        donated: the numbers of the parameters whose memory the program may reuse.
    """

    name: str
    entry: Body
    donated: frozenset[int]


def read_program(module: protos.HloModuleProto, *, inline: bool = False) -> Program:
    """Returns a module as linked ops. With `inline`, calls are replaced by what they call."""
    entry = computations.entry_computation(module, inline=inline)
    positions = _scheduled_positions(module)
    origins = Origins(module.stacks)
    opcode_text = cache(text)

    def origin_of(node: computations.Node) -> Origin:
        origin = origins(node.instruction.metadata)
        if node.caller:
            return origin.within(origin_of_call(node.caller))
        return origin

    origin_of_call = cache(origin_of)

    @cache
    def body_of(computation: computations.Computation) -> Body:
        nodes = computation.nodes
        if positions and not inline:
            nodes = sorted(nodes, key=lambda node: positions.get(node.instruction.id, 0))
        ops: dict[computations.Node, Op] = {}
        for node in computations.operands_first(nodes):
            proto = node.instruction
            if proto.HasField("payload"):
                proto.backend_config = _payload_content(proto.payload, module)
            op = Op(
                text(proto.name),
                opcode_text(proto.opcode),
                leaves(proto.shape),
                [*map(ops.__getitem__, node.operands)],
                proto,
                [*map(body_of, node.called)],
                origin_of(node),
            )
            if op.opcode == "get-tuple-element":
                op.offset = _offset(op)
            ops[node] = op
        return Body(text(computation.name), list(ops.values()), ops[computation.root])

    aliased = [alias.parameter for alias in module.aliases.entries]
    donors = [donor.parameter for donor in module.donors.entries]
    return Program(text(module.name), body_of(entry), frozenset(aliased + donors))


def changed_loop_state(root: Op) -> set[int]:
    """Returns the tuple indices of the carried values that a loop's body, with this root, changes.

    The body hands the other values on as they came.
    """
    results = root.operands if root.opcode == "tuple" else [root]
    return {index for index, op in enumerate(results) if parameter_index(op) != index}


def parameter_index(op: Op) -> int | None:
    """Returns which element the op takes from a parameter's tuple, or None if it takes none."""
    if op.opcode == "get-tuple-element" and op.operands[0].opcode == "parameter":
        return op.proto.tuple_index
    return None


def _scheduled_positions(module: protos.HloModuleProto) -> dict[int, int]:
    """Returns each instruction's position in its computation's schedule, by its id."""
    return {
        instruction_id: position
        for entry in module.schedule.entries
        for position, instruction_id in enumerate(entry.sequence.instruction_ids)
    }


def _payload_content(payload: protos.Payload, module: protos.HloModuleProto) -> bytes:
    """Returns an op's backend config, which XLA may keep in the module if ops share it."""
    if payload.value:
        return payload.value
    from_id_on = module.payloads[payload.id :]
    return from_id_on[0] if from_id_on else b""


def _offset(element: Op) -> int:
    try:
        return leaf_offset(element.operands[0].proto.shape, element.proto.tuple_index)
    except IndexError as error:
        raise computations.damaged(element.proto, "takes a value that its tuple lacks") from error
