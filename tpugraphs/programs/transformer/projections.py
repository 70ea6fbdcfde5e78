"""The projections from a layer's input to attention's queries, keys and values.

The `inputs` here are `[batch, length, d_model]`, and their `positions` are `[length]`. In the
formulas, `b` is the batch, `l` the length, `e` the input's width, `r` a latent's rank, `h` the
head, `d` its depth, and `f` all heads' features in one axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tpugraphs.programs.transformer.matmuls import GroupQuantised, Weights, product
from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.programs.transformer.sharding import split_by_head

# These two are the usual values. Neither changes a cost.
_NORM_EPSILON = 1e-6
_ROPE_BASE = 10_000.0


class Latent(NamedTuple):
    """What multi-head latent attention makes keys and values from, and all that it caches.

    Attributes:
        compressed: `[batch, length, kv_rank]`.
        rotary_key: `[batch, length, rope_dim]`, the part of the key that all heads share.
    """

    compressed: Array
    rotary_key: Array


class Projected(NamedTuple):
    """The operands of attention.

    Attributes:
        query: `[batch, length, heads, depth]`.
        key: `[batch, length, kv_heads, depth]`.
        value: `[batch, length, kv_heads, value_depth]`.
        latent: what the keys and values were made from, if the model has latent attention.
    """

    query: Array
    key: Array
    value: Array
    latent: Latent | None


def rms_norm(activations: Array, scale: Array | None) -> Array:
    """Applies RMSNorm along the last axis, in float32. Without a `scale`, it does nothing."""
    if scale is None:
        return activations
    wide = activations.astype(jnp.float32)
    mean_square = jnp.mean(wide * wide, axis=-1, keepdims=True)
    normalised = wide * jax.lax.rsqrt(mean_square + _NORM_EPSILON)
    return normalised.astype(activations.dtype) * scale.astype(activations.dtype)


def project(setup: Setup, weights: Weights, inputs: Array, positions: Array) -> Projected:
    """Returns the queries, keys and values of these tokens, with their positions applied."""
    model = setup.model
    latent = project_latent(setup, weights, inputs, positions) if model.kv_rank else None
    query = project_query(setup, weights, inputs, positions)

    kv_inputs = inputs if latent is None else latent.compressed
    key = _project_kv_heads(setup, kv_inputs, weights["key"])
    key = rms_norm(key, weights.get("key_norm"))
    value = _project_kv_heads(setup, kv_inputs, weights["value"])
    if latent is not None:
        rotary_shape = (*key.shape[:3], model.rope_dim)
        rotary_key = jnp.broadcast_to(latent.rotary_key[:, :, None], rotary_shape)
        key = jnp.concatenate([key, rotary_key], axis=-1)
    elif not model.positions:
        key = rotate(key, positions)

    query = checkpoint_name(split_by_head(setup, query), "qkv")
    key = checkpoint_name(split_by_head(setup, key), "qkv")
    value = checkpoint_name(split_by_head(setup, value), "qkv")
    return Projected(query, key, value, latent)


def project_query(setup: Setup, weights: Weights, inputs: Array, positions: Array) -> Array:
    """Returns the scaled queries. In latent attention only their last `rope_dim` entries rotate."""
    model = setup.model
    if model.q_rank:
        compressed = product("ble,er->blr", inputs, weights["query_down"], setup.matmuls)
        inputs = rms_norm(compressed, weights["query_down_norm"])
    query = product("ble,ehd->blhd", inputs, weights["query"], setup.matmuls)
    query = rms_norm(split_by_head(setup, query), weights.get("query_norm"))
    if model.kv_rank:
        rotary_query = rotate(query[..., model.head_dim :], positions)
        query = jnp.concatenate([query[..., : model.head_dim], rotary_query], axis=-1)
    elif not model.positions:
        query = rotate(query, positions)
    depth = query.shape[-1]
    return query * depth**-0.5


def project_latent(setup: Setup, weights: Weights, inputs: Array, positions: Array) -> Latent:
    """Returns the narrow projection of these tokens that latent attention works from."""
    rank = setup.model.kv_rank
    projection = product("ble,er->blr", inputs, weights["kv_down"], setup.matmuls)
    compressed = rms_norm(projection[..., :rank], weights["kv_down_norm"])
    key_as_one_head = projection[:, :, None, rank:]
    rotary_key = rotate(key_as_one_head, positions)[:, :, 0]
    return Latent(compressed, rotary_key)


def _project_kv_heads(setup: Setup, inputs: Array, matrix: Array | GroupQuantised) -> Array:
    """Returns keys or values of `[batch, length, kv_heads, depth]`."""
    batch, length, _ = inputs.shape
    features = split_by_head(setup, product("ble,ef->blf", inputs, matrix, setup.matmuls))
    return features.reshape(batch, length, setup.model.kv_heads, -1)


def rotate(heads: Array, positions: Array) -> Array:
    """Applies rotary position embeddings (RoPE) to `[batch, length, heads, depth]`.

    Each entry of the depth's first half turns with one of the second. An odd entry stays as it is.
    """
    pairs = heads.shape[-1] // 2
    positions = positions[:, None, None]
    frequencies = _ROPE_BASE ** -(jnp.arange(pairs) / max(pairs, 1))
    angles = positions * frequencies
    sine = jnp.sin(angles).astype(heads.dtype)
    cosine = jnp.cos(angles).astype(heads.dtype)
    first, second, unpaired = jnp.split(heads, [pairs, 2 * pairs], axis=-1)
    parts = [first * cosine - second * sine, second * cosine + first * sine]
    if unpaired.size:
        parts.append(unpaired)
    return jnp.concatenate(parts, axis=-1)
