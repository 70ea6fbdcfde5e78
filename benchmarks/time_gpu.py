"""The errors on GPUs: of kernels with shapes or cards left out, and of whole steps.

python -m benchmarks.time_gpu
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from benchmarks import gpu_kernels
from benchmarks.goals import at_most, report
from tpugraphs.cli.output import print_table
from tpugraphs.hardware.roofline import Roofline
from tpugraphs.timing.learning.measurements import Measurements, by_device
from tpugraphs.timing.learning.roofline_fit import refit
from tpugraphs.timing.learning.task import Models
from tpugraphs.timing.learning.training import Training, from_kernels
from tpugraphs.timing.model import gpu_features
from tpugraphs.timing.model.choosing import model_for
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.model.workload import Workload

CARDS = ("gpu-a100", "gpu-h100", "gpu-b200", "gpu-l40s")
METHODS = ("network", "trees", "fitted roofline", "untrained network")
Part = tuple[str, str, int]


def features_of(workload: Workload, model: DeviceModel) -> np.ndarray:
    assert model.network
    generations = model.network.architecture.generations
    return np.array([each.kernel for each in gpu_features.graphs_of(workload.works, generations)])


def judged(left_out: Iterable[Part]) -> Any:
    """Each method's error on each row of those parts of the tables, after learning all else."""
    parts, unseen = gpu_kernels.tables(), {*left_out}
    kept = [each for part, own in parts.items() if part not in unseen for each in own]
    fusions = [gpu_kernels.fusions_of(each) for each in gpu_kernels.recorded()]
    cards = {each.cluster.device for each in kept}
    kept += [each for each in fusions if each.cluster.device in cards]
    models, found = from_kernels(by_device(kept), gpu_kernels.TRAINING)[0], []
    trees = {table: _trees(table, parts.keys() - unseen, models) for table in gpu_kernels.TABLES}
    free = {table: _roofline(table, parts.keys() - unseen) for table in gpu_kernels.TABLES}
    for table, card, fold in sorted(unseen):
        workload = parts[table, card, fold][0]
        model = model_for(workload.cluster.device, models)
        roofline = model.roofline.seconds(workload.terms)
        seconds = (
            model.predict(workload).profiled,
            roofline * np.exp(trees[table].predict(features_of(workload, model))),
            free[table].seconds(workload.terms),
            roofline,
        )
        errors = np.abs(np.transpose(seconds / workload.measured) - 1)
        found.append(pd.DataFrame(errors, columns=METHODS).assign(table=table, card=card))
    return pd.concat(found)


def _roofline(table: str, parts: Iterable[Part]) -> Roofline:
    """Fitted freely, to that table alone."""
    own = [gpu_kernels.tables()[part][0] for part in sorted(parts) if part[0] == table]
    return refit(Roofline.expected("gpu"), Measurements(own).labels, 0.5)


def _trees(table: str, parts: Iterable[Part], models: Models) -> Any:
    """They correct the same roofline, from the same features."""
    own = [gpu_kernels.tables()[part][0] for part in sorted(parts) if part[0] == table]
    features = np.vstack([features_of(each, models["gpu"]) for each in own])
    ratios = [each.measured / models["gpu"].roofline.seconds(each.terms) for each in own]
    settings = {"objective": "l1", "num_leaves": 63, "min_data_in_leaf": 5, "verbose": -1}
    labelled = lightgbm.Dataset(features, np.log(np.concatenate(ratios)))
    return lightgbm.train(settings | {"num_threads": 1}, labelled, 400)


def print_errors(title: str, errors: Any) -> None:
    """Means, but for collectives."""
    rows = []
    for table, own in errors.groupby("table", sort=False):
        middle = own.groupby("card")[[*METHODS]].agg("median" if table == "collectives" else "mean")
        cells = {card: " / ".join(f"{x:.1%}" for x in row) for card, row in middle.iterrows()}
        rows.append([table, *(cells.get(card, "-") for card in CARDS)])
    print(f"{title}: {' / '.join(METHODS)}")
    print_table(["", *CARDS], rows)


def print_recorded() -> None:
    """Each real step, by a model of the tables and the other step."""
    rows, tables = [], [each for own in gpu_kernels.tables().values() for each in own]
    for step, other in zip(steps := gpu_kernels.recorded(), steps[::-1], strict=True):
        models = from_kernels(by_device([*tables, gpu_kernels.fusions_of(other)]), Training())[0]
        model, timed = models[step.cluster.device.name], gpu_kernels.fusions_of(step)
        methods = model, replace(model, network=None)
        ratios = [each.predict(timed).profiled / timed.measured for each in methods]
        shares = timed.measured * timed.runs * timed.counts
        kernels = (
            f"{np.nanmedian(np.abs(each - 1)[timed.measured > 5e-6]):.0%}" for each in ratios
        )
        sums = (f"{np.nansum(each * shares) / np.nansum(shares) - 1:+.0%}" for each in ratios)
        rows.append([step.name, " / ".join(kernels), " / ".join(sums)])
    print_table(["network / untrained", "median of its kernels", "their sum"], rows)


def main() -> None:
    parts = [*gpu_kernels.tables()]
    print_errors("Shapes left out", shapes := judged(part for part in parts if part[2] == 0))
    cards = pd.concat(judged(part for part in parts if part[1] == card) for card in CARDS[:3])
    print_errors("The card left out", cards)
    print_recorded()

    def mean(errors: Any, table: str, among: Any = CARDS[:3], method: str = "network") -> float:
        own = errors[(errors.table == table) & errors.card.isin(among)]
        return own.groupby("card")[method].mean().mean()

    goals = {"matmul": 0.06, "attention_prefill": 0.06, "attention_decode": 0.1}
    figures = [at_most(name, mean(shapes, name), goal) for name, goal in goals.items()]
    for name, stated in zip(goals, ("4.6%", "2.6%", "2.5%"), strict=True):
        trees = mean(shapes, name, method="trees")
        figures.append(at_most(f"{name}, beside trees", mean(shapes, name), trees, stated))
    figures.append(at_most("NCCL", shapes[shapes.table == "collectives"].network.median(), 0.1))
    for name, stated in (("matmul", "14.2%"), ("attention_prefill", "16.5%")):
        figures.append(at_most(f"{name}, card left out", mean(cards, name), 0.15, stated))
    report(figures)


if __name__ == "__main__":
    main()
