"""Judges the estimates of serving on published servers, each by a fit that never saw its source.

    python -m benchmarks.time_servers [tpu|gpu|speed]

It needs nothing but the repository. The first run on a platform takes some minutes to estimate the
steps of each layout. These are the methods:

- "source left out" has the engine's parameters fitted without the row's whole source, and "group
  left out" without only its group.
- "shipped" has learned from all rows, and "engine unfitted" from none. Under all four lies the
  shipped model of kernels, which has seen no server. "unfitted" has seen no measurement at all.
- "plain roofline" is the rule of `benchmarks.server_roofline`.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf

import numpy as np
from scipy import optimize

from benchmarks.commands import run
from benchmarks.goals import TIMED, Figure, at_least, at_most, report
from benchmarks.published import servers
from benchmarks.published.servers import Measurement, Run, measurements_on
from benchmarks.server_fit import Labelled, ServerFit, half_widths, log_ratio
from benchmarks.server_roofline import roofline_figures
from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.cli.output import print_table
from tpugraphs.hardware.devices import Device
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.time_model import TimeModel, device_model

HEADLINE = "source left out"
# For each figure, this has the goal for its median error, and that error as the manual states it.
GOALS: dict[str, dict[str, tuple[float, str]]] = {
    "tpu": {
        servers.THROUGHPUT: (0.15, "7.4%"),
        servers.PER_TOKEN: (0.15, "11.7%"),
        servers.FIRST_TOKEN: (0.25, "10.1%"),
        servers.DECODING: (0.15, "8.1%"),
        servers.PREFILL: (0.15, "50.1%"),
    },
    "gpu": {
        servers.THROUGHPUT: (0.12, "12.0%"),
        servers.PER_TOKEN: (0.12, "8.2%"),
        servers.FIRST_TOKEN: (0.25, "28.5%"),
        servers.PREFILL: (0.15, "24.2%"),
    },
}
ONE_ESTIMATE = "llama-70b --device tpu-v6e:2x4 --prompt 2000 --answer 300 --concurrency 32"
ONE_PLAN = (
    "llama-70b --device tpu-v6e:any --device tpu-v5p:any --device gpu-h100:any --prompt 2000 "
    "--answer 300 --rate 20 --max-first-token 1s --max-per-token 40ms --price tpu-v6e=2.7 "
    "--price tpu-v5p=4.2 --price gpu-h100=3"
)
_SHORTEST_SWEEP = 4
# In a sweep, the cache is full at the first concurrency at which the time per token has grown by
# the first of these factors, and from which on it grows by less than the second. Further clients
# then queue, so that a published time to the first token grows by the third.
_GROWING = 1.25
_LEVEL = 1.2
_QUEUEING = 3


def shipped_model(device: Device) -> DeviceModel:
    """Returns the shipped time model of a device."""
    return device_model(TimeModel.pretrained(), device)


def log_errors_by_method(platform: str, fit: ServerFit) -> dict[str, np.ndarray]:
    """Returns the log error of each of the fit's figures."""
    prior = default_assumptions(platform)
    untrained = DeviceModel.untrained(platform)
    shipped = shipped_model(fit.figures[0][0].server.cluster.device).assumptions
    by_roofline = [log_ratio(row, name, roofline_figures(row)) for row, name in fit.figures]
    unfitted = ServerFit(measurements_on(platform), lambda _: untrained)
    return {
        HEADLINE: fit.errors_left_out(lambda row: row.repository),
        "group left out": fit.errors_left_out(lambda row: row.group),
        "shipped": fit.log_errors(shipped, fit.figures),
        "engine unfitted": fit.log_errors(prior, fit.figures),
        "unfitted": unfitted.log_errors(prior, fit.figures),
        "plain roofline": np.array(by_roofline),
    }


def median_error(log_errors: np.ndarray, figures: Sequence[Labelled]) -> float:
    """Returns the median size of the errors, each as a share of the published figure."""
    signs = [-1 if name == servers.THROUGHPUT else 1 for _, name in figures]
    return float(np.median(np.abs(np.expm1(log_errors * signs))))


def accuracy_figures(platform: str, fit: ServerFit) -> Iterator[Figure]:
    """Prints the median errors of each figure, in all and by source, and yields those in all."""
    errors = log_errors_by_method(platform, fit)
    names = np.array([name for _, name in fit.figures])
    sources = np.array([row.repository for row, _ in fit.figures])
    table = []

    def add_row(title: str, is_chosen: np.ndarray) -> float:
        chosen = [fit.figures[index] for index in np.flatnonzero(is_chosen)]
        medians = {method: median_error(errors[method][is_chosen], chosen) for method in errors}
        table.append([title, str(len(chosen)), *(f"{median:.1%}" for median in medians.values())])
        return medians[HEADLINE]

    for name, (goal, stated) in GOALS[platform].items():
        yield at_most(f"{platform}: {name}", add_row(name, names == name), goal, stated)
        for source in np.unique(sources[names == name]):
            add_row(f"  {source}", (names == name) & (sources == source))
    print_table([f"median error on {platform}", "rows", *errors], table)

    # The intervals of each source come from the errors of the others.
    is_inside = np.zeros(len(names), bool)
    for source in np.unique(sources):
        is_judged = sources == source
        pace, first_token = half_widths(errors[HEADLINE][~is_judged], names[~is_judged]).values()
        widths = np.where(names == servers.FIRST_TOKEN, first_token, pace)
        is_inside[is_judged] = (np.abs(errors[HEADLINE]) <= widths)[is_judged]
    yield at_least(f"{platform}: in the interval", float(is_inside.mean()), 0.7)


def print_corrected(platform: str, fit: ServerFit) -> None:
    """Prints how much one run's throughput helps with the other runs of an untuned engine."""
    assumed = fit.fitted(lambda _: True)  # No untuned engine teaches.
    groups: dict[str, list[Measurement]] = defaultdict(list)
    for row in measurements_on(platform):
        if not row.is_tuned and servers.THROUGHPUT in row.measured():
            groups[row.group].append(row)

    def log_errors(slowdown: float, rows: list[Measurement]) -> np.ndarray:
        figures = [(row, servers.THROUGHPUT) for row in rows]
        return fit.log_errors(replace(assumed, engine_slowdown=slowdown), figures)

    table = []
    for group, rows in groups.items():
        corrected: list[float] = []
        for told in rows:
            slowdown = optimize.brentq(lambda it, told=told: log_errors(it, [told])[0], 0.1, 100)
            corrected += log_errors(slowdown, [row for row in rows if row != told]).tolist()
        if corrected:
            medians = [
                np.median(np.abs(np.expm1(np.negative(it))))
                for it in (log_errors(1, rows), corrected)
            ]
            table.append([group, str(len(rows)), *(f"{median:.1%}" for median in medians)])
    if table:
        print_table(["throughput of an untuned engine", "runs", "as it is", "told one run"], table)


def sweeps_on(platform: str) -> list[list[Run]]:
    """Returns the runs that differ in nothing but their concurrency, in rising order of it."""
    sweeps: dict[object, list[Run]] = defaultdict(list)
    for row in measurements_on(platform):
        if isinstance(row, Run) and row.concurrency and servers.PER_TOKEN in row.measured():
            lengths = (round(row.prompt, -2), round(row.answer, -2))
            sweeps[row.group, row.server.layout, row.cache, lengths].append(row)
    long_enough = [rows for rows in sweeps.values() if len(rows) >= _SHORTEST_SWEEP]
    return [sorted(rows, key=lambda row: row.clients) for rows in long_enough]


def measured_fill(sweep: list[Run]) -> int | None:
    """Returns the index of the first run with a full cache, or None if the sweep shows none."""
    times = [row.measured()[servers.PER_TOKEN] for row in sweep]
    waits = [row.first_token_ms for row in sweep]
    for index, (earlier, time) in enumerate(pairwise(times[:-1]), start=1):
        is_level = time > _GROWING * earlier and times[-1] < _LEVEL * time
        if is_level and (waits[-1] or inf) >= _QUEUEING * (waits[index] or 0):
            return index
    return None


def fill_figure(platform: str) -> Figure:
    """Prints the sweeps in which a cache fills, and returns the worst miss in steps of a sweep."""
    table = []
    misses = []
    sweeps = sweeps_on(platform)
    for sweep in sweeps:
        last = len(sweep) - 1
        is_full = [row.clients >= row.server.cache_batch for row in sweep]
        predicted = is_full.index(True) if any(is_full) else last + 1
        measured = measured_fill(sweep)
        # A cache that fills only in the last run leaves no trace in the time per token.
        misses.append(max(0, last - predicted) if measured is None else abs(predicted - measured))
        if measured is not None or predicted < last:
            cells = [
                "-" if it is None or it > last else str(sweep[it].clients)
                for it in (measured, predicted)
            ]
            holds = str(sweep[0].server.cache_batch)
            table.append([sweep[0].group, f"{sweep[0].prompt:,.0f}", *cells, holds])
    print_table(["sweep", "prompt", "fills at", "predicted", "holds"], table)
    print(f"Of {len(sweeps)} sweeps, {misses.count(0)} are right to the step.")
    return at_most(f"{platform}: steps by which a cache's fill is missed", max(misses), 1)


def speed_figures() -> list[Figure]:
    """Times one estimate and one plan, each in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        estimate = run("serving", *ONE_ESTIMATE.split(), cache=cache)
        plan = run("serving", *ONE_PLAN.split(), cache=cache)
    return [
        at_most("seconds for one estimate", estimate.seconds, 20, "12 s", TIMED),
        at_most("seconds for a plan over three devices", plan.seconds, 120, "51 s", TIMED),
    ]


def main(*parts: str) -> None:
    """Prints the tables and the verdict, for the parts that are named or else for all."""
    figures = []
    for part in parts or ("tpu", "gpu", "speed"):
        if part == "speed":
            figures += speed_figures()
            continue
        fit = ServerFit(measurements_on(part), shipped_model)
        figures += [*accuracy_figures(part, fit), fill_figure(part)]
        print_corrected(part, fit)
    report(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
