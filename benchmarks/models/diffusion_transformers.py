"""Transformers that denoise the patches of an image or a video: FLUX and Wan."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models.base import Batch, Model, Settings, Shapes, repeated, squared_error
from benchmarks.models.blocks import Attention, Mlp, attend, rotated
from benchmarks.models.encoders import Sizes
from benchmarks.models.unets import time_embedding

_TEXT_WIDTH = 4096  # Both models read the output of a T5 of this width.

_Heads = tuple[Array, Array, Array]


def _modulations(settings: Settings, time: Array, count: int) -> list[Array]:
    """Returns so many `[batch, 1, width]` vectors, which shift, scale or gate the tokens."""
    vectors = nn.Dense(count * time.shape[-1], **settings.types)(nn.silu(time))
    return jnp.split(vectors[:, None], count, axis=-1)


def _modulated(settings: Settings, tokens: Array, shift: Array, scale: Array) -> Array:
    norm = nn.LayerNorm(use_bias=False, use_scale=False, dtype=settings.dtype)
    return norm(tokens) * (1 + scale) + shift


class Projections(nn.Module):
    """Gives queries, keys and values. The first two are normalised."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens: Array) -> _Heads:
        dense = partial(self.settings.dense, (self.sizes.heads, self.sizes.depth))
        norm = partial(nn.RMSNorm, **self.settings.types)
        return norm()(dense("query")(tokens)), norm()(dense("key")(tokens)), dense("value")(tokens)


def _attend_with_positions(settings: Settings, query: Array, key: Array, value: Array) -> Array:
    attended = attend(settings, rotated(query), rotated(key), value)
    return attended.reshape(*attended.shape[:2], -1)


class DoubleBlock(nn.Module):
    """FLUX's first blocks, in which text and image have weights of their own but attend jointly."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, streams: tuple[Array, Array], time: Array) -> tuple[Array, Array]:
        settings = self.settings
        modulations = [_modulations(settings, time, 6) for _ in streams]
        projected = [
            Projections(settings, self.sizes)(_modulated(settings, tokens, shift, scale))
            for tokens, (shift, scale, *_) in zip(streams, modulations, strict=True)
        ]
        joined = [jnp.concatenate(parts, axis=1) for parts in zip(*projected, strict=True)]
        attended = jnp.split(_attend_with_positions(settings, *joined), [streams[0].shape[1]], 1)

        results = []
        for tokens, mixed, vectors in zip(streams, attended, modulations, strict=True):
            _, _, attention_gate, shift, scale, mlp_gate = vectors
            tokens += attention_gate * nn.Dense(self.sizes.width, **settings.types)(mixed)
            mlp = Mlp(settings, self.sizes.mlp_width)
            tokens += mlp_gate * mlp(_modulated(settings, tokens, shift, scale))
            results.append(settings.pinned(tokens))
        return results[0], results[1]


class SingleBlock(nn.Module):
    """FLUX's later blocks, in which attention and the MLP run side by side."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens: Array, time: Array) -> Array:
        settings = self.settings
        shift, scale, gate = _modulations(settings, time, 3)
        inputs = _modulated(settings, tokens, shift, scale)
        attended = _attend_with_positions(settings, *Projections(settings, self.sizes)(inputs))
        hidden = nn.gelu(settings.dense(self.sizes.mlp_width, "up")(inputs))
        joined = jnp.concatenate([attended, hidden], axis=-1)
        return settings.pinned(tokens + gate * settings.dense(self.sizes.width, "down")(joined))


class WanBlock(nn.Module):
    """Wan's block: attention among the video's patches, attention to the text, and an MLP."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens: Array, text: Array, modulations: Array) -> Array:
        settings = self.settings
        sizes = self.sizes
        offsets = self.param("offsets", nn.initializers.zeros, modulations.shape[1:])
        vectors = jnp.split(modulations + offsets.astype(settings.dtype), 6, axis=1)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = vectors

        heads = Projections(settings, sizes)(_modulated(settings, tokens, shift, scale))
        attended = _attend_with_positions(settings, *heads)
        tokens += gate * settings.dense(sizes.width, "out")(attended)
        cross_attention = Attention(settings, sizes.heads, sizes.depth)
        tokens += cross_attention(nn.LayerNorm(**settings.types)(tokens), text)
        mlp = Mlp(settings, sizes.mlp_width)
        tokens += mlp_gate * mlp(_modulated(settings, tokens, mlp_shift, mlp_scale))
        return settings.pinned(tokens)


class DiffusionTransformer(Model):
    """A transformer that predicts the noise in so many `patches`, each of so many `channels`."""

    sizes: Sizes
    patches: int
    channels: int
    text_length: int

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        dtype = self.settings.dtype
        patches = jax.ShapeDtypeStruct((batch, self.patches, self.channels), dtype)
        return {
            "patches": patches,
            "noise": patches,
            "times": jax.ShapeDtypeStruct((batch,), jnp.float32),
            "text": jax.ShapeDtypeStruct((batch, self.text_length, _TEXT_WIDTH), dtype),
        }

    @nn.nowrap
    def loss(self, outputs: Array, batch: Batch) -> Array:
        return squared_error(outputs, batch["noise"])

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        time = time_embedding(settings, batch["times"], self.sizes.width)
        text = nn.Dense(self.sizes.width, **settings.types)(batch["text"])
        tokens = nn.Dense(self.sizes.width, **settings.types)(batch["patches"] + batch["noise"])
        tokens = self.blocks(settings.pinned(tokens), text, time)
        tokens = _modulated(settings, tokens, *_modulations(settings, time, 2))
        return nn.Dense(self.channels, **settings.types)(tokens)

    @nn.nowrap
    def blocks(self, tokens: Array, text: Array, time: Array) -> Array:
        """Passes the patches' tokens through all blocks."""
        raise NotImplementedError


class Flux(DiffusionTransformer):
    """FLUX.1, whose `sizes` count only its double blocks."""

    single_blocks: int

    @nn.nowrap
    def blocks(self, tokens: Array, text: Array, time: Array) -> Array:
        settings = self.settings
        double = repeated(DoubleBlock, self.sizes.layers, settings, self.sizes, name="double")
        single = repeated(SingleBlock, self.single_blocks, settings, self.sizes, name="single")
        joined = jnp.concatenate(double((text, tokens), time), axis=1)
        return single(joined, time)[:, self.text_length :]


class Wan(DiffusionTransformer):
    """Wan 2.1, which makes videos. All its blocks share one projection of the time."""

    @nn.nowrap
    def blocks(self, tokens: Array, text: Array, time: Array) -> Array:
        modulations = jnp.concatenate(_modulations(self.settings, time, 6), axis=1)
        layers = repeated(WanBlock, self.sizes.layers, self.settings, self.sizes)
        return layers(tokens, text, modulations)
