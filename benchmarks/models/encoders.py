"""Transformers that only encode: BERT, the vision transformer, and Segment Anything's encoder."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models.base import Batch, Model, Settings, Shapes, repeated, squared_error
from benchmarks.models.blocks import Attention, Mlp, attend
from benchmarks.models.convnets import Classifier


class Sizes(NamedTuple):
    """The sizes of a stack of transformer blocks."""

    layers: int
    width: int
    heads: int
    mlp_width: int

    @property
    def depth(self) -> int:
        return self.width // self.heads


class PostNormBlock(nn.Module):
    """BERT's block, which normalises after each residual sum."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens: Array, padding_bias: Array) -> Array:
        settings = self.settings
        attention = Attention(settings, self.sizes.heads, self.sizes.depth)
        tokens += settings.dropped(attention(tokens, bias=padding_bias))
        tokens = nn.LayerNorm(**settings.types)(tokens)
        tokens += settings.dropped(Mlp(settings, self.sizes.mlp_width)(tokens))
        return nn.LayerNorm(**settings.types)(tokens)


class PreNormBlock(nn.Module):
    """The block of a vision transformer, and of CLIP's text encoder."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        settings = self.settings
        attention = Attention(settings, self.sizes.heads, self.sizes.depth)
        tokens += settings.dropped(attention(nn.LayerNorm(**settings.types)(tokens)))
        mlp = Mlp(settings, self.sizes.mlp_width)
        return tokens + settings.dropped(mlp(nn.LayerNorm(**settings.types)(tokens)))


class Bert(Model):
    """BERT, which predicts its `masked_positions` or, if it has none, one of its `classes`."""

    sizes: Sizes
    length: int
    vocab: int
    masked_positions: int = 0
    classes: int = 0

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        tokens = jax.ShapeDtypeStruct((batch, self.length), jnp.int32)
        if not self.masked_positions:
            return {"tokens": tokens, "labels": jax.ShapeDtypeStruct((batch,), jnp.int32)}
        masked = jax.ShapeDtypeStruct((batch, self.masked_positions), jnp.int32)
        return {"tokens": tokens, "positions": masked, "labels": masked}

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        width = self.sizes.width
        embedding = nn.Embed(self.vocab, width, **settings.types)
        positions = nn.Embed(self.length, width, **settings.types)(jnp.arange(self.length))
        tokens = nn.LayerNorm(**settings.types)(embedding(batch["tokens"]) + positions)

        is_padding = batch["tokens"][:, None, None] == 0
        padding_bias = jnp.where(is_padding, jnp.finfo(settings.dtype).min, 0)
        layers = repeated(PostNormBlock, self.sizes.layers, settings, self.sizes)
        tokens = layers(settings.dropped(tokens), padding_bias.astype(settings.dtype))

        if not self.masked_positions:
            pooled = nn.tanh(nn.Dense(width, **settings.types)(tokens[:, 0]))
            return nn.Dense(self.classes, **settings.types)(pooled)
        masked = jnp.take_along_axis(tokens, batch["positions"][..., None], axis=1)
        masked = nn.gelu(nn.Dense(width, **settings.types)(masked))
        return embedding.attend(nn.LayerNorm(**settings.types)(masked))


class VisionTransformer(Classifier):
    """A vision transformer, which classifies by a token of its own."""

    sizes: Sizes
    patch: int

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        width = self.sizes.width
        patches = nn.Conv(width, (self.patch,) * 2, self.patch, "VALID", **settings.types)
        tokens = patches(batch["images"]).reshape(len(batch["images"]), -1, width)
        class_token = self.param("class_token", nn.initializers.zeros, (1, 1, width))
        class_tokens = jnp.tile(class_token.astype(settings.dtype), (len(tokens), 1, 1))
        tokens = jnp.concatenate([class_tokens, tokens], axis=1)
        tokens += nn.Embed(tokens.shape[1], width, **settings.types)(jnp.arange(tokens.shape[1]))

        tokens = repeated(PreNormBlock, self.sizes.layers, settings, self.sizes)(tokens)
        features = nn.LayerNorm(**settings.types)(tokens)[:, 0]
        return nn.Dense(self.classes, **settings.types)(features)


class WindowedBlock(nn.Module):
    """A block of ViTDet, which attends within squares of `[batch, side, side, width]` patches."""

    settings: Settings
    sizes: Sizes
    window: int

    @nn.compact
    def __call__(self, patches: Array) -> Array:
        settings = self.settings
        batch, side, _, width = patches.shape
        window = self.window
        padding = -side % window
        count = (side + padding) // window

        normalised = nn.LayerNorm(**settings.types)(patches)
        padded = jnp.pad(normalised, [(0, 0), (0, padding), (0, padding), (0, 0)])
        windows = padded.reshape(batch, count, window, count, window, width).swapaxes(2, 3)
        attended = self._attention(windows.reshape(-1, window * window, width))
        windows = attended.reshape(batch, count, count, window, window, width).swapaxes(2, 3)
        patches += windows.reshape(padded.shape)[:, :side, :side]
        mlp = Mlp(settings, self.sizes.mlp_width)
        return patches + mlp(nn.LayerNorm(**settings.types)(patches))

    def _attention(self, tokens: Array) -> Array:
        """Attends with a bias for the distance in rows, plus one for the distance in columns."""
        settings = self.settings
        heads = self.sizes.heads
        depth = self.sizes.depth
        query, key, value = (
            settings.dense((heads, depth), name)(tokens) for name in ("query", "key", "value")
        )
        positions = jnp.arange(self.window)
        distances = positions[:, None] - positions + self.window - 1
        of_rows = nn.Embed(2 * self.window - 1, depth, **settings.types)(distances)
        of_columns = nn.Embed(2 * self.window - 1, depth, **settings.types)(distances)
        grid = query.reshape(-1, self.window, self.window, heads, depth)
        row_bias = jnp.einsum("brchd,rkd->bhrck", grid, of_rows)
        column_bias = jnp.einsum("brchd,ckd->bhrck", grid, of_columns)
        bias = row_bias[..., :, None] + column_bias[..., None, :]
        length = tokens.shape[1]
        attended = attend(settings, query, key, value, bias.reshape(-1, heads, length, length))
        return settings.dense(self.sizes.width, "out", axis=(-2, -1))(attended)


class SegmentAnythingEncoder(Model):
    """Segment Anything's encoder of images. Only its `global_layers` attend beyond a window."""

    sizes: Sizes
    side: int
    patch: int
    window: int
    global_layers: tuple[int, ...]
    neck: int

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        grid = self.side // self.patch
        return {
            "images": jax.ShapeDtypeStruct((batch, self.side, self.side, 3), self.settings.dtype),
            "targets": jax.ShapeDtypeStruct((batch, grid, grid, self.neck), jnp.float32),
        }

    @nn.nowrap
    def loss(self, outputs: Array, batch: Batch) -> Array:
        return squared_error(outputs, batch["targets"])

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        embedding = nn.Conv(self.sizes.width, (self.patch,) * 2, self.patch, **settings.types)
        patches = embedding(batch["images"])
        patches += self.param("positions", nn.initializers.zeros, patches.shape[1:])
        jitted = nn.jit(WindowedBlock)  # Equal blocks are then traced only once.
        for layer in range(self.sizes.layers):
            window = patches.shape[1] if layer in self.global_layers else self.window
            patches = jitted(settings, self.sizes, window)(patches)
        for size in (1, 3):
            patches = nn.Conv(self.neck, (size, size), use_bias=False, **settings.types)(patches)
            patches = nn.LayerNorm(**settings.types)(patches)
        return patches
