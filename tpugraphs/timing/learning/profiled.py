"""Turns profiles into workloads, by settling which device each was measured on."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tpugraphs.base.errors import InputError, concerning, first_few, warn
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.hardware.devices import device_of_kind, guessable_devices, known_devices
from tpugraphs.hardware.machine import DeviceLike, device_name
from tpugraphs.hardware.roofline import Roofline
from tpugraphs.hardware.slices import Slice, slice_named
from tpugraphs.timing.costs.counting import WorkCache
from tpugraphs.timing.learning.measurements import Measurements, by_device
from tpugraphs.timing.model.workload import Workload, measured_workload
from tpugraphs.xla.attributes import is_gpu_instruction


def workloads_of(profiles: Iterable[Profile], device: DeviceLike | None = None) -> list[Workload]:
    """Returns a workload for each profile that has kernels.

    `device` is for profiles that do not name theirs, and gives the topology of those that do. If
    neither says, the device is guessed from the times.
    """
    name = device_name(device)
    stated = slice_named(name) if name else None
    caches: dict[Slice, WorkCache] = {}
    workloads = []
    without_device = []
    for profile in profiles:
        with concerning(profile.name[:80]):
            cluster = _slice_of(profile, stated)
            if cluster:
                workloads.append(measured_workload(profile, cluster, caches))
            else:
                without_device.append(profile)
    workloads += _on_guessed_devices(without_device, caches)
    return [workload for workload in workloads if workload.works]


def _slice_of(profile: Profile, stated: Slice | None) -> Slice | None:
    """What the profile itself says of its device comes before what the user has stated."""
    if profile.ran_on or not profile.device:
        return profile.ran_on or stated
    name, has_topology, _ = profile.device.partition(":")
    recorded = device_of_kind(name)
    if stated:
        # A profile that says only "gpu" agrees with any GPU.
        is_vague = recorded is None or recorded.name == stated.device.platform
        if is_vague or recorded is stated.device:
            return stated
    if recorded is None:
        raise InputError(
            f"was measured on {profile.device[:80]!r}, which is not known. Name the most similar "
            f"device with --device (in Python, device=): {', '.join(known_devices())}."
        )
    if stated:
        warn(
            f"{profile.name[:80]} was measured on {recorded.name}, so it is not taken for {stated}."
        )
    return slice_named(profile.device) if has_topology else Slice(recorded)


def _on_guessed_devices(profiles: list[Profile], caches: dict[Slice, WorkCache]) -> list[Workload]:
    """Guesses one device for each file, and warns of the guess."""
    by_file = defaultdict(list)
    for profile in profiles:
        by_file[profile.path].append(profile)
    workloads = []
    for of_file in by_file.values():
        workloads += _on_likeliest_device(of_file, caches)
    for device, guessed in by_device(workloads).items():
        names = first_few([workload.name[:80] for workload in guessed])
        warn(
            f"No device is named in {names}. The times are most like those of {device}, which is "
            "assumed. Name it with --device (in Python, device=)."
        )
    return workloads


def _on_likeliest_device(profiles: list[Profile], caches: dict[Slice, WorkCache]) -> list[Workload]:
    """The compiler's marks tell the platform, and the times tell which of its devices it is."""
    candidates = []
    errors = []
    for device in guessable_devices(_platform_of(profiles)):
        cluster = Slice(device)
        try:
            candidates.append([measured_workload(profile, cluster, caches) for profile in profiles])
        except InputError as error:  # Not every device has a slice that is large enough.
            errors.append(error)
    if not candidates:
        raise errors[0]
    return min(candidates, key=_misfit)


def _platform_of(profiles: list[Profile]) -> str:
    ops = [kernel.op for profile in profiles for kernel in profile.timings]
    if any(shape.tile for op in ops for shape in op.shapes):
        return "tpu"
    return "gpu" if any(is_gpu_instruction(op.proto) for op in ops) else "cpu"


def _misfit(workloads: list[Workload]) -> float:
    """Returns how far the measured times lie from the unfitted roofline's."""
    measurements = Measurements(workloads)
    labels = measurements.labels
    errors = labels.errors(Roofline.unfitted(measurements.platform))
    return float(np.abs(errors) @ labels.weights**2)
