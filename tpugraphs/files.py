"""Where and how files are written."""

import os
import uuid
from pathlib import Path

import platformdirs

from tpugraphs.errors import InputError

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    """The folder for what can be rebuilt: `TPUGRAPHS_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("TPUGRAPHS_CACHE") or platformdirs.user_cache_dir("tpugraphs"))


def make_folder(folder: Path) -> None:
    """Creates a folder for results, so that a bad destination shows before the work starts."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, not a folder. Choose another destination.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be created ({error.strerror}). Choose another destination."
        ) from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder}: is not writable. Choose another destination.")


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves `path` either as it was or complete, whenever the process is killed."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
