"""Judges the time model on published steps of vision, diffusion, encoder and LoRA jobs.

    python -m benchmarks.time_models

It needs nothing but the repository, and shares its hour of building and fitting with `time_steps`.
`benchmarks.judged_steps` explains the columns.

It also checks the programs themselves. Each model's FLOPs are set beside those that its row states.
Some steps are then written in other ways, which should hardly change the shipped model's estimate
unless they change the real time.
"""

from dataclasses import replace
from statistics import fmean

import numpy as np

from benchmarks.goals import at_least, at_most, report
from benchmarks.judged_steps import Judged, errors, judged_on, print_errors, share_in_interval
from benchmarks.published.model_steps import ModelStep, Style, model_steps_on
from tpugraphs.cli.output import print_table
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.reports.answer import Estimate
from tpugraphs.timing.time_model import TimeModel, device_model

_OTHER_STYLES: dict[str, tuple[Style, ...]] = {
    "flax-rn50-v3-4": ("jit",),
    "toolbox-vitb16-fine-a100": ("pmap", "scanned"),
    "toolbox-t5large-a100-64": ("pmap", "scanned"),
    "maxdiff-fluxdev-infer-v6e-repl": ("jit",),
}


def judged_models() -> list[Judged]:
    """Returns the predictions of the table's steps on both platforms."""
    rows = [*judged_on("tpu"), *judged_on("gpu")]
    return [row for row in rows if isinstance(row.step, ModelStep)]


def shipped_estimate(step: ModelStep) -> Estimate:
    """Returns the estimate of the shipped model, which has learned from the table."""
    model = device_model(TimeModel.pretrained(), step.cluster.device)
    return estimate_plan(step.plan(model.assumptions), model)


def flops_ratio(step: ModelStep) -> float:
    """Returns the FLOPs of the rebuilt forward pass, as a multiple of those that its row states."""
    kernels = shipped_estimate(step.forward_pass()).kernels
    return sum(kernel.flops * kernel.count for kernel in kernels) / step.stated_forward_flops


def _worst_flops_error(steps: list[ModelStep]) -> float:
    """Prints the FLOPs of each distinct model, and returns the largest error."""
    distinct = {(step.forward_pass().dims, step.input): step for step in steps}
    ratios = {f"{step.model}, {step.input}": flops_ratio(step) for step in distinct.values()}
    print_table(["model", "our FLOPs / the row's"], [[x, f"{ratios[x]:.3f}"] for x in ratios])
    return max(abs(ratio - 1) for ratio in ratios.values())


def _print_other_styles(steps: list[ModelStep]) -> None:
    rows = []
    for step in steps:
        if step.id not in _OTHER_STYLES:
            continue
        usual_seconds = shipped_estimate(step).seconds
        for style in _OTHER_STYLES[step.id]:
            ratio = shipped_estimate(replace(step, style=style)).seconds / usual_seconds
            rows.append([step.id, style, f"{ratio - 1:+.0%}"])
    print_table(["step", "written as", "change in the estimate"], rows)


def main() -> None:
    """Prints the errors by family and by group, the checks of the programs, and the verdict."""
    judged = judged_models()
    families: dict[str, list[Judged]] = {}
    for row in judged:
        families.setdefault(row.step.family, []).append(row)
    print_errors({"all": judged, **families})
    print("These ran, and are said not to fit:", [row.step.id for row in judged if not row.fits])

    steps = [*model_steps_on("tpu"), *model_steps_on("gpu")]
    worst_flops_error = _worst_flops_error(steps)
    _print_other_styles(steps)

    by_family = errors(judged, "family left out")
    worst_family = max(errors(rows, "family left out").mean() for rows in families.values())
    coverage = share_in_interval(judged, "family left out")
    report(
        [
            at_most("family left out: mean", by_family.mean(), 0.18, "15.0%"),
            at_most("family left out: median", np.median(by_family), 0.13, "10.4%"),
            at_most("the worst family's mean", worst_family, 0.3, "35.8%"),
            at_most("source left out: mean", errors(judged).mean(), 0.15, "14.6%"),
            at_most("source left out: median", np.median(errors(judged)), 0.11, "10.3%"),
            at_least("in the interval, family left out", coverage, 0.7),
            at_most("in the interval, which must not be too wide", coverage, 0.9),
            at_least("ran, and are said to fit", fmean(row.fits for row in judged), 0.95),
            at_most("the worst error of a rebuilt model's FLOPs", worst_flops_error, 0.15),
        ]
    )


if __name__ == "__main__":
    main()
