"""A program's kernels with their work and their counts, which is all that a time model reads."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.table import Assumptions, default_assumptions, fitted_parameters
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

# A slope is found by moving a parameter this many standard deviations of its prior.
_PARAMETER_STEP = 0.25


@dataclass(eq=False)
class Workload:
    """The kernels of one program on one slice of devices.

    A model's layers repeat the same few kernels. Those that do the same work equally often count
    as one *distinct kernel*, which is predicted once. Arrays have a row for each distinct kernel.

    Attributes:
        cluster: the devices that the program runs on.
        schedule: its kernels in their order.
        rows: the row of each kernel that may run.
        works: the work of each distinct kernel.
        runs: how often each kernel of a row runs in one call of the program.
        profile: what was measured of the program, if anything.
    """

    cluster: Slice
    schedule: Schedule
    rows: dict[Kernel, int]
    works: list[Work]
    runs: np.ndarray
    profile: Profile | None = None
    _last_recount: "Workload | None" = field(default=None, init=False)

    @property
    def platform(self) -> str:
        return self.cluster.device.platform

    @property
    def assumptions(self) -> Assumptions:
        """The table under which the work was counted."""
        return self.cluster.device.assumptions

    @property
    def name(self) -> str:
        return self.profile.name if self.profile else ""

    @property
    def seconds(self) -> float | None:
        """The measured time of the whole program."""
        return self.profile.seconds if self.profile else None

    @property
    def is_step(self) -> bool:
        """Whether it is a whole step whose time was stated, with no times of its kernels."""
        return bool(self.profile and self.profile.ran_on)

    @property
    def checksum(self) -> str:
        times = checksum([self.terms, self.measured])
        return key_of(self.name, str(self.cluster), self.seconds, times)

    @cached_property
    def terms(self) -> np.ndarray:
        """The seconds of each sort of work at the peak rate, as `[distinct kernels, terms]`."""
        rows = [list(work.terms.values()) for work in self.works]
        return np.reshape(rows, (-1, len(TERMS)))

    @cached_property
    def term_slopes(self) -> np.ndarray:
        """How the terms' logarithms change with the parameters that timed kernels are fitted to.

        The array is `[distinct kernels, terms, parameters]`, for one standard deviation of a prior.
        """
        slopes = []
        for table in _tables_with_one_parameter_moved(self.platform):
            moved = self.assuming(table).terms
            # A term that appears or vanishes has no slope.
            is_smooth = (moved > 0) & (self.terms > 0)
            ratios = np.divide(moved, self.terms, out=np.ones_like(moved), where=is_smooth)
            slopes.append(np.log(ratios) / _PARAMETER_STEP)
        return np.stack(slopes, axis=-1)

    @cached_property
    def points(self) -> np.ndarray:
        """Where each distinct kernel lies in the space in which like kernels are neighbours."""
        return points_of(self.works, self.terms)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many of the program's kernels share each row."""
        return np.bincount(list(self.rows.values()), minlength=len(self.works))

    @cached_property
    def program_features(self) -> np.ndarray:
        """Features that tell whether a kernel finds its data in a cache, and its cores idle."""
        program_bytes = np.array([work.padded_bytes for work in self.works]) @ self.counts
        columns: list[ArrayLike] = [self.runs, len(self.rows), program_bytes, self.counts]
        features = np.stack(np.broadcast_arrays(*columns), axis=1)
        return np.log1p(features).reshape(-1, PROGRAM_WIDTH)

    @cached_property
    def measured(self) -> np.ndarray:
        """The mean measured seconds of each distinct kernel, or NaN if the profile has none."""
        times = defaultdict(list)
        timings = self.profile.timings if self.profile else {}
        for kernel, timing in timings.items():
            if kernel in self.rows and timing.seconds > 0 and not self.is_overlapped(kernel):
                times[self.rows[kernel]].append(timing.seconds)
        return np.array([np.mean(times.get(row, np.nan)) for row in range(len(self.works))])

    def is_overlapped(self, kernel: Kernel) -> bool:
        """Says whether a profiler times only the kernel's start, and so none of its work."""
        return kernel.is_async and not fit_assumptions(self.platform).times_whole_transfers

    def assuming(self, assumptions: Assumptions) -> "Workload":
        """Returns the same kernels in the same order, with their work counted under this table."""
        if assumptions == self.assumptions:
            return self
        if not self._last_recount or self._last_recount.assumptions != assumptions:
            cluster = self.cluster.assuming(assumptions)
            recounted = {work: count_work(work.kernel, cluster) for work in set(self.works)}
            works = [recounted[work] for work in self.works]
            self._last_recount = replace(self, cluster=cluster, works=works)
        return self._last_recount

    def timeline(self, seconds: np.ndarray, assumed: Assumptions) -> Timeline:
        """Plays the schedule out in time, given the seconds of each distinct kernel."""
        by_row = seconds.tolist()
        by_kernel = defaultdict(float, {kernel: by_row[row] for kernel, row in self.rows.items()})
        fetching = {kernel: self.works[row].fetching_share for kernel, row in self.rows.items()}
        walk = Walk(by_kernel, self.cluster, assumed, fetching)
        return _timeline_of(self.schedule, walk, self.profile)

    def exposed(self, timeline: Timeline) -> np.ndarray:
        """Returns the seconds that each distinct kernel adds to the whole."""
        seconds = np.zeros(len(self.works))
        for kernel, _, exposed_seconds in timeline.totals():
            seconds[self.rows[kernel]] += exposed_seconds
        return seconds

    def exposure(self, seconds: np.ndarray) -> np.ndarray:
        """Returns how many runs of each distinct kernel are not hidden behind other work."""
        return self.exposed(self.timeline(seconds, self.assumptions)) / seconds


def workload_of(schedule: Schedule, cache: WorkCache, profile: Profile | None = None) -> Workload:
    """Counts the work and the runs of a schedule's kernels."""
    # A walk in which no kernel takes any time is enough to count the runs.
    walk = Walk(defaultdict(float), cache.cluster, cache.cluster.device.assumptions, {})
    rows: dict[tuple[Work, float], int] = {}
    row_of_kernel = {}
    for kernel, runs in _timeline_of(schedule, walk, profile).possible_runs():
        row_of_kernel[kernel] = rows.setdefault((cache(kernel), runs), len(rows))
    works = [work for work, _ in rows]
    runs_by_row = np.array([runs for _, runs in rows])
    return Workload(cache.cluster, schedule, row_of_kernel, works, runs_by_row, profile)


def measured_workload(profile: Profile, cluster: Slice, caches: dict[Slice, WorkCache]) -> Workload:
    """Returns a profile's workload. Profiles repeat kernels, so they share their `caches`."""
    schedule = profile.schedule
    if not schedule:
        kernels = list(profile.timings)
        schedule = Schedule(kernels, kernels[0].op)
    cluster = slice_for(schedule.walk(), cluster)
    cache = caches.setdefault(cluster, WorkCache(cluster))
    return workload_of(schedule, cache, profile)


@cache
def _tables_with_one_parameter_moved(platform: str) -> list[Assumptions]:
    table = default_assumptions(platform)
    names = fitted_parameters(platform, "kernels")
    return [table.moved(platform, {name: _PARAMETER_STEP}) for name in names]


def _timeline_of(schedule: Schedule, walk: Walk, profile: Profile | None) -> Timeline:
    if not profile:
        return walk.through(schedule)
    runs: Mapping[Kernel, float] = {kernel: time.runs for kernel, time in profile.timings.items()}
    if not profile.schedule:
        return Timeline.of_unordered(walk.seconds, runs)
    return walk._replace(runs=runs or None).through(schedule)
