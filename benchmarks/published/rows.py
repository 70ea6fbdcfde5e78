"""What the rows of both tables of published steps have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache

import tpugraphs as tg
from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler.backend import Source
from tpugraphs.compiler.planning import Plan, plan_of
from tpugraphs.hardware.hosts import HostSettings
from tpugraphs.hardware.slices import Slice, slice_named
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.model.workload import Workload


@dataclass(frozen=True, kw_only=True)
class PublishedStep(ABC):
    """A step that another project has measured. The README.md in this folder explains the columns.

    A subclass rebuilds the step's program, so that the time model can be judged on it or fitted to
    it.
    """

    id: str
    group: str
    family: str
    model: str
    device: str
    chips: int
    weight_dtype: str
    compute_dtype: str
    source: str
    remat: str = "none"
    step_seconds: float = float("nan")

    @property
    def platform(self) -> str:
        return self.device.partition("-")[0]

    @property
    def repository(self) -> str:
        """The repository that published the step. Those of all MLPerf's rounds count as one."""
        repository = re.split("[@:]", self.source)[0]
        return "mlcommons" if repository.startswith("mlcommons/") else repository

    @property
    def is_timed(self) -> bool:
        """Whether its time is used to judge a time model."""
        return True

    @property
    def teaches(self) -> bool:
        """Whether its time may be used as a label when a time model is fitted."""
        return True

    @property
    @abstractmethod
    def architecture(self) -> Hashable:
        """A key that is equal for the steps of one model, whatever their sources call it."""

    @property
    def cluster(self) -> Slice:
        if self.platform == "gpu":
            # The published runs all let JAX take more of a GPU's memory than it does by default.
            # The rows do not say how much more, so we give it all: a memory fraction of 1.
            return HostSettings(1, {}).applied_to(slice_named(f"{self.device}:{self.chips}"))
        return self.tpu_slices()

    @abstractmethod
    def tpu_slices(self) -> Slice:
        """Returns the TPUs that it ran on."""

    @abstractmethod
    def module(self) -> Source:
        """Returns one device's module of the step."""

    def plan(self, assumptions: Assumptions) -> Plan:
        """Returns the step's kernels, as our compiler passes predict them with `assumptions`."""
        return plan_of(_module_of(self), self.cluster.assuming(assumptions))

    def workload(self, plan: Plan) -> Workload:
        """Returns the plan's kernels and the measured time for fitting, under the group's name."""
        profile = tg.Profile(
            self.group, self.device, self.step_seconds, {}, plan.schedule, ran_on=plan.cluster
        )
        (workload,) = workloads_of([profile])
        return workload


@cache
def _module_of(step: PublishedStep) -> Source:
    return step.module()
