"""A program's graph, apart from its configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpugraphs.data.arrays import AnyArray, floats, frozen, integers, numbers
from tpugraphs.data.extras import checked_extras
from tpugraphs.data.limits import check_size
from tpugraphs.data.opcodes import OPCODES
from tpugraphs.data.schema import NODE_FEATURES, Kind
from tpugraphs.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An HLO graph under the dataset's own names, in read-only arrays. See `Record.graph`.

    Attributes:
        node_feat: `[nodes, 140]`.
        node_opcode: `[nodes]`.
        edge_index: `[edges, 2]`. In a row `[u, v]`, u consumes v.
        node_config_ids: `[configurable nodes]` in the order of a config's columns, or None for a
            tile kernel, whose config applies to the whole graph.
        node_splits: flat boundaries between groups of computations, or None.
        extras: by name, what the HLO said beyond these arrays. Empty for the dataset's `.npz`.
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
        """Checks and copies the arrays."""
        check_size("node_feat", numbers("node_feat", node_feat, ("nodes", NODE_FEATURES)).shape)
        features = floats("node_feat", node_feat, ("nodes", NODE_FEATURES))
        nodes = len(features)
        if nodes == 0:
            raise InputError("node_feat has no rows, but a graph needs at least one node.")
        opcodes = integers("node_opcode", node_opcode, (nodes,), 0, len(OPCODES) - 1, np.uint8)
        if np.size(edge_index) == 0:
            edge_index = np.zeros((0, 2), np.int64)
        check_size("edge_index", numbers("edge_index", edge_index, ("edges", 2)).shape)
        edges = integers("edge_index", edge_index, ("edges", 2), 0, nodes - 1)

        configurable = splits = None
        if node_config_ids is not None:
            configurable = frozen(
                integers("node_config_ids", node_config_ids, ("configurable nodes",), 0, nodes - 1)
            )
            if len(np.unique(configurable)) < len(configurable):
                repeated = np.bincount(configurable).argmax()
                raise InputError(f"node_config_ids lists node {repeated} more than once.")
        if node_splits is not None:
            splits = frozen(integers("node_splits", np.ravel(node_splits), ("splits",), 0, nodes))
        known = checked_extras(extras, nodes)
        return cls(frozen(features), frozen(opcodes), frozen(edges), configurable, splits, known)

    @property
    def kind(self) -> Kind:
        return "tile" if self.node_config_ids is None else "layout"

    def __repr__(self) -> str:
        return f"Graph({self.kind}, {len(self.node_feat)} nodes, {len(self.edge_index)} edges)"
