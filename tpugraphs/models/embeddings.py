"""From features to the states of layer 0."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpugraphs.data.opcodes import OPCODES
from tpugraphs.data.schema import AXIS_SLOTS, LAYOUT_SLOTS, Kind
from tpugraphs.inputs.features import LAYOUT_TOKENS, OPTION_VALUES
from tpugraphs.inputs.plan import Plan
from tpugraphs.models.rows import gather

_OPCODE_WIDTH = 16
_SLOT_WIDTH = 4
# Shares below this look alike, so an option that the context lacks is merely rare.
_RARE_SHARE = 0.02


class Statistic(nnx.Variable[Array]):
    """A fact about the training data: saved with the weights, never trained."""


class Embedding(nnx.Module):
    """Adds an embedding of each node, computed once, to an embedding of each of its options."""

    def __init__(
        self, kind: Kind, node_values: int, width: int, *, use_shares: bool, rngs: nnx.Rngs
    ) -> None:
        self.use_shares = use_shares
        self.mean = Statistic(jnp.zeros(node_values))
        self.spread = Statistic(jnp.ones(node_values))
        self.opcodes = nnx.Embed(len(OPCODES), _OPCODE_WIDTH, rngs=rngs)
        self.slots = nnx.Embed(LAYOUT_TOKENS, _SLOT_WIDTH, rngs=rngs)
        node_inputs = _OPCODE_WIDTH + node_values + AXIS_SLOTS * _SLOT_WIDTH
        option_slots = LAYOUT_SLOTS if kind == "layout" else 0
        option_inputs = option_slots * _SLOT_WIDTH + OPTION_VALUES[kind] + 2 * use_shares
        self.node = nnx.Linear(node_inputs, width, rngs=rngs)
        self.option = nnx.Linear(option_inputs, width, use_bias=False, rngs=rngs)

    def __call__(self, plan: Plan) -> Array:
        """Returns `[states, width]`."""
        nodes, options = plan.nodes, plan.options
        node_inputs = [
            self.opcodes(jnp.asarray(nodes.opcodes, jnp.int32)),
            jnp.nan_to_num((nodes.values - self.mean[...]) / self.spread[...]),
            self._layouts(jnp.asarray(nodes.layouts, jnp.int32)),
        ]
        option_inputs = [
            self._layouts(jnp.asarray(options.layouts, jnp.int32)),
            jnp.asarray(options.values),
        ]
        if self.use_shares:
            shares = jnp.asarray(options.shares)[:, None]
            option_inputs += [shares, jnp.log(shares + _RARE_SHARE)]
        by_node = self.node(jnp.hstack(node_inputs))
        return gather(by_node, plan.layers[0].nodes) + self.option(jnp.hstack(option_inputs))

    def _layouts(self, tokens: Array) -> Array:
        return self.slots(tokens).reshape(len(tokens), tokens.shape[1] * _SLOT_WIDTH)
