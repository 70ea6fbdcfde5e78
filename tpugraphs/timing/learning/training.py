"""Trains time models on measured programs, and judges them on programs that are left out.

Each program is a `Workload`, which holds its kernels and what was measured. There are two sorts. A
profiled program has a time for each kernel, and a *whole step* has only its total time. Profiles
fit a device's roofline, and train the neural network that corrects it. Whole steps then adjust the
result.

A list called `steps` holds whole steps, but a number called `steps` counts the optimiser's updates.
"""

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
    """How the neural networks are trained. The fields are arguments of `TimeModel.train`."""

    steps: int | None = None
    seed: int = 0
    progress: bool = False

    def run(self, fits: Mapping[str, Fit], folder: Path | None = None) -> Models:
        """Returns a finished model for each `Fit`, which is a model with only its roofline fitted.

        A neural network is trained for each one that has enough measured kernels.
        """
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
    # `cards` lists the kinds of GPU that share a model. A single kind is fitted like any device.
    cards = [name for name in workloads if name.startswith("gpu")]
    if len(cards) == 1:
        cards = []
    splits = {name: fitting.split(workloads[name]) for name in workloads if name not in cards}
    models, fits = fitting.from_scratch(splits)
    if cards:
        of_all_cards = [workload for name in cards for workload in workloads[name]]
        fits["gpu"] = fitting.of_all_gpus(of_all_cards)
    models |= training.run(fits, folder)

    # This says how firmly the kernels determine each roofline, and so how far a later fit to whole
    # steps may move it.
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
    """Refits the models to whole steps, and returns them with the steps that were not used.

    Steps with the same name form a group. A platform's steps are used only if they make enough
    groups, and if the platform has parameters that are fitted to steps.
    """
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
    """Runs `fitted` with checkpoints and a log in the folder, and saves the result there."""
    init_key = key_of(*(model.checksum for model in init.values())) if init else init
    settings = {"the steps": training.steps, "the seed": training.seed, "the init model": init_key}
    # The user may pass the folder on to other people, so it must not reveal the programs' names. A
    # checksum stands in for each name.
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
    """Judges each program by models that never saw it.

    Args:
        workloads: the measured programs.
        steps: how many steps to train each neural network for, or None for the default.
        seeds: how often each fold is trained, each time with another seed.
        folds: how many folds to make. By default there is one for each program, or five if there
            are over ten programs.
        only: if it is not empty, only the folds that leave out these programs are run.
        out: a folder that keeps the finished runs, so that an interrupted call can resume.
    """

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
