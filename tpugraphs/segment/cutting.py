"""A graph as the network sees it: pruned, and in segments if it is large."""

from dataclasses import dataclass
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from tpugraphs.data.arrays import starts_of
from tpugraphs.data.graph import Graph
from tpugraphs.inputs.prepared import PreparedGraph, prepare
from tpugraphs.inputs.pruning import prune
from tpugraphs.inputs.settings import InputSettings, Segmentation
from tpugraphs.segment.partition import partition


@dataclass(frozen=True, eq=False)
class CutGraph:
    """A pruned graph without the edges between its segments. An uncut one is a single segment.

    Attributes:
        segments: parts of `whole`. One without a configurable node adds the same to every score,
            so it is left out.
    """

    whole: PreparedGraph
    segments: tuple[PreparedGraph, ...]


_Key = tuple[InputSettings, Segmentation | None]
# Graphs are immutable, so what is derived from one holds for as long as it lives.
_known: WeakKeyDictionary[Graph, dict[_Key, CutGraph]] = WeakKeyDictionary()


def cut(graph: Graph, inputs: InputSettings, segmentation: Segmentation | None) -> CutGraph:
    known = _known.setdefault(graph, {})
    if (inputs, segmentation) not in known:
        known[inputs, segmentation] = _cut(graph, inputs, segmentation)
    return known[inputs, segmentation]


def _cut(graph: Graph, inputs: InputSettings, segmentation: Segmentation | None) -> CutGraph:
    has_choices = graph.node_config_ids is None or len(graph.node_config_ids) > 0
    kept, edges = prune(graph, inputs.reach if has_choices else 0)
    if segmentation is None or len(kept) <= segmentation.above:
        whole = prepare(graph, kept, edges, inputs)
        return CutGraph(whole, (whole,))
    ends = np.searchsorted(kept, edges)
    labels = partition(len(kept), ends, segmentation.nodes, segmentation.partition)
    inside = labels[ends[:, 0]] == labels[ends[:, 1]]
    whole = prepare(graph, kept[np.argsort(labels, kind="stable")], edges[inside], inputs)
    parts = [whole.part(slice(*run)) for run in pairwise(starts_of(np.bincount(labels)).tolist())]
    return CutGraph(whole, tuple(part for part in parts if (part.columns >= 0).any()))
