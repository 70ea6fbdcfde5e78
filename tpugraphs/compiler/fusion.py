"""Groups a program's ops into the kernels that a TPU's compiler would make of them.

A cheap op *floats*: every kernel that needs it computes it afresh. It is *pinned*, and so computed
once, where that saves memory traffic or its user cannot take it in. A pinned op, like a reduction,
joins the kernel that makes its input, or else one that reads the same input. A matmul's kernel
stores only one array of its size, besides any reductions.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import CONTROL, FREE, MATMULS, Kernel, Schedule
from tpugraphs.xla.program import Body, Op

_SELECTIONS = {"slice", "dynamic-slice"}
_VIEWS = {*_SELECTIONS, "reshape", "transpose", "broadcast"}
_CHEAP = {*opcodes.ELEMENTWISE, *_VIEWS, "pad", "concatenate", "reverse"}
_CHEAP -= {"rng", "rng-bit-generator", "rng-get-and-update-state", "map"}
_DEQUANTISING = {"multiply", "subtract", "add"}  # By scales and zero points.
_ENDINGS = {"reduce", "dynamic-update-slice"}  # Nothing in their kernel can use their result.


@dataclass(eq=False, slots=True)
class _Group:
    position: int
    elements: int  # That its loop goes over. Zero if no other op can join it.
    body: dict[Op, None] = field(default_factory=dict)
    reads: dict[Op, None] = field(default_factory=dict)
    is_read: bool = False
    has_matmul: bool = False


def fused(body: Body, assumed: Assumptions) -> Schedule:
    """In an order that is valid, but takes no thought for memory.

    Where a matmul calls a library, as on a GPU, it takes in nothing but views and widenings, as
    XLA's GemmFusion does.
    """
    fuser = _Fuser(body, assumed)
    for op in body.ops:
        fuser.add(op)
    fuser.store(body.root, is_result=True)
    groups = sorted(fuser.groups, key=lambda group: group.position)
    stored = {body.root, *(op for group in groups for op in group.reads)}
    stored.update(operand for op in body.ops if op.opcode in FREE for operand in op.operands)
    kernels = [_kernel(group, fuser.homes, stored) for group in groups]
    for kernel in kernels:
        if kernel.op.opcode in CONTROL:
            kernel.called = [fused(each, assumed) for each in kernel.op.called]
    return Schedule(kernels, body.root)


def _kernel(group: _Group, homes: dict[Op, _Group], stored: set[Op]) -> Kernel:
    ops = list(group.body)
    writes = [op for op in ops if op in stored and homes.get(op) is group] or ops[-1:]
    kernel = Kernel(ops[-1], ops, list(group.reads), writes, writes)
    if kernel.op.opcode in CONTROL:
        kernel.body, kernel.outputs = [], []
    elif len(ops) > 1:
        kernel.op = kernel.hero
    return kernel


class _Fuser:
    def __init__(self, body: Body, assumed: Assumptions) -> None:
        self.root = body.root
        self.assumed = assumed
        self.users = Counter(operand for op in body.ops for operand in dict.fromkeys(op.operands))
        self.near_matmul = _near_matmul(body)
        self.groups: list[_Group] = []
        self.homes: dict[Op, _Group] = {}
        # For each floating op: the bytes that it needs of each stored input, and its count of ops.
        self.floating: dict[Op, tuple[dict[Op, float], int]] = {}
        self.readers: dict[Op, _Group] = {}  # The latest.
        self.after: dict[Op, int] = {}  # For ops that only name memory: when that is ready.
        self.positions = count(1)

    def add(self, op: Op) -> None:
        opcode = op.opcode
        if opcode in FREE:
            for operand in op.operands:
                self.store(operand, is_result=op is self.root)
            self._name(op)
        elif opcode in MATMULS and not self.assumed.fuses_around_matmuls:
            for operand in op.operands:
                for source in self._before_widening(operand):
                    self.store(source)
            self._place(op, self._new_group(0), *self._closure(op))
        elif opcode in MATMULS:
            self._place(op, group := self._new_group(op.shape.elements), *self._closure(op))
            group.has_matmul = True
        elif opcode in _ENDINGS:
            if opcode == "dynamic-update-slice" and op.operands[0].opcode != "broadcast":
                self.store(op.operands[0])
            self._pin(op)
        elif opcode in _CHEAP and not self._is_relayout(op):
            self._add_cheap(op)
        else:
            for operand in op.operands:
                self.store(operand, is_result=opcode == "custom-call")
            self._place(op, self._new_group(0), [op], op.operands)

    def store(self, op: Op, *, is_result: bool = False) -> None:
        """Makes sure that it is in memory. A result's layout is fixed, so it cannot be a view."""
        if op not in self.floating or op in self.homes:
            return
        if op.opcode == "reshape" or (
            op.opcode == "transpose" and not is_result and op.operands[0] not in self.floating
        ):
            self.store(op.operands[0], is_result=is_result)
            del self.floating[op]
            op.opcode = "bitcast"
            self._name(op)
        else:
            self._pin(op)

    def _before_widening(self, op: Op) -> list[Op]:
        """Returns the arrays of which a matmul's operand is a view, widened and perhaps scaled."""
        while op in self.floating and op.opcode in _VIEWS | {"convert"}:
            if op.opcode == "convert" and op.bytes < op.operands[0].bytes:
                break
            op = op.operands[0]
        if op in self.floating and op.opcode in _DEQUANTISING and self.assumed.fuses_dequantisation:
            sources = [x for operand in op.operands for x in self._before_widening(operand)]
            if any(source.shape.bits <= 8 and source.shape.dtype != "pred" for source in sources):
                return sources
        return [op]

    def _is_relayout(self, op: Op) -> bool:
        if op.opcode != "reshape" or op in self.near_matmul or not opcodes.moves_lanes(op):
            return False
        source = op.operands[0]
        return source not in self.floating or 2 * sum(self.floating[source][0].values()) > op.bytes

    def _add_cheap(self, op: Op) -> None:
        size, homes = op.bytes, self.homes
        is_spread = op.opcode == "broadcast" and op.operands[0].shape.elements < op.shape.elements
        if is_spread and self._is_computed(op.operands[0]):  # It would be computed over and over.
            self.store(op.operands[0])
        inputs: dict[Op, float] = {}
        length, is_tail = 1, False
        for operand in op.operands:
            if found := self.floating.get(operand):
                inputs.update(found[0])
                length += found[1]
            elif operand.opcode != "constant":
                inputs[operand] = operand.bytes
                is_tail |= operand in homes and self.users[operand] == 1 and operand.bytes >= size
        if op.opcode in _SELECTIONS:
            share = op.shape.elements / max(1, op.operands[0].shape.elements)
            inputs = {each: needed * share for each, needed in inputs.items()}
        self.floating[op] = inputs, length
        if op.opcode in _VIEWS:
            return
        traffic, users = sum(inputs.values()), self.users[op]
        is_costly = users > 1 and (users - 1) * traffic >= (users + 1) * size
        arrays = sum(source.shape.elements > 1 for source in inputs)
        if length > self.assumed.longest_fused_chain and not arrays:
            # Random numbers read no array, and reuse each step, which the sum above overcounts.
            is_long = len(self._closure(op)[0]) > self.assumed.largest_fusion
        else:
            is_long = length > self.assumed.longest_fused_chain
        if is_costly or is_long or arrays > self.assumed.most_fused_inputs:
            self._pin(op)
        elif (is_tail or traffic > self.assumed.least_fused_saving * size) and any(
            each in homes for each in inputs
        ):
            ops, reads = self._closure(op)
            if host := self._host(ops, reads):
                self._place(op, host, ops, reads)

    def _is_computed(self, op: Op) -> bool:
        while op in self.floating and op.opcode in _VIEWS | {"convert"}:
            op = op.operands[0]
        if op not in self.floating or self.floating[op][0]:
            return op in self.floating
        # Of what needs no input, masks are cheap enough to make over and over.
        return any(opcodes.opcode_cost(x.opcode, self.assumed)[1] for x in self._closure(op)[0])

    def _pin(self, op: Op) -> None:
        ops, reads = self._closure(op)
        group = self._host(ops, reads) or self._sibling(ops, reads)
        self._place(op, group or self._new_group(_loop_size(op)), ops, reads)

    def _closure(self, op: Op) -> tuple[list[Op], list[Op]]:
        """It and the floating ops that it needs, operands first, and the stored ops they read."""
        floating = self.floating
        found = depth_first(op.operands, lambda each: each.operands if each in floating else ())
        return [*(x for x in found if x in floating), op], [x for x in found if x not in floating]

    def _host(self, ops: list[Op], reads: list[Op]) -> _Group | None:
        size = _loop_size(ops[-1])
        makers = [self.homes[r] for r in reads if r in self.homes and r.shape.elements == size]
        host = max(makers, key=lambda group: group.position, default=None)
        return host if host and self._admits(host, ops, reads, may_wait=True) else None

    def _sibling(self, ops: list[Op], reads: list[Op]) -> _Group | None:
        size = _loop_size(ops[-1])
        for shared in reads if self.assumed.fuses_siblings else ():
            group = self.readers.get(shared)
            if group and shared.shape.elements == size > 1 and self._admits(group, ops, reads):
                return group
        return None

    def _uses_up(self, group: _Group, ops: list[Op], own: list[Op]) -> bool:
        """Whether with these ops, nothing outside the group needs those results of it."""
        inside = {*group.body, *ops}
        uses = Counter(operand for op in inside for operand in {*op.operands})
        return bool(own) and all(uses[op] == self.users[op] for op in own)

    def _admits(
        self, group: _Group, ops: list[Op], reads: list[Op], *, may_wait: bool = False
    ) -> bool:
        if group.elements != _loop_size(ops[-1]) or len(group.body) > self.assumed.largest_fusion:
            return False
        own = [op for op in reads if self.homes.get(op) is group]
        if any(op.opcode in _ENDINGS for op in own):
            return False
        if group.has_matmul and ops[-1].opcode != "reduce" and not self._uses_up(group, ops, own):
            return False
        if any(self._ready(op) >= group.position for op in reads if op not in own):
            if group.is_read or not may_wait:
                return False
            group.position = next(self.positions)
        return True

    def _ready(self, op: Op) -> int:
        return self.homes[op].position if op in self.homes else self.after.get(op, 0)

    def _new_group(self, elements: int) -> _Group:
        self.groups.append(_Group(next(self.positions), elements))
        return self.groups[-1]

    def _place(self, op: Op, group: _Group, ops: list[Op], reads: list[Op]) -> None:
        for each in reads:
            if each not in group.body:
                group.reads[each] = None
                self.readers[each] = group
                if each in self.homes:
                    self.homes[each].is_read = True
        group.body.update(dict.fromkeys(ops))
        self.homes[op] = group
        if not (op.opcode == "broadcast" and op.operands[0].opcode == "constant"):
            self.floating.pop(op, None)  # A constant is cheaper to make again than to keep.

    def _name(self, op: Op) -> None:
        self.after[op] = max(map(self._ready, op.operands), default=0)
        for operand in op.operands:
            if operand in self.homes:
                self.homes[operand].is_read = True


def _loop_size(op: Op) -> int:
    if op.opcode in _ENDINGS:
        return op.operands[0 if op.opcode == "reduce" else 1].shape.elements
    return op.shape.elements


def _near_matmul(body: Body) -> set[Op]:
    """Reshapes that a matmul absorbs, by writing its result or reading its operand in that form."""
    near = set()
    for op in body.ops:
        if op.opcode == "reshape" and op.operands[0].opcode in MATMULS:
            near.add(op)
        elif op.opcode in MATMULS:
            near.update(operand for operand in op.operands if operand.opcode == "reshape")
    return near
