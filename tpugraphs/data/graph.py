"""Defines a program's graph, apart from its configs, and checks layouts against its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpugraphs.base.arrays import AnyArray, checksum, first_index, floats, frozen, integers, numbers
from tpugraphs.base.errors import InputError
from tpugraphs.data import schema
from tpugraphs.data.options import OptionTable
from tpugraphs.data.schema import NODE_FEATURES, OPCODES, Kind, check_size, checked_extras

_TENSORS = ("output", "operand 0", "operand 1")  # An option has a layout for each of these.


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An XLA program as a graph, with a node for each HLO instruction.

    The arrays are read-only, and have the names that they have in the TpuGraphs dataset. A graph
    usually comes from `Record.graph`.

    Attributes:
        node_feat: `[nodes, 140]` features of each instruction, such as its shape and type.
        node_opcode: `[nodes]` numbers of the instructions' opcodes.
        edge_index: `[edges, 2]` node numbers. In a row `[u, v]`, u consumes v.
        node_config_ids: `[configurable nodes]` node numbers, in the order of a config's columns.
            It is None for a tile kernel, whose config applies to the whole graph.
        node_splits: the node numbers at which the graph divides into groups of HLO computations
            (XLA's functions, such as the body of a loop), or None.
        extras: further arrays by name, with what the HLO says beyond those above. It is empty for
            the dataset's `.npz` files.

    Examples:
        >>> import numpy as np
        >>> import tpugraphs as tg
        >>> tg.Graph.from_arrays(
        ...     node_feat=np.zeros((2, 140)),
        ...     node_opcode=[63, 75],  # A parameter and a reshape.
        ...     edge_index=[[1, 0]],
        ...     node_config_ids=[1],
        ... )
        Graph(layout, 2 nodes, 1 edges)
    """

    node_feat: NDArray[np.float32]
    node_opcode: NDArray[np.uint8]
    edge_index: NDArray[np.int64]
    node_config_ids: NDArray[np.int64] | None
    node_splits: NDArray[np.int64] | None
    extras: Mapping[str, AnyArray]

    @classmethod
    def from_arrays(
        cls,
        *,
        node_feat: ArrayLike,
        node_opcode: ArrayLike,
        edge_index: ArrayLike,
        node_config_ids: ArrayLike | None = None,
        node_splits: ArrayLike | None = None,
        **extras: ArrayLike,
    ) -> Self:
        """Makes a graph from arrays, which are checked and copied.

        Args:
            node_feat: `[nodes, 140]` finite numbers.
            node_opcode: `[nodes]` numbers of opcodes.
            edge_index: `[edges, 2]` rows of a consumer and the node that it consumes.
            node_config_ids: the distinct nodes whose layouts are chosen, or None for a tile kernel.
            node_splits: the node numbers at which the graph divides into groups of HLO
                computations.
            **extras: further arrays, such as `dot_axes` or `node_names`.

        Returns:
            A layout graph if `node_config_ids` is given, and otherwise a tile kernel.
        """
        features = _checked_features(node_feat)
        nodes = len(features)
        opcodes = integers("node_opcode", node_opcode, (nodes,), 0, len(OPCODES) - 1, np.uint8)
        edges = _checked_edges(edge_index, nodes)
        configurable = None
        if node_config_ids is not None:
            configurable = _checked_configurable_nodes(node_config_ids, nodes)
        splits = None
        if node_splits is not None:
            splits = frozen(integers("node_splits", np.ravel(node_splits), ("splits",), 0, nodes))
        return cls(
            features, frozen(opcodes), edges, configurable, splits, checked_extras(extras, nodes)
        )

    @property
    def kind(self) -> Kind:
        """What the graph's configs choose: "layout" or "tile"."""
        return "tile" if self.node_config_ids is None else "layout"

    @property
    def checksum(self) -> str:
        """A checksum of the program alone, which its `default`, `random` and `.pb` files share."""
        return checksum([self.node_feat, self.node_opcode, self.edge_index])

    def __repr__(self) -> str:
        return f"Graph({self.kind}, {len(self.node_feat)} nodes, {len(self.edge_index)} edges)"


def _checked_features(node_feat: ArrayLike) -> NDArray[np.float32]:
    shape = ("nodes", NODE_FEATURES)
    check_size("node_feat", numbers("node_feat", node_feat, shape).shape)
    features = floats("node_feat", node_feat, shape)
    if len(features) == 0:
        raise InputError("node_feat has no rows, but a graph needs at least one node.")
    return frozen(features)


def _checked_edges(edge_index: ArrayLike, nodes: int) -> NDArray[np.int64]:
    if np.size(edge_index) == 0:
        edge_index = np.zeros((0, 2), np.int64)
    check_size("edge_index", numbers("edge_index", edge_index, ("edges", 2)).shape)
    return frozen(integers("edge_index", edge_index, ("edges", 2), 0, nodes - 1))


def _checked_configurable_nodes(node_config_ids: ArrayLike, nodes: int) -> NDArray[np.int64]:
    ids = integers("node_config_ids", node_config_ids, ("configurable",), 0, nodes - 1)
    if len(np.unique(ids)) < len(ids):
        repeated = np.bincount(ids).argmax()
        raise InputError(f"node_config_ids lists node {repeated} more than once.")
    return frozen(ids)


def ranks_of(graph: Graph, nodes: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Returns each node's rank, and the largest rank among its operands. Both stop at 6."""
    is_wanted = np.zeros(len(graph.node_feat), bool)
    is_wanted[nodes] = True
    wanted_edges = graph.edge_index[is_wanted[graph.edge_index[:, 0]]]
    consumers, operands = wanted_edges.T
    largest_operand_rank = np.zeros(len(is_wanted), np.int64)
    np.maximum.at(largest_operand_rank, consumers, _ranks(graph, operands))
    return _ranks(graph, nodes), largest_operand_rank[nodes]


def used_slots(lists: AnyArray) -> AnyArray:
    """Returns the length of each row of `[rows, slots]`, up to its last value that is not zero."""
    lengths = np.arange(1, lists.shape[1] + 1)
    return ((lists != 0) * lengths).max(axis=1)


def check_layouts(graph: Graph, options: OptionTable, name: str) -> None:
    """Refuses layouts that repeat an axis, or name one that the tensor lacks.

    A layout may name only some of the axes. The files do not say which operand is which, so both
    are held to the larger rank.
    """
    if graph.node_config_ids is None:
        return
    output_ranks, operand_ranks = ranks_of(graph, graph.node_config_ids)
    ranks_by_column = np.stack([output_ranks, operand_ranks, operand_ranks], axis=1)
    ranks = np.repeat(ranks_by_column, options.counts, axis=0)  # [options, tensors]
    layouts = options.rows.reshape(-1, len(_TENSORS), schema.AXIS_SLOTS)
    axes = np.sort(layouts, axis=2)

    repeats_axis = ((axes[..., 1:] == axes[..., :-1]) & (axes[..., 1:] >= 0)).any(axis=2)
    # Rank 0 may mean that no shape was given, and rank 6 that the shape was cut short.
    is_rank_known = (ranks > 0) & (ranks < schema.AXIS_SLOTS)
    is_faulty = repeats_axis | (is_rank_known & (axes[..., -1] >= ranks))
    if is_faulty.any():
        row, tensor = first_index(is_faulty)
        column = np.searchsorted(options.starts, row, side="right") - 1
        layout = layouts[row, tensor].tolist()
        fault = "repeats an axis" if repeats_axis[row, tensor] else "has an axis out of range"
        raise InputError(
            f"{name} gives the {_TENSORS[tensor]} of node {graph.node_config_ids[column]} (column "
            f"{column}, rank {ranks[row, tensor]}) the layout {layout}, which {fault}. "
            "List distinct axes from minor to major, padded with -1."
        )


def _ranks(graph: Graph, nodes: AnyArray) -> AnyArray:
    """Returns the nodes' ranks, from their shapes and their layouts.

    In a shape, trailing axes of size zero look like padding. The layout gives them away.
    """
    rank_by_shape = used_slots(graph.node_feat[nodes, schema.SHAPE])
    layouts = graph.node_feat[nodes, schema.LAYOUT]
    last_axis = layouts.max(axis=1).clip(0, schema.AXIS_SLOTS - 1).astype(int)
    rank_by_layout = np.where(last_axis > 0, last_axis + 1, 0)  # A 0 may itself be padding.
    return np.maximum(rank_by_shape, rank_by_layout)
