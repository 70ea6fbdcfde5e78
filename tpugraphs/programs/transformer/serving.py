"""Serving: a prompt fills a cache of keys and values, and each further token reads all of it.

A layer caches two arrays of `[batch, heads, length, depth]`: its keys and its values. With latent
attention they are the two parts of a `Latent`, and have one head. The caches of the layers of one
kind are stacked along a first axis, as their weights are.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from tpugraphs.programs.transformer.attention import attend, dot_attention, masked_softmax
from tpugraphs.programs.transformer.dimensions import LayerKind, layer_kinds
from tpugraphs.programs.transformer.layers import apply_layer, embed
from tpugraphs.programs.transformer.matmuls import Weights, dequantised
from tpugraphs.programs.transformer.projections import (
    Latent,
    project,
    project_latent,
    project_query,
    rms_norm,
)
from tpugraphs.programs.transformer.setup import TYPES, Setup

Cache = list[Array]  # The two cached arrays of one layer, or of a stack of layers.
# From layer to layer, decoding carries the residual, the stack's cache and the layer's index.
_DecodeState = tuple[Array, Cache, Array | int]


def prefill_step(setup: Setup, weights: Weights, tokens: Array) -> tuple[Array, list[Cache]]:
    """Reads prompts of `[batch, length]`, and returns the next tokens and each stack's cache.

    A layer with a window caches only the last tokens, which lie within it.
    """
    positions = jnp.arange(setup.length)

    def attend_and_cache(window: int, layer_weights: Weights, inputs: Array) -> tuple[Array, Cache]:
        query, key, value, latent = project(setup, layer_weights, inputs, positions)
        entries = [key, value] if latent is None else _as_one_head(latent)
        cache = []
        for entry in entries:
            in_window = entry[:, -window:]  # A window of 0 takes all tokens.
            cache.append(in_window.swapaxes(1, 2).astype(TYPES[setup.cache]))
        return attend(setup, query, key, value, window), cache

    def prefill_layer(
        layer_kind: LayerKind, residual: Array, stored_weights: Weights
    ) -> tuple[Array, Cache]:
        attention = partial(attend_and_cache, layer_kind.window)
        return apply_layer(setup, layer_kind, stored_weights, residual, attention)

    residual = embed(setup, weights, tokens, positions)
    caches = []
    for layer_kind, stack in zip(layer_kinds(setup.model), weights["layers"], strict=True):
        residual, cache = jax.lax.scan(partial(prefill_layer, layer_kind), residual, stack)
        caches.append(cache)
    return _next_tokens(setup, weights, residual[:, -1]), caches


def decode_step(
    setup: Setup, weights: Weights, caches: list[Cache], tokens: Array, position: Array
) -> tuple[Array, list[Cache]]:
    """Writes `[batch]` tokens into the caches at `position`, and returns the next and the caches.

    The scan carries a whole stack's cache, so that XLA can update it in place.
    """
    attend_to_cache = _attend_to_latents if setup.model.kv_rank else _attend_to_keys

    def decode_layer(
        layer_kind: LayerKind, state: _DecodeState, stored_weights: Weights
    ) -> tuple[_DecodeState, None]:
        residual, cache, layer_index = state
        attention = partial(attend_to_cache, setup, cache, layer_index, position)
        residual, cache = apply_layer(setup, layer_kind, stored_weights, residual, attention)
        return (residual, cache, layer_index + 1), None

    residual = embed(setup, weights, tokens[:, None], position[None])
    updated_caches = []
    stacks = zip(layer_kinds(setup.model), weights["layers"], caches, strict=True)
    for layer_kind, stack, cache in stacks:
        state: _DecodeState = (residual, cache, 0)
        state, _ = jax.lax.scan(partial(decode_layer, layer_kind), state, stack)
        residual, updated_cache, _ = state
        updated_caches.append(updated_cache)
    return _next_tokens(setup, weights, residual[:, 0]), updated_caches


def _attend_to_keys(
    setup: Setup,
    cache: Cache,
    layer_index: Array | int,
    position: Array,
    weights: Weights,
    inputs: Array,
) -> tuple[Array, Cache]:
    """Caches one token's key and value, and attends to all that the layer has cached."""
    query, key, value, _ = project(setup, weights, inputs, position[None])
    cache = _write_token(cache, [key, value], layer_index, position)
    keys, values = (stack[layer_index] for stack in cache)
    is_seen = jnp.arange(keys.shape[2]) <= position
    return dot_attention(query, keys, values, is_seen, kv_layout="bksd"), cache


def _attend_to_latents(
    setup: Setup,
    cache: Cache,
    layer_index: Array | int,
    position: Array,
    weights: Weights,
    inputs: Array,
) -> tuple[Array, Cache]:
    """Caches one token's latent, and attends to all that the layer has cached.

    As in DeepSeek-V2, the keys' projection is absorbed into the query, and the values' projection
    comes after attention. So no key or value is ever made. In the formulas, `b` is the batch, `h`
    the head, `d` its depth, `r` the latent's rank, and `s` the position in the cache.
    """
    model = setup.model
    dtype = inputs.dtype
    latent = project_latent(setup, weights, inputs, position[None])
    cache = _write_token(cache, _as_one_head(latent), layer_index, position)
    compressed, rotary_keys = (stack[layer_index, :, 0].astype(dtype) for stack in cache)
    key_matrix = dequantised(weights["key"], dtype).reshape(model.kv_rank, model.heads, -1)
    value_matrix = dequantised(weights["value"], dtype).reshape(model.kv_rank, model.heads, -1)

    query = project_query(setup, weights, inputs, position[None])[:, 0]
    absorbed_query = jnp.einsum("bhd,rhd->bhr", query[..., : model.head_dim], key_matrix)
    logits = jnp.einsum("bhr,bsr->bhs", absorbed_query, compressed)
    logits += jnp.einsum("bhd,bsd->bhs", query[..., model.head_dim :], rotary_keys)
    is_seen = jnp.arange(compressed.shape[1]) <= position
    probabilities = masked_softmax(logits, is_seen)
    attended_latents = jnp.einsum("bhs,bsr->bhr", probabilities, compressed)
    attended = jnp.einsum("bhr,rhd->bhd", attended_latents, value_matrix)
    return attended[:, None], cache


def _as_one_head(latent: Latent) -> list[Array]:
    """Returns the two parts of a latent as `[batch, length, 1, depth]`, like keys and values."""
    return [part[:, :, None] for part in latent]


def _write_token(
    cache: Cache, entries: list[Array], layer_index: Array | int, position: Array
) -> Cache:
    """Writes one token's entries, of `[batch, 1, heads, depth]`, into one layer of a stack's cache.

    The cache of a layer with a window is a ring buffer.
    """
    updated_cache = []
    for stack, entry in zip(cache, entries, strict=True):
        cached_length = stack.shape[3]
        update = entry.swapaxes(1, 2)[None].astype(stack.dtype)
        start = (layer_index, 0, 0, position % cached_length, 0)
        updated_cache.append(jax.lax.dynamic_update_slice(stack, update, start))
    return updated_cache


@jax.named_scope("head")
def _next_tokens(setup: Setup, weights: Weights, last_residual: Array) -> Array:
    """Decodes greedily: returns the likeliest token after each row of `[batch, d_model]`."""
    head = weights.get("head", weights["embedding"]).astype(setup.dtype)
    logits = rms_norm(last_residual, weights["norm"]) @ head.T
    return logits.argmax(axis=-1).astype(jnp.int32)
