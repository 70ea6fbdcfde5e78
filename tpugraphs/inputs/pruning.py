"""Keeping only what lies near a configurable node."""

import numpy as np
from numpy.typing import NDArray

from tpugraphs.data.graph import Graph


def prune(graph: Graph, hops: int | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The nodes within `hops` of a configurable node, and the edges walked to reach them.

    An edge between two nodes of the outermost ring is not walked. Dropping those is what lets the
    graph fall into small components. With `hops=None`, or for a tile kernel, everything stays.

    Returns:
        `[kept nodes]` and `[kept edges, 2]`, in the graph's numbering.
    """
    nodes, edges = len(graph.node_feat), graph.edge_index
    if hops is None or graph.node_config_ids is None:
        return np.arange(nodes), edges
    reached = np.zeros(nodes, bool)
    reached[graph.node_config_ids] = True
    walked = np.zeros(len(edges), bool)
    for _ in range(hops):
        walked = reached[edges[:, 0]] | reached[edges[:, 1]]
        reached[edges[walked]] = True
    return np.flatnonzero(reached), edges[walked]
