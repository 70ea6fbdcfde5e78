"""Predicts every published step by each method, with fits that never saw it.

That takes up to an hour, so the predictions are cached until any code changes. These are the
methods:

- "source left out" is the time model, fitted without the step's whole source, and without the same
  model on the same chip from any other source.
- "family left out" is fitted without any step of the same family of models, and "group left out"
  without only the step's group.
- "family out, with a GNN" adds the correction of `benchmarks.step_correction`.
- "kernels alone" has learned from no step, and "unfitted" from no measurement at all.
- "half of the peak" and "usual utilisation" are rules of thumb. The second takes the median
  utilisation of like steps of language models, again with the source or only the group left out.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks import step_correction
from benchmarks.published.kernel_fit import read_kernel_fit
from benchmarks.published.rows import PublishedStep
from benchmarks.published.steps import Step
from benchmarks.resuming import code_checksum
from benchmarks.rules_of_thumb import seconds_at_peak, seconds_at_usual_utilisation
from benchmarks.step_folds import (
    Fold,
    Folds,
    all_steps_on,
    other_families,
    other_groups,
    other_sources,
)
from tpugraphs.base.cache import Cache
from tpugraphs.cli.output import print_table
from tpugraphs.timing.model.choosing import model_for
from tpugraphs.timing.model.device_model import DeviceModel, Prediction
from tpugraphs.timing.reports.kernel_rows import kernel_rows

HEADLINE = "source left out"
WITH_GNN = "family out, with a GNN"
_FOLDS: dict[str, Fold] = {
    HEADLINE: other_sources,
    "family left out": other_families,
    "group left out": other_groups,
}
_LAYOUT_OPCODES = ("copy", "transpose", "reshape", "slice", "concatenate")


class Judged(NamedTuple):
    """The predictions of one step. All but the memory's are empty unless the step is timed.

    Attributes:
        peak_bytes: the predicted peak of memory.
        fits: whether the step is said to fit.
        seconds: the prediction of each method.
        is_in_interval: for each way to leave the step out, whether its interval holds the time.
        breakdown: the seconds in matmuls, attention and elementwise work, with the source left out.
    """

    step: PublishedStep
    peak_bytes: int
    fits: bool
    seconds: dict[str, float]
    is_in_interval: dict[str, bool]
    breakdown: list[float]


@cache
def judged_on(platform: str) -> list[Judged]:
    """Returns the predictions of each of the platform's steps."""
    steps = all_steps_on(platform)
    stored = Cache("benchmarks/judged")
    key = code_checksum(Path(__file__).parents[1], platform)
    rows = stored.read(key, json.loads)
    if rows is None:
        rows = [row[1:] for row in judge(Folds(steps, read_kernel_fit(platform)))]
        stored.write(key, json.dumps(rows).encode())
    return [Judged(step, *row) for step, row in zip(steps, rows, strict=True)]


def judge(folds: Folds) -> list[Judged]:
    """Returns the predictions of all steps of the folds."""
    judged = {}
    examples = {}
    for step, plan in folds.plans.items():
        fits = plan.peak_interval[1] <= plan.cluster.device.memory_bytes
        row = judged[step] = Judged(step, plan.peak_bytes, fits, {}, {}, [])
        if step.is_timed:
            by_kernels = _add_predictions(row, folds)
            examples[step] = step_correction.example_of(folds.workloads[step], by_kernels)

    for family in dict.fromkeys(step.family for step in examples):
        steps = [step for step in examples if step.family == family]
        errors = folds.remaining_errors(steps[0], other_families)
        weights = step_correction.trained(examples, errors)
        for step in steps:
            factor = step_correction.factor_on(examples[step], weights)
            judged[step].seconds[WITH_GNN] = factor * judged[step].seconds["family left out"]
    return list(judged.values())


def _add_predictions(row: Judged, folds: Folds) -> Prediction:
    """Fills in all methods but the GNN. Returns the prediction of the model of kernels alone."""
    step = row.step
    for name, fold in _FOLDS.items():
        model = folds.model_judging(step, fold)
        workload = folds.workload_under(model.assumptions, step).assuming(model.assumptions)
        prediction = model.predict(workload)
        low, high = prediction.interval
        row.seconds[name] = prediction.total
        row.is_in_interval[name] = low <= step.step_seconds <= high
        if name == HEADLINE:
            by_sort = {"dot": 0.0, "custom-call": 0.0, "elementwise": 0.0}
            for kernel in kernel_rows(workload, model.roofline, prediction):
                if kernel.bound != "network" and kernel.opcode not in _LAYOUT_OPCODES:
                    sort = kernel.opcode if kernel.opcode in by_sort else "elementwise"
                    by_sort[sort] += kernel.total_seconds
            row.breakdown.extend(by_sort.values())

    workload = folds.workloads[step]
    by_kernels = model_for(step.cluster.device, folds.prior.models).predict(workload)
    row.seconds["kernels alone"] = by_kernels.total
    row.seconds["unfitted"] = DeviceModel.untrained(step.platform).predict(workload).total
    row.seconds["half of the peak"] = 2 * seconds_at_peak(step)
    if isinstance(step, Step):
        timed = [other for other in folds.workloads if isinstance(other, Step)]
        for name, fold in (("source out", other_sources), ("group out", other_groups)):
            usual_seconds = seconds_at_usual_utilisation(step, timed, fold)
            row.seconds[f"usual utilisation, {name}"] = usual_seconds
    return by_kernels


def errors(judged: Iterable[Judged], method: str = HEADLINE) -> np.ndarray:
    """Returns the size of each step's error, as a share of its measured time."""
    return np.abs([row.seconds[method] / row.step.step_seconds - 1 for row in judged])


def share_in_interval(judged: Iterable[Judged], method: str = HEADLINE) -> float:
    """Returns the share of the steps whose measured time lies in their 80% interval."""
    return fmean(row.is_in_interval[method] for row in judged)


def corrected_errors(rows: Sequence[Judged]) -> np.ndarray:
    """Returns each row's mean error once the model is told one other of these rows of its group.

    That scales all times by the told step's error, as `TimeModel.update` does.
    """
    ratios = {row.step: row.seconds[HEADLINE] / row.step.step_seconds for row in rows}
    mean_errors = []
    for step in ratios:
        told = [other for other in ratios if other.group == step.group and other != step]
        if told:
            mean_errors.append(fmean(abs(ratios[step] / ratios[other] - 1) for other in told))
    return np.array(mean_errors)


def print_errors(sets: Mapping[str, Sequence[Judged]]) -> None:
    """Prints the errors of each method on each set of steps, and then on each of their groups."""
    by_step = {row.step: row for rows in sets.values() for row in rows}
    groups: dict[str, list[Judged]] = {}
    for row in sorted(by_step.values(), key=lambda row: row.step.group):
        groups.setdefault(f"  {row.step.group}", []).append(row)

    methods = list(next(iter(by_step.values())).seconds)
    table = []
    for name, rows in [*sets.items(), *groups.items()]:
        cells = [_mean_and_median(errors(rows, method)) for method in methods]
        after_one_step = _mean_and_median(corrected_errors(rows))
        table.append(
            [name, str(len(rows)), *cells, f"{share_in_interval(rows):.0%}", after_one_step]
        )
    print_table(["mean / median error", "steps", *methods, "in interval", "corrected"], table)


def _mean_and_median(sizes: np.ndarray) -> str:
    if not len(sizes) or np.isnan(sizes).any():
        return "-"
    return f"{sizes.mean():.1%} / {np.median(sizes):.1%}"
