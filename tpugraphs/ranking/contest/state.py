"""Keeps `contest.json`, which says how a contest was begun and how far it has come."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tpugraphs.base import formats
from tpugraphs.base.errors import InputError, first_few
from tpugraphs.base.settings import changed
from tpugraphs.ranking.contest.pace import Pace

STATE_FILE = "contest.json"
_START_OVER = "give a new folder as --out."


class Request(BaseModel):
    """The arguments on which the contest's models depend. `data` is a checksum of the files."""

    data: str
    hours: float | None
    members: int | None
    seed: int
    overrides: dict[str, Any]


class State(BaseModel):
    """The content of `contest.json`.

    Attributes:
        asked: what the contest was begun with.
        paces: what was measured of the machine, by collection.
        members: the number of members in each ensemble.
        steps: the planned steps of each stage.
        begun: the steps of each run that has begun, by its folder. With a budget in hours, they may
            be fewer than were planned.
    """

    asked: Request
    paces: dict[str, Pace]
    members: int
    steps: dict[str, int]
    begun: dict[str, int] = {}

    def write(self, folder: Path) -> None:
        """Replaces the folder's `contest.json`."""
        formats.CONTEST.write(folder / STATE_FILE, self.model_dump())


def read_state(folder: Path, asked: Request) -> State | None:
    """Returns the state of the contest in a folder, or None if the folder is new.

    Raises:
        InputError: if the folder holds other files, or if training has begun with other arguments.
    """
    path = folder / STATE_FILE
    if not path.exists():
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(f"{folder}: holds files that are no contest's. Please {_START_OVER}")
        return None
    state = formats.CONTEST.read(path, State, f"Restore it, or {_START_OVER}")
    if state.begun and state.asked != asked:
        raise InputError(
            f"{folder}: cannot be resumed, since {first_few(_differences(state.asked, asked))}. "
            f"Repeat the original command, or {_START_OVER}"
        )
    return state


def _differences(begun: Request, asked: Request) -> list[str]:
    before = begun.model_dump()
    now = asked.model_dump()
    return [
        "the training files have changed"
        if key == "data"
        else f"{key} was {json.dumps(before[key])}, and is now {json.dumps(now[key])}"
        for key in changed(before, now)
    ]
