"""Measures what attention between configs adds, where the configs come from a genetic search.

    python -m benchmarks.attention DATA WORK_FOLDER [--rule NAME]... [--signs]

It trains a small network with and without attention, with three seeds each. The graphs and the
number of steps are those of `benchmarks.learning`. The runtimes come from a rule of
`benchmarks.rules`, and so say nothing about a TPU.

Search signs are features that say how the search treated each option. They tell the network much
of what attention can, so they are off unless `--signs` is given. An interrupted run resumes.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd

from benchmarks.goals import at_least, report
from benchmarks.learning import simulated_records, train_and_judge
from benchmarks.resuming import load_or_compute, work_folder
from benchmarks.rules import RULES

SEEDS = 3
SMALL_NETWORK = {"width": 16, "layers": 1}
STATED_TAUS = {"operands": "0.940", "unseen": "0.774"}  # The manual states these, by rule.


def main() -> None:
    """Prints the taus with and without attention, and the verdict."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=work_folder)
    parser.add_argument("--rule", action="append", choices=RULES)
    parser.add_argument("--signs", action="store_true")
    arguments = parser.parse_args()
    rules = arguments.rule or ["operands", "unseen"]

    rows = {}
    for rule, attention, seed in product(rules, (True, False), range(SEEDS)):
        records = simulated_records(arguments.data, rule, genetic=True)
        overrides = SMALL_NETWORK | {"attention": attention, "search_signs": arguments.signs}
        compute = partial(train_and_judge, records, "full-xla-default", seed, **overrides)
        path = arguments.work / f"{rule}-{attention}-{seed}-{arguments.signs}.json"
        rows[rule, attention, seed] = load_or_compute(path, compute)
    table = pd.DataFrame(rows).T.rename_axis(["rule", "attention", "seed"])
    print(table.groupby(["rule", "attention"]).agg(["mean", "std"]).round(3).to_string())

    taus = table["left out"].groupby(["attention", "rule"]).mean()
    figures = []
    for rule in rules:
        title = f"{rule}: tau, against 0.05 more than without attention"
        goal = taus[False, rule] + 0.05
        figures.append(at_least(title, taus[True, rule], goal, STATED_TAUS.get(rule)))
    report(figures)


if __name__ == "__main__":
    main()
