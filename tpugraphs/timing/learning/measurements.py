"""Profiles as labels: which device each is of, and what it says of each kind of kernel."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.base.errors import InputError, concerning, first_few, warn
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.hardware.devices import device_of_kind, guessable_devices, known_devices
from tpugraphs.hardware.machine import DeviceLike, device_name
from tpugraphs.hardware.roofline import Roofline
from tpugraphs.hardware.slices import Slice, slice_named
from tpugraphs.timing.costs.counting import WorkCache
from tpugraphs.timing.learning.roofline_fit import Labels
from tpugraphs.timing.model.workload import Workload, measured_workload
from tpugraphs.xla.attributes import is_of_a_gpu
from tpugraphs.xla.program import Op


class Measurements:
    """The profiled workloads of one device. Arrays run over the kinds of kernel of each in turn.

    Attributes:
        shares: how much of its program's time each kind takes.
        is_timed: whether a kind has a time of its own, or is part of a program that has only a
            total.
    """

    def __init__(self, workloads: Sequence[Workload]) -> None:
        self.workloads = workloads
        self.platform = workloads[0].cluster.device.platform
        self._settings = fit_assumptions(self.platform)
        self.works = [work for workload in workloads for work in workload.works]
        self.terms = np.vstack([workload.terms for workload in workloads])
        self.points = np.vstack([workload.points for workload in workloads])
        self.program_features = np.vstack([workload.program_features for workload in workloads])
        self._measured = np.concatenate([workload.measured for workload in workloads])
        self._owners = np.repeat(np.arange(len(workloads)), [len(w.works) for w in workloads])
        self.is_known = np.array([not work.unknown for work in self.works], bool)
        self.is_timed = np.isfinite(self._measured)

        expected = Roofline.expected(self.platform)
        by_workload = [(each, expected.seconds(each.terms)) for each in workloads]
        self._exposure = np.concatenate([each.exposure(guess) for each, guess in by_workload])
        self._totals = np.array([_total_alone(workload) for workload in workloads])
        runs = np.concatenate([workload.runs * workload.counts for workload in workloads])
        guessed = self._exposure * expected.seconds(self.terms) * (self._totals[self._owners] > 0)
        seconds = np.where(self.is_timed, runs * self._measured, guessed)
        self.shares = seconds / np.maximum(np.bincount(self._owners, seconds), 1e-30)[self._owners]

    @cached_property
    def labels(self) -> Labels:
        """One for each timed kind of known work, and one for each program that has only a total."""
        kinds = np.flatnonzero(self.is_timed & self.is_known)
        programs = np.flatnonzero(self._totals)
        counts = [sparse.eye_array(len(self.works), format="csr")[kinds], self._runs[programs]]
        weights = np.append(np.sqrt(self.shares[kinds]), np.ones(len(programs)))
        return Labels(
            self.terms,
            sparse.csr_array(sparse.vstack(counts)),
            np.arange(len(weights)) >= len(kinds),
            np.append(self._measured[kinds], self._totals[programs]),
            weights * min(1, self._settings.most_label_weight / max(1, weights.sum())),
            self._settings.kernel_noise,
        )

    def seconds(self, predicted: np.ndarray, dispatch: float) -> np.ndarray:
        """Of each kind. Where there is only a total, it is divided as `predicted` divides it."""
        in_kernels = np.maximum(
            self._totals - dispatch, self._totals * self._settings.least_kernel_share
        )
        scales = in_kernels / np.maximum(self._runs @ predicted, 1e-30)
        return np.where(self.is_timed, self._measured, predicted * scales[self._owners])

    @cached_property
    def _runs(self) -> sparse.csr_array:
        """`[workloads, kinds]`."""
        points = self._owners, np.arange(len(self.works))
        return sparse.csr_array((self._exposure, points), (len(self.workloads), len(self.works)))


def by_device(workloads: Iterable[Workload]) -> dict[str, list[Workload]]:
    groups = defaultdict(list)
    for workload in workloads:
        groups[workload.cluster.device.name].append(workload)
    return groups


def workloads_of(profiles: Iterable[Profile], device: DeviceLike | None = None) -> list[Workload]:
    """`device` is for profiles that do not name theirs, and gives the topology of those that do."""
    given = slice_named(name) if (name := device_name(device)) else None
    caches: dict[Slice, WorkCache] = {}
    workloads, unnamed = [], []
    for profile in profiles:
        with concerning(profile.name[:80]):
            if cluster := _slice_of(profile, given):
                workloads.append(measured_workload(profile, cluster, caches))
            else:
                unnamed.append(profile)
    if unnamed:
        workloads += _on_likeliest_device(unnamed, caches)
    return [workload for workload in workloads if workload.works]


def _total_alone(workload: Workload) -> float:
    """The program's seconds if its kernels have none, and else 0."""
    profile = workload.profile
    return (profile.seconds or 0) if profile and not profile.timings else 0


def _slice_of(profile: Profile, given: Slice | None) -> Slice | None:
    if profile.ran_on or not profile.device:
        return profile.ran_on or given
    name, has_topology, _ = profile.device.partition(":")
    own = device_of_kind(name)
    if given and (own is None or own is given.device or own.name == given.device.platform):
        return given
    if own is None:
        raise InputError(
            f"was measured on {profile.device[:80]!r}, which is not known. Name the most similar "
            f"device with --device (in Python, device=): {', '.join(known_devices())}."
        )
    if given:
        warn(f"{profile.name[:80]} was measured on {own.name}, so it is not taken for {given}.")
    return slice_named(profile.device) if has_topology else Slice(own)


def _on_likeliest_device(profiles: list[Profile], caches: dict[Slice, WorkCache]) -> list[Workload]:
    """The compiler's marks tell the platform, and the times themselves which of its devices."""
    files = defaultdict(list)
    for profile in profiles:
        files[profile.path].append(profile)
    workloads = []
    for own in files.values():
        platform = _platform_of([kernel.op for profile in own for kernel in profile.timings])
        devices = guessable_devices(platform)
        tries, errors = [], []
        for device in devices:
            try:
                tries.append([measured_workload(each, Slice(device), caches) for each in own])
            except InputError as error:  # Not every device has a slice that is large enough.
                errors.append(error)
        if not tries:
            raise errors[0]
        workloads += min(tries, key=_misfit)
    for name, guessed in by_device(workloads).items():
        warn(
            f"No device is named in {first_few([each.name[:80] for each in guessed])}. The times "
            f"are most like those of {name}, which is assumed. Name it with --device (in Python, "
            "device=)."
        )
    return workloads


def _platform_of(ops: list[Op]) -> str:
    if any(shape.tile for op in ops for shape in op.shapes):
        return "tpu"
    return "gpu" if any(is_of_a_gpu(op.proto) for op in ops) else "cpu"


def _misfit(workloads: list[Workload]) -> float:
    measurements = Measurements(workloads)
    errors = measurements.labels.errors(Roofline.expected(measurements.platform))
    return float(np.abs(errors) @ measurements.labels.weights**2)
