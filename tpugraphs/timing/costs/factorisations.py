"""Gives the cost of factorising matrices, and of solving with triangular ones.

On an accelerator these algorithms work column by column, and each column waits for the last. So for
matrices with a side of less than a few thousand, the waiting takes longer than the arithmetic.
"""

import re
from typing import NamedTuple

from tpugraphs.hardware.matrix_unit import REAL_PRODUCTS_PER_COMPLEX, float32_rate
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.messages import text
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape


class _Method(NamedTuple):
    """A factorisation or a solver.

    Attributes:
        names: A pattern of XLA's, LAPACK's and cuSOLVER's names for the algorithm.
        cost_entry: The name of the assumption that holds its cost.
        is_batched: Whether a GPU works on all matrices of a batch at once, however large they are.
    """

    names: str
    cost_entry: str
    is_batched: bool = True


# The first method that matches counts, so "orgqr" must come before "qr".
_METHODS = (
    _Method("cholesky|potrf", "cholesky_cost"),
    _Method("triangular-?solve|trsm", "triangular_solve_cost"),
    _Method("ludecomposition|getrf", "lu_cost"),
    _Method("orgqr|ungqr|householder", "householder_cost", is_batched=False),
    _Method("qr", "qr_cost", is_batched=False),
    _Method("eigh|syev|heev", "eigh_cost", is_batched=False),
    _Method("gesdd|gesvd", "svd_cost", is_batched=False),
)
_NAMES = "|".join(method.names for method in _METHODS)


@register(
    "cholesky",
    "triangular-solve",
    custom_call=rf"(?i)(lapack_|cusolver_|__cublas\$)\w*({_NAMES})|\w*householder|({_NAMES}) ",
)
def _factorisation(op: Op, work: Work) -> None:
    """Adds the cost of any algorithm in `_METHODS`."""
    device = work.device
    assumed = work.assumed
    name = text(op.proto.custom_call_target).lower() or op.opcode
    method = next(method for method in _METHODS if re.search(method.names, name))
    operations_per_cube, column_microseconds = getattr(assumed, method.cost_entry)

    # `elements * side` is the n³ of the textbook counts, summed over the batch.
    matrices = op.operands[0].shape
    side = min(matrices.dims[-2:], default=1)
    is_solve = method.cost_entry == "triangular_solve_cost"
    elements = op.shape.elements if is_solve else max(matrices.elements, op.shape.elements)
    if assumed.factorises_with_lapack:
        work.add_vector("elementwise", elements * side * operations_per_cube)
        work.terms["index"] += side * column_microseconds * MICROSECOND
        return

    matrices_in_turn = 1.0
    if not method.is_batched and side > assumed.largest_batched_side:
        matrices_in_turn = matrices.elements / (matrices.dims[-1] * matrices.dims[-2])
    waiting_seconds = matrices_in_turn * side * column_microseconds * MICROSECOND
    computing_seconds = _arithmetic_seconds(operations_per_cube * elements * side, matrices, work)
    rereads = assumed.eigh_rereads if method.cost_entry == "eigh_cost" else 0
    reading_seconds = rereads * matrices.bytes * side / device.memory_bandwidth
    # None of the three hides another, so all go into the term for dependent steps.
    work.terms["index"] += waiting_seconds + computing_seconds + reading_seconds
    work.mark_unchecked()


def _arithmetic_seconds(flops: float, matrices: Shape, work: Work) -> float:
    """Returns the time of this many FLOPs in the matrices' type, at its full precision."""
    is_complex = matrices.dtype.startswith("c")
    if is_complex:
        flops *= REAL_PRODUCTS_PER_COMPLEX
    is_double = matrices.bits == (128 if is_complex else 64)
    if is_double and not work.assumed.emulates_float64:
        return flops / work.device.flops_in("f64")
    return flops / float32_rate(work.device)


@register(custom_call=r"\w*lu_pivots_to_permutation")
def _pivots_to_permutation(op: Op, work: Work) -> None:
    """Adds the time in which one thread turns LU's pivots into a permutation, swap by swap."""
    work.terms["index"] += op.shape.dims[-1] * work.assumed.pivot_seconds
    work.mark_unchecked()
