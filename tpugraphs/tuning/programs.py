"""Small real programs to measure: three kinds, in three sizes each."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Program = tuple[Callable[..., Any], tuple[Any, ...]]  # A function and its arguments.


def mlp(batch: int, widths: tuple[int, ...]) -> Program:
    def forward(weights: list[Array], x: Array) -> Array:
        for matrix in weights:
            x = jnp.tanh(x @ matrix)
        return x

    *weights, x = _random(*pairwise(widths), (batch, widths[0]))
    return forward, (weights, x)


def cnn(batch: int, side: int, channels: tuple[int, ...]) -> Program:
    def forward(kernels: list[Array], head: Array, x: Array) -> Array:
        for depth, kernel in enumerate(kernels):
            stride = 1 + depth % 2
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jnp.maximum(x, 0)
        return x.mean(axis=(1, 2)) @ head

    shapes = [(3, 3, *pair) for pair in pairwise(channels)]
    *kernels, head, x = _random(*shapes, (channels[-1], 10), (batch, side, side, channels[0]))
    return forward, (kernels, head, x)


def attention(batch: int, length: int, width: int, heads: int) -> Program:
    def forward(weights: list[Array], x: Array) -> Array:
        query, key, value = ((x @ w).reshape(batch, length, heads, -1) for w in weights[:3])
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / (width // heads) ** 0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), value)
        return x + mixed.reshape(x.shape) @ weights[3]

    *weights, x = _random(*[(width, width)] * 4, (batch, length, width))
    return forward, (weights, x)


def _random(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]


BUILT_IN: dict[str, Callable[[], Program]] = {
    "mlp-small": partial(mlp, 256, (128, 256, 256, 64)),
    "mlp-medium": partial(mlp, 64, (512, 512, 256, 512, 128)),
    "mlp-large": partial(mlp, 1024, (256, 128, 512, 128, 256, 32)),
    "cnn-small": partial(cnn, 8, 16, (8, 16, 32)),
    "cnn-medium": partial(cnn, 16, 24, (4, 16, 16, 32)),
    "cnn-large": partial(cnn, 16, 32, (8, 32, 32, 64)),
    "attention-small": partial(attention, 4, 64, 64, 4),
    "attention-medium": partial(attention, 8, 96, 96, 4),
    "attention-large": partial(attention, 4, 192, 128, 8),
}
