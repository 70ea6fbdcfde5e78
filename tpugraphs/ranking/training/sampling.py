"""What each training step sees: which graphs and configs, how many fit, and their arrays."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray, pad_rows
from tpugraphs.data.configs import Configs
from tpugraphs.data.record import Record, name_of
from tpugraphs.ranking.features.search import Signs, no_signs
from tpugraphs.ranking.features.settings import Segmentation
from tpugraphs.ranking.models.network import PureNetwork
from tpugraphs.ranking.sharing.batch import (
    Batch,
    Sizes,
    bucket_sizes,
    build_batch,
    join_batches,
    last_states,
    pad_batch,
)
from tpugraphs.ranking.sharing.graph import PreparedGraph
from tpugraphs.ranking.sharing.segments import cut
from tpugraphs.ranking.sharing.states import StateFinder, StateIndex, dense_states, shared_states
from tpugraphs.ranking.training.recipe import Recipe
from tpugraphs.ranking.training.records import ConfigList, RecordCache
from tpugraphs.segment.history import Draw, PoolKey, draw, draw_for_head

SHORTEST_LIST = 4
_USUAL_LINKS = 3  # For each node: the dataset's graphs have about 1.6 edges a node.
_IDS_PER_STREAM = 1 << 20
_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One list of a step. The lists in the same place of all steps make a *stream*."""

    key: PoolKey
    pool: ConfigList
    signs: Signs
    segments: tuple[PreparedGraph, ...]
    draw: Draw


class Lists(NamedTuple):
    """One device's lists of configs, with their fresh segments in one batch."""

    batch: Batch
    last_states: AnyArray  # [nodes, configs]
    slots: AnyArray  # [nodes]: a place in `fresh_weights`, flattened; out of range for padding
    node_ids: AnyArray  # [nodes]: the same on whichever device, to seed the dropout
    fresh_weights: AnyArray  # [lists, fresh segments]
    stale: AnyArray  # [lists, configs, outputs]: the sum of the stale segments
    targets: AnyArray  # [lists, configs]: log(runtime / the list's least)
    where: AnyArray  # [lists, configs]: False for padding


@dataclass
class Sampler:
    """A step's number alone decides what it sees, so a run can resume anywhere."""

    records: RecordCache
    recipe: Recipe
    segmentation: Segmentation | None
    seed: int
    _has_told_of_cutting: bool = False

    def sample(self, stream: int, step: int) -> Sample:
        recipe = self.recipe
        streams, settings = recipe.training.graphs_per_step, recipe.segments
        graph, earlier = graph_at(len(self.records), streams, stream, self.seed, step)
        measured = self.records[graph]
        segments = self._segments(measured.record)
        visits = recipe.training.steps * min(streams / len(self.records), 1)
        for_head = recipe.tunes_head(step)
        seed = [self.seed, 2 if for_head else 1, stream, graph]
        if for_head:
            drawn = draw_for_head(settings, len(segments), earlier, visits)
        else:
            drawn = draw(settings, len(segments), earlier, visits, seed)
        pool, luck = measured.pool(recipe.training.configs_per_graph, (*seed, 2, drawn.pool))
        signs = no_signs(pool.configs)
        if recipe.model.search_signs:
            signs = measured.signs(recipe.inputs.feature_version)
        if luck < recipe.training.sign_dropout:
            signs = signs.silenced()
        return Sample(PoolKey(stream, graph, drawn.pool), pool, signs, segments, drawn)

    def _segments(self, record: Record) -> tuple[PreparedGraph, ...]:
        graph = cut(record.graph, self.recipe.inputs, self.segmentation)
        unasked = self.recipe.segments.when == "auto" and not self._has_told_of_cutting
        if unasked and self.segmentation and len(graph.whole) > self.segmentation.above:
            self._has_told_of_cutting = True
            _log.warning(
                f"{name_of(record)} has {len(graph.whole):,} nodes to train on, and "
                f"training.memory_mib has room for {self.segmentation.above:,}. All graphs that "
                f"large are cut into segments of up to {self.segmentation.nodes:,} nodes."
            )
        return graph.segments


def graph_at(graphs: int, streams: int, stream: int, seed: int, step: int) -> tuple[int, int]:
    """The stream's graph at this step, and how often the stream has had it before.

    The graphs are listed in order, each `streams` times, and each stream takes a stretch. So in
    every `graphs` steps, all graphs come equally often.
    """
    cycle, place = divmod(step, graphs)
    order = _cycle(graphs, streams, stream, seed, cycle)
    same = order == order[place]
    return int(order[place]), int(cycle * same.sum() + same[:place].sum())


@lru_cache(maxsize=256)
def _cycle(graphs: int, streams: int, stream: int, seed: int, cycle: int) -> AnyArray:
    places = stream * graphs + np.random.default_rng([seed, 0, stream, cycle]).permutation(graphs)
    return places // streams


def step_bytes(network: PureNetwork, sizes: Sizes, configs: int) -> int:
    """A step's working memory. The factors come from XLA's own account of compiled steps."""
    model, states, messages = network.settings, sum(sizes.states), sum(sizes.messages)
    if network.reach is None:  # The batch holds one round, which stands for all.
        states, messages = sizes.states[0] * (model.layers + 1), messages * model.layers
    rows = (18 if model.attention else 10) * states + messages
    each = 4 * model.width * rows + 6 * configs**2
    return model.members * each + 6 * configs * sizes.nodes * network.outputs


def segmentation_for(recipe: Recipe, earlier: Segmentation | None = None) -> Segmentation | None:
    """With "auto", a graph is cut if even the shortest list might not fit.

    A model that is trained further then also goes on cutting the graphs that it cut `earlier`.
    """
    settings, network, layers = recipe.segments, recipe.network, recipe.network.rounds
    if settings.when == "never" or not network.takes_segments:
        return None
    above = settings.nodes
    if settings.when == "auto":
        node = Sizes(1, (SHORTEST_LIST,) * (layers + 1), (SHORTEST_LIST * _USUAL_LINKS,) * layers)
        above = max(1, int(_budget(recipe) // step_bytes(network, node, SHORTEST_LIST)))
        if earlier and earlier.above <= above:
            return earlier
    return Segmentation(above=above, nodes=min(settings.nodes, above), partition=settings.partition)


def fitting_states(
    segments: Sequence[PreparedGraph], configs: Configs, recipe: Recipe, find_states: StateFinder
) -> list[StateIndex]:
    """Each segment's states, for as many of the first configs as fit in the memory budget."""
    while True:
        found = [find_states(segment, configs, recipe.network.rounds) for segment in segments]
        needed = step_bytes(recipe.network, bucket_sizes(_sizes(found)), len(configs))
        if needed <= _budget(recipe) or len(configs) <= SHORTEST_LIST:
            return found
        share = min(_budget(recipe) / needed, 0.8)
        configs = configs[: max(int(len(configs) * share), SHORTEST_LIST)]


def _budget(recipe: Recipe) -> float:
    return recipe.training.memory_mib * 2**20


def _sizes(found: Sequence[StateIndex]) -> Sizes:
    counts = np.hstack([states.counts for states in found])
    links = np.concatenate([np.diff(states.graph.links.starts) for states in found])
    states, messages = counts.sum(axis=1).tolist(), (counts[1:] @ links).tolist()
    return Sizes(len(links), tuple(states), tuple(messages))


def build_lists(
    samples: Sequence[Sample], recipe: Recipe, find_states: StateFinder = shared_states
) -> Lists:
    """Each list is its own context for attention. Padding and `stale` come later."""
    find_states = dense_states if recipe.network.reach is None else find_states
    shape = (len(samples), recipe.training.configs_per_graph)
    targets, where = np.zeros(shape, np.float32), np.zeros(shape, bool)
    fresh_weights = np.zeros((len(samples), recipe.segments.per_step), np.float32)
    batches, lasts, slots, node_ids, first_state = [], [], [], [], 0
    for row, (key, pool, signs, segments, drawn) in enumerate(samples):
        # While the head is tuned nothing is fresh, and a batch without nodes stands in.
        fresh = [segments[index] for index in drawn.fresh] or [segments[0].part(slice(0, 0))]
        found = fitting_states(fresh, pool.configs, recipe, find_states)
        for place, states in enumerate(found):
            batches.append(build_batch(states, signs))
            lasts.append(pad_rows(last_states(states).T, shape[1]).T + first_state)
            slots.append(np.full(len(states.graph), row * fresh_weights.shape[1] + place, np.int32))
            first_state += len(batches[-1].layers[-1].nodes)
        fresh_weights[row] = drawn.fresh_weight
        node_ids.append(key.stream * _IDS_PER_STREAM + np.arange(sum(map(len, fresh))))

        # Times differ in their fifth digit, so they are compared here, in 64 bits.
        times = pool.targets[: len(found[0].configs)]
        targets[row, : len(times)] = np.log(times / times.min())
        where[row, : len(times)] = True

    return Lists(
        batch=join_batches(batches),
        last_states=np.concatenate(lasts),
        slots=np.concatenate(slots),
        node_ids=np.concatenate(node_ids).astype(np.uint32),
        fresh_weights=fresh_weights,
        stale=np.zeros((*shape, recipe.network.outputs), np.float32),
        targets=targets,
        where=where,
    )


def pad_lists(lists: Lists, sizes: Sizes) -> Lists:
    return lists._replace(
        batch=pad_batch(lists.batch, sizes),
        last_states=pad_rows(lists.last_states, sizes.nodes),
        slots=pad_rows(lists.slots, sizes.nodes, lists.fresh_weights.size),
        node_ids=pad_rows(lists.node_ids, sizes.nodes),
    )
