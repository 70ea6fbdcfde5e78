"""Choosing the reader for a file."""

from functools import partial
from pathlib import Path

from tpugraphs.data.hlo.reading import Pending, protobuf_records, text_records
from tpugraphs.data.ids import record_id
from tpugraphs.data.npz import read_npz
from tpugraphs.errors import InputError
from tpugraphs.files import decode_text

SUFFIXES = (".npz", ".pb", ".hlo")  # Those that are looked for in a folder.
_LARGEST_PROGRAM = 2**31 - 1  # Protobuf's own limit.


def records_in(path: Path) -> list[Pending]:
    """The file's records, each made when it is called."""
    with path.open("rb") as stream:
        start = stream.read(4096)
    suffix = path.suffix.lower()
    if not start:
        raise InputError("is empty. Download or copy it again.")
    if suffix == ".npz" or start.startswith(b"PK"):
        return [partial(read_npz, path)]
    if path.stat().st_size > _LARGEST_PROGRAM:
        raise InputError("is over 2 GiB, the limit for a protobuf or HLO file.")
    is_text = decode_text(start).lstrip().startswith(("HloModule", "module @"))
    if is_text or (suffix in (".hlo", ".txt") and not _is_binary(start)):
        return text_records(decode_text(path.read_bytes()), record_id(path))
    return protobuf_records(path.read_bytes(), record_id(path))


def _is_binary(start: bytes) -> bool:
    # The tag of a module's list of computations, which no text holds.
    return "\x1a" in decode_text(start)
