"""What a script's process is asked to do, and the files through which it answers.

That process must be guarded before any library starts a thread, so this module imports none.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple, NoReturn


class Request(NamedTuple):
    """A script, and the devices that it is to find.

    Attributes:
        path: the script's file, or the name of its module.
        is_module: which of the two `path` is.
        args: the script's own command line.
        step_names: the programs that the user has chosen as the step, if any.
        guards: the names of the guards to try, best first.
        target: the fields of an `absent.Target`.
        places: the fields of a `disguise.Place`, for each device.
        memory_bytes: the memory that each device says it has.
    """

    path: str
    is_module: bool
    args: list[str]
    step_names: list[str]
    guards: list[str]
    target: tuple[str, str, int | None, str]
    places: list[tuple[int, tuple[int, ...], int]]
    memory_bytes: int

    def save(self, file: Path) -> None:
        """Writes the request for the script's process to read."""
        file.write_text(json.dumps(self), encoding="utf-8")

    @classmethod
    def load(cls, file: Path) -> "Request":
        """Reads what `save` wrote."""
        return cls(*json.loads(file.read_text(encoding="utf-8")))


class Channels(NamedTuple):
    """The descriptors of the open files that a script's process inherits from its supervisor.

    A guard lets no file be written that is opened later.

    Attributes:
        recording: takes the `Recording`.
        notes: takes a line of JSON for each thing worth telling if the script never finishes.
        stack: takes the script's traceback, when the supervisor asks for it with a signal.
    """

    recording: int
    notes: int
    stack: int

    def note(self, sentence: str) -> None:
        """Leaves a sentence for the message of a failure."""
        os.write(self.notes, json.dumps(sentence).encode() + b"\n")

    def answer(self, recording: str) -> NoReturn:
        """Hands over a `Recording` as JSON, and ends the process at once.

        No `finally` and no `atexit` of the script's runs, since those are where scripts save.
        """
        with os.fdopen(self.recording, "wb") as file:
            file.write(recording.encode())
        os._exit(0)
