"""Meshes of this machine's devices, or of devices that need not be there."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from tpugraphs.base.errors import InputError, concerning
from tpugraphs.hardware.machine import is_present, named_or_local
from tpugraphs.hardware.slices import MOST_DEVICES, Slice
from tpugraphs.xla.internals import absent


def simulated_mesh(**axes: int) -> Mesh:
    """Makes a mesh of devices that need not be there, to write the shardings for `estimate` with.

    Your own `jax.devices()` stay as they are. A mesh of over 2,048 devices can hold no real array,
    so make real arrays outside its `jax.set_mesh`.

    Args:
        **axes: the size of each of the mesh's axes, by name.

    Returns:
        A `jax.sharding.Mesh` whose axes are all of the type `Auto`.

    Raises:
        InputError: if there is no axis, if a size is not a positive whole number, or if the mesh
            has too many devices.

    Examples:
        >>> import tpugraphs as tg
        >>> mesh = tg.simulated_mesh(data=4, model=2)
        >>> dict(mesh.shape)
        {'data': 4, 'model': 2}
    """
    are_sizes = all(isinstance(size, int | np.integer) and size > 0 for size in axes.values())
    if not axes or not are_sizes:
        raise InputError("a mesh needs axes with whole sizes from 1 up, as in data=4, model=2.")
    count = prod(axes.values())
    if count > MOST_DEVICES:
        raise InputError(f"the mesh has {count:,} devices, above the limit of {MOST_DEVICES:,}.")
    devices = absent.simulated_devices(int(count))
    return absent.of_any_device(_mesh_of(devices, axes))


def mesh_for(axes: dict[str, int], device: str | None, slices: int = 1) -> Mesh:
    """Returns a mesh of this machine's devices if `device` means them, and else a simulated one."""
    cluster = named_or_local(device, slices)
    count = prod(axes.values())
    if cluster.topology and count != cluster.size:
        raise _size_mismatch(count, cluster)
    with concerning("the mesh"):
        cluster.with_room_for(count)  # This raises if the cluster cannot have so many devices.
    if is_present(cluster, count):
        return _mesh_of(jax.devices()[:count], axes)
    if not device:
        raise InputError(
            f"the mesh has {count:,} devices, but this machine has {jax.device_count():,}. Name a "
            "slice, as in --device tpu-v5e:4x4."
        )
    return simulated_mesh(**axes)


def within(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """Returns a context in which bare `PartitionSpec`s refer to this mesh, if there is one."""
    if mesh is None:
        return nullcontext()
    if mesh.size > absent.MOST_CPU_DEVICES:  # Eager ops must stay on this machine's device.
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return jax.set_mesh(mesh)


def require_fit(devices: int, cluster: Slice) -> None:
    """Raises an `InputError` unless a program for so many devices can run on the cluster."""
    if cluster.topology and devices > 1 and devices != cluster.size:
        raise _size_mismatch(devices, cluster)
    cluster.with_room_for(devices)


def _mesh_of(devices: Sequence[Any], axes: dict[str, int]) -> Mesh:
    grid = np.array(devices).reshape(*axes.values())
    return Mesh(grid, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def _size_mismatch(devices: int, cluster: Slice) -> InputError:
    cluster_has = f"the slice {cluster} has" if cluster.slices == 1 else f"{cluster} have"
    return InputError(
        f"the mesh has {devices:,} devices, but {cluster_has} {cluster.size:,}. Change one of "
        "them, or name the device without a topology."
    )
