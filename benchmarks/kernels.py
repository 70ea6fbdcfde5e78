"""Measures how well the recipe of the shipped tile model picks tile sizes for unseen kernels.

    python -m benchmarks.kernels DATA/pb/op_tuning_data.pb [--recipe NAME]

The file comes with the official TpuGraphs repository, and has real kernels with measured tile
sizes. Each kernel with at least 10 runs is left out in turn, and a model is trained on all the
others. "Top-k" is how much slower the best of the first k picks is than the kernel's best tile.
"""

import argparse

import numpy as np
import pandas as pd

import tpugraphs as tg
from benchmarks.goals import at_least, at_most, report

_FEWEST_JUDGED_RUNS = 10
_TAU_TOLERANCE = 0.005  # Two taus within this of each other count as equal.


def judge_left_out(kernels: list[tg.Record], left_out: tg.Record, recipe: str) -> dict[str, float]:
    """Trains on the other kernels. Returns the metrics on the left-out one, with baselines."""
    model = tg.train([kernel for kernel in kernels if kernel is not left_out], recipe)
    # Config 0 is the compiler's default. Shuffling keeps a tie from being broken in its favour.
    order = np.random.default_rng(0).permutation(len(left_out.configs))
    targets = np.asarray(left_out.targets)
    shuffled = tg.Record("", left_out.graph, left_out.configs[order], targets[order])
    trained = tg.evaluate(model, shuffled).iloc[0]
    untrained = tg.evaluate(model.untrained(), shuffled).iloc[0]
    references = tg.evaluate_references(left_out).set_index("reference")
    return {
        "runs": len(order),
        "tau": trained.kendall_tau,
        "top-1": trained.slowdown_1,
        "top-5": trained.slowdown_5,
        "untrained tau": untrained.kendall_tau,
        "untrained top-1": untrained.slowdown_1,
        "untrained top-5": untrained.slowdown_5,
        "random top-5": references.slowdown_5["random"],
        "default": references.slowdown_1["default"],
    }


def main() -> None:
    """Prints a row for each judged kernel, and the verdict."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--recipe", default="pretrained-tile")
    arguments = parser.parse_args()
    kernels = list(tg.load_all(arguments.file))
    judged = [kernel for kernel in kernels if len(kernel.configs) >= _FEWEST_JUDGED_RUNS]
    rows = {kernel.id: judge_left_out(kernels, kernel, arguments.recipe) for kernel in judged}
    table = pd.DataFrame(rows).T
    means = table.mean()
    table.loc["mean"] = means
    print(table.round(3).to_string())
    least_tau = means["untrained tau"] - _TAU_TOLERANCE
    report(
        [
            at_least("tau, against the untrained model", means["tau"], least_tau, "0.81"),
            at_most(
                "top-1 slowdown, against the default", means["top-1"], means["default"], "1.9%"
            ),
            at_most(
                "top-5 slowdown, against the default", means["top-5"], means["default"], "0.5%"
            ),
        ]
    )


if __name__ == "__main__":
    main()
