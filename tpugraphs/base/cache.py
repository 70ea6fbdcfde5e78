"""Results that are kept for a later run, each in a file that is written once.

So processes need no locks, and a damaged file costs only its own result.
"""

import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import platformdirs

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import warn
from tpugraphs.base.files import StrPath, write_atomically

_Result = TypeVar("_Result")


def cache_folder() -> Path:
    """The folder for what can be rebuilt: `TPUGRAPHS_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("TPUGRAPHS_CACHE") or platformdirs.user_cache_dir("tpugraphs"))


def key_of(*parts: object) -> str:
    """A checksum of plain values, the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Cache:
    """`folder` lies in the cache folder, unless it is absolute.

    What a run needs in order to resume is `durable`: it is forced to disk, and the user is told if
    it cannot be kept. Anything else is only slower without.
    """

    def __init__(self, folder: StrPath, *, durable: bool = True) -> None:
        self.folder, self._durable = cache_folder() / folder, durable

    def read(self, name: str, parse: Callable[[bytes], _Result]) -> _Result | None:
        with suppress(OSError, ValueError, zlib.error):
            return parse((self.folder / name).read_bytes())
        return None

    def write(self, name: str, content: bytes | Iterable[Any]) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / name, content, durable=self._durable)
        except OSError as error:
            if self._durable:
                warn(f"{self.folder} cannot be written ({error.strerror}), so no run can resume.")

    def integers(self, name: str, compute: Callable[[], AnyArray]) -> AnyArray:
        """A flat array, which is computed unless it is here."""
        if stored := self.read(name, zlib.decompress):
            return np.frombuffer(stored, "<i4")
        self.write(name, zlib.compress((found := compute()).astype("<i4").tobytes()))
        return found

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
