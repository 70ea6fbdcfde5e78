"""The folder of a run: whether it may be used, resumed or replaced.

`run.json` says what was asked for. It is written before the first step, and marked as finished
after the model has been saved and before the checkpoints are removed. It also holds the checksum
of the one model that the run may replace: its own, or the one that it was allowed to overwrite.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import jax
from pydantic import BaseModel, Field

from tpugraphs.errors import InputError, first_few
from tpugraphs.files import locked, make_folder, read_versioned, write_versioned
from tpugraphs.models.model import CostModel, weights_checksum
from tpugraphs.models.storage import require_unclaimed
from tpugraphs.settings import changed
from tpugraphs.training import devices
from tpugraphs.training.checkpoints import Checkpoints
from tpugraphs.training.recipe import Recipe
from tpugraphs.training.records import RecordSummary

# Of `run.json`, and of the checkpoints beside it. Version 1 has no `inputs.feature_version`.
FORMAT_VERSION = 2
_RUN = "run.json"
_START_OVER = "start over with --overwrite in place of --resume."
_log = logging.getLogger(__name__)


class _Asked(BaseModel):
    settings: dict[str, Any]
    training: list[Annotated[list[str], Field(min_length=2, max_length=2)]]
    validation: list[Annotated[list[str], Field(min_length=2, max_length=2)]]


def request(
    records: Sequence[RecordSummary],
    held_out: Sequence[RecordSummary],
    recipe: Recipe,
    seed: int,
    init: CostModel | None,
) -> dict[str, Any]:
    """All on which a run's result depends, in a form that can be compared and named."""
    settings = {"the seed": seed, "the number of processes": jax.process_count()}
    return {
        "settings": recipe.outcome_settings()
        | settings
        | {"the init model": init and weights_checksum(init)},
        "training": [[record.id, record.checksum] for record in records],
        "validation": [[record.id, record.checksum] for record in held_out],
    }


def differences(begun: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    before, now = begun["settings"], asked["settings"]
    found = [
        f"{key} was {json.dumps(before[key])}, and is now {json.dumps(now[key])}"
        for key in changed(before, now)
    ]
    for use in ("training", "validation"):
        old, new = dict(begun[use]), dict(asked[use])
        named = [f"the {use} record {name} is missing" for name in old if name not in new]
        named += [
            f"the {use} record {name} " + ("has changed" if name in old else "is new")
            for name in new
            if old.get(name) != new[name]
        ]
        if not named and begun[use] != asked[use]:
            named = [f"the {use} records come in another order, or some that share an id differ"]
        found += named
    return found


@contextmanager
def claimed(folder: Path, resume: bool, overwrite: bool) -> Iterator["RunFolder"]:
    """The first process holds the lock for all, since they may share a disk."""
    with ExitStack() as stack:
        devices.together(lambda: devices.is_first() and stack.enter_context(locked(folder)))
        yield RunFolder(folder, resume=resume, overwrite=overwrite)


class RunFolder:
    """All processes call every method. Only the first touches anything but its own checkpoints."""

    def __init__(self, folder: Path, *, resume: bool, overwrite: bool) -> None:
        """Refuses at once if something in the folder would be lost unasked."""
        self.path = folder
        self.checkpoints = Checkpoints(folder)
        self._overwrite = overwrite
        self._run: dict[str, Any] = {}
        own = devices.together(lambda: [self._check(resume)] if devices.is_first() else [])
        (self._begun,) = devices.gather(own)

    @property
    def begun_settings(self) -> dict[str, Any] | None:
        return self._begun and self._begun["asked"]["settings"]

    def begin(self, asked: dict[str, Any], recipe: Recipe) -> CostModel | None:
        """Starts or resumes the run. If it has already finished, returns its model."""
        if self._begun is None:
            devices.together(lambda: make_folder(self.path))
            devices.together(self.checkpoints.discard)
            self._write({"asked": asked, "finished": False, "model": self._model_there()})
            return None
        if changes := differences(self._begun["asked"], asked):
            raise InputError(
                f"{self.path}: cannot be resumed, since {first_few(changes, 8)}. Repeat the "
                f"original command, or {_START_OVER}"
            )
        self._run = self._begun
        if not self._begun["finished"]:
            return None
        _log.info("This run has already finished.")
        self.checkpoints.discard()
        own = None if recipe.model.network.is_built_in else recipe.model.network.code
        features = [feature.code for feature in recipe.inputs.features]
        return devices.together(lambda: CostModel.load(self.path, network=own, features=features))

    def save(self, model: CostModel, *, finished: bool) -> None:
        def write() -> None:
            # A model that appeared since the run began is someone else's.
            allowed = self._overwrite or self._model_there() == self._run["model"]
            model.save(self.path, overwrite=allowed)
            self._write(self._run | {"finished": finished, "model": self._model_there()})

        devices.together(write if devices.is_first() else lambda: None)
        if finished:
            self.checkpoints.discard()

    def _check(self, resume: bool) -> dict[str, Any] | None:
        """The run to resume, if there is one."""
        if resume and (self.path / _RUN).exists():
            kinds = {"asked": _Asked, "finished": bool, "model": str}
            run = read_versioned(
                self.path / _RUN, FORMAT_VERSION, kinds, f"Restore it, or {_START_OVER}"
            )
            if not run["finished"] or run["model"] == self._model_there():
                return run
        require_unclaimed(self.path, overwrite=self._overwrite)
        if self.checkpoints.steps() and not self._overwrite:
            raise InputError(
                f"{self.path}: holds an unfinished run. Go on with --resume, or replace it with "
                "--overwrite (in Python, resume=True or overwrite=True)."
            )
        return None

    def _model_there(self) -> str:
        path = self.path / "model.json"
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""

    def _write(self, run: dict[str, Any]) -> None:
        self._run = run
        if devices.is_first():
            write_versioned(self.path / _RUN, FORMAT_VERSION, run)
