"""Moving rows between nodes, states and messages, under the padding rules of `inputs.padding`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def gather(rows: Array, indices: ArrayLike) -> Array:
    """`rows[indices]`. Padding's out-of-range indices read the last row."""
    return jnp.take(rows, indices, axis=0, mode="clip")


def sum_into(rows: Array, sorted_indices: ArrayLike, size: int) -> Array:
    """Adds each row to row `sorted_indices[i]` of the result. Out-of-range rows are dropped."""
    return jax.ops.segment_sum(rows, sorted_indices, size, indices_are_sorted=True)
