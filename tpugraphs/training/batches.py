"""The input of each training step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import Configs
from tpugraphs.inputs.features import option_shares
from tpugraphs.inputs.padding import bucket_sizes, pad_plan, pad_rows
from tpugraphs.inputs.plan import Plan, build_plan, join_plans, readout
from tpugraphs.inputs.prepared import PreparedGraph, prepare
from tpugraphs.inputs.states import StateFinder, States, shared_states
from tpugraphs.training.examples import Example, Pools
from tpugraphs.training.recipe import Recipe

_SHORTEST_LIST = 8


class Batch(NamedTuple):
    """One list of configs for each of several graphs, in one padded plan."""

    plan: Plan
    readout: AnyArray  # [nodes, configs]: last-layer states
    graphs: AnyArray  # [nodes]: the list that each node counts towards; out of range for padding
    ranks: AnyArray  # [graphs, configs], equal for equal targets
    log_ratios: AnyArray  # [graphs, configs]: log(target / the list's least)
    where: AnyArray  # [graphs, configs]: False for padding


def draw_lists(pools: Pools, recipe: Recipe, seed: int, step: int) -> list[Example]:
    """The lists of one step. Each graph comes once an epoch; nothing depends on earlier steps."""
    settings = recipe.training
    epochs, places = np.divmod(
        step * settings.graphs_per_step + np.arange(settings.graphs_per_step), len(pools)
    )
    orders = {
        epoch: np.random.default_rng([seed, 0, epoch]).permutation(len(pools))
        for epoch in set(epochs)
    }
    rng = np.random.default_rng([seed, 1, step])
    return [
        pools[orders[epoch][place]].sample(settings.configs_per_graph, rng)
        for epoch, place in zip(epochs, places, strict=True)
    ]


def build_batch(
    lists: Sequence[Example], recipe: Recipe, find_states: StateFinder = shared_states
) -> Batch:
    """Each list is its own context."""
    shape = (len(lists), recipe.training.configs_per_graph)
    ranks, log_ratios = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    where = np.zeros(shape, bool)
    plans, readouts, first_state = [], [], 0
    for row, (_, graph, configs, all_targets) in enumerate(lists):
        states = _bounded_states(prepare(graph, recipe.inputs), configs, recipe, find_states)
        configs, targets = states.configs, all_targets[: len(states.configs)]
        plans.append(build_plan(states, option_shares(configs)))
        readouts.append(pad_rows(readout(states).T, shape[1]).T + first_state)
        first_state += len(plans[-1].layers[-1].nodes)

        # Times differ in their fifth digit, so they are compared here, in 64 bits.
        ranks[row, : len(configs)] = np.unique(targets, return_inverse=True)[1]
        log_ratios[row, : len(configs)] = np.log(targets / targets.min())
        where[row, : len(configs)] = True

    plan = join_plans(plans)
    sizes = bucket_sizes(plan)
    graphs = np.repeat(np.arange(len(lists), dtype=np.int32), [len(r) for r in readouts])
    return Batch(
        pad_plan(plan, sizes),
        pad_rows(np.concatenate(readouts), sizes.nodes),
        pad_rows(graphs, sizes.nodes, len(lists)),
        ranks,
        log_ratios,
        where,
    )


def _bounded_states(
    graph: PreparedGraph, configs: Configs, recipe: Recipe, find_states: StateFinder
) -> States:
    """A step's memory follows its states, so a list that shares too little is shortened."""
    limit = recipe.training.states_per_graph
    while True:
        states = find_states(graph, configs, recipe.model.layers)
        count = int(states.counts[-1].sum())
        if count <= limit or len(configs) <= _SHORTEST_LIST:
            return states
        configs = configs[: max(int(len(configs) * min(limit / count, 0.8)), _SHORTEST_LIST)]
