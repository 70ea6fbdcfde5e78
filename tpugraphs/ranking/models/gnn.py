"""Defines the built-in network, which weighs the physical terms of each node's cost.

A config's score is the sum of its nodes' costs. A node's input is an opcode embedding, its
features, and an embedding of its layout's axes. An option's input is that axis embedding with the
option's physics and search signs, or else a tile's log sizes. A layer is a norm over channels,
GELU, dropout, any attention, and residual message passing. Everything is local to a node's
neighbourhood, or states could not be shared. That is why there is no norm across nodes.

The dataset's tuner ties nodes together: efficientnet_b7's 1,158 change in 15 groups. So five
programs hold about a hundred independent decisions. The terms of `inputs.terms` overlap, and it
takes many programs to find those that matter, so the default layout recipe leaves them out.

The names of the modules' attributes are those of the stored weights.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from tpugraphs.gnn.layers import MessagePassing, Overall, Standardiser, aggregate, gather
from tpugraphs.gnn.messages import Messages
from tpugraphs.gnn.weights import Weights
from tpugraphs.ranking.features.nodes import FIRST_AXIS_TOKEN, OptionFeatures, Widths
from tpugraphs.ranking.features.physics import OPERANDS_PADDING
from tpugraphs.ranking.models.copies import DISAGREEMENTS, Copies, Ends
from tpugraphs.ranking.models.layers import (
    Context,
    CrossConfigAttention,
    Embedding,
    TermAttention,
    exponents_of,
)
from tpugraphs.ranking.models.network import ModelSettings
from tpugraphs.ranking.sharing.batch import Batch, States

_POOLED_WIDTH = 16  # The history table holds this many numbers for each (segment, config).
_LARGEST_LOG_FACTOR = 8.0  # A term's factor stays between exp(-8) and exp(8).

# These are the terms of `NodeCosts`, in order, with what each weighs before training. The weights
# were chosen by cross-validation on the five sample programs.
_WASTED_FLOPS_WEIGHT = 60
_WASTED_BYTES_WEIGHT = 0.3
_RARITY_WEIGHT = 2
_NOVELTY_WEIGHT = -8
_SIZE_WEIGHT = 0.03
_FREE_COST_WEIGHT = 0.3
_NODE_TERMS = 6

# These are the starting weights of `FurtherCosts`' terms.
_COPY_WEIGHT = 0.1  # Of two fixed layouts whose most minor axes differ.
_UNPROVEN_COPY_WEIGHT = 0.01  # Other disagreements start small, for data to raise any that matter.
_TILE_TERM_WEIGHT = 10.0
# The padding of operands misleads on the sample's programs. So its terms start at this logarithm of
# their overall weight, where they hardly change the order of configs. All others start at 0.
_OPERANDS_PADDING_LOG_WEIGHT = -3.0
_STARTING_AT_ZERO = {
    "copies.overall",
    "costs.factors.bias",
    "costs.factors.kernel",
    "further.factors.bias",
    "further.factors.kernel",
}


class Embedded(NamedTuple):
    """What the network carries for each state of layer 0.

    Attributes:
        rows: `[states, width]` activations.
        terms: `[states, 5]`, from `cost_terms`.
        sizes: `[states]`, the size of each state's node.
        constrained: `[states]`, 1 where a layout is fixed and 0 where the compiler chooses.
        further_terms: `[states, terms]`: room for the terms of copies, then `inputs.terms`.
        ends: the layouts at the ends of pairs, or None without `inputs.pairs`.
    """

    rows: Array
    terms: Array
    sizes: Array
    constrained: Array
    further_terms: Array
    ends: Ends | None


class CostGnn(nnx.Module):
    """The built-in `Network`, for layout and tile alike. It has a reach, a readout and halves."""

    def __init__(self, widths: Widths, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        self.reach = settings.layers
        width = settings.width
        activation_width = 2 * width if settings.attention else width
        self.standardiser = Standardiser(widths.node)
        self.embedding = Embedding(widths, width, rngs=rngs)
        self.rounds = nnx.List(
            MessagePassing(activation_width, width, rngs=rngs) for _ in range(self.reach)
        )
        self.activations = nnx.List(_Activation(settings, rngs) for _ in range(self.reach + 1))
        self.head = nnx.Linear(activation_width, width, rngs=rngs)
        self.costs = NodeCosts(width, rngs=rngs)

        # These parts are optional. `nnx.data` lets a module take the place of the None.
        self.embeddings = nnx.data(None)
        self.pooled_head = nnx.data(None)
        self.copies = nnx.data(None)
        self.further = nnx.data(None)
        self.term_attention = nnx.data(None)
        if settings.readout == "pooled":
            self.embeddings = nnx.Linear(width, _POOLED_WIDTH - 1, use_bias=False, rngs=rngs)
            self.pooled_head = PooledHead(width, rngs=rngs)
        if widths.pair:
            self.copies = Copies(widths.pair, width, rngs=rngs)
        if widths.terms or widths.pair:
            self.further = FurtherCosts(widths, width, rngs=rngs)
        if settings.attention and self.further is not None:
            self.term_attention = TermAttention(len(self.further.starting_weights))
        if settings.attention:
            self._start_without_attention(width)

    def _start_without_attention(self, width: int) -> None:
        """Zeroes the weights that read attention, so it adds nothing until training finds a use.

        The other half of each kernel is scaled up, which keeps the variance of its outputs.
        """
        readers = [self.head]
        for message_passing in self.rounds:
            readers += [message_passing.own, message_passing.neighbours]
        for linear in readers:
            linear.kernel[...] = linear.kernel[...].at[width:].set(0) * 2**0.5

    @property
    def readout(self) -> "PooledHead | None":
        """The head that follows the sum over nodes, or None if that sum is the score."""
        return self.pooled_head

    def __call__(self, batch: Batch, context: Context) -> Array:
        """Returns `[states of the last layer, outputs]`, of which the first is the cost."""
        return self.propagate(self.embed(batch), batch.layers, batch.messages, context)

    def embed(self, batch: Batch) -> Embedded:
        """Computes all that depends only on a node and its own option."""
        nodes = batch.layers[0].nodes
        sizes = gather(jnp.asarray(batch.nodes.sizes), nodes)
        is_fixed = (jnp.asarray(batch.options.layouts) >= FIRST_AXIS_TOKEN).any(axis=1)
        constrained = jnp.where(is_fixed, 1, gather(jnp.asarray(batch.nodes.constrained), nodes))
        rows = self.embedding(batch, self.standardiser(jnp.asarray(batch.nodes.values)))
        terms = cost_terms(batch.options)
        further_terms = jnp.asarray(batch.options.terms)
        if self.copies is None:
            return Embedded(rows, terms, sizes, constrained, further_terms, None)

        # The end of a pair stands for a node whose other costs are counted elsewhere.
        pair_rows, is_node, ends = self.copies.embed(batch)
        further_terms = jnp.pad(further_terms * is_node, [(0, 0), (DISAGREEMENTS, 0)])
        sizes *= is_node[:, 0]
        return Embedded(rows + pair_rows, terms * is_node, sizes, constrained, further_terms, ends)

    def propagate(
        self,
        embedded: Embedded,
        layers: tuple[States, ...],
        messages: tuple[Messages, ...],
        context: Context,
    ) -> Array:
        """Passes the messages, and returns `[states of the last layer, outputs]`."""
        rows, terms, sizes, constrained, further_terms, ends = embedded
        for depth, sent in enumerate(messages):
            activations = self.activations[depth](rows, layers[depth], context)
            rows = self.rounds[depth](activations, sent, residual=rows)
            constrained = _passed_to_neighbours(constrained, sent)
            terms = gather(terms, sent.parents)
            sizes = gather(sizes, sent.parents)
            further_terms = gather(further_terms, sent.parents)
            if depth == 0 and self.copies is not None and ends is not None:
                compared_rows, copied_shares = self.copies.compare(ends, sent)
                rows += compared_rows
                further_terms = further_terms.at[:, :DISAGREEMENTS].set(copied_shares)

        sizes *= constrained
        activations = self.activations[len(messages)](rows, layers[-1], context)
        hidden = nnx.gelu(self.head(activations))
        if self.term_attention is not None:
            further_terms = self.term_attention(further_terms, rows, layers[-1], context)
        if self.further is None:
            costs = self.costs(hidden, terms, sizes)[:, None]
        else:
            costs = self.further(self.costs, hidden, terms, sizes, further_terms)[:, None]
        if self.embeddings is None:
            return costs
        return jnp.hstack([costs, self.embeddings(hidden) * sizes[:, None] / _POOLED_WIDTH])


def _passed_to_neighbours(flags: Array, messages: Messages) -> Array:
    """Returns 1 for each later state whose node or any neighbour had a flag of 1, and else 0."""
    from_neighbours = aggregate(jnp.column_stack([flags, flags]), messages)[:, 0]
    return jnp.sign(gather(flags, messages.parents) + from_neighbours)


class _Activation(nnx.Module):
    """Applies the norm, GELU, dropout and any attention between two layers, node by node."""

    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(settings.width, use_fast_variance=False, rngs=rngs)
        self.attention = CrossConfigAttention() if settings.attention else None

    def __call__(self, rows: Array, states: States, context: Context) -> Array:
        hidden = context.dropout(nnx.gelu(self.norm(rows)), states)
        if self.attention is None:
            return hidden
        return jnp.hstack([hidden, self.attention(hidden, states, context)])


def cost_terms(options: OptionFeatures) -> Array:
    """Returns `[states, 5]`: the terms that a node's option decides, which are all but its size."""
    wasted_flops, wasted_bytes = options.wastes.T
    rarity, novelty, decision_weight = options.signs.T
    return jnp.column_stack(
        [
            _WASTED_FLOPS_WEIGHT * wasted_flops,
            _WASTED_BYTES_WEIGHT * wasted_bytes,
            _RARITY_WEIGHT * jnp.maximum(rarity, 0) ** 2 * decision_weight,
            _NOVELTY_WEIGHT * novelty * decision_weight,
            _FREE_COST_WEIGHT * decision_weight,
        ]
    )


class NodeCosts(nnx.Module):
    """A sum of terms that are known to cost time, each scaled by a factor that the network gives.

    A few programs hold too few independent decisions to learn costs from nothing. The terms carry
    the ranking from the start, and more data lets the factors take it over.
    """

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.factors = nnx.Linear(width, _NODE_TERMS, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, hidden: Array, terms: Array, sizes: Array) -> Array:
        """Returns the `[states]` costs.

        Args:
            hidden: `[states, width]` activations.
            terms: `[states, 5]`, from `cost_terms`.
            sizes: `[states]`. A size is 0 where the node sees no fixed layout, since only a
                constraint can force a copy.
        """
        all_terms = jnp.column_stack([terms[:, :-1], _SIZE_WEIGHT * sizes, terms[:, -1]])
        gates = self.factors(hidden)
        # Every factor is positive but the last, which is free to learn what no term foresees.
        factors = jnp.hstack([_positive_factors(gates[:, :-1]), gates[:, -1:]])
        return (all_terms * factors).sum(axis=1)


class FurtherCosts(nnx.Module):
    """Adds the terms of `inputs.pairs` and `inputs.terms`, and learns every term at two speeds.

    The log of a term's `overall` weight learns fast, and each node's factor slowly. So training
    first finds the explanation that carries over to other graphs, and then what that leaves out.
    """

    def __init__(self, widths: Widths, width: int, *, rngs: nnx.Rngs) -> None:
        weights = []
        if widths.pair:
            weights += [_COPY_WEIGHT] + [_UNPROVEN_COPY_WEIGHT] * (DISAGREEMENTS - 1)
        is_layout = widths.option_slots > 0
        weights += [_WASTED_BYTES_WEIGHT if is_layout else _TILE_TERM_WEIGHT] * widths.terms
        self.starting_weights = tuple(weights)
        zeros = nnx.initializers.zeros
        self.factors = nnx.Linear(width, len(weights), kernel_init=zeros, rngs=rngs)
        # The free cost has no overall weight: if it grew fast, it would learn graphs by heart.
        self.overall = Overall(_starting_log_weights(widths))

    def __call__(
        self, node_costs: NodeCosts, hidden: Array, terms: Array, sizes: Array, further_terms: Array
    ) -> Array:
        """Returns the `[states]` costs: `node_costs` with new weights, plus the further ones."""
        overall = jnp.exp(self.overall[...])
        size_weight, term_weights, further_weights = jnp.split(overall, [1, _NODE_TERMS - 1])
        term_weights = jnp.append(term_weights, 1)  # The 1 is for the free cost.
        # At this scale, a training step moves a factor by the learning rate at most.
        hidden = jnp.tanh(hidden) / hidden.shape[1]
        further_costs = further_terms * jnp.array(self.starting_weights) * further_weights
        further_costs *= _positive_factors(self.factors(hidden))
        usual_costs = node_costs(hidden, terms * term_weights, sizes * size_weight)
        return usual_costs + further_costs.sum(axis=1)


def _starting_log_weights(widths: Widths) -> Array:
    """Returns where `FurtherCosts.overall` starts, which is also the centre of its prior."""
    of_copies = np.zeros(DISAGREEMENTS if widths.pair else 0)
    of_terms = np.zeros(widths.terms)
    is_layout = widths.option_slots > 0
    if is_layout and widths.terms:
        of_terms[OPERANDS_PADDING] = _OPERANDS_PADDING_LOG_WEIGHT
    return jnp.concatenate([jnp.zeros(_NODE_TERMS - 1), of_copies, of_terms], dtype=jnp.float32)


def departures(weights: Weights, widths: Widths) -> Weights:
    """Returns how far the weights lie from the untrained costs, which are their prior.

    Only a network with `FurtherCosts` has this prior. Its terms overlap, and a few programs can be
    fitted as well by the wrong ones. Adam moves an overall weight at full pace however slight its
    gradient is, so without a prior one term ends up thousands of times too heavy. That is usually
    the size, which can tell any two fixed layouts apart.

    Every change to the untrained costs goes through the weights that are named here.
    """
    if "further.overall" not in weights:
        return {}
    by_name = {name: weights[name] for name in weights.keys() & _STARTING_AT_ZERO}
    by_name["further.overall"] = weights["further.overall"] - _starting_log_weights(widths)
    if "term_attention.overall" in weights:
        by_name["term_attention.overall"] = exponents_of(weights["term_attention.overall"])
    return by_name


def _positive_factors(gates: Array) -> Array:
    """Returns about `exp(gates)`, with a soft cap on the exponent."""
    return jnp.exp(_LARGEST_LOG_FACTOR * jnp.tanh(gates / _LARGEST_LOG_FACTOR))


def without_free_cost(gradients: Weights) -> Weights:
    """Zeroes the gradients of `NodeCosts`' last two factors, so that they stay as they start.

    One is the free cost's. The other is the size's, which is nearly as free: it can tell apart any
    two fixed layouts.
    """
    names = gradients.keys() & {"costs.factors.kernel", "costs.factors.bias"}
    return gradients | {name: gradients[name].at[..., -2:].set(0) for name in names}


class PooledHead(nnx.Module):
    """Adds to the summed cost a small network, through which distant nodes can interact."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(_POOLED_WIDTH, width, rngs=rngs)
        zeros = nnx.initializers.zeros
        self.output = nnx.Linear(width, 1, use_bias=False, kernel_init=zeros, rngs=rngs)

    def __call__(self, pooled: Array) -> Array:
        """Takes the `[..., outputs]` sums over the nodes to `[...]` scores."""
        return pooled[..., 0] + self.output(nnx.gelu(self.hidden(pooled)))[..., 0]
