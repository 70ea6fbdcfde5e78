"""Measures the time model's errors on this machine's CPU, after `tpugraphs calibrate`.

    python -m benchmarks.time_cpu FOLDER

It needs no data, but it needs `pip install lightgbm`. It calibrates into FOLDER, and profiles 270
new generated programs there twice. A later run reuses all of that.

The model is judged on the new programs, which were neither learned from nor used to set its
interval. It is then fitted again without some families of programs, and judged on those families.
Three simpler methods are judged beside it. The second profile of each program shows the noise.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import lightgbm
import numpy as np

from benchmarks.commands import run
from benchmarks.goals import Figure, at_most, report
from tpugraphs.cli.output import print_table
from tpugraphs.data.profiles.loading import load_profiles
from tpugraphs.data.profiles.timed_modules import timed_module, write_timed_module
from tpugraphs.data.schema import OPCODE_IDS, OPCODES
from tpugraphs.measuring.profiling import measured
from tpugraphs.measuring.runnable import runnable
from tpugraphs.programs.families import FAMILIES, VARIED, generated
from tpugraphs.timing.learning import fitting, storage
from tpugraphs.timing.learning.measurements import Measurements
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.learning.training import Training, fitted
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.model.workload import Workload
from tpugraphs.timing.reports.evaluation import SHORTEST_JUDGED_SECONDS

NEW_PROGRAMS = 270
NEW_SEED = 1  # Calibration generates its programs from another seed.
PROGRAMS_AT_ONCE = 90
FAMILY_FOLDS = 5  # Each leaves out three families, which is no easier than leaving out one.
METHODS = ("analytic bound", "fitted roofline", "boosted trees on counts", "GNN")

_MARGIN = 1.2  # Each calibration profiles other programs, at other moments.
_LONG_PROGRAM_SECONDS = 1e-3
_TREE_COUNT = 600
_TREE_SETTINGS = {
    "objective": "huber",
    "alpha": 0.3,
    "learning_rate": 0.06,
    "num_leaves": 63,
    "verbose": -1,
}


@dataclass
class Errors:
    """One method's absolute relative errors, on single kernels and on whole programs."""

    kernels: list[float] = field(default_factory=list)
    programs: list[float] = field(default_factory=list)

    def add(self, workload: Workload, kernel_seconds: np.ndarray, total_seconds: float) -> None:
        """Adds the errors of a prediction of one program. Very short kernels do not count."""
        is_judged = workload.measured >= SHORTEST_JUDGED_SECONDS
        self.kernels.extend(np.abs(kernel_seconds / workload.measured - 1)[is_judged])
        self.programs.append(abs(total_seconds / (workload.seconds or np.nan) - 1))

    def medians(self) -> tuple[float, float]:
        """Returns the median error on kernels, and that on programs."""
        return float(np.median(self.kernels)), float(np.median(self.programs))


class BoostedTrees:
    """The GNN's rival, which corrects the same roofline and learns from the same labels."""

    def __init__(self, model: DeviceModel, workloads: Sequence[Workload]) -> None:
        self._model = model
        measurements = Measurements(workloads)
        is_timed = measurements.is_timed
        roofline_seconds = model.roofline.seconds(measurements.terms)
        seconds = measurements.seconds(roofline_seconds, 0)
        log_factors = np.log(seconds[is_timed] / roofline_seconds[is_timed])
        dataset = lightgbm.Dataset(kernel_features(measurements)[is_timed], log_factors)
        self._booster = lightgbm.train(dict(_TREE_SETTINGS), dataset, _TREE_COUNT)

    def predict(self, workload: Workload) -> tuple[np.ndarray, float]:
        """Returns the seconds that a profiler would show for each kernel, and those of a call."""
        model = self._model
        log_factors = np.asarray(self._booster.predict(kernel_features(workload)))
        profiled = model.roofline.seconds(workload.terms) * np.exp(log_factors)
        assumed = model.assumptions
        busy_seconds = workload.timeline(model.call.unprofiled(profiled, assumed), assumed).seconds
        overhead = model.call.overhead(busy_seconds, model.roofline.dispatch, assumed)
        return profiled, busy_seconds + overhead


def kernel_features(kernels: Workload | Measurements) -> np.ndarray:
    """Returns a row for each distinct kernel: its roofline terms, its sizes and its opcodes."""
    rows = []
    for work in kernels.works:
        sizes = [work.flops, work.bytes, len(work.kernel.reads), work.kernel.op.bytes]
        opcodes = [OPCODE_IDS.get(op.opcode, 0) for op in work.kernel.body]
        rows.append([*sizes, *np.bincount(opcodes, minlength=len(OPCODES))])
    return np.hstack([kernels.terms, rows])


def new_programs(folder: Path) -> list[Workload]:
    """Returns the new programs. They are profiled into the folder, unless that has been done."""
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for first in range(0, NEW_PROGRAMS, PROGRAMS_AT_ONCE):
            numbers = range(first, first + PROGRAMS_AT_ONCE)
            programs = [runnable(*generated(number, NEW_SEED, "cpu")) for number in numbers]
            for module, profile in measured(programs):
                write_timed_module(folder / profile.name, timed_module(module, profile))
        (folder / "done").touch()
    return workloads_of(load_profiles(folder), "cpu")


def add_errors(
    errors: dict[str, Errors],
    model: DeviceModel,
    learned: Sequence[Workload],
    judged: Sequence[Workload],
) -> None:
    """Adds each method's errors on the `judged` programs. `model` was fitted to `learned`."""
    training, _ = fitting.split(learned)
    trees = BoostedTrees(model, training)
    models = {
        "analytic bound": DeviceModel.untrained("cpu"),
        "fitted roofline": replace(model, network=None),
        "GNN": model,
    }
    for workload in judged:
        errors["boosted trees on counts"].add(workload, *trees.predict(workload))
        for method, method_model in models.items():
            prediction = method_model.predict(workload)
            errors[method].add(workload, prediction.profiled, prediction.total)


def errors_on_left_out_families(learned: list[Workload], new: list[Workload]) -> dict[str, Errors]:
    """Returns each method's errors on new programs, after a fit without their own families."""
    errors = {method: Errors() for method in METHODS}
    families = [family for family in FAMILIES if family not in VARIED]
    for fold in range(FAMILY_FOLDS):
        left_out = families[fold::FAMILY_FOLDS]
        training = [workload for workload in learned if _family(workload) not in left_out]
        judged = [workload for workload in new if _family(workload) in left_out]
        model = fitted(training, Training())["cpu"]
        add_errors(errors, model, training, judged)
    return errors


def _family(workload: Workload) -> str:
    return workload.name.partition("-")[0]


def interval_coverage(model: DeviceModel, workloads: list[Workload]) -> float:
    """Returns the share of the programs whose measured time lies in the predicted interval."""
    is_inside = []
    for workload in workloads:
        low, high = model.predict(workload).interval
        is_inside.append(low <= (workload.seconds or 0) <= high)
    return float(np.mean(is_inside))


def measuring_noise(first: list[Workload], again: list[Workload]) -> float:
    """Returns the median relative difference between two measurements of the same programs."""
    seconds_again = {workload.name: workload.seconds or 0 for workload in again}
    ratios = [seconds_again[workload.name] / (workload.seconds or np.nan) for workload in first]
    return float(np.median(np.abs(np.array(ratios) - 1)))


def verdicts(
    errors: dict[str, Errors], family_errors: dict[str, Errors], coverage: float
) -> list[Figure]:
    """Judges the GNN's median errors, and the coverage of its interval."""
    kernels, programs = errors["GNN"].medians()
    _, left_out_programs = family_errors["GNN"].medians()
    roofline, _ = errors["fitted roofline"].medians()
    trees, _ = errors["boosted trees on counts"].medians()
    return [
        at_most("error of programs", programs, 0.12, "23%", _MARGIN),
        at_most("with a family left out", left_out_programs, 0.2, "27%", _MARGIN),
        at_most("of kernels, against half the roofline's", kernels, roofline / 2, "28%", _MARGIN),
        at_most("of kernels, against the trees'", kernels, trees, "28%", _MARGIN),
        at_most("distance of the interval's coverage from 80%", abs(coverage - 0.8), 0.1),
    ]


def main(folder: Path) -> None:
    """Calibrates, prints each method's median errors, and gives the verdict."""
    if not (folder / "model/time-model.json").exists():
        started = time.perf_counter()
        run("calibrate", "--out", folder / "model", cache=str(folder / "cache"))
        print(f"calibrate took {time.perf_counter() - started:.0f} s.")
    new = new_programs(folder / "new")
    model = storage.read(folder / "model")["cpu"]
    learned = workloads_of(load_profiles(folder / "model/profiles"), "cpu")

    errors = {method: Errors() for method in METHODS}
    add_errors(errors, model, learned, new)
    family_errors = errors_on_left_out_families(learned, new)
    rows = []
    for method in METHODS:
        medians = errors[method].medians() + family_errors[method].medians()
        rows.append([method, *(f"{median:.1%}" for median in medians)])
    print(f"Learned from {len(learned):,} programs, and judged on {len(new)}. Median errors:")
    print_table(
        ["method", "kernels", "programs", "kernels, family left out", "programs, family left out"],
        rows,
    )

    coverage = interval_coverage(model, new)
    print(f"The 80% interval holds {coverage:.0%} of the new programs.")
    is_long = np.array([(workload.seconds or 0) >= _LONG_PROGRAM_SECONDS for workload in new])
    long_error = np.median(np.array(errors["GNN"].programs)[is_long])
    print(f"The median error of the {is_long.sum()} that take 1 ms or more is {long_error:.1%}.")
    noise = measuring_noise(new, new_programs(folder / "again"))
    print(f"Measuring them again differs by a median of {noise:.1%}.")
    report(verdicts(errors, family_errors, coverage))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
