"""All the timed kernels and small programs that the TPUs' time model learns from.

The profiles and the v4's programs are read from `TPUGRAPHS_TIMINGS` and `TPUGRAPHS_DATA`. The rest
are in `benchmarks/published`.
"""

import csv
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.published.attention import attention_kernels
from benchmarks.published.collectives import collectives
from benchmarks.published.programs import small_programs, standardise, v6e_programs
from benchmarks.published.tables import described
from benchmarks.timings_folder import timings
from tpugraphs.data.profiles.loading import load_profiles
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.model.workload import Workload


def _layer_norm(x: Array) -> Array:
    width = x.shape[-1]
    return standardise(x, -1) * jnp.ones(width) + jnp.zeros(width)


def _rms_norm(x: Array) -> Array:
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * jnp.ones(x.shape[-1])


# These are the operations of the v4's table. All of its arrays are float16.
_BINARY_OPS: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}
_V4_OPS: dict[str, Callable[..., Array]] = _BINARY_OPS | {
    "matmul": jnp.matmul,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "parametric_relu": partial(jax.nn.leaky_relu, negative_slope=0.25),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "binary_step": lambda x: jnp.where(x > 0, 1, 0).astype(x.dtype),
    "linear": lambda x: x,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}


def v4_rows() -> list[dict[str, str]]:
    """Returns the rows of SCALE-Sim's table of programs of one operation on a v4."""
    with (timings() / "tpu-v4/programs.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@cache
def v4_programs() -> list[Profile]:
    """Returns a profile for each of those rows, which is named as in "matmul 128x256x512"."""
    profiles = []
    for row in v4_rows():
        op = row["op"]
        sizes = tuple(int(size) for size in row["shape"].split("x"))
        shapes = [sizes, sizes] if op in _BINARY_OPS else [sizes]
        if op == "matmul":
            rows, columns, depth = sizes
            shapes = [(rows, depth), (depth, columns)]
        args = [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes]
        seconds = float(row["program_us"]) / 1e6
        profiles.append(described(f"{op} {row['shape']}", "tpu-v4", seconds, _V4_OPS[op], *args))
    return profiles


def recorded() -> Iterator[tuple[str, list[Profile]]]:
    """Yields the name and the profiles of each source that recorded its kernels."""
    sample = Path(os.environ["TPUGRAPHS_DATA"])
    for name, device, path in [
        ("v3 kernels", "tpu-v3", sample / "pb/op_tuning_data.pb"),
        ("v4 profiles", "tpu-v4", timings() / "tpu-v4/profiles"),
        ("v5p step", "tpu-v5p:2x2x1", timings() / "tpu-v5p"),
        ("v6e profile", "tpu-v6e", timings() / "tpu-v6e"),
        ("7x inference", "tpu-7x", timings() / "tpu7x"),
    ]:
        yield name, [replace(profile, device=device) for profile in load_profiles(path)]


@cache
def sources() -> dict[str, list[Workload]]:
    """Returns the workloads of each source."""
    profiles = {
        "v6e programs": v6e_programs(),
        "small programs": small_programs(),
        "attention kernels": attention_kernels(),
        "v4 programs": v4_programs(),
        **dict(recorded()),
        "collectives": collectives(),
    }
    return {name: workloads_of(of_source) for name, of_source in profiles.items()}


def kernels() -> list[Workload]:
    """Returns the workloads of all sources."""
    return [workload for workloads in sources().values() for workload in workloads]
