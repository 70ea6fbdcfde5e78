"""Models trained on all of the sample's five programs but one, kept in a work folder."""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import tpugraphs as tg
from benchmarks.resuming import work_folder
from tpugraphs.data.record import stem_of


@dataclass(frozen=True)
class Folds:
    data: Path
    work: Path

    @cached_property
    def programs(self) -> dict[str, tg.Record]:
        records = tg.load_all(self.data / "npz/layout/xla/default/train")
        return {stem_of(record): record for record in records}

    def model(
        self, left_out: str, seed: int, recipe: str = "layout", **overrides: Any
    ) -> tg.CostModel:
        """Trains it, unless an earlier call has. The left-out program is never validated on."""
        others = [record for name, record in self.programs.items() if name != left_out]
        out = self.folder(left_out, seed, recipe, **overrides)
        return tg.train(others, recipe, seed=seed, overrides=overrides, out=out, resume=True)

    def folder(self, left_out: str, seed: int, recipe: str = "layout", **overrides: Any) -> Path:
        changes = [f"{key}={value}" for key, value in overrides.items()]
        return self.work / ",".join([recipe, *changes]) / f"{left_out}-{seed}"

    def sampled(self, name: str) -> tg.Record:
        """1,000 of a program's configs, repeats and all."""
        record = self.programs[name]
        assert record.runtimes is not None
        rows = np.random.default_rng(0).choice(len(record.configs), 1000, replace=False)
        return tg.Record(name, record.graph, record.configs[rows], record.runtimes[rows])


def folds_from(parser: argparse.ArgumentParser) -> tuple[Folds, argparse.Namespace]:
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=work_folder)
    arguments = parser.parse_args()
    return Folds(arguments.data, arguments.work), arguments
