"""The time model of one device: a roofline, and the corrections that measurements have taught."""

from dataclasses import dataclass, field
from functools import cached_property
from math import exp, hypot, log2
from typing import NamedTuple, Protocol

import numpy as np

from tpugraphs.assumptions.table import Assumptions, default_assumptions
from tpugraphs.base.arrays import checksum
from tpugraphs.hardware.matrix_unit import Matmul
from tpugraphs.hardware.roofline import Roofline
from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.model import gpu_features
from tpugraphs.timing.model.features import KernelGraph, graphs_of
from tpugraphs.timing.model.loop_features import loop_features
from tpugraphs.timing.model.neighbours import Coverage, Neighbours
from tpugraphs.timing.model.network import Architecture, corrections
from tpugraphs.timing.model.timeline import Timeline
from tpugraphs.timing.model.workload import Workload


class DistinctKernels(Protocol):
    """The distinct kernels of one program, or of many. Each array has a row for each `Work`."""

    @property
    def works(self) -> list[Work]: ...

    @property
    def points(self) -> np.ndarray: ...

    @property
    def program_features(self) -> np.ndarray: ...


class CallFactors(NamedTuple):
    """Factors from kernels' times to a whole call's, where the host takes part in it.

    A profiler inflates small kernels, a CPU runs some side by side, and the host has to wake.

    Attributes:
        small, large: of a kernel's profiled time.
        dispatch: of the roofline's.
        waking: of the first `waking_seconds`, which a longer call pays again.
    """

    small: float = 1
    large: float = 1
    dispatch: float = 1
    waking: float = 0

    def unprofiled(self, seconds: np.ndarray, assumed: Assumptions) -> np.ndarray:
        return seconds * (
            self.large + (self.small - self.large) / (1 + seconds / assumed.small_kernel_seconds)
        )

    def overhead(self, in_kernels: float, dispatch: float, assumed: Assumptions) -> float:
        return self.dispatch * dispatch + self.waking * min(in_kernels, assumed.waking_seconds)


class TrainedNetwork(NamedTuple):
    architecture: Architecture
    weights: dict[str, np.ndarray]
    coverage: Coverage


class Steps(NamedTuple):
    """What whole steps have taught.

    Attributes:
        spreads: of the errors on groups that were left out: for the time in plain matmuls,
            and for the rest. None if there were too few.
        scale, corrections: the factor that a user's own steps call for, and how many those were.
        sustained: how much longer a GPU's kernels take within a step than timed alone.
    """

    spreads: tuple[float, float] | None = None
    scale: float = 1
    corrections: int = 0
    sustained: float = 1


class Prediction(NamedTuple):
    """Of a workload. Arrays are by kind of kernel.

    Attributes:
        profiled: the seconds that a profiler would show.
        seconds: those in a call that is not profiled.
        is_recalled: a kernel like it was measured, so its cost is not unknown.
        overhead: the seconds of the call beside its kernels.
        matmul_share: of the kernels' time, in plain matmuls that the matrix unit bounds.
        spread: the whole lies within this of `total` in 80% of cases, as a logarithm.
    """

    profiled: np.ndarray
    seconds: np.ndarray
    is_recalled: np.ndarray
    timeline: Timeline
    overhead: float
    matmul_share: float
    spread: float

    @property
    def total(self) -> float:
        return self.timeline.seconds + self.overhead

    @property
    def interval(self) -> tuple[float, float]:
        return self.total * exp(-self.spread), self.total * exp(self.spread)


@dataclass(frozen=True, eq=False)
class DeviceModel:
    """`programs` counts those that it has learned from, and `spread` is that of any left out."""

    platform: str
    roofline: Roofline
    assumptions: Assumptions
    network: TrainedNetwork | None = None
    neighbours: Neighbours = field(default_factory=Neighbours.nothing)
    call: CallFactors = field(default_factory=CallFactors)
    programs: int = 0
    spread: float | None = None
    steps: Steps | None = None

    @classmethod
    def untrained(cls, platform: str) -> "DeviceModel":
        return cls(platform, Roofline.expected(platform), default_assumptions(platform))

    @cached_property
    def checksum(self) -> str:
        weights = self.network.weights if self.network else {}
        steps = np.array(self.steps.scale if self.steps else 1)
        table = np.frombuffer(repr(self.assumptions).encode(), np.uint8)
        return checksum(
            [self.roofline.logs, table, steps, self.neighbours.seconds, *weights.values()]
        )

    def predict(self, workload: Workload) -> Prediction:
        assumed = self.assumptions
        workload = workload.assuming(assumed)
        factors, trust = self.network_factors(workload)
        recalled, sureness = self.neighbours.recall(workload.points, self.roofline, assumed)
        profiled = self.roofline.seconds(workload.terms) * factors * np.exp(recalled)
        steps = self.steps or Steps()
        stated = np.array([work.kernel.stated for work in workload.works], float)
        step_share = min(1, workload.runs @ workload.counts / assumed.kernels_of_a_step)
        scale = steps.scale * steps.sustained**step_share
        if self.platform == "gpu" and not self.programs:
            # What the network has learned from other cards cannot take this one beyond its peak.
            profiled = np.maximum(profiled, [work.matrix_seconds for work in workload.works])
        seconds = np.where(
            np.isnan(stated), self.call.unprofiled(profiled, assumed) * scale, stated
        )
        timeline = workload.timeline(seconds, assumed)

        spreads = np.full(
            len(seconds),
            assumed.measured_half_width if self.programs else assumed.unmeasured_half_width,
        )
        if self.spread is not None:
            measured = hypot(self.spread, assumed.drift)
            spreads += (trust if self.network else sureness) * (measured - spreads)
        else:
            spreads += sureness * (assumed.recalled_half_width - spreads)
        exposed = workload.exposed(timeline)
        weights = exposed / max(exposed.sum(), 1e-30)
        is_matrix_bound = self.roofline.by_unit(workload.terms).argmax(axis=1) == 0
        is_matmul = [isinstance(work.product, Matmul) for work in workload.works]
        matmul_share = weights @ (is_matrix_bound & np.array(is_matmul, bool))
        if steps.spreads:
            step_spread = np.dot(steps.spreads, [matmul_share, 1 - matmul_share])
            spreads += step_share * (step_spread - spreads)
        is_unchecked = np.array([work.is_unchecked for work in workload.works], bool) & np.isnan(
            stated
        )
        spreads += (
            is_unchecked * (1 - sureness) * np.maximum(0, assumed.unchecked_half_width - spreads)
        )
        spread = spreads @ weights if exposed.any() else assumed.unmeasured_half_width

        cluster = workload.cluster
        overhead = self.call.overhead(timeline.seconds, self.roofline.dispatch, assumed)
        overhead += (
            timeline.seconds * assumed.loss_per_doubling * log2(cluster.size / cluster.joined)
        )
        is_recalled = sureness > assumed.recalled_sureness
        return Prediction(
            profiled, seconds, is_recalled, timeline, overhead, matmul_share, float(spread)
        )

    def network_factors(self, kernels: DistinctKernels) -> tuple[np.ndarray, np.ndarray]:
        """The network's correction of each kind, and how far it was trusted."""
        logs, trust = np.zeros(len(kernels.works)), np.zeros(len(kernels.works))
        if self.network:
            architecture, weights, coverage = self.network
            trust = coverage.familiarity(kernels.points, self.assumptions)
            trust[is_told_by_sizes(kernels.works, architecture)] = 1
            trust *= [not (work.unknown or work.is_unchecked) for work in kernels.works]
            if len(asked := np.flatnonzero(trust > self.assumptions.least_trust)):
                graphs = graphs_among(kernels, asked, architecture)
                logs[asked] = corrections(architecture, weights, graphs)
        return np.exp(trust * logs), trust


def is_told_by_sizes(works: list[Work], architecture: Architecture) -> np.ndarray:
    """Such kernels need no coverage, since their sizes were measured over their whole range."""
    kinds = {*architecture.kinds} - {"fusion"}
    return np.array([bool(kinds) and gpu_features.kind_of(work) in kinds for work in works], bool)


def graphs_among(
    kernels: DistinctKernels, chosen: np.ndarray, architecture: Architecture
) -> list[KernelGraph]:
    works = [kernels.works[kind] for kind in chosen]
    if architecture.generations:
        return gpu_features.graphs_of(works, architecture.generations)
    further = kernels.program_features[chosen]
    if architecture.sees_loops:
        further = np.hstack([further, [*map(loop_features, works)]])
    return graphs_of(works, further)
