"""Warm `predict` on shared states, against the same model on the dense plan.

    python -m benchmarks.shared_states FILE.npz...

Both sides build their states inside the timed call, and they take turns. Speed does not depend on
the weights, so the model is the default recipe after one step. Exits with 1 below the target.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace

import jax
import numpy as np

import tpugraphs as tg
from tpugraphs.inputs.chunks import Planner
from tpugraphs.inputs.states import dense_states

TARGET_RATIO = 10


def compare(record: tg.Record, count: int, repeats: int) -> float:
    rng = np.random.default_rng(0)
    picked = rng.choice(len(record.configs), min(count, len(record.configs)), replace=False)
    configs = record.configs[picked]
    made_up = record.with_measurements(configs[:8], np.arange(1, 9))  # Unlabelled files serve too.
    shared = tg.train(made_up, steps=1, overrides={"training.configs_per_graph": 8})
    dense = replace(shared, _planner=Planner(find_states=dense_states))
    calls = {
        "dense": lambda: dense.predict(record.graph, configs),
        "shared": lambda: shared.predict(record.graph, configs),
        "shared, new graph": lambda: shared.predict(replace(record.graph), configs),
    }

    scores = {name: call() for name, call in calls.items()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(times) for name, times in seconds.items()}

    print(f"{record.id}: {len(configs)} configs on {jax.devices()[0].device_kind}")
    for name, median in medians.items():
        error = np.abs(scores[name] - scores["dense"]).max() / scores["dense"].std()
        print(
            f"  {name:18} {median * 1000:8.1f} ms {medians['dense'] / median:6.1f}x"
            f"   largest difference: {error:.0e} of the scores' spread"
        )
    return medians["dense"] / medians["shared"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--configs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    ratios = [
        compare(r, arguments.configs, arguments.repeats) for r in tg.load_all(arguments.files)
    ]
    if min(ratios) < TARGET_RATIO:
        sys.exit(f"Missed: shared states should be at least {TARGET_RATIO} times faster.")


if __name__ == "__main__":
    main()
