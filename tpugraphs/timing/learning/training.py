"""Training time models on profiled workloads, and judging them on programs that are left out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.base.cache import key_of
from tpugraphs.base.files import StrPath, locked
from tpugraphs.gnn.folds import Folds, split_programs
from tpugraphs.gnn.run_folder import RunFolder, RunRequest
from tpugraphs.gnn.trainer import Trainer
from tpugraphs.timing.learning import fitting, storage
from tpugraphs.timing.learning.fitting import Fit
from tpugraphs.timing.learning.measurements import by_device
from tpugraphs.timing.learning.roofline_fit import Labels
from tpugraphs.timing.learning.steps import StepFit, corrected
from tpugraphs.timing.learning.task import Models, TimeTask
from tpugraphs.timing.model.workload import Workload
from tpugraphs.timing.reports.evaluation import Compared, compared

_MOST_LEFT_SINGLY, _FOLDS = 10, 5


class Training(NamedTuple):
    """As the arguments of `TimeModel.train`."""

    steps: int | None = None
    seed: int = 0
    progress: bool = False

    def run(self, fits: Mapping[str, Fit], folder: Path | None = None) -> Models:
        return Trainer(TimeTask(fits, self.steps, self.seed), folder).run(self.progress)


def fitted(
    workloads: Sequence[Workload],
    training: Training,
    init: Models | None = None,
    folder: Path | None = None,
) -> Models:
    """By device: from the `init` model of each, or else from scratch."""
    groups = by_device(each for each in workloads if not each.is_step)
    steps = [each for each in workloads if each.is_step]
    if init is None:
        models, labels = from_kernels(groups, training, folder)
        # Many groups teach a new model about a whole platform. Other steps correct their devices.
        for platform in ("tpu", "gpu"):
            own = [step for step in steps if step.cluster.device.platform == platform]
            if len({step.name for step in own}) >= fit_assumptions(platform).fewest_step_groups:
                models |= StepFit(own, models, labels).models(np.ones(len(own), bool))
                steps = [step for step in steps if step not in own]
    else:
        fits = {name: fitting.from_model(init[name], own) for name, own in groups.items()}
        models = init | training.run(fits, folder)
    for name, own in by_device(steps).items():
        models[name] = corrected(fitting.model_for(own[0].cluster.device, models), own)
    return models


def from_kernels(
    groups: Mapping[str, list[Workload]], training: Training, folder: Path | None = None
) -> tuple[Models, dict[str, Labels]]:
    """From scratch, and the labels of each device. Several kinds of GPU share one model."""
    cards = [name for name in groups if name.startswith("gpu")]
    cards = cards if len(cards) > 1 else []
    parts = {name: fitting.split(own) for name, own in groups.items() if name not in cards}
    models, fits = fitting.from_scratch(parts)
    if cards:
        fits["gpu"] = fitting.of_all_gpus([each for name in cards for each in groups[name]])
    models |= training.run(fits, folder)
    labels = {name: fit.measured.labels for name, fit in fits.items()}
    for name in cards:
        models[name] = replace(shared := models["gpu"], programs=len(groups[name]))
        labels[name] = labels["gpu"]
    if cards and "gpu" not in cards:  # On a card that was not measured, its interval is a guess.
        models["gpu"] = replace(shared, programs=0, spread=None)
    return models, labels


def fitted_in(
    folder: RunFolder, workloads: Sequence[Workload], training: Training, init: Models | None
) -> Models:
    """With checkpoints and a log. The folder can be shared, so it names no program."""
    start = init and key_of(*(own.checksum for own in init.values()))
    settings = {"the steps": training.steps, "the seed": training.seed, "the init model": start}
    return folder.complete(
        RunRequest(settings=settings, training=[(each.checksum,) * 2 for each in workloads]),
        partial(fitted, workloads, training, init, folder.path),
        partial(storage.write, folder.path),
        partial(storage.read, folder.path),
    )


def left_out(
    workloads: Sequence[Workload], excluded: Collection[Workload], training: Training
) -> list[Compared]:
    """No pretrained weights take part."""
    unseen = {*excluded}
    models = fitted([each for each in workloads if each not in unseen], training)
    return [compared(fitting.model_for(each.cluster.device, models), each) for each in excluded]


def crossval(
    workloads: Sequence[Workload],
    steps: int | None,
    seeds: int,
    folds: int | None,
    only: Collection[str],
    out: StrPath | None,
) -> list[Compared]:
    """The arguments are those of the command."""

    def judge(names: list[str], seed: int) -> list[Compared]:
        excluded = [each for each in workloads if each.name in names]
        return left_out(workloads, excluded, Training(steps, seed, progress=True))

    names = {each.name for each in workloads}
    groups = split_programs(names, folds or (_FOLDS if len(names) > _MOST_LEFT_SINGLY else None))
    with locked(out) as folder:
        data, plan = [each.checksum for each in workloads], Folds(groups, only, folder)
        runs = plan.runs(judge, Compared, range(seeds), {"steps": steps}, data)
        return [program for _, _, programs in runs for program in programs]
