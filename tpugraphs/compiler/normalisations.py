"""Joins the kernels of a softmax or a norm into one, as XLA's SoftmaxRewriterTriton does on a GPU.

Such a computation reduces each row of an array, and then combines the row with the result. Plain
fusion needs a pass over the array for each reduction, and one more for the rest. A kernel that
holds a whole row on the chip needs only one.

It gives a single array. So the kernels stay apart if anything else needs a reduction's result, as
a backward pass does. They also stay apart if one kernel has two reductions side by side, as in
Flax's usual layer norm, which XLA does not join either.
"""

from collections import defaultdict

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler import opcodes
from tpugraphs.xla.kernels import FREE, Kernel
from tpugraphs.xla.program import Body, Op

_FUSIBLE = {*opcodes.ELEMENTWISE, "broadcast", "reduce", "reshape"}


def with_whole_normalisations(
    kernels: list[Kernel], body: Body, assumed: Assumptions
) -> list[Kernel]:
    """Returns the body's kernels in the same order, with those of each normalisation joined."""
    joiner = _Joiner(kernels, body, assumed)
    replacements: dict[Kernel, Kernel | None] = {}
    for kernel in kernels:
        reductions = joiner.reductions_before(kernel)
        if reductions and replacements.keys().isdisjoint(reductions):
            replacements |= dict.fromkeys(reductions)
            replacements[kernel] = _joined([*reductions, kernel])
    kept = (replacements.get(kernel, kernel) for kernel in kernels)
    return [kernel for kernel in kept if kernel]


class _Joiner:
    """Knows which kernel makes each array, and which kernels read it."""

    def __init__(self, kernels: list[Kernel], body: Body, assumed: Assumptions) -> None:
        self._longest_row = assumed.longest_normalised_row
        self._positions = {kernel: position for position, kernel in enumerate(kernels)}
        self._makers = {op: kernel for kernel in kernels for op in kernel.outputs}
        self._readers: dict[Op, set[Kernel]] = defaultdict(set)
        for kernel in kernels:
            for op in kernel.reads:
                self._readers[op].add(kernel)
        self._escaping = {x for op in body.ops if op.opcode in FREE for x in op.operands}
        self._escaping.add(body.root)

    def reductions_before(self, last: Kernel) -> list[Kernel]:
        """Returns the kernels that reduce rows for this kernel alone, in their order."""
        if len(last.outputs) != 1 or not _is_fusible(last) or last.hero.opcode == "reduce":
            return []
        array = last.outputs[0].shape
        if len(array.dims) < 2 or not 1 < array.dims[-1] <= self._longest_row:
            return []

        parts = [last]
        for part in parts:
            for op in part.reads:
                maker = self._makers.get(op)
                if maker and maker not in parts and _gives_one_value_a_row(maker, array.dims):
                    parts.append(maker)
        earlier = sorted(parts[1:], key=self._positions.__getitem__)
        results = [op for kernel in earlier for op in kernel.outputs]
        is_private = all(
            op not in self._escaping and self._readers[op].issubset(parts) for op in results
        )
        has_reduction = any(kernel.hero.opcode == "reduce" for kernel in earlier)
        return earlier if is_private and has_reduction else []


def _is_fusible(kernel: Kernel) -> bool:
    return all(op.opcode in _FUSIBLE for op in kernel.body)


def _gives_one_value_a_row(kernel: Kernel, dims: tuple[int, ...]) -> bool:
    """Says whether the kernel's one result has an element for each row of an array like this."""
    if len(kernel.outputs) != 1 or not _is_fusible(kernel):
        return False
    reductions = [op for op in kernel.body if op.opcode == "reduce"]
    return kernel.outputs[0].shape.dims in (dims[:-1], (*dims[:-1], 1)) and all(
        op.operands[0].shape.dims == dims and list(op.proto.dimensions) == [len(dims) - 1]
        for op in reductions
    )


def _joined(kernels: list[Kernel]) -> Kernel:
    """Returns one kernel that does the work of these, and stores only what the last one does."""
    ops = dict.fromkeys(op for kernel in kernels for op in kernel.body)
    reads = dict.fromkeys(op for kernel in kernels for op in kernel.reads if op not in ops)
    last = kernels[-1]
    joined = Kernel(last.op, list(ops), list(reads), last.outputs, last.writes)
    joined.op = joined.hero
    return joined
