"""Measures what a recipe for a whole collection learns when it has plenty of labels.

    python -m benchmarks.learning DATA WORK_FOLDER [--rule NAME]...

The sample has too few measurements for that. So eight of its graphs each get 4,000 random configs,
with runtimes from a rule of `benchmarks.rules`, which say nothing about a TPU. The recipe
`full-nlp-random` trains for 1,000 steps on four of the graphs, and the other four are left out.

The first rule is also learned without the recipe's `terms` and `pairs`, to show what they add. An
interrupted run resumes.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tpugraphs as tg
from benchmarks.goals import at_least, report
from benchmarks.resuming import load_or_compute, work_folder
from benchmarks.rules import RULES, bed
from tpugraphs.base.arrays import AnyArray
from tpugraphs.metrics import kendall_tau
from tpugraphs.ranking.features.analytic import wasted_seconds

# Each pattern is the start of a file's path, below `npz/layout/*/`.
GRAPHS = {
    "trained on": ["default/*/alexnet", "default/*/resnet50", "default/*/unet3d", "random/*/cd70"],
    "left out": ["default/*/mask", "default/*/efficient", "default/*/3a0c", "random/*/unet_3d"],
}
CONFIGS_PER_GRAPH = 4000
JUDGED_CONFIGS = 200  # These come first in each record, and are never trained on.
SHORT_TRAINING = {"steps": 1000, "training.configs_per_graph": 64}


@cache
def simulated_records(data: Path, rule: str, *, genetic: bool) -> dict[str, list[tg.Record]]:
    """Returns the graphs with runtimes from a rule, split as `GRAPHS` is."""

    def simulate(pattern: str) -> tg.Record:
        record = tg.load(min(data.glob(f"npz/layout/*/{pattern}*.npz")))
        return bed(record, RULES[rule], CONFIGS_PER_GRAPH, genetic=genetic)

    return {split: list(map(simulate, patterns)) for split, patterns in GRAPHS.items()}


def mean_tau(
    predict: Callable[[tg.Graph, tg.Configs], AnyArray], records: list[tg.Record]
) -> float:
    """Returns the mean over the records of a predictor's tau on their judged configs."""
    taus = []
    for record in records:
        scores = predict(record.graph, record.configs[:JUDGED_CONFIGS])
        taus.append(kendall_tau(scores, np.asarray(record.runtimes)[:JUDGED_CONFIGS]))
    return float(np.mean(taus))


def train_and_judge(
    records: dict[str, list[tg.Record]], recipe: str, seed: int, **overrides: Any
) -> dict[str, float]:
    """Returns a trained model's tau on both splits, and two baselines' on the graphs left out."""
    training = [_without_judged_configs(record) for record in records["trained on"]]
    model = tg.train(training, recipe, seed=seed, overrides=SHORT_TRAINING | overrides)
    return {
        "trained on": mean_tau(model.predict, records["trained on"]),
        "left out": mean_tau(model.predict, records["left out"]),
        "untrained": mean_tau(model.untrained().predict, records["left out"]),
        "analytic": mean_tau(wasted_seconds, records["left out"]),
    }


def _without_judged_configs(record: tg.Record) -> tg.Record:
    runtimes = np.asarray(record.runtimes)[JUDGED_CONFIGS:]
    return tg.Record(record.id, record.graph, record.configs[JUDGED_CONFIGS:], runtimes)


def main() -> None:
    """Prints the taus for each rule, and judges the worst of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=work_folder)
    parser.add_argument("--rule", action="append", choices=RULES)
    arguments = parser.parse_args()
    rules = arguments.rule or ["operands", "outputs"]

    cases = [(rule, True) for rule in rules]
    cases.append((rules[0], False))
    rows = {}
    for rule, is_full in cases:
        records = simulated_records(arguments.data, rule, genetic=False)
        overrides = {"terms": is_full, "pairs": is_full}
        compute = partial(train_and_judge, records, "full-nlp-random", 0, **overrides)
        rows[rule, is_full] = load_or_compute(arguments.work / f"{rule}-{is_full}.json", compute)
    table = pd.DataFrame(rows).T.rename_axis(["rule", "terms and pairs"])
    print(table.round(2).to_string())

    worst = table.xs(True, level="terms and pairs").min()
    report(
        [
            at_least("tau on the graphs trained on", worst["trained on"], 0.85, "0.97"),
            at_least("on those left out", worst["left out"], 0.78, "0.73"),
        ]
    )


if __name__ == "__main__":
    main()
