"""Checks that search signs do not mislead the default model among mutations of a slow config.

    python -m benchmarks.mutations DATA WORK_FOLDER

For each of the sample's five programs, the default recipe is trained on the other four, with and
without search signs, and each figure is the mean over three seeds. The candidates are the program's
slowest config with a few of its decisions drawn anew, as an autotuner might make them. A decision
is a set of nodes that the dataset's tuner always changes together.

Nobody has measured those candidates. Their times are sums over their decisions, from a ridge
regression on the program's real runtimes. So the benchmark compares two models, and says nothing
about the accuracy of either. An interrupted run resumes.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

import tpugraphs as tg
from benchmarks.folds import Folds, parse_folds
from benchmarks.goals import at_least, report
from tpugraphs.base.arrays import AnyArray
from tpugraphs.metrics import kendall_tau, slowdown
from tpugraphs.ranking.features.search import find_decisions

CANDIDATES = 1000
MOST_MUTATIONS = 3  # A candidate has from one to this many decisions drawn anew.
ALLOWED_LOSS = 0.03
SEEDS = 3
_RIDGE_PENALTY = 1.0


def mutations_of_the_slowest(record: tg.Record) -> tuple[tg.Configs, AnyArray]:
    """Returns the candidates, and the time that the regression gives each."""
    runtimes = np.asarray(record.runtimes)
    decisions = find_decisions(record.configs)
    outcome_counts = decisions.outcomes.max(axis=1).astype(int) + 1
    rng = np.random.default_rng(0)
    outcomes = np.tile(decisions.outcomes[:, runtimes.argmax()], (CANDIDATES, 1))
    for candidate in outcomes:
        mutated = rng.choice(len(candidate), rng.integers(1, MOST_MUTATIONS + 1), replace=False)
        candidate[mutated] = rng.integers(outcome_counts[mutated])

    # Each column takes the option that stands for its decision's outcome.
    by_column = outcomes[:, decisions.of_columns, None]  # [candidates, columns, 1]
    choices = (decisions.option_outcomes == by_column).argmax(axis=-1)
    configs = tg.Configs.from_choices(record.configs.options, choices)

    def one_hot(by_config: AnyArray) -> AnyArray:
        parts = [np.eye(count)[by_config[:, x]] for x, count in enumerate(outcome_counts)]
        return np.hstack(parts)

    measured = one_hot(decisions.outcomes.T)
    precision = measured.T @ measured + _RIDGE_PENALTY * np.eye(measured.shape[1])
    costs = np.linalg.solve(precision, measured.T @ (runtimes - runtimes.mean()))
    return configs, runtimes.mean() + one_hot(outcomes) @ costs


def judge(folds: Folds, name: str, seed: int) -> dict[tuple[str, str], float]:
    """Returns the tau and the first pick's slowdown of each way to score the candidates."""
    record = folds.programs[name]
    configs, times = mutations_of_the_slowest(record)
    default = folds.model(name, seed)
    ways: dict[str, tuple[tg.CostModel, tg.Configs | AnyArray]] = {
        "default": (default, configs),
        "as an array": (default, np.asarray(configs)),
        "without signs": (folds.model(name, seed, search_signs=False), configs),
        "wrongly marked": (default, configs.marked_as_search()),
    }
    figures = {}
    for way, (model, candidates) in ways.items():
        scores = model.predict(record.graph, candidates)
        figures["tau", way] = kendall_tau(scores, times)
        figures["first pick", way] = slowdown(scores, times, 1)
    return figures


def main() -> None:
    """Prints a row for each program, and the verdict."""
    folds, _ = parse_folds(argparse.ArgumentParser(description=__doc__))
    runs = product(folds.programs, range(SEEDS))
    by_seed = pd.DataFrame({run: judge(folds, *run) for run in runs}).T
    table = by_seed.groupby(level=0).mean()
    print(table.sort_index(axis="columns").round(3).to_string())
    taus = table["tau"]
    report(
        at_least(f"{name}, {way}", taus[way][name], taus["without signs"][name] - ALLOWED_LOSS)
        for name in folds.programs
        for way in ("default", "as an array")
    )


if __name__ == "__main__":
    main()
