"""Leave-one-out cross-validation over five programs of the TpuGraphs dataset.

They are the training programs that our small sample of the dataset has in the collection
`layout:xla:default`. Each fold trains a ranking model on four of them, to be judged on the fifth.
Several benchmarks judge the same models, so each model is stored in the work folder and is trained
only once.
"""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import tpugraphs as tg
from benchmarks.resuming import work_folder
from tpugraphs.data.record import stem_of

_SAMPLED_CONFIGS = 1000


@dataclass(frozen=True)
class Folds:
    """The programs, and the models that were each trained on all of them but one.

    Attributes:
        data: The dataset's folder.
        work: The folder in which the models are stored.
    """

    data: Path
    work: Path

    @cached_property
    def programs(self) -> dict[str, tg.Record]:
        """The training programs of `layout:xla:default`, by name."""
        records = tg.load_all(self.data / "npz/layout/xla/default/train")
        return {stem_of(record): record for record in records}

    def model(
        self, left_out: str, seed: int, recipe: str = "layout", **overrides: Any
    ) -> tg.CostModel:
        """Returns a model of the other programs, which is trained unless it is already stored.

        The left-out program is not used for validation either.
        """
        others = [record for name, record in self.programs.items() if name != left_out]
        out = self.folder(left_out, seed, recipe, **overrides)
        return tg.train(others, recipe, seed=seed, overrides=overrides, out=out, resume=True)

    def folder(self, left_out: str, seed: int, recipe: str = "layout", **overrides: Any) -> Path:
        """Returns the folder in which `model` stores the model with these arguments."""
        changes = [f"{key}={value}" for key, value in overrides.items()]
        return self.work / ",".join([recipe, *changes]) / f"{left_out}-{seed}"

    def sampled(self, name: str) -> tg.Record:
        """Returns a program with 1,000 of its configs, drawn at random with a fixed seed.

        No row is drawn twice, but the dataset may list the same config in several rows.
        """
        record = self.programs[name]
        assert record.runtimes is not None
        rows = np.random.default_rng(0).choice(len(record.configs), _SAMPLED_CONFIGS, replace=False)
        return tg.Record(name, record.graph, record.configs[rows], record.runtimes[rows])


def parse_folds(parser: argparse.ArgumentParser) -> tuple[Folds, argparse.Namespace]:
    """Parses the command line, after adding the dataset's folder and the work folder to it.

    Returns the `Folds` for those two folders, and all the parsed arguments.
    """
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=work_folder)
    arguments = parser.parse_args()
    return Folds(arguments.data, arguments.work), arguments
