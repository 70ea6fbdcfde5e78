"""Judges the contest's models on the dataset's `valid/` split, beside the published results."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from tpugraphs.base.progress import tracked
from tpugraphs.data.record import Record
from tpugraphs.ranking.contest.dataset import Dataset
from tpugraphs.ranking.evaluation.indices import Indices
from tpugraphs.ranking.evaluation.report import metrics_row, scored
from tpugraphs.ranking.models.model import CostModel

JUDGED_CONFIGS = 1000  # The paper's `eval_indices` list so many configs of each layout graph.
LAYOUT_MEAN = "layout mean"

# The full dataset has so many training and validation files of each collection.
_FILES = {
    "layout:xla:default": (61, 7),
    "layout:xla:random": (69, 7),
    "layout:nlp:default": (198, 20),
    "layout:nlp:random": (207, 20),
    "tile:xla": (5709, 676),
}
# These are on `valid/`. The baseline is that of the dataset's paper, whose figures by collection
# are second-hand. The others are Kaggle teams, by their place. The winner is in arXiv:2405.16623.
_PUBLISHED = pd.DataFrame(
    {
        "baseline": [0.12, 0.19, None, None, 0.970, 0.298],
        "33rd": [0.319, 0.557, 0.505, 0.885, 0.955, 0.567],
        "6th": [0.455, 0.671, 0.539, 0.927, 0.975, 0.648],
        "1st": [None, None, None, None, None, 0.674],
    },
    index=[*_FILES, LAYOUT_MEAN],
    dtype=float,
)


def standings_of(
    models: Mapping[str, CostModel], dataset: Dataset, indices: Indices | None, progress: bool
) -> pd.DataFrame:
    """Returns the table of `Contest.standings`, given a model for each collection that has one."""
    rows = {name: _judge(name, models.get(name), dataset, indices, progress) for name in _FILES}
    table = pd.DataFrame.from_dict(rows, orient="index")
    layout = table[table.index.str.startswith("layout")]
    table.loc[LAYOUT_MEAN] = {
        "graphs": layout.graphs.sum(),
        "ours": layout.ours.mean(skipna=False),
        "untrained": layout.untrained.mean(skipna=False),
        "comparable": bool(layout.comparable.all()),
    }
    table = table.join(_PUBLISHED).rename_axis("collection")
    return table[[*table.columns.drop("comparable"), "comparable"]]


def _judge(
    collection: str,
    model: CostModel | None,
    dataset: Dataset,
    indices: Indices | None,
    progress: bool,
) -> dict[str, float | bool]:
    if model is None:
        return {"graphs": 0, "ours": math.nan, "untrained": math.nan, "comparable": False}
    untrained = model.untrained()
    figures = []
    file_counts = tuple(len(dataset.files(collection, split)) for split in ("train", "valid"))
    is_comparable = file_counts == _FILES[collection]
    for record, is_official in _judged_records(collection, dataset, indices, progress):
        figures.append([_figure(model, record), _figure(untrained, record)])
        is_comparable &= is_official
    means = pd.DataFrame(figures, columns=["ours", "untrained"], dtype=float).mean()
    return {
        "graphs": len(figures),
        "ours": means.ours,
        "untrained": means.untrained,
        "comparable": is_comparable,
    }


def _judged_records(
    collection: str, dataset: Dataset, indices: Indices | None, progress: bool
) -> Iterator[tuple[Record, bool]]:
    """Yields the labelled records of `valid/`, and whether each has the official configs."""
    records = dataset.read(dataset.files(collection, "valid"))
    for record in tracked(records, f"Judging {collection}", progress):
        if record.targets is None:
            continue
        listed = indices.select(record) if indices and record.kind == "layout" else None
        if listed or record.kind == "tile":
            yield listed or record, True
        else:
            rows = np.random.default_rng(0).permutation(len(record.configs))[:JUDGED_CONFIGS]
            yield Record(record.id, record.graph, record.configs[rows], record.targets[rows]), False


def _figure(model: CostModel, record: Record) -> float:
    """Returns the contest's score: tau for layout, and 1 less the top-5 slowdown for tile."""
    metrics = metrics_row(record, scored(model, record).scores)
    return metrics["kendall_tau"] if record.kind == "layout" else 1 - metrics["slowdown_5"]
