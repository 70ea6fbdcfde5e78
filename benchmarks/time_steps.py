"""Judges the time model on published steps of language models, each by a fit that never saw it.

    python -m benchmarks.time_steps [tpu|gpu]

It needs nothing but the repository. The first run builds and fits every step of every model, which
takes up to half an hour. `benchmarks.judged_steps` explains the columns.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np

from benchmarks.goals import Figure, at_least, at_most, report
from benchmarks.judged_steps import (
    HEADLINE,
    Judged,
    errors,
    judged_on,
    print_errors,
    share_in_interval,
)
from benchmarks.published.steps import Step, steps_on
from benchmarks.published.tables import read_table
from tpugraphs.cli.output import print_table

_CLEARLY_SLOWER = 1.05  # Only pairs of steps that differ by this factor have an order.
_NO_TIE = 1.0001  # A prediction must differ by this factor to put a pair in order.


@dataclass(frozen=True)
class _Breakdown:
    """The measured seconds of a step in three sorts of work."""

    step: str
    matmuls: float
    attention: float
    elementwise: float


def parts_on(platform: str) -> dict[str, list[Judged]]:
    """Sorts the timed steps into the sets that the manual reports. Empty sets are dropped."""
    timed = [step for step in steps_on(platform) if step.is_timed]
    training = [step for step in timed if step.kind == "train"]
    plain = [step for step in training if step.is_plain]
    parts = {
        "training": plain,
        "tensor parallel": [step for step in plain if "model" in step.axes],
        "several slices": [step for step in plain if step.slices > 1],
        "other architectures": [step for step in training if not step.is_plain],
        "decoding": [step for step in timed if step.kind == "decode"],
    }
    judged = _judged_by_step(platform)
    return {name: [judged[step] for step in steps] for name, steps in parts.items() if steps}


def _judged_by_step(platform: str) -> dict[Step, Judged]:
    return {row.step: row for row in judged_on(platform) if isinstance(row.step, Step)}


def share_in_order(judged: Sequence[Judged], method: str = HEADLINE) -> float:
    """Returns the share of the pairs within a group that a method puts in the right order."""
    fastest_first = sorted(judged, key=lambda row: row.step.step_seconds)
    verdicts = []
    for fast, slow in combinations(fastest_first, 2):
        differ = slow.step.step_seconds > _CLEARLY_SLOWER * fast.step.step_seconds
        if differ and fast.step.group == slow.step.group:
            verdicts.append(slow.seconds[method] > _NO_TIE * fast.seconds[method])
    return fmean(verdicts)


def _worst_breakdown_errors(judged: Sequence[Judged]) -> list[float]:
    """Prints the errors in three sorts of work, and returns the worst in each."""
    predicted = {row.step.id: row.breakdown for row in judged}
    signed_errors = {}
    for measured in read_table("breakdowns", _Breakdown):
        seconds = [measured.matmuls, measured.attention, measured.elementwise]
        signed_errors[measured.step] = np.divide(predicted[measured.step], seconds) - 1
    rows = [[name, *(f"{error:+.0%}" for error in row)] for name, row in signed_errors.items()]
    print_table(["error in", "matmuls", "attention", "elementwise"], rows)
    return np.abs(list(signed_errors.values())).max(axis=0).tolist()


def _worst_peak_error() -> float:
    """Prints the error of each published peak, and returns the worst of the runs that ran."""
    signed_errors = {
        step: row.peak_bytes / 2**30 / step.peak_hbm_gib - 1
        for step, row in _judged_by_step("tpu").items()
        if step.peak_hbm_gib
    }
    rows = [[x.id, "no" if x.oom else "yes", f"{error:+.0%}"] for x, error in signed_errors.items()]
    print_table(["published peak", "ran", "error"], rows)
    return max(abs(error) for step, error in signed_errors.items() if not step.oom)


def _verdicts_on_memory(platform: str) -> tuple[float, int]:
    """Returns the share of the runs that are said to fit, and how many failures are said not to."""
    fits = {step: row.fits for step, row in _judged_by_step(platform).items()}
    ran = [step for step in fits if not step.oom]
    misjudged = [step.id for step in ran if not fits[step]]
    print(f"Of {len(ran)} runs that ran, these are said not to fit: {misjudged}")
    print(f"{len(fits) - len(ran)} runs ran out of memory.")
    return fmean(fits[step] for step in ran), sum(step.oom and not fits[step] for step in fits)


def _gpu_figures(judged: Sequence[Judged]) -> list[Figure]:
    said_to_fit, _ = _verdicts_on_memory("gpu")
    return [
        at_most("training: mean", errors(judged).mean(), 0.15, "15.1%"),
        at_least("in the interval", share_in_interval(judged), 0.7),
        at_least("ran, and are said to fit", said_to_fit, 0.95),
    ]


def _tpu_figures(judged: Sequence[Judged]) -> list[Figure]:
    parts = parts_on("tpu")
    mean = {name: errors(rows).mean() for name, rows in parts.items()}
    coverage = share_in_interval(judged)
    matmuls, attention, elementwise = _worst_breakdown_errors(judged)
    said_to_fit, said_not_to_fit = _verdicts_on_memory("tpu")
    return [
        at_most("training: mean", mean["training"], 0.1, "9.1%"),
        at_most("training: median", np.median(errors(parts["training"])), 0.07, "6.8%"),
        at_most("tensor parallel", mean["tensor parallel"], 0.12, "12.4%"),
        at_most("several slices", mean["several slices"], 0.12, "10.8%"),
        at_most("other architectures", mean["other architectures"], 0.2, "15.6%"),
        at_most("decoding", mean["decoding"], 0.2, "30.1%"),
        at_least("in the interval", coverage, 0.7, "79%"),
        at_most("in the interval, which must not be too wide", coverage, 0.9),
        at_least("pairs in order", share_in_order(judged), 0.9),
        at_most("matmuls of a breakdown", matmuls, 0.25),
        at_most("its attention", attention, 0.25, "26.1%"),
        at_most("its elementwise work", elementwise, 0.25, "60%"),
        at_most("the worst peak of a run that ran", _worst_peak_error(), 0.15),
        at_least("ran, and are said to fit", said_to_fit, 0.95),
        at_least("did not, and are said not to", said_not_to_fit, 8),
    ]


def main(platform: str = "tpu") -> None:
    """Prints the errors on one platform's steps, and the verdict."""
    timed = [row for step, row in _judged_by_step(platform).items() if step.is_timed]
    print_errors({"all": timed, **parts_on(platform)})
    orders = [[method, f"{share_in_order(timed, method):.1%}"] for method in timed[0].seconds]
    print_table(["method", "pairs in order"], orders)
    report(_gpu_figures(timed) if platform == "gpu" else _tpu_figures(timed))


if __name__ == "__main__":
    main(*sys.argv[1:])
