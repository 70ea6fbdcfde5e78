"""Choosing the reader for a file."""

from functools import partial
from pathlib import Path

import numpy as np

from tpugraphs.data import cache
from tpugraphs.data.hlo.reading import Pending, protobuf_records, text_records
from tpugraphs.data.ids import record_id
from tpugraphs.data.npz import read_npz
from tpugraphs.data.record import Record
from tpugraphs.data.twins import find_twin, joined
from tpugraphs.errors import InputError, warn
from tpugraphs.files import decode_text

_LARGEST_PROGRAM = 2**31 - 1  # Protobuf's own limit.


def records_in(path: Path) -> list[Pending]:
    """The file's records, each made when it is called."""
    if not path.is_file():
        raise InputError("is not a regular file. If it is a link, check what it points to.")
    with path.open("rb") as stream:
        start = stream.read(4096)
    if start.startswith(b"PK"):
        return [partial(_npz_record, path)]
    suffix, text = path.suffix.lower(), decode_text(start).lstrip()
    if not start:
        raise InputError("is empty. Download or copy it again.")
    if text.startswith("version https://git-lfs"):
        raise InputError("is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if text.lower().startswith(("<!doctype", "<html", "<head", "<?xml")):
        raise InputError("is an HTML page, not the data. Download the raw file instead.")
    if suffix == ".npz":
        raise InputError("is not an .npz archive. Give a layout or tile file of the dataset.")
    if path.stat().st_size > _LARGEST_PROGRAM:
        raise InputError("is over 2 GiB, the limit for a protobuf or HLO file.")
    # A module's list of computations has the tag 0x1a, which no text holds.
    named_as_text = suffix in (".hlo", ".txt") and "\x1a" not in text
    if named_as_text or text.startswith(("HloModule", "module @")):
        return text_records(decode_text(path.read_bytes()), record_id(path))
    return protobuf_records(path.read_bytes(), record_id(path))


def _npz_record(path: Path) -> Record:
    twin = find_twin(path)
    entry = cache.Entry([path, twin] if twin else [path])
    if (record := entry.read()) is None:
        record = read_npz(path)
        try:
            if twin and not record.graph.extras:
                record = joined(record, twin)
            entry.write(record)
        except InputError as error:  # Left out of the cache, so that it is said every time.
            warn(f"{path} is read without the extras of {twin}: {error}")
    if record.targets is not None and (failed := np.isnan(record.targets).sum()):
        warn(
            f"{path}: {failed:,} of {len(record.configs):,} runtimes are zero. They count as "
            "failed runs, and are left out of training and metrics."
        )
    return record
