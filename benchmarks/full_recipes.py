"""Checks that the recipes for whole collections do no harm on real programs that are left out.

    python -m benchmarks.full_recipes DATA WORK_FOLDER [--kind layout|tile] [--prior P]

Each `full-*` recipe is narrowed, so that it runs on a small machine, and trains for 2,000 steps at
its own learning rate. That is far longer than so little data can support, which is the point. A
layout recipe is judged on each of the sample's five programs, left out in turn, and on the random
configs of a sixth. The tile recipe is judged on the real kernels of `pb/op_tuning_data.pb`, in four
folds. Recipes that are the same once their steps are fixed are trained only once.

`--prior 0` shows what happens without the prior. An interrupted run resumes.
"""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tpugraphs as tg
from benchmarks.folds import Folds, parse_folds
from benchmarks.goals import Figure, at_least, report
from benchmarks.resuming import load_or_compute
from tpugraphs.ranking.training.recipe import read_recipe

NARROWED = {"steps": 2000, "model.width": 16, "model.layers": 1, "training.configs_per_graph": 32}
ALLOWED_LOSS = 0.02  # A recipe's mean tau may end this far below each of its two baselines.
# The manual states these, by the first recipe of each group.
STATED_TAUS = {"full-layout": "0.507", "full-nlp-random": "0.508", "full-tile-xla": "0.808"}
_TILE_FOLDS = 4
_FEWEST_JUDGED_RUNS = 10


def distinct_recipes(kind: str, overrides: Mapping[str, Any]) -> list[list[str]]:
    """Returns the names of the `full-*` recipes of a kind, grouped where they train alike."""
    groups = defaultdict(list)
    for path in sorted((Path(__file__).parents[1] / "configs").glob("full-*.toml")):
        recipe = read_recipe(path.stem, overrides, "layout")
        if recipe.kind == kind:
            groups[repr(recipe.outcome_settings())].append(path.stem)
    return list(groups.values())


def _tau(model: tg.CostModel, records: list[tg.Record] | tg.Record) -> float:
    return float(tg.evaluate(model, records).kendall_tau.mean())


def _layout_fold(folds: Folds, left_out: str, recipe: str, **overrides: Any) -> dict[str, float]:
    model = folds.model(left_out, 0, recipe, **overrides)
    default = folds.model(left_out, 0)
    judged = folds.sampled(left_out)
    (of_random,) = tg.load_all(folds.data, collection="layout:xla:random", split="valid")
    return {
        "trained": _tau(model, judged),
        "untrained": _tau(model.untrained(), judged),
        "default recipe": _tau(default, judged),
        "random configs, trained": _tau(model, of_random),
        "random configs, untrained": _tau(model.untrained(), of_random),
        "random configs, default recipe": _tau(default, of_random),
    }


def _tile_fold(folds: Folds, number: int, recipe: str, **overrides: Any) -> dict[str, float]:
    kernels = list(tg.load_all(folds.data / "pb/op_tuning_data.pb"))
    large = [kernel for kernel in kernels if len(kernel.configs) >= _FEWEST_JUDGED_RUNS]
    judged = large[number::_TILE_FOLDS]
    training = [kernel for kernel in kernels if kernel not in judged]
    out = folds.folder(str(number), 0, recipe, **overrides)
    model = tg.train(training, recipe, overrides=overrides, out=out, resume=True)
    return {
        "trained": _tau(model, judged),
        "untrained": _tau(model.untrained(), judged),
        "default recipe": _tau(tg.train(training), judged),
    }


def judge(folds: Folds, kind: str, recipe: str, overrides: Mapping[str, Any]) -> pd.DataFrame:
    """Returns the taus of a recipe and of its baselines, with a row for each fold."""
    if kind == "layout":
        computations = {name: partial(_layout_fold, folds, name) for name in folds.programs}
    else:
        computations = {str(x): partial(_tile_fold, folds, x) for x in range(_TILE_FOLDS)}
    rows = {}
    for name, compute in computations.items():
        path = folds.folder(name, 0, recipe, **overrides).with_name(f"{name}.json")
        rows[name] = load_or_compute(path, partial(compute, recipe, **overrides))
    return pd.DataFrame(rows).T


def _verdicts(recipe: str, means: "pd.Series[float]") -> list[Figure]:
    figures = []
    for prefix in ("", "random configs, "):
        if f"{prefix}trained" in means:
            baselines = means[[f"{prefix}untrained", f"{prefix}default recipe"]]
            goal = float(np.max(baselines)) - ALLOWED_LOSS
            stated = None if prefix else STATED_TAUS.get(recipe)
            title = f"{recipe}: {prefix}tau, against both baselines"
            figures.append(at_least(title, means[f"{prefix}trained"], goal, stated))
    return figures


def main() -> None:
    """Prints a table for each group of recipes, and the verdict."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["layout", "tile"])
    parser.add_argument("--prior", type=float)
    folds, arguments = parse_folds(parser)
    overrides = NARROWED if arguments.prior is None else NARROWED | {"prior": arguments.prior}

    figures = []
    for kind in [arguments.kind] if arguments.kind else ["layout", "tile"]:
        for recipes in distinct_recipes(kind, overrides):
            table = judge(folds, kind, recipes[0], overrides)
            table.loc["mean"] = table.mean()
            print(f"\n{', '.join(recipes)}\n{table.round(3).to_string()}", flush=True)
            figures += _verdicts(recipes[0], table.T["mean"])
    report(figures)


if __name__ == "__main__":
    main()
