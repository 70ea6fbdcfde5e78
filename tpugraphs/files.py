"""Where and how files are read and written."""

import codecs
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from tpugraphs.errors import InputError

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    """The folder for what can be rebuilt: `TPUGRAPHS_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("TPUGRAPHS_CACHE") or platformdirs.user_cache_dir("tpugraphs"))


def decode_text(content: bytes) -> str:
    """Text as editors and shells save it: UTF-8 or UTF-16, with any line ends.

    Our formats need ASCII only, so a comment or a name in another encoding does no harm.
    """
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def require_free(path: Path, *, overwrite: bool) -> None:
    """Makes sure that a file can be written there, and that none would be lost unasked."""
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(
            f"{path}: already exists. Name a new file, or replace one with --overwrite "
            "(in Python, overwrite=True)."
        )
    make_folder(path.parent)


def absolute(path: Path) -> Path:
    """Links are not followed: the user's own folder names count, not a download cache's."""
    return Path(os.path.normpath(path.absolute()))


def write_atomically(path: Path, content: bytes | Iterable[Any], *, durable: bool = True) -> None:
    """Leaves `path` either as it was or complete, whenever the process is killed.

    `content` may come in pieces. With `durable`, this also holds through a power cut.
    """
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as stream:
            pieces: Iterable[Any] = [content] if isinstance(content, bytes) else content
            stream.writelines(pieces)
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_versioned(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": version, **fields}, indent=2)
    write_atomically(path, f"{text}\n".encode())


def read_versioned(
    path: Path, version: int, kinds: Mapping[str, type], remedy: str
) -> dict[str, Any]:
    """These fields of a JSON file that `write_versioned` wrote, in this version or before."""
    fields: Any = None
    with suppress(ValueError):
        fields = json.loads(path.read_bytes())
    if isinstance(fields, dict) and isinstance(fields.get("format_version"), int):
        if fields["format_version"] > version:
            raise InputError(f"{path}: was written by a later release. Upgrade tpugraphs.")
        if all(isinstance(fields.get(key), kind) for key, kind in kinds.items()):
            return {key: fields[key] for key in kinds}
    raise InputError(f"{path}: is damaged. {remedy}")
