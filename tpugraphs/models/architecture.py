"""The network as a pure function of a flat dictionary of arrays.

An `Architecture` is hashable, so all models of one shape share their compiled code.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
from flax import nnx
from jax import Array

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.schema import Kind
from tpugraphs.models.compilation import compiled
from tpugraphs.models.network import ModelSettings, Network

Weights = dict[str, Array]


@dataclass(frozen=True)
class Architecture:
    kind: Kind
    node_values: int
    settings: ModelSettings

    def initial_weights(self, seed: int, mean: AnyArray, spread: AnyArray) -> Weights:
        """Random weights, and the statistics with which node values are standardised."""
        return _initial_weights(self, seed, mean, spread)

    def network(self, weights: Weights) -> Network:
        structure, state = nnx.split(_abstract_network(self))
        filled = nnx.map_state(lambda path, variable: variable.replace(weights[_name(path)]), state)
        return nnx.merge(structure, filled)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in _flatten(_abstract_network(self)).items()}

    def trainable(self) -> frozenset[str]:
        return frozenset(_flatten(_abstract_network(self), nnx.Param))

    def head(self) -> frozenset[str]:
        """The weights that act after the sum over nodes."""
        return frozenset(name for name in self.trainable() if name.startswith("pooled_head."))


@partial(compiled, static_argnums=0)
def _initial_weights(architecture: Architecture, seed: int, mean: Any, spread: Any) -> Weights:
    network = _new_network(architecture, seed)
    network.embedding.mean[...] = mean
    network.embedding.spread[...] = spread
    return _flatten(network)


@cache
def _abstract_network(architecture: Architecture) -> Network:
    return nnx.eval_shape(lambda: _new_network(architecture, 0))


def _new_network(architecture: Architecture, seed: int) -> Network:
    rngs = nnx.Rngs(jax.random.key(seed))
    return Network(architecture.kind, architecture.node_values, architecture.settings, rngs=rngs)


def _flatten(network: Network, kind: type = nnx.Variable) -> Weights:
    state = nnx.to_flat_state(nnx.state(network, kind))
    return {_name(path): variable.get_value() for path, variable in state}


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
