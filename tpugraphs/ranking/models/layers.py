"""Defines the layers that know of configs: a node's options as input, and means across configs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpugraphs.data.schema import AXIS_SLOTS, OPCODES
from tpugraphs.gnn.layers import Overall, Standardiser, gather, sum_into
from tpugraphs.ranking.features.nodes import LAYOUT_TOKENS, Widths
from tpugraphs.ranking.sharing.batch import Batch, States

_OPCODE_WIDTH = 16  # The channels of an opcode's embedding.
_SLOT_WIDTH = 4  # The channels of the embedding of one slot of a layout.
_EMBEDDED_SIGNS = 2  # Rarity and novelty are inputs, but a sign's weight is not.
# With clipped logits no maximum need be subtracted, so means simply add up over chunks.
_LARGEST_LOGIT = 20.0
# A state counts as no rarer than one in this many. A training list is too short to tell.
_RAREST_ONE_IN = 32
# `TermAttention`'s exponents learn at this share of other `Overall` weights' pace, or overshoot.
_EXPONENT_PACE = 0.03
# This share of the mean square hides the rounding of a variance, where a node has one state.
_VARIANCE_FLOOR = 1e-4
_EPSILON = 1e-12  # This prevents division by zero.


def for_each_state(by_node: Array, states: States) -> Array:
    """Repeats each node's row for every one of its states.

    Args:
        by_node: `[nodes, width]`.
        states: one of `batch.layers`.

    Returns:
        `[states, width]`.

    Examples:
        >>> import numpy as np
        >>> import tpugraphs as tg
        >>> from tpugraphs.ranking.sharing.batch import States
        >>> states = States(nodes=np.array([0, 0, 1]), shares=np.array([0.75, 0.25, 1.0]))
        >>> tg.layers.for_each_state(np.array([[5], [7]]), states).tolist()
        [[5], [5], [7]]
    """
    if states.grid is None:
        return gather(by_node, states.nodes)
    return jnp.repeat(by_node, states.grid.shape[1], axis=0)


def mean_over_nodes(rows: Array, batch: Batch) -> Array:
    """Averages over all nodes, for each config by itself.

    The mean sees the whole graph, so it is only for dense batches. Those are what a network gets
    if it states no `reach`.

    Args:
        rows: `[states, width]`.
        batch: the dense batch that the rows belong to.

    Returns:
        `[states, width]`: in each row, the mean over the nodes of that row's config.

    Examples:
        >>> import tpugraphs as tg
        >>> def centred(rows, batch):
        ...     return rows - tg.layers.mean_over_nodes(rows, batch)
    """
    grid = batch.layers[0].grid
    if grid is not None:
        node_count, config_count = grid.shape
        is_real = grid.any(axis=1)
        node_weights = is_real / jnp.maximum(is_real.sum(), 1)
        # This is a matrix product because, for a weighted sum, XLA writes the weights out in full.
        means = node_weights @ rows.reshape(node_count, -1)
        return jnp.tile(means.reshape(config_count, -1), (node_count, 1))
    configs = batch.options.configs
    is_real = (batch.layers[0].shares > 0)[:, None]
    # An added last column counts each config's nodes.
    totals = jax.ops.segment_sum(jnp.hstack([rows * is_real, is_real]), configs, len(rows))
    return gather(totals[:, :-1] / jnp.maximum(totals[:, -1:], 1), configs)


class Dropout(NamedTuple):
    """The dropout of one training step.

    Attributes:
        rate: the share of channels that are dropped.
        key: the step's random key.
        node_ids: `[nodes]`, numbers that seed each node's mask. They are the same on any device.
    """

    rate: float
    key: Array
    node_ids: Array


class Context:
    """Gives a network what lies outside a state: means over the other configs, and dropout.

    A network gets a new `Context` in each call. It must call the context's methods in the same
    order every time, because saved means are matched to the calls by their order. You need to make
    a `Context` yourself only to test a layer.

    Args:
        nodes: the number of nodes in the batch.
        known: means that were computed earlier, which the first calls of `mean_over_configs` return
            in order. Any further calls compute their means from the batch.
        dropout: the rate and the random key in training, and otherwise None.

    Attributes:
        means: what `mean_over_configs` has returned so far.

    Examples:
        >>> import tpugraphs as tg
        >>> def against_other_configs(rows, batch: tg.Batch, context: tg.layers.Context):
        ...     states = batch.layers[0]
        ...     means = context.mean_over_configs(rows, states)
        ...     return context.dropout(rows - tg.layers.for_each_state(means, states), states)
    """

    def __init__(self, nodes: int, known: Sequence[Array], dropout: Dropout | None) -> None:
        self._node_count = nodes
        self._known_means = known
        self._dropout = dropout
        self._dropout_calls = 0
        self.means: list[Array] = []

    def mean_over_configs(self, rows: Array, states: States) -> Array:
        """Averages each node's rows over the configs of the context.

        The mean is exact, however the configs are chunked. A scorer reuses its context's means.

        Args:
            rows: `[states, width]`.
            states: the one of `batch.layers` that the rows belong to.

        Returns:
            `[nodes, width]`.
        """
        call = len(self.means)
        if call < len(self._known_means):
            mean = self._known_means[call]
        else:
            weighted = rows * states.shares[:, None]
            if states.grid is None:
                mean = sum_into(weighted, states.nodes, self._node_count)
            else:
                mean = weighted.reshape(*states.grid.shape, -1).sum(axis=1)
        self.means.append(mean)
        return mean

    def dropout(self, rows: Array, states: States | None = None) -> Array:
        """Applies dropout at the recipe's `training.dropout`. Outside training it does nothing.

        Args:
            rows: `[states, width]`.
            states: the layer that the rows belong to. If it is given, all states of a node get one
                mask, as they must where states are shared. Otherwise each row gets its own.

        Returns:
            `[states, width]`, with the kept channels scaled up so that the mean stays the same.
        """
        if self._dropout is None:
            return rows
        rate, step_key, node_ids = self._dropout
        keep = 1 - rate
        key = jax.random.fold_in(step_key, self._dropout_calls)
        self._dropout_calls += 1
        if states is None:
            return rows * jax.random.bernoulli(key, keep, rows.shape) / keep

        def mask_of(node: Array) -> Array:
            return jax.random.bernoulli(jax.random.fold_in(key, node), keep, rows.shape[1:])

        return rows * gather(jax.vmap(mask_of)(node_ids) / keep, states.nodes)


class Embedding(nnx.Module):
    """Adds an embedding of each node, computed once, to an embedding of each of its options."""

    def __init__(self, widths: Widths, width: int, *, rngs: nnx.Rngs) -> None:
        self.opcodes = nnx.Embed(len(OPCODES), _OPCODE_WIDTH, rngs=rngs)
        self.slots = nnx.Embed(LAYOUT_TOKENS, _SLOT_WIDTH, rngs=rngs)
        node_inputs = _OPCODE_WIDTH + widths.node + AXIS_SLOTS * _SLOT_WIDTH
        option_inputs = widths.option_slots * _SLOT_WIDTH + widths.option + _EMBEDDED_SIGNS
        self.node = nnx.Linear(node_inputs, width, rngs=rngs)
        self.option = nnx.Linear(option_inputs, width, use_bias=False, rngs=rngs)

    def __call__(self, batch: Batch, node_values: Array) -> Array:
        """Returns `[states of layer 0, width]`, given the standardised `batch.nodes.values`."""
        node_inputs = [
            self.opcodes(jnp.asarray(batch.nodes.opcodes, jnp.int32)),
            node_values,
            self._embed_layouts(jnp.asarray(batch.nodes.layouts, jnp.int32)),
        ]
        option_inputs = [
            self._embed_layouts(jnp.asarray(batch.options.layouts, jnp.int32)),
            jnp.asarray(batch.options.values),
            jnp.asarray(batch.options.signs)[:, :_EMBEDDED_SIGNS],
        ]
        by_node = self.node(jnp.hstack(node_inputs))
        return for_each_state(by_node, batch.layers[0]) + self.option(jnp.hstack(option_inputs))

    def _embed_layouts(self, tokens: Array) -> Array:
        return self.slots(tokens).reshape(len(tokens), tokens.shape[1] * _SLOT_WIDTH)


class Inputs(nnx.Module):
    """A network's first layer, which embeds what a batch says of each node and its option.

    It standardises the nodes' values by the statistics of the training graphs.

    Args:
        widths: the widths of the batch's features, as the network's constructor gets them.
        width: the number of channels to return.
        rngs: the source of the initial weights.

    Examples:
        >>> from flax import nnx
        >>> import tpugraphs as tg
        >>> class NodesAlone(nnx.Module):
        ...     reach = 0
        ...     def __init__(self, widths, settings, *, rngs):
        ...         self.inputs = tg.layers.Inputs(widths, settings.width, rngs=rngs)
        ...         self.cost = nnx.Linear(settings.width, 1, rngs=rngs)
        ...     def __call__(self, batch, context):
        ...         return self.cost(nnx.gelu(self.inputs(batch)))
    """

    def __init__(self, widths: Widths, width: int, *, rngs: nnx.Rngs) -> None:
        self.standardiser = Standardiser(widths.node)
        self.embedding = Embedding(widths, width, rngs=rngs)

    def __call__(self, batch: Batch) -> Array:
        """Embeds the states of the batch's first layer.

        Args:
            batch: the batch that the network was called with.

        Returns:
            `[states of layer 0, width]`.
        """
        return self.embedding(batch, self.standardiser(jnp.asarray(batch.nodes.values)))


class CrossConfigAttention(nnx.Module):
    """Weighs each channel of a node by how it compares with the same channel in other configs.

    It computes `x * exp(x / T) / mean(exp(x / T))`, with the mean over configs, for each node and
    channel. That is a softmax over configs times their number, so the weights average 1 however
    many configs there are.

    Args:
        temperature: the first value of `T`, which is learned.
        largest_weight: a cap on the weights. Without one, a state that is absent from the context
            could get any weight at all.

    Examples:
        >>> from flax import nnx
        >>> import tpugraphs as tg
        >>> class Attending(nnx.Module):
        ...     reach = 0
        ...     def __init__(self, widths, settings, *, rngs):
        ...         self.inputs = tg.layers.Inputs(widths, settings.width, rngs=rngs)
        ...         self.attention = tg.layers.CrossConfigAttention()
        ...         self.cost = nnx.Linear(settings.width, 1, rngs=rngs)
        ...     def __call__(self, batch, context):
        ...         return self.cost(self.attention(self.inputs(batch), batch.layers[0], context))
    """

    def __init__(self, temperature: float = 1.0, largest_weight: float = 8.0) -> None:
        self.log_temperature = nnx.Param(jnp.log(jnp.float32(temperature)))
        self.largest_weight = largest_weight

    def __call__(self, rows: Array, states: States, context: Context) -> Array:
        """Applies the attention to the rows of one layer.

        Args:
            rows: `[states, width]`.
            states: the one of `batch.layers` that the rows belong to.
            context: the context that the network was called with.

        Returns:
            `[states, width]`.
        """
        logits = rows * jnp.exp(-self.log_temperature[...])
        exponentials = jnp.exp(jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))
        means = context.mean_over_configs(exponentials, states)
        inverse_means = 1 / jnp.where(means > 0, means, 1)  # Only a padding node has no states.
        weights = exponentials * for_each_state(inverse_means, states)
        return rows * jnp.minimum(weights, self.largest_weight)


class TermAttention(nnx.Module):
    """Scales each term of a cost by learned powers of two measures of how rare it is.

    A search drops what is slow. So a cost that few of its candidates still pay is likely to be
    larger than its term says, and one that all of them pay is likely to be smaller.

    One measure is the term over its mean in the context, which is a softmax of its log across
    configs. The other is how far the state lies from its node's other states. For a copy, or a node
    with two states, both are 1 over the share of the configs that have it.

    The exponents start at 0, so the layer starts as the identity.
    """

    def __init__(self, terms: int) -> None:
        self.overall = Overall(jnp.zeros((2, terms)))

    def __call__(self, terms: Array, rows: Array, states: States, context: Context) -> Array:
        """Scales the `[states, terms]`, given the states' `[states, width]` activations."""
        rows = jax.lax.stop_gradient(rows)
        term_count = terms.shape[1]
        # The three means are taken in one call, since each call may cost a pass over the configs.
        means = context.mean_over_configs(jnp.hstack([terms, _mean_square(rows), rows]), states)
        mean_terms, mean_square, mean_rows = jnp.split(
            for_each_state(means, states), [term_count, term_count + 1], axis=1
        )
        variance = jnp.maximum(mean_square - _mean_square(mean_rows), 0)
        variance = variance + _VARIANCE_FLOOR * mean_square + _EPSILON
        distances = 1 + jnp.minimum(_mean_square(rows - mean_rows) / variance, _RAREST_ONE_IN)
        ratios = (terms + _EPSILON) / (mean_terms + _EPSILON)
        ratios = jnp.clip(ratios, 1 / _RAREST_ONE_IN, _RAREST_ONE_IN)

        ratio_exponents, distance_exponents = exponents_of(self.overall[...])
        log_ratios = jax.lax.stop_gradient(jnp.log(ratios))
        log_distances = jax.lax.stop_gradient(jnp.log(distances))
        return terms * jnp.exp(ratio_exponents * log_ratios + distance_exponents * log_distances)


def exponents_of(overall: Array) -> Array:
    """Returns the exponents that the weights of a `TermAttention` stand for."""
    return _EXPONENT_PACE * overall


def _mean_square(rows: Array) -> Array:
    """Returns `[states, 1]`: the mean of the squares of each row's channels."""
    return jnp.square(rows).mean(axis=1, keepdims=True)
