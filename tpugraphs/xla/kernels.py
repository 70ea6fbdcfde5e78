"""Kernels, which are what a device runs and a profile times, and how a compiled op becomes one."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from tpugraphs.xla.origins import Origin
from tpugraphs.xla.program import Body, Op

# These ops name memory that is already there, and run nothing.
FREE = {
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "domain",
    "get-dimension-size",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "partition-id",
    "replica-id",
    "set-dimension-size",
    "tuple",
}
COLLECTIVES = {
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "collective-reduce",
    "ragged-all-to-all",
    "reduce-scatter",
}
CONTROL = {"while", "conditional", "call"}
MATMULS = {"dot", "convolution", "ragged-dot", "scaled-dot"}

# The opcodes of the later parts of an asynchronous op end in these.
_WAITING_SUFFIXES = ("-done", "-update")
# Opcodes that begin with these say more about a kernel than elementwise ones do.
_NOTABLE_PREFIXES = (
    "reduce",
    "scatter",
    "gather",
    "sort",
    "dynamic-update",
    "select-and",
    "custom",
)

Payload = Literal["weights", "activations", "offloaded"]
Start = Literal["with_round", "ahead", "with_producer", "after_producer"]


class Overlap(NamedTuple):
    """How a transfer of a predicted schedule runs beside other work.

    `compiler/overlap.py` decides this, and the timeline plays it out. A real compiler's schedule
    needs none, since it has one kernel that starts each transfer and another that waits for it.

    Attributes:
        link: a key that is equal for transfers that take turns.
        payload: what it carries, which decides how much it slows the work beside it. Gradients of
            weights count as "weights", and all that goes to or from the host is "offloaded".
        start: when it may begin. With "with_round", it moves the weights or results of another
            round of its loop, and begins with this round. With "ahead", it needs nothing but
            arguments, and begins once there is room for its result. With "with_producer", it sums
            the first parts of a matmul's result while the rest is computed. With "after_producer",
            it needs its whole input.
        producer: the last kernel whose result it needs, but for light ones that move with it.
        takes_room_of: for a transfer that starts ahead, the earlier such transfer whose turn in
            the schedule must have come, so that not too many results lie waiting.
        consumer: the first kernel that must wait for it, but for light ones that move with it.
        runs_beside_consumer: whether the consumer is a matmul that begins on its first parts.
    """

    link: Hashable
    payload: Payload
    start: Start
    producer: "Kernel | None" = None
    takes_room_of: "Kernel | None" = None
    consumer: "Kernel | None" = None
    runs_beside_consumer: bool = False


@dataclass(eq=False, slots=True)
class Kernel:
    """One step of a schedule.

    Attributes:
        op: the op that it is named after.
        body: the ops that it computes, each after its operands.
        reads: the operands of these that come from outside.
        outputs: the ops of `body` whose results are stored.
        writes: the ops by which later kernels know these results.
        called: a loop's body and condition, or the branches of a conditional.
        is_async: whether it starts a transfer that runs beside later kernels.
        awaits: the kernel whose transfer it waits for, if it does nothing else.
        overlap: how its transfer runs beside other work, if our own passes decided that.
        shares_latency: whether its transfer is sent together with an earlier one.
        is_repeat: whether it makes an earlier kernel's results again, so that they need not be
            held in between.
        stated: the seconds of a run, or a loop's count, if the user has stated them.
        branches: the branch that each device takes of a conditional, `[devices]`, if the device's
            number decides that.
    """

    op: Op
    body: list[Op]
    reads: list[Op]
    outputs: list[Op]
    writes: list[Op]
    called: list["Schedule"] = field(default_factory=list)
    is_async: bool = False
    awaits: "Kernel | None" = None
    overlap: Overlap | None = None
    shares_latency: bool = False
    is_repeat: bool = False
    stated: float | None = None
    branches: np.ndarray | None = None
    _hero: Op | None = field(default=None, init=False)

    @classmethod
    def alone(cls, op: Op) -> "Kernel":
        """Returns a kernel that computes just this op."""
        reads = list(dict.fromkeys(op.operands))
        return cls(op, body=[op], reads=reads, outputs=[op], writes=[op])

    @property
    def hero(self) -> Op:
        """The op that says most about the kernel, such as its matmul. The word is XLA's."""
        if self._hero is None:
            self._hero = max(reversed(self.body), key=_prominence, default=self.op)
        return self._hero

    @property
    def origin(self) -> Origin:
        """The hero's origin, unless that of another op says more."""
        origins = [op.origin for op in (self.hero, self.op, *self.body)]
        return max(origins, key=lambda origin: (bool(origin.source), bool(origin.scope)))

    @property
    def source(self) -> str | None:
        """The line of the user's program that the kernel comes from, if that is known."""
        return self.hero.origin.source or self.origin.source


class Schedule(NamedTuple):
    """The kernels of one computation.

    Attributes:
        kernels: the kernels, in the order in which they run.
        root: the op whose value the computation returns.
    """

    kernels: list[Kernel]
    root: Op

    def walk(self) -> Iterator[Kernel]:
        """Yields every kernel, also those inside loops and branches."""
        for kernel in self.kernels:
            yield kernel
            for inner in kernel.called:
                yield from inner.walk()


def compiled_schedule(body: Body) -> Schedule:
    """Returns the kernels of a body that a real compiler has fused and ordered."""
    kernels: dict[Op, Kernel] = {}
    for op in body.ops:
        if op.opcode in FREE:
            continue
        kernel = kernel_of(op)
        kernels[op] = kernel
        if op.opcode.endswith(_WAITING_SUFFIXES) and op.operands:
            previous_part = kernels.get(op.operands[0])
            if previous_part:  # It is the transfer's start, or an update that knows the start.
                kernel.awaits = previous_part.awaits or previous_part
    return Schedule(list(kernels.values()), body.root)


def kernel_of(op: Op) -> Kernel:
    """Returns the kernel that runs an op of a compiled program."""
    kernel = Kernel.alone(op)
    calls_kernels = op.opcode in CONTROL and not _is_small_call(op)
    if calls_kernels or op.opcode.endswith(_WAITING_SUFFIXES):
        kernel.body = []
        kernel.outputs = []
        if calls_kernels:
            kernel.called = [compiled_schedule(body) for body in op.called]
        return kernel

    kernel.is_async = op.opcode.endswith("-start") or op.opcode in ("send", "recv")
    if _is_wrapper(op):
        _unwrap(kernel)
    elif op.opcode.endswith("-start"):
        kernel.body = kernel.outputs = [synchronous(op)]
    return kernel


def synchronous(start: Op) -> Op:
    """Returns the op that does the work of an asynchronous start at once.

    Besides its results, a start's shapes hold its operands and some scalar flags. They are removed.
    """
    op = start.with_operands(start.operands)
    op.opcode = start.opcode.removesuffix("-start")
    if op.opcode == "copy":
        op.shapes = start.shapes[:1]
    elif op.opcode != "all-reduce":
        operand_arrays = sum(len(operand.shapes) for operand in start.operands)
        op.shapes = tuple(shape for shape in start.shapes[operand_arrays:] if shape.dims)
    return op


def _prominence(op: Op) -> tuple[int, float]:
    return _opcode_prominence(op.opcode), op.bytes


@cache
def _opcode_prominence(opcode: str) -> int:
    """Returns a rank that is higher for opcodes that say more about their kernel."""
    if opcode in MATMULS:
        return 4
    if opcode in COLLECTIVES:
        return 3
    if opcode.startswith(_NOTABLE_PREFIXES):
        return 2
    if opcode in FREE or opcode in ("broadcast", "convert", "reshape"):
        return 0
    return 1


def _is_small_call(op: Op) -> bool:
    """Says whether the CPU's compiler made one kernel of the op, as of a loop that does little."""
    return b"xla_cpu_small_call" in op.proto.frontend_attributes


def _is_wrapper(op: Op) -> bool:
    """Says whether the op only holds other ops, which do its work."""
    if op.opcode not in ("fusion", "async-start", "call") or not op.called:
        return False
    return bool(op.called[0].ops)


def _unwrap(kernel: Kernel) -> None:
    """Gives the kernel of a wrapper the ops inside it, with their inputs and outputs."""
    wrapper = kernel.op
    kernel.body = []
    root = _flatten(wrapper, wrapper.operands, kernel.body)
    inside = set(kernel.body)
    inputs = [operand for op in kernel.body for operand in op.operands if operand not in inside]
    kernel.reads = list(dict.fromkeys([*inputs, *wrapper.operands]))
    results = root.operands if root.opcode == "tuple" else [root]
    kernel.outputs = [op for op in dict.fromkeys(results) if op in inside]

    # Only the wrapper's shapes are sure to say in which memory and layout the outputs are put.
    output_dims = [output.shape.dims for output in kernel.outputs]
    wrapper_dims = [shape.dims for shape in wrapper.shapes]
    if output_dims == wrapper_dims and not kernel.is_async:
        for output, shape in zip(kernel.outputs, wrapper.shapes, strict=True):
            output.shapes = (shape,)


def _flatten(wrapper: Op, operands: list[Op], body: list[Op]) -> Op:
    """Copies a wrapper's ops into `body`, with `operands` for parameters. Returns the root."""
    inner = wrapper.called[0]
    unmatched = defaultdict(list)
    for operand in operands:
        unmatched[operand.shape.dtype, operand.shape.dims].append(operand)

    copies: dict[Op, Op] = {}
    for op in inner.ops:
        if op.opcode != "parameter":
            inputs = [copies.get(operand, operand) for operand in op.operands]
            if _is_wrapper(op):
                copies[op] = _flatten(op, inputs, body)
            else:
                copies[op] = op.with_operands(inputs)
                body.append(copies[op])
        elif op.proto.opcode and 0 <= op.proto.parameter_number < len(operands):
            copies[op] = operands[op.proto.parameter_number]
        else:
            # A profile's table does not number its parameters. So one takes the first operand of
            # its type and sizes that is left, and by preference one in its layout too.
            candidates = unmatched[op.shape.dtype, op.shape.dims]
            if candidates:
                copies[op] = min(candidates, key=lambda operand: operand.shape != op.shape)
                candidates.remove(copies[op])
    return copies.get(inner.root, inner.root)
