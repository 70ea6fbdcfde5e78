"""The time model of one device: a roofline, and the corrections that measurements have taught.

A kernel's time is that of the roofline, times a neural network's correction, times a correction
from its *neighbours*, the measured kernels that are most like it. "Network" in this file always
means that neural network.

Each kernel is a *point* in a space of features, in which similar kernels lie close together. Each
correction fades as the point gets further from the measured ones. Two numbers from 0 to 1 say how
much of each is applied: *trust* for the network, and *sureness* for the neighbours.

The 80% interval of a time `t` runs from `t * exp(-h)` to `t * exp(h)`, and `h` is its *half-width*.
"""

from dataclasses import dataclass, field
from functools import cached_property
from math import exp, hypot, log2
from typing import NamedTuple, Protocol

import numpy as np

from tpugraphs.assumptions.table import Assumptions, default_assumptions
from tpugraphs.base.arrays import checksum
from tpugraphs.hardware.matrix_unit import Matmul
from tpugraphs.hardware.roofline import UNITS, Roofline
from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.model import gpu_features
from tpugraphs.timing.model.features import KernelGraph, graphs_of
from tpugraphs.timing.model.loop_features import loop_features
from tpugraphs.timing.model.neighbours import Coverage, Neighbours
from tpugraphs.timing.model.network import Architecture, corrections
from tpugraphs.timing.model.timeline import Timeline
from tpugraphs.timing.model.workload import Workload

_MATRIX_UNIT = list(UNITS).index("matrix")


class DistinctKernels(Protocol):
    """The distinct kernels of one program, or of many. Each array has a row for each `Work`.

    `Workload` describes the properties.
    """

    @property
    def works(self) -> list[Work]: ...

    @property
    def points(self) -> np.ndarray: ...

    @property
    def program_features(self) -> np.ndarray: ...


class CallFactors(NamedTuple):
    """Factors from the profiled times of kernels to the time of a call that is not profiled.

    They matter where the host takes part in a call. A profiler inflates small kernels, a CPU runs
    some kernels side by side, and the host has to wake up at the end.

    Attributes:
        small: the factor on the profiled time of a very small kernel.
        large: the factor on that of a large kernel.
        dispatch: the factor on the roofline's time for starting a program.
        waking: the seconds that waking the host costs for each second of kernels. The cost stops
            growing once the kernels take the `waking_seconds` of the assumptions.
    """

    small: float = 1
    large: float = 1
    dispatch: float = 1
    waking: float = 0

    def unprofiled(self, seconds: np.ndarray, assumed: Assumptions) -> np.ndarray:
        """Returns the times that kernels with these profiled times take without a profiler."""
        excess = (self.small - self.large) / (1 + seconds / assumed.small_kernel_seconds)
        return seconds * (self.large + excess)

    def overhead(self, in_kernels: float, dispatch: float, assumed: Assumptions) -> float:
        """Returns the seconds that a call takes beyond the seconds `in_kernels`."""
        return self.dispatch * dispatch + self.waking * min(in_kernels, assumed.waking_seconds)


class TrainedNetwork(NamedTuple):
    """A network that corrects the roofline, with the points that its training covered."""

    architecture: Architecture
    weights: dict[str, np.ndarray]
    coverage: Coverage


class Steps(NamedTuple):
    """What the model has learned from the measured times of whole steps.

    A fit to steps also changes the roofline and the assumptions, which `DeviceModel` holds itself.

    Attributes:
        half_widths: two half-widths. The first is for the time in matmuls, other than attention,
            that the matrix unit limits. The second is for all other time. Both come from the errors
            on groups of steps that were left out. The field is None if there were too few groups.
        scale: the factor on kernels' times that makes them match the steps that a user measured.
        corrections: how many steps the user has given.
        sustained: the factor by which a GPU's kernels take longer within a step than when timed
            alone.
    """

    half_widths: tuple[float, float] | None = None
    scale: float = 1
    corrections: int = 0
    sustained: float = 1


class Prediction(NamedTuple):
    """The predicted time of a workload. Arrays have an entry for each distinct kernel.

    Attributes:
        profiled: the seconds that a profiler would show.
        seconds: the seconds in a call that is not profiled.
        is_recalled: whether a very similar kernel was measured. If so, the kernel is not reported
            as `unknown`, even if its work could not be counted.
        timeline: when each kernel runs.
        overhead: the seconds of the call outside its kernels.
        matmul_share: the share of the kernels' time in matmuls that the matrix unit limits.
        half_width: the half-width of the 80% interval of `total`, as a logarithm.
    """

    profiled: np.ndarray
    seconds: np.ndarray
    is_recalled: np.ndarray
    timeline: Timeline
    overhead: float
    matmul_share: float
    half_width: float

    @property
    def total(self) -> float:
        """The seconds of the whole call."""
        return self.timeline.seconds + self.overhead

    @property
    def interval(self) -> tuple[float, float]:
        return self.total * exp(-self.half_width), self.total * exp(self.half_width)


@dataclass(frozen=True, eq=False)
class DeviceModel:
    """Predicts the time of workloads on one device, or on any unmeasured device of a platform.

    Attributes:
        platform: "tpu", "gpu" or "cpu".
        roofline: the analytic model, with its fitted coefficients.
        assumptions: the table that it was fitted with.
        network: corrects the roofline, if there were enough kernels to train one.
        neighbours: measured kernels, which correct others that are like them.
        call: turns the times of kernels into that of a call.
        programs: how many programs it has learned from.
        half_width: the half-width of the 80% interval on programs that were left out. It is None if
            there were too few programs to leave any out.
        steps: what it has learned from whole steps, or None if it has seen none.
    """

    platform: str
    roofline: Roofline
    assumptions: Assumptions
    network: TrainedNetwork | None = None
    neighbours: Neighbours = field(default_factory=Neighbours.empty)
    call: CallFactors = field(default_factory=CallFactors)
    programs: int = 0
    half_width: float | None = None
    steps: Steps | None = None

    @classmethod
    def untrained(cls, platform: str) -> "DeviceModel":
        """Returns the model before any fit, with every number at the centre of its prior."""
        return cls(platform, Roofline.unfitted(platform), default_assumptions(platform))

    @cached_property
    def checksum(self) -> str:
        weights = self.network.weights if self.network else {}
        scale = np.array(self.steps.scale if self.steps else 1)
        table = np.frombuffer(repr(self.assumptions).encode(), np.uint8)
        arrays = [self.roofline.logs, table, scale, self.neighbours.seconds, *weights.values()]
        return checksum(arrays)

    def predict(self, workload: Workload) -> Prediction:
        """Returns the time of each kernel, their timeline, and the interval of the whole."""
        assumed = self.assumptions
        workload = workload.assuming(assumed)
        factors, trust = self.network_factors(workload)
        log_factors, sureness = self.neighbours.recall(workload.points, self.roofline, assumed)
        profiled = self.roofline.seconds(workload.terms) * factors * np.exp(log_factors)
        if self.platform == "gpu" and not self.programs:
            # What the network has learned from other cards cannot take this one beyond its peak.
            profiled = np.maximum(profiled, [work.matrix_seconds for work in workload.works])
        seconds = self._seconds_in_a_call(workload, profiled)
        timeline = workload.timeline(seconds, assumed)

        exposed = workload.exposed(timeline)
        shares = exposed / max(exposed.sum(), 1e-30)
        matmul_share = shares @ self._is_plain_matmul(workload)
        half_width = assumed.unmeasured_half_width
        if exposed.any():
            half_width = self._half_widths(workload, trust, sureness, matmul_share) @ shares

        return Prediction(
            profiled=profiled,
            seconds=seconds,
            is_recalled=sureness > assumed.recalled_sureness,
            timeline=timeline,
            overhead=self._overhead(workload, timeline.seconds),
            matmul_share=matmul_share,
            half_width=float(half_width),
        )

    def network_factors(self, kernels: DistinctKernels) -> tuple[np.ndarray, np.ndarray]:
        """Returns the network's factor on each kernel, and how far it was trusted, from 0 to 1."""
        count = len(kernels.works)
        if not self.network:
            return np.ones(count), np.zeros(count)
        architecture, weights, coverage = self.network
        trust = coverage.familiarity(kernels.points, self.assumptions)
        trust[is_told_by_sizes(kernels.works, architecture)] = 1
        trust *= [not (work.unknown or work.is_unchecked) for work in kernels.works]

        log_factors = np.zeros(count)
        trusted = np.flatnonzero(trust > self.assumptions.least_trust)
        if len(trusted):
            graphs = graphs_among(kernels, trusted, architecture)
            log_factors[trusted] = corrections(architecture, weights, graphs)
        return np.exp(trust * log_factors), trust

    def _seconds_in_a_call(self, workload: Workload, profiled: np.ndarray) -> np.ndarray:
        """Turns the kernels' profiled times into their times in a call without a profiler.

        A time that the user has stated for a kernel is returned unchanged.
        """
        steps = self.steps or Steps()
        scale = steps.scale * steps.sustained ** _step_likeness(workload)
        predicted = self.call.unprofiled(profiled, self.assumptions) * scale
        stated = _stated_seconds(workload)
        return np.where(np.isnan(stated), predicted, stated)

    def _overhead(self, workload: Workload, in_kernels: float) -> float:
        """Returns the seconds for starting the program, and for waiting on the slowest host."""
        cluster = workload.cluster
        # Waiting costs a share of the time whenever the number of slices or hosts doubles.
        doublings = log2(cluster.size / cluster.linked_devices)
        starting = self.call.overhead(in_kernels, self.roofline.dispatch, self.assumptions)
        return starting + in_kernels * self.assumptions.loss_per_doubling * doublings

    def _is_plain_matmul(self, workload: Workload) -> np.ndarray:
        """Says which kernels are matmuls, other than attention, that the matrix unit limits."""
        busiest_unit = self.roofline.by_unit(workload.terms).argmax(axis=1)
        is_matmul = np.array([isinstance(work.product, Matmul) for work in workload.works], bool)
        return (busiest_unit == _MATRIX_UNIT) & is_matmul

    def _half_widths(
        self, workload: Workload, trust: np.ndarray, sureness: np.ndarray, matmul_share: float
    ) -> np.ndarray:
        """Returns each kernel's half-width: a guess, moved towards what measurements support."""
        assumed = self.assumptions
        guess = assumed.measured_half_width if self.programs else assumed.unmeasured_half_width
        half_widths = np.full(len(workload.works), guess)

        if self.half_width is None:
            half_widths += sureness * (assumed.recalled_half_width - half_widths)
        else:
            familiarity = trust if self.network else sureness
            half_widths += familiarity * (hypot(self.half_width, assumed.drift) - half_widths)

        if self.steps and self.steps.half_widths:
            of_steps = np.dot(self.steps.half_widths, [matmul_share, 1 - matmul_share])
            half_widths += _step_likeness(workload) * (of_steps - half_widths)

        # The interval is wider for a sort of kernel that the shipped model has learned nothing
        # about, unless the user has stated its time or similar kernels have been measured since.
        is_unchecked = np.array([work.is_unchecked for work in workload.works], bool)
        is_unchecked &= np.isnan(_stated_seconds(workload))
        widening = np.maximum(0, assumed.unchecked_half_width - half_widths)
        return half_widths + is_unchecked * (1 - sureness) * widening


def is_told_by_sizes(works: list[Work], architecture: Architecture) -> np.ndarray:
    """Says which kernels are of a category that training covered at all sizes.

    The network is fully trusted on those, however far they are from a measured point. Only a
    network for GPUs has such categories, and fusions never count as one.
    """
    categories = set(architecture.kinds) - {"fusion"}
    if not categories:
        return np.zeros(len(works), bool)
    return np.array([gpu_features.category_of(work) in categories for work in works], bool)


def graphs_among(
    kernels: DistinctKernels, rows: np.ndarray, architecture: Architecture
) -> list[KernelGraph]:
    """Returns the network's inputs for the kernels in these rows."""
    works = [kernels.works[row] for row in rows]
    if architecture.generations:
        return gpu_features.graphs_of(works, architecture.generations)
    kernel_features = kernels.program_features[rows]
    if architecture.sees_loops:
        kernel_features = np.hstack([kernel_features, [loop_features(work) for work in works]])
    return graphs_of(works, kernel_features)


def _step_likeness(workload: Workload) -> float:
    """Returns how much a program is like a whole step, from 0 to 1.

    This grows in proportion to the number of kernels that a call runs, and reaches 1 at the
    assumption `kernels_of_a_step`.
    """
    return min(1, workload.runs @ workload.counts / workload.assumptions.kernels_of_a_step)


def _stated_seconds(workload: Workload) -> np.ndarray:
    """Returns the time that the user has stated for each kernel, or NaN where there is none."""
    return np.array([work.kernel.stated for work in workload.works], float)
