"""The optimisers that train the built-in model, and where their state lies."""

from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec as P

from tpugraphs.programs.transformer.matmuls import Weights
from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.programs.transformer.sharding import constrained

_LEARNING_RATE = 1e-4  # Neither this nor the greatest norm changes a cost.
# These are the constants of Muon, by Jordan et al., 2024.
_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_LEAST_NORM = 1e-7


def optimiser_of(setup: Setup) -> optax.GradientTransformation:
    """Returns the setup's optimiser, which first clips the gradients by their global norm."""
    is_muon = setup.optimiser == "muon"
    update = _muon(setup) if is_muon else getattr(optax, setup.optimiser)(_LEARNING_RATE)
    return optax.chain(optax.clip_by_global_norm(1), update)


def abstract_state(setup: Setup, weights: Weights) -> Any:
    """Returns the optimiser's state. An array that has its weight's shape is split as that is."""
    by_path = dict(jax.tree.leaves_with_path(weights))

    def placed(path: tuple[Any, ...], array: ShapeDtypeStruct) -> ShapeDtypeStruct:
        # The state holds copies of the weights' tree, so a path into it ends in a weight's path.
        endings = (path[start:] for start in range(len(path)))
        weight = next((by_path[ending] for ending in endings if ending in by_path), None)
        if weight is None:
            return array
        sharding = (
            weight.sharding if weight.shape == array.shape else NamedSharding(setup.mesh, P())
        )
        if setup.offloads_optimiser:
            sharding = sharding.with_memory_kind("pinned_host")
        return ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map_with_path(placed, jax.eval_shape(optimiser_of(setup).init, weights))


def _muon(setup: Setup) -> optax.GradientTransformation:
    """Returns Muon for the layers' matrices, and AdamW for all other weights."""

    def orthogonalised(updates: Weights, _: object) -> Weights:
        return jax.tree.map_with_path(partial(_orthogonalised, setup), updates)

    def label_of(path: tuple[Any, ...], weight: Any) -> str:
        return "muon" if path[0].key == "layers" and weight.ndim > 2 else "adamw"

    muon = optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless(orthogonalised),
        optax.scale_by_learning_rate(_LEARNING_RATE),
    )
    parts = {"muon": muon, "adamw": optax.adamw(_LEARNING_RATE)}
    return optax.partition(parts, partial(jax.tree.map_with_path, label_of))


def _orthogonalised(setup: Setup, path: tuple[Any, ...], stack: Array) -> Array:
    """Applies Newton-Schulz iterations to each matrix of a stack of layers, in bfloat16.

    The matrices are first dealt out whole among the devices, so that the iterations send nothing.
    """
    name = path[2].key
    # The first axis runs over the layers, and an expert's second over the experts.
    stacked_axes = 2 if name.startswith("expert_") else 1
    count = prod(stack.shape[:stacked_axes])
    columns = stack.shape[-1] if name == "out" else prod(stack.shape[stacked_axes + 1 :])
    matrices = stack.astype(jnp.bfloat16).reshape(count, -1, columns)
    matrices = constrained(
        setup, matrices, P(setup.split_axes("data", "expert", "context", "model"))
    )
    is_tall = matrices.shape[1] > columns
    wide = matrices.mT if is_tall else matrices
    wide /= jnp.linalg.norm(wide, axis=(1, 2), keepdims=True) + _LEAST_NORM
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.mT
        wide = linear * wide + (cubic * gram + quintic * gram @ gram) @ wide
    return (wide.mT if is_tall else wide).reshape(stack.shape)
