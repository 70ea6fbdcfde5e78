"""Attention across configs on the terms of a cost, and not on hidden channels.

A search drops what is slow. So a cost that few of its candidates still pay is likely to be larger
than its term says, and one that all of them pay is likely to be smaller.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpugraphs.layers import Context, Overall, for_each_state
from tpugraphs.sharing.batch import States

_RAREST = 32  # One in this many. A training list is too short to tell rarer states apart.
_PACE = 0.03  # Of the exponents, against other `Overall` weights. Faster, they overshoot.
_TINY = 1e-12


class TermAttention(nnx.Module):
    """Scales each term by two learned powers, which start at 0, so that it starts as the identity.

    One is of the term over its mean in the context: a softmax of its log across configs. The other
    is of how far the state lies from its node's other states. For a copy, or a node with two
    states, both are 1 over the share of the configs that have it.
    """

    def __init__(self, terms: int) -> None:
        self.overall = Overall(jnp.zeros((2, terms)))

    def __call__(self, terms: Array, rows: Array, states: States, context: Context) -> Array:
        """Takes `[states, terms]` and `[states, width]` to `[states, terms]`."""
        rows = jax.lax.stop_gradient(rows)
        means = context.mean_over_configs(jnp.hstack([terms, _square(rows), rows]), states)
        mean_terms, mean_square, mean_rows = jnp.split(
            for_each_state(means, states), [terms.shape[1], terms.shape[1] + 1], axis=1
        )
        # The floor hides the rounding of this difference, where a node has one state.
        variance = jnp.maximum(mean_square - _square(mean_rows), 0) + 1e-4 * mean_square + _TINY
        distances = 1 + jnp.minimum(_square(rows - mean_rows) / variance, _RAREST)
        ratios = jnp.clip((terms + _TINY) / (mean_terms + _TINY), 1 / _RAREST, _RAREST)
        of_ratios, of_distances = _PACE * self.overall[...]
        logs = jax.lax.stop_gradient((jnp.log(ratios), jnp.log(distances)))
        return terms * jnp.exp(of_ratios * logs[0] + of_distances * logs[1])


def _square(rows: Array) -> Array:
    return jnp.square(rows).mean(axis=1, keepdims=True)
