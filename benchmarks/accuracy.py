"""The default recipe on programs left out of training, beside the references and published recipes.

    python -m benchmarks.accuracy DATA WORK_FOLDER [--equal-steps PROGRAM]...

Each published recipe gets the steps that fill `--seconds`, compilation aside, which must be no less
than the default takes. On the folds named, it also gets the default's number of steps. The command
resumes. Exits with 1 if a target is missed.
"""

import argparse
import math
from typing import Any

import pandas as pd

import tpugraphs as tg
from benchmarks.commands import require
from benchmarks.folds import Folds, folds_from, kept
from tpugraphs.training.log import read_log
from tpugraphs.training.recipe_files import read_recipe

PUBLISHED = ("tgraph", "paper-layout")
COLUMNS = ["kendall_tau", "slowdown_1", "slowdown_10"]
_TRIAL_STEPS = 4  # One for each training graph.


def figures(folds: Folds, name: str, seed: int, recipe: str, **overrides: Any) -> dict[str, Any]:
    folder = folds.folder(name, seed, recipe, **overrides)

    def compute() -> dict[str, Any]:
        model = folds.model(name, seed, recipe, **overrides)
        row = tg.evaluate(model, folds.sampled(name)).iloc[0]
        last = read_log(folder)[-1]
        return {key: row[key] for key in COLUMNS} | {key: last[key] for key in ("step", "seconds")}

    return {"id": name, "seed": seed, "recipe": recipe, **kept(folder / "figures.json", compute)}


def steps_within(folds: Folds, name: str, recipe: str, seconds: float) -> int:
    """From the second of two short runs, whose code is compiled."""

    def compute() -> dict[str, float]:
        for seed in (0, 1):
            folds.model(name, seed, recipe, steps=_TRIAL_STEPS)
        return read_log(folds.folder(name, 1, recipe, steps=_TRIAL_STEPS))[-1]

    trial = kept(folds.work / f"{recipe}-{name}-trial.json", compute)
    return math.ceil(seconds / trial["seconds"] * _TRIAL_STEPS)


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--equal-steps", action="append", default=[], metavar="PROGRAM")
    folds, arguments = folds_from(parser)
    names = list(folds.programs)

    ours = pd.DataFrame(figures(folds, name, seed, "layout") for seed in range(3) for name in names)
    by_program = ours.groupby("id")[COLUMNS].mean()
    show(
        "Default recipe, over three seeds",
        by_program.assign(std=ours.groupby("id").kendall_tau.std()),
    )
    show("By seed", ours.groupby("seed")[[*COLUMNS, "seconds"]].mean())
    rules = tg.evaluate_references([folds.sampled(name) for name in names])
    show("References: tau", rules.pivot_table("kendall_tau", "reference", "id"))
    show("References: means", rules.groupby("reference")[COLUMNS].mean())

    others = pd.DataFrame(
        figures(folds, name, 0, recipe, steps=steps_within(folds, name, recipe, arguments.seconds))
        for recipe in PUBLISHED
        for name in names
    )
    show("At equal time: tau", others.pivot_table("kendall_tau", "recipe", "id"))
    show("At equal time: means", others.groupby("recipe")[[*COLUMNS, "step", "seconds"]].mean())
    steps = read_recipe("layout", {}, "layout").training.steps
    for name in arguments.equal_steps:
        rows = [figures(folds, name, 0, recipe, steps=steps) for recipe in PUBLISHED]
        show("At equal steps", pd.DataFrame([figures(folds, name, 0, "layout"), *rows]))

    tau = by_program.kendall_tau
    require(
        {
            "a mean tau of at least 0.35": tau.mean() >= 0.35,
            "no program below 0.10": tau.min() >= 0.10,
            "no more time than the published recipes get": ours.seconds.median()
            <= arguments.seconds,
            "ahead of both": tau.mean() > others.groupby("recipe").kendall_tau.mean().max(),
        }
    )


if __name__ == "__main__":
    main()
