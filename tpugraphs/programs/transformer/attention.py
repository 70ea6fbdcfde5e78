"""Causal attention: by the splash kernel on a TPU, by cuDNN on a GPU, or by plain products.

Queries, keys and values are `[batch, length, heads, depth]`, and the queries are already scaled. A
`window` is the number of tokens that a query sees, itself included, or 0 for all earlier tokens.
"""

from functools import partial
from math import lcm

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import PartitionSpec as P

from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.programs.transformer.splash_blocks import (
    block_size,
    fused_backward_block,
    padded_length,
)
from tpugraphs.xla.internals.absent import traced_platform

_LENGTH_AXIS = 1
_HEADS_AXIS = 2
_DEPTH_AXIS = 3
_MASKED_LOGIT = -1e30  # Softmax turns this into 0. Minus infinity could give NaN.


def attend(setup: Setup, query: Array, key: Array, value: Array, window: int) -> Array:
    """Applies causal attention across the mesh.

    Each device takes whole sequences of some heads, as in DeepSpeed-Ulysses. So the mesh axes that
    elsewhere split the length here split the heads.
    """
    if window >= setup.length:
        window = 0
    head_shards = setup.ways(setup.length_axes)
    key = _repeat_heads(key, head_shards)
    value = _repeat_heads(value, head_shards)

    def attend_on_one_device(query: Array, key: Array, value: Array) -> Array:
        if setup.attention == "flash" and traced_platform() != "cpu":
            return flash(query, key, value, window)
        distances = jnp.arange(setup.length)[:, None] - jnp.arange(setup.length)
        is_seen = (distances >= 0) & (distances < (window or setup.length))
        return checkpoint_name(dot_attention(query, key, value, is_seen), "attn_out")

    # The heads arrive split by `model`. It goes first, so that `context` only divides them further.
    spec = P(setup.batch_axes, None, setup.length_axes[::-1])
    attend_on_mesh = jax.shard_map(
        attend_on_one_device, mesh=setup.mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    return attend_on_mesh(query, key, value)


def flash(query: Array, key: Array, value: Array, window: int = 0, is_causal: bool = True) -> Array:
    """Applies flash attention on one device, with the kernel of the platform that is traced for."""
    if traced_platform() == "gpu":
        return checkpoint_name(_cudnn(query, key, value, window, is_causal), "attn_out")
    return _splash(query, key, value, window, is_causal)


def dot_attention(
    query: Array, key: Array, value: Array, is_seen: Array, kv_layout: str = "bskd"
) -> Array:
    """Applies grouped-query attention by two einsums, which hold all logits at once.

    In the einsums, `b` is the batch, `t` the query's position, `s` the key's position, `k` the
    key-value head, `g` the query head among those that share it, and `d` the depth.

    Args:
        query: `[batch, queries, heads, depth]`.
        key: the keys, in `kv_layout`.
        value: the values, in `kv_layout`.
        is_seen: the mask, which broadcasts to `[queries, keys]`.
        kv_layout: the order of the keys' and values' axes, in the letters above.
    """
    batch, queries, heads, depth = query.shape
    kv_heads = key.shape[kv_layout.index("k")]
    grouped_query = query.reshape(batch, queries, kv_heads, -1, depth)
    logits = jnp.einsum(f"btkgd,{kv_layout}->bkgts", grouped_query, key.astype(query.dtype))
    probabilities = masked_softmax(logits, is_seen)
    attended = jnp.einsum(f"bkgts,{kv_layout}->btkgd", probabilities, value.astype(query.dtype))
    return attended.reshape(batch, queries, heads, -1)


def masked_softmax(logits: Array, is_seen: Array) -> Array:
    """Returns the softmax of the logits that are seen. It works in float32 and keeps their type."""
    # With `where` on the logits, JAX would store the mask at their full size outside a scan.
    masked_logits = logits.astype(jnp.float32) + jnp.where(is_seen, 0, _MASKED_LOGIT)
    return jax.nn.softmax(masked_logits).astype(logits.dtype)


def splash_blocks(queries: int, keys: int, window: int) -> splash.BlockSizes:
    """Returns the splash kernel's blocks for these numbers of queries and keys, before padding."""
    query_block = block_size(queries, window)
    key_block = block_size(keys, window)
    block_sizes = partial(
        splash.BlockSizes,
        block_q=query_block,
        block_kv=key_block,
        block_kv_compute=key_block,
        block_q_dkv=query_block,
        block_kv_dkv_compute=key_block,
    )
    if window:  # Only the backward kernels that are not fused skip what lies outside a window.
        return block_sizes(block_kv_dkv=key_block, block_q_dq=query_block, block_kv_dq=key_block)
    fused_key_block = fused_backward_block(padded_length(keys), key_block)
    return block_sizes(block_kv_dkv=fused_key_block, use_fused_bwd_kernel=True)


def _repeat_heads(key_or_value: Array, shards: int) -> Array:
    """Repeats each head until the heads can be split into this number of shards."""
    heads = key_or_value.shape[_HEADS_AXIS]
    return jnp.repeat(key_or_value, lcm(heads, shards) // heads, axis=_HEADS_AXIS)


def _cudnn(query: Array, key: Array, value: Array, window: int, is_causal: bool) -> Array:
    """Calls cuDNN's kernel, which takes only 16-bit types, and keys and values of one depth."""
    value_depth = value.shape[_DEPTH_AXIS]
    depth = max(key.shape[_DEPTH_AXIS], value_depth)
    operands = [
        _padded(operand, _DEPTH_AXIS, depth).astype(jnp.bfloat16) for operand in (query, key, value)
    ]
    attended = jax.nn.dot_product_attention(
        *operands,
        scale=1.0,
        is_causal=is_causal,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )
    return attended[..., :value_depth].astype(value.dtype)


def _splash(query: Array, key: Array, value: Array, window: int, is_causal: bool) -> Array:
    """Calls the splash kernel, on sequences that are padded to whole blocks.

    The padding comes last, so a causal mask hides it.
    """
    _, queries, heads, _ = query.shape
    keys = key.shape[_LENGTH_AXIS]
    padded_queries = padded_length(queries, window)
    padded_keys = padded_length(keys, window)
    query = _padded(query, _LENGTH_AXIS, padded_queries)
    key = _padded(key, _LENGTH_AXIS, padded_keys)
    value = _padded(value, _LENGTH_AXIS, padded_keys)

    mask: splash.Mask
    if is_causal:
        earlier_keys_seen = (window or padded_keys) - 1
        mask = _Causal((padded_queries, padded_keys), window_size=(earlier_keys_seen, 0), offset=0)
    else:
        mask = splash.FullMask((padded_queries, padded_keys))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash_blocks(queries, keys, window),
        residual_checkpoint_name="attn_out",
    )

    # The kernel takes one sequence, as `[heads, length, depth]`.
    operands = [operand.swapaxes(_LENGTH_AXIS, _HEADS_AXIS) for operand in (query, key, value)]
    attended = jax.vmap(kernel)(*operands)
    return attended.swapaxes(_LENGTH_AXIS, _HEADS_AXIS)[:, :queries]


def _padded(array: Array, axis: int, size: int) -> Array:
    """Appends zeros along an axis until it has this size."""
    if array.shape[axis] == size:
        return array
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, padding)


class _Causal(splash.LocalMask):
    """A causal mask with a window, which is quick to trace for long sequences.

    Splash reads every entry of every block of a mask, to learn whether the block is hidden, seen or
    partly seen. This mask answers with a tiny block of the same sort.
    """

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        queries, keys = block
        # A distance is a query's position minus a key's. Those from 0 to `reach` are seen.
        reach = self.window_size[0] or 0
        least_distance = queries.start - (keys.stop - 1)
        greatest_distance = (queries.stop - 1) - keys.start
        if greatest_distance < 0 or least_distance > reach:
            return np.zeros((1, 1), bool)
        if least_distance >= 0 and greatest_distance <= reach:
            return np.ones((1, 1), bool)
        return np.eye(2, dtype=bool)
