"""A model's folder: a description in JSON, and the safetensors file that it names.

The weights are named by their checksum and written first, so replacing the description switches
from one whole model to the next in a single step.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import safetensors.numpy
from pydantic import StringConstraints, ValidationError

from tpugraphs.data.arrays import AnyArray
from tpugraphs.errors import InputError
from tpugraphs.files import make_folder, parse_json, write_atomically

RANKING_MODEL, TIME_MODEL = "model.json", "time-model.json"
RESTORE = "Restore the folder from a copy, or train again."

_WEIGHTS = r"^weights-[0-9a-f]{16}\.safetensors$"
WeightsName = Annotated[str, StringConstraints(pattern=_WEIGHTS)]


def require_unclaimed(folder: Path, *, overwrite: bool) -> None:
    """Makes sure that no model there would be lost unasked."""
    if any((folder / name).exists() for name in (RANKING_MODEL, TIME_MODEL)) and not overwrite:
        raise InputError(
            f"{folder}: already holds a model. Choose another folder, or replace it with "
            "--overwrite (in Python, overwrite=True)."
        )


def write_folder(
    path: Path,
    version: int,
    fields: Mapping[str, Any],
    weights: dict[str, AnyArray],
    *,
    overwrite: bool,
) -> None:
    """`path` is the description's."""
    content = safetensors.numpy.save(weights)
    name, folder = _weights_name(content), path.parent
    stored = {"format_version": version, "weights": name, **fields}
    text = (json.dumps(stored, indent=2) + "\n").encode()

    # Saving a model where it already is loses nothing.
    unchanged = path.is_file() and path.read_bytes() == text
    require_unclaimed(folder, overwrite=overwrite or unchanged)
    make_folder(folder)
    replaced = name
    with suppress(OSError, ValueError, LookupError, TypeError):
        replaced = parse_json(path.read_bytes())["weights"]
    write_atomically(folder / name, content)
    write_atomically(path, text)
    if replaced != name and re.fullmatch(_WEIGHTS, str(replaced)):
        (folder / replaced).unlink(missing_ok=True)


def require_model(path: Path, remedy: str) -> None:
    """`path` is the description's."""
    if path.is_file():
        return
    folder = path.parent
    cause = f"is not a model folder: it has no {path.name}"
    for name, kind in ((RANKING_MODEL, "ranks configs"), (TIME_MODEL, "predicts times")):
        if (folder / name).is_file():
            cause = f"holds the wrong kind of model, one that {kind}"
    raise InputError(f"{folder}: {cause if folder.exists() else 'no such model folder'}. {remedy}")


def read_description(path: Path, latest: int) -> dict[str, Any]:
    try:
        fields = parse_json(path.read_bytes())
    except ValueError as error:
        raise InputError(f"is not valid JSON ({error}). {RESTORE}") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError("does not describe a tpugraphs model: it has no format_version.")
    if version > latest:
        raise InputError(
            f"has format version {version}, and this release reads up to {latest}. "
            "Upgrade tpugraphs."
        )
    return fields


def read_weights(path: Path) -> dict[str, AnyArray]:
    content = path.read_bytes()
    if _weights_name(content) != path.name:
        raise InputError(f"is damaged: its checksum differs from its name. {RESTORE}")
    return safetensors.numpy.load(content)


@contextmanager
def reading_folder() -> Iterator[None]:
    """Gives the system's errors inside a file's name and a remedy."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot be read ({error.strerror}). {RESTORE}"
        ) from error


@contextmanager
def validating() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise InputError(f"has a bad {key} ({fault['msg']}). {RESTORE}") from error


def _weights_name(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
