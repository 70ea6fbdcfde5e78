"""Fits the time model to the published steps, in folds that leave out the step that is judged."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.published.steps import Step
from tpugraphs.assumptions.table import Assumptions
from tpugraphs.programs.transformer.setup import TYPES
from tpugraphs.timing.learning.steps import KernelFit, StepFit
from tpugraphs.timing.learning.task import Models
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.model.workload import Workload

# This says whether the fold that judges the first step may learn from the second.
Fold = Callable[[Step, Step], bool]


def other_sources(judged: Step, other: Step) -> bool:
    """Leaves out the step's whole source, and the same model on the same chip from any source.

    Models with the same depth and width count as the same, as Llama 3 8B and Mistral 7B do.
    """
    is_same_model = (other.layers, other.d_model) == (judged.layers, judged.d_model)
    is_twin = is_same_model and other.device == judged.device
    return other.repository != judged.repository and not is_twin


def other_groups(judged: Step, other: Step) -> bool:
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
        workloads: each timed step, as it is planned before any fit to steps.
    """

    def __init__(
        self, steps: Sequence[Step], prior: KernelFit, *, fits_passes: bool = True
    ) -> None:
        table = prior.models[steps[0].platform].assumptions
        self.workloads = {step: step.workload(table) for step in steps if step.is_timed}
        self._teachers = [step for step in steps if step.teaches]
        step_of = {self.workloads[step]: step for step in self._teachers}

        def replan(workload: Workload, assumptions: Assumptions) -> Workload:
            return step_of[workload].workload(assumptions)

        self._fit = StepFit(list(step_of), prior, replan if fits_passes else None)
        self._fitted: dict[tuple[bool, ...], Models] = {}

    def model_judging(self, step: Step, fold: Fold) -> DeviceModel:
        """Returns the model of the step's device that has learned only what the fold allows."""
        is_taught = tuple(fold(step, teacher) for teacher in self._teachers)
        if is_taught not in self._fitted:
            self._fitted[is_taught] = self._fit.models(np.array(is_taught))
        return self._fitted[is_taught][step.device]

    def taught_by_all(self) -> Models:
        """Returns the models with no step left out."""
        return self._fit.models(np.ones(len(self._teachers), bool))


def with_assumptions(prior: KernelFit, **changes: object) -> KernelFit:
    """Returns the same models, with these entries of their tables changed."""
    models = {
        name: replace(model, assumptions=replace(model.assumptions, **changes))  # type: ignore[arg-type]
        for name, model in prior.models.items()
    }
    return prior._replace(models=models)


def seconds_at_peak(step: Step) -> float:
    """Returns the time from which both rules of thumb start.

    Training does 6 FLOPs for each token and each weight that it meets, and attention, at the peak
    rate of bfloat16. Decoding reads all weights and the whole cache once, at the peak bandwidth.
    """
    model = step.transformer
    device = step.cluster.device
    devices = step.chips * device.devices_per_chip
    tokens = step.global_batch * step.seq_len
    if step.kind == "decode":
        cached = 2 * model.layers * model.kv_heads * model.head_dim * tokens
        read_bytes = (model.parameters + cached) * np.dtype(TYPES[step.weight_dtype]).itemsize
        return read_bytes / devices / device.memory_bandwidth
    only_looked_up = 0 if model.tied_embeddings else model.vocab * model.d_model
    attention = model.layers * model.heads * model.head_dim * step.seq_len
    flops = 6 * tokens * (model.active_parameters - only_looked_up + attention)
    return flops / devices / device.matrix_flops


def seconds_at_usual_utilisation(step: Step, steps: Sequence[Step], fold: Fold) -> float:
    """Returns the time at the median utilisation of the like steps that the fold allows.

    Those are of the same job, and if possible on the same device in the same precision. The result
    is NaN if the fold leaves no step of that job.
    """
    others = [other for other in steps if other.kind == step.kind and fold(step, other)]
    if step.is_plain and step.kind == "train":
        others = [other for other in others if other.is_plain]
    if not others:
        return float("nan")
    hardware = (step.device, step.compute_dtype)
    alike = [other for other in others if (other.device, other.compute_dtype) == hardware]
    utilisations = [seconds_at_peak(other) / other.step_seconds for other in alike or others]
    return seconds_at_peak(step) / median(utilisations)
