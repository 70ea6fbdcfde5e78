"""Builds the flat arrays on which a network runs, and pads them.

JAX compiles the network again for each new shape, so batches are padded to one of a few sizes. The
number of states is 2^k or 3 * 2^k. Batches of up to 8,192 states have only four sizes, since they
take far longer to compile than to run.

Padding never reaches a real state. A padding state has 0 in `States.shares`, and the index of its
node is out of range. A padding message has a weight of 0, and the index of its receiver is out of
range. Sums by node or by receiver drop such indices.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray, bucket, expand, pad_rows, power_of_two, starts_of
from tpugraphs.data.configs import option_table
from tpugraphs.data.schema import AXIS_SLOTS
from tpugraphs.gnn.messages import Messages, pad_messages
from tpugraphs.ranking.features.nodes import NodeFeatures, OptionFeatures, Widths, option_features
from tpugraphs.ranking.features.physics import WASTE_TERMS
from tpugraphs.ranking.features.search import Signs
from tpugraphs.ranking.sharing.states import StateIndex

_FEWEST_STATES = 1024  # Every layer is padded to at least this many.
_COARSE_STATES = (1024, 2048, 4096, 8192)  # The sizes of a small batch's last layer.
_COARSE_MESSAGES_PER_STATE = 4
# `pad_to_score` gathers this many messages for each state. Few states receive more than that.
_GATHERED_MESSAGES_PER_STATE = 4


class States(NamedTuple):
    """The states of one layer, node by node.

    Attributes:
        nodes: `[states]`, each state's node.
        shares: `[states]`, the share of its graph's configs that are in each. 0 marks padding.
        grid: None, unless the batch is dense, so that the states are a flattened `[nodes, configs]`
            grid. Then it is a mask of that shape, which is False for padding.
    """

    nodes: AnyArray
    shares: AnyArray
    grid: AnyArray | None = None


class Batch(NamedTuple):
    """Graphs under many configs, as a network reads them.

    Training and scoring build batches and pass them to the network. Each row of a network's
    activations is a *state*: a node, together with the choices that the node has seen so far.

    Take the chain `a - b - c`, where `a` and `c` have two options each, under all four configs. In
    layer 0, `a` and `c` have two states each and `b` has one. After a round of message passing, `b`
    has seen both choices, and has four. That makes 5 rows and then 8. A *dense* batch shares
    nothing. It has a row for every node and config: here, 12 in every layer.

    Attributes:
        nodes: the features of the nodes, such as `opcodes` and `values`, with a row for each node.
        options: the features of the options, such as `layouts` and `values`, with a row for each
            state of layer 0.
        layers: the states of each layer. There is one more layer than the network's `reach`, which
            is its number of rounds of message passing.
        messages: the rounds of message passing. `messages[i]` leads from `layers[i]` to
            `layers[i + 1]`. In a dense batch all layers are alike, so any `i` will do.

    Examples:
        >>> import tpugraphs as tg
        >>> def opcode_of_each_state(batch: tg.Batch):
        ...     return tg.layers.for_each_state(batch.nodes.opcodes, batch.layers[0])
    """

    nodes: NodeFeatures
    options: OptionFeatures
    layers: tuple[States, ...]
    messages: tuple[Messages, ...]


def build_batch(index: StateIndex, signs: Signs) -> Batch:
    """Returns the unpadded batch of these states.

    Args:
        index: the states of one graph.
        signs: the context's search signs, for each row of the configs' option table.
    """
    layers = []
    examples = []  # For each layer, one config that is in each state.
    for scopes, counts in zip(index.scopes, index.counts, strict=True):
        nodes, scope_states = expand(index.starts[scopes], counts)
        shares = index.sizes[scope_states] / index.total
        layers.append(States(nodes.astype(np.int32), shares.astype(np.float32)))
        examples.append(index.examples[scope_states])

    rows = _option_rows(index, layers[0].nodes, examples[0])
    table = option_table(index.configs)
    options = option_features(table, rows, examples[0], signs, index.graph.physics)
    messages = [
        _messages_into(layer, index, layers[layer].nodes, examples[layer])
        for layer in range(1, len(layers))
    ]
    return Batch(index.graph.features, options, tuple(layers), tuple(messages))


def _option_rows(index: StateIndex, nodes: AnyArray, examples: AnyArray) -> AnyArray:
    """Returns each state's row in the option table, or -1 if its node is not configurable."""
    all_columns = index.graph.columns[nodes]
    configurable = np.flatnonzero(all_columns >= 0)
    columns = all_columns[configurable]
    choices = index.configs.choices[examples[configurable], columns]
    rows = np.full(len(nodes), -1)
    rows[configurable] = option_table(index.configs).starts[columns] + choices
    return rows


def _messages_into(layer: int, index: StateIndex, nodes: AnyArray, examples: AnyArray) -> Messages:
    """Returns the messages to a layer's states, given each state's node and one of its configs.

    In all the configs of a state, the node's neighbours were in the same states one layer earlier.
    So any one of those configs, the state's *example*, is enough to find the senders.
    """
    first_states = starts_of(index.counts[layer - 1])
    number_offsets = index.scopes[layer - 1] * len(index.configs)  # Into the flat `index.numbers`.

    def earlier_state(node: AnyArray, config: AnyArray) -> AnyArray:
        return first_states[node] + index.numbers.take(number_offsets[node] + config)

    links = index.graph.links
    receivers, used_links = expand(links.starts[nodes], np.diff(links.starts)[nodes])
    senders = earlier_state(links.neighbours[used_links], examples[receivers])
    return Messages(
        parents=earlier_state(nodes, examples).astype(np.int32),
        # A sender's number also holds the direction of its link, in the lowest bit.
        senders=(2 * senders + links.directions[used_links]).astype(np.int32),
        receivers=receivers.astype(np.int32),
        weights=links.weights[used_links],
    )


def blank_batch(widths: Widths, reach: int | None) -> Batch:
    """Returns a small batch of zeros, for finding a network's shapes.

    Unless it is dense, its layers differ in size. So a network that returns the rows of the wrong
    layer can be caught by the shape of its result.
    """
    node_count = 8
    state_count = 16
    message_count = 64
    if reach is None:
        layer_sizes = [state_count, state_count]
    else:
        layer_sizes = [state_count + layer for layer in range(reach + 1)]
    integers = partial(np.zeros, dtype=np.int32)
    floats = partial(np.zeros, dtype=np.float32)
    nodes = NodeFeatures(
        opcodes=integers(node_count),
        values=floats((node_count, widths.node)),
        layouts=integers((node_count, AXIS_SLOTS)),
        sizes=floats(node_count),
        constrained=floats(node_count),
        pairs=floats((node_count, widths.pair)),
    )
    options = OptionFeatures(
        layouts=integers((state_count, widths.option_slots)),
        values=floats((state_count, widths.option)),
        wastes=floats((state_count, WASTE_TERMS)),
        terms=floats((state_count, widths.terms)),
        signs=floats((state_count, len(Signs._fields))),
        configs=integers(state_count),
    )
    layers = tuple(States(integers(size), floats(size)) for size in layer_sizes)
    messages = tuple(
        Messages(
            parents=integers(size),
            senders=integers(message_count),
            receivers=integers(message_count),
            weights=floats(message_count),
        )
        for size in layer_sizes[1:]
    )
    return Batch(nodes, options, layers, messages)


def last_states(index: StateIndex) -> AnyArray:
    """Returns `[nodes, configs]`: the last layer's state whose cost counts for that config."""
    first_states = starts_of(index.counts[-1])[:-1, None]
    return np.add(first_states, index.numbers[index.scopes[-1]], dtype=np.int32)


def join_batches(batches: Sequence[Batch]) -> Batch:
    """Joins the unpadded batches of several graphs into one, as their disjoint union."""
    if len(batches) == 1:
        return batches[0]
    shifted = []
    nodes_before = 0
    states_before = np.zeros(len(batches[0].layers), np.int32)
    for batch in batches:
        shifted.append(_shifted(batch, nodes_before, states_before))
        nodes_before += len(batch.nodes.opcodes)
        states_before += [len(layer.nodes) for layer in batch.layers]

    nodes, options, layers, messages = zip(*shifted, strict=True)
    return Batch(
        NodeFeatures(*_joined_fields(nodes)),
        OptionFeatures(*_joined_fields(options)),
        tuple(_joined_states(parts) for parts in zip(*layers, strict=True)),
        tuple(_joined_messages(parts) for parts in zip(*messages, strict=True)),
    )


def _shifted(batch: Batch, nodes_before: int, states_before: AnyArray) -> Batch:
    """Renumbers a batch to follow so many nodes, and so many states in each layer."""
    options = batch.options._replace(configs=batch.options.configs + states_before[0])
    layers = tuple(States(layer.nodes + nodes_before, layer.shares) for layer in batch.layers)
    messages = tuple(
        Messages(
            parents=sent.parents + states_before[layer],
            senders=sent.senders + 2 * states_before[layer],
            receivers=sent.receivers + states_before[layer + 1],
            weights=sent.weights,
        )
        for layer, sent in enumerate(batch.messages)
    )
    return Batch(batch.nodes, options, layers, messages)


def _joined_fields(parts: Sequence[Sequence[AnyArray]]) -> list[AnyArray]:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _joined_states(parts: Sequence[States]) -> States:
    return States(
        nodes=np.concatenate([part.nodes for part in parts]),
        shares=np.concatenate([part.shares for part in parts]),
    )


def _joined_messages(parts: Sequence[Messages]) -> Messages:
    return Messages(
        parents=np.concatenate([part.parents for part in parts]),
        senders=np.concatenate([part.senders for part in parts]),
        receivers=np.concatenate([part.receivers for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
    )


class Sizes(NamedTuple):
    """A batch's number of nodes, of states in each layer, and of messages in each round."""

    nodes: int
    states: tuple[int, ...]
    messages: tuple[int, ...]


def sizes_of(batch: Batch) -> Sizes:
    """Returns the sizes that the batch has."""
    return Sizes(
        nodes=len(batch.nodes.opcodes),
        states=tuple(len(layer.nodes) for layer in batch.layers),
        messages=tuple(len(sent.senders) for sent in batch.messages),
    )


def bucket_sizes(needed: Sizes) -> Sizes:
    """Rounds sizes up, to one of few combinations.

    To keep them few, the smaller sizes of a batch are given a minimum that depends on the size of
    its last layer.
    """
    coarse = _coarse_sizes(needed)
    return _fine_sizes(needed) if coarse is None else coarse


def _coarse_sizes(needed: Sizes) -> Sizes | None:
    """Returns the first of a few sizes that holds a small batch, or None for a larger one.

    A small batch, such as a segment's, takes far longer to compile than to run with padding.
    """
    # The layers of a dense batch are alike, and must stay so.
    are_layers_alike = len(set(needed.states)) == 1
    for last in _COARSE_STATES:
        earlier = last if are_layers_alike else max(last // 2, _FEWEST_STATES)
        states = (earlier,) * len(needed.messages) + (last,)
        messages = tuple(_COARSE_MESSAGES_PER_STATE * size for size in states[1:])
        if np.less_equal(needed.states + needed.messages, states + messages).all():
            nodes = power_of_two(max(needed.nodes, _FEWEST_STATES // 2))
            return Sizes(nodes, states, messages)
    return None


def _fine_sizes(needed: Sizes) -> Sizes:
    largest = bucket(max(needed.states[-1], _FEWEST_STATES))
    states = [bucket(max(count, largest // 4, _FEWEST_STATES)) for count in needed.states]
    messages = []
    for receivers, needed_messages in zip(states[1:], needed.messages, strict=True):
        # A state of a pruned graph receives 2 to 2.6 messages, so 2.75 serves nearly all batches.
        usual = receivers * 11 // 4
        messages.append(usual * power_of_two(math.ceil(needed_messages / usual)))
    nodes = power_of_two(max(needed.nodes, states[0] // 3))
    return Sizes(nodes, tuple(states), tuple(messages))


def pad_batch(batch: Batch, sizes: Sizes) -> Batch:
    """Pads every array of the batch to these sizes."""
    messages = [
        pad_messages(sent, sizes.messages[layer], sizes.states[layer], sizes.states[layer + 1])
        for layer, sent in enumerate(batch.messages)
    ]
    return _padded(batch, sizes, messages)


def pad_to_score(batch: Batch, sizes: Sizes) -> Batch:
    """Pads as `pad_batch` does, but moves each state's first messages into `Messages.firsts`.

    Each state gathers those by index, and only the few that remain in `senders`, `receivers` and
    `weights` have to be scattered. On a CPU, gathering is three times as fast as scattering. The
    gradient of a gather has no such advantage, so this is only for scoring.
    """
    messages = [
        _pad_for_gathering(sent, sizes.states[layer], sizes.states[layer + 1])
        for layer, sent in enumerate(batch.messages)
    ]
    return _padded(batch, sizes, messages)


def _pad_for_gathering(sent: Messages, earlier_states: int, later_states: int) -> Messages:
    counts = np.bincount(sent.receivers, minlength=len(sent.parents))
    starts = starts_of(counts)[:-1]
    # Index -1 reads an added last message, which has no weight.
    senders = np.pad(sent.senders, (0, 1))
    weights = np.pad(sent.weights, (0, 1))
    firsts = []
    for position in range(_GATHERED_MESSAGES_PER_STATE):
        picked = pad_rows(np.where(counts > position, starts + position, -1), later_states, -1)
        firsts.append((senders.take(picked).astype(np.int32), weights.take(picked)))

    remaining_counts = np.maximum(counts - _GATHERED_MESSAGES_PER_STATE, 0)
    _, remaining = expand(starts + _GATHERED_MESSAGES_PER_STATE, remaining_counts)
    listed = Messages(
        sent.parents, senders[remaining], sent.receivers[remaining], weights[remaining]
    )
    # Only states with many neighbours have messages left, and they are rare. The padded size grows
    # by factors of four, since each size costs a compilation.
    size = later_states // 8 + 1
    while size < len(remaining):
        size *= 4
    return pad_messages(listed, size, earlier_states, later_states)._replace(firsts=tuple(firsts))


def _padded(batch: Batch, sizes: Sizes, padded_messages: Sequence[Messages]) -> Batch:
    """Pads the batch's nodes and states, and gives it these messages."""
    layers = [
        States(pad_rows(layer.nodes, size, sizes.nodes), pad_rows(layer.shares, size))
        for layer, size in zip(batch.layers, sizes.states, strict=True)
    ]
    return Batch(
        NodeFeatures(*(pad_rows(array, sizes.nodes) for array in batch.nodes)),
        OptionFeatures(*(pad_rows(array, sizes.states[0]) for array in batch.options)),
        tuple(layers),
        tuple(padded_messages),
    )
