"""Finds the most memory that a schedule of kernels holds at once.

It goes through the kernels in order, allocating a buffer for each result and freeing it after its
last use. This imitates XLA's HloAliasAnalysis and HeapSimulator, but ignores fragmentation.

A *level* is the number of bytes in use at one moment. An op's result may be a nested tuple of
arrays, and each of those arrays is a *leaf*.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from tpugraphs.compiler import opcodes
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.tiles import stored_bytes
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import FREE, MATMULS, Kernel, Schedule
from tpugraphs.xla.program import Op, changed_loop_state
from tpugraphs.xla.shapes import Shape

# A kernel that has only these ops may write its results over its inputs.
_IN_PLACE = {*opcodes.ELEMENTWISE, *opcodes.UPDATES, *FREE, "broadcast", "reduce", "all-reduce"}


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one array.

    Attributes:
        size: the bytes that it takes of the device's main memory, with padding.
        op: the op that makes the array.
        leaf: the array's index among the shapes of that op.
    """

    size: float
    op: Op
    leaf: int = 0

    @property
    def shape(self) -> Shape:
        """The array's shape."""
        return self.op.shapes[self.leaf]


@dataclass
class Usage:
    """The use of a device's memory over one call.

    Attributes:
        peak: the most bytes in use at once.
        alive: the buffers in use at the peak. They may add up to less than a peak that a real
            compiler reports.
        levels: the bytes in use while each kernel runs.
        arguments: the program's parameters.
        donated: the parameter numbers of the arguments whose memory the program may reuse.
        result_bytes: the size of the program's results.
        early_bytes: the part of the peak that is weights which arrive before they are needed.
        kept_bytes: the part of the peak that is arrays which the caller keeps beside the call.
    """

    peak: float
    alive: list[Buffer]
    levels: dict[Kernel, float] = field(default_factory=dict)
    arguments: list[Op] = field(default_factory=list)
    donated: Collection[int] = ()
    result_bytes: float = 0
    early_bytes: float = 0
    kept_bytes: float = 0

    def keep(self, kept_bytes: float) -> None:
        """Adds arrays that are alive throughout the call, but that the program knows nothing of."""
        self.kept_bytes += kept_bytes
        self.peak += kept_bytes
        self.levels = {kernel: level + kept_bytes for kernel, level in self.levels.items()}

    @property
    def temporary_bytes(self) -> float:
        """The part of the peak that depends on the compiler.

        The rest is fixed by the program: its arguments, its results, and what its loops carry.
        """
        carried_bytes = sum(buffer.size for buffer in self.alive if buffer.op.opcode == "while")
        donated_bytes = sum(
            op.bytes for op in self.arguments if op.proto.parameter_number in self.donated
        )
        argument_bytes = sum(op.bytes for op in self.arguments)
        further_result_bytes = max(0, self.result_bytes - donated_bytes)
        fixed_bytes = argument_bytes + further_result_bytes + carried_bytes + self.kept_bytes
        return max(0, self.peak - fixed_bytes)

    @property
    def fixed_bytes(self) -> float:
        """The part of the peak that is the same under any compiler."""
        return self.peak - self.temporary_bytes


class Buffers:
    """Tells which memory each op's arrays lie in.

    Tuples, views and the state that a loop leaves unchanged share the buffers of their operands.

    Args:
        device: the device, which decides how arrays are padded.
        scale: a function of an op and a leaf's index, which returns a factor for that array's size.
            Use it to see what the peak would be if some arrays were larger or smaller.
    """

    def __init__(self, device: Device, scale: Callable[[Op, int], float] | None = None) -> None:
        self._device = device
        self._scale = scale
        self._by_op: dict[Op, tuple[Buffer, ...]] = {}
        self._allocated_by: dict[Op, list[Buffer]] = {}

    def __call__(self, op: Op) -> tuple[Buffer, ...]:
        """Returns the buffers that hold the op's arrays."""
        if op not in self._by_op:
            for unassigned in depth_first([op], self._unassigned_operands):
                self._by_op[unassigned] = self._assign(unassigned)
        return self._by_op[op]

    def read_by(self, kernel: Kernel) -> set[Buffer]:
        """Returns the buffers that hold the kernel's inputs."""
        return {buffer for op in kernel.reads for buffer in self(op)}

    def made_by(self, kernel: Kernel) -> list[Buffer]:
        """Returns the new buffers that the kernel's results need."""
        made: list[Buffer] = []
        for op in kernel.writes:
            self(op)  # This assigns the op's buffers, if it has none yet.
            made += self._allocated_by.get(op, ())
        return made

    def _unassigned_operands(self, op: Op) -> Iterator[Op]:
        return (operand for operand in _aliased_operands(op) if operand not in self._by_op)

    def _assign(self, op: Op) -> tuple[Buffer, ...]:
        """Returns an op's buffers. Operands that it shares memory with must already have theirs."""
        if op.opcode == "get-tuple-element":
            of_tuple = self._by_op[op.operands[0]]
            return of_tuple[op.offset : op.offset + len(op.shapes)]
        operands = _aliased_operands(op)
        aliased = tuple(buffer for operand in operands for buffer in self._by_op[operand])
        if op.opcode in FREE and op.operands:
            if op.opcode in ("tuple", "opt-barrier"):
                return aliased
            # Any further operands only order the op after others. It shares no memory with them.
            return aliased[: len(op.shapes)]
        if op.opcode.endswith("-start"):  # An asynchronous op holds its operands until it ends.
            return aliased

        buffers = [self._new_buffer(op, leaf) for leaf in range(len(op.shapes))]
        if op.opcode == "while" and len(aliased) == len(buffers):
            for leaf in _unchanged_leaves(op):
                buffers[leaf] = aliased[leaf]
        self._allocated_by[op] = [buffer for buffer in buffers if buffer not in aliased]
        return tuple(buffers)

    def _new_buffer(self, op: Op, leaf: int) -> Buffer:
        shape = op.shapes[leaf]
        is_in_main_memory = not shape.space
        size = stored_bytes(shape, self._device) if is_in_main_memory else 0
        if self._scale:
            size *= self._scale(op, leaf)
        return Buffer(size, op, leaf)


def usage_of(
    schedule: Schedule, arguments: list[Op], donated: Collection[int], buffers: Buffers
) -> Usage:
    """Returns the memory that a program's arguments, constants, results and temporaries take.

    A donated argument is freed after its last use.
    """
    held: list[Buffer] = []
    freeable: set[Buffer] = set()
    for argument in arguments:
        held += buffers(argument)
        if argument.proto.parameter_number in donated:
            freeable.update(buffers(argument))
    reads = dict.fromkeys(op for kernel in schedule.walk() for op in kernel.reads)
    held += [Buffer(op.bytes, op) for op in reads if op.opcode == "constant" and op.shape.dims]

    simulator = _HeapSimulator(buffers)
    peak = simulator.run(schedule, _total_size(held), held, freeable, is_entry=True)
    return Usage(peak.level, peak.alive, simulator.levels, arguments, donated, schedule.root.bytes)


@dataclass(slots=True)
class _Peak:
    """The most bytes in use during one schedule, and that schedule's buffers at the time."""

    level: float
    alive: list[Buffer]


class _HeapSimulator:
    """Allocates and frees buffers kernel by kernel.

    Attributes:
        levels: the bytes in use while each kernel runs, for all schedules so far.
    """

    def __init__(self, buffers: Buffers) -> None:
        self.levels: dict[Kernel, float] = {}
        self._buffers = buffers

    def run(
        self,
        schedule: Schedule,
        level: float,
        held: list[Buffer],
        freeable: set[Buffer],
        *,
        is_entry: bool,
    ) -> _Peak:
        """Returns the peak of a schedule.

        Args:
            schedule: the kernels to run.
            level: the bytes in use at its start.
            held: the buffers that it holds at its start.
            freeable: the held buffers that it may free. This method adds each new buffer to the
                set.
            is_entry: whether it is the program's top level. The body of a loop or a branch needs
                no memory for its results, since it writes them into its caller's buffers.
        """
        reads = [self._buffers.read_by(kernel) for kernel in schedule.kernels]
        results = set(self._buffers(schedule.root))
        endings = self._endings(schedule.kernels, reads)
        # Copying the live buffers at each new peak would take quadratic time. So `log` lists a
        # buffer when it is allocated and again when it is freed, and we note how long the log was
        # at the peak. The buffers that it lists an odd number of times up to there were alive then.
        log = list(held)
        peak_level = level
        peak_log_length = len(log)
        # These are counted with the log at the end. An input that the peak's kernel overwrites gets
        # its second mention here, and a buffer alive in a schedule that it calls gets its only one.
        peak_extras: list[Buffer] = []

        for kernel, (last_used, unread) in zip(schedule.kernels, endings, strict=True):
            made = self._buffers.made_by(kernel)
            if not is_entry:
                made = [buffer for buffer in made if buffer not in results]
            freeable.update(made)
            level += _total_size(made)
            log += made

            dying = (last_used & freeable) - results
            overwritten = self._overwritten(kernel, dying, made)
            self.levels[kernel] = level - _total_size(overwritten)

            within_kernel = self._peak_within(kernel)
            if within_kernel.level > peak_level:
                peak_level = within_kernel.level
                peak_log_length = len(log)
                peak_extras = overwritten + within_kernel.alive

            unused = [buffer for buffer in made if buffer in unread and buffer not in results]
            freed = [*dying, *unused]
            log += freed
            level -= _total_size(freed)

        mentions = Counter(log[:peak_log_length] + peak_extras)
        alive = [buffer for buffer, count in mentions.items() if count % 2 and buffer.size]
        return _Peak(peak_level, alive)

    def _endings(
        self, kernels: list[Kernel], reads: list[set[Buffer]]
    ) -> list[tuple[set[Buffer], set[Buffer]]]:
        """Returns, for each kernel, the inputs and the results that no later kernel reads.

        A later read does not count if a repeated kernel makes the buffer again before it.
        """
        endings = []
        read_later: set[Buffer] = set()
        for kernel, inputs in zip(reversed(kernels), reversed(reads), strict=True):
            made = set(self._buffers.made_by(kernel))
            endings.append((inputs - read_later, made - read_later))
            if kernel.is_repeat:
                read_later -= made
            read_later |= inputs
        return endings[::-1]

    def _peak_within(self, kernel: Kernel) -> _Peak:
        """Returns the highest peak of the schedules that a kernel calls, or else its own level."""
        level = self.levels[kernel]
        if not kernel.called:
            return _Peak(level, [])
        peaks = [self.run(inner, level, [], set(), is_entry=False) for inner in kernel.called]
        return max(peaks, key=lambda peak: peak.level)

    def _overwritten(self, kernel: Kernel, dying: set[Buffer], made: list[Buffer]) -> list[Buffer]:
        """Returns the inputs whose memory the kernel reuses for results of the same size.

        Only the `dying` inputs qualify, which are those that are freed after this kernel.
        """
        if not dying or not made:
            return []
        candidates = dying & self._overwritable(kernel)
        wanted_sizes = Counter(buffer.size for buffer in made)
        overwritten = []
        for buffer in sorted(candidates, key=lambda buffer: (buffer.op.name, buffer.leaf)):
            if wanted_sizes[buffer.size]:
                wanted_sizes[buffer.size] -= 1
                overwritten.append(buffer)
        return overwritten

    def _overwritable(self, kernel: Kernel) -> set[Buffer]:
        """Returns the inputs that a kernel may write over, which a matmul's operands never are."""
        if _works_in_place(kernel):
            return self._buffers.read_by(kernel)
        # A fusion whose main op (its "hero") is a matmul may still overwrite an input that reaches
        # only its in-place ops, such as an array that is added to the product.
        if len(kernel.body) < 2 or kernel.hero.opcode not in MATMULS:
            return set()
        body = set(kernel.body)
        out_of_place = (op for op in kernel.body if op.opcode not in _IN_PLACE)
        needed = depth_first(out_of_place, lambda op: op.operands if op in body else ())
        preserved = {buffer for op in needed if op not in body for buffer in self._buffers(op)}
        return self._buffers.read_by(kernel) - preserved


def _total_size(buffers: list[Buffer]) -> float:
    return sum([buffer.size for buffer in buffers])


def _works_in_place(kernel: Kernel) -> bool:
    """Says whether the kernel may write over any of its inputs."""
    if kernel.op.opcode in ("while", "ragged-all-to-all") or opcodes.reused_operands(kernel.op):
        return True
    if any(opcodes.behind_bitcasts(op).opcode in opcodes.UPDATES for op in kernel.outputs):
        return True
    # A normalisation's kernel uses its reductions itself, and never shares a buffer.
    if any(op.opcode == "reduce" and op not in kernel.outputs for op in kernel.body):
        return False
    return bool(kernel.body) and all(op.opcode in _IN_PLACE for op in kernel.body)


def _aliased_operands(op: Op) -> list[Op]:
    """Returns the operands whose buffers the op may share."""
    is_alias = op.opcode in FREE or op.opcode == "while" or op.opcode.endswith("-start")
    return op.operands if is_alias else []


def _unchanged_leaves(loop: Op) -> Iterator[int]:
    """Yields the indices of the arrays that a loop's body hands on as they came."""
    root = loop.called[0].root
    if root.opcode != "tuple":
        return
    changed = changed_loop_state(root)
    for index, element in enumerate(root.operands):
        if index not in changed:
            yield from range(element.offset, element.offset + len(element.shapes))
