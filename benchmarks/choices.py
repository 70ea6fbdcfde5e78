"""Six programs that can each be written in a dozen ways, all with the same results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Program = tuple[Callable[..., Any], tuple[Any, ...]]

_POLICIES = {
    "none": jax.checkpoint_policies.everything_saveable,
    "matmuls": jax.checkpoint_policies.dots_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def attention(block: int, heads: str, divide: str) -> Program:
    """Over blocks of queries."""
    ours, theirs = ("hqd", "hkd") if heads == "first" else ("qhd", "khd")

    def attend(q: Array, k: Array, v: Array) -> Array:
        if heads == "first":
            q, k, v = (each.swapaxes(0, 1) for each in (q, k, v))
        scores = jnp.einsum(f"{ours},{theirs}->hqk", q, k)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        total, mix = weights.sum(-1, keepdims=True), partial(jnp.einsum, f"hqk,{theirs}->hqd")
        return mix(weights / total, v) if divide == "weights" else mix(weights, v) / total

    def run(q: Array, k: Array, v: Array) -> Array:
        return _joined(lax.map(lambda own: attend(own, k, v).swapaxes(0, 1), _cut(q, block)))

    return run, _arrays(*[(1024, 4, 64)] * 3)


def accumulation(microbatch: int, remat: str) -> Program:
    """The gradients of a residual network."""

    @partial(jax.checkpoint, policy=_POLICIES[remat])
    def layer(x: Array, weights: tuple[Array, Array]) -> tuple[Array, None]:
        return x + jax.nn.gelu(jax.nn.standardize(x) @ weights[0]) @ weights[1], None

    def run(x: Array, *weights: Array) -> Any:
        def add(total: Any, rows: Array) -> tuple[Any, None]:
            own = jax.grad(lambda w: jnp.square(lax.scan(layer, rows, w)[0]).sum())(weights)
            return jax.tree.map(jnp.add, total, own), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), _cut(x, microbatch))[0]

    return run, _arrays((1024, 128), (3, 128, 512), (3, 512, 128))


def convolution(method: str, images: int) -> Program:
    """Of 3 by 3, on so many images at a time."""

    def convolve(x: Array, k: Array) -> Array:
        if method == "channels last":
            return lax.conv_general_dilated(
                x, k, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
            )
        if method == "channels first":
            x, k = x.transpose(0, 3, 1, 2), k.transpose(3, 2, 0, 1)
            return lax.conv(x, k, (1, 1), "VALID").transpose(0, 2, 3, 1)
        shifted = [x[:, i : i + 48, j : j + 48] for i in range(3) for j in range(3)]
        if method == "patches":
            return jnp.concatenate(shifted, -1) @ k.reshape(-1, 48)
        return sum(map(jnp.matmul, shifted, k.reshape(9, -1, 48)), jnp.zeros(()))

    def run(x: Array, k: Array) -> Array:
        return _joined(lax.map(lambda own: jax.nn.relu(convolve(own, k)), _cut(x, images)))

    return run, _arrays((16, 50, 50, 32), (3, 3, 32, 48))


def mean_shift(block: int, distances: str, totals: str) -> Program:
    """Moves each centre to the mean of the points, weighted by their nearness."""

    def sums(x: Array, centres: Array) -> Array:
        if distances == "matmul":
            squares = (x * x).sum(1)[:, None] - 2 * x @ centres.T + (centres * centres).sum(1)
        else:
            squares = jnp.square(x[:, None] - centres).sum(-1)
        weights, x = jnp.exp(-squares), jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)
        return weights.T @ x if totals == "matmul" else (weights[..., None] * x[:, None]).sum(0)

    def run(x: Array, centres: Array) -> Array:
        total = lax.map(lambda own: sums(own, centres), _cut(x, block)).sum(0)
        return total[:, :-1] / total[:, -1:]

    return run, _arrays((8192, 8), (256, 8))


def linear_attention(chunk: int, states: str) -> Program:
    """Quadratic within a chunk, with a running state between chunks."""

    def run(*sequences: Array) -> Array:
        q, k, v = (_cut(each, chunk) for each in sequences)
        own = k.mT @ v
        if states == "scan":
            _, before = lax.scan(lambda total, each: (total + each, total), 0 * own[0], own)
        elif states == "cumsum":
            before = jnp.cumsum(own, 0) - own
        else:
            before = lax.associative_scan(jnp.add, own) - own
        return _joined(jnp.tril(q @ k.mT) @ v + q @ before)

    return run, _arrays(*[(8192, 64)] * 3)


def cross_entropy(block: int, pick: str, remat: str) -> Program:
    """Its gradients, over a large vocabulary and in blocks of tokens."""

    @partial(jax.checkpoint, policy=_POLICIES[remat])
    def loss(table: Array, x: Array, labels: Array) -> Array:
        logits = x @ table.T
        if pick == "one-hot":
            right = (logits * jax.nn.one_hot(labels, len(table))).sum()
        else:
            right = jnp.take_along_axis(logits, labels[:, None], 1).sum()
        return jax.nn.logsumexp(logits, 1).sum() - right

    def total(table: Array, x: Array, labels: Array) -> Array:
        return lax.map(lambda own: loss(table, *own), (_cut(x, block), _cut(labels, block))).sum()

    labels = np.random.default_rng(1).integers(4096, size=512, dtype=np.int32)
    return jax.grad(total, (0, 1)), (*_arrays((4096, 96), (512, 96)), labels)


PROGRAMS: dict[Callable[..., Program], dict[str, list[Any]]] = {
    attention: {
        "block": [1024, 256, 64, 16],
        "heads": ["middle", "first"],
        "divide": ["weights", "result"],
    },
    accumulation: {"microbatch": [1024, 256, 64, 16], "remat": [*_POLICIES]},
    convolution: {
        "method": ["channels last", "channels first", "patches", "shifts"],
        "images": [16, 4, 1],
    },
    mean_shift: {
        "block": [8192, 512, 32],
        "distances": ["differences", "matmul"],
        "totals": ["sum", "matmul"],
    },
    linear_attention: {"chunk": [512, 128, 32, 8], "states": ["scan", "cumsum", "associative"]},
    cross_entropy: {
        "block": [512, 128, 16],
        "pick": ["one-hot", "gather"],
        "remat": ["none", "full"],
    },
}


def _arrays(*shapes: tuple[int, ...]) -> tuple[Array, ...]:
    rng = np.random.default_rng(0)
    return tuple(jnp.asarray(rng.normal(0, 0.1, shape), jnp.float32) for shape in shapes)


def _cut(x: Array, size: int) -> Array:
    return x.reshape(-1, size, *x.shape[1:])


def _joined(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])
