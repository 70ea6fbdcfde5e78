"""Trains boosted trees to rank configs, and compares them with the built-in network.

    python examples/boosted_trees.py DATA [STEPS]

This shows how to evaluate a model of your own: give it the `kind` and `predict` of `tg.Predictor`.
DATA is the folder of the TpuGraphs dataset, and STEPS is the number of steps for which the built-in
network trains. The example needs `pip install lightgbm`.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import lightgbm
import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

import tpugraphs as tg

SHAPE_COLUMNS = slice(21, 27)  # These columns of `node_feat` hold the length of each axis.
ELEMENTS_COLUMN = 28  # This column holds the number of elements, the product of those lengths.
# A TPU pads an array's minor axis, the one that is contiguous in memory, to a multiple of this.
LANES = 128


def config_features(graph: tg.Graph, configs: tg.Configs) -> NDArray[np.float64]:
    """Returns `[configs, 6]` features for the trees.

    A config chooses one option, which is a layout, for each configurable node. An option has three
    features: how much padding it needs, whether it sets the layout or leaves it to the compiler,
    and how rarely the configs choose it. Each feature is summed over the nodes, once unweighted and
    once weighted by the node's number of elements. Each of the six sums is then replaced by its
    rank among the configs, scaled to at most 1, so that graphs of any size look alike.
    """
    nodes = graph.node_feat[np.asarray(graph.node_config_ids)]
    sums = np.zeros((len(configs), 6))
    for node, options, choices in zip(nodes, configs.options, configs.choices.T, strict=True):
        minor_axis = options[:, 0].astype(int)
        is_fixed = minor_axis >= 0  # An axis of -1 leaves the layout to the compiler.
        length = np.maximum(node[SHAPE_COLUMNS][minor_axis], 1)
        padded_length = np.ceil(length / LANES) * LANES
        padding = np.where(is_fixed, padded_length / length - 1, 0)
        frequency = np.bincount(choices, minlength=len(options)) / len(choices)
        rarity = -np.log(np.maximum(frequency, 1e-9))
        option_features = np.column_stack([padding, is_fixed, rarity])
        sums += np.hstack([option_features, option_features * node[ELEMENTS_COLUMN]])[choices]
    return rankdata(sums, axis=0) / len(configs)


@dataclass
class Trees:
    """A `tg.Predictor` of layouts that wraps a LightGBM model."""

    booster: lightgbm.Booster
    kind = "layout"

    def predict(self, graph: tg.Graph, configs: tg.Configs) -> NDArray[np.float64]:
        """Returns a score for each config. A lower score means faster."""
        return np.asarray(self.booster.predict(config_features(graph, configs)))


def train_trees(records: Sequence[tg.Record], seed: int) -> Trees:
    """Fits trees to the rank of each runtime within its graph. Each graph weighs the same."""
    features = []
    labels = []
    weights = []
    for record in records:
        targets = np.asarray(record.targets)
        is_timed = np.isfinite(targets)
        timed_count = is_timed.sum()
        features.append(config_features(record.graph, record.configs)[is_timed])
        labels.append(rankdata(targets[is_timed]) / timed_count)
        # The weights of a graph's configs add up to 1,000, however many configs it has.
        weights.append(np.full(timed_count, 1000 / timed_count))
    dataset = lightgbm.Dataset(np.vstack(features), np.hstack(labels), weight=np.hstack(weights))
    settings = {"num_leaves": 8, "feature_fraction": 0.7, "seed": seed, "verbosity": -1}
    return Trees(lightgbm.train(settings, dataset))


def main(data: str, steps: str = "300") -> None:
    """Trains, saves and reloads the trees, and cross-validates them beside the built-in network."""
    records = tg.load_all(data, collection="layout:xla:default", split="train")

    trees = train_trees(records, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trees.txt")
        trees.booster.save_model(path)
        loaded = Trees(lightgbm.Booster(model_file=path))
    assert tg.evaluate(loaded, records).equals(tg.evaluate(trees, records))

    trees_table = tg.crossval(records, seeds=1, trainer=train_trees)
    built_in_table = tg.crossval(records, seeds=1, steps=int(steps))
    print(f"trees: tau {trees_table.kendall_tau.mean():.3f}")
    print(f"built-in: tau {built_in_table.kendall_tau.mean():.3f}")
    print("Trees minus built-in:", tg.paired_difference(trees_table, built_in_table))


if __name__ == "__main__":
    main(*sys.argv[1:])
