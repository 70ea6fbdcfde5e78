"""Computes the numbers that a network reads for each node and for each option."""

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

_DATASET_COLUMNS = schema.LAYOUT.start  # All of `node_feat` but the layout, which is embedded.
_LEAST_SIZE = 1e-3  # This is added to every node's size, so that none counts for nothing.

# Layout slots are embedded by token: 0 for "not configurable", 1 for -1, then the axes.
LAYOUT_TOKENS = 10
FIRST_AXIS_TOKEN = 2
_LAST_EMBEDDED_AXIS = LAYOUT_TOKENS - FIRST_AXIS_TOKEN - 1

# How many values each extra adds. `axis_counts` adds none, since it corrects the dataset's values.
_EXTRA_COLUMNS = {**WIDTHS, "axis_counts": 0, "operands": 2 * (schema.AXIS_SLOTS + 1)}

# The `dimensions` of these opcodes hold at least one axis, even if it is axis 0.
_OPCODES_WITH_AN_AXIS = opcode_ids(
    "all-gather concatenate iota reduce reduce-scatter reverse sort "
    "get-dimension-size set-dimension-size"
)
# The columns of `node_feat` that list axes, in the order of the extra `axis_counts`.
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
        values: `[nodes, widths.node]`: the dataset's features but the layout, then the extras, then
            the user's features. They are not yet standardised, and are NaN where unknown.
        layouts: `[nodes, 6]`, the tokens of the node's stored layout.
        sizes: `[nodes]`, the square root of the node's share of the program's bytes and FLOPs.
        constrained: `[nodes]`, 1 if the node has a cost even where the compiler chooses its layout.
        pairs: `[nodes, widths.pair]`, from `pair_features`. It is all zero for a node that is not
            the end of a pair.
    """

    opcodes: AnyArray
    values: AnyArray
    layouts: AnyArray
    sizes: AnyArray
    constrained: AnyArray
    pairs: AnyArray


class OptionFeatures(NamedTuple):
    """The option of each state of layer 0. A node that is not configurable has zeros.

    Attributes:
        layouts: `[states, widths.option_slots]` tokens: 1 for an unused slot, or 2 plus an axis.
        values: `[states, widths.option]`, a layout's physics or the logs of a tile's sizes.
        wastes: `[states, 2]`, the shares of FLOPs and of bytes that needless padding adds.
        terms: `[states, widths.terms]`, the terms of the option's cost: all of a layout's padding,
            or a tile's roofline.
        signs: `[states, 3]`, the option's rarity and novelty in the context, and its weight.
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
    """The widths of a `Batch`'s features, which a network needs in order to make its weights.

    Training works them out from the recipe and passes them to the network's constructor.

    Attributes:
        node: the last axis of `batch.nodes.values`.
        option: the last axis of `batch.options.values`.
        option_slots: the last axis of `batch.options.layouts`: 18 for layout, and 0 for tile.
        terms: the last axis of `batch.options.terms`, which holds further cost terms, such as each
            operand's padding. It is 0 unless the recipe has `inputs.terms`.
        pair: the last axis of `batch.nodes.pairs`, which describes pairs of nodes between which a
            tensor may have to be copied. It is 0 unless the recipe has `inputs.pairs`.

    Examples:
        >>> import tpugraphs as tg
        >>> widths = tg.Widths(node=134, option=46, option_slots=18)
        >>> widths.node + widths.option  # The inputs of a layer that reads both.
        180
    """

    node: int
    option: int
    option_slots: int
    terms: int = 0
    pair: int = 0


class _TableFeatures(NamedTuple):
    """The fields of `OptionFeatures` for each row of an option table, and a last row of zeros."""

    layouts: AnyArray
    values: AnyArray
    wastes: AnyArray
    terms: AnyArray


@dataclass(eq=False)
class Physics:
    """The facts about a graph from which its options' features are computed.

    Attributes:
        tensors: the tensors that a layout config lays out, or None without `inputs.physics`.
        terms: takes an option table to `[options, widths.terms]`. None without `inputs.terms`.
    """

    tensors: Tensors | None
    terms: Callable[[OptionTable], AnyArray] | None
    _cached: tuple[OptionTable, _TableFeatures] | None = None

    def features(self, table: OptionTable) -> _TableFeatures:
        """Returns the features of every option in the table.

        The last result is cached, because it takes longer to compute than a batch does, and a
        graph's batches mostly have the same options.
        """
        cached = self._cached  # It is read only once, since another thread may replace it.
        if cached is not None:
            cached_table, features = cached
            if cached_table.is_like(table):
                return features
        features = _table_features(table, self)
        self._cached = (table, features)
        return features


def physics_of(graph: Graph, settings: InputSettings) -> Physics:
    """Returns as much of the graph's physics as the settings ask for."""
    if graph.kind == "tile" and settings.terms:
        kernel = tiled_kernel(graph)
        node_count = len(graph.node_feat)
        # A tile config applies to every node, so each takes an equal part of its cost.
        return Physics(None, lambda table: tile_terms(kernel, table.rows) / node_count)
    if graph.kind == "tile" or not settings.physics:
        return Physics(None, None)
    tensors = find_tensors(graph, settings.extras, settings.feature_version)
    if not settings.terms:
        return Physics(tensors, None)
    return Physics(tensors, lambda table: padding_terms(tensors, table.columns, table.rows))


def feature_widths(kind: schema.Kind, settings: InputSettings) -> Widths:
    """Returns the widths of the features that these settings give to layout or tile graphs."""
    extra_columns = sum(_EXTRA_COLUMNS[name] for name in settings.extras)
    node = _DATASET_COLUMNS + extra_columns + settings.feature_columns
    if kind == "tile":
        terms = TILE_TERMS if settings.terms else 0
        return Widths(node, option=schema.TILE_FEATURES, option_slots=0, terms=terms)
    if not settings.physics:
        return Widths(node, option=0, option_slots=schema.LAYOUT_SLOTS)
    return Widths(
        node,
        option=LAYOUT_VALUES,
        option_slots=schema.LAYOUT_SLOTS,
        terms=PADDING_TERMS if settings.terms else 0,
        pair=PAIR_COLUMNS if settings.pairs else 0,
    )


def user_features(graph: Graph, features: Sequence[Part]) -> AnyArray:
    """Calls the user's features, checks them, and returns them as `[nodes, columns]`."""
    node_count = len(graph.node_feat)
    columns = [np.zeros((node_count, 0))]
    for feature in features:
        values = np.asarray(feature.code(graph))
        if values.ndim == 1:
            values = values[:, None]
        if values.dtype == bool:
            values = values.astype(np.uint8)
        columns.append(numbers(f"the feature {feature}", values, (node_count, "k")))
        if (np.abs(values) > np.finfo(np.float32).max).any():
            raise InputError(f"the feature {feature} holds infinity. Give NaN for what is unknown.")
    return np.hstack(columns)


def node_features(
    graph: Graph, nodes: NDArray[np.int64], settings: InputSettings, tensors: Tensors | None
) -> NodeFeatures:
    """Returns the features of these nodes. Only the extras that the settings name are read."""
    dataset_values = _dataset_values(graph, nodes, settings)
    user_values = user_features(graph, settings.features)
    if user_values.shape[1] != settings.feature_columns:
        raise InputError(
            f"the features {list(settings.features)} give {user_values.shape[1]} columns here, but "
            f"gave {settings.feature_columns} in training. They must give as many for every graph."
        )
    extra_values = [
        extra_feature(name, graph)[nodes] for name in settings.extras if _EXTRA_COLUMNS[name]
    ]
    values = np.hstack(
        [dataset_values[:, :_DATASET_COLUMNS], *extra_values, user_values[nodes]], dtype=np.float32
    )
    sizes = np.ones(len(nodes)) if tensors is None else _node_sizes(graph, nodes, tensors)
    always_constrained = graph.kind == "tile" or settings.feature_version == 1
    return NodeFeatures(
        opcodes=graph.node_opcode[nodes],
        values=_signed_log(values) if settings.log_scale else values,
        layouts=_layout_tokens(dataset_values[:, schema.LAYOUT]),
        sizes=sizes.astype(np.float32),
        constrained=np.full(len(nodes), always_constrained, np.float32),
        pairs=np.zeros((len(nodes), feature_widths(graph.kind, settings).pair), np.float32),
    )


def _dataset_values(graph: Graph, nodes: NDArray[np.int64], settings: InputSettings) -> AnyArray:
    """Returns these nodes' rows of `node_feat`, with padded axes if the settings ask for that."""
    if not settings.pad_axes:
        return graph.node_feat[nodes]
    axis_counts = graph.extras.get("axis_counts") if "axis_counts" in settings.extras else None
    return with_padded_axes(graph, nodes, axis_counts)


def _node_sizes(graph: Graph, nodes: AnyArray, tensors: Tensors) -> AnyArray:
    """Returns the root of each node's share of the bytes and FLOPs, so small nodes still count."""
    node_bytes = bytes_of(graph, np.arange(len(graph.node_feat)), tensors.feature_version)
    shares = node_bytes / max(tensors.sizes.sum(), 1)
    configurable = tensors.nodes[:, 0]
    shares[configurable] = tensors.byte_shares.max(axis=1) + tensors.flop_shares
    return np.sqrt(shares[nodes].clip(max=1)) + _LEAST_SIZE


def option_features(
    table: OptionTable, rows: AnyArray, examples: AnyArray, signs: Signs, physics: Physics
) -> OptionFeatures:
    """Returns the features of each state's option.

    Args:
        table: the options of all configurable nodes.
        rows: `[states]`, each state's row in the table, or -1 if its node is not configurable.
        examples: `[states]`, one config that is in each state.
        signs: the search signs of each row of the table.
        physics: the physics of the graph.
    """
    # Every array ends in an added row of zeros, which is the one that index -1 reads.
    by_option = physics.features(table)
    state_signs = [np.pad(sign, (0, 1))[rows] for sign in signs]
    return OptionFeatures(
        layouts=by_option.layouts.take(rows, axis=0),
        values=by_option.values.take(rows, axis=0),
        wastes=by_option.wastes.take(rows, axis=0),
        terms=by_option.terms.take(rows, axis=0),
        signs=np.stack(state_signs, axis=1, dtype=np.float32),
        configs=examples.astype(np.int32),
    )


def _table_features(table: OptionTable, physics: Physics) -> _TableFeatures:
    options = table.rows
    no_columns = np.zeros((len(options), 0), np.float32)
    tokens = _layout_tokens(options)
    values: AnyArray = no_columns
    wastes: AnyArray = np.zeros((len(options), WASTE_TERMS), np.float32)
    terms = physics.terms(table) if physics.terms else no_columns
    if table.kind == "tile":
        tokens = tokens[:, :0]
        values = _signed_log(options)
    elif physics.tensors is not None:
        values, wastes = layout_physics(physics.tensors, table.columns, options)
    one_more_row = [(0, 1), (0, 0)]
    arrays = (tokens, values, wastes, terms)
    return _TableFeatures(*(np.pad(array, one_more_row) for array in arrays))


def value_moments(nodes: NodeFeatures) -> AnyArray:
    """Returns `[2, values]`: each value's mean over a graph's nodes, and the mean of its square."""
    sums = nodes.values.sum(axis=0, dtype=float)
    sums_of_squares = np.einsum("nv,nv->v", nodes.values, nodes.values, dtype=float)
    return np.stack([sums, sums_of_squares]) / max(len(nodes.values), 1)


def value_statistics(moments: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Returns the mean and the standard deviation of each node value. All graphs weigh the same.

    The deviation is at least 1, so that a value which was rare in training cannot swamp the others
    when a new program is full of it.

    Args:
        moments: `[graphs, 2, values]`, from `value_moments`. Those that are NaN are left out.
    """
    known_graphs = (~np.isnan(moments)).sum(axis=0)
    mean, mean_square = np.nansum(moments, axis=0) / np.maximum(known_graphs, 1)
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 1))
    return mean.astype(np.float32), deviation.astype(np.float32)


def _signed_log(values: AnyArray) -> NDArray[np.float32]:
    """Returns `sign(x) * log(1 + |x|)`, and allocates only one array for it."""
    logs = np.abs(values)
    np.log1p(logs, out=logs)
    return np.copysign(logs, values, out=logs)


def _layout_tokens(axes: AnyArray) -> NDArray[np.int8]:
    return (axes.clip(-1, _LAST_EMBEDDED_AXIS) + FIRST_AXIS_TOKEN).astype(np.int8)


def extra_feature(name: Extra, graph: Graph) -> AnyArray:
    """Returns `[nodes, columns]` for the extra of this name, all NaN if the graph lacks it."""
    if name not in graph.extras:
        return np.broadcast_to(np.nan, (len(graph.node_feat), _EXTRA_COLUMNS[name]))
    if name == "operands":
        return _operand_features(graph)
    return graph.extras[name]


def _operand_features(graph: Graph) -> AnyArray:
    """Returns `[nodes, 2 * 7]`, with seven values for each of the operand positions 0 and 1.

    Six are the shape of the node's operand in that position. The seventh is how many dots and
    convolutions take the node itself in that position.
    """
    edges = graph.extras["operands"]
    consumers, operands = edges[np.argsort(edges[:, 0], kind="stable")].T
    positions = np.arange(len(edges)) - np.searchsorted(consumers, consumers)
    feeds_product = np.isin(graph.node_opcode[consumers], opcode_ids("convolution dot"))
    node_count = len(graph.node_feat)
    values = np.zeros((node_count, 2, schema.AXIS_SLOTS + 1), np.float32)
    for position in (0, 1):
        here = positions == position
        values[consumers[here], position, :-1] = graph.node_feat[operands[here], schema.SHAPE]
        values[:, position, -1] = np.bincount(operands[here & feeds_product], minlength=node_count)
    return values.reshape(node_count, -1)


def with_padded_axes(
    graph: Graph, nodes: NDArray[np.int64], axis_counts: AnyArray | None = None
) -> NDArray[np.float32]:
    """Returns these nodes' rows of `node_feat`, with -1 in the unused slots of every list of axes.

    The dataset pads such lists with 0, which cannot be told from axis 0.

    Args:
        graph: the whole graph.
        nodes: the nodes whose rows are wanted.
        axis_counts: the graph's extra of that name. Without it, the lists' lengths are inferred.
    """
    features = graph.node_feat[nodes]
    counts = _inferred_axis_counts(graph, nodes) if axis_counts is None else axis_counts[nodes]
    for columns, lengths in zip(_AXIS_LISTS, counts.T, strict=True):
        axes = features[:, columns]  # This is a view, so writing to it changes `features`.
        is_unused = np.arange(axes.shape[1]) >= lengths[:, None]
        axes[is_unused] = -1
    is_convolution = graph.node_opcode[nodes] == OPCODE_IDS["convolution"]
    features[~is_convolution, schema.CONVOLUTION_AXES] = -1
    return features


def _inferred_axis_counts(graph: Graph, nodes: NDArray[np.int64]) -> AnyArray:
    """Returns `[nodes, 4]`: the likely length of each of `_AXIS_LISTS`."""
    features = graph.node_feat[nodes]
    opcodes = graph.node_opcode[nodes]
    ranks, operand_ranks = ranks_of(graph, nodes)

    # Above rank 1, a layout of zeros is no permutation: the tensor has no layout yet.
    has_layout = features[:, schema.LAYOUT].any(axis=1) | (ranks == 1)
    layout_axes = np.where(has_layout, ranks, 0)

    by_opcode = np.select(
        [opcodes == OPCODE_IDS["transpose"], opcodes == OPCODE_IDS["broadcast"]],
        [ranks, operand_ranks],
        default=np.isin(opcodes, _OPCODES_WITH_AN_AXIS),
    )
    dimensions = np.maximum(by_opcode, used_slots(features[:, schema.DIMENSIONS]))
    spatial_axes = ranks - 2  # A convolution's other two axes are its batch and its features.
    return np.stack([layout_axes, dimensions, spatial_axes, spatial_axes], axis=1)
