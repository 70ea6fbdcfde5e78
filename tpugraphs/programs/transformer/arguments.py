"""The weights, caches and tokens that a step takes, as shapes with their shardings."""

from math import gcd, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec as P
from jax.typing import DTypeLike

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
    """Returns the weights outside the layers by name, and the layers' weights under "layers".

    That entry is a list, with a dict of `[layers, ...]` arrays for each of `setup.stacks`. As in
    published checkpoints, only the layers' large matrices are ever quantised.
    """
    weights: dict[str, Any] = {}
    for name, weight in outer_weights(setup.model).items():
        weights[name] = _abstract_weight(setup, weight, stack_shape=(), may_be_quantised=False)

    weights["layers"] = []
    for layer_kind, layers in setup.stacks:
        stack = {}
        for name, weight in layer_weights(setup.model, layer_kind).items():
            is_large_matrix = len(weight.shape) > 1 and name != "router"
            stack[name] = _abstract_weight(
                setup, weight, stack_shape=(layers,), may_be_quantised=is_large_matrix
            )
        weights["layers"].append(stack)
    return weights


def abstract_caches(setup: Setup) -> list[list[ShapeDtypeStruct]]:
    """Returns two arrays of `[layers, batch, heads, length, depth]` for each kind of layer."""
    model = setup.model
    if model.kv_rank:  # All heads read the same latents, so each device holds all of them.
        heads = 1
        head_axes = None
        depths = (model.kv_rank, model.rope_dim)
    else:
        heads = model.kv_heads
        head_axes = setup.head_axes
        depths = (model.head_dim + model.rope_dim, model.value_depth)

    caches = []
    for layer_kind, layers in layer_kinds(model).items():
        length = min(layer_kind.window or setup.length, setup.length)
        length_axes = setup.dividing(length, setup.split_axes("context"))
        spec = P(None, setup.batch_axes, head_axes, length_axes)
        shapes = [(layers, setup.batch, heads, length, depth) for depth in depths]
        caches.append([_abstract_array(setup, shape, TYPES[setup.cache], spec) for shape in shapes])
    return caches


def abstract_tokens(setup: Setup) -> ShapeDtypeStruct:
    """Returns a step's token ids, which are `[batch]` to decode and otherwise `[batch, length]`."""
    if setup.job == "decode":
        return _abstract_array(setup, (setup.batch,), jnp.int32, P(setup.batch_axes))
    spec = P(setup.batch_axes, setup.length_axes)
    return _abstract_array(setup, (setup.batch, setup.length), jnp.int32, spec)


def serving_bytes(setup: Setup) -> float:
    """Returns the bytes that one device holds of the weights and the cache."""
    setup = setup.with_heads_for_each_device()
    arrays = jax.tree.leaves([abstract_weights(setup), abstract_caches(setup)])
    return sum(
        prod(array.sharding.shard_shape(array.shape)) * _bytes_per_element(array.dtype)
        for array in arrays
    )


def _bytes_per_element(dtype: np.dtype[Any]) -> float:
    """Returns an element's size on a device, which packs two 4-bit elements into a byte."""
    return 0.5 if dtype == jnp.int4 else dtype.itemsize


def _abstract_weight(
    setup: Setup, weight: Weight, stack_shape: tuple[int, ...], may_be_quantised: bool
) -> ShapeDtypeStruct | GroupQuantised:
    """Returns a weight as it is stored, with the unsplit dimensions of `stack_shape` in front."""
    shape = (*stack_shape, *weight.shape)
    unsplit = [None] * len(stack_shape)
    spec = P(*unsplit, *setup.stored(weight))
    if setup.weights in QUANTISED_TYPES and not may_be_quantised:
        return _abstract_array(setup, shape, jnp.bfloat16, spec)
    values = _abstract_array(setup, shape, TYPES[setup.weights], spec)
    if setup.weights != "int4":
        return values

    # Groups lie along the model's width, which tensor parallelism never splits.
    group_axis = len(stack_shape) + weight.axes.index("embed")
    width_per_device = values.sharding.shard_shape(shape)[group_axis]
    group_size = gcd(LANGUAGE_MODEL.weights_per_scale, width_per_device)
    scales_shape = list(shape)
    scales_shape[group_axis] //= group_size
    return GroupQuantised(values, _abstract_array(setup, tuple(scales_shape), jnp.bfloat16, spec))


def _abstract_array(
    setup: Setup, shape: tuple[int, ...], dtype: DTypeLike, spec: P
) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(setup.mesh, spec))
