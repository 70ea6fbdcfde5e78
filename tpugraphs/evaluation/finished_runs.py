"""The folder that lets a cross-validation resume: what was asked for, and a file per run."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tpugraphs.data.configs import option_table
from tpugraphs.errors import InputError
from tpugraphs.files import make_folder, write_atomically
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
        asked = {
            **{
                f"{section}.{key}": value
                for section, values in recipe.model_dump(
                    mode="json", exclude={"kind", "validation"}
                ).items()
                for key, value in values.items()
            },
            "data": _fingerprint(records),
            "folds": folds,
        }
        make_folder(folder)
        path = folder / "crossval.json"
        if not path.exists():
            _write(path, "settings", asked)
        begun = _read(path, "settings", dict)
        # A setting that did not exist when the folder was begun cannot have changed.
        if changed := [key for key in asked if begun.get(key, asked[key]) != asked[key]]:
            raise InputError(
                f"{folder}: holds a cross-validation with different {', '.join(changed)}. "
                "Repeat the original command to resume it, or choose another folder."
            )

    def read(self, fold: int, seed: int) -> pd.DataFrame | None:
        path = self._path(fold, seed)
        return pd.DataFrame(_read(path, "graphs", list)) if path and path.exists() else None

    def write(self, fold: int, seed: int, table: pd.DataFrame) -> None:
        if path := self._path(fold, seed):
            _write(path, "graphs", table.to_dict("records"))

    def _path(self, fold: int, seed: int) -> Path | None:
        return self._folder and self._folder / f"fold-{fold}-seed-{seed}.json"


def _write(path: Path, key: str, value: object) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, key: value}, indent=2)
    write_atomically(path, f"{text}\n".encode())


def _read(path: Path, key: str, kind: type) -> Any:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path}: was written by a later release. Upgrade tpugraphs.")
        if isinstance(fields[key], kind):
            return fields[key]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        pass
    raise InputError(f"{path}: is damaged. Delete it, and it will be made again.")


def _fingerprint(records: Sequence[Surveyed]) -> str:
    digest = hashlib.sha256()
    for record in (surveyed.read() for surveyed in records):
        graph, configs = record.graph, record.configs
        digest.update(record.id.encode(errors="backslashreplace"))
        for array in (
            graph.node_feat,
            graph.node_opcode,
            graph.edge_index,
            graph.node_config_ids,
            option_table(configs).rows,
            configs.choices,
            record.targets,
            *(graph.extras[name] for name in sorted(graph.extras)),
        ):
            if array is not None:
                digest.update(array.tobytes())
    return digest.hexdigest()
