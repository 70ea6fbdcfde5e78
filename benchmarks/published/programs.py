"""The small programs of `programs.csv`, each written from its source's description."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

from benchmarks.published.tables import described, read_table
from tpugraphs.assumptions.table import Assumptions
from tpugraphs.data.profiles.profile import Profile


@dataclass(frozen=True)
class _Row:
    program: str
    device: str
    microseconds: float
    source: str


class _Program(NamedTuple):
    function: Callable[..., Array]
    args: list[jax.ShapeDtypeStruct]


def standardise(x: Array, axis: int) -> Array:
    """Subtracts the mean along an axis, and divides by the standard deviation."""
    return (x - x.mean(axis, keepdims=True)) / jnp.sqrt(x.var(axis, keepdims=True) + 1e-5)


def _dense_relu(x: Array, weights: Array, bias: Array) -> Array:
    return jax.nn.relu(x @ weights + bias)


def _dense_softmax(x: Array, weights: Array, bias: Array) -> Array:
    return jax.nn.softmax(x @ weights.T + bias)


def _mlp_logsumexp(x: Array, up: Array, up_bias: Array, down: Array, down_bias: Array) -> Array:
    hidden = jax.nn.sigmoid(x @ up.T + up_bias)
    return jax.nn.logsumexp(hidden @ down.T + down_bias, -1)


def _rms_norm(x: Array, scale: Array) -> Array:
    wide = x.astype(jnp.float32)
    normalised = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return normalised.astype(x.dtype) * scale


def _batch_norm_gelu(x: Array, weights: Array, bias: Array, scale: Array, shift: Array) -> Array:
    normalised = standardise(x @ weights.T + bias, axis=0) * scale + shift
    return jax.nn.relu(jax.nn.gelu(normalised))


def _grouped_norm(x: Array, weights: Array, bias: Array, scale: Array, shift: Array) -> Array:
    hidden = jax.nn.silu(x @ weights) + bias
    in_groups = hidden.reshape(len(hidden), 64, -1)
    return standardise(in_groups, axis=-1).reshape(hidden.shape) * scale + shift


def _convolution(images: Array, filters: Array, bias: Array, last_bias: Array) -> Array:
    features = jax.lax.conv(images, filters, (1, 1), "VALID")
    return jax.nn.relu(features + bias[:, None, None]) + last_bias[:, None, None]


def _pooled_convolution(images: Array, filters: Array, bias: Array) -> Array:
    features = jax.lax.conv(images, filters, (1, 1), "VALID")
    return jax.nn.gelu(features + bias[:, None, None]).mean((2, 3))


def _retention(query: Array, key: Array, value: Array) -> Array:
    _, heads, length, _ = query.shape
    distances = jnp.arange(length)[:, None] - jnp.arange(length)
    rates = jnp.log1p(-(2.0 ** (-5 - jnp.arange(heads))))[:, None, None]
    decay = jnp.where(distances >= 0, jnp.exp(rates * jnp.maximum(distances, 0)), 0)
    scores = query.astype(jnp.float32) @ key.astype(jnp.float32).mT * decay
    return (scores / jnp.abs(scores).sum(-1, keepdims=True)).astype(value.dtype) @ value


def _attention(query: Array, key: Array, value: Array) -> Array:
    return jax.nn.softmax(query @ key.T) @ value


def _in_bfloat16(function: Callable[..., Array], *shapes: tuple[int, ...]) -> _Program:
    return _Program(function, [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes])


def _gather(table_mib: int) -> _Program:
    """Looks up 16,384 rows of 128 numbers in a table of this size."""
    table = jax.ShapeDtypeStruct((table_mib * 2048, 128), jnp.float32)
    rows = jax.ShapeDtypeStruct((16384,), jnp.int32)
    return _Program(lambda table, rows: table[rows], [table, rows])


def _flash_in_default_blocks(length: int) -> _Program:
    """Attends without a mask, in the blocks of 128 that JAX's kernel takes unless it is told."""
    return _in_bfloat16(flash_attention, *[(8, 16, length, 128)] * 3)


_PROGRAMS = {
    "matmul": _in_bfloat16(jnp.matmul, (8192, 8192), (8192, 28672)),
    "batched matmul": _in_bfloat16(jnp.matmul, (8, 1024, 4096), (8, 4096, 14336)),
    "dense, ReLU": _in_bfloat16(_dense_relu, (4096, 8192), (8192, 8192), (8192,)),
    "dense, softmax": _in_bfloat16(_dense_softmax, (4096, 8192), (8192, 8192), (8192,)),
    "MLP, logsumexp": _in_bfloat16(
        _mlp_logsumexp, (16384, 2048), (4096, 2048), (4096,), (1024, 4096), (1024,)
    ),
    "RMS norm": _in_bfloat16(_rms_norm, (8, 4096, 8192), (8192,)),
    "batch norm, GELU": _in_bfloat16(
        _batch_norm_gelu, (16384, 8192), (8192, 8192), (8192,), (8192,), (8192,)
    ),
    "grouped norm": _in_bfloat16(
        _grouped_norm, (8192, 4096), (4096, 4096), (4096,), (4096,), (4096,)
    ),
    "convolution": _in_bfloat16(_convolution, (128, 64, 128, 128), (128, 64, 3, 3), (128,), (128,)),
    "few channels": _in_bfloat16(_pooled_convolution, (128, 8, 256, 256), (64, 8, 3, 3), (64,)),
    "retention": _in_bfloat16(_retention, *[(4, 16, 4096, 256)] * 3),
    "attention": _in_bfloat16(_attention, *[(8192, 128)] * 3),
    "thin matmul": _in_bfloat16(jnp.matmul, (32, 14336), (14336, 4096)),
    "gather 32 MiB": _gather(32),
    "gather 128 MiB": _gather(128),
    "flash 512": _flash_in_default_blocks(512),
    "flash 4096": _flash_in_default_blocks(4096),
}
_SMALL = ("thin matmul", "gather", "flash")


@cache
def v6e_programs(assumptions: Assumptions | None = None) -> list[Profile]:
    """Returns the twelve whole layers on a v6e, as our passes plan them under this table."""
    rows = [row for row in read_table("programs", _Row) if not row.program.startswith(_SMALL)]
    return [_profile(row.program, row, assumptions) for row in rows]


@cache
def small_programs() -> list[Profile]:
    """Returns all other programs. Each is named after its program and its device."""
    rows = [row for row in read_table("programs", _Row) if row.program.startswith(_SMALL)]
    return [_profile(f"{row.program} {row.device}", row) for row in rows]


def _profile(name: str, row: _Row, assumptions: Assumptions | None = None) -> Profile:
    function, args = _PROGRAMS[row.program]
    seconds = row.microseconds / 1e6
    return described(name, row.device, seconds, function, *args, assumptions=assumptions)
