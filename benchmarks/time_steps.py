"""Judges the time model on published steps of language models, each by a fit that never saw it.

    python -m benchmarks.time_steps [tpu|gpu]

It needs nothing but the repository. The first run partitions every step, which takes some minutes.
The columns are these ways to predict a step:

- "source left out" is the time model, fitted without the step's whole source, and without the same
  model on the same chip from any other source.
- "group left out" is fitted without only the step's group.
- "kernels alone" has learned from no step, and "unfitted" from no measurement at all.
- "half of the peak" and "usual utilisation" are rules of thumb. The second takes the median
  utilisation of like steps, again with the source or only the group left out.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks import step_folds
from benchmarks.goals import Figure, at_least, at_most, report
from benchmarks.published.kernel_fit import read_kernel_fit
from benchmarks.published.steps import Step, steps_on
from benchmarks.published.tables import read_table
from benchmarks.step_folds import Folds, other_groups, other_sources
from tpugraphs.cli.output import print_table
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.model.choosing import model_for
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.reports.answer import Estimate

HEADLINE = "source left out"
_LAYOUT_OPCODES = ("copy", "transpose", "reshape", "slice", "concatenate")
_CLEARLY_SLOWER = 1.05  # Only pairs of steps that differ by this factor have an order.
_NO_TIE = 1.0001  # A prediction must differ by this factor to put a pair in order.


class Judged(NamedTuple):
    """The predictions of one step.

    Attributes:
        estimate: the whole estimate, with the step's source left out.
        seconds: the prediction of each method.
    """

    step: Step
    estimate: Estimate
    seconds: dict[str, float]

    @property
    def is_in_interval(self) -> bool:
        low, high = self.estimate.interval
        return low <= self.step.step_seconds <= high


@dataclass(frozen=True)
class _Breakdown:
    """The measured seconds of a step in three sorts of work."""

    step: str
    matmuls: float
    attention: float
    elementwise: float


def judge(platform: str) -> list[Judged]:
    """Returns the predictions of each of the platform's timed steps."""
    folds = Folds(steps_on(platform), read_kernel_fit(platform))
    return [_judge_step(step, folds) for step in folds.workloads]


def _judge_step(step: Step, folds: Folds) -> Judged:
    model = folds.model_judging(step, other_sources)
    estimate = estimate_plan(step.plan(model.assumptions), model)
    by_group = folds.model_judging(step, other_groups)
    by_kernels = model_for(step.cluster.device, read_kernel_fit(step.platform).models)
    workload = folds.workloads[step]
    timed = list(folds.workloads)
    usual = step_folds.seconds_at_usual_utilisation
    seconds = {
        HEADLINE: estimate.seconds,
        "group left out": by_group.predict(step.workload(by_group.assumptions)).total,
        "kernels alone": by_kernels.predict(workload).total,
        "unfitted": DeviceModel.untrained(step.platform).predict(workload).total,
        "half of the peak": 2 * step_folds.seconds_at_peak(step),
        "usual utilisation, source out": usual(step, timed, other_sources),
        "usual utilisation, group out": usual(step, timed, other_groups),
    }
    return Judged(step, estimate, seconds)


def parts_of(judged: Sequence[Judged]) -> dict[str, list[Judged]]:
    """Sorts the steps into the sets that the manual reports. Empty sets are dropped."""
    training = [row for row in judged if row.step.kind == "train"]
    plain = [row for row in training if row.step.is_plain]
    parts = {
        "training": plain,
        "tensor parallel": [row for row in plain if "model" in row.step.axes],
        "several slices": [row for row in plain if row.step.slices > 1],
        "other architectures": [row for row in training if not row.step.is_plain],
        "decoding": [row for row in judged if row.step.kind == "decode"],
    }
    return {name: rows for name, rows in parts.items() if rows}


def errors(judged: Sequence[Judged], method: str = HEADLINE) -> np.ndarray:
    """Returns the size of each step's error, as a share of its measured time."""
    return np.abs([row.seconds[method] / row.step.step_seconds - 1 for row in judged])


def share_in_order(judged: Sequence[Judged], method: str = HEADLINE) -> float:
    """Returns the share of the pairs within a group that a method puts in the right order."""
    fastest_first = sorted(judged, key=lambda row: row.step.step_seconds)
    verdicts = []
    for fast, slow in combinations(fastest_first, 2):
        differ = slow.step.step_seconds > _CLEARLY_SLOWER * fast.step.step_seconds
        if differ and fast.step.group == slow.step.group:
            verdicts.append(slow.seconds[method] > _NO_TIE * fast.seconds[method])
    return fmean(verdicts)


def _corrected_errors(rows: Sequence[Judged], judged: Sequence[Judged]) -> np.ndarray:
    """Returns each row's mean error once the model is told one other step of its group.

    That scales all times by the told step's error, as `TimeModel.update` does.
    """
    ratios = {row.step: row.estimate.seconds / row.step.step_seconds for row in judged}
    mean_errors = []
    for step in (row.step for row in rows):
        told = [other for other in ratios if other.group == step.group and other != step]
        if told:
            mean_errors.append(fmean(abs(ratios[step] / ratios[other] - 1) for other in told))
    return np.array(mean_errors)


def _share_in_interval(judged: Sequence[Judged]) -> float:
    return fmean(row.is_in_interval for row in judged)


def _print_errors(judged: Sequence[Judged]) -> None:
    sets = parts_of(judged)
    for row in sorted(judged, key=lambda row: row.step.group):
        sets.setdefault(f"  {row.step.group}", []).append(row)
    methods = list(judged[0].seconds)
    table = []
    for name, rows in sets.items():
        cells = [_mean_and_median(errors(rows, method)) for method in methods]
        after_one_step = _mean_and_median(_corrected_errors(rows, judged))
        table.append(
            [name, str(len(rows)), *cells, f"{_share_in_interval(rows):.0%}", after_one_step]
        )
    print_table(["mean / median error", "steps", *methods, "in interval", "corrected"], table)
    orders = [[method, f"{share_in_order(judged, method):.1%}"] for method in methods]
    print_table(["method", "pairs in order"], orders)


def _mean_and_median(sizes: np.ndarray) -> str:
    if not len(sizes) or np.isnan(sizes).any():
        return "-"
    return f"{sizes.mean():.1%} / {np.median(sizes):.1%}"


def _worst_breakdown_errors(judged: Sequence[Judged]) -> list[float]:
    """Prints the errors in three sorts of work, and returns the worst in each."""
    estimates = {row.step.id: row.estimate for row in judged}
    signed_errors = {}
    for measured in read_table("breakdowns", _Breakdown):
        predicted = {"dot": 0.0, "custom-call": 0.0, "elementwise": 0.0}
        for kernel in estimates[measured.step].kernels:
            if kernel.bound != "network" and kernel.opcode not in _LAYOUT_OPCODES:
                sort = kernel.opcode if kernel.opcode in predicted else "elementwise"
                predicted[sort] += kernel.total_seconds
        seconds = [measured.matmuls, measured.attention, measured.elementwise]
        signed_errors[measured.step] = np.divide(list(predicted.values()), seconds) - 1
    rows = [[name, *(f"{error:+.0%}" for error in row)] for name, row in signed_errors.items()]
    print_table(["error in", "matmuls", "attention", "elementwise"], rows)
    return np.abs(list(signed_errors.values())).max(axis=0).tolist()


def _verdicts_on_memory(platform: str, judged: Sequence[Judged]) -> tuple[float, int]:
    """Returns the share of the runs that are said to fit, and how many failures are said not to."""
    table = read_kernel_fit(platform).models[platform].assumptions
    fits = {row.step: row.estimate.fits for row in judged}
    for step in set(steps_on(platform)) - set(fits):
        fits[step] = step.plan(table).peak_bytes <= step.cluster.device.memory_bytes
    ran = [step for step in fits if not step.oom]
    print("These ran, and are said not to fit:", [step.id for step in ran if not fits[step]])
    return fmean(fits[step] for step in ran), sum(step.oom and not fits[step] for step in fits)


def _gpu_figures(judged: Sequence[Judged]) -> list[Figure]:
    print(f"The kernels are {' and '.join(sorted({row.estimate.route for row in judged}))}.")
    said_to_fit, _ = _verdicts_on_memory("gpu", judged)
    return [
        at_most("training: mean", errors(judged).mean(), 0.18, "19.6%"),
        at_least("ran, and are said to fit", said_to_fit, 0.95),
    ]


def _tpu_figures(judged: Sequence[Judged]) -> list[Figure]:
    parts = parts_of(judged)
    mean = {name: errors(rows).mean() for name, rows in parts.items()}
    coverage = _share_in_interval(parts["training"])
    matmuls, attention, elementwise = _worst_breakdown_errors(judged)
    said_to_fit, said_not_to_fit = _verdicts_on_memory("tpu", judged)
    by_group = errors(parts["training"], "group left out").mean()
    return [
        at_most("training, group left out: mean", by_group, 0.09, "8.0%"),
        at_most("training: mean", mean["training"], 0.09, "12.8%"),
        at_most("training: median", np.median(errors(parts["training"])), 0.07, "9.3%"),
        at_most("tensor parallel", mean["tensor parallel"], 0.12, "14.4%"),
        at_most("several slices", mean["several slices"], 0.12, "21.6%"),
        at_most("other architectures", mean["other architectures"], 0.2, "15.9%"),
        at_most("decoding", mean["decoding"], 0.2, "30.3%"),
        at_least("in the interval", coverage, 0.7, "59%"),
        at_most("in the interval, which must not be too wide", coverage, 0.9),
        at_least("pairs in order", share_in_order(judged), 0.9),
        at_most("matmuls of a breakdown", matmuls, 0.25),
        at_most("its attention", attention, 0.25, "25.2%"),
        at_most("its elementwise work", elementwise, 0.25, "60%"),
        at_least("ran, and are said to fit", said_to_fit, 0.95),
        at_least("did not, and are said not to", said_not_to_fit, 8),
    ]


def main(platform: str = "tpu") -> None:
    """Prints the errors on one platform's steps, and the verdict."""
    judged = judge(platform)
    _print_errors(judged)
    report(_gpu_figures(judged) if platform == "gpu" else _tpu_figures(judged))


if __name__ == "__main__":
    main(*sys.argv[1:])
