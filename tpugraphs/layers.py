"""The layers that the built-in networks are made of, for networks of your own.

All work on the rows of a `Batch`, shared or dense. A whole network:

>>> from flax import nnx
>>> from tpugraphs import layers
>>> class Sage(nnx.Module):
...     def __init__(self, widths, settings, *, rngs):
...         self.inputs = layers.Inputs(widths, settings.width, rngs=rngs)
...         self.mix = layers.MessagePassing(settings.width, settings.width, rngs=rngs)
...         self.cost = nnx.Linear(settings.width, 1, rngs=rngs)
...     def __call__(self, batch, context):
...         hidden = self.mix(nnx.gelu(self.inputs(batch)), batch.messages[0])
...         return self.cost(nnx.gelu(hidden))
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from tpugraphs.data.schema import AXIS_SLOTS, OPCODES
from tpugraphs.features.nodes import LAYOUT_TOKENS, Widths
from tpugraphs.sharing.batch import Batch, Messages, States

__all__ = [
    "Context",
    "CrossConfigAttention",
    "Inputs",
    "MessagePassing",
    "Standardiser",
    "aggregate",
    "for_each_state",
    "gather",
    "mean_over_nodes",
    "sum_into",
]

_OPCODE_WIDTH = 16
_SLOT_WIDTH = 4
# With bounded logits no maximum need be subtracted, so means simply add up over chunks.
_LARGEST_LOGIT = 20.0


def gather(rows: Array, indices: ArrayLike) -> Array:
    """`rows[indices]`. Padding's out-of-range indices read the last row."""
    return jnp.take(rows, indices, axis=0, mode="clip")


def for_each_state(by_node: Array, states: States) -> Array:
    """Takes `[nodes, width]` to `[states, width]`."""
    if states.grid is None:
        return gather(by_node, states.nodes)
    return jnp.repeat(by_node, states.grid.shape[1], axis=0)


def sum_into(rows: Array, sorted_indices: ArrayLike, size: int) -> Array:
    """Adds each row to row `sorted_indices[i]` of the result. Out-of-range rows are dropped."""
    return jax.ops.segment_sum(rows, sorted_indices, size, indices_are_sorted=True)


def aggregate(rows: Array, messages: Messages) -> Array:
    """For each state of the later layer, the mean over its operands plus that over its consumers.

    Args:
        rows: `[earlier states, 2 * width]`. A state's first half goes to its consumers, and its
            second half to its operands.

    Returns:
        `[states, width]`.
    """
    if messages.by_node is not None:
        halves = rows.reshape(len(messages.by_node.parents), -1, 2, rows.shape[1] // 2)
        by_node = halves.swapaxes(1, 2).reshape(len(halves), -1)
        return aggregate(by_node, messages.by_node).reshape(len(rows), -1)
    halves = rows.reshape(2 * len(rows), -1)
    sent = gather(halves, messages.senders) * messages.weights[:, None]
    received = sum_into(sent, messages.receivers, len(messages.parents))
    for senders, weights in messages.firsts:
        received += gather(halves, senders) * weights[:, None]
    return received


def mean_over_nodes(rows: Array, batch: Batch) -> Array:
    """Takes `[states, width]` to the same shape: the mean over the nodes of each row's config.

    It sees the whole graph, so it is only for dense batches.
    """
    if (grid := batch.layers[0].grid) is not None:
        # As a product: for a weighted sum, XLA would write the weights out at full size.
        is_real = grid.any(axis=1)
        means = is_real / jnp.maximum(is_real.sum(), 1) @ rows.reshape(len(grid), -1)
        return jnp.tile(means.reshape(grid.shape[1], -1), (len(grid), 1))
    configs, is_real = batch.options.configs, (batch.layers[0].shares > 0)[:, None]
    totals = jax.ops.segment_sum(jnp.hstack([rows * is_real, is_real]), configs, len(rows))
    return gather(totals[:, :-1] / jnp.maximum(totals[:, -1:], 1), configs)


class Dropout(NamedTuple):
    rate: float
    key: Array
    node_ids: Array  # [nodes]: the same on whichever device


class Context:
    """What a network may take from outside a state: the other configs, and chance.

    A network gets a new one in each call, and must use it in the same order every time.

    Attributes:
        means: what `mean_over_configs` has returned so far.
    """

    def __init__(self, nodes: int, known: Sequence[Array], dropout: Dropout | None) -> None:
        self._nodes, self._known, self._dropout, self._dropouts = nodes, known, dropout, 0
        self.means: list[Array] = []

    def mean_over_configs(self, rows: Array, states: States) -> Array:
        """Takes `[states, width]` to `[nodes, width]`: each node's mean over the context's configs.

        It is exact, however the configs are chunked. A scorer reuses the means of its context.
        """
        if len(self.means) < len(self._known):
            self.means.append(self._known[len(self.means)])
        elif states.grid is not None:
            weighted = rows * states.shares[:, None]
            self.means.append(weighted.reshape(*states.grid.shape, -1).sum(axis=1))
        else:
            self.means.append(sum_into(rows * states.shares[:, None], states.nodes, self._nodes))
        return self.means[-1]

    def dropout(self, rows: Array, states: States | None = None) -> Array:
        """Drops the recipe's `training.dropout` of `[states, width]`, in training alone.

        With `states`, a mask belongs to a node, as it must where states are shared. Without, it
        belongs to a row.
        """
        if self._dropout is None:
            return rows
        rate, key, node_ids = self._dropout
        key, self._dropouts = jax.random.fold_in(key, self._dropouts), self._dropouts + 1
        if states is None:
            return rows * jax.random.bernoulli(key, 1 - rate, rows.shape) / (1 - rate)

        def mask(node: Array) -> Array:
            return jax.random.bernoulli(jax.random.fold_in(key, node), 1 - rate, rows.shape[1:])

        return rows * gather(jax.vmap(mask)(node_ids) / (1 - rate), states.nodes)


class Statistic(nnx.Variable[Array]):
    """A fact about the training data: saved with the weights, never trained."""


class Overall(nnx.Param[Array]):
    """A few weights that apply to every node alike. They cannot overfit, so they learn fast."""


class Standardiser(nnx.Module):
    """Scales `batch.nodes.values` by the training graphs' statistics. NaN reads as the average."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.mean = Statistic(jnp.zeros(width))
        self.spread = Statistic(jnp.ones(width))

    def fit(self, mean: Array, spread: Array) -> None:
        """Training calls this before its first step. Any further values stay as they are."""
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

    def __call__(self, batch: Batch, node_values: Array) -> Array:
        """Returns `[states, width]`."""
        nodes, options = batch.nodes, batch.options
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
        return for_each_state(by_node, batch.layers[0]) + self.option(jnp.hstack(option_inputs))

    def _layouts(self, tokens: Array) -> Array:
        return self.slots(tokens).reshape(len(tokens), tokens.shape[1] * _SLOT_WIDTH)


class Inputs(nnx.Module):
    """A network's first layer: all that a batch says of each node and option, standardised."""

    def __init__(self, widths: Widths, width: int, *, rngs: nnx.Rngs) -> None:
        self.standardiser = Standardiser(widths.node)
        self.embedding = Embedding(widths, width, rngs=rngs)

    def __call__(self, batch: Batch) -> Array:
        """Returns `[states of layer 0, width]`."""
        return self.embedding(batch, self.standardiser(jnp.asarray(batch.nodes.values)))


class MessagePassing(nnx.Module):
    """A GraphSAGE layer with separate weights for a node, its operands and its consumers.

    The weights are applied before the messages are sent, since the earlier layer has fewer states.
    """

    def __init__(self, inputs: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.own = nnx.Linear(inputs, width, rngs=rngs)
        self.neighbours = nnx.Linear(inputs, 2 * width, use_bias=False, rngs=rngs)

    def __call__(self, rows: Array, messages: Messages, residual: Array | float = 0) -> Array:
        """Takes `[earlier states, inputs]` to `[states, width]`.

        Args:
            residual: `[earlier states, width]`, added to the same nodes' new states.
        """
        own = gather(residual + self.own(rows), messages.parents)
        return own + aggregate(self.neighbours(rows), messages)


class CrossConfigAttention(nnx.Module):
    """`x * exp(x / T) / mean(exp(x / T))`, with the mean over configs, per node and channel.

    This is a softmax over configs times their number, so the weights average 1 however many there
    are. They are capped, or a state that is absent from the context could get any weight at all.
    """

    def __init__(self, temperature: float = 1.0, largest_weight: float = 8.0) -> None:
        self.log_temperature = nnx.Param(jnp.log(jnp.float32(temperature)))
        self.largest_weight = largest_weight

    def __call__(self, rows: Array, states: States, context: Context) -> Array:
        """Takes the `[states, width]` of one layer to the same shape."""
        logits = rows * jnp.exp(-self.log_temperature[...])
        exponentials = jnp.exp(jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))
        means = context.mean_over_configs(exponentials, states)
        inverse = 1 / jnp.where(means > 0, means, 1)  # Only a padding node has no states.
        weights = exponentials * for_each_state(inverse, states)
        return rows * jnp.minimum(weights, self.largest_weight)
