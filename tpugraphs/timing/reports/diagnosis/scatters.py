"""Finds scatters that take far longer than moving their bytes would."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

import jax
import jax.numpy as jnp
from jax import Array

from tpugraphs.timing.costs.indexing import combines, rows_of
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding
from tpugraphs.xla.kernels import Kernel

# Estimating a matmul in a scatter's place takes time, so it is done only from this share of a call.
_LEAST_SHARE_TO_TRY_MATMUL = 0.05
# From this share of a call, a scatter is reported even if no sure remedy is known.
_LEAST_SHARE_WITHOUT_SURE_REMEDY = 0.3
_LEAST_SPEEDUP = 2  # A smaller gain is not worth rewriting the scatter.
_MOST_ONE_HOT_ELEMENTS = 2**31  # A larger matrix would itself take gigabytes.


def find(evidence: Evidence) -> Iterator[Finding]:
    """Yields a finding for each line whose scatters are slow."""
    if evidence.plan.cluster.device.platform == "cpu":
        return
    scatters_by_line = defaultdict(list)
    for kernel in evidence.runs:
        if kernel.hero.opcode == "scatter":
            scatters_by_line[kernel.source].append(kernel)
    for kernels in scatters_by_line.values():
        share_of_call = evidence.seconds_of(kernels) / evidence.prediction.total
        finding = None
        if share_of_call >= _LEAST_SHARE_TO_TRY_MATMUL:
            finding = _advise_one_hot_matmul(kernels, evidence)
        if not finding and share_of_call >= _LEAST_SHARE_WITHOUT_SURE_REMEDY:
            finding = _advise_against_indices(kernels, evidence)
        if finding:
            yield finding


def _advise_one_hot_matmul(kernels: list[Kernel], evidence: Evidence) -> Finding | None:
    """Returns a finding if a matmul would be much faster than the slowest of these scatters.

    A sum into few slots is a product with a one-hot matrix, in which no two rows collide.
    """
    slowest = max(kernels, key=lambda kernel: evidence.seconds[kernel])
    scatter = slowest.hero
    table = scatter.operands[0].shape
    rows = round(rows_of(scatter))
    slots = prod(table.dims[axis] for axis in scatter.proto.scatter.indexed)
    is_sum = combines(scatter) and scatter.called[0].root.opcode == "add"
    if not is_sum or not 0 < rows * slots <= _MOST_ONE_HOT_ELEMENTS:
        return None

    def one_hot_sum(indices: Array, updates: Array) -> Array:
        """Sums updates `[rows, width]` into `[slots, width]`, at the indices `[rows]`."""
        one_hot = jax.nn.one_hot(indices, slots, dtype=updates.dtype)
        return jnp.matmul(one_hot.T, updates, precision="highest")

    dtype = jnp.bfloat16 if table.bits < 32 else jnp.float32
    width = scatter.operands[-1].shape.elements // rows
    indices = jax.ShapeDtypeStruct((rows,), jnp.int32)
    updates = jax.ShapeDtypeStruct((rows, width), dtype)
    matmul = evidence.predicted_alone(one_hot_sum, (indices, updates))

    replaced = [kernel for kernel in kernels if evidence.work(kernel) is evidence.work(slowest)]
    runs = sum(evidence.runs[kernel] for kernel in replaced)
    matmul_seconds = runs * matmul.timeline.seconds
    scatter_seconds = evidence.seconds_of(replaced)
    if _LEAST_SPEEDUP * matmul_seconds > scatter_seconds:
        return None
    advice = (
        f"A scatter adds {rows:,} rows into only {slots:,} slots, one after another. Multiply by "
        f'jax.nn.one_hot(indices, {slots}) instead, with precision="highest".'
    )
    return Finding("scatter", slowest.source, advice, scatter_seconds - matmul_seconds)


def _advise_against_indices(kernels: list[Kernel], evidence: Evidence) -> Finding | None:
    """Returns a finding if these scatters spend most of their time on following their indices.

    The remedy works only if the indices are regular, which the program does not tell.
    """
    without_indices = {"index": 0, "launch": 0}
    saved_seconds = sum(evidence.seconds_saved(kernel, without_indices) for kernel in kernels)
    if _LEAST_SPEEDUP * saved_seconds < evidence.seconds_of(kernels):
        return None
    slowest = max(kernels, key=lambda kernel: evidence.seconds[kernel])
    if combines(slowest.hero):
        remedy = "If each slot gets a run of equally many rows, reshape and sum them instead."
    else:
        remedy = "If their places are adjacent, write them with lax.dynamic_update_slice instead."
    advice = f"A scatter moves {rows_of(slowest.hero):,.0f} rows, one after another. {remedy}"
    return Finding("scatter", slowest.source, advice, saved_seconds)
