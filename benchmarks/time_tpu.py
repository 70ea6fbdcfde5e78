"""Judges the time model on TPU kernels and small programs that were left out of its fit.

    python -m benchmarks.time_tpu

Each fit is from scratch, on all timed kernels and small programs but the part that is judged. No
whole step takes part. "Unfitted" is the same roofline with every number at the centre of its prior.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np

from benchmarks.goals import at_most, report
from benchmarks.tpu_programs import kernels, sources
from tpugraphs.cli.output import figure, print_table
from tpugraphs.gnn.folds import split_programs
from tpugraphs.timing.learning.training import Training, left_out
from tpugraphs.timing.model.workload import Workload
from tpugraphs.timing.reports.evaluation import Compared, summary

_DEVICES_WITH_NETWORKS = {"tpu-v4", "tpu-7x"}
_V4_FOLDS = 4


def judge(folds: Sequence[Sequence[Workload]]) -> list[Compared]:
    """Leaves out each fold in turn, and returns the predictions of all."""
    programs = []
    for fold in folds:
        # Devices share only their rooflines, so the network of another device needs no training.
        devices = {workload.cluster.device.name for workload in fold}
        training = Training(steps=None if devices & _DEVICES_WITH_NETWORKS else 1)
        programs += left_out(kernels(), fold, training)
    return programs


def _by_start_of_name(source: str, separator: str, words: int) -> list[list[Workload]]:
    """Puts the programs of a source in one fold if their names begin with the same words."""
    folds = defaultdict(list)
    for workload in sources()[source]:
        start = tuple(workload.name.split(separator)[:words])
        folds[start].append(workload)
    return list(folds.values())


def _v4_programs_by_shape() -> list[list[Workload]]:
    """Keeps all operations on one shape in one fold."""
    shapes = {workload: workload.name.split()[1] for workload in sources()["v4 programs"]}
    folds = []
    for fold_shapes in map(set, split_programs(list(shapes.values()), _V4_FOLDS)):
        folds.append([workload for workload, shape in shapes.items() if shape in fold_shapes])
    return folds


def _errors(
    programs: Sequence[Compared], key: Literal["seconds", "analytic_seconds"] = "seconds"
) -> np.ndarray:
    predicted = np.array([program[key] for program in programs], float)
    measured = np.array([program["measured_seconds"] for program in programs], float)
    return predicted / measured - 1


def _print_programs(programs: Sequence[Compared]) -> None:
    rows = zip(programs, _errors(programs), _errors(programs, "analytic_seconds"), strict=True)
    cells = [
        [program["name"], f"{ours:+.0%}", f"{unfitted:+.0%}"] for program, ours, unfitted in rows
    ]
    print_table(["left out", "model", "unfitted"], cells)


def _print_summaries(results: dict[str, list[Compared]]) -> None:
    columns = {
        "median": "median_error",
        "mean": "mean_error",
        "unfitted median": "analytic_median_error",
        "unfitted mean": "analytic_mean_error",
        "in interval": "coverage",
    }
    rows = []
    for name, programs in results.items():
        for part, figures in summary(programs).items():
            if figures["count"]:
                cells = [figure(figures.get(key), ".1%") for key in columns.values()]
                rows.append([f"{name}: {part}", f"{figures['count']:,}", *cells])
    print_table(["left out", "count", *columns], rows)


def main() -> None:
    """Prints the errors on each source, and the verdict."""
    workloads = sources()
    v6e = judge([[workload] for workload in workloads["v6e programs"]])
    small = judge(_by_start_of_name("small programs", " ", words=1))
    attention = judge(_by_start_of_name("attention kernels", "-", words=2))
    v4 = judge(_v4_programs_by_shape())
    collectives = judge(_by_start_of_name("collectives", " ", words=2))
    # The v5p's profile also has two programs of microseconds, which make the step's data.
    v5p = [max(judge([workloads["v5p step"]]), key=lambda program: program["seconds"])]
    results = {
        "v6e programs, one by one": v6e,
        "small programs, by sort": small,
        "attention, by kernel": attention,
        "v4 programs, by shape": v4,
        "collectives, by sort and slice": collectives,
        "v5p step, whole": v5p,
    }
    for name in ("v3 kernels", "v6e profile", "7x inference"):
        results[f"{name}, whole"] = judge([workloads[name]])
    results["v4, all of it"] = judge([workloads["v4 programs"] + workloads["v4 profiles"]])

    _print_programs([*v6e, *small, *v5p])
    _print_summaries(results)
    report(
        [
            at_most("v6e programs: mean error", np.abs(_errors(v6e)).mean(), 0.12, "11.3%"),
            at_most("the worst of them", np.abs(_errors(v6e)).max(), 0.4, "32%"),
            at_most("attention kernels: median", _median_error(attention), 0.12, "12.1%"),
            at_most("v4 programs: median", _median_error(v4), 0.05, "1.3%", margin=1.2),
            at_most("the v5p step", _median_error(v5p), 0.2, "14.0%"),
            at_most("collectives: median", _median_error(collectives), 0.15, "16.5%"),
        ]
    )


def _median_error(programs: Sequence[Compared]) -> float:
    return float(np.median(np.abs(_errors(programs))))


if __name__ == "__main__":
    main()
