"""Sets our compiler passes beside XLA's own GPU compiler, on the steps of real models.

    make .venv-gpu-compiler/installed
    .venv-gpu-compiler/bin/python -m benchmarks.gpu_compiler

That environment has the extra `gpu-compiler`. It needs no GPU and no data.
The first run takes about ten minutes.

Both routes are timed by the shipped model, so their times differ only through their kernels. These
are a compiler's plans, and no measurements.

Our peak of memory has one fitted number, the assumption `fragmentation`. Each program is judged
with the value that the programs of all other families give. The value of all programs is printed
too, with the percentiles behind the assumption `temporary_ratios`.
"""

import os
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.goals import at_least, at_most, report
from benchmarks.gpu_routes import ROUTE_SETTINGS, ROUTE_VARIABLE
from benchmarks.published.model_steps import ModelStep
from benchmarks.small_models import small_steps
from tpugraphs.cli.output import print_table
from tpugraphs.compiler.planning import Plan, plan_of
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.time_model import TimeModel, device_model


class Compared(NamedTuple):
    """One program by both routes.

    Attributes:
        time_ratio: our time, as a multiple of that of the compiler's kernels.
        fixed_bytes: the size of its arguments, its results and its loops' state.
        our_temporaries: the most further bytes that our passes find to be in use at once.
        their_temporaries: the further bytes that the compiler asks for.
    """

    family: str
    time_ratio: float
    fixed_bytes: float
    our_temporaries: float
    their_temporaries: float

    def peak_ratio(self, growth: float) -> float:
        """Returns our peak over the compiler's, if our temporaries grow by this factor."""
        ours = self.fixed_bytes + growth * self.our_temporaries
        return ours / (self.fixed_bytes + self.their_temporaries)


def compare(step: ModelStep) -> Compared:
    """Plans the step by both routes."""
    model = device_model(TimeModel.pretrained(), step.cluster.device)
    plans: dict[str, Plan] = {}
    for route, setting in ROUTE_SETTINGS.items():
        os.environ[ROUTE_VARIABLE] = setting
        plans[route] = plan_of(step.module(), step.cluster.assuming(model.assumptions))
        assert plans[route].route == route, "install the extra gpu-compiler"
    ours = plans["predicted"]
    theirs = plans["compiled"]
    fixed_bytes = ours.usage.fixed_bytes
    return Compared(
        family=step.family,
        time_ratio=estimate_plan(ours, model).seconds / estimate_plan(theirs, model).seconds,
        fixed_bytes=fixed_bytes,
        our_temporaries=ours.usage.temporary_bytes / (1 + model.assumptions.fragmentation),
        their_temporaries=theirs.usage.peak - fixed_bytes,
    )


def _growth(programs: list[Compared], quantile: float = 0.5) -> float:
    """Returns a quantile of the compiler's temporaries over ours.

    A program weighs as much as its temporaries' share of its peak, since a wrong factor costs so
    much there.
    """
    ratios = [program.their_temporaries / program.our_temporaries for program in programs]
    shares = [x.our_temporaries / (x.fixed_bytes + x.our_temporaries) for x in programs]
    return float(np.quantile(ratios, quantile, weights=shares, method="inverted_cdf"))


def main() -> None:
    """Prints a row for each program, and the verdict."""
    compared = {name: compare(step) for name, step in small_steps().items()}
    programs = list(compared.values())
    rows = []
    peak_ratios = []
    for name, program in compared.items():
        growth = _growth([other for other in programs if other.family != program.family])
        peak_ratios.append(program.peak_ratio(growth))
        ratios = (program.time_ratio, peak_ratios[-1], program.peak_ratio(1))
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["ours / the compiler's", "time", "peak", "peak, unfitted"], rows)

    growth = _growth(programs)
    low, high = (_growth(programs, quantile) / growth for quantile in (0.1, 0.9))
    print(f"The fragmentation is {growth - 1:.2f}, and the ratios are {low:.2f} and {high:.2f}.")

    peak_errors = np.abs(np.subtract(peak_ratios, 1))
    time_errors = np.abs([program.time_ratio - 1 for program in programs])
    report(
        [
            at_most("the peak's median error", np.median(peak_errors), 0.1),
            at_least("peaks within 25%", fmean(peak_errors <= 0.25), 0.9),
            at_least("times within 15%", fmean(time_errors <= 0.15), 0.8),
        ]
    )


if __name__ == "__main__":
    main()
