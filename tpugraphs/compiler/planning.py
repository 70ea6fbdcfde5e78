"""Plans a program's run: one device's kernels in order, and the slice that they run on."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tpugraphs.base.errors import InputError, warn
from tpugraphs.compiler.backend import Route, Source
from tpugraphs.compiler.memory import Usage
from tpugraphs.compiler.native import read_schedule
from tpugraphs.compiler.predicted import PredictedBackend
from tpugraphs.hardware.placement import slice_for
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla import messages
from tpugraphs.xla.device_branches import mark_device_branches
from tpugraphs.xla.kernels import Schedule


class Plan(NamedTuple):
    """All that a time model needs to know of a program.

    Attributes:
        name: the program's name.
        cluster: the slice that it runs on, which has room for all of its devices.
        route: whether the kernels are a real compiler's, or predicted by our passes.
        schedule: one device's kernels, in order.
        usage: the memory that they use on that device.
        devices: how many devices the program is split over, or None if its module does not say.
        is_split: whether each argument is sharded. It is empty unless the partitioner has said.
        mesh: the size of each axis that has more than one device, by name.
    """

    name: str
    cluster: Slice
    route: Route
    schedule: Schedule
    usage: Usage
    devices: int | None
    is_split: list[bool]
    mesh: dict[str, int]

    @property
    def peak_bytes(self) -> int:
        """The most memory that one device has in use at once."""
        return round(self.usage.peak)

    @property
    def peak_interval(self) -> tuple[int, int]:
        """The range in which the real compiler's peak should lie. A compiled program's is exact."""
        if self.route == "compiled":
            return self.peak_bytes, self.peak_bytes
        temporary_bytes = self.usage.temporary_bytes
        fixed_bytes = self.usage.fixed_bytes
        low, high = self.cluster.device.assumptions.temporary_ratios
        # A compiler that is short of memory fetches no weights ahead, so those never add to a risk.
        highest = fixed_bytes + high * (temporary_bytes - self.usage.early_bytes)
        return round(fixed_bytes + low * temporary_bytes), max(round(highest), self.peak_bytes)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pauses Python's collector of reference cycles.

    A large program is millions of objects, all of them in use. Searching them for garbage would
    double the time that an estimate takes.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Freezing and unfreezing moves all objects to the oldest generation. Otherwise the next
            # collection would search them all. It is skipped if it would undo the user's freeze.
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@without_garbage_collection()
def plan_of(source: Source, cluster: Slice, *, kept_bytes: int = 0) -> Plan:
    """Returns the plan for a module. A slice without a topology grows to hold the program.

    `kept_bytes` are those of other arrays on each device. They count towards the peak, but the
    compiler does not know of them, and so makes no room for them.
    """
    route = source.route_on(cluster)
    if route == "compiled":
        schedule, usage = read_schedule(source, cluster)
    else:
        schedule, usage = PredictedBackend().schedule(source, cluster)
    if kept_bytes:
        usage.keep(kept_bytes)

    cluster = replace(cluster.with_room_for(source.devices or 1), mesh=source.mesh)
    _require_mesh_to_span_slices(source, cluster)
    _warn_of_idle_devices(source, cluster)
    cluster = slice_for(schedule.walk(), cluster)
    mark_device_branches(schedule, source.devices or cluster.size)
    return Plan(
        name=messages.text(source.module.name),
        cluster=cluster,
        route=route,
        schedule=schedule,
        usage=usage,
        devices=source.devices,
        is_split=[bool(sharding.tiles) for sharding in source.module.parameter_shardings],
        mesh=_split_axes(source),
    )


def _require_mesh_to_span_slices(source: Source, cluster: Slice) -> None:
    """Checks that the mesh's first axis can be divided evenly among the slices."""
    first_axis_size = source.mesh[0] if source.mesh else source.devices
    if first_axis_size and first_axis_size % cluster.slices:
        raise InputError(
            f"its mesh's first axis spans the slices, but {cluster.slices:,} slices cannot divide "
            f"a size of {first_axis_size:,}. Put an axis such as replica={cluster.slices} first."
        )


def _warn_of_idle_devices(source: Source, cluster: Slice) -> None:
    if source.devices == 1 and cluster.size > cluster.device.devices_per_chip:
        warn(
            f"The program is not sharded, so it runs on one of {cluster}'s {cluster.size} devices."
        )
    elif source.devices and 1 < source.devices < cluster.size:
        warn(f"No slice has {source.devices:,} devices, so the mesh takes a part of {cluster}.")


def _split_axes(source: Source) -> dict[str, int]:
    """Returns the size of each axis of the mesh that has more than one device."""
    axes = zip(source.axis_names, source.mesh, strict=False)
    split_axes = {name: size for name, size in axes if size > 1}
    devices = source.devices or 1
    if not split_axes and devices > 1:  # Only a program's own text names its axes.
        return {"devices": devices}
    return split_axes
