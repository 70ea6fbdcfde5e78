"""Comparing a state with the other states of its node."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpugraphs.inputs.plan import Layer
from tpugraphs.models.rows import gather, sum_into

# With bounded logits no maximum need be subtracted, so normalisers simply add up over chunks.
_LARGEST_LOGIT = 20.0
# A state that is rare in the context, or absent from it, would otherwise get any weight at all.
_LARGEST_WEIGHT = 8.0


class CrossConfigAttention(nnx.Module):
    """`x * exp(x / T) / mean(exp(x / T))`, with the mean over configs, per node and channel.

    This is a softmax over configs times their number, so the weights average 1 however many there
    are. The mean over configs is a sum over the node's states, weighted by their shares.
    """

    def __init__(self, temperature: float = 1.0, largest_weight: float = _LARGEST_WEIGHT) -> None:
        self.log_temperature = nnx.Param(jnp.log(jnp.float32(temperature)))
        self.largest_weight = largest_weight

    def normaliser(self, inputs: Array, layer: Layer, nodes: int) -> Array:
        """`[nodes, width]`: the mean of `exp(x / T)` over the plan's own configs."""
        return sum_into(self._exponentials(inputs) * layer.shares[:, None], layer.nodes, nodes)

    def __call__(self, inputs: Array, layer: Layer, normaliser: Array) -> Array:
        # Only padding nodes have no states, and with that no normaliser.
        inverse = 1 / jnp.where(normaliser > 0, normaliser, 1)
        weights = self._exponentials(inputs) * gather(inverse, layer.nodes)
        return inputs * jnp.minimum(weights, self.largest_weight)

    def _exponentials(self, inputs: Array) -> Array:
        logits = inputs * jnp.exp(-self.log_temperature[...])
        return jnp.exp(jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))
