"""The U-Nets of diffusion models: Stable Diffusion's, with its encoders, and Imagen's."""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models.base import Batch, Model, Settings, Shapes, repeated, squared_error
from benchmarks.models.blocks import Attention, Mlp
from benchmarks.models.encoders import PreNormBlock, Sizes

_TIME_WIDENING = 4  # The embedding of the time is so many times as wide as the first level.
_MLP_WIDENING = 4
_LONGEST_PERIOD = 10_000
_OPEN_CLIP_H = Sizes(layers=23, width=1024, heads=16, mlp_width=4096)  # Its last layer is not run.
_CLIP_VOCAB = 49_408
_FROZEN = "frozen_"  # A module whose name starts so is not trained.


def time_embedding(settings: Settings, times: Array, width: int) -> Array:
    """Returns `[batch, width]` features of each example's level of noise."""
    angles = times[:, None] * _LONGEST_PERIOD ** -jnp.linspace(0, 1, width // 8)
    waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return nn.Dense(width, **settings.types)(nn.silu(nn.Dense(width, **settings.types)(waves)))


def _convolution(settings: Settings, features: int, stride: int = 1) -> nn.Module:
    return nn.Conv(features, (3, 3), stride, **settings.types)


def _doubled(images: Array) -> Array:
    return images.repeat(2, axis=1).repeat(2, axis=2)


class ResidualBlock(nn.Module):
    """Two convolutions with group norms. The embedding of the time, if any, is added in between."""

    settings: Settings
    features: int
    groups: int

    @nn.compact
    def __call__(self, images: Array, time: Array | None = None) -> Array:
        settings = self.settings
        norm = partial(nn.GroupNorm, self.groups, **settings.types)
        hidden = _convolution(settings, self.features)(nn.silu(norm()(images)))
        if time is not None:
            hidden += nn.Dense(self.features, **settings.types)(nn.silu(time))[:, None, None]
        hidden = _convolution(settings, self.features)(nn.silu(norm()(hidden)))
        if images.shape[-1] != self.features:
            images = nn.Conv(self.features, (1, 1), **settings.types)(images)
        return images + hidden


class CrossAttentionBlock(nn.Module):
    """Attention among the pixels, attention to the text, and a gated MLP."""

    settings: Settings
    heads: int

    @nn.compact
    def __call__(self, tokens: Array, text: Array) -> Array:
        settings = self.settings
        width = tokens.shape[-1]
        norm = partial(nn.LayerNorm, **settings.types)
        attention = partial(Attention, settings, self.heads, width // self.heads, use_bias=False)
        tokens += attention()(norm()(tokens))
        tokens += attention()(norm()(tokens), text)
        return tokens + Mlp(settings, _MLP_WIDENING * width, is_gated=True)(norm()(tokens))


class SpatialTransformer(nn.Module):
    """Stable Diffusion's transformer, whose tokens are the pixels."""

    settings: Settings
    layers: int
    heads: int
    groups: int

    @nn.compact
    def __call__(self, images: Array, text: Array) -> Array:
        settings = self.settings
        width = images.shape[-1]
        normalised = nn.GroupNorm(self.groups, **settings.types)(images)
        tokens = nn.Dense(width, **settings.types)(normalised.reshape(len(images), -1, width))
        tokens = repeated(CrossAttentionBlock, self.layers, settings, self.heads)(tokens, text)
        return images + nn.Dense(width, **settings.types)(tokens).reshape(images.shape)


class JointAttention(nn.Module):
    """Imagen's attention, in which each pixel attends to all pixels and to the text at once."""

    settings: Settings
    heads: int
    depth: int
    groups: int

    @nn.compact
    def __call__(self, images: Array, text: Array) -> Array:
        settings = self.settings
        width = images.shape[-1]
        normalised = nn.GroupNorm(self.groups, **settings.types)(images)
        tokens = normalised.reshape(len(images), -1, width)
        context = jnp.concatenate([tokens, nn.Dense(width, **settings.types)(text)], axis=1)
        attended = Attention(settings, self.heads, self.depth)(tokens, context)
        return images + attended.reshape(images.shape)


class UNet(Model):
    """A U-Net that predicts the noise in an image. A subclass says how it attends and resamples.

    Attributes:
        image: the side and the channels of an image.
        text: the length and the width of the encoded text.
        widths: the features at each level, from the finest to the coarsest.
        blocks: the residual blocks of a level on the way down. On the way up it has one more.
        groups: the groups of its norms.
    """

    image: tuple[int, int]
    text: tuple[int, int]
    widths: tuple[int, ...]
    blocks: int
    groups: int

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        side, channels = self.image
        images = jax.ShapeDtypeStruct((batch, side, side, channels), self.settings.dtype)
        return {
            "images": images,
            "noise": images,
            "times": jax.ShapeDtypeStruct((batch,), jnp.float32),
            "text": jax.ShapeDtypeStruct((batch, *self.text), self.settings.dtype),
        }

    @nn.nowrap
    def loss(self, outputs: Array, batch: Batch) -> Array:
        return squared_error(outputs, batch["noise"])

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        images, text = self.encoded(batch)
        time = time_embedding(settings, batch["times"], _TIME_WIDENING * self.widths[0])
        coarsest = len(self.widths) - 1

        images = _convolution(settings, self.widths[0])(images + batch["noise"])
        skips = [images]
        for level, width in enumerate(self.widths):
            for _ in range(self.blocks):
                images = self.attended(self.residual(images, time, width), text, level)
                skips.append(images)
            if level < coarsest:
                images = self.halved(images, time)
                skips.append(images)

        images = self.attended(self.residual(images, time, self.widths[-1]), text, None)
        images = self.residual(images, time, self.widths[-1])

        for level in range(coarsest, -1, -1):
            for _ in range(self.blocks + 1):
                joined = jnp.concatenate([images, skips.pop()], axis=-1)
                images = self.attended(self.residual(joined, time, self.widths[level]), text, level)
            if level > 0:
                images = self.doubled(images, time)

        images = nn.silu(nn.GroupNorm(self.groups, **settings.types)(images))
        return _convolution(settings, self.image[1])(images)

    @nn.nowrap
    def residual(self, images: Array, time: Array, features: int) -> Array:
        """Applies a residual block."""
        return _JITTED_RESIDUAL_BLOCK(self.settings, features, self.groups)(images, time)

    @nn.nowrap
    def encoded(self, batch: Batch) -> tuple[Array, Array]:
        """Returns the image and the text, as the first layers read them."""
        return batch["images"], batch["text"]

    @nn.nowrap
    def attended(self, images: Array, text: Array, level: int | None) -> Array:
        """Applies any attention that this level has. None stands for the middle block."""
        raise NotImplementedError

    @nn.nowrap
    def halved(self, images: Array, time: Array) -> Array:
        """Returns the images at half of their side."""
        raise NotImplementedError

    @nn.nowrap
    def doubled(self, images: Array, time: Array) -> Array:
        """Returns the images at twice their side."""
        raise NotImplementedError


# Equal blocks are traced only once if they are jitted. The program stays the same.
_JITTED_RESIDUAL_BLOCK = nn.jit(ResidualBlock)
_JITTED_SPATIAL_TRANSFORMER = nn.jit(SpatialTransformer)
_JITTED_JOINT_ATTENTION = nn.jit(JointAttention)


class StableDiffusion(UNet):
    """Stable Diffusion's U-Net, whose images are the latents of an autoencoder.

    Attributes:
        layers: the transformer's layers at each level, followed by those of the middle block.
        heads: the heads of attention at each level.
        encoder_widths: if given, a step starts from pixels and tokens. A frozen autoencoder with
            these widths encodes the pixels, and a frozen OpenCLIP the tokens.
    """

    layers: tuple[int, ...]
    heads: tuple[int, ...]
    encoder_widths: tuple[int, ...] = ()

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        shapes = super().inputs(batch)
        if self.encoder_widths:
            side = self.image[0] * 2 ** (len(self.encoder_widths) - 1)
            shapes["images"] = jax.ShapeDtypeStruct((batch, side, side, 3), self.settings.dtype)
            shapes["text"] = jax.ShapeDtypeStruct((batch, self.text[0]), jnp.int32)
        return shapes

    @nn.nowrap
    def trains(self, path: str) -> bool:
        return _FROZEN not in path

    @nn.nowrap
    def encoded(self, batch: Batch) -> tuple[Array, Array]:
        if not self.encoder_widths:
            return super().encoded(batch)
        settings = replace(self.settings, is_training=False)
        encoder = ImageEncoder(settings, self.encoder_widths, self.groups, name=f"{_FROZEN}images")
        latents = encoder(batch["images"])[..., : self.image[1]]
        embedding = nn.Embed(
            _CLIP_VOCAB, _OPEN_CLIP_H.width, name=f"{_FROZEN}tokens", **settings.types
        )
        layers = repeated(
            PreNormBlock, _OPEN_CLIP_H.layers, settings, _OPEN_CLIP_H, name=f"{_FROZEN}text"
        )
        return latents, layers(embedding(batch["text"]))

    @nn.nowrap
    def attended(self, images: Array, text: Array, level: int | None) -> Array:
        index = -1 if level is None else level
        if not self.layers[index]:
            return images
        sizes = (self.layers[index], self.heads[index], self.groups)
        return _JITTED_SPATIAL_TRANSFORMER(self.settings, *sizes)(images, text)

    @nn.nowrap
    def halved(self, images: Array, time: Array) -> Array:
        return _convolution(self.settings, images.shape[-1], stride=2)(images)

    @nn.nowrap
    def doubled(self, images: Array, time: Array) -> Array:
        return _convolution(self.settings, images.shape[-1])(_doubled(images))


class ImageEncoder(nn.Module):
    """The encoder of Stable Diffusion's autoencoder. It gives the latents' mean and variance."""

    settings: Settings
    widths: tuple[int, ...]
    groups: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        settings = self.settings
        block = partial(_JITTED_RESIDUAL_BLOCK, settings, groups=self.groups)
        images = _convolution(settings, self.widths[0])(images)
        for level, width in enumerate(self.widths):
            if level > 0:
                images = _convolution(settings, images.shape[-1], stride=2)(images)
            images = block(width)(block(width)(images))

        width = self.widths[-1]
        images = block(width)(images)
        tokens = nn.GroupNorm(self.groups, **settings.types)(images).reshape(len(images), -1, width)
        attention = Attention(replace(settings, flash_from=None), heads=1, depth=width)
        images = block(width)(images + attention(tokens).reshape(images.shape))
        images = nn.silu(nn.GroupNorm(self.groups, **settings.types)(images))
        return _convolution(settings, features=8)(images)


class Imagen(UNet):
    """Imagen's base model, which works on pixels, and resamples with residual blocks."""

    attended_sides: tuple[int, ...]
    heads: int
    depth: int
    text_width: int

    @nn.nowrap
    def encoded(self, batch: Batch) -> tuple[Array, Array]:
        return batch["images"], nn.Dense(self.text_width, **self.settings.types)(batch["text"])

    @nn.nowrap
    def attended(self, images: Array, text: Array, level: int | None) -> Array:
        if images.shape[1] not in self.attended_sides:
            return images
        attention = _JITTED_JOINT_ATTENTION(self.settings, self.heads, self.depth, self.groups)
        return attention(images, text)

    @nn.nowrap
    def halved(self, images: Array, time: Array) -> Array:
        return self.residual(nn.avg_pool(images, (2, 2), (2, 2)), time, images.shape[-1])

    @nn.nowrap
    def doubled(self, images: Array, time: Array) -> Array:
        return self.residual(_doubled(images), time, images.shape[-1])
