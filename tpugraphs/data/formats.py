"""Chooses the reader for a file, and joins an `.npz` to the protobuf that it was made from.

An error here does not name the file. The caller adds that, with `errors.reading`.
"""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from tpugraphs.base.errors import InputError, warn
from tpugraphs.base.files import TELLING_BYTES, absolute, decode_text, first_bytes
from tpugraphs.data import cache
from tpugraphs.data.hlo.module import Module
from tpugraphs.data.hlo.reading import PendingRecord, modules_in, parsed_records, protobuf_records
from tpugraphs.data.npz import read_npz
from tpugraphs.data.profile_forms import refuse_profiles
from tpugraphs.data.record import Record, record_id
from tpugraphs.data.zipped_arrays import open_zip
from tpugraphs.xla import protos
from tpugraphs.xla.text import MLIR_BYTECODE, is_program_text, parse_program

PROGRAM_SUFFIXES = (".txt", ".mlir", ".mlirbc", ".stablehlo", ".bytecode")
LARGEST_PROTOBUF_BYTES = 2**31 - 1  # This is protobuf's own limit.

_ZIP_SIGNATURE = b"PK"
_GZIP_SIGNATURE = b"\x1f\x8b"
# These begin a file that gzip, bzip2, xz or zstd has compressed.
_COMPRESSED_SIGNATURES = (_GZIP_SIGNATURE, b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_TAR_SIGNATURE = b"ustar"
_TAR_SIGNATURE_OFFSET = 257
# In a serialised module, this byte is the tag of the list of computations. No text holds it.
_COMPUTATIONS_TAG = "\x1a"


def records_in(path: Path) -> list[PendingRecord]:
    """Returns the file's records, each as a function that makes it."""
    refuse_profiles(path)
    start = _require_unpacked(path)
    if start.startswith(_ZIP_SIGNATURE):
        return [partial(_npz_record, path)]
    if path.suffix.lower() == ".npz":
        raise InputError("is not an .npz archive. Give a layout or tile file of the dataset.")
    content = _read_whole(path)
    source = _program_source(content, path.suffix)
    if source is not None:
        return parsed_records(source, record_id(path))
    return protobuf_records(content, record_id(path))


def module_in(path: Path) -> protos.HloModuleProto:
    """Returns the module in a file of HLO or StableHLO, which may be gzipped."""
    if path.suffix.lower() == ".gz":
        with opened(path) as stream:
            content = stream.read(LARGEST_PROTOBUF_BYTES)
        suffix = Path(path.stem).suffix
    else:
        _require_unpacked(path)
        content = _read_whole(path)
        suffix = path.suffix
    source = _program_source(content, suffix)
    if source is not None:
        return parse_program(source)
    modules = modules_in(content)
    if not modules:
        raise InputError(
            "holds no readable HLO module: it is truncated, damaged or of another kind. Give HLO "
            "text, an HloModuleProto or StableHLO."
        )
    return modules[0]


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Opens a stream of the file's bytes, which are unpacked if the file is gzipped."""
    try:
        is_gzipped = first_bytes(path).startswith(_GZIP_SIGNATURE)
        with gzip.open(path) if is_gzipped else path.open("rb") as stream:
            yield cast(BinaryIO, stream)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError("is truncated or damaged. Copy or download it again.") from error


def require_data(path: Path) -> bytes:
    """Refuses what a failed download leaves in a file's place. Returns the file's first bytes."""
    if not path.is_file():
        raise InputError("is not a regular file. If it is a link, check what it points to.")
    start = first_bytes(path)
    if not start:
        raise InputError("is empty. Download or copy it again.")
    text = decode_text(start).lstrip()
    if text.startswith("version https://git-lfs"):
        raise InputError("is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if text.lower().startswith(("<!doctype", "<html", "<head", "<?xml")):
        raise InputError("is an HTML page, not the data. Download the raw file instead.")
    return start


def holds_program(path: Path) -> bool:
    """Says whether a file begins as a program does.

    `PROGRAM_SUFFIXES` alone cannot tell, since notes and other MLIR have those suffixes too.
    """
    try:
        start = first_bytes(path) if path.is_file() else b""
    except OSError:
        return False
    return start.startswith(MLIR_BYTECODE) or is_program_text(decode_text(start))


def _read_whole(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_PROTOBUF_BYTES:
        raise InputError("is over 2 GiB, the limit for a protobuf or HLO file.")
    return path.read_bytes()


def _program_source(content: bytes, suffix: str) -> str | bytes | None:
    """Returns the text or bytecode that XLA's parsers must read, or None for a protobuf."""
    if content.startswith(MLIR_BYTECODE):
        return content
    start = decode_text(content[:TELLING_BYTES]).lstrip()
    if start.startswith(("HloModule", "module @")):
        return decode_text(content)
    seems_text = suffix.lower() in (".hlo", *PROGRAM_SUFFIXES) or is_program_text(start)
    if seems_text and _COMPUTATIONS_TAG not in start:
        return decode_text(content)
    return None


def _require_unpacked(path: Path) -> bytes:
    """Refuses an archive or a compressed file, but not an `.npz`. Returns the first bytes."""
    start = require_data(path)
    is_tar = start.startswith(_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET)
    is_packed = is_tar or start.startswith(_COMPRESSED_SIGNATURES)
    if start.startswith(_ZIP_SIGNATURE):
        # An `.npz` is a zip of arrays. A damaged zip is left for its reader to report.
        with suppress(InputError), open_zip(path) as archive:
            names = archive.namelist()
            is_packed = bool(names) and not any(name.endswith(".npy") for name in names)
    if is_packed:
        raise InputError("is still packed, as a tar, zip or compressed file. Unpack it first.")
    return start


def _npz_record(path: Path) -> Record:
    """Reads an `.npz`, through the cache, and with the extras of its protobuf if there is one."""
    protobuf = _protobuf_beside(path)
    entry = cache.Entry([path, protobuf] if protobuf else [path])
    record = entry.read()
    if record is None:
        record = read_npz(path)
        try:
            if protobuf and not record.graph.extras:
                record = _with_extras_from(record, protobuf)
            entry.write(record)
        except InputError as error:  # The record stays out of the cache, so this is said each time.
            warn(f"{path} is read without the extras of {protobuf}: {error}")
    _warn_of_failed_runs(record, path)
    return record


def _warn_of_failed_runs(record: Record, path: Path) -> None:
    targets = record.targets
    failed_runs = 0 if targets is None else np.isnan(targets).sum()
    if failed_runs:
        warn(
            f"{path}: {failed_runs:,} of {len(record.configs):,} runtimes are zero. They count as "
            "failed runs, and are left out of training and metrics."
        )


def _protobuf_beside(path: Path) -> Path | None:
    """Returns `X.pb` from beside `X.npz`, or from the same place under `pb/` as under `npz/`."""
    sibling = absolute(path).with_suffix(".pb")
    candidates = [sibling]
    npz_tree = next((folder for folder in sibling.parents if folder.name.lower() == "npz"), None)
    if npz_tree is not None:
        dataset = npz_tree.parent
        pb_trees = [dataset / ("PB" if npz_tree.name.isupper() else "pb")]
        if dataset.name.lower() == "npz_all":  # Kaggle wraps each tree in one more folder.
            pb_trees += [dataset.parent / "pb" / "pb", dataset.parent / "pb"]
        candidates += [pb_tree / sibling.relative_to(npz_tree) for pb_tree in pb_trees]
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _with_extras_from(record: Record, protobuf: Path) -> Record:
    """Adds the extras of the same graph in a protobuf. All else stays as the `.npz` has it."""
    modules = modules_in(protobuf.read_bytes())
    # A record of the dataset keeps its calls, but a converted program has had them inlined.
    for inline in (False, True):
        for module in modules:
            candidate = Module(module, inline=inline).graph(None)
            if candidate.checksum == record.graph.checksum:
                return replace(record, graph=replace(record.graph, extras=candidate.extras))
    raise InputError("it does not hold the same graph.")
