"""Telling axis 0 from padding: the dataset writes both as 0, and the model sees padding as -1."""

import numpy as np
from numpy.typing import NDArray

from tpugraphs.data import schema
from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.graph import Graph
from tpugraphs.data.opcodes import OPCODE_IDS
from tpugraphs.data.ranks import ranks_of, used_slots

_NAME_AN_AXIS = [
    OPCODE_IDS[name]
    for name in (
        "all-gather",
        "concatenate",
        "get-dimension-size",
        "iota",
        "reduce",
        "reduce-scatter",
        "reverse",
        "set-dimension-size",
        "sort",
    )
]
_AXIS_LISTS = (
    schema.LAYOUT,
    schema.DIMENSIONS,
    schema.INPUT_SPATIAL_AXES,
    schema.KERNEL_SPATIAL_AXES,
)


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
