"""Cutting a graph into segments of a capped size, so that few edges are lost.

METIS splits only components above the cap, until every part fits. Small ones are packed together
whole, so a pruned graph usually loses no edge. The result is deterministic.
"""

import threading
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Literal

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from tpugraphs.base.arrays import AnyArray, checksum, starts_of
from tpugraphs.base.cache import Cache, key_of
from tpugraphs.base.errors import warn

Partitioner = Literal["metis", "ranges"]

_CACHE_VERSION = 2
_FEWEST_NODES_CACHED = 4096  # Below this, METIS is as quick as the disk.
# METIS lets a part exceed the average by 3%, so it is asked for parts that much smaller.
_FILL = 0.97
# Asked for parts of a few nodes, METIS runs out of nodes and complains on standard output.
_FEWEST_NODES_PER_PART = 32
_metis_lock = threading.Lock()  # It keeps one random state for the whole process.


def partition(nodes: int, edges: AnyArray, cap: int, method: Partitioner) -> AnyArray:
    """`[nodes]`: each node's segment, numbered from 0 without gaps. None has over `cap` nodes.

    >>> partition(5, np.array([[0, 4], [1, 3]]), 2, "ranges").tolist()
    [0, 0, 1, 1, 2]
    >>> partition(5, np.array([[0, 4], [1, 3]]), 2, "metis").tolist()
    [0, 1, 2, 1, 0]
    """
    if method == "metis" and nodes > cap and find_spec("pymetis") is None:
        warn("PyMetis is not installed, so graphs are cut into ranges of nodes, in program order.")
        method = "ranges"
    if method == "ranges" or nodes <= cap:
        return np.arange(nodes, dtype=np.int32) // cap
    if nodes < _FEWEST_NODES_CACHED:
        return _by_metis(nodes, edges, cap)
    name = key_of(_CACHE_VERSION, version("pymetis"), nodes, cap, checksum([edges.astype("<i8")]))
    return Cache("partitions", durable=False).integers(name, lambda: _by_metis(nodes, edges, cap))


def _by_metis(nodes: int, edges: AnyArray, cap: int) -> AnyArray:
    """Small pieces are packed together, so a graph of small components loses no edge."""
    labels = np.empty(nodes, np.int32)
    segment, size = 0, 0
    for piece in _pieces(_undirected(nodes, edges), cap):
        if size + len(piece) > cap:
            segment, size = segment + 1, 0
        labels[piece] = segment
        size += len(piece)
    return labels


def _undirected(nodes: int, edges: AnyArray) -> "csr_array[np.float32]":
    """Symmetric, and without self-loops or repeats, any of which can crash METIS."""
    edges = edges[edges[:, 0] != edges[:, 1]]
    rows, columns = np.concatenate([edges, edges[:, ::-1]]).T
    return coo_array((np.ones(len(rows), np.float32), (rows, columns)), (nodes, nodes)).tocsr()


def _pieces(adjacency: "csr_array[np.float32]", cap: int) -> Iterator[AnyArray]:
    """Components, with those above the cap split until they fit. METIS sees only connected ones."""
    _, components = connected_components(adjacency, directed=False)
    for component in _groups(components):
        if len(component) <= cap:
            yield component
            continue
        within = adjacency[component][:, component]
        for part in _split(within, cap):
            pieces = [slice(None)] if len(part) <= cap else _pieces(within[part][:, part], cap)
            yield from (component[part[piece]] for piece in pieces)


def _split(adjacency: "csr_array[np.float32]", cap: int) -> list[AnyArray]:
    """Parts that are each well below the whole, though some may still exceed the cap."""
    import pymetis

    nodes = adjacency.shape[0]
    count = max(2, min(int(np.ceil(nodes / cap / _FILL)), nodes // _FEWEST_NODES_PER_PART))
    index = pymetis.zero_copy_dtype()
    graph = pymetis.CSRAdjacency(adjacency.indptr.astype(index), adjacency.indices.astype(index))
    with _metis_lock:
        found = pymetis.part_graph(count, graph, options=pymetis.Options(seed=0))
    parts = _groups(np.asarray(found.vertex_part))
    # A hub can leave nearly everything in one part.
    return parts if max(map(len, parts)) <= 0.75 * nodes else np.array_split(np.arange(nodes), 2)


def _groups(labels: AnyArray) -> list[AnyArray]:
    """The indices that bear each label that occurs."""
    counts = np.bincount(labels)
    return np.split(np.argsort(labels, kind="stable"), starts_of(counts[counts > 0])[1:-1])
