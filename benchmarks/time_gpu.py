"""Measures the time model's errors on GPU kernels that it has not learned from.

It leaves out a fifth of the shapes, then each card in turn, and then each of the two recorded
steps. On the tables of `gpu_kernels.py`, it compares four methods:

- "network": the whole model.
- "trees": gradient-boosted trees in place of the network.
- "fitted roofline": a roofline that is fitted freely to one table, with no correction.
- "untrained network": the model's own roofline, with no correction.

python -m benchmarks.time_gpu
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd

from benchmarks import gpu_kernels
from benchmarks.goals import Figure, at_most, report
from benchmarks.gpu_kernels import Part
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

MAIN_CARDS = ("gpu-a100", "gpu-h100", "gpu-b200")  # The manual's figures are means over these.
CARDS = (*MAIN_CARDS, "gpu-l40s")
METHODS = ("network", "trees", "fitted roofline", "untrained network")

_FREE_PRIOR_WIDTH = 0.5  # This deviation of a coefficient's logarithm hardly restrains a fit.
_SHORTEST_JUDGED_SECONDS = 5e-6  # A step's shorter kernels do not count towards its median error.
_BOOSTING_ROUNDS = 400
_TREE_SETTINGS = {
    "objective": "l1",
    "num_leaves": 63,
    "min_data_in_leaf": 5,
    "verbose": -1,
    "num_threads": 1,
}


def features_of(workload: Workload, model: DeviceModel) -> np.ndarray:
    """Returns `[distinct kernels, features]`: what the network sees of each kernel as a whole."""
    assert model.network
    graphs = gpu_features.graphs_of(workload.works, model.network.architecture.generations)
    return np.array([graph.kernel for graph in graphs])


def errors_on(left_out: Iterable[Part]) -> pd.DataFrame:
    """Fits every method to all other parts of the tables, and judges it on these parts.

    Returns:
        A row for each distinct kernel that was judged, with its `table` and `card`. The column of
        each of the `METHODS` holds its absolute relative error.
    """
    workloads = gpu_kernels.tables()
    unseen = set(left_out)
    seen = [part for part in workloads if part not in unseen]
    models = _train_models(seen)

    trees = {}
    free_rooflines = {}
    for table in gpu_kernels.TABLES:
        table_workloads = [workloads[part][0] for part in sorted(seen) if part.table == table]
        trees[table] = _fit_trees(table_workloads, models["gpu"])
        free_rooflines[table] = _fit_free_roofline(table_workloads)

    frames = []
    for part in sorted(unseen):
        workload = workloads[part][0]
        model = model_for(workload.cluster.device, models)
        roofline_seconds = model.roofline.seconds(workload.terms)
        tree_log_factors = np.asarray(trees[part.table].predict(features_of(workload, model)))
        seconds_by_method = [
            model.predict(workload).profiled,
            roofline_seconds * np.exp(tree_log_factors),
            free_rooflines[part.table].seconds(workload.terms),
            roofline_seconds,
        ]
        errors = np.abs(np.array(seconds_by_method) / workload.measured - 1)  # [methods, kernels]
        frame = pd.DataFrame(errors.T, columns=METHODS)
        frames.append(frame.assign(table=part.table, card=part.card))
    return pd.concat(frames)


def _train_models(parts: Sequence[Part]) -> Models:
    """Trains on these parts of the tables, and on the recorded fusions of the same cards."""
    workloads = []
    for part in parts:
        workloads += gpu_kernels.tables()[part]
    cards = {workload.cluster.device for workload in workloads}
    for step in gpu_kernels.recorded():
        fusions = gpu_kernels.fusions_of(step)
        if fusions.cluster.device in cards:
            workloads.append(fusions)
    models, _ = from_kernels(by_device(workloads), gpu_kernels.TRAINING)
    return models


def _fit_free_roofline(workloads: Sequence[Workload]) -> Roofline:
    return refit(Roofline.unfitted("gpu"), Measurements(workloads).labels, _FREE_PRIOR_WIDTH)


def _fit_trees(workloads: Sequence[Workload], model: DeviceModel) -> lightgbm.Booster:
    """Fits trees that correct the same roofline as the model's network, from the same features."""
    features = np.vstack([features_of(workload, model) for workload in workloads])
    factors = [workload.measured / model.roofline.seconds(workload.terms) for workload in workloads]
    dataset = lightgbm.Dataset(features, np.log(np.concatenate(factors)))
    return lightgbm.train(_TREE_SETTINGS, dataset, _BOOSTING_ROUNDS)


def print_errors(title: str, errors: pd.DataFrame) -> None:
    """Prints each method's mean error by table and card. For collectives it prints the median."""
    rows = []
    for table, table_errors in errors.groupby("table", sort=False):
        statistic = "median" if table == "collectives" else "mean"
        by_card = table_errors.groupby("card")[list(METHODS)].agg(statistic)
        cells = {}
        for card, method_errors in by_card.iterrows():
            cells[card] = " / ".join(f"{error:.1%}" for error in method_errors)
        rows.append([str(table), *(cells.get(card, "-") for card in CARDS)])
    print(f"{title}: {' / '.join(METHODS)}")
    print_table(["", *CARDS], rows)


def print_recorded_steps() -> None:
    """Prints the errors on each recorded step, by a model of the tables and of the other step."""
    first, second = gpu_kernels.recorded()
    rows = [_step_row(first, other_step=second), _step_row(second, other_step=first)]
    print_table(["network / untrained", "median of its kernels", "their sum"], rows)


def _step_row(step: Workload, other_step: Workload) -> list[str]:
    """Returns a step's name and the errors on its fusions, with the network and without it."""
    workloads = [*gpu_kernels.table_workloads(), gpu_kernels.fusions_of(other_step)]
    models, _ = from_kernels(by_device(workloads), Training())
    trained = models[step.cluster.device.name]
    untrained = replace(trained, network=None)

    fusions = gpu_kernels.fusions_of(step)
    is_judged = fusions.measured > _SHORTEST_JUDGED_SECONDS
    seconds_in_step = fusions.measured * fusions.runs * fusions.counts
    median_errors = []
    sum_errors = []
    for model in (trained, untrained):
        ratios = model.predict(fusions).profiled / fusions.measured
        median_error = np.nanmedian(np.abs(ratios - 1)[is_judged])
        sum_error = np.nansum(ratios * seconds_in_step) / np.nansum(seconds_in_step) - 1
        median_errors.append(f"{median_error:.0%}")
        sum_errors.append(f"{sum_error:+.0%}")
    return [step.name, " / ".join(median_errors), " / ".join(sum_errors)]


def _mean_error(errors: pd.DataFrame, table: str, method: str = "network") -> float:
    """Returns a method's mean error on one table, with the same weight for each main card."""
    table_errors = errors[(errors.table == table) & errors.card.isin(MAIN_CARDS)]
    return table_errors.groupby("card")[method].mean().mean()


def _figures(shape_errors: pd.DataFrame, card_errors: pd.DataFrame) -> list[Figure]:
    """Sets the errors with shapes left out, and with cards left out, beside their goals."""
    figures = []
    goals = {"matmul": 0.06, "attention_prefill": 0.06, "attention_decode": 0.1}
    for table, goal in goals.items():
        figures.append(at_most(table, _mean_error(shape_errors, table), goal))

    stated_for_shapes = {"matmul": "4.6%", "attention_prefill": "2.6%", "attention_decode": "2.5%"}
    for table, stated in stated_for_shapes.items():
        network_error = _mean_error(shape_errors, table)
        trees_error = _mean_error(shape_errors, table, method="trees")
        figures.append(at_most(f"{table}, beside trees", network_error, trees_error, stated))

    collective_errors = shape_errors[shape_errors.table == "collectives"]
    figures.append(at_most("NCCL", collective_errors.network.median(), 0.1))

    stated_for_cards = {"matmul": "14.2%", "attention_prefill": "16.5%"}
    for table, stated in stated_for_cards.items():
        network_error = _mean_error(card_errors, table)
        figures.append(at_most(f"{table}, card left out", network_error, 0.15, stated))
    return figures


def main() -> None:
    """Prints the three tables of errors, and the verdict."""
    parts = list(gpu_kernels.tables())
    shape_errors = errors_on(part for part in parts if part.fold == 0)
    print_errors("Shapes left out", shape_errors)

    errors_by_card = []
    for card in MAIN_CARDS:
        errors_by_card.append(errors_on(part for part in parts if part.card == card))
    card_errors = pd.concat(errors_by_card)
    print_errors("The card left out", card_errors)

    print_recorded_steps()
    report(_figures(shape_errors, card_errors))


if __name__ == "__main__":
    main()
