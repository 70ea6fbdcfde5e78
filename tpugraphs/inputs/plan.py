"""The flat arrays on which the network runs once per state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray, expand, starts_of
from tpugraphs.data.configs import option_table
from tpugraphs.inputs.features import NodeFeatures, OptionFeatures, option_features
from tpugraphs.inputs.search import Signs
from tpugraphs.inputs.states import States


class Layer(NamedTuple):
    """The states of one layer, node by node."""

    nodes: AnyArray  # [states]
    shares: AnyArray  # [states]: the share of the configs that are in each


class Messages(NamedTuple):
    """What each state of a layer hears from the layer before, in the order of the receivers."""

    parents: AnyArray  # [states]: the same node's earlier state
    senders: AnyArray  # [messages]: 2 * the neighbour's earlier state + the link's direction
    receivers: AnyArray  # [messages]
    weights: AnyArray  # [messages]
    # For scoring, each state's first few messages are taken out of those lists: see `pad_to_score`.
    firsts: tuple[tuple[AnyArray, AnyArray], ...] = ()  # Each: senders and weights, both [states].


class Plan(NamedTuple):
    nodes: NodeFeatures
    options: OptionFeatures  # For the states of layer 0.
    layers: tuple[Layer, ...]
    messages: tuple[Messages, ...]  # Into layers 1 and up.


def build_plan(states: States, signs: Signs) -> Plan:
    """`signs` has the context's values for each row of the configs' option table."""
    layers, examples = [], []
    for scopes, counts in zip(states.scopes, states.counts, strict=True):
        nodes, entries = expand(states.starts[scopes], counts)
        shares = states.sizes[entries] / len(states.configs)
        layers.append(Layer(nodes.astype(np.int32), shares.astype(np.float32)))
        examples.append(states.examples[entries])

    columns = states.graph.columns[layers[0].nodes]
    table, present = option_table(states.configs), np.flatnonzero(columns >= 0)
    rows, own = np.full(len(columns), -1), columns[present]
    rows[present] = table.starts[own] + states.configs.choices[examples[0][present], own]
    return Plan(
        states.graph.features,
        option_features(table, rows, examples[0], signs, states.graph.tensors),
        tuple(layers),
        tuple(
            _messages(states, earlier, layers[earlier + 1].nodes, examples[earlier + 1])
            for earlier in range(len(layers) - 1)
        ),
    )


def readout(states: States) -> AnyArray:
    """`[nodes, configs]`: the last layer's state, whose cost counts towards the config's score."""
    firsts = starts_of(states.counts[-1])[:-1, None]
    return np.add(firsts, states.numbers[states.scopes[-1]], dtype=np.int32)


def join_plans(plans: Sequence[Plan]) -> Plan:
    """One plan for several graphs side by side."""
    if len(plans) == 1:
        return plans[0]
    layers, messages, options = [], [], []
    nodes, states = 0, np.zeros(len(plans[0].layers), np.int32)
    for plan in plans:
        layers.append([Layer(layer.nodes + nodes, layer.shares) for layer in plan.layers])
        messages.append(
            [
                (m.parents + before, m.senders + 2 * before, m.receivers + own, m.weights)
                for m, before, own in zip(plan.messages, states[:-1], states[1:], strict=True)
            ]
        )
        options.append(plan.options._replace(configs=plan.options.configs + states[0]))
        nodes += len(plan.nodes.opcodes)
        states += [len(layer.nodes) for layer in plan.layers]
    return Plan(
        NodeFeatures(*_stack([plan.nodes for plan in plans])),
        OptionFeatures(*_stack(options)),
        tuple(Layer(*_stack(group)) for group in zip(*layers, strict=True)),
        tuple(Messages._make([*_stack(group), ()]) for group in zip(*messages, strict=True)),
    )


def _stack(groups: Sequence[Sequence[AnyArray]]) -> list[AnyArray]:
    return [np.concatenate(arrays) for arrays in zip(*groups, strict=True)]


def _messages(states: States, earlier: int, nodes: AnyArray, examples: AnyArray) -> Messages:
    firsts = starts_of(states.counts[earlier])
    rows = states.scopes[earlier] * len(states.configs)

    # All configs of a state agree on what its neighbours were, so one example tells.
    def earlier_state(node: AnyArray, config: AnyArray) -> AnyArray:
        return firsts[node] + states.numbers.take(rows[node] + config)

    links = states.graph.links
    receivers, link = expand(links.starts[nodes], np.diff(links.starts)[nodes])
    senders = earlier_state(links.neighbours[link], examples[receivers])
    return Messages(
        parents=earlier_state(nodes, examples).astype(np.int32),
        senders=(2 * senders + links.directions[link]).astype(np.int32),
        receivers=receivers.astype(np.int32),
        weights=links.weights[link],
    )
