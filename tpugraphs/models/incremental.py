"""Scoring that keeps the states it has seen, so that a mutation costs only its new ones."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from tpugraphs.data.arrays import AnyArray, expand
from tpugraphs.data.options import OptionTable
from tpugraphs.inputs.increments import (
    Increment,
    LayerKeys,
    every_option,
    plan_increment,
    with_ones,
)
from tpugraphs.inputs.padding import bucket_sizes, pad_plan, pad_rows, sizes_of
from tpugraphs.inputs.plan import Layer, Plan
from tpugraphs.inputs.prepared import PreparedGraph
from tpugraphs.inputs.search import Signs
from tpugraphs.inputs.state_table import StateTable
from tpugraphs.models.architecture import Architecture, Weights
from tpugraphs.models.compilation import compiled
from tpugraphs.models.encoder import Encoder, Normalisers, Sums
from tpugraphs.models.network import Embedded

_PAIRS_AT_ONCE = 1 << 18  # Of a scope and a config.
_STATES_AT_ONCE = 1 << 13
_WIDEST_SCOPES = 32  # Columns for each node, on average. Wider ones hardly ever repeat a state.


def can_keep_states(encoder: Encoder, graph: PreparedGraph) -> bool:
    settings = encoder.architecture.settings
    if not (settings.is_ours and encoder.architecture.widths.option_slots and len(graph)):
        return False  # A published network; or a tile config, which changes every state.
    masks = graph.scopes(settings.layers).masks
    return sum(mask.bit_count() for mask in masks) <= _WIDEST_SCOPES * len(graph)


class _Options(NamedTuple):
    """Layer 0, for every option that has come up."""

    firsts: AnyArray
    embedded: Embedded
    normalisers: tuple[Array, ...]


class KeptStates:
    """For one segment in one context: the summed outputs of each scope's nodes, by its state.

    Attributes:
        asked, computed: how many last-layer states were needed so far, and how many were new.
    """

    def __init__(
        self,
        encoder: Encoder,
        graph: PreparedGraph,
        normalisers: Normalisers,
        columns: int,
        size: float,
    ) -> None:
        """The table takes at most `size` bytes, unless one config needs more."""
        settings = encoder.architecture.settings
        self._encoder, self._graph, self._normalisers = encoder, graph, normalisers
        self._keys = [
            LayerKeys(graph, settings.layers, n, columns) for n in range(settings.layers + 1)
        ]
        slots = max(int(size) // (8 + 8 * settings.outputs), 8 * len(self._keys[-1]))
        self._table = StateTable(1 << (slots.bit_length() - 1), settings.outputs)
        self.asked = self.computed = 0

    def use(self, options: OptionTable, signs: Signs, *, renumbered: bool) -> None:
        """Call before `sums`, and whenever the options change."""
        if renumbered:
            self._table.clear()
        plan, firsts = every_option(self._graph, options, signs)
        sizes = bucket_sizes(sizes_of(plan))
        embedded = _embed(self._encoder.architecture, self._encoder.weights, pad_plan(plan, sizes))
        normalisers = tuple(pad_rows(array, sizes.nodes) for array in self._normalisers)
        self._options = _Options(firsts, embedded, jax.device_put(normalisers))

    def sums(self, choices: AnyArray) -> Sums:
        step = max(min(_PAIRS_AT_ONCE, self._table.most_keys) // len(self._keys[-1]), 1)
        try:
            blocks = [self._sums(choices[i : i + step]) for i in range(0, len(choices), step)]
        except BaseException:
            self._table.clear()  # It may hold keys whose values never came.
            raise
        return np.concatenate(blocks)

    def _sums(self, choices: AnyArray) -> Sums:
        by_column = with_ones(choices)
        keys = self._keys[-1](by_column).ravel()
        # Related configs differ in few scopes, so only the first key of each run is looked up.
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
        slots, new = self._table.claim(keys[starts[:-1]])
        if len(new):
            scopes, configs = np.divmod(starts[new], len(choices))
            self._table.values[slots[new]] = self._compute(by_column, scopes, configs)
        self.asked += len(self._graph) * len(choices)
        values = self._table.values.take(slots, axis=0).repeat(np.diff(starts), axis=0)
        return values.reshape(-1, len(choices), values.shape[1]).sum(axis=0)

    def _compute(self, by_column: AnyArray, scopes: AnyArray, configs: AnyArray) -> AnyArray:
        """`[scopes, outputs]`, each in the state that its config gives it."""
        last, (firsts, embedded, normalisers) = self._keys[-1], self._options
        counts = last.starts[scopes + 1] - last.starts[scopes]
        owners, places = expand(last.starts[scopes], counts)
        values = np.empty((len(owners), self._table.values.shape[1]))
        for first in range(0, len(owners), _STATES_AT_ONCE):
            piece = slice(first, first + _STATES_AT_ONCE)
            nodes, own = last.nodes[places[piece]], configs[owners[piece]]
            increment = plan_increment(self._graph, firsts, self._keys[1:], by_column, nodes, own)
            architecture, weights = self._encoder.architecture, self._encoder.weights
            outputs = _propagate(architecture, weights, embedded, increment, normalisers)
            values[piece] = np.asarray(outputs)[: len(nodes)]
        self.computed += len(owners)
        return np.add.reduceat(values, np.cumsum(counts) - counts)


@partial(compiled, static_argnums=0)
def _embed(architecture: Architecture, weights: Weights, plan: Plan) -> Embedded:
    return architecture.embed(weights, plan)


@partial(compiled, static_argnums=0)
def _propagate(
    architecture: Architecture,
    weights: Weights,
    embedded: Embedded,
    increment: Increment,
    normalisers: tuple[Any, ...],
) -> Array:
    needed = jax.tree.map(lambda rows: rows.take(increment.embedded, 0, mode="clip"), embedded)
    layers = tuple(Layer(nodes, nodes * 0.0) for nodes in increment.nodes)
    return architecture.propagate(weights, needed, layers, increment.messages, normalisers).values
