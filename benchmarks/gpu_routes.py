"""Measures how far an estimate from our predicted GPU kernels differs from one from XLA's.

    python -m benchmarks.gpu_routes

An estimate for a GPU takes one of two routes: XLA's GPU compiler gives the kernels ("compiled"), or
our own passes do ("predicted"). Both routes estimate a training step of Llama 8B on 64 H100s,
and then one generated program of each family.

The benchmark needs the extra `gpu-compiler`, but no GPU and no data.
"""

import math
import os
import tempfile

import numpy as np

import tpugraphs as tg
from benchmarks.commands import Run, run_python
from benchmarks.goals import TIMED, at_most, report
from tpugraphs.base.arrays import AnyArray
from tpugraphs.cli.output import print_table
from tpugraphs.programs.families import FAMILIES, generated

COMMAND = "estimate llama-8b --device gpu-h100:64 --option batch=128 --option length=8192 --json"
ROUTE_VARIABLE = "TPUGRAPHS_GPU_COMPILER"
ROUTE_SETTINGS = {"compiled": "1", "predicted": "0"}
QUANTITIES = ("kernels", "bytes", "time", "peak")


def estimate_llama(route: str) -> Run:
    """Estimates the training step by one route, in a new process with an empty cache."""
    variables = {ROUTE_VARIABLE: ROUTE_SETTINGS[route]}
    arguments = ["-m", "tpugraphs", *COMMAND.split()]
    with tempfile.TemporaryDirectory() as cache:
        process = run_python(*arguments, cache=cache, cap_gib=math.inf, **variables)
    assert process.result["route"] == route, "install the extra gpu-compiler"
    return process


def estimate_generated(number: int, route: str) -> AnyArray:
    """Returns the `QUANTITIES` of a generated program, as one route estimates them."""
    os.environ[ROUTE_VARIABLE] = ROUTE_SETTINGS[route]
    _, function, args = generated(number, seed=3, platform="gpu")
    estimate = tg.estimate(function, *args, device="gpu-h100")
    kernel_count = np.sum([kernel.count for kernel in estimate.kernels])
    moved_bytes = np.sum([kernel.count * kernel.bytes for kernel in estimate.kernels])
    return np.array([kernel_count, moved_bytes, estimate.seconds, estimate.peak_bytes])


def print_llama(processes: list[Run]) -> None:
    """Prints how long each route took to estimate the step, and what it estimated."""
    rows = []
    for estimate, seconds_to_estimate, _ in processes:
        rows.append(
            [
                estimate["route"],
                f"{seconds_to_estimate:.1f} s",
                f"{estimate['seconds']:.3f} s",
                f"{estimate['peak_bytes'] / 2**30:.1f}",
            ]
        )
    print_table(["route", "to estimate", "step", "peak GiB"], rows)


def print_generated() -> None:
    """Prints percentiles, over the generated programs, of the ratio between the two routes."""
    ratios = []
    for number in range(len(FAMILIES)):
        compiled = estimate_generated(number, "compiled")
        predicted = estimate_generated(number, "predicted")
        ratios.append(predicted / compiled)
    percentiles = np.quantile(ratios, [0.1, 0.5, 0.9], axis=0)
    rows = []
    for quantity, column in zip(QUANTITIES, percentiles.T, strict=True):
        rows.append([quantity, *(f"{ratio:.2f}" for ratio in column)])
    print_table(["predicted / compiled", "10th percentile", "median", "90th"], rows)


def main() -> None:
    """Prints both tables, and judges the estimates of the training step."""
    compiled = estimate_llama("compiled")
    predicted = estimate_llama("predicted")
    print_llama([compiled, predicted])
    print_generated()

    figures = [
        at_most("seconds with the compiler", compiled.seconds, 60, margin=TIMED),
        at_most("seconds without", predicted.seconds, 10, margin=TIMED),
    ]
    for key in ("seconds", "peak_bytes"):
        difference = abs(predicted.result[key] / compiled.result[key] - 1)
        figures.append(at_most(f"the routes' difference in {key}", difference, 0.15))
    report(figures)


if __name__ == "__main__":
    main()
