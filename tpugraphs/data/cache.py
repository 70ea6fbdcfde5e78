"""Keeps records in the user's cache folder as they are in memory, and maps them back in.

An entry holds the arrays, each on a 64-byte boundary, then a JSON index, and then a footer with the
index's length and a checksum of all that comes before the footer. An entry is written under another
name and renamed, so that readers, other writers and a kill all see a whole entry or none. If
anything is wrong with an entry, the source is simply read again.
"""

import hashlib
import json
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from frozendict import frozendict
from zlib_ng import zlib_ng

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.cache import Cache
from tpugraphs.data.configs import Configs, first_occurrences, option_table
from tpugraphs.data.graph import Graph
from tpugraphs.data.options import OptionTable
from tpugraphs.data.record import Record, record_id
from tpugraphs.data.schema import ELEMENT_BITS, EXTRAS, NAMES

# Raise this whenever an entry's layout changes, or what a source is read as.
VERSION = 4

_FOOTER = struct.Struct("<QI")  # It holds the index's length and the checksum.
_ALIGNMENT_BYTES = 64  # Each array starts on a cache line.
# A mapping holds a file open, and a collection has more small files than a process may open.
SMALLEST_MAPPED_BYTES = 4 << 20
_STAMPED_TAIL_BYTES = 4096  # A zip lists its members' checksums within this much of its end.

# These are the fields of `Graph` and `Record` that an entry stores.
_GRAPH_FIELDS = ("node_feat", "node_opcode", "edge_index", "node_config_ids", "node_splits")
_CONFIGS_FIELDS = ("configs", "failed", "marked_default")
_TIMES_FIELDS = ("runtimes", "normalizers", "noise")
_EXTRA_NAMES = (*EXTRAS, NAMES, ELEMENT_BITS)

# Training opens a graph again and again, so a mapped entry's checksum is computed only once.
_verified: set[tuple[object, ...]] = set()


class Entry:
    """The cached form of `sources[0]`, which is valid only while all `sources` stay as they are."""

    def __init__(self, sources: Sequence[Path]) -> None:
        self._source = sources[0]
        name = hashlib.sha256(bytes(self._source.resolve())).hexdigest()[:32]
        self._cache = Cache(f"records-v{VERSION}/{name[:2]}", durable=False)
        self.path = self._cache.folder / name
        # Stamps are taken before the source is read, so that a change meanwhile spoils the entry.
        self._stamps = [_stamp(source) for source in sources]

    def read(self) -> Record | None:
        """Returns the record, or None if the entry is missing, damaged or out of date."""
        try:
            content = self._verified_content()
            index_bytes, _ = _FOOTER.unpack(content[-_FOOTER.size :])
            index = json.loads(bytes(content[-_FOOTER.size - index_bytes : -_FOOTER.size]))
            if index["stamp"] != self._stamps:
                return None
            arrays = {
                name: np.ndarray(shape, dtype, content, offset)
                for name, (dtype, shape, offset) in index["arrays"].items()
            }
        except (OSError, ValueError, struct.error):
            return None
        return _record_from(record_id(self._source), arrays, index["measured_by"])

    def write(self, record: Record) -> None:
        """Stores the record, if the cache folder can be written."""
        self._cache.write(self.path.name, _with_footer(self._pieces(record)))

    def _verified_content(self) -> memoryview:
        """Reads or maps the entry. Raises `ValueError` if its checksum is wrong."""
        with self.path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            if status.st_size < SMALLEST_MAPPED_BYTES:
                content = memoryview(stream.read())
                _verify_checksum(content)
                return content
            content = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        identity = (self.path, *_identity(status))
        if identity not in _verified:
            _verify_checksum(content)
            _verified.add(identity)
        return content

    def _pieces(self, record: Record) -> Iterator[Any]:
        """Yields the buffers that make up an entry: the padded arrays, and last the index."""
        placements = {}
        offset = 0
        for name, array in _arrays_of(record).items():
            placements[name] = (array.dtype.str, array.shape, offset)
            padding = -array.nbytes % _ALIGNMENT_BYTES
            yield np.ascontiguousarray(array).reshape(-1)
            yield bytes(padding)
            offset += array.nbytes + padding
        index = {"stamp": self._stamps, "arrays": placements, "measured_by": record.measured_by}
        yield json.dumps(index).encode()


def _with_footer(pieces: Iterator[Any]) -> Iterator[Any]:
    """Yields the pieces, of which the last must be the index, and then the footer."""
    checksum = 0
    for piece in pieces:
        checksum = zlib_ng.crc32(piece, checksum)
        yield piece
    yield _FOOTER.pack(len(piece), checksum)


def _verify_checksum(content: memoryview) -> None:
    _, expected = _FOOTER.unpack(content[-_FOOTER.size :])
    if zlib_ng.crc32(content[: -_FOOTER.size]) != expected:
        raise ValueError("damaged")


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _stamp(source: Path) -> list[int]:
    """Returns numbers that change whenever the file does.

    Clocks tick coarsely, so the stamp also has a checksum of the file's end.
    """
    status = source.stat()
    with source.open("rb") as stream:
        stream.seek(max(status.st_size - _STAMPED_TAIL_BYTES, 0))
        tail = stream.read(_STAMPED_TAIL_BYTES)
    return [*_identity(status), zlib_ng.crc32(tail)]


def _arrays_of(record: Record) -> dict[str, AnyArray]:
    """Returns a record's arrays by name. A `Configs` becomes four: "configs 0" to "configs 3"."""
    arrays = {field: getattr(record.graph, field) for field in _GRAPH_FIELDS}
    arrays.update(record.graph.extras)
    for field in _TIMES_FIELDS:
        arrays[field] = getattr(record, field)
    for field in _CONFIGS_FIELDS:
        configs = getattr(record, field)
        if configs is not None:
            table = option_table(configs)
            arrays[f"{field} 0"] = table.rows
            arrays[f"{field} 1"] = table.starts
            arrays[f"{field} 2"] = configs.choices
            arrays[f"{field} 3"] = first_occurrences(configs)
    if record.configs.from_search is not None:
        arrays["from_search"] = np.array([record.configs.from_search])
    return {name: array for name, array in arrays.items() if array is not None}


def _record_from(name: str, arrays: dict[str, AnyArray], measured_by: str | None) -> Record:
    """Undoes `_arrays_of`. The arrays were checked before they were stored."""
    extras = {key: array for key, array in arrays.items() if key in _EXTRA_NAMES}
    graph_fields: dict[str, Any] = {field: arrays.get(field) for field in _GRAPH_FIELDS}
    graph = Graph(**graph_fields, extras=frozendict(extras))

    record_fields: dict[str, Any] = {field: arrays.get(field) for field in _TIMES_FIELDS}
    for field in _CONFIGS_FIELDS:
        if f"{field} 0" in arrays:
            table = OptionTable(arrays[f"{field} 0"], arrays[f"{field} 1"])
            record_fields[field] = Configs(table, arrays[f"{field} 2"], arrays[f"{field} 3"])
    from_search = bool(arrays["from_search"][0]) if "from_search" in arrays else None
    record_fields["configs"] = record_fields["configs"].marked_as_search(from_search)
    return Record(name, graph, measured_by=measured_by, **record_fields)
