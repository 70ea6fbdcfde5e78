"""From features to the states of layer 0."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpugraphs.data.opcodes import OPCODES
from tpugraphs.data.schema import AXIS_SLOTS
from tpugraphs.inputs.features import LAYOUT_TOKENS, Widths
from tpugraphs.inputs.plan import Plan
from tpugraphs.models.rows import gather

_OPCODE_WIDTH = 16
_SLOT_WIDTH = 4


class Statistic(nnx.Variable[Array]):
    """A fact about the training data: saved with the weights, never trained."""


class Standardiser(nnx.Module):
    """An unknown value reads as the training average."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.mean = Statistic(jnp.zeros(width))
        self.spread = Statistic(jnp.ones(width))

    def fit(self, mean: Array, spread: Array) -> None:
        """Any values after these are left as they are."""
        self.mean[...] = self.mean[...].at[: len(mean)].set(mean)
        self.spread[...] = self.spread[...].at[: len(spread)].set(spread)

    def __call__(self, values: Array) -> Array:
        return jnp.nan_to_num((values - self.mean[...]) / self.spread[...])


class Embedding(nnx.Module):
    """Adds an embedding of each node, computed once, to an embedding of each of its options."""

    def __init__(self, widths: Widths, width: int, *, rngs: nnx.Rngs) -> None:
        self.opcodes = nnx.Embed(len(OPCODES), _OPCODE_WIDTH, rngs=rngs)
        self.slots = nnx.Embed(LAYOUT_TOKENS, _SLOT_WIDTH, rngs=rngs)
        node_inputs = _OPCODE_WIDTH + widths.node + AXIS_SLOTS * _SLOT_WIDTH
        option_inputs = widths.option_slots * _SLOT_WIDTH + widths.option + 2
        self.node = nnx.Linear(node_inputs, width, rngs=rngs)
        self.option = nnx.Linear(option_inputs, width, use_bias=False, rngs=rngs)

    def __call__(self, plan: Plan, node_values: Array) -> Array:
        """Returns `[states, width]`."""

        nodes, options = plan.nodes, plan.options
        node_inputs = [
            self.opcodes(jnp.asarray(nodes.opcodes, jnp.int32)),
            node_values,
            self._layouts(jnp.asarray(nodes.layouts, jnp.int32)),
        ]
        option_inputs = [
            self._layouts(jnp.asarray(options.layouts, jnp.int32)),
            jnp.asarray(options.values),
            jnp.asarray(options.signs)[:, :2],
        ]
        by_node = self.node(jnp.hstack(node_inputs))
        return gather(by_node, plan.layers[0].nodes) + self.option(jnp.hstack(option_inputs))

    def _layouts(self, tokens: Array) -> Array:
        return self.slots(tokens).reshape(len(tokens), tokens.shape[1] * _SLOT_WIDTH)
