"""The best result for each number of measurements: `tune`, and searches without its model.

    python -m benchmarks.tuning WORK_FOLDER [--estimate tpu-v3]

On each built-in program and seed, the three searches start from the same uniformly random config,
and none is told the compiler's default. Random search draws from a pool of such configs. Ridge is
`tune`'s own evolution, scored by ridge regression on one-hot options. Each search's best so far is
timed again, so that luck does not count. The command resumes.
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

import tpugraphs as tg
from benchmarks.goals import at_most, report
from benchmarks.resuming import kept, work_folder
from tpugraphs.base.arrays import AnyArray
from tpugraphs.metrics import kendall_tau
from tpugraphs.programs.targets import BUILT_IN
from tpugraphs.ranking.evaluation.references import ridge_scores
from tpugraphs.ranking.features.analytic import wasted_seconds
from tpugraphs.tuning.collection import open_runner
from tpugraphs.tuning.evolution import Evolution
from tpugraphs.tuning.runner import Runner
from tpugraphs.tuning.tuner import SearchBudget, rounds

SEEDS, POOL, BUDGET, REPEATS = 3, 96, 32, 9
SPENT = (1, 4, 8, 12, 16, 24, 32, 48, 64)


class RidgeGuided(Evolution):
    def _learned(self) -> Callable[[tg.Configs], AnyArray] | None:
        known = np.isfinite(self.costs)
        fitted = partial(ridge_scores, self.configs(self.tried[known]), self.costs[known])
        return fitted if known.sum() > 1 else None

    def _trusts_analytic(self) -> bool:
        return False


def costs_of(runner: Runner, configs: tg.Configs) -> AnyArray:
    return np.array([trial.cost for trial in runner.measure(configs)])


def program_figures(name: str, estimate: str | None) -> dict[str, Any]:
    function, args = BUILT_IN[name]()
    space = tg.LayoutSpace(function, *args)
    configs = partial(tg.Configs.from_choices, space.options)
    counts, rng = [len(rows) for rows in space.options], np.random.default_rng(0)
    pool = rng.permutation(np.unique(rng.integers(counts, size=(2 * POOL, len(counts))), axis=0))
    pool, curves = pool[:POOL], []
    pretrained = tg.CostModel.pretrained("layout-random") if estimate else None
    with open_runner(space, args, estimate, REPEATS) as runner:
        pool_costs = costs_of(runner, configs(pool))
        for seed in range(SEEDS):
            drawn = np.random.default_rng(seed).permutation(POOL)[: SPENT[-1]]
            start, runs = configs(pool[drawn[:1]]), {"random": (pool[drawn], pool_costs[drawn])}
            for method, search in [
                ("ridge", RidgeGuided(space.graph, start, None, seed)),
                ("tune", Evolution(space.graph, start, pretrained, seed)),
            ]:
                list(rounds(search, runner, SearchBudget(BUDGET), fresh=False))
                runs[method] = search.tried, search.costs
            curves += [
                {"method": method, "seed": seed, "spent": n, "best": tried[np.nanargmin(costs[:n])]}
                for method, (tried, costs) in runs.items()
                for n in SPENT
                if n <= len(costs)
            ]
    # Another number of repeats has another cache, so these timings are new.
    with open_runner(space, args, estimate, REPEATS + 1) as runner:
        default, *again = costs_of(
            runner, configs([[0] * len(counts), *(c["best"] for c in curves)])
        )
    tuned = tg.tune(
        function, *args, budget=BUDGET, estimate=estimate, repeats=REPEATS, rewrites=False
    )
    shipped = tg.CostModel.pretrained("layout-random")
    scores = {
        "analytic": wasted_seconds(space.graph, configs(pool)),
        "layout-random": shipped.predict(space.graph, configs(pool)),
        "untrained": shipped.untrained().predict(space.graph, configs(pool)),
    }
    return {
        "curves": [c | {"best": cost / default} for c, cost in zip(curves, again, strict=True)],
        "program": {
            "speedup": tuned.speedup,
            "spread": np.nanmax(pool_costs) / np.nanmin(pool_costs),
        }
        | {f"tau of {model}": kendall_tau(own, pool_costs) for model, own in scores.items()},
        "measured_by": runner.device,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=work_folder)
    parser.add_argument("--estimate")
    arguments = parser.parse_args()
    folder = arguments.work / "tuning" / (arguments.estimate or "local")
    figures = {
        name: kept(folder / f"{name}.json", partial(program_figures, name, arguments.estimate))
        for name in BUILT_IN
    }
    curves = pd.DataFrame(row for own in figures.values() for row in own["curves"])
    by_seed = curves.groupby(["method", "spent", "seed"]).agg({"best": geometric_mean})
    means, spreads = (
        by_seed.groupby(["method", "spent"]).best.agg(f).unstack() for f in ("mean", "std")
    )
    programs = pd.DataFrame({name: own["program"] for name, own in figures.items()}).T
    programs.loc["mean"] = programs.mean()
    print(*{own["measured_by"] for own in figures.values()})
    for title, table in {
        "The best config's cost over the default's, by measurements spent (geometric mean)": means,
        "Its standard deviation over seeds": spreads,
        "`tune` from the compiler's default; and ranking the pool": programs,
    }.items():
        print(f"\n{title}\n{table.round(3).to_string()}")
    tune, random = (means.T[name].to_dict() for name in ("tune", "random"))
    report(
        at_most(f"cost after {n}, against random search's after {2 * n}", tune[n], random[2 * n])
        for n in (16, 32)
    )


if __name__ == "__main__":
    main()
