"""Trains time models on profiled workloads, and judges them on programs that are left out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpugraphs.assumptions.entries import PLATFORMS
from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.table import fitted_parameters
from tpugraphs.base.cache import key_of
from tpugraphs.base.files import StrPath, locked
from tpugraphs.gnn.folds import Folds, split_programs
from tpugraphs.gnn.run_folder import RunFolder, RunRequest
from tpugraphs.gnn.trainer import Trainer
from tpugraphs.timing.learning import fitting, storage
from tpugraphs.timing.learning.fitting import Fit
from tpugraphs.timing.learning.measurements import by_device
from tpugraphs.timing.learning.roofline_fit import information_of
from tpugraphs.timing.learning.steps import KernelFit, StepFit, corrected
from tpugraphs.timing.learning.task import Models, TimeTask
from tpugraphs.timing.model.choosing import model_for
from tpugraphs.timing.model.workload import Workload
from tpugraphs.timing.reports.evaluation import Compared, compared

# Cross-validation leaves out one program at a time, unless there are more than so many.
_MOST_PROGRAMS_LEFT_SINGLY = 10
_DEFAULT_FOLDS = 5


class Training(NamedTuple):
    """How the networks are trained. The fields are the arguments of `TimeModel.train`."""

    steps: int | None = None
    seed: int = 0
    progress: bool = False

    def run(self, fits: Mapping[str, Fit], folder: Path | None = None) -> Models:
        """Trains a network for each fit that has kernels enough, and returns whole models."""
        return Trainer(TimeTask(fits, self.steps, self.seed), folder).run(self.progress)


def fitted(
    workloads: Sequence[Workload],
    training: Training,
    init: Models | None = None,
    folder: Path | None = None,
) -> Models:
    """Returns a model for each device, continued from `init` or else fitted from scratch."""
    profiled = by_device(workload for workload in workloads if not workload.is_step)
    steps = [workload for workload in workloads if workload.is_step]
    if init is None:
        models, steps = _taught_by_steps(from_kernels(profiled, training, folder), steps)
    else:
        fits = {name: fitting.from_model(init[name], profiled[name]) for name in profiled}
        models = init | training.run(fits, folder)
    for name, of_device in by_device(steps).items():
        models[name] = corrected(model_for(of_device[0].cluster.device, models), of_device)
    return models


def from_kernels(
    workloads: Mapping[str, list[Workload]], training: Training, folder: Path | None = None
) -> KernelFit:
    """Fits models from scratch to each device's workloads. Several kinds of GPU share one model."""
    cards = [name for name in workloads if name.startswith("gpu")]
    if len(cards) == 1:
        cards = []
    splits = {name: fitting.split(workloads[name]) for name in workloads if name not in cards}
    models, fits = fitting.from_scratch(splits)
    if cards:
        of_all_cards = [workload for name in cards for workload in workloads[name]]
        fits["gpu"] = fitting.of_all_gpus(of_all_cards)
    models |= training.run(fits, folder)

    information = {
        name: information_of(fit.model.roofline, fit.measured.labels) for name, fit in fits.items()
    }
    for name in cards:
        models[name] = replace(models["gpu"], programs=len(workloads[name]))
        information[name] = information["gpu"]
    if cards and "gpu" not in cards:
        # This model is for cards that were not measured, so its interval is a guess.
        models["gpu"] = replace(models["gpu"], programs=0, half_width=None)
    return KernelFit(models, information)


def _taught_by_steps(prior: KernelFit, steps: list[Workload]) -> tuple[Models, list[Workload]]:
    """Fits each platform that has groups enough, and returns the models and the unused steps."""
    models = dict(prior.models)
    unused = []
    for platform in PLATFORMS:
        of_platform = [step for step in steps if step.platform == platform]
        groups = {step.name for step in of_platform}
        are_enough = len(groups) >= fit_assumptions(platform).fewest_step_groups
        if are_enough and fitted_parameters(platform, "steps"):
            models |= StepFit(of_platform, prior).models(np.ones(len(of_platform), bool))
        else:
            unused += of_platform
    return models, unused


def fitted_in(
    folder: RunFolder, workloads: Sequence[Workload], training: Training, init: Models | None
) -> Models:
    """Does as `fitted`, but with checkpoints and a log in the folder, and saves the result."""
    init_key = key_of(*(model.checksum for model in init.values())) if init else init
    settings = {"the steps": training.steps, "the seed": training.seed, "the init model": init_key}
    # The folder may be shared with others, so a checksum stands in for each program's name.
    programs = [(workload.checksum, workload.checksum) for workload in workloads]
    return folder.complete(
        RunRequest(settings=settings, training=programs),
        partial(fitted, workloads, training, init, folder.path),
        partial(storage.write, folder.path),
        partial(storage.read, folder.path),
    )


def left_out(
    workloads: Sequence[Workload], excluded: Collection[Workload], training: Training
) -> list[Compared]:
    """Judges models on the `excluded`, after fitting them from scratch to the other workloads."""
    unseen = set(excluded)
    models = fitted([workload for workload in workloads if workload not in unseen], training)
    return [compared(model_for(workload.cluster.device, models), workload) for workload in excluded]


def crossval(
    workloads: Sequence[Workload],
    steps: int | None,
    seeds: int,
    folds: int | None,
    only: Collection[str],
    out: StrPath | None,
) -> list[Compared]:
    """Judges each program by models that never saw it. The arguments are the command's flags."""

    def judge(names: list[str], seed: int) -> list[Compared]:
        excluded = [workload for workload in workloads if workload.name in names]
        return left_out(workloads, excluded, Training(steps, seed, progress=True))

    names = {workload.name for workload in workloads}
    if not folds and len(names) > _MOST_PROGRAMS_LEFT_SINGLY:
        folds = _DEFAULT_FOLDS
    groups = split_programs(names, folds or None)
    checksums = [workload.checksum for workload in workloads]
    with locked(out) as folder:
        plan = Folds(groups, only, folder)
        runs = plan.runs(judge, Compared, range(seeds), {"steps": steps}, checksums)
        return [program for _, _, programs in runs for program in programs]
