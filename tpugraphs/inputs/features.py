"""The numbers that the model reads for a node and for an option."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpugraphs.data import schema
from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import Configs, option_table
from tpugraphs.data.extras import Extra
from tpugraphs.data.graph import Graph
from tpugraphs.inputs.axes import with_padded_axes
from tpugraphs.inputs.extras import extra_values, extra_width

_OFFICIAL_VALUES = schema.LAYOUT.start
OPTION_VALUES = {"layout": 0, "tile": schema.TILE_FEATURES}

# Layout slots are embedded by token: 0 for "not configurable", 1 for -1, then the axes.
LAYOUT_TOKENS = 10


class NodeFeatures(NamedTuple):
    opcodes: AnyArray  # [nodes]
    values: AnyArray  # [nodes, values], log-scaled; NaN where unknown
    layouts: AnyArray  # [nodes, 6] tokens


class OptionFeatures(NamedTuple):
    layouts: AnyArray  # [states, 18] tokens; no slots for tile
    values: AnyArray  # [states, OPTION_VALUES], log-scaled
    shares: AnyArray  # [states], the share of the context's configs that choose this option


def node_width(extras: Sequence[Extra]) -> int:
    return _OFFICIAL_VALUES + extra_width(extras)


def node_features(graph: Graph, nodes: NDArray[np.int64], extras: Sequence[Extra]) -> NodeFeatures:
    """Reads only these of the graph's extras."""
    axis_counts = graph.extras.get("axis_counts") if "axis_counts" in extras else None
    features = with_padded_axes(graph, nodes, axis_counts)
    values = [features[:, :_OFFICIAL_VALUES], *extra_values(graph, nodes, extras)]
    return NodeFeatures(
        opcodes=graph.node_opcode[nodes],
        values=_signed_log(np.hstack(values, dtype=np.float32)),
        layouts=_tokens(features[:, schema.LAYOUT]),
    )


def option_features(configs: Configs, rows: AnyArray, shares: AnyArray) -> OptionFeatures:
    """Features of these rows of the option table, where -1 stands for "not configurable"."""
    options = option_table(configs).rows[rows]
    row_shares = np.where(rows >= 0, shares[rows], 1).astype(np.float32)
    if configs.kind == "tile":
        return OptionFeatures(np.zeros((len(rows), 0), np.int8), _signed_log(options), row_shares)
    tokens = _tokens(options) * (rows >= 0)[:, None]
    return OptionFeatures(tokens, np.zeros((len(rows), 0), np.float32), row_shares)


def option_shares(context: Configs, columns: AnyArray | None = None) -> NDArray[np.float64]:
    """`[options]`: the share of these distinct configs that choose each row of their table.

    Given a segment's `columns`, the options of all others are left at 0.
    """
    table = option_table(context)
    wanted = slice(None) if columns is None else np.unique(columns[columns >= 0])
    counts = np.zeros(len(table.rows))
    for first in range(0, len(context), 4096):  # In blocks, since the indices take 8 bytes each.
        rows = context.choices[first : first + 4096, wanted] + table.starts[:-1][wanted]
        counts += np.bincount(rows.ravel(), minlength=len(counts))
    return counts / len(context)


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
    return (axes.clip(-1, LAYOUT_TOKENS - 3) + 2).astype(np.int8)
