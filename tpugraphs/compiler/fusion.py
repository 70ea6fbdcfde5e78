"""Groups a program's ops into the kernels that a device's compiler would make of them.

This stands for XLA's InstructionFusion and MultiOutputFusion. Where a matmul calls a library, as on
a GPU, it takes in views and widenings, as in XLA's GemmFusion. It also takes in sums with its
result, as in GemmRewriter and CudnnFusedConvRewriter.

A cheap op *floats*: every kernel that needs it computes it afresh. It is *pinned*, and so computed
once, where that saves memory traffic or its user cannot take it in. A pinned op, like a reduction,
joins the kernel that makes its input (its producer), or else one that reads the same input (a
sibling). A matmul's kernel stores only one array of its size, besides any reductions.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count, pairwise

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.compiler.normalisations import with_whole_normalisations
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import CONTROL, FREE, MATMULS, Kernel, Schedule
from tpugraphs.xla.program import Body, Op

_SLICES = {"slice", "dynamic-slice"}
_VIEWS = {*_SLICES, "reshape", "transpose", "broadcast"}
_VIEWS_AND_CONVERTS = {*_VIEWS, "convert"}
_NEVER_REPEATED = {"rng", "rng-bit-generator", "rng-get-and-update-state", "map"}
_CHEAP = {*opcodes.ELEMENTWISE, *_VIEWS, "pad", "concatenate", "reverse"} - _NEVER_REPEATED
_DEQUANTISING = {"multiply", "subtract", "add"}  # These apply scales and zero points.
_ENDINGS = {"reduce", "dynamic-update-slice"}  # Nothing in their kernel can use their result.


@dataclass(eq=False, slots=True)
class _Group:
    """A kernel in the making. Its dicts serve as ordered sets.

    Attributes:
        position: a number by which it sorts into the schedule.
        loop_size: how many elements its loop goes over. It is 0 if no other op can join it.
        body: the ops that it computes.
        reads: the ops outside it whose results it needs.
        is_read: whether something outside it needs its results, so that it cannot be put off.
        has_matmul: whether it is built around a matmul.
    """

    position: int
    loop_size: int
    body: dict[Op, None] = field(default_factory=dict)
    reads: dict[Op, None] = field(default_factory=dict)
    is_read: bool = False
    has_matmul: bool = False


@dataclass(slots=True)
class _Recomputation:
    """What it takes to compute a floating op afresh.

    Attributes:
        input_bytes: the bytes that it needs of each stored op.
        length: its count of ops, in which one that is reached by several paths counts as several.
        depth: the count of ops on the longest of those paths.
    """

    input_bytes: dict[Op, float]
    length: int
    depth: int


@dataclass(slots=True)
class _Chain:
    """An op with the floating ops that it needs, all of which go into a kernel together.

    Attributes:
        ops: those ops, operands first, so that the op itself is the last.
        reads: the stored ops that they read.
    """

    ops: list[Op]
    reads: list[Op]


def fuse(body: Body, assumed: Assumptions) -> Schedule:
    """Returns the body's kernels, in an order that is valid but takes no thought for memory."""
    fuser = _Fuser(body, assumed)
    for op in body.ops:
        fuser.add(op)
    fuser.store(body.root, has_fixed_layout=True)
    if fuser.transposed:  # The body must stay whole, since it is fused again if memory is short.
        with_copies = ((op, fuser.transposed.get(op)) for op in body.ops)
        body.ops = [op for pair in with_copies for op in pair if op]

    groups = sorted(fuser.groups, key=lambda group: group.position)
    stored = {body.root}
    stored.update(op for group in groups for op in group.reads)
    stored.update(operand for op in body.ops if op.opcode in FREE for operand in op.operands)
    kernels = [_kernel_of(group, fuser.homes, stored) for group in groups]
    if assumed.fuses_normalisations:
        kernels = with_whole_normalisations(kernels, body, assumed)
    for kernel in kernels:
        if kernel.op.opcode in CONTROL:
            kernel.called = [fuse(inner, assumed) for inner in kernel.op.called]
    return Schedule(kernels, body.root)


def _kernel_of(group: _Group, homes: dict[Op, _Group], stored: set[Op]) -> Kernel:
    ops = list(group.body)
    writes = [op for op in ops if op in stored and homes.get(op) is group]
    if not writes:
        writes = [ops[-1]]
    kernel = Kernel(ops[-1], ops, list(group.reads), outputs=writes, writes=writes)
    if kernel.op.opcode in CONTROL:
        kernel.body = []
        kernel.outputs = []
    elif len(ops) > 1:
        kernel.op = kernel.hero
    return kernel


class _Fuser:
    """Takes the ops of one body in their order, and puts them into groups.

    Attributes:
        groups: all groups so far.
        homes: for each pinned op, the group that computes it for all its users.
        transposed: the copy that matmuls now read in place of each of these ops.
    """

    def __init__(self, body: Body, assumed: Assumptions) -> None:
        self.groups: list[_Group] = []
        self.homes: dict[Op, _Group] = {}
        self._root = body.root
        self._assumed = assumed
        self._user_counts = Counter(
            operand for op in body.ops for operand in dict.fromkeys(op.operands)
        )
        self._absorbed_reshapes = _absorbed_reshapes(body)
        self._floating: dict[Op, _Recomputation] = {}
        self.transposed: dict[Op, Op] = {}
        self._last_readers: dict[Op, _Group] = {}
        # For each op that only names memory, this is the position at which that memory is ready.
        self._alias_positions: dict[Op, int] = {}
        self._positions = count(1)

    def add(self, op: Op) -> None:
        """Lets the next op float, or puts it into a group."""
        opcode = op.opcode
        if opcode in FREE:
            for operand in op.operands:
                self.store(operand, has_fixed_layout=op is self._root)
            self._add_alias(op)
        elif opcode in MATMULS:
            self._add_matmul(op)
        elif opcode == "gather":
            self._add_gather(op)
        elif opcode in _ENDINGS:
            if opcode == "dynamic-update-slice" and op.operands[0].opcode != "broadcast":
                self.store(op.operands[0])
            if opcode == "dynamic-update-slice" and self._assumed.keeps_updates_apart:
                self._place(self._chain(op), self._new_group(loop_size=0))
            else:
                self._pin(op)
        elif opcode in _CHEAP and not self._is_relayout(op):
            self._add_cheap(op)
        else:
            for operand in op.operands:
                self.store(operand, has_fixed_layout=opcode == "custom-call")
            self._place(_Chain([op], op.operands), self._new_group(loop_size=0))

    def store(self, op: Op, *, has_fixed_layout: bool = False) -> None:
        """Makes sure that the op's result is in memory.

        A reshape becomes a bitcast of its stored operand. So does a transpose of a stored array,
        unless its layout is fixed, as that of a program's result or a custom call's operand is.
        """
        if op not in self._floating or op in self.homes:
            return
        if op.opcode == "transpose":
            is_bitcast = not has_fixed_layout and op.operands[0] not in self._floating
        else:
            is_bitcast = op.opcode == "reshape"
        if is_bitcast:
            self.store(op.operands[0], has_fixed_layout=has_fixed_layout)
            del self._floating[op]
            op.opcode = "bitcast"
            self._add_alias(op)
        else:
            self._pin(op)

    def _add_alias(self, op: Op) -> None:
        """Notes an op that only names the memory of its operands."""
        self._alias_positions[op] = max(map(self._ready_position, op.operands), default=0)
        for operand in op.operands:
            if operand in self.homes:
                self.homes[operand].is_read = True

    def _add_matmul(self, op: Op) -> None:
        if self._assumed.fuses_around_matmuls:
            group = self._new_group(op.shape.elements)
        else:
            for index, operand in enumerate(op.operands):
                if self._needs_transposing(op, index):
                    self._store_transposed(operand)
                else:
                    self._store_sources(operand)
            group = self._new_group(loop_size=0)
            op.operands = [self.transposed.get(operand, operand) for operand in op.operands]
        group.has_matmul = True
        self._place(self._chain(op), group)

    def _add_gather(self, op: Op) -> None:
        """Adds a gather, which widens only the elements that it takes."""
        table, *indices = op.operands
        if table.opcode == "convert":
            self._store_sources(table)
        else:
            self.store(table)
        for operand in indices:
            self.store(operand)
        self._place(self._chain(op), self._new_group(loop_size=0))

    def _store_sources(self, op: Op) -> None:
        for source in self._before_widening(op):
            self.store(source)

    def _needs_transposing(self, matmul: Op, index: int) -> bool:
        """Says whether a library cannot read this operand where another library call has put it.

        It takes a batch of matrices that follow each other in memory. An operand that a fusion
        makes is written in that order anyway, and an argument is taken to be in a suitable one.
        """
        if matmul.opcode != "dot" or not self._assumed.transposes_for_libraries:
            return False
        operand = matmul.operands[index]
        source = operand
        is_permuted = False
        while source in self._floating and source.opcode in ("reshape", "transpose"):
            is_permuted |= source.opcode == "transpose" and _splits_matrices(source)
            source = source.operands[0]
        if source not in self.homes or not self.homes[source].has_matmul:
            return False
        batch_axes = matmul.proto.dot.rhs_batch if index else matmul.proto.dot.lhs_batch
        earlier_axes = range(max(batch_axes, default=0))
        dims = operand.shape.dims
        return is_permuted or any(dims[x] > 1 and x not in batch_axes for x in earlier_axes)

    def _store_transposed(self, op: Op) -> None:
        """Gives all matmuls from here on a copy of the op's array to read in its place."""
        if op not in self.transposed:
            copy = self.transposed[op] = op.copied_as(op.shape)
            self._place(self._chain(copy), self._new_group(loop_size=0))

    def _before_widening(self, op: Op) -> list[Op]:
        """Returns the arrays of which a matmul's operand is a view, widened and perhaps scaled."""
        while op in self._floating and op.opcode in _VIEWS_AND_CONVERTS:
            is_narrowing = op.opcode == "convert" and op.bytes < op.operands[0].bytes
            if is_narrowing:
                break
            op = op.operands[0]
        may_dequantise = op in self._floating and op.opcode in _DEQUANTISING
        if may_dequantise and self._assumed.fuses_dequantisation:
            sources = [
                source for operand in op.operands for source in self._before_widening(operand)
            ]
            if any(self._is_quantised(source) for source in sources):
                return sources
        return [op]

    def _is_quantised(self, op: Op) -> bool:
        return op.shape.bits <= self._assumed.widest_dequantised_bits and op.shape.dtype != "pred"

    def _is_relayout(self, op: Op) -> bool:
        """Says whether the op is a reshape that moves so much that it is a kernel of its own."""
        if op.opcode != "reshape" or op in self._absorbed_reshapes or not opcodes.moves_lanes(op):
            return False
        source = op.operands[0]
        if source not in self._floating:
            return True
        read_bytes = sum(self._floating[source].input_bytes.values())
        return read_bytes > self._assumed.fused_relayout_input_share * op.bytes

    def _add_cheap(self, op: Op) -> None:
        """Lets a cheap op float, unless it is better computed once."""
        if op.opcode == "broadcast":
            source = op.operands[0]
            if source.shape.elements < op.shape.elements and self._takes_work(source):
                self.store(source)  # Each of its elements would be computed over and over.
        recomputation = self._recomputation(op)
        self._floating[op] = recomputation
        if op.opcode in _VIEWS or self._joins_library_call(op):
            return
        read_bytes = sum(recomputation.input_bytes.values())
        if self._is_too_costly_to_float(op, recomputation, read_bytes):
            self._pin(op)
        elif self._gains_by_joining_producer(op, recomputation, read_bytes):
            chain = self._chain(op)
            producer = self._producer_to_join(chain)
            if producer:
                self._place(chain, producer)

    def _joins_library_call(self, op: Op) -> bool:
        """Has a library's matmul add a bias or a whole array to its result, if that is the op."""
        if op.opcode != "add" or not self._assumed.fuses_library_sums:
            return False
        for result, addend in (op.operands, op.operands[::-1]):
            group = self.homes.get(result)
            if not group or not group.has_matmul or group.is_read or self._user_counts[result] > 1:
                continue
            if result.opcode not in (*MATMULS, "add") or self._takes_work(addend):
                continue
            chain = self._chain(op)
            if not self._has_inputs_in_time(group, chain):
                group.position = next(self._positions)
            self._place(chain, group)
            return True
        return False

    def _takes_work(self, op: Op) -> bool:
        """Says whether the op floats, and is more than a view of a stored array or a mask."""
        while op in self._floating and op.opcode in _VIEWS_AND_CONVERTS:
            op = op.operands[0]
        if op not in self._floating:
            return False
        if self._floating[op].input_bytes:
            return True
        # Of the ops that read no input, only transcendental ones are too dear to repeat.
        costs = (opcodes.opcode_cost(step.opcode, self._assumed) for step in self._chain(op).ops)
        return any(transcendentals for _, transcendentals in costs)

    def _recomputation(self, op: Op) -> _Recomputation:
        input_bytes: dict[Op, float] = {}
        length = 1
        depth = 1
        for operand in op.operands:
            if operand in self._floating:
                of_operand = self._floating[operand]
                input_bytes.update(of_operand.input_bytes)
                length += of_operand.length
                depth = max(depth, of_operand.depth + 1)
            elif operand.opcode != "constant":
                input_bytes[operand] = operand.bytes
        if op.opcode in _SLICES:
            share = op.shape.elements / max(1, op.operands[0].shape.elements)
            input_bytes = {source: size * share for source, size in input_bytes.items()}
        return _Recomputation(input_bytes, length, depth)

    def _is_too_costly_to_float(
        self, op: Op, recomputation: _Recomputation, read_bytes: float
    ) -> bool:
        """Says whether floating would add memory traffic, or make kernels too large."""
        # If it floats, each further user reads the inputs again. If it is pinned, the result is
        # written once and read by each user.
        users = self._user_counts[op]
        if users > 1 and (users - 1) * read_bytes >= (users + 1) * op.bytes:
            return True
        arrays = sum(source.shape.elements > 1 for source in recomputation.input_bytes)
        if arrays > self._assumed.most_fused_inputs:
            return True
        is_long = recomputation.length > self._assumed.longest_fused_chain
        if is_long and not arrays:
            # Random numbers read no array, and reuse each step, so `length` overcounts their ops.
            is_shared_mask = users > 1 and op.shape.dtype == "pred"
            is_deep = recomputation.depth > self._assumed.longest_fused_chain
            return is_deep or (is_shared_mask and self._assumed.stores_random_masks)
        return is_long

    def _gains_by_joining_producer(
        self, op: Op, recomputation: _Recomputation, read_bytes: float
    ) -> bool:
        """Says whether less would be stored if a kernel that makes an input computed the op too."""
        if self.homes.keys().isdisjoint(recomputation.input_bytes):
            return False
        size = op.bytes
        if read_bytes > self._assumed.least_fused_saving * size:
            return True
        # The op's result can be stored in place of an operand that nothing else needs.
        for operand in op.operands:
            is_pinned = operand in self.homes and operand not in self._floating
            if is_pinned and self._user_counts[operand] == 1 and operand.bytes >= size:
                return True
        return False

    def _pin(self, op: Op) -> None:
        """Computes the op once: in its producer, or else in a sibling, or else in a new group."""
        chain = self._chain(op)
        group = self._producer_to_join(chain)
        if group is None and self._assumed.fuses_siblings:
            group = self._sibling_to_join(chain)
        if group is None:
            group = self._new_group(_loop_size(op))
        self._place(chain, group)

    def _chain(self, op: Op) -> _Chain:
        floating = self._floating
        needed = depth_first(op.operands, lambda step: step.operands if step in floating else ())
        steps = [step for step in needed if step in floating]
        reads = [source for source in needed if source not in floating]
        return _Chain([*steps, op], reads)

    def _producer_to_join(self, chain: _Chain) -> _Group | None:
        """Returns the last group that makes a full-sized input of the chain, if that can take it.

        If the chain's other inputs come later, the group is moved to the end of the schedule.
        """
        size = _loop_size(chain.ops[-1])
        producers = [
            self.homes[op] for op in chain.reads if op in self.homes and op.shape.elements == size
        ]
        producer = max(producers, key=lambda group: group.position, default=None)
        if producer is None or not self._can_compute(producer, chain):
            return None
        if not self._has_inputs_in_time(producer, chain):
            if producer.is_read:
                return None
            producer.position = next(self._positions)
        return producer

    def _sibling_to_join(self, chain: _Chain) -> _Group | None:
        """Returns a group that reads a full-sized input of the chain too, and can take it in."""
        size = _loop_size(chain.ops[-1])
        if size <= 1:
            return None
        for source in chain.reads:
            sibling = self._last_readers.get(source)
            if sibling is None or source.shape.elements != size:
                continue
            if self._can_compute(sibling, chain) and self._has_inputs_in_time(sibling, chain):
                return sibling
        return None

    def _can_compute(self, group: _Group, chain: _Chain) -> bool:
        """Says whether the chain fits into the group's loop."""
        op = chain.ops[-1]
        if group.loop_size != _loop_size(op) or len(group.body) > self._assumed.largest_fusion:
            return False
        inner_inputs = [source for source in chain.reads if self.homes.get(source) is group]
        if any(source.opcode in _ENDINGS for source in inner_inputs):
            return False
        if group.has_matmul and op.opcode != "reduce":
            return self._uses_up(group, chain, inner_inputs)
        return True

    def _uses_up(self, group: _Group, chain: _Chain, results: list[Op]) -> bool:
        """Says whether the chain reads results of the group, and is their last user outside."""
        if not results:
            return False
        inside = {*group.body, *chain.ops}
        inner_users = Counter(operand for op in inside for operand in set(op.operands))
        return all(inner_users[op] == self._user_counts[op] for op in results)

    def _has_inputs_in_time(self, group: _Group, chain: _Chain) -> bool:
        """Says whether all that the chain reads from outside the group is made before the group."""
        outer_inputs = (op for op in chain.reads if self.homes.get(op) is not group)
        return all(self._ready_position(op) < group.position for op in outer_inputs)

    def _ready_position(self, op: Op) -> int:
        """Returns the position of the group after which a stored op's result is in memory."""
        if op in self.homes:
            return self.homes[op].position
        return self._alias_positions.get(op, 0)

    def _new_group(self, loop_size: int) -> _Group:
        group = _Group(next(self._positions), loop_size)
        self.groups.append(group)
        return group

    def _place(self, chain: _Chain, group: _Group) -> None:
        """Adds the chain to the group, which becomes the home of the chain's last op."""
        for source in chain.reads:
            if source not in group.body:
                group.reads[source] = None
                self._last_readers[source] = group
                if source in self.homes:
                    self.homes[source].is_read = True
        group.body.update(dict.fromkeys(chain.ops))
        op = chain.ops[-1]
        self.homes[op] = group
        # A broadcast constant floats on, since it is cheaper to make again than to read.
        if not opcodes.is_broadcast_constant(op):
            self._floating.pop(op, None)


def _loop_size(op: Op) -> int:
    """Returns how many elements a kernel's loop must go over to compute the op."""
    if op.opcode == "reduce":
        return op.operands[0].shape.elements
    if op.opcode == "dynamic-update-slice":
        return op.operands[1].shape.elements
    return op.shape.elements


def _splits_matrices(transpose: Op) -> bool:
    """Says whether a transpose does more than swap the rows and the columns of each matrix."""
    dims = transpose.operands[0].shape.dims
    order = [axis for axis in transpose.proto.dimensions if dims[axis] > 1]
    moved = [axis for axis, unmoved in zip(order, sorted(order), strict=True) if axis != unmoved]
    if not moved:
        return False
    first = order.index(moved[0])
    descents = sum(later < earlier for earlier, later in pairwise(order))
    return descents > 1 or order[-1] > order[first]


def _absorbed_reshapes(body: Body) -> set[Op]:
    """Returns the reshapes that a matmul absorbs, by writing or reading an array in that form."""
    reshapes = set()
    for op in body.ops:
        if op.opcode == "reshape" and op.operands[0].opcode in MATMULS:
            reshapes.add(op)
        elif op.opcode in MATMULS:
            reshapes.update(operand for operand in op.operands if operand.opcode == "reshape")
    return reshapes
