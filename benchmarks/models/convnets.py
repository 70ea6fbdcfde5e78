"""Convolutional classifiers of images: ResNet and EfficientNet."""

from functools import partial
from math import ceil
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models.base import Batch, Model, Settings, Shapes

_BOTTLENECK_EXPANSION = 4
_CHANNEL_MULTIPLE = 8  # EfficientNet rounds its scaled widths to this.
_LEAST_ROUNDED_SHARE = 0.9  # That rounding never takes away more than a tenth.


class Classifier(Model):
    """A model that gives logits for square colour images."""

    side: int
    classes: int

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        return {
            "images": jax.ShapeDtypeStruct((batch, self.side, self.side, 3), self.settings.dtype),
            "labels": jax.ShapeDtypeStruct((batch,), jnp.int32),
        }


def _convolved(
    settings: Settings, images: Array, features: int, size: int, stride: int = 1, groups: int = 1
) -> Array:
    convolution = nn.Conv(
        features, (size, size), stride, feature_group_count=groups, use_bias=False, **settings.types
    )
    return convolution(images)


def _normalised(settings: Settings, images: Array) -> Array:
    return nn.BatchNorm(use_running_average=not settings.is_training, **settings.types)(images)


class Bottleneck(nn.Module):
    """A ResNet's block. With `is_preactivated`, each norm comes before its convolution."""

    settings: Settings
    width: int
    stride: int
    strides_first: bool
    is_preactivated: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        convolved = partial(_convolved, self.settings)
        normalised = partial(_normalised, self.settings)
        features = self.width * _BOTTLENECK_EXPANSION
        first_stride = self.stride if self.strides_first else 1

        inputs = nn.relu(normalised(images)) if self.is_preactivated else images
        hidden = nn.relu(normalised(convolved(inputs, self.width, 1, first_stride)))
        hidden = nn.relu(normalised(convolved(hidden, self.width, 3, self.stride // first_stride)))
        hidden = convolved(hidden, features, 1)

        shortcut = images
        if images.shape != hidden.shape:
            shortcut = convolved(inputs, features, 1, self.stride)
            if not self.is_preactivated:
                shortcut = normalised(shortcut)
        if self.is_preactivated:
            return shortcut + hidden
        return nn.relu(shortcut + normalised(hidden))


class ResNet(Classifier):
    """A ResNet of bottleneck blocks, with so many `blocks` in each stage."""

    blocks: tuple[int, ...]
    width: int
    strides_first: bool = False
    is_preactivated: bool = False

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        images = _convolved(settings, batch["images"], self.width, 7, stride=2)
        if not self.is_preactivated:
            images = nn.relu(_normalised(settings, images))
        images = nn.max_pool(images, (3, 3), (2, 2), "SAME")
        for stage, count in enumerate(self.blocks):
            width = self.width * 2**stage
            for number in range(count):
                stride = 2 if stage > 0 and number == 0 else 1
                block = Bottleneck(
                    settings, width, stride, self.strides_first, self.is_preactivated
                )
                images = block(images)
        if self.is_preactivated:
            images = nn.relu(_normalised(settings, images))
        return nn.Dense(self.classes, **settings.types)(images.mean(axis=(1, 2)))


class Stage(NamedTuple):
    """A run of an EfficientNet's blocks, before it is scaled."""

    expansion: int
    features: int
    size: int
    stride: int
    repeats: int


class InvertedBottleneck(nn.Module):
    """An EfficientNet's block: a depthwise convolution, with squeeze and excitation."""

    settings: Settings
    expansion: int
    features: int
    size: int
    stride: int
    squeezed_share: float

    @nn.compact
    def __call__(self, images: Array) -> Array:
        convolved = partial(_convolved, self.settings)
        normalised = partial(_normalised, self.settings)
        types = self.settings.types
        width = images.shape[-1] * self.expansion

        hidden = images
        if self.expansion > 1:
            hidden = nn.swish(normalised(convolved(hidden, width, 1)))
        hidden = nn.swish(normalised(convolved(hidden, width, self.size, self.stride, width)))

        squeezed_width = max(1, int(images.shape[-1] * self.squeezed_share))
        squeezed = nn.swish(nn.Dense(squeezed_width, **types)(hidden.mean(axis=(1, 2))))
        hidden *= nn.sigmoid(nn.Dense(width, **types)(squeezed))[:, None, None]

        hidden = normalised(convolved(hidden, self.features, 1))
        return images + hidden if images.shape == hidden.shape else hidden


class EfficientNet(Classifier):
    """An EfficientNet, whose stages are scaled in width and in depth."""

    stages: tuple[Stage, ...]
    stem: int
    head: int
    squeezed_share: float
    width_factor: float
    depth_factor: float

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        images = _convolved(settings, batch["images"], self._scaled(self.stem), 3, stride=2)
        images = nn.swish(_normalised(settings, images))
        jitted = nn.jit(InvertedBottleneck)  # Equal blocks are then traced only once.
        for stage in self.stages:
            features = self._scaled(stage.features)
            for number in range(ceil(stage.repeats * self.depth_factor)):
                stride = stage.stride if number == 0 else 1
                block = jitted(
                    settings, stage.expansion, features, stage.size, stride, self.squeezed_share
                )
                images = block(images)
        images = _convolved(settings, images, self._scaled(self.head), 1)
        pooled = nn.swish(_normalised(settings, images)).mean(axis=(1, 2))
        return nn.Dense(self.classes, **settings.types)(settings.dropped(pooled))

    @nn.nowrap
    def _scaled(self, features: int) -> int:
        exact = features * self.width_factor
        nearest = int(exact / _CHANNEL_MULTIPLE + 0.5) * _CHANNEL_MULTIPLE
        return nearest + _CHANNEL_MULTIPLE if nearest < _LEAST_ROUNDED_SHARE * exact else nearest
