"""The weights, caches and tokens that a step takes, as shapes with their shardings."""

from math import gcd, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec as P

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.programs.transformer.dimensions import (
    Weight,
    layer_kinds,
    layer_weights,
    outer_weights,
)
from tpugraphs.programs.transformer.matmuls import GroupQuantised
from tpugraphs.programs.transformer.setup import QUANTISED_TYPES, TYPES, Setup


def abstract_weights(setup: Setup) -> dict[str, Any]:
    """Returns the outer weights, and under "layers" a stack for each kind of layer."""
    weights: dict[str, Any] = {
        name: _weight(setup, weight, stacked=(), may_be_quantised=False)
        for name, weight in outer_weights(setup.model).items()
    }
    weights["layers"] = [
        {
            name: _weight(setup, weight, stacked=(layers,), may_be_quantised=name != "router")
            for name, weight in layer_weights(setup.model, kind).items()
        }
        for kind, layers in layer_kinds(setup.model).items()
    ]
    return weights


def abstract_caches(setup: Setup) -> list[list[ShapeDtypeStruct]]:
    """Returns two arrays of `[layers, batch, heads, length, depth]` for each kind of layer."""
    model = setup.model
    if model.kv_rank:  # All heads read the same latents, so each device holds all of them.
        heads, head_axes, depths = 1, None, (model.kv_rank, model.rope_dim)
    else:
        heads, head_axes = model.kv_heads, setup.head_axes
        depths = model.head_dim + model.rope_dim, model.value_depth
    caches = []
    for kind, layers in layer_kinds(model).items():
        length = min(kind.window or setup.length, setup.length)
        length_axes = setup.dividing(length, setup.among("context"))
        spec = P(None, setup.batch_axes, head_axes, length_axes)
        shapes = [(layers, setup.batch, heads, length, depth) for depth in depths]
        caches.append([_array(setup, shape, TYPES[setup.cache], spec) for shape in shapes])
    return caches


def abstract_tokens(setup: Setup, *shape: int) -> ShapeDtypeStruct:
    """Returns token numbers of `[batch]` or `[batch, length]`."""
    spec = P(*(setup.batch_axes, setup.length_axes)[: len(shape)])
    return _array(setup, shape, jnp.int32, spec)


def serving_bytes(setup: Setup) -> float:
    """Returns what one device holds of the weights and the cache."""
    setup = setup.with_heads_for_each_device()
    arrays = jax.tree.leaves([abstract_weights(setup), abstract_caches(setup)])
    return sum(
        prod(array.sharding.shard_shape(array.shape)) * _bytes_per_element(array.dtype)
        for array in arrays
    )


def _bytes_per_element(dtype: Any) -> float:
    return 0.5 if dtype == jnp.int4 else dtype.itemsize


def _weight(setup: Setup, weight: Weight, stacked: tuple[int, ...], may_be_quantised: bool) -> Any:
    """As in published checkpoints, only the layers' large matrices are ever quantised."""
    spec = setup.stored(weight)
    stacked_spec = P(*[None] * len(stacked), *spec)
    shape = (*stacked, *weight.shape)
    is_matrix = len(weight.shape) > 1
    if setup.weights in QUANTISED_TYPES and not (may_be_quantised and is_matrix):
        return _array(setup, shape, jnp.bfloat16, stacked_spec)
    values = _array(setup, shape, TYPES[setup.weights], stacked_spec)
    if setup.weights != "int4":
        return values

    # Groups lie along the model's width, which tensor parallelism never splits.
    axis = len(stacked) + weight.axes.index("embed")
    group_size = gcd(LANGUAGE_MODEL.weights_per_scale, values.sharding.shard_shape(shape)[axis])
    scales_shape = (*shape[:axis], shape[axis] // group_size, *shape[axis + 1 :])
    return GroupQuantised(values, _array(setup, scales_shape, jnp.bfloat16, stacked_spec))


def _array(setup: Setup, shape: tuple[int, ...], dtype: Any, spec: P) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(setup.mesh, spec))
