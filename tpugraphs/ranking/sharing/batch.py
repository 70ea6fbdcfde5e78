"""The flat arrays on which a network runs, padded to a few shapes since each costs a compilation.

Padding never reaches a real state: a padding state has no share and belongs to a node beyond the
last, and a padding message has no weight and goes to a state beyond the last. Sums drop both.

Sizes are 2^k or 3 * 2^k. Batches of up to 8,192 states have only four shapes, since they take far
longer to compile than to run.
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

_FEWEST_STATES = 1024
_FIRST_MESSAGES = 4
_COARSE_STATES = (1024, 2048, 4096, 8192)


class States(NamedTuple):
    """The states of one layer, node by node.

    Attributes:
        nodes: `[states]`, each state's node.
        shares: `[states]`, the share of its graph's configs that are in each. 0 marks padding.
        grid: None, unless the states are `[nodes, configs]` flattened. Then it has that shape, and
            is False for padding.
    """

    nodes: AnyArray
    shares: AnyArray
    grid: AnyArray | None = None


class Batch(NamedTuple):
    """Graphs under many configs, as a network reads them. A row of an activation is a *state*.

    A state is a node, together with the choices that it has seen. Take the chain `a - b - c`, where
    `a` and `c` have two options each, under all four configs. In layer 0, `a` and `c` have two
    states each and `b` has one. After a round, `b` has seen both choices, and has four. That makes
    5 rows and then 8. A *dense* batch has a row for every node and config: 12 in every layer.

    Attributes:
        nodes: a row for each node.
        options: a row for each state of layer 0.
        layers: the states of each layer: `reach + 1` of them.
        messages: `messages[i]` leads from `layers[i]` to `layers[i + 1]`. In a dense batch all
            layers are alike, so any `i` will do.
    """

    nodes: NodeFeatures
    options: OptionFeatures
    layers: tuple[States, ...]
    messages: tuple[Messages, ...]


def build_batch(index: StateIndex, signs: Signs) -> Batch:
    """`signs` has the context's values for each row of the configs' option table."""
    layers, examples = [], []
    for scopes, counts in zip(index.scopes, index.counts, strict=True):
        nodes, entries = expand(index.starts[scopes], counts)
        shares = index.sizes[entries] / index.total
        layers.append(States(nodes.astype(np.int32), shares.astype(np.float32)))
        examples.append(index.examples[entries])

    columns = index.graph.columns[layers[0].nodes]
    table, present = option_table(index.configs), np.flatnonzero(columns >= 0)
    rows, own = np.full(len(columns), -1), columns[present]
    rows[present] = table.starts[own] + index.configs.choices[examples[0][present], own]
    options = option_features(table, rows, examples[0], signs, index.graph.physics)
    sent = (_messages(index, n - 1, layers[n].nodes, examples[n]) for n in range(1, len(layers)))
    return Batch(index.graph.features, options, tuple(layers), tuple(sent))


def blank_batch(widths: Widths, reach: int | None) -> Batch:
    """For finding a network's shapes. Its layers differ in size, unless it is dense."""
    sizes = [16, 16] if reach is None else [16 + layer for layer in range(reach + 1)]
    whole, real = partial(np.zeros, dtype=np.int32), partial(np.zeros, dtype=np.float32)
    nodes = whole(8), real((8, widths.node)), whole((8, AXIS_SLOTS)), real(8), real(8)
    columns = widths.option, WASTE_TERMS, widths.terms, len(Signs._fields)
    options = [real((16, count)) for count in columns]
    return Batch(
        NodeFeatures(*nodes, real((8, widths.pair))),
        OptionFeatures._make([whole((16, widths.option_slots)), *options, whole(16)]),
        tuple(States(whole(size), real(size)) for size in sizes),
        tuple(Messages(whole(size), whole(64), whole(64), real(64)) for size in sizes[1:]),
    )


def last_states(index: StateIndex) -> AnyArray:
    """`[nodes, configs]`: the last layer's state, whose cost counts towards the config's score."""
    firsts = starts_of(index.counts[-1])[:-1, None]
    return np.add(firsts, index.numbers[index.scopes[-1]], dtype=np.int32)


def join_batches(batches: Sequence[Batch]) -> Batch:
    """One batch for several graphs side by side."""
    if len(batches) == 1:
        return batches[0]
    layers, messages, options = [], [], []
    nodes, states = 0, np.zeros(len(batches[0].layers), np.int32)
    for batch in batches:
        layers.append([(layer.nodes + nodes, layer.shares) for layer in batch.layers])
        messages.append([*map(_shifted, batch.messages, states[:-1], states[1:])])
        options.append(batch.options._replace(configs=batch.options.configs + states[0]))
        nodes += len(batch.nodes.opcodes)
        states += [len(layer.nodes) for layer in batch.layers]
    return Batch(
        NodeFeatures(*_stack([batch.nodes for batch in batches])),
        OptionFeatures(*_stack(options)),
        tuple(States(*_stack(group)) for group in zip(*layers, strict=True)),
        tuple(Messages._make([*_stack(group), (), None]) for group in zip(*messages, strict=True)),
    )


def _shifted(sent: Messages, before: int, own: int) -> tuple[AnyArray, ...]:
    return sent.parents + before, sent.senders + 2 * before, sent.receivers + own, sent.weights


def _stack(groups: Sequence[Sequence[AnyArray]]) -> list[AnyArray]:
    return [np.concatenate(arrays) for arrays in zip(*groups, strict=True)]


def _messages(index: StateIndex, earlier: int, nodes: AnyArray, examples: AnyArray) -> Messages:
    firsts = starts_of(index.counts[earlier])
    rows = index.scopes[earlier] * len(index.configs)

    # All configs of a state agree on what its neighbours were, so one example tells.
    def earlier_state(node: AnyArray, config: AnyArray) -> AnyArray:
        return firsts[node] + index.numbers.take(rows[node] + config)

    links = index.graph.links
    receivers, link = expand(links.starts[nodes], np.diff(links.starts)[nodes])
    senders = earlier_state(links.neighbours[link], examples[receivers])
    return Messages(
        parents=earlier_state(nodes, examples).astype(np.int32),
        senders=(2 * senders + links.directions[link]).astype(np.int32),
        receivers=receivers.astype(np.int32),
        weights=links.weights[link],
    )


class Sizes(NamedTuple):
    nodes: int
    states: tuple[int, ...]
    messages: tuple[int, ...]


def sizes_of(batch: Batch) -> Sizes:
    states = tuple(len(layer.nodes) for layer in batch.layers)
    return Sizes(len(batch.nodes.opcodes), states, tuple(len(m.senders) for m in batch.messages))


def bucket_sizes(needed: Sizes) -> Sizes:
    """Sizes that hold these. Small ones follow the largest, so that few combinations occur."""
    return _coarse_sizes(needed) or _fine_sizes(needed)


def _coarse_sizes(needed: Sizes) -> Sizes | None:
    """A small batch, such as a segment's, takes far longer to compile than to run with padding."""
    for last in _COARSE_STATES:
        # The layers of a dense batch are alike, and must stay so.
        earlier = last if len(set(needed.states)) == 1 else max(last // 2, _FEWEST_STATES)
        states = (*[earlier] * len(needed.messages), last)
        messages = tuple(4 * size for size in states[1:])
        if np.less_equal(needed.states + needed.messages, states + messages).all():
            return Sizes(power_of_two(max(needed.nodes, _FEWEST_STATES // 2)), states, messages)
    return None


def _fine_sizes(needed: Sizes) -> Sizes:
    largest = bucket(max(needed.states[-1], _FEWEST_STATES))
    states = [bucket(max(count, largest // 4, _FEWEST_STATES)) for count in needed.states]
    # A state of a pruned graph receives 2 to 2.6 messages, so one ratio serves nearly all batches.
    usual = [size * 11 // 4 for size in states[1:]]
    messages = [
        size * power_of_two(-(-count // size))
        for size, count in zip(usual, needed.messages, strict=True)
    ]
    nodes = power_of_two(max(needed.nodes, states[0] // 3))
    return Sizes(nodes, tuple(states), tuple(messages))


def pad_batch(batch: Batch, sizes: Sizes) -> Batch:
    ends = sizes.states[:-1], sizes.states[1:]
    messages = map(pad_messages, batch.messages, sizes.messages, *ends)
    return _padded_states(batch, sizes)._replace(messages=tuple(messages))


def pad_to_score(batch: Batch, sizes: Sizes) -> Batch:
    """As `pad_batch`, but with each state's first messages in a table. Few then stay in the lists.

    On a CPU, gathering them is three times as fast as scattering them, though its gradient is not.
    """
    messages = []
    for sent, before, own in zip(batch.messages, sizes.states[:-1], sizes.states[1:], strict=True):
        counts = np.bincount(sent.receivers, minlength=len(sent.parents))
        starts, firsts = starts_of(counts)[:-1], []
        senders, weights = np.pad(sent.senders, (0, 1)), np.pad(sent.weights, (0, 1))
        for place in range(_FIRST_MESSAGES):
            picked = pad_rows(np.where(counts > place, starts + place, -1), own, -1)
            firsts.append((senders.take(picked).astype(np.int32), weights.take(picked)))
        _, rest = expand(starts + _FIRST_MESSAGES, np.maximum(counts - _FIRST_MESSAGES, 0))
        listed = Messages(sent.parents, senders[rest], sent.receivers[rest], weights[rest])
        usual = own // 8 + 1
        # In steps of four, since hubs are rare and each size is a compilation.
        size = usual * power_of_two(math.isqrt(max(len(rest) - 1, 0) // usual) + 1) ** 2
        messages.append(pad_messages(listed, size, before, own)._replace(firsts=tuple(firsts)))
    return _padded_states(batch, sizes)._replace(messages=tuple(messages))


def _padded_states(batch: Batch, sizes: Sizes) -> Batch:
    return Batch(
        NodeFeatures(*(pad_rows(array, sizes.nodes) for array in batch.nodes)),
        OptionFeatures(*(pad_rows(array, sizes.states[0]) for array in batch.options)),
        tuple(
            States(pad_rows(layer.nodes, size, sizes.nodes), pad_rows(layer.shares, size))
            for layer, size in zip(batch.layers, sizes.states, strict=True)
        ),
        batch.messages,
    )
