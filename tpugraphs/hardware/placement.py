"""Where on a slice each of a program's devices is, as JAX would place its mesh."""

from collections.abc import Iterable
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

_PLACED_DEVICES: dict[tuple[str, tuple[str, ...], int], Device] = {}


@dataclass(frozen=True)
class _StandIn:
    """All that `create_device_mesh` asks of a TPU."""

    id: int
    coords: tuple[int, ...]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"


def chip_coordinates(cluster: Slice) -> np.ndarray:
    """Returns `[devices, axes]`, by a device's number in the program."""
    # Placing a large mesh is slow, and depends on no assumption, so one result serves all tables.
    device = cluster.device
    key = device.name, device.kinds, device.devices_per_chip
    return _coordinates(replace(cluster, device=_PLACED_DEVICES.setdefault(key, device)))


@lru_cache(32)
def _coordinates(cluster: Slice) -> np.ndarray:
    if cluster.slices > 1:
        mesh = (cluster.mesh[0] // cluster.slices, *cluster.mesh[1:]) if cluster.mesh else ()
        return np.tile(chip_coordinates(replace(cluster, mesh=mesh, slices=1)), (cluster.slices, 1))
    per_chip = cluster.device.devices_per_chip
    # As in `jax.devices()`: first within a chip, and then along each axis in turn.
    chips = np.unravel_index(np.arange(cluster.size) // per_chip, cluster.topology, order="F")
    coordinates = np.stack(chips, axis=1)
    if cluster.device.platform != "tpu" or prod(cluster.mesh) != cluster.size:
        return coordinates
    devices = [
        _StandIn(number, (*own, 0)[:3], number % per_chip, cluster.device.kinds[0])
        for number, own in enumerate(coordinates.tolist())
    ]
    placed = mesh_utils.create_device_mesh(cluster.mesh, devices, allow_split_physical_axes=True)
    return coordinates[[device.id for device in placed.flat]]


def slice_for(kernels: Iterable[Kernel], cluster: Slice) -> Slice:
    """One with room for the groups of their collectives, and with a mesh that has those groups."""
    collectives = [op for kernel in kernels for op in kernel.body if op.opcode in COLLECTIVES]
    groups = [group for op in collectives if (group := _group_or_ring(op)) is not None]
    strides = {stride for group in groups for stride in _strides(group)}
    # A group is one of several alike, so its strides show further devices. A permute lists all.
    summed = [group for op in collectives if (group := group_of(op)) is not None]
    implied = [stride for group in summed for stride in _strides(group)]
    named = [*summed, *map(pairs_of, collectives)]
    devices = max([1, *implied, *(int(members.max(initial=0)) + 1 for members in named)])
    if cluster.topology and devices > cluster.size:
        raise InputError(
            f"its collectives join at least {devices:,} devices, but the slice {cluster} has "
            f"{cluster.size:,}. Name a larger slice, or the device without a topology."
        )
    cluster = cluster.holding(devices)
    return cluster if cluster.mesh else replace(cluster, mesh=_simplest_mesh(strides, cluster.size))


def _group_or_ring(op: Op) -> np.ndarray | None:
    """The devices that a permute leads through are as good as a group."""
    if not (targets := dict(pairs_of(op).tolist())):
        return group_of(op)
    ring, device = [], next(iter(targets))
    while device in targets:
        ring.append(device)
        device = targets.pop(device)
    return np.unique([*ring, device])


def _simplest_mesh(wanted: set[int], devices: int) -> tuple[int, ...]:
    """The sizes of axes whose devices lie these strides apart.

    >>> _simplest_mesh({1, 2, 8, 32}, 32)
    (4, 4, 2)
    """
    strides = [1]
    for stride in sorted(wanted):
        if strides[-1] < stride < devices and stride % strides[-1] == devices % stride == 0:
            strides.append(stride)
    return tuple(outer // inner for inner, outer in pairwise([*strides, devices]))[::-1]


def _strides(members: np.ndarray) -> Iterable[int]:
    """Where each run of evenly spaced devices begins and ends."""
    while len(members) > 1:
        gaps = np.diff(members)
        length = 1 + int(np.argmin(np.append(gaps == gaps[0], False)))
        yield from (int(gaps[0]), int(gaps[0]) * length)
        members = members[::length]
