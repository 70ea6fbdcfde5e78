"""Finds where on a slice each of a program's devices lies, as JAX would place the program's mesh.

A program numbers its devices along its mesh, but a collective's time depends on the chips that
those numbers stand for. JAX's own `mesh_utils.create_device_mesh` gives that mapping. If the mesh
is not known, it is inferred from the groups of the program's collectives.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from math import prod

import numpy as np
from jax.experimental import mesh_utils

from tpugraphs.base.errors import InputError
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla.attributes import group_of, pairs_of
from tpugraphs.xla.kernels import COLLECTIVES, Kernel
from tpugraphs.xla.program import Op

# The first device that was placed stands for all that agree with it in what placement depends on.
_PLACED_DEVICES: dict[tuple[str, tuple[str, ...], int], Device] = {}


@dataclass(frozen=True)
class _StandInTpu:
    """Has all the attributes that `create_device_mesh` reads from a real TPU device."""

    id: int
    coords: tuple[int, ...]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"


def chip_coordinates(cluster: Slice) -> np.ndarray:
    """Returns the coordinates of each device's chip, `[devices, axes]`, in the program's order."""
    # Placing a large mesh is slow. It depends on no assumption that a fit can move, so one cached
    # result serves the same device under every table.
    device = cluster.device
    key = (device.name, device.kinds, device.devices_per_chip)
    representative = _PLACED_DEVICES.setdefault(key, device)
    return _cached_coordinates(replace(cluster, device=representative))


@lru_cache(32)
def _cached_coordinates(cluster: Slice) -> np.ndarray:
    if cluster.slices > 1:
        # The mesh's first axis spans the slices, and all slices are placed alike.
        mesh = (cluster.mesh[0] // cluster.slices, *cluster.mesh[1:]) if cluster.mesh else ()
        one_slice = replace(cluster, mesh=mesh, slices=1)
        return np.tile(chip_coordinates(one_slice), (cluster.slices, 1))

    # `jax.devices()` counts first within a chip, and then along each axis in turn.
    chip_numbers = np.arange(cluster.size) // cluster.device.devices_per_chip
    coordinates = np.stack(np.unravel_index(chip_numbers, cluster.topology, order="F"), axis=1)
    mesh_fills_slice = prod(cluster.mesh) == cluster.size
    if cluster.device.assumptions.has_torus and mesh_fills_slice:
        return coordinates[_mesh_order(coordinates, cluster)]
    return coordinates


def _mesh_order(coordinates: np.ndarray, cluster: Slice) -> list[int]:
    """Returns the numbers of the devices at `coordinates`, in the order of JAX's mesh."""
    stand_ins = []
    for number, chip in enumerate(coordinates.tolist()):
        stand_ins.append(
            _StandInTpu(
                id=number,
                coords=(*chip, 0)[:3],  # JAX gives three coordinates even on a flat slice.
                core_on_chip=number % cluster.device.devices_per_chip,
                device_kind=cluster.device.kinds[0],
            )
        )
    mesh = mesh_utils.create_device_mesh(cluster.mesh, stand_ins, allow_split_physical_axes=True)
    return [stand_in.id for stand_in in mesh.flat]


def slice_for(kernels: Iterable[Kernel], cluster: Slice) -> Slice:
    """Returns `cluster` with a topology and a mesh that suit the kernels' collectives.

    A topology or a mesh that `cluster` already has is kept.
    """
    collectives = [op for kernel in kernels for op in kernel.body if op.opcode in COLLECTIVES]
    devices = max(map(_least_device_count, collectives), default=1)
    if cluster.topology and devices > cluster.size:
        raise InputError(
            f"its collectives join at least {devices:,} devices, but the slice {cluster} has "
            f"{cluster.size:,}. Name a larger slice, or the device without a topology."
        )
    cluster = cluster.with_room_for(devices)
    if cluster.mesh:
        return cluster

    strides: set[int] = set()
    for op in collectives:
        group = _group_or_ring(op)
        if group is not None:
            strides.update(_strides(group))
    return replace(cluster, mesh=_simplest_mesh(strides, cluster.size))


def _least_device_count(collective: Op) -> int:
    """Returns how many devices a program must have, to judge by one of its collectives."""
    count = int(pairs_of(collective).max(initial=0)) + 1  # A permute lists all of its devices.
    group = group_of(collective)
    if group is None:
        return count
    # A group is one of several alike, so its strides reveal devices that it does not list.
    return max(count, int(group.max(initial=0)) + 1, *_strides(group))


def _group_or_ring(collective: Op) -> np.ndarray | None:
    """Returns a collective's first group. For a permute, that is the first chain of transfers."""
    target_of = dict(pairs_of(collective).tolist())
    if not target_of:
        return group_of(collective)
    device = next(iter(target_of))
    ring = [device]
    while device in target_of:
        device = target_of.pop(device)
        ring.append(device)
    return np.unique(ring)


def _simplest_mesh(wanted_strides: set[int], devices: int) -> tuple[int, ...]:
    """Returns the sizes of the fewest mesh axes whose devices lie these strides apart.

    A stride that does not fit together with the smaller ones is left out.

    >>> _simplest_mesh({1, 2, 8, 32}, 32)
    (4, 4, 2)
    """
    strides = [1]
    for stride in sorted(wanted_strides):
        previous = strides[-1]
        if previous < stride < devices and stride % previous == 0 and devices % stride == 0:
            strides.append(stride)
    minor_to_major = [outer // inner for inner, outer in pairwise([*strides, devices])]
    return tuple(reversed(minor_to_major))


def _strides(members: np.ndarray) -> Iterator[int]:
    """Yields the stride of each mesh axis that a group spans, and that of the next axis out.

    >>> list(_strides(np.array([0, 1, 8, 9, 16, 17])))
    [1, 2, 8, 24]
    """
    while len(members) > 1:
        # The innermost axis is the first run of evenly spaced devices.
        gaps = np.diff(members)
        stride = int(gaps[0])
        continues_run = np.append(gaps == stride, False)
        axis_size = 1 + int(np.argmin(continues_run))
        yield stride
        yield stride * axis_size
        members = members[::axis_size]
