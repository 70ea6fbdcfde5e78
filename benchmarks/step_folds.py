"""Fits the time model to the published steps, in folds that leave out the step that is judged."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.published.model_steps import model_steps_on
from benchmarks.published.rows import PublishedStep
from benchmarks.published.steps import steps_on
from tpugraphs.assumptions.entries import entries_of
from tpugraphs.assumptions.passes import PassAssumptions
from tpugraphs.assumptions.table import Assumptions
from tpugraphs.timing.learning.steps import KernelFit, StepFit
from tpugraphs.timing.learning.task import Models
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.model.workload import Workload

# This says whether the fold that judges the first step may learn from the second.
Fold = Callable[[PublishedStep, PublishedStep], bool]


def all_steps_on(platform: str) -> list[PublishedStep]:
    """Returns the steps of language models and of all other models on a platform."""
    return [*steps_on(platform), *model_steps_on(platform)]


def other_families(judged: PublishedStep, other: PublishedStep) -> bool:
    """Leaves out all steps of the same family of models, such as all U-Nets."""
    return other.family != judged.family


def other_sources(judged: PublishedStep, other: PublishedStep) -> bool:
    """Leaves out the step's whole source, and the same model on the same chip from any source."""
    is_twin = other.architecture == judged.architecture and other.device == judged.device
    return other.repository != judged.repository and not is_twin


def other_groups(judged: PublishedStep, other: PublishedStep) -> bool:
    """Leaves out only the step's group: its family of models, on its device, from its source."""
    return other.group != judged.group


class Folds:
    """The fits to one platform's steps, from what its kernels have taught.

    Args:
        steps: the platform's steps. Only those that teach are learned from.
        prior: the models before any step.
        fits_passes: whether the parameters of our compiler's passes are fitted too. That plans each
            step again for each of them.

    Attributes:
        prior: as it was given.
        plans: the kernels and the memory of each step, before any fit to steps.
        workloads: the same kernels of each timed step, with their work.
        teachers: the steps that teach.
    """

    def __init__(
        self, steps: Sequence[PublishedStep], prior: KernelFit, *, fits_passes: bool = True
    ) -> None:
        self.prior = prior
        self._table = prior.models[steps[0].platform].assumptions
        self.plans = {step: step.plan(self._table) for step in steps}
        self.workloads = {step: step.workload(self.plans[step]) for step in steps if step.is_timed}
        self.teachers = [step for step in steps if step.teaches]
        step_of = {self.workloads[step]: step for step in self.teachers}

        def replan(workload: Workload, assumptions: Assumptions) -> Workload:
            return self.workload_under(assumptions, step_of[workload])

        self._fit = StepFit(
            list(step_of),
            prior,
            replan if fits_passes else None,
            sources=[step.repository for step in self.teachers],
            families=[step.family for step in self.teachers],
        )
        self._fitted: dict[bytes, Models] = {}

    def workload_under(self, assumptions: Assumptions, step: PublishedStep) -> Workload:
        """Returns the step's workload, which is planned again only if the passes would differ."""
        names = entries_of(PassAssumptions)
        if all(getattr(assumptions, name) == getattr(self._table, name) for name in names):
            return self.workloads[step]
        return step.workload(step.plan(assumptions))

    def model_judging(self, step: PublishedStep, fold: Fold) -> DeviceModel:
        """Returns the model of the step's device that has learned only what the fold allows."""
        is_taught = self._is_taught(step, fold)
        if is_taught.tobytes() not in self._fitted:
            self._fitted[is_taught.tobytes()] = self._fit.models(is_taught)
        return self._fitted[is_taught.tobytes()][step.device]

    def remaining_errors(self, step: PublishedStep, fold: Fold) -> dict[PublishedStep, float]:
        """Returns the log errors that the fold's fit leaves on the steps that it learns from."""
        is_taught = self._is_taught(step, fold)
        errors = zip(self.teachers, self._fit.log_errors(is_taught), is_taught, strict=True)
        return {teacher: float(error) for teacher, error, is_kept in errors if is_kept}

    def taught_by_all(self) -> Models:
        """Returns the models with no step left out."""
        return self._fit.models(np.ones(len(self.teachers), bool))

    def _is_taught(self, step: PublishedStep, fold: Fold) -> np.ndarray:
        return np.array([fold(step, teacher) for teacher in self.teachers])


def with_assumptions(prior: KernelFit, **changes: object) -> KernelFit:
    """Returns the same models, with these entries of their tables changed."""
    models = {
        name: replace(model, assumptions=replace(model.assumptions, **changes))  # type: ignore[arg-type]
        for name, model in prior.models.items()
    }
    return prior._replace(models=models)
