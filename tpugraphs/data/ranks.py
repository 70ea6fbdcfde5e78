"""The ranks of a graph's tensors, and the layouts that they allow."""

import numpy as np

from tpugraphs.data import schema
from tpugraphs.data.arrays import AnyArray, first_index
from tpugraphs.data.graph import Graph
from tpugraphs.data.options import OptionTable
from tpugraphs.errors import InputError

_TENSORS = ("output", "operand 0", "operand 1")


def ranks_of(graph: Graph, nodes: AnyArray) -> tuple[AnyArray, AnyArray]:
    """These nodes' ranks, and the largest among each one's operands. Both stop at 6."""
    wanted = np.zeros(len(graph.node_feat), bool)
    wanted[nodes] = True
    consumers, operands = graph.edge_index[wanted[graph.edge_index[:, 0]]].T
    largest = np.zeros(len(wanted), np.int64)
    np.maximum.at(largest, consumers, _ranks(graph, operands))
    return _ranks(graph, nodes), largest[nodes]


def used_slots(lists: AnyArray) -> AnyArray:
    """The length of each row, up to its last value that is not zero."""
    return ((lists != 0) * np.arange(1, lists.shape[1] + 1)).max(axis=1)


def check_layouts(graph: Graph, options: OptionTable, name: str) -> None:
    """Refuses repeated axes, and axes that a tensor lacks. Naming only some axes is fine.

    The files do not say which operand is which, so both are held to the larger rank.
    """
    if graph.node_config_ids is None:
        return
    own, operands = ranks_of(graph, graph.node_config_ids)
    ranks = np.repeat(np.stack([own, operands, operands], axis=1), options.counts, axis=0)
    axes = np.sort(options.rows.reshape(-1, 3, schema.AXIS_SLOTS), axis=2)
    repeated = ((axes[..., 1:] == axes[..., :-1]) & (axes[..., 1:] >= 0)).any(axis=2)
    # Rank 0 may mean that no shape was given, and rank 6 that the shape was cut short.
    beyond = (axes[..., -1] >= ranks) & (ranks > 0) & (ranks < schema.AXIS_SLOTS)
    if (repeated | beyond).any():
        row, tensor = first_index(repeated | beyond)
        column = np.searchsorted(options.starts, row, side="right") - 1
        layout = options.rows[row].reshape(3, -1)[tensor].tolist()
        fault = "repeats an axis" if repeated[row, tensor] else "has an axis out of range"
        raise InputError(
            f"{name} gives the {_TENSORS[tensor]} of node {graph.node_config_ids[column]} (column "
            f"{column}, rank {ranks[row, tensor]}) the layout {layout}, which {fault}. "
            "List distinct axes from minor to major, padded with -1."
        )


def _ranks(graph: Graph, nodes: AnyArray) -> AnyArray:
    """The layout gives away trailing axes of size zero, which look like padding."""
    layouts = graph.node_feat[nodes, schema.LAYOUT]
    last_axis = layouts.max(axis=1).clip(0, schema.AXIS_SLOTS - 1).astype(int)
    return np.maximum(used_slots(graph.node_feat[nodes, schema.SHAPE]), last_axis + (last_axis > 0))
