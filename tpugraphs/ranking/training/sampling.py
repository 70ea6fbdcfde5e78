"""Decides what each training step sees: which graphs and configs, how many fit, and their arrays.

A step ranks several *lists*, each of which is some configs of one graph. The lists in the same
position of all steps make a *stream*. A large graph is cut into segments, as in Graph Segment
Training. A step encodes a few *fresh* segments with gradients, and takes the outputs of the other,
*stale* ones from the history table.
"""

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

SHORTEST_LIST = 4  # A list is never shortened to fewer configs. Its graph is cut instead.
_LARGEST_KEPT_SHARE = 0.8  # Each try at shortening a list keeps at most this, so that few are made.
_USUAL_LINKS_PER_NODE = 3  # The dataset's graphs have about 1.6 edges a node, of two links each.
_NODE_IDS_PER_STREAM = 1 << 20  # Streams start this far apart, so that their dropout differs.

# These tags go into seeds, so that draws for different purposes are independent. The first three
# follow the run's seed. The last follows a list's seed, to which `history.draw` adds 0 or 1.
_GRAPH_ORDER_TAG = 0
_ENCODER_TAG = 1
_HEAD_TAG = 2
_POOL_TAG = 2

_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One list of a step.

    Attributes:
        key: names the list's stream, graph and pool in the history table.
        pool: the configs to rank, and their times.
        signs: the search signs that the network may read.
        segments: all segments of the graph.
        draw: which segments are fresh, and which are stale.
    """

    key: PoolKey
    pool: ConfigList
    signs: Signs
    segments: tuple[PreparedGraph, ...]
    draw: Draw


class Lists(NamedTuple):
    """One device's lists of configs as arrays.

    Attributes:
        batch: the fresh segments of all the lists.
        last_states: `[nodes, configs]`, each node's state in the batch's last layer.
        slots: `[nodes]`, each node's segment, as an index into the flattened `fresh_weights`. That
            of padding is out of range.
        node_ids: `[nodes]`, which seed the dropout. They are the same on whichever device.
        fresh_weights: `[lists, fresh segments]`, how many times each fresh segment counts.
        stale: `[lists, configs, outputs]`, the sum of the stale segments.
        targets: `[lists, configs]`, the log of each runtime over the least of its list.
        where: `[lists, configs]`, False for padding.
    """

    batch: Batch
    last_states: AnyArray
    slots: AnyArray
    node_ids: AnyArray
    fresh_weights: AnyArray
    stale: AnyArray
    targets: AnyArray
    where: AnyArray


@dataclass
class Sampler:
    """Draws the lists of each step from the step's number alone, so a run can resume anywhere."""

    records: RecordCache
    recipe: Recipe
    segmentation: Segmentation | None
    seed: int
    _has_warned_of_cutting: bool = False

    def sample(self, stream: int, step: int) -> Sample:
        """Returns the list that a stream has in this step."""
        recipe = self.recipe
        graph_count = len(self.records)
        streams = recipe.training.graphs_per_step
        graph_index, visit = graph_at(graph_count, streams, stream, self.seed, step)
        visits_in_run = recipe.training.steps * min(streams / graph_count, 1)
        measured = self.records[graph_index]
        segments = self._segments(measured.record)

        if recipe.tunes_head(step):
            list_seed = [self.seed, _HEAD_TAG, stream, graph_index]
            drawn = draw_for_head(recipe.segments, len(segments), visit, visits_in_run)
        else:
            list_seed = [self.seed, _ENCODER_TAG, stream, graph_index]
            drawn = draw(recipe.segments, len(segments), visit, visits_in_run, list_seed)
        pool_seed = (*list_seed, _POOL_TAG, drawn.pool)
        pool, uniform = measured.pool(recipe.training.configs_per_graph, pool_seed)

        if recipe.model.search_signs:
            signs = measured.signs(recipe.inputs.feature_version)
        else:
            signs = no_signs(pool.configs)
        if uniform < recipe.training.sign_dropout:
            signs = signs.silenced()
        return Sample(PoolKey(stream, graph_index, drawn.pool), pool, signs, segments, drawn)

    def _segments(self, record: Record) -> tuple[PreparedGraph, ...]:
        """Returns the record's segments, and warns the first time that a graph is cut unasked."""
        graph = cut(record.graph, self.recipe.inputs, self.segmentation)
        would_warn = self.recipe.segments.when == "auto" and not self._has_warned_of_cutting
        if would_warn and self.segmentation and len(graph.whole) > self.segmentation.above:
            self._has_warned_of_cutting = True
            _log.warning(
                f"{name_of(record)} has {len(graph.whole):,} nodes to train on, and "
                f"training.memory_mib has room for {self.segmentation.above:,}. All graphs that "
                f"large are cut into segments of up to {self.segmentation.nodes:,} nodes."
            )
        return graph.segments


def graph_at(graphs: int, streams: int, stream: int, seed: int, step: int) -> tuple[int, int]:
    """Returns the stream's graph at this step, and how often the stream has had it before.

    The graphs are listed in order, each `streams` times. Each stream takes a stretch of that list,
    and shuffles it anew for each cycle of `graphs` steps. So all graphs come equally often in a
    cycle.
    """
    cycle, position = divmod(step, graphs)
    order = _graph_order(graphs, streams, stream, seed, cycle)
    is_this_graph = order == order[position]
    earlier_visits = cycle * is_this_graph.sum() + is_this_graph[:position].sum()
    return int(order[position]), int(earlier_visits)


@lru_cache(maxsize=256)
def _graph_order(graphs: int, streams: int, stream: int, seed: int, cycle: int) -> AnyArray:
    """Returns `[graphs]`, the stream's graph at each step of a cycle."""
    rng = np.random.default_rng([seed, _GRAPH_ORDER_TAG, stream, cycle])
    positions_in_list = stream * graphs + rng.permutation(graphs)
    return positions_in_list // streams


def step_bytes(network: PureNetwork, sizes: Sizes, configs: int) -> int:
    """Estimates a step's working memory for one list.

    The factors come from XLA's own account of the memory of compiled steps.
    """
    model = network.settings
    states = sum(sizes.states)
    messages = sum(sizes.messages)
    if network.reach is None:  # The batch holds one round, which stands for all.
        states = sizes.states[0] * (model.layers + 1)
        messages *= model.layers
    rows_per_state = 18 if model.attention else 10
    activation_bytes = 4 * model.width * (rows_per_state * states + messages)  # They are float32.
    pairwise_loss_bytes = 6 * configs**2
    output_bytes = 6 * configs * sizes.nodes * network.outputs
    return model.members * (activation_bytes + pairwise_loss_bytes) + output_bytes


def segmentation_for(recipe: Recipe, earlier: Segmentation | None = None) -> Segmentation | None:
    """Returns which graphs to cut and how, or None if none is cut.

    With `segments.when = "auto"`, a graph is cut if even the shortest list might not fit in memory.
    A model that is trained further then keeps its `earlier` segmentation, unless the memory calls
    for cutting smaller graphs too.
    """
    settings = recipe.segments
    if settings.when == "never" or not recipe.network.takes_segments:
        return None
    most_uncut_nodes = settings.nodes
    if settings.when == "auto":
        most_uncut_nodes = _most_nodes_that_fit(recipe)
        if earlier and earlier.above <= most_uncut_nodes:
            return earlier
    return Segmentation(
        above=most_uncut_nodes,
        nodes=min(settings.nodes, most_uncut_nodes),
        partition=settings.partition,
    )


def _most_nodes_that_fit(recipe: Recipe) -> int:
    """Returns the size of graph whose shortest list fits, even if its configs share no state."""
    network = recipe.network
    states = (SHORTEST_LIST,) * (network.rounds + 1)
    messages = (SHORTEST_LIST * _USUAL_LINKS_PER_NODE,) * network.rounds
    bytes_per_node = step_bytes(network, Sizes(1, states, messages), SHORTEST_LIST)
    return max(1, int(_budget_bytes(recipe) // bytes_per_node))


def fitting_states(
    segments: Sequence[PreparedGraph], configs: Configs, recipe: Recipe, find_states: StateFinder
) -> list[StateIndex]:
    """Returns each segment's states, for as many of the first configs as fit in memory."""
    network = recipe.network
    budget_bytes = _budget_bytes(recipe)
    while True:
        by_segment = [find_states(segment, configs, network.rounds) for segment in segments]
        needed_bytes = step_bytes(network, bucket_sizes(_joint_sizes(by_segment)), len(configs))
        if needed_bytes <= budget_bytes or len(configs) <= SHORTEST_LIST:
            return by_segment
        kept_share = min(budget_bytes / needed_bytes, _LARGEST_KEPT_SHARE)
        configs = configs[: max(int(len(configs) * kept_share), SHORTEST_LIST)]


def _budget_bytes(recipe: Recipe) -> float:
    return float(recipe.training.memory_mib) * 2**20


def _joint_sizes(by_segment: Sequence[StateIndex]) -> Sizes:
    """Returns the sizes of a batch that holds all these segments."""
    state_counts = np.hstack([states.counts for states in by_segment])  # [layers, nodes]
    link_counts = np.concatenate([np.diff(states.graph.links.starts) for states in by_segment])
    states_per_layer = state_counts.sum(axis=1).tolist()
    messages_per_round = (state_counts[1:] @ link_counts).tolist()
    return Sizes(len(link_counts), tuple(states_per_layer), tuple(messages_per_round))


def build_lists(
    samples: Sequence[Sample], recipe: Recipe, find_states: StateFinder = shared_states
) -> Lists:
    """Builds the arrays of one device's lists. Each list is its own context for attention.

    The caller has yet to fill in `stale`, which needs the history table, and to pad the arrays.
    """
    if recipe.network.reach is None:
        find_states = dense_states
    list_length = recipe.training.configs_per_graph
    slots_per_list = recipe.segments.per_step
    targets = np.zeros((len(samples), list_length), np.float32)
    where = np.zeros((len(samples), list_length), bool)
    fresh_weights = np.zeros((len(samples), slots_per_list), np.float32)
    batches = []
    last_state_blocks = []
    slots = []
    node_ids = []
    first_state = 0  # Where the next segment's states start in the last layer of the joined batch.

    for row, sample in enumerate(samples):
        fresh_segments = _fresh_segments(sample)
        by_segment = fitting_states(fresh_segments, sample.pool.configs, recipe, find_states)
        for slot, states in enumerate(by_segment, start=row * slots_per_list):
            batch = build_batch(states, sample.signs)
            padded_states = pad_rows(last_states(states).T, list_length).T  # [nodes, configs]
            batches.append(batch)
            last_state_blocks.append(padded_states + first_state)
            slots.append(np.full(len(states.graph), slot, np.int32))
            first_state += len(batch.layers[-1].nodes)
        fresh_weights[row] = sample.draw.fresh_weight
        node_count = sum(len(segment) for segment in fresh_segments)
        node_ids.append(sample.key.stream * _NODE_IDS_PER_STREAM + np.arange(node_count))

        # Times may differ only in their fifth digit, so their ratios are taken here, in 64 bits.
        config_count = len(by_segment[0].configs)
        times = sample.pool.targets[:config_count]
        targets[row, :config_count] = np.log(times / times.min())
        where[row, :config_count] = True

    return Lists(
        batch=join_batches(batches),
        last_states=np.concatenate(last_state_blocks),
        slots=np.concatenate(slots),
        node_ids=np.concatenate(node_ids).astype(np.uint32),
        fresh_weights=fresh_weights,
        stale=np.zeros((len(samples), list_length, recipe.network.outputs), np.float32),
        targets=targets,
        where=where,
    )


def _fresh_segments(sample: Sample) -> list[PreparedGraph]:
    if not sample.draw.fresh:
        # While the head is tuned nothing is fresh, and a segment without nodes stands in.
        return [sample.segments[0].part(slice(0, 0))]
    return [sample.segments[index] for index in sample.draw.fresh]


def pad_lists(lists: Lists, sizes: Sizes) -> Lists:
    """Pads the batch, and the arrays that have a row for each of its nodes, to these sizes."""
    return lists._replace(
        batch=pad_batch(lists.batch, sizes),
        last_states=pad_rows(lists.last_states, sizes.nodes),
        slots=pad_rows(lists.slots, sizes.nodes, lists.fresh_weights.size),
        node_ids=pad_rows(lists.node_ids, sizes.nodes),
    )
