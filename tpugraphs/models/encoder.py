"""Running the network over a graph, for any number of configs, exactly and in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tpugraphs.data.arrays import AnyArray, expand
from tpugraphs.data.configs import Configs
from tpugraphs.inputs.chunks import Block, Chunk, Planner
from tpugraphs.inputs.padding import bucket_sizes, pad_plan, pad_rows, pad_to_score, sizes_of
from tpugraphs.inputs.plan import Plan, build_plan, readout
from tpugraphs.inputs.prepared import PreparedGraph
from tpugraphs.inputs.search import Signs
from tpugraphs.inputs.states import States, dense_states
from tpugraphs.models.architecture import Architecture, Weights
from tpugraphs.models.compilation import compiled
from tpugraphs.models.network import Output

Sums = NDArray[np.float64]  # [configs, outputs]: the network's outputs, added up over the nodes.
Normalisers = tuple[AnyArray, ...]  # [nodes, width] for each layer with attention.


@dataclass(frozen=True)
class Encoder:
    """Takes distinct configs, and the context's signs for each row of their option table."""

    architecture: Architecture
    weights: Weights
    planner: Planner

    def as_context(
        self, graph: PreparedGraph, configs: Configs, signs: Signs
    ) -> tuple[Sums, Normalisers]:
        """The configs are their own context, whose normalisers are returned too."""
        settings = self.architecture.settings
        normalisers = tuple(
            np.empty((len(graph), settings.members * settings.width), np.float32)
            for _ in range(settings.normalisers)
        )
        sums = np.zeros((len(configs), settings.outputs))
        for chunk in self._chunks(graph, configs):
            known: Normalisers = ()
            # A layer's normaliser needs the earlier ones, so each takes a pass over the blocks.
            while chunk.states is None and len(known) < len(normalisers):
                known += (self._next_normaliser(chunk, configs, signs, known),)
            used = self._add(sums, chunk, configs, signs, known)
            for whole, part in zip(normalisers, used, strict=True):
                whole[chunk.nodes] = np.asarray(part)[: len(chunk.graph)]
        return sums, normalisers

    def in_context(
        self, graph: PreparedGraph, configs: Configs, signs: Signs, normalisers: Normalisers
    ) -> Sums:
        settings = self.architecture.settings
        sums = np.zeros((len(configs), settings.outputs))
        for chunk in self._chunks(graph, configs):
            known = tuple(normaliser[chunk.nodes] for normaliser in normalisers)
            self._add(sums, chunk, configs, signs, known)
        return sums

    def by_node(
        self, graph: PreparedGraph, configs: Configs, signs: Signs, normalisers: Normalisers
    ) -> AnyArray:
        """`[nodes, configs, outputs]`: the terms that `in_context` adds up. For a few configs."""
        terms = np.zeros((len(graph), len(configs), self.architecture.settings.outputs))
        for chunk in self._chunks(graph, configs):
            known = tuple(normaliser[chunk.nodes] for normaliser in normalisers)
            for block, states in self._blocks(chunk, configs):
                output = _output(
                    self.architecture, self.weights, *self._padded(states, signs, known)
                )
                terms[chunk.nodes, block] = np.asarray(output.values)[readout(states)]
        return terms

    def _chunks(self, graph: PreparedGraph, configs: Configs) -> Iterator[Chunk]:
        if not self.architecture.settings.is_local:
            graph = replace(graph, components=np.unique([0, len(graph)]))
        return self._planner().chunks(graph, configs, self.architecture.settings.layers)

    def _blocks(self, chunk: Chunk, configs: Configs) -> Iterator[Block]:
        return self._planner().blocks(chunk, configs, self.architecture.settings.layers)

    def _planner(self) -> Planner:
        is_local = self.architecture.settings.is_local
        return self.planner if is_local else replace(self.planner, find_states=dense_states)

    def _padded(self, states: States, signs: Signs, known: Normalisers) -> tuple[Plan, Normalisers]:
        plan = build_plan(states, signs)
        sizes = bucket_sizes(sizes_of(plan))
        pad = pad_to_score if self.architecture.settings.is_ours else pad_plan
        return pad(plan, sizes), tuple(pad_rows(array, sizes.nodes) for array in known)

    def _add(
        self, sums: Sums, chunk: Chunk, configs: Configs, signs: Signs, known: Normalisers
    ) -> tuple[Array, ...]:
        """Adds the chunk's nodes to `sums`, and returns the normalisers that it used."""
        for block, states in self._blocks(chunk, configs):
            output = _output(self.architecture, self.weights, *self._padded(states, signs, known))
            sums[block] += _sum_over_nodes(states, output.values)
        return output.normalisers

    def _next_normaliser(
        self, chunk: Chunk, configs: Configs, signs: Signs, known: Normalisers
    ) -> AnyArray:
        settings = self.architecture.settings
        total = np.zeros((len(chunk.graph), settings.members * settings.width))
        for _, states in self._blocks(chunk, configs):
            mean = _normaliser(self.architecture, self.weights, *self._padded(states, signs, known))
            total += np.asarray(mean, np.float64)[: len(total)] * len(states.configs)
        return (total / len(configs)).astype(np.float32)


def _sum_over_nodes(states: States, values: Array) -> Sums:
    """By scope first, of which there are far fewer, and only then by config.

    In float32, a sum over thousands of nodes would bury the differences between configs.
    """
    scopes, total = states.scopes[-1], int(states.starts[-1])
    _, entries = expand(states.starts[scopes], states.counts[-1])
    used = np.unique(scopes)
    picks = states.numbers[used] + states.starts[used, None]
    own = np.asarray(values)[: len(entries)]
    if own.shape[1] == 1:
        return np.bincount(entries, own[:, 0], total).take(picks).sum(axis=0)[:, None]
    # As sparse products, so that no [scopes, configs, outputs] array is made.
    return _picking(picks.T, total) @ (_picking(entries[:, None], total).T @ own)


def _picking(picks: AnyArray, total: int) -> "csr_array[np.float64]":
    """Row `i` has a 1 in each of the columns `picks[i]`."""
    starts = np.arange(len(picks) + 1) * picks.shape[1]
    return csr_array((np.ones(picks.size), picks.ravel(), starts), (len(picks), total))


@partial(compiled, static_argnums=0)
def _output(
    architecture: Architecture, weights: Weights, plan: Plan, known: tuple[Any, ...]
) -> Output:
    return architecture.encode(weights, plan, known)


@partial(compiled, static_argnums=0)
def _normaliser(
    architecture: Architecture, weights: Weights, plan: Plan, known: tuple[Any, ...]
) -> Array:
    """The compiler drops the layers after the one that is asked for."""
    return architecture.encode(weights, plan, known).normalisers[len(known)]
