"""The numbers that a network reads for a node and for an option."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpugraphs.base.arrays import AnyArray, numbers
from tpugraphs.base.errors import InputError
from tpugraphs.base.parts import Part
from tpugraphs.data import schema
from tpugraphs.data.graph import Graph, ranks_of, used_slots
from tpugraphs.data.options import OptionTable
from tpugraphs.data.schema import OPCODE_IDS, WIDTHS, Extra, opcode_ids
from tpugraphs.ranking.features.pairs import PAIR_COLUMNS
from tpugraphs.ranking.features.physics import (
    LAYOUT_VALUES,
    PADDING_TERMS,
    WASTE_TERMS,
    layout_physics,
    padding_terms,
)
from tpugraphs.ranking.features.search import Signs
from tpugraphs.ranking.features.settings import InputSettings
from tpugraphs.ranking.features.tensors import Tensors, bytes_of, find_tensors
from tpugraphs.ranking.features.tiles import TILE_TERMS, tile_terms, tiled_kernel

_OFFICIAL_VALUES = schema.LAYOUT.start
_LEAST_SIZE = 1e-3

# Layout slots are embedded by token: 0 for "not configurable", 1 for -1, then the axes.
LAYOUT_TOKENS = 10
FIRST_AXIS_TOKEN = 2

# `axis_counts` adds no values: it corrects the official ones.
_VALUES = {**WIDTHS, "axis_counts": 0, "operands": 2 * (schema.AXIS_SLOTS + 1)}

_NAME_AN_AXIS = opcode_ids("all-gather concatenate iota reduce reduce-scatter reverse sort")
_NAME_AN_AXIS += opcode_ids("get-dimension-size set-dimension-size")
_AXIS_LISTS = (
    schema.LAYOUT,
    schema.DIMENSIONS,
    schema.INPUT_SPATIAL_AXES,
    schema.KERNEL_SPATIAL_AXES,
)


class NodeFeatures(NamedTuple):
    """What is known of each node, whatever the config.

    Attributes:
        opcodes: `[nodes]`, in the dataset's numbering.
        values: `[nodes, widths.node]`: the official features but the layout, then the extras, then
            a user's own features. Not yet standardised, and NaN where unknown.
        layouts: `[nodes, 6]` tokens of the node's stored layout.
        sizes: `[nodes]`, the root of the node's share of the program's bytes and FLOPs.
        constrained: `[nodes]`, 1 if the node has a cost even where the compiler chooses.
        pairs: `[nodes, widths.pair]`, from `pair_features`. All zero for the graph's own nodes.
    """

    opcodes: AnyArray
    values: AnyArray
    layouts: AnyArray
    sizes: AnyArray
    constrained: AnyArray
    pairs: AnyArray


class OptionFeatures(NamedTuple):
    """The option of each state of layer 0. All zero for a node that is not configurable.

    Attributes:
        layouts: `[states, widths.option_slots]` tokens: 1 for an unused slot, or 2 plus an axis.
        values: `[states, widths.option]`: a layout's physics, or a tile's log sizes.
        wastes: `[states, 2]`, the shares of FLOPs and of bytes that needless padding adds.
        terms: `[states, widths.terms]`, of its cost: all its padding, or a tile's roofline.
        signs: `[states, 3]`: the option's rarity and novelty in the context, and its weight.
        configs: `[states]`, one config that is in the state. In a dense batch it is the only one,
            so equal numbers mark the nodes of one config.
    """

    layouts: AnyArray
    values: AnyArray
    wastes: AnyArray
    terms: AnyArray
    signs: AnyArray
    configs: AnyArray


class Widths(NamedTuple):
    """The last axes of a batch's features, which a network needs in order to make its weights.

    Attributes:
        node: of `batch.nodes.values`.
        option: of `batch.options.values`.
        option_slots: of `batch.options.layouts`: 18 for layout, and 0 for tile.
        terms: of `batch.options.terms`: 0 without `inputs.terms`.
        pair: of `batch.nodes.pairs`: 0 without `inputs.pairs`.
    """

    node: int
    option: int
    option_slots: int
    terms: int = 0
    pair: int = 0


@dataclass(eq=False)
class Physics:
    """What a graph's options are judged against. Each is None unless the settings ask for it."""

    tensors: Tensors | None
    terms: Callable[[OptionTable], AnyArray] | None
    _last: tuple[OptionTable, list[AnyArray]] | None = None

    def features(self, table: OptionTable) -> list[AnyArray]:
        """A graph's batches mostly have the same options, and these take longer than a batch."""
        if (last := self._last) is None or not last[0].is_like(table):
            last = self._last = table, _table_features(table, self)
        return last[1]


def physics_of(graph: Graph, settings: InputSettings) -> Physics:
    if graph.kind == "tile" and settings.terms:
        # A tile config applies to every node, so each takes an equal part of its cost.
        kernel, nodes = tiled_kernel(graph), len(graph.node_feat)
        return Physics(None, lambda table: tile_terms(kernel, table.rows) / nodes)
    if graph.kind == "tile" or not settings.physics:
        return Physics(None, None)
    tensors = find_tensors(graph, settings.extras, settings.feature_version)
    if not settings.terms:
        return Physics(tensors, None)
    return Physics(tensors, lambda table: padding_terms(tensors, table.columns, table.rows))


def feature_widths(kind: schema.Kind, settings: InputSettings) -> Widths:
    node = _OFFICIAL_VALUES + sum(_VALUES[x] for x in settings.extras) + settings.feature_columns
    if kind == "tile":
        return Widths(node, schema.TILE_FEATURES, 0, TILE_TERMS if settings.terms else 0)
    if not settings.physics:
        return Widths(node, 0, schema.LAYOUT_SLOTS)
    terms, pair = PADDING_TERMS if settings.terms else 0, PAIR_COLUMNS if settings.pairs else 0
    return Widths(node, LAYOUT_VALUES, schema.LAYOUT_SLOTS, terms, pair)


def own_features(graph: Graph, features: Sequence[Part]) -> AnyArray:
    """`[nodes, columns]`: a user's features side by side, checked."""
    columns = [np.zeros((len(graph.node_feat), 0))]
    for feature in features:
        values = np.asarray(feature.code(graph))
        values = values[:, None] if values.ndim == 1 else values
        values = values.astype(np.uint8) if values.dtype == bool else values
        columns.append(numbers(f"the feature {feature}", values, (len(graph.node_feat), "k")))
        if (np.abs(values) > np.finfo(np.float32).max).any():
            raise InputError(f"the feature {feature} holds infinity. Give NaN for what is unknown.")
    return np.hstack(columns)


def node_features(
    graph: Graph, nodes: NDArray[np.int64], settings: InputSettings, tensors: Tensors | None
) -> NodeFeatures:
    """Reads only those of the graph's extras that the settings name."""
    counts = graph.extras.get("axis_counts") if "axis_counts" in settings.extras else None
    padded = settings.pad_axes
    features = with_padded_axes(graph, nodes, counts) if padded else graph.node_feat[nodes]
    own = own_features(graph, settings.features)
    if own.shape[1] != settings.feature_columns:
        raise InputError(
            f"the features {list(settings.features)} give {own.shape[1]} columns here, but gave "
            f"{settings.feature_columns} in training. They must give as many for every graph."
        )
    added = [extra_feature(name, graph)[nodes] for name in settings.extras if _VALUES[name]]
    values = np.hstack([features[:, :_OFFICIAL_VALUES], *added, own[nodes]], dtype=np.float32)
    sizes = np.ones(len(nodes)) if tensors is None else _sizes(graph, nodes, tensors)
    always_constrained = graph.kind == "tile" or settings.feature_version == 1
    return NodeFeatures(
        opcodes=graph.node_opcode[nodes],
        values=_signed_log(values) if settings.log_scale else values,
        layouts=_tokens(features[:, schema.LAYOUT]),
        sizes=sizes.astype(np.float32),
        constrained=np.full(len(nodes), always_constrained, np.float32),
        pairs=np.zeros((len(nodes), feature_widths(graph.kind, settings).pair), np.float32),
    )


def option_features(
    table: OptionTable, rows: AnyArray, examples: AnyArray, signs: Signs, physics: Physics
) -> OptionFeatures:
    """Of these rows of the table, where -1 is "not configurable"."""
    tokens, values, wastes, terms = (array.take(rows, axis=0) for array in physics.features(table))
    own_signs = np.stack([np.pad(sign, (0, 1))[rows] for sign in signs], axis=1, dtype=np.float32)
    return OptionFeatures(tokens, values, wastes, terms, own_signs, examples.astype(np.int32))


def _table_features(table: OptionTable, physics: Physics) -> list[AnyArray]:
    """Tokens, values, wastes and terms, each with a last row of zeros."""
    options = table.rows
    tokens, values = _tokens(options), np.zeros((len(options), 0), np.float32)
    wastes = np.zeros((len(options), WASTE_TERMS), np.float32)
    terms = physics.terms(table) if physics.terms else values
    if table.kind == "tile":
        tokens, values = tokens[:, :0], _signed_log(options)
    elif physics.tensors is not None:
        values, wastes = layout_physics(physics.tensors, table.columns, options)
    return [np.pad(array, [(0, 1), (0, 0)]) for array in (tokens, values, wastes, terms)]


def _sizes(graph: Graph, nodes: AnyArray, tensors: Tensors) -> AnyArray:
    """The root of a node's share of the bytes and FLOPs, so that small nodes still count."""
    sizes = bytes_of(graph, np.arange(len(graph.node_feat)), tensors.feature_version)
    shares = sizes / max(tensors.sizes.sum(), 1)
    shares[tensors.nodes[:, 0]] = tensors.byte_shares.max(axis=1) + tensors.flop_shares
    return np.sqrt(shares[nodes].clip(max=1)) + _LEAST_SIZE


def value_moments(nodes: NodeFeatures) -> AnyArray:
    """`[2, values]`: the mean of each value over a graph's nodes, and the mean of its square."""
    squares = np.einsum("nv,nv->v", nodes.values, nodes.values, dtype=float)
    return np.stack([nodes.values.sum(axis=0, dtype=float), squares]) / max(len(nodes.values), 1)


def value_statistics(moments: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The mean and spread of each node value, from `[graphs, 2, values]`. Graphs weigh the same.

    The spread has a floor, so that a value which was rare in training cannot swamp the others
    when a new program is full of it.
    """
    known = ~np.isnan(moments)
    mean, square = np.nansum(moments, axis=0) / np.maximum(known.sum(axis=0), 1)
    spread = np.sqrt(np.maximum(square - mean**2, 1))
    return mean.astype(np.float32), spread.astype(np.float32)


def _signed_log(values: AnyArray) -> NDArray[np.float32]:
    logs = np.abs(values)
    return np.copysign(np.log1p(logs, out=logs), values, out=logs)


def _tokens(axes: AnyArray) -> NDArray[np.int8]:
    return (axes.clip(-1, LAYOUT_TOKENS - 3) + FIRST_AXIS_TOKEN).astype(np.int8)


def extra_feature(name: Extra, graph: Graph) -> AnyArray:
    """The built-in `Feature` of this name. It is all NaN for a graph that lacks the extra."""
    if name not in graph.extras:
        return np.broadcast_to(np.nan, (len(graph.node_feat), _VALUES[name]))
    return _by_position(graph) if name == "operands" else graph.extras[name]


def _by_position(graph: Graph) -> AnyArray:
    """For positions 0 and 1: that operand's shape, and how many products take the node there."""
    pairs = graph.extras["operands"]
    consumers, operands = pairs[np.argsort(pairs[:, 0], kind="stable")].T
    positions = np.arange(len(pairs)) - np.searchsorted(consumers, consumers)
    products = np.isin(graph.node_opcode[consumers], opcode_ids("convolution dot"))
    values = np.zeros((len(graph.node_feat), 2, schema.AXIS_SLOTS + 1), np.float32)
    for position in (0, 1):
        here = positions == position
        values[consumers[here], position, :-1] = graph.node_feat[operands[here], schema.SHAPE]
        values[:, position, -1] = np.bincount(operands[here & products], minlength=len(values))
    return values.reshape(len(values), -1)


def with_padded_axes(
    graph: Graph, nodes: NDArray[np.int64], axis_counts: AnyArray | None = None
) -> NDArray[np.float32]:
    """These nodes' rows of `node_feat`, with -1 in the unused slots of every list of axes.

    `axis_counts` is the graph's extra of that name. Without it, the lists' lengths are inferred.
    """
    features = graph.node_feat[nodes]
    counts = _inferred_counts(graph, nodes) if axis_counts is None else axis_counts[nodes]
    for columns, lengths in zip(_AXIS_LISTS, counts.T, strict=True):
        lists = features[:, columns]
        lists[np.arange(lists.shape[1]) >= lengths[:, None]] = -1
    features[graph.node_opcode[nodes] != OPCODE_IDS["convolution"], schema.CONVOLUTION_AXES] = -1
    return features


def _inferred_counts(graph: Graph, nodes: NDArray[np.int64]) -> AnyArray:
    features, opcodes = graph.node_feat[nodes], graph.node_opcode[nodes]
    ranks, operand_ranks = ranks_of(graph, nodes)

    # Above rank 1, a layout of zeros is no permutation: the tensor has no layout yet.
    layouts = np.where(features[:, schema.LAYOUT].any(axis=1) | (ranks == 1), ranks, 0)

    by_opcode = np.select(
        [opcodes == OPCODE_IDS["transpose"], opcodes == OPCODE_IDS["broadcast"]],
        [ranks, operand_ranks],
        default=np.isin(opcodes, _NAME_AN_AXIS),
    )
    dimensions = np.maximum(by_opcode, used_slots(features[:, schema.DIMENSIONS]))
    return np.stack([layouts, dimensions, ranks - 2, ranks - 2], axis=1)
