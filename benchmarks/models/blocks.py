"""The parts of a transformer's block: attention, the MLP, and rotary positions.

Queries, keys and values are `[batch, length, heads, depth]`. The names of the dense layers decide
how tensor parallelism splits them, in `steps.py`.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from benchmarks.models.base import Settings
from tpugraphs.programs.transformer.attention import flash

_ROTARY_BASE = 10_000


def attend(
    settings: Settings,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    *,
    is_causal: bool = False,
    dropout_axes: tuple[int, ...] = (),
) -> Array:
    """Applies attention, with the flash kernel if the settings ask for it at this length."""
    if settings.flash_from and key.shape[1] >= settings.flash_from:
        return _flash_on_mesh(settings, query * query.shape[-1] ** -0.5, key, value, is_causal)
    mask = nn.make_causal_mask(query[:1, :, 0, 0], dtype=bool) if is_causal else None
    weights = nn.dot_product_attention_weights(query, key, bias, mask, dtype=settings.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", settings.dropped(weights, dropout_axes), value)


def _flash_on_mesh(
    settings: Settings, query: Array, key: Array, value: Array, is_causal: bool
) -> Array:
    """Applies the flash kernel. If sequences are split, each device gathers all their keys."""
    kernel = partial(flash, is_causal=is_causal)
    if settings.mesh is None:
        return kernel(query, key, value)
    split = P(settings.batch_axes, settings.length_axis)
    whole = P(settings.batch_axes)
    on_mesh = jax.shard_map(
        kernel, mesh=settings.mesh, in_specs=(split, whole, whole), out_specs=split, check_vma=False
    )
    return on_mesh(query, key, value)


def rotated(heads: Array) -> Array:
    """Applies rotary position embeddings to queries or keys."""
    _, length, _, depth = heads.shape
    frequencies = _ROTARY_BASE ** -(jnp.arange(0, depth, 2) / depth)
    angles = jnp.arange(length)[:, None, None] * frequencies
    cosines = jnp.cos(angles)
    sines = jnp.sin(angles)
    first, second = jnp.split(heads, 2, axis=-1)
    halves = [first * cosines - second * sines, second * cosines + first * sines]
    return jnp.concatenate(halves, axis=-1).astype(heads.dtype)


class Attention(nn.Module):
    """Attention with its four projections. It attends to `context`, or else to its own inputs."""

    settings: Settings
    heads: int
    depth: int
    use_bias: bool = True
    is_causal: bool = False
    dropout_axes: tuple[int, ...] = ()

    @nn.compact
    def __call__(
        self, inputs: Array, context: Array | None = None, bias: Array | None = None
    ) -> Array:
        dense = partial(self.settings.dense, use_bias=self.use_bias)
        source = inputs if context is None else context
        query = dense((self.heads, self.depth), "query")(inputs)
        key = dense((self.heads, self.depth), "key")(source)
        value = dense((self.heads, self.depth), "value")(source)
        attended = attend(
            self.settings,
            query,
            key,
            value,
            bias,
            is_causal=self.is_causal,
            dropout_axes=self.dropout_axes,
        )
        return dense(inputs.shape[-1], "out", axis=(-2, -1))(attended)


class Mlp(nn.Module):
    """Two dense layers around a GELU, which a third may gate."""

    settings: Settings
    width: int
    is_gated: bool = False
    use_bias: bool = True

    @nn.compact
    def __call__(self, inputs: Array, dropout_axes: tuple[int, ...] | None = None) -> Array:
        """Applies the layers. The hidden units drop out only if `dropout_axes` is given."""
        dense = partial(self.settings.dense, use_bias=self.use_bias)
        hidden = nn.gelu(dense(self.width, "up")(inputs))
        if self.is_gated:
            hidden *= dense(self.width, "gate")(inputs)
        if dropout_axes is not None:
            hidden = self.settings.dropped(hidden, dropout_axes)
        return dense(inputs.shape[-1], "down")(hidden)
