"""The dataset's `.npz` files."""

import zipfile
from pathlib import Path

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.extras import EXTRAS
from tpugraphs.data.ids import record_id
from tpugraphs.data.record import Record
from tpugraphs.errors import InputError

_REQUIRED = ("node_feat", "node_opcode", "edge_index")
_OPTIONAL = (
    "node_config_ids",
    "node_config_feat",
    "node_splits",
    "config_feat",
    "config_runtime",
    "config_runtime_normalizers",
    "config_runtime_noise",
    "measured_by",
    "format_version",
    *EXTRAS,
)


def read_npz(path: Path) -> Record:
    with _open(path) as archive:
        present = [name.removesuffix(".npy") for name in archive.namelist()]
        if missing := [key for key in _REQUIRED if key not in present]:
            raise InputError(
                f"is not a TpuGraphs record: it lacks {', '.join(missing)}. "
                "Give a layout or tile file in the dataset's format."
            )
        arrays = {key: _member(archive, key) for key in _REQUIRED + _OPTIONAL if key in present}
    return Record.from_arrays(**arrays, id=record_id(path))


def _open(path: Path) -> zipfile.ZipFile:
    with path.open("rb") as stream:
        start = stream.read(2)
    if start != b"PK":
        raise InputError("is not an .npz archive. Give a layout or tile file of the dataset.")
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError("is truncated or damaged. Download or copy it again.") from error


def _member(archive: zipfile.ZipFile, key: str) -> AnyArray:
    try:
        with archive.open(f"{key}.npy") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    # Damage surfaces as errors of zipfile, zlib, the tokenizer or NumPy, with no common base.
    except Exception as error:
        raise InputError(
            f"{key} cannot be read ({error}). Download or copy the file again, "
            "or save it again with plain numeric arrays."
        ) from error
