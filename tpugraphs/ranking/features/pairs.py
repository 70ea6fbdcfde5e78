"""Finds pairs of tensors between which the compiler must copy if their layouts differ.

A config chooses layouts for up to three *configurable tensors* at each configurable node: its
`OUTPUT`, its `INPUT` (operand 0) and its `KERNEL` (operand 1, as in a convolution's kernel).
Elementwise operations and transposes pass a layout on from operand to result. Two configurable
tensors that only such operations separate form a *pair*, of which they are the *ends*. The ends can
be many operations apart: further than message passing reaches, and by a path outside the pruned
graph.

There are two sorts of pair. A *flow* joins a configurable node's operand to an earlier configurable
output that it is computed from, through up to 16 operations. The search for an operand's flows
stops once it has found eight or more. A *chain* joins any two tensors that are nearest to each
other along layout-passing operations, whichever way the data goes. `find_chains` defines "nearest".

A tensor is numbered `3 * column + position`. The column is the index of its node among the
configurable nodes, and the position is `OUTPUT`, `INPUT` or `KERNEL`.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray, expand, starts_of
from tpugraphs.data import schema
from tpugraphs.data.graph import Graph
from tpugraphs.data.schema import OPCODE_IDS, opcode_ids
from tpugraphs.ranking.features.physics import log_share
from tpugraphs.ranking.features.tensors import OUTPUT, TENSORS_PER_NODE, Tensors, shapes_of

# The columns of `pair_features`, which has a row for each end of each pair.
SIDE = 0  # This is 1 for a first end, and 2 for a second end.
POSITION = 1  # Which of its node's three tensors the end is.
RANK = 2  # The rank of that tensor.
OUTPUT_RANK = 3  # The rank of its node's output.
SHARE = 4  # The bytes of the smaller end, as a share of those of all configurable tensors.
AXES = slice(5, 11)  # For each axis of this end, the matching axis of the second end.
LEARNED = slice(11, None)  # The columns that a network's weights read.
PATH = slice(11, 25)  # Those of the learned columns that say what lies between the ends.
# After the path, each of the two ends has its share of the bytes, the number of pairs that it is
# in, and a one-hot position.
PAIR_COLUMNS = PATH.stop + 2 * (2 + TENSORS_PER_NODE)

# So many columns of `PATH` code the length. All lengths from 10 up look alike.
_LENGTH_COLUMNS = 11
_LONGEST_FLOW_OPS = 16  # The most operations between the two ends of a flow.
_MOST_PRODUCERS = 8  # An operand's search ends at so many flows. A residual stream has hundreds.
_SAME_AXES = np.arange(schema.AXIS_SLOTS, dtype=np.int8)

# These opcodes keep the axes, though they change the sizes.
_RESIZING_OPCODES = opcode_ids(
    "concatenate pad slice dynamic-slice dynamic-update-slice reduce-window select-and-scatter"
)
# These opcodes pass no layout on, even if their operand has the shape of their output.
_BARRIER_OPCODES = opcode_ids("convolution dot reshape copy broadcast")


class Pairs(NamedTuple):
    """Pairs of configurable tensors that are joined by layout-passing operations.

    Attributes:
        ends: `[pairs, 2]`, the numbers of the two tensors.
        axes: `[pairs, 6]`: for each axis of the first tensor, the matching axis of the second.
        lengths: `[pairs]`, how many operations lie between the two.
        flows: `[pairs]`, whether the second is computed from the first.
    """

    ends: AnyArray
    axes: AnyArray
    lengths: AnyArray
    flows: AnyArray

    def at(self, indices: AnyArray) -> "Pairs":
        """Returns the pairs with these indices."""
        return Pairs(*(array[indices] for array in self))


class _Links(NamedTuple):
    """Directed links between nodes that share a layout.

    Attributes:
        sources: `[links]` nodes.
        targets: `[links]` nodes.
        axes: `[links, 6]`: for each axis of the target, the matching axis of the source.
    """

    sources: AnyArray
    targets: AnyArray
    axes: AnyArray


class _Regions(NamedTuple):
    """The nearest configurable tensor of each node, which is called its owner.

    Attributes:
        owners: `[nodes]` tensors, or -1 where none can be reached.
        distances: `[nodes]`, the number of links to the owner.
        axes: `[nodes, 6]`: for each axis of the node, the matching axis of its owner.
    """

    owners: AnyArray
    distances: AnyArray
    axes: AnyArray


def find_pairs(graph: Graph, tensors: Tensors) -> Pairs:
    """Returns all flows, and those chains whose two ends no flow joins."""
    pairs = _concatenated([find_flows(graph, tensors), find_chains(graph, tensors)])
    _, firsts = np.unique(np.sort(pairs.ends, axis=1), axis=0, return_index=True)
    return pairs.at(firsts)


def pair_features(pairs: Pairs, tensors: Tensors) -> AnyArray:
    """Returns `[2 * pairs, PAIR_COLUMNS]`, with a row for each end of each pair in turn.

    The `PATH` columns say whether the pair is a chain, whether its ends have their axes in
    different orders, and whether they differ in their number of elements. The rest of them say
    whether its length is at least 0, 1, 2 and so on. With this thermometer code, a length that
    training never saw is treated like the one below it.
    """
    ends = pairs.ends
    columns, positions = np.divmod(ends, TENSORS_PER_NODE)
    byte_shares = tensors.byte_shares.ravel()[ends]
    elements = tensors.shapes.prod(axis=-1, dtype=float).ravel()[ends]
    pairs_at_end = np.bincount(ends.ravel())[ends]
    is_transposed = (pairs.axes != _SAME_AXES).any(axis=1)
    is_resized = elements[:, 0] != elements[:, 1]
    learned = [
        ~pairs.flows,
        is_transposed,
        is_resized,
        pairs.lengths[:, None] >= np.arange(_LENGTH_COLUMNS),
        log_share(byte_shares),
        np.log(pairs_at_end),
        np.eye(TENSORS_PER_NODE)[positions].reshape(-1, 2 * TENSORS_PER_NODE),
    ]

    rows = np.zeros((*ends.shape, PAIR_COLUMNS), np.float32)
    rows[..., SIDE] = (1, 2)
    rows[..., POSITION] = positions
    rows[..., RANK] = tensors.ranks.ravel()[ends]
    rows[..., OUTPUT_RANK] = tensors.ranks[columns, OUTPUT]
    rows[..., SHARE] = byte_shares.min(axis=1, keepdims=True)
    rows[:, 0, AXES] = pairs.axes
    rows[:, 1, AXES] = _SAME_AXES
    rows[..., LEARNED] = np.column_stack(learned)[:, None]
    return rows.reshape(-1, PAIR_COLUMNS)


def find_flows(graph: Graph, tensors: Tensors) -> Pairs:
    """Pairs each operand of a configurable node with the nearest configurable outputs before it.

    This is a breadth-first search back through the graph, for all operands at once. A *walk* is one
    branch of it: the tensor that it started from, the node that it has reached, and for each axis
    of that tensor the node's matching axis.
    """
    node_count = len(graph.node_feat)
    links = _layout_passing_links(graph)
    by_consumer = np.argsort(links.targets, kind="stable")
    link_counts = np.bincount(links.targets, minlength=node_count)
    link_starts = starts_of(link_counts)
    output_of_node = np.full(node_count, -1)
    output_of_node[tensors.nodes[:, OUTPUT]] = TENSORS_PER_NODE * np.arange(len(tensors.nodes))

    origins = _tensors_with_layouts(tensors)
    origins = origins[origins % TENSORS_PER_NODE != OUTPUT]
    nodes = tensors.nodes.ravel()[origins]
    axes = np.tile(_SAME_AXES, (len(origins), 1))
    visited = origins * node_count + nodes  # Each key stands for an origin and a node.
    producer_counts = np.zeros(tensors.nodes.size, int)
    flows = []
    for length in range(_LONGEST_FLOW_OPS + 1):
        # A walk ends at a configurable output.
        has_ended = output_of_node[nodes] >= 0
        ends = np.stack([output_of_node[nodes[has_ended]], origins[has_ended]], axis=1)
        lengths = np.full(len(ends), length)
        flows.append(Pairs(ends, _inverse(axes[has_ended]), lengths, np.ones(len(ends), bool)))
        np.add.at(producer_counts, origins[has_ended], 1)

        # The other walks branch to every operand that their origin has not visited.
        goes_on = ~has_ended & (producer_counts[origins] < _MOST_PRODUCERS)
        walks, sorted_links = expand(link_starts[nodes], link_counts[nodes] * goes_on)
        branches = by_consumer[sorted_links]
        keys = origins[walks] * node_count + links.sources[branches]
        distinct_keys, firsts = np.unique(keys, return_index=True)
        unvisited = firsts[~np.isin(distinct_keys, visited)]
        visited = np.union1d(visited, distinct_keys)

        walks = walks[unvisited]
        branches = branches[unvisited]
        origins = origins[walks]
        nodes = links.sources[branches]
        axes = _composed(axes[walks], links.axes[branches])
    return _concatenated(flows)


def find_chains(graph: Graph, tensors: Tensors) -> Pairs:
    """Pairs the configurable tensors that are neighbours among layout-passing operations.

    Each node goes to its nearest configurable tensor, as in a Voronoi partition of the graph. Two
    tensors form a pair if their regions touch, or if they are the value of one and the same node.
    """
    links = _in_both_directions(_layout_passing_links(graph))
    seeds = _tensors_with_layouts(tensors)
    # Outputs go first, so that a node is owned by its producer rather than by a consumer.
    seeds = seeds[np.argsort(seeds % TENSORS_PER_NODE, kind="stable")]
    seed_nodes = tensors.nodes.ravel()[seeds]
    regions = _grow_regions(links, seeds, seed_nodes, len(graph.node_feat))
    pairs = _concatenated(
        [_pairs_across_borders(links, regions), _pairs_at_one_node(seeds, seed_nodes, regions)]
    )
    # Of several paths between two tensors, the shortest is kept.
    shortest_first = np.argsort(pairs.lengths, kind="stable")
    _, firsts = np.unique(pairs.ends[shortest_first], axis=0, return_index=True)
    return pairs.at(shortest_first[firsts])


def _grow_regions(
    links: _Links, seeds: AnyArray, seed_nodes: AnyArray, node_count: int
) -> _Regions:
    """Gives each node its nearest seed tensor, by a breadth-first search from all seeds at once.

    Of several seeds at one node, the first in `seeds` owns it. Any other node that is equally near
    to several seeds goes to the one with the lowest number.
    """
    owners = np.full(node_count, -1)
    distances = np.zeros(node_count, int)
    axes = np.tile(_SAME_AXES, (node_count, 1))
    distinct_nodes, firsts = np.unique(seed_nodes, return_index=True)
    owners[distinct_nodes] = seeds[firsts]

    open_links = np.flatnonzero(owners[links.targets] < 0)
    while len(frontier := open_links[owners[links.sources[open_links]] >= 0]):
        frontier = frontier[np.argsort(owners[links.sources[frontier]], kind="stable")]
        reached, firsts = np.unique(links.targets[frontier], return_index=True)
        followed = frontier[firsts]
        sources = links.sources[followed]
        owners[reached] = owners[sources]
        distances[reached] = distances[sources] + 1
        axes[reached] = _composed(links.axes[followed], axes[sources])
        open_links = open_links[owners[links.targets[open_links]] < 0]
    return _Regions(owners, distances, axes)


def _pairs_across_borders(links: _Links, regions: _Regions) -> Pairs:
    """Returns a pair of owners for each link that crosses from one region to another.

    Links run both ways, so only the direction towards the owner with the higher number is used.
    """
    source_owners = regions.owners[links.sources]
    borders = np.flatnonzero((source_owners >= 0) & (source_owners < regions.owners[links.targets]))
    near = links.sources[borders]
    far = links.targets[borders]
    far_to_near_owner = _composed(links.axes[borders], regions.axes[near])
    return Pairs(
        ends=np.column_stack([regions.owners[near], regions.owners[far]]),
        axes=_composed(_inverse(far_to_near_owner), regions.axes[far]),
        lengths=regions.distances[near] + regions.distances[far] + 1,
        flows=np.zeros(len(borders), bool),
    )


def _pairs_at_one_node(seeds: AnyArray, seed_nodes: AnyArray, regions: _Regions) -> Pairs:
    """Pairs each tensor with the owner of its node, unless it is that owner itself."""
    has_other_owner = regions.owners[seed_nodes] != seeds
    nodes = seed_nodes[has_other_owner]
    return Pairs(
        ends=np.column_stack([regions.owners[nodes], seeds[has_other_owner]]),
        axes=regions.axes[nodes],
        lengths=np.zeros(len(nodes), int),
        flows=np.zeros(len(nodes), bool),
    )


def _tensors_with_layouts(tensors: Tensors) -> AnyArray:
    """Returns the numbers of the tensors that can be laid out in more than one way."""
    return np.flatnonzero((tensors.nodes.ravel() >= 0) & (tensors.ranks.ravel() > 1))


def _layout_passing_links(graph: Graph) -> _Links:
    """Returns a link from each operand to each consumer that shares its layout."""
    consumers, operands = graph.edge_index.T
    shapes, ranks = shapes_of(graph, np.arange(len(graph.node_feat)))
    opcodes = graph.node_opcode[consumers]

    axes = np.tile(_SAME_AXES, (len(consumers), 1))
    is_transpose = opcodes == OPCODE_IDS["transpose"]
    transposes = consumers[is_transpose]
    permutations = graph.node_feat[transposes, schema.DIMENSIONS].clip(0, schema.AXIS_SLOTS - 1)
    is_real_axis = ranks[transposes, None] > _SAME_AXES
    axes[is_transpose] = np.where(is_real_axis, permutations, _SAME_AXES)

    operand_shapes = np.take_along_axis(shapes[operands], axes, axis=1)
    keeps_sizes = (operand_shapes == shapes[consumers]).all(axis=1)
    passes = (ranks[consumers] == ranks[operands]) & (ranks[consumers] > 1)
    passes &= keeps_sizes | np.isin(opcodes, _RESIZING_OPCODES)
    passes &= ~np.isin(opcodes, _BARRIER_OPCODES)
    passes &= (np.sort(axes, axis=1) == _SAME_AXES).all(axis=1)  # The axes must be a permutation.
    return _Links(sources=operands[passes], targets=consumers[passes], axes=axes[passes])


def _in_both_directions(links: _Links) -> _Links:
    return _Links(
        sources=np.append(links.sources, links.targets),
        targets=np.append(links.targets, links.sources),
        axes=np.concatenate([links.axes, _inverse(links.axes).astype(np.int8)]),
    )


def _composed(first: AnyArray, then: AnyArray) -> AnyArray:
    """Composes two `[rows, 6]` permutations of axes, row by row."""
    return np.take_along_axis(then, first, axis=1)


def _inverse(permutations: AnyArray) -> AnyArray:
    return permutations.argsort(axis=1)


def _concatenated(groups: list[Pairs]) -> Pairs:
    return Pairs(*(np.concatenate(arrays) for arrays in zip(*groups, strict=True)))
