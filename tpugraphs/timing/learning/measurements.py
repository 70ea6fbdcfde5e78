"""Turns profiled workloads into the labels that a time model is fitted to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.roofline import Roofline
from tpugraphs.timing.model.workload import Workload


class Labels(NamedTuple):
    """Measured times on one device, each of one kernel or of a whole program.

    Attributes:
        terms: `[kernels, terms]`, the seconds of each sort of work at the peak rate.
        counts: `[labels, kernels]`, how often each kernel ran within each label.
        is_program: whether each label includes the start of a program.
        seconds: the measured time of each label.
        weights: how much each label counts in a fit.
        noise: the standard deviation of a label, as a logarithm.
    """

    terms: np.ndarray
    counts: sparse.csr_array
    is_program: np.ndarray
    seconds: np.ndarray
    weights: np.ndarray
    noise: float

    def errors(self, roofline: Roofline) -> np.ndarray:
        """Returns the logarithm of predicted over measured time, for each label."""
        in_kernels = self.counts @ roofline.seconds(self.terms)
        dispatch = np.where(self.is_program, roofline.dispatch, 0)
        return np.log((in_kernels + dispatch) / self.seconds)


class Measurements:
    """The profiled workloads of one device. Arrays have the distinct kernels of each in turn.

    Attributes:
        is_known: whether all of a kernel's work could be counted.
        is_timed: whether a kernel has a time of its own. Otherwise it may be part of a program
            that has only a total.
        shares: the share of its program's time that each kernel takes.
    """

    def __init__(self, workloads: Sequence[Workload]) -> None:
        self.workloads = workloads
        self.platform = workloads[0].platform
        self.works = [work for workload in workloads for work in workload.works]
        self.terms = np.vstack([workload.terms for workload in workloads])
        self.is_known = np.array([not work.unknown for work in self.works], bool)
        self._settings = fit_assumptions(self.platform)
        self._measured = np.concatenate([workload.measured for workload in workloads])
        self.is_timed = np.isfinite(self._measured)
        self._totals = np.array([_total_without_kernels(workload) for workload in workloads])
        sizes = [len(workload.works) for workload in workloads]
        self._program_of_kernel = np.repeat(np.arange(len(workloads)), sizes)

        # What overlaps, and how a total divides among kernels, is judged by the unfitted roofline.
        unfitted = Roofline.unfitted(self.platform)
        self._exposure = np.concatenate(
            [workload.exposure(unfitted.seconds(workload.terms)) for workload in workloads]
        )
        self.shares = self._shares(unfitted.seconds(self.terms))

    @cached_property
    def points(self) -> np.ndarray:
        return np.vstack([workload.points for workload in self.workloads])

    @cached_property
    def program_features(self) -> np.ndarray:
        return np.vstack([workload.program_features for workload in self.workloads])

    @property
    def term_slopes(self) -> np.ndarray:
        """The `Workload.term_slopes` of all kernels."""
        return np.vstack([workload.term_slopes for workload in self.workloads])

    @cached_property
    def labels(self) -> Labels:
        """One label for each timed kernel of known work, and one for each total of a program."""
        kernels = np.flatnonzero(self.is_timed & self.is_known)
        programs = np.flatnonzero(self._totals)
        of_kernels = sparse.eye_array(len(self.works), format="csr")[kernels]
        counts = sparse.vstack([of_kernels, self._exposed_runs[programs]])
        weights = np.append(np.sqrt(self.shares[kernels]), np.ones(len(programs)))
        discount = min(1, self._settings.most_label_weight / max(1, weights.sum()))
        return Labels(
            terms=self.terms,
            counts=sparse.csr_array(counts),
            is_program=np.arange(len(weights)) >= len(kernels),
            seconds=np.append(self._measured[kernels], self._totals[programs]),
            weights=weights * discount,
            noise=self._settings.kernel_noise,
        )

    def assuming(self, assumptions: Assumptions) -> "Measurements":
        """Returns the same measurements, with their work counted under this table."""
        if all(workload.assumptions == assumptions for workload in self.workloads):
            return self
        return Measurements([workload.assuming(assumptions) for workload in self.workloads])

    def seconds(self, predicted: np.ndarray, dispatch: float) -> np.ndarray:
        """Returns each kernel's measured time. A total is divided in proportion to `predicted`."""
        least = self._totals * self._settings.least_kernel_share
        in_kernels = np.maximum(self._totals - dispatch, least)
        scales = in_kernels / np.maximum(self._exposed_runs @ predicted, 1e-30)
        return np.where(self.is_timed, self._measured, predicted * scales[self._program_of_kernel])

    def _shares(self, predicted: np.ndarray) -> np.ndarray:
        programs = self._program_of_kernel
        runs = np.concatenate([workload.runs * workload.counts for workload in self.workloads])
        guessed = self._exposure * predicted * (self._totals[programs] > 0)
        seconds = np.where(self.is_timed, runs * self._measured, guessed)
        return seconds / np.maximum(np.bincount(programs, seconds), 1e-30)[programs]

    @cached_property
    def _exposed_runs(self) -> sparse.csr_array:
        """How often each kernel adds to each program's time, as `[programs, kernels]`."""
        places = (self._program_of_kernel, np.arange(len(self.works)))
        shape = (len(self.workloads), len(self.works))
        return sparse.csr_array((self._exposure, places), shape)


def by_device(workloads: Iterable[Workload]) -> dict[str, list[Workload]]:
    """Groups workloads by the name of their device."""
    groups = defaultdict(list)
    for workload in workloads:
        groups[workload.cluster.device.name].append(workload)
    return groups


def _total_without_kernels(workload: Workload) -> float:
    """Returns the program's measured seconds if none of its kernels was timed, and otherwise 0."""
    if not workload.profile or workload.profile.timings:
        return 0
    return workload.seconds or 0
