"""The collectives of `collectives.csv`, each as a program over its whole slice."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.published.tables import described, read_table
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.hardware.slices import slice_named
from tpugraphs.programs.meshes import simulated_mesh

_ROWS_PER_MIB = 2048  # A row is 128 numbers in float32.


@dataclass(frozen=True)
class _Row:
    """A collective among groups of so many devices, each of which holds `mib`."""

    collective: Literal["all-reduce", "all-to-all", "all-gather", "permute"]
    device: str
    group: int
    mib: float
    microseconds: float
    source: str


@cache
def collectives() -> list[Profile]:
    """Returns profiles that are named as in "all-reduce tpu-v6e:4x4 16 MiB"."""
    return [_profile(row) for row in read_table("collectives", _Row)]


def _profile(row: _Row) -> Profile:
    devices = slice_named(row.device).size
    mesh = simulated_mesh(other=devices // row.group, ring=row.group)
    spec = PartitionSpec(("other", "ring"))
    shape = (devices * int(row.mib * _ROWS_PER_MIB), 128)
    array = jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, spec))
    function = jax.shard_map(
        partial(_communicate, row), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    name = f"{row.collective} {row.device} {row.mib:g} MiB"
    return described(name, row.device, row.microseconds / 1e6, function, array)


def _communicate(row: _Row, shard: Array) -> Array:
    match row.collective:
        case "all-reduce":
            return jax.lax.psum(shard, "ring") * 0.5  # The source timed this product too.
        case "all-to-all":
            return jax.lax.all_to_all(shard, "ring", 0, 0, tiled=True)
        case "all-gather":
            return jax.lax.all_gather(shard, "ring", tiled=True)
        case "permute":
            pairs = [(sender, (sender + 1) % row.group) for sender in range(row.group)]
            return jax.lax.ppermute(shard, "ring", pairs)
