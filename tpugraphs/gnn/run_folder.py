"""The folder of a run: whether it may be used, resumed or replaced.

`run.json` says what was asked for. It is written before the first step, and marked as finished
after the model has been saved and before the checkpoints are removed. It also holds the checksum
of the one model that the run may replace: its own, or the one that it was allowed to overwrite.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tpugraphs.base import formats
from tpugraphs.base.errors import DivergenceError, InputError, first_few
from tpugraphs.base.files import StrPath, locked, make_folder
from tpugraphs.base.settings import changed
from tpugraphs.gnn import hosts
from tpugraphs.gnn.checkpoints import Checkpoints
from tpugraphs.gnn.storage import kinds_in, require_unclaimed
from tpugraphs.gnn.task import Model

_RUN = "run.json"
_START_OVER = "start over with --overwrite in place of --resume."
_log = logging.getLogger(__name__)


class RunRequest(BaseModel):
    """All on which a run's result depends. Its data are named, each with a checksum."""

    settings: dict[str, Any]
    training: list[tuple[str, str]]
    validation: list[tuple[str, str]] = []


class _Run(BaseModel):
    asked: RunRequest
    finished: bool
    model: str


def differences(begun: RunRequest, asked: RunRequest) -> list[str]:
    before, now = begun.settings, asked.settings
    found = [
        f"{key} was {json.dumps(before[key])}, and is now {json.dumps(now[key])}"
        for key in changed(before, now)
    ]
    for use in ("training", "validation"):
        old, new = dict(getattr(begun, use)), dict(getattr(asked, use))
        named = [f"the {use} record {name} is missing" for name in old if name not in new]
        named += [
            f"the {use} record {name} " + ("has changed" if name in old else "is new")
            for name in new
            if old.get(name) != new[name]
        ]
        if not named and getattr(begun, use) != getattr(asked, use):
            named = [f"the {use} records come in another order, or some that share an id differ"]
        found += named
    return found


@contextmanager
def claimed(out: StrPath | None, resume: bool, overwrite: bool) -> Iterator["RunFolder | None"]:
    """The first process holds the lock for all, since they may share a disk."""
    if out is None and resume:
        raise InputError("resume needs out, the folder of the run.")
    if out is None:
        yield None
        return
    with ExitStack() as stack:
        hosts.together(lambda: stack.enter_context(locked(out if hosts.is_first() else None)))
        yield RunFolder(Path(out).expanduser(), resume=resume, overwrite=overwrite)


class RunFolder:
    """All processes call every method. Only the first touches anything but its own checkpoints."""

    def __init__(self, folder: Path, *, resume: bool, overwrite: bool) -> None:
        """Refuses at once if something in the folder would be lost unasked."""
        self.path, self._overwrite, self._checkpoints = folder, overwrite, Checkpoints(folder)
        own = hosts.together(lambda: [self._check(resume)] if hosts.is_first() else [])
        (begun,) = hosts.gather(own)
        self.begun = _Run(**begun) if begun else None

    def complete(
        self,
        asked: RunRequest,
        fit: Callable[[], Model],
        save: Callable[[Model, bool], None],
        load: Callable[[], Model],
    ) -> Model:
        """Starts or resumes the run, and saves its model. One that has finished is only loaded."""
        run = self.begun or _Run(asked=asked, finished=False, model=self._model_there())
        if self.begun is None:
            hosts.together(lambda: make_folder(self.path))
            hosts.together(self._checkpoints.discard)
            self._write(run)
        elif changes := differences(run.asked, asked):
            raise InputError(
                f"{self.path}: cannot be resumed, since {first_few(changes, 8)}. Repeat the "
                f"original command, or {_START_OVER}"
            )

        def keep(model: Model, *, finished: bool) -> None:
            if hosts.is_first():  # A model that appeared since the run began is someone else's.
                save(model, self._overwrite or self._model_there() == run.model)
                self._write(_Run(asked=run.asked, finished=finished, model=self._model_there()))

        if run.finished:
            _log.info("This run has already finished.")
            model = hosts.together(load)
        else:
            try:
                model = fit()
            except DivergenceError as error:
                hosts.together(partial(keep, error.model, finished=False))
                raise
            hosts.together(partial(keep, model, finished=True))
        self._checkpoints.discard()
        return model

    def _check(self, resume: bool) -> dict[str, Any] | None:
        """The run to resume, if there is one."""
        if resume and (self.path / _RUN).exists():
            run = formats.RUN.read(self.path / _RUN, _Run, f"Restore it, or {_START_OVER}")
            if not run.finished or run.model == self._model_there():
                return run.model_dump()
        require_unclaimed(self.path, overwrite=self._overwrite)
        if self._checkpoints.steps() and not self._overwrite:
            raise InputError(
                f"{self.path}: holds an unfinished run. Go on with --resume, or replace it with "
                "--overwrite (in Python, resume=True or overwrite=True)."
            )
        return None

    def _model_there(self) -> str:
        content = b"".join((self.path / kind.file).read_bytes() for kind in kinds_in(self.path))
        return hashlib.sha256(content).hexdigest() if content else ""

    def _write(self, run: _Run) -> None:
        if hosts.is_first():
            formats.RUN.write(self.path / _RUN, run.model_dump())
