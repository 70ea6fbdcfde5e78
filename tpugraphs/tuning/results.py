"""Measurements kept on disk, so that an interrupted run resumes."""

import hashlib
import math
import time
import uuid
from contextlib import suppress

from pydantic import Field, ValidationError

from tpugraphs.errors import warn
from tpugraphs.files import cache_folder, write_atomically
from tpugraphs.settings import Settings

FORMAT_VERSION = 1


class Trial(Settings):
    """One config's outcome: times, estimated cycles, or the reason for having neither.

    Attributes:
        baseline: the original function's seconds in the same rounds.
    """

    seconds: float | None = Field(default=None, gt=0)
    baseline: float | None = Field(default=None, gt=0)
    noise: float | None = Field(default=None, ge=0)
    cycles: int | None = Field(default=None, gt=0)
    failure: str | None = None

    @property
    def cost(self) -> float:
        """Comparable with that of the function's other trials. NaN for a failure."""
        if self.seconds and self.baseline:
            return self.seconds / self.baseline
        return self.cycles or math.nan


def failed(error: Exception) -> Trial:
    first_line = str(error).partition("\n")[0]
    return Trial(failure=f"{type(error).__name__}: {first_line[:200]}")


class _Group(Settings):
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    trials: dict[str, Trial]


class ResultCache:
    """The trials of one program on one device. Each group is a file of its own, written once, so
    processes need no locks, and a damaged file costs only its own trials."""

    def __init__(self, *identity: object) -> None:
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        self._folder = cache_folder() / "measurements" / name

    def read(self) -> dict[str, Trial]:
        """By config key. Of two trials of a config, the later counts."""
        trials: dict[str, Trial] = {}
        for path in sorted(self._folder.glob("*.json")):
            with suppress(OSError, ValidationError):
                trials |= _Group.model_validate_json(path.read_bytes()).trials
        return trials

    def add(self, trials: dict[str, Trial]) -> None:
        content = _Group(format_version=FORMAT_VERSION, trials=trials).model_dump_json().encode()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json"
            write_atomically(self._folder / name, content)
        except OSError as error:
            warn(f"{self._folder} cannot be written ({error.strerror}), so this run cannot resume.")
