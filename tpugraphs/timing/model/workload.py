"""A program's kernels with their work and their counts: all that a time model reads."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from tpugraphs.assumptions.table import Assumptions, default_assumptions
from tpugraphs.base.arrays import checksum
from tpugraphs.base.cache import key_of
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.hardware.placement import slice_for
from tpugraphs.hardware.roofline import TERMS
from tpugraphs.hardware.slices import Slice
from tpugraphs.timing.costs.counting import WorkCache, count_work
from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.model.features import PROGRAM_WIDTH, points_of
from tpugraphs.timing.model.timeline import Timeline, Walk
from tpugraphs.xla.kernels import Kernel, Schedule


@dataclass(eq=False)
class Workload:
    """Kernels that do the same work equally often are of one *kind*, and are predicted once.

    Attributes:
        kinds: the kind of each kernel that may run.
        works, runs: for each kind.
        profile: what was measured of it, if anything.
    """

    cluster: Slice
    schedule: Schedule
    kinds: dict[Kernel, int]
    works: list[Work]
    runs: np.ndarray
    profile: Profile | None = None
    _last_recount: "Workload | None" = field(default=None, init=False)

    def assuming(self, assumptions: Assumptions) -> "Workload":
        """Returns the same kernels in the same order, with their work counted under this table."""
        if assumptions == self.cluster.device.assumptions:
            return self
        if not self._last_recount or self._last_recount.cluster.device.assumptions != assumptions:
            cluster = self.cluster.assuming(assumptions)
            recounted = {work: count_work(work.kernel, cluster) for work in {*self.works}}
            works = [recounted[work] for work in self.works]
            self._last_recount = replace(self, cluster=cluster, works=works)
        return self._last_recount

    @cached_property
    def terms(self) -> np.ndarray:
        return np.reshape([[*work.terms.values()] for work in self.works], (-1, len(TERMS)))

    @cached_property
    def points(self) -> np.ndarray:
        return points_of(self.works, self.terms)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many kernels are of each kind."""
        return np.bincount([*self.kinds.values()], minlength=len(self.works))

    @cached_property
    def program_features(self) -> np.ndarray:
        """What tells whether a kernel finds its data in a cache, and the processor to itself."""
        sizes = np.array([work.padded_bytes for work in self.works])
        columns: list[ArrayLike] = [self.runs, len(self.kinds), sizes @ self.counts, self.counts]
        return np.log1p(np.stack(np.broadcast_arrays(*columns), 1)).reshape(-1, PROGRAM_WIDTH)

    @cached_property
    def measured(self) -> np.ndarray:
        """The mean seconds of each kind. NaN where a profile tells nothing of its work.

        The start of a transfer, and the wait for it, say only what else was going on.
        """
        found = defaultdict(list)
        for kernel, timing in (self.profile.timings if self.profile else {}).items():
            if kernel in self.kinds and timing.seconds > 0 and not self.is_overlapped(kernel):
                found[self.kinds[kernel]].append(timing.seconds)
        return np.array([np.mean(found.get(kind, np.nan)) for kind in range(len(self.works))])

    @property
    def checksum(self) -> str:
        times = checksum([self.terms, self.measured])
        return key_of(self.name, str(self.cluster), self.seconds, times)

    @property
    def is_step(self) -> bool:
        """Whether it is a whole step whose time was stated, with nothing of its kernels'."""
        return bool(self.profile and self.profile.ran_on)

    @property
    def name(self) -> str:
        return self.profile.name if self.profile else ""

    @property
    def seconds(self) -> float | None:
        """The measured time of the whole."""
        return self.profile.seconds if self.profile else None

    def timeline(self, seconds: np.ndarray, assumed: Assumptions) -> Timeline:
        """Given the seconds of each kind."""
        values = seconds.tolist()
        by_kernel = defaultdict(float, {kernel: values[k] for kernel, k in self.kinds.items()})
        fetching = {kernel: self.works[k].fetching_share for kernel, k in self.kinds.items()}
        return _walked(
            self.schedule, Walk(by_kernel, self.cluster, assumed, fetching), self.profile
        )

    def exposed(self, timeline: Timeline) -> np.ndarray:
        """The seconds that each kind adds to the whole."""
        seconds = np.zeros(len(self.works))
        for kernel, _, held in timeline.totals():
            seconds[self.kinds[kernel]] += held
        return seconds

    def exposure(self, seconds: np.ndarray) -> np.ndarray:
        """How many runs of each kind add to the whole: those that are hidden do not."""
        assumed = default_assumptions(self.cluster.device.platform)
        return self.exposed(self.timeline(seconds, assumed)) / seconds

    def is_overlapped(self, kernel: Kernel) -> bool:
        return kernel.is_async and self.cluster.device.platform == "tpu"


def workload_of(schedule: Schedule, cache: WorkCache, profile: Profile | None = None) -> Workload:
    line = _walked(
        schedule,
        Walk(defaultdict(float), cache.cluster, cache.cluster.device.assumptions, {}),
        profile,
    )
    numbers: dict[tuple[Work, float], int] = {}
    kinds = {
        kernel: numbers.setdefault((cache(kernel), count), len(numbers))
        for kernel, count in line.possible_runs()
    }
    works, counts = [work for work, _ in numbers], np.array([count for _, count in numbers])
    return Workload(cache.cluster, schedule, kinds, works, counts, profile)


def measured_workload(profile: Profile, cluster: Slice, caches: dict[Slice, WorkCache]) -> Workload:
    """`caches` are shared among profiles, which repeat each other's kernels."""
    schedule = profile.schedule or Schedule([*profile.timings], next(iter(profile.timings)).op)
    cluster = slice_for(schedule.walk(), cluster)
    return workload_of(schedule, caches.setdefault(cluster, WorkCache(cluster)), profile)


def _walked(schedule: Schedule, walk: Walk, profile: Profile | None) -> Timeline:
    runs = {kernel: timing.runs for kernel, timing in profile.timings.items()} if profile else {}
    if profile and not profile.schedule:
        return Timeline.of_list(walk.seconds, runs)
    return walk._replace(runs=runs or None).through(schedule)
