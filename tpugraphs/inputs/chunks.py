"""Cutting a scoring job into plans of bounded size.

Components exchange nothing, so a job is cut between them first, which loses no sharing. Only a
component that is too large by itself is cut along the configs as well.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray, starts_of
from tpugraphs.data.configs import Configs
from tpugraphs.inputs.prepared import PreparedGraph
from tpugraphs.inputs.states import StateFinder, States, shared_states

Block = tuple[slice, States]  # Some of the configs, and their states.


class Chunk(NamedTuple):
    """A run of whole components. `states` covers all configs, or is None if that is too much."""

    nodes: slice
    graph: PreparedGraph
    states: States | None


@dataclass(frozen=True)
class Planner:
    """How states are found, and how much is held at once. No score depends on it.

    Attributes:
        max_pairs: (node, config) pairs whose states are found at once.
        max_rows: states and messages, over all layers, in one plan.
    """

    find_states: StateFinder = shared_states
    max_pairs: int = 1 << 23
    max_rows: int = 1 << 17

    def chunks(self, graph: PreparedGraph, configs: Configs, layers: int) -> Iterator[Chunk]:
        pairs = np.full(len(graph), len(configs))
        for group, fits in _runs(graph.components, pairs, self.max_pairs):
            part = graph.part(group)
            if not fits:
                yield Chunk(group, part, None)
                continue
            states = self.find_states(part, configs, layers)
            for run, fits in _runs(part.components, _rows(part, states.counts), self.max_rows):
                nodes = slice(group.start + run.start, group.start + run.stop)
                own = states.part(run)
                yield Chunk(nodes, own.graph, own if fits else None)

    def blocks(self, chunk: Chunk, configs: Configs, layers: int) -> Iterator[Block]:
        """The chunk's states, for as many configs at a time as fit."""
        if chunk.states is not None:
            yield slice(0, len(configs)), chunk.states
            return
        graph = chunk.graph
        # Every block pays for one state per node, so a large graph gets room for more than that.
        single = int(_rows(graph, np.ones((layers + 1, len(graph)), int)).sum())
        limit = max(self.max_rows, 4 * single)
        first, length = 0, min(len(configs), max(1, self.max_pairs // len(graph)))
        while first < len(configs):
            block = slice(first, min(first + length, len(configs)))
            states = self.find_states(graph, configs[block], layers)
            rows = int(_rows(graph, states.counts).sum())
            if rows > limit:
                length = max(len(states.configs) * limit // (rows + rows // 8), limit // single)
                continue
            yield block, states
            first = block.stop


def _rows(graph: PreparedGraph, counts: AnyArray) -> AnyArray:
    """`[nodes]`: the states and messages that each node adds to a plan."""
    return counts.sum(axis=0) + counts[1:].sum(axis=0) * np.diff(graph.links.starts)


def _runs(components: AnyArray, weights: AnyArray, limit: int) -> Iterator[tuple[slice, bool]]:
    """The longest runs of components within `limit`. One that exceeds it comes alone, marked."""
    totals = starts_of(weights)[components]
    first = 0
    while first < len(components) - 1:
        reach = int(np.searchsorted(totals, totals[first] + limit, side="right")) - 1
        end = max(reach, first + 1)
        yield slice(int(components[first]), int(components[end])), reach > first
        first = end
