"""Scoring any number of configs exactly, in bounded memory."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import Configs, merge_repeats, option_table
from tpugraphs.data.options import OptionTable
from tpugraphs.inputs.chunks import Chunk, Planner
from tpugraphs.inputs.features import option_shares
from tpugraphs.inputs.padding import bucket_sizes, pad_plan, pad_rows
from tpugraphs.inputs.plan import Plan, build_plan, readout
from tpugraphs.inputs.prepared import PreparedGraph
from tpugraphs.inputs.states import States
from tpugraphs.models.architecture import Architecture, Weights
from tpugraphs.models.compilation import compiled
from tpugraphs.models.network import Output

Scores = NDArray[np.float64]
Normalisers = tuple[AnyArray, ...]  # [nodes, width] for each layer with attention.


class Context(NamedTuple):
    """All that a score takes from the other candidates."""

    options: OptionTable
    option_shares: AnyArray
    normalisers: Normalisers
    mean_score: float


@dataclass(frozen=True)
class Scoring:
    """One model on one graph."""

    architecture: Architecture
    weights: Weights
    graph: PreparedGraph
    planner: Planner

    def as_context(self, configs: Configs) -> tuple[Scores, Context]:
        """Scores configs against each other, and keeps what it takes to score others likewise."""
        distinct, inverse = merge_repeats(configs)
        shares = option_shares(distinct)
        settings = self.architecture.settings
        normalisers = tuple(
            np.empty((len(self.graph), settings.width), np.float32)
            for _ in range(settings.layers + 1 if settings.attention else 0)
        )
        scores = np.zeros(len(distinct))
        for chunk in self.planner.chunks(self.graph, distinct, settings.layers):
            known: Normalisers = ()
            # A layer's normaliser needs the earlier ones, so each takes a pass over the blocks.
            while chunk.states is None and len(known) < len(normalisers):
                known += (self._next_normaliser(chunk, distinct, shares, known),)
            used = self._add_costs(scores, chunk, distinct, shares, known)
            for whole, part in zip(normalisers, used, strict=True):
                whole[chunk.nodes] = np.asarray(part)[: len(chunk.graph)]
        mean = scores.mean()
        return (scores - mean)[inverse], Context(option_table(distinct), shares, normalisers, mean)

    def in_context(self, configs: Configs, context: Context) -> Scores:
        distinct, inverse = merge_repeats(configs)
        rows = context.options.find(option_table(distinct))
        shares = np.where(rows >= 0, context.option_shares[rows], 0)
        scores = np.zeros(len(distinct))
        for chunk in self.planner.chunks(self.graph, distinct, self.architecture.settings.layers):
            known = tuple(normaliser[chunk.nodes] for normaliser in context.normalisers)
            self._add_costs(scores, chunk, distinct, shares, known)
        return (scores - context.mean_score)[inverse]

    def _add_costs(
        self, scores: Scores, chunk: Chunk, configs: Configs, shares: AnyArray, known: Normalisers
    ) -> tuple[Array, ...]:
        """Adds the chunk's costs to `scores`, and returns the normalisers that it used."""
        for block, states in self.planner.blocks(chunk, configs, self.architecture.settings.layers):
            output = _output(self.architecture, self.weights, *_padded(states, shares, known))
            costs = readout(states)
            # In float32, a sum over thousands of nodes would bury the differences between configs.
            scores[block] += np.asarray(output.costs).take(costs).sum(axis=0, dtype=np.float64)
        return output.normalisers

    def _next_normaliser(
        self, chunk: Chunk, configs: Configs, shares: AnyArray, known: Normalisers
    ) -> AnyArray:
        settings = self.architecture.settings
        total = np.zeros((len(chunk.graph), settings.width))
        for _, states in self.planner.blocks(chunk, configs, settings.layers):
            mean = _normaliser(self.architecture, self.weights, *_padded(states, shares, known))
            total += np.asarray(mean, np.float64)[: len(total)] * len(states.configs)
        return (total / len(configs)).astype(np.float32)


def _padded(states: States, shares: AnyArray, known: Normalisers) -> tuple[Plan, Normalisers]:
    plan = build_plan(states, shares)
    sizes = bucket_sizes(plan)
    return pad_plan(plan, sizes), tuple(pad_rows(array, sizes.nodes) for array in known)


@partial(compiled, static_argnums=0)
def _output(
    architecture: Architecture, weights: Weights, plan: Plan, known: tuple[Any, ...]
) -> Output:
    return architecture.network(weights)(plan, known)


@partial(compiled, static_argnums=0)
def _normaliser(
    architecture: Architecture, weights: Weights, plan: Plan, known: tuple[Any, ...]
) -> Array:
    """The compiler drops the layers after the one that is asked for."""
    return architecture.network(weights)(plan, known).normalisers[len(known)]
