"""The cost of factorising matrices, and of solving with triangular ones.

On an accelerator these work column by column, and each column waits for the last. So below a side
of a few thousand, the waiting takes longer than the arithmetic.
"""

import re
from typing import NamedTuple

from tpugraphs.hardware.matrix_unit import float32_rate
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.messages import text
from tpugraphs.xla.program import Op


class _Method(NamedTuple):
    """An algorithm, with a pattern of XLA's, LAPACK's and cuSOLVER's names for it.

    Attributes:
        entry: that of the assumptions which holds its cost.
        is_batched: a GPU works on all matrices of a batch at once, and not on one after another.
    """

    names: str
    entry: str
    is_batched: bool = True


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
_REAL_PRODUCTS = 4  # In one of complex numbers.


@register(
    "cholesky",
    "triangular-solve",
    custom_call=rf"(?i)(lapack_|cusolver_|__cublas\$)\w*({_NAMES})|\w*householder|({_NAMES}) ",
)
def _factorisation(op: Op, work: Work) -> None:
    name = text(op.proto.custom_call_target).lower() or op.opcode
    method = next(method for method in _METHODS if re.search(method.names, name))
    matrices = op.operands[0].shape
    side = min(matrices.dims[-2:], default=1)
    is_solve = "trsm" in method.names
    elements = op.shape.elements if is_solve else max(matrices.elements, op.shape.elements)
    device = work.device
    operations, column_microseconds = getattr(work.assumed, method.entry)
    if device.platform == "cpu":
        work.add_vector("elementwise", elements * side * operations)
        work.terms["index"] += side * column_microseconds * MICROSECOND
        return

    turns = 1.0
    if not method.is_batched and side > work.assumed.largest_batched_side:
        turns = matrices.elements / (matrices.dims[-1] * matrices.dims[-2])
    waiting = turns * side * column_microseconds * MICROSECOND
    is_complex = matrices.dtype.startswith("c")
    is_double = matrices.bits == (128 if is_complex else 64)
    rate = (
        device.flops_in("f64")
        if is_double and not work.assumed.emulates_float64
        else float32_rate(device)
    )
    computing = operations * elements * side * (_REAL_PRODUCTS if is_complex else 1) / rate
    rereads = work.assumed.eigh_rereads if method.entry == "eigh_cost" else 0
    reading = rereads * matrices.bytes * side / device.memory_bandwidth
    # None of the three hides another, so all go into the term for dependent steps.
    work.terms["index"] += waiting + computing + reading
    work.mark_unchecked()


@register(custom_call=r"\w*lu_pivots_to_permutation")
def _pivots_to_permutation(op: Op, work: Work) -> None:
    """One thread swaps the entries in turn."""
    work.terms["index"] += op.shape.dims[-1] * work.assumed.pivot_seconds
    work.mark_unchecked()
