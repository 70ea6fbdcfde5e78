"""Reads users' text files, and writes files so that no result is lost or left half done."""

import codecs
import errno
import json
import os
import platform
import re
import time
import tomllib
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from tpugraphs.base.errors import InputError

StrPath = str | os.PathLike[str]

# Each plot, trace and report has this in its metadata, which is how we know a file of our own.
SIGNATURE = "Drawn by tpugraphs, which may replace it"
_LARGEST_SIGNED_BYTES = 256 << 20  # A larger file is not read in search of the signature.

# This much of a file tells its format. StableHLO may begin with a location for each argument.
TELLING_BYTES = 1 << 18

_LOCK_NAME = ".tpugraphs.lock"

# A draft is a file that is still being written. Its name tells which host and process write it.
_THIS_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_DRAFT_NAME = re.compile(r"\.(?:(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{32}\.partial")
# Another host's processes cannot be seen, so a draft is also abandoned once it stops changing.
_ABANDONED_SECONDS = 3600

_LARGEST_TOML_BYTES = 1 << 20  # No file of settings comes near this.
# Python's TOML parser takes quadratic memory in the parts of a key. This finds a key of over 32.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")


def decode_text(content: bytes) -> str:
    """Decodes text as editors and shells save it: UTF-8 or UTF-16, with any line ends.

    Our formats need ASCII only, so a comment or a name in another encoding does no harm.
    """
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def first_bytes(path: Path, count: int = TELLING_BYTES) -> bytes:
    """Returns the start of a file, or all of it if it is shorter than `count`."""
    with path.open("rb") as stream:
        return stream.read(count)


def make_folder(folder: Path) -> None:
    """Creates a folder for results, so that a bad destination shows before the work starts."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        fault = "is a file, not a folder" if error.errno == errno.EEXIST else "cannot be created"
        raise InputError(f"{folder}: {fault} ({error.strerror}). Choose another place.") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder}: is not writable. Choose another place.")


def require_free(path: Path, *, overwrite: bool) -> None:
    """Makes sure that a file can be written there, and that none would be lost unasked."""
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(
            f"{path}: already exists. Name a new file, or replace one with --overwrite "
            "(in Python, overwrite=True)."
        )
    make_folder(path.parent)


def require_replaceable(path: Path, *, overwrite: bool) -> None:
    """Checks as `require_free` does, but lets a file that we signed go: it is soon made again."""
    is_small = path.is_file() and path.stat().st_size < _LARGEST_SIGNED_BYTES
    is_ours = is_small and SIGNATURE.encode() in path.read_bytes()
    require_free(path, overwrite=overwrite or is_ours)


def absolute(path: Path) -> Path:
    """Returns the absolute path, without following links.

    The user's own folder names are those that count, and not those of a download cache to which a
    link points.
    """
    return Path(os.path.normpath(path.absolute()))


@contextmanager
def locked(path: StrPath | None) -> Iterator[Path | None]:
    """Makes the folder, and keeps other runs out of it. For None, it does nothing.

    The system frees the lock of a run that has died. A folder that was made here and is still empty
    at the end is removed.
    """
    import filelock  # It is slow to import, and reading does not need it.

    if path is None:
        yield None
        return
    folder = Path(path).expanduser()
    is_new = not os.path.lexists(folder)
    make_folder(folder)
    lock = filelock.FileLock(folder / _LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"{folder}: is in use by another run. Wait for it to end, or choose another folder."
        ) from error
    try:
        yield folder
    finally:
        # The lock's file goes while the lock is still held, so that no other run can have it.
        with suppress(OSError):
            (folder / _LOCK_NAME).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):  # This fails unless the folder is empty.
                folder.rmdir()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds this path to any `OSError` raised inside, since that of a full disk names no file."""
    try:
        yield
    except (ConnectionError, TimeoutError):  # These come from the source that is being copied.
        raise
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_atomically(path: Path, content: bytes | Iterable[Any], *, durable: bool = True) -> None:
    """Writes a file so that it is either as it was or complete, whenever the process is killed.

    The content goes to a draft beside the file, and the draft is then renamed.

    Args:
        path: the file to write.
        content: its bytes, or a stream of buffers such as bytes and arrays.
        durable: whether to force the content to disk, so that this also holds through a power cut.
    """
    _remove_abandoned_drafts(path.parent, int(time.monotonic()))
    draft = path.with_name(f".{_THIS_HOST}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    pieces: Iterable[Any] = [content] if isinstance(content, bytes) else content
    with writing(path):
        try:
            with draft.open("xb") as stream:
                stream.writelines(pieces)
                stream.flush()
                if durable:
                    os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@lru_cache(maxsize=256)
def _remove_abandoned_drafts(folder: Path, second: int) -> None:
    """Deletes the drafts that killed processes have left in a folder.

    `second` is only a key for the cache. It limits the search to once a second, since a folder may
    get thousands of files.
    """
    with suppress(OSError):
        for name in os.listdir(folder):  # noqa: PTH208
            writer = _DRAFT_NAME.fullmatch(name)
            if writer is None:
                continue
            draft = folder / name
            is_dead = writer["host"] == _THIS_HOST and not psutil.pid_exists(int(writer["pid"]))
            if is_dead or time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink(missing_ok=True)


def parse_json(content: str | bytes) -> Any:
    """Parses JSON, and raises `ValueError` for every fault, even for too deep a nesting."""
    try:
        return json.loads(content)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a file of settings, and refuses one that would exhaust the parser."""
    content = first_bytes(path, _LARGEST_TOML_BYTES + 1)
    if len(content) > _LARGEST_TOML_BYTES:
        raise InputError("is over 1 MiB, so it holds no settings. Give a TOML file.")
    text = decode_text(content)
    if _LONG_KEY.search(text):
        raise InputError("has a key of over 32 parts.")
    try:
        values = tomllib.loads(text)
        # Messages will show these values. That fails on endless nesting and on endless integers.
        repr(values)
    except RecursionError as error:
        raise InputError("is nested too deeply.") from error
    except ValueError as error:
        raise InputError(f"is not valid TOML: {str(error)[:200]}.") from error
    return values
