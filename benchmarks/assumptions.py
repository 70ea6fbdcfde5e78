"""Lists the time model's assumptions, or switches off each of its rules in turn.

    python -m benchmarks.assumptions list [tpu|gpu|cpu]
    python -m benchmarks.assumptions ablate [tpu|gpu] [RULE]...

`list` prints each entry of the tables, with the value that the shipped model has.

`ablate` plans the published steps again without one rule, fits them again, and judges each with its
source left out. It takes some minutes for each rule, and tries all unless you name some.
 On TPUs it also predicts the twelve v6e programs, each as a group of its own, by
the fit to kernels, which has seen them. That fit is not repeated, and the parameters of the passes
stay at their priors. Both commands need nothing but the repository.
"""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from benchmarks.published.kernel_fit import read_kernel_fit
from benchmarks.published.programs import v6e_programs
from benchmarks.step_folds import Folds, all_steps_on, other_sources, with_assumptions
from tpugraphs.assumptions.cards import USUAL_CARD
from tpugraphs.assumptions.coefficients import Coefficients
from tpugraphs.assumptions.entries import Entry, entries_of
from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.assumptions.table import Assumptions
from tpugraphs.cli.output import print_table
from tpugraphs.timing.learning import storage
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.time_model import PRETRAINED

_NOTICEABLE = 0.01  # A time, or a group's mean error, has moved if it changes by this much.


class _Row(NamedTuple):
    group: str
    name: str


def print_assumptions(platform: str) -> None:
    """Prints every entry that bears on this platform."""
    shipped = storage.read(PRETRAINED).get(platform) or DeviceModel.untrained(platform)
    tables = [shipped.assumptions, fit_assumptions(platform), LANGUAGE_MODEL]
    if platform == "gpu":
        tables.append(USUAL_CARD)
    for table in tables:
        for name, entry in entries_of(table).items():
            _print_entry(name, entry, getattr(table, name), platform)
    for name, entry in entries_of(Coefficients).items():
        _print_entry(f"coefficient {name}", entry, shipped.roofline.coefficients[name], platform)


def _print_entry(name: str, entry: Entry, value: object, platform: str) -> None:
    shown = f"{value:.4g}" if isinstance(value, float) else str(value)
    sort: str = entry.sort
    if entry.sort == "parameter":
        prior = f"{entry.values[platform]:.4g}, width {entry.widths[platform]:.4g}"
        sort = f"parameter of {entry.labels}; prior {prior}"
    print(" ".join(filter(None, [name, "=", shown, entry.unit, f"({sort})"])))
    for text in (entry.meaning, f"Source: {entry.source}"):
        print(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    "))


def print_ablations(platform: str, *named: str) -> None:
    """Prints how the errors change without each named rule, or each that this platform has."""
    rules = list(named) or [
        name
        for name, entry in entries_of(Assumptions).items()
        if entry.sort == "rule" and entry.values[platform]
    ]
    with_all = _ratios(platform, {})
    rows = [["nothing", *_comparison(with_all, with_all)]]
    for rule in rules:
        print(f"Switching off {rule}.", file=sys.stderr)
        rows.append([rule, *_comparison(with_all, _ratios(platform, {rule: False}))])
    titles = ["mean error", "rows moved", "groups worse", "groups better"]
    print_table(["switched off", *titles], rows)


def _ratios(platform: str, changes: Mapping[str, bool]) -> dict[_Row, float]:
    """Returns each row's predicted over measured time, with these entries changed."""
    prior = with_assumptions(read_kernel_fit(platform), **changes)
    folds = Folds(all_steps_on(platform), prior, fits_passes=False)
    ratios = {}
    for step, workload in folds.workloads.items():
        seconds = folds.model_judging(step, other_sources).predict(workload).total
        ratios[_Row(step.group, step.id)] = seconds / step.step_seconds
    if platform == "tpu":
        model = prior.models["tpu-v6e"]
        for workload in workloads_of(v6e_programs(model.assumptions)):
            assert workload.seconds
            row = _Row(group=workload.name, name=workload.name)
            ratios[row] = model.predict(workload).total / workload.seconds
    return ratios


def _comparison(before: Mapping[_Row, float], after: Mapping[_Row, float]) -> list[str]:
    added_errors = defaultdict(list)
    for row in before:
        added_errors[row.group].append(abs(after[row] - 1) - abs(before[row] - 1))
    moved = [row for row in before if abs(after[row] / before[row] - 1) > _NOTICEABLE]
    by_group = [fmean(added) for added in added_errors.values()]
    return [
        f"{fmean(abs(ratio - 1) for ratio in after.values()):.1%}",
        f"{len(moved)} of {len(before)}",
        str(sum(added > _NOTICEABLE for added in by_group)),
        str(sum(added < -_NOTICEABLE for added in by_group)),
    ]


def main(command: str = "list", platform: str = "tpu", *rules: str) -> None:
    """Runs one of the two commands."""
    if command == "ablate":
        print_ablations(platform, *rules)
    else:
        print_assumptions(platform)


if __name__ == "__main__":
    main(*sys.argv[1:])
