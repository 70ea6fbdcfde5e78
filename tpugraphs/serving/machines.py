"""Lists the servers that could run on a machine that the user names, or on one of any size."""

from collections.abc import Iterator
from typing import NamedTuple

from tpugraphs.base.errors import InputError
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.machine import DeviceLike, device_name, named_or_local
from tpugraphs.hardware.slices import Slice, sizes_sold, without_any
from tpugraphs.serving.server import Server, layouts_of, server_on
from tpugraphs.serving.settings import Job


class Machine(NamedTuple):
    """What the user can rent. If its size is left open, the cluster has no topology."""

    cluster: Slice
    is_any_size: bool


def machine_named(device: DeviceLike | None) -> Machine:
    """Returns the machine of a name such as "gpu-h100:8" or "tpu-v6e:any", or else this one."""
    name = device_name(device)
    open_name = without_any(name or "")
    cluster = named_or_local(open_name or name)
    if cluster.device.platform == "cpu":
        raise InputError("serving is estimated on TPUs and GPUs. Name a device, as in gpu-h100:8.")
    return Machine(cluster, open_name is not None)


def smallest_server(job: Job, device: Device, clients: float) -> Server:
    """Returns the usual server on the smallest size that holds so many requests, or the largest."""
    for cluster in sizes_sold(device):
        server = server_on(job, cluster, None)
        if server.replicas * server.most_slots >= clients:
            break
    return server


def _smallest_machines(device: Device) -> Iterator[tuple[Slice, int]]:
    """Yields each power of two of devices, with the smallest machine that is sold with so many."""
    devices = 1
    for machine in sizes_sold(device):
        while devices <= machine.size:
            yield machine, devices
            devices *= 2


def servers_by_size(job: Job, machine: Machine) -> Iterator[list[Server]]:
    """Yields the servers of each size of replica, smallest first, whether they fit or not.

    A machine of a stated size is filled with replicas. Otherwise each size of replica gets the
    smallest machine that is sold and holds it, which may have room for several.
    """
    cluster = machine.cluster
    if cluster.topology:
        sizes = [(cluster, ways) for ways in range(1, cluster.size + 1) if cluster.size % ways == 0]
    else:
        sizes = list(_smallest_machines(cluster.device))
    for rented, devices in sizes:
        layouts = layouts_of(job, rented, devices)
        if layouts:
            yield [Server(job, layout, rented) for layout in layouts]
