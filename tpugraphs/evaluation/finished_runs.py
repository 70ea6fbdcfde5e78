"""The folder that lets a cross-validation resume: what was asked for, and a file per run."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tpugraphs.errors import InputError
from tpugraphs.files import make_folder, read_versioned, write_versioned
from tpugraphs.settings import changed
from tpugraphs.training.recipe import Recipe
from tpugraphs.training.survey import Surveyed

FORMAT_VERSION = 1


class FinishedRuns:
    """Refuses a folder begun with other settings or data. With no folder, it keeps nothing."""

    def __init__(
        self,
        folder: Path | None,
        records: Sequence[Surveyed],
        recipe: Recipe,
        folds: list[list[str]],
    ) -> None:
        self._folder = folder
        if folder is None:
            return
        settings, data = recipe.outcome_settings(), [(r.id, r.checksum) for r in records]
        asked = {
            **{k: v for k, v in settings.items() if not k.startswith("validation.")},
            "data": hashlib.sha256(json.dumps(data).encode()).hexdigest(),
            "folds": folds,
        }
        make_folder(folder)
        path = folder / "crossval.json"
        if not path.exists():
            write_versioned(path, FORMAT_VERSION, {"settings": asked})
        if keys := changed(_read(path, "settings", dict), asked):
            raise InputError(
                f"{folder}: holds a cross-validation with different {', '.join(keys)}. "
                "Repeat the original command to resume it, or choose another folder."
            )

    def read(self, fold: int, seed: int) -> pd.DataFrame | None:
        path = self._path(fold, seed)
        return pd.DataFrame(_read(path, "graphs", list)) if path and path.exists() else None

    def write(self, fold: int, seed: int, table: pd.DataFrame) -> None:
        if path := self._path(fold, seed):
            write_versioned(path, FORMAT_VERSION, {"graphs": table.to_dict("records")})

    def _path(self, fold: int, seed: int) -> Path | None:
        return self._folder and self._folder / f"fold-{fold}-seed-{seed}.json"


def _read(path: Path, key: str, kind: type) -> Any:
    remedy = "Delete it, and it will be made again."
    return read_versioned(path, FORMAT_VERSION, {key: kind}, remedy)[key]
