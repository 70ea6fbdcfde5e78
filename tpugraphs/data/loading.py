"""Reads paths and programs as records, and selects the part of a dataset that a job is for."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

from tpugraphs.base.errors import InputError, first_few, reading, warn
from tpugraphs.base.files import StrPath
from tpugraphs.data.finding import RecordLocation, default_root, existing, find_files, folder_of
from tpugraphs.data.formats import PROGRAM_SUFFIXES, records_in
from tpugraphs.data.hlo.reading import PendingRecord, program_records
from tpugraphs.data.record import Record, record_id, with_mark_of_collection

RecordsLike = Record | StrPath | Iterable[Record | StrPath]

_log = logging.getLogger(__name__)
_HELD_OUT_SPLITS = ("valid", "test")


def load(source: StrPath | Any) -> Record:
    """Reads one record, from a file or from a program in memory.

    HLO, StableHLO and lowered functions come without configs. Such a program is given a sample of
    its legal layouts as configs, which is the same every time. Its calls of functions are inlined.

    Args:
        source: the path of an `.npz`, a `.pb`, an HLO text file or a StableHLO file; or a program
            in memory: a lowered JAX function, an `HloModuleProto` or its bytes, HLO text, or
            StableHLO.

    Returns:
        The program's graph and configs, with their runtimes if the source has any.

    Raises:
        InputError: if the source cannot be read, or holds several records.

    Examples:
        >>> import tpugraphs as tg
        >>> tg.load('''
        ... HloModule square
        ... ENTRY main {
        ...   x = f32[8,8] parameter(0)
        ...   ROOT y = f32[8,8] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        ... }
        ... ''')
        Record('square', Graph(layout, 2 nodes, 1 edges), 9 configs, unlabelled)
    """
    if not _is_path(source):
        return _only_record(program_records(source))
    path = existing(source)
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Name one file in it, or use load_all.")
    with reading(path):
        return with_mark_of_collection(replace(_only_record(records_in(path)), path=path))


def load_all(
    *paths: StrPath | Iterable[StrPath], collection: str | None = None, split: str | None = None
) -> "LazyRecords":
    """Finds the records in files and folders, and reads each only when it is asked for.

    Folders are searched at every depth, in the order of their names. A file that is reached twice
    counts once. A `.pb` file may hold many kernels, each of which is a record.

    Args:
        *paths: files, folders, or lists of them. The default is the folder that the environment
            variable `TPUGRAPHS_DATA` names.
        collection: keeps one collection, such as "layout:xla:default", or all that begin alike,
            such as "layout:xla".
        split: keeps only "train", "valid" or "test".

    Returns:
        A sequence of `Record`s. It can be indexed and sliced, and two of them add with `+`.

    Examples:
        >>> import tpugraphs as tg
        >>> records = tg.load_all("npz", collection="layout:xla", split="valid")  # doctest: +SKIP
        >>> ids = [record.id for record in records]  # doctest: +SKIP
    """
    roots: list[Path] = []
    for argument in paths or [default_root()]:
        if isinstance(argument, str | os.PathLike):
            roots.append(existing(argument))
        else:
            roots += map(existing, argument)
    items = [
        file._replace(number=number)
        for file in find_files(roots, collection, split)
        for number in range(_count_records(file.path))
    ]
    return LazyRecords(items, ", ".join(map(str, roots)))


@dataclass(frozen=True, repr=False)
class LazyRecords(Sequence[Record]):
    """A sequence that holds where its records are, so that walking it takes one file's memory.

    Attributes:
        items: where each record is, or the record itself if it came from no file.
        origin: what a message calls these records.
    """

    items: Sequence[RecordLocation | Record]
    origin: str

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyRecords": ...
    def __getitem__(self, index: int | slice) -> "Record | LazyRecords":
        if isinstance(index, slice):
            return replace(self, items=self.items[index])
        return _Reader().read(self.items[index])

    def __iter__(self) -> Iterator[Record]:
        return map(_Reader().read, self.items)

    def __add__(self, other: "Iterable[Record]") -> "LazyRecords":
        added = as_lazy(other)
        return LazyRecords([*self.items, *added.items], f"{self.origin}, {added.origin}")

    def __radd__(self, other: "Iterable[Record]") -> "LazyRecords":
        return as_lazy(other) + self

    def __repr__(self) -> str:
        return f"<{len(self)} records in {self.origin}>"


def as_lazy(records: RecordsLike) -> LazyRecords:
    """Returns one record or many as a `LazyRecords`. Paths and programs may stand for records."""
    if isinstance(records, LazyRecords):
        return records
    if isinstance(records, Record):
        return LazyRecords([records], records.id)
    if _is_path(records):
        return load_all(records)  # type: ignore[arg-type]
    is_several = isinstance(records, Iterable) and not isinstance(records, str | bytes)
    sources: Any = records if is_several else [records]
    items: list[RecordLocation | Record] = []
    for source in sources:
        if isinstance(source, Record):
            items.append(source)
        elif _is_path(source):
            items += load_all(source).items
        else:
            items.append(load(source))
    return LazyRecords(items, "the given records")


def each_record(records: LazyRecords, *, skip_bad: bool) -> Iterator[tuple[Record, int]]:
    """Yields each record with its index. With `skip_bad`, a bad file gives only a warning."""
    reader = _Reader()
    for index, item in enumerate(records.items):
        try:
            record = reader.read(item)
        except InputError as error:
            if skip_bad:
                warn(f"Skipped {error}")
                continue
            message = str(error)
            if len(records) > 1:
                message += " To go on without it, use --skip-bad (in Python, skip_bad=True)."
            raise InputError(message) from error.__cause__
        yield record, index


def ids_of(records: LazyRecords) -> list[str]:
    """Returns each record's id. Only the files that hold several records are read."""
    records_per_file = Counter(file.path for file in _files(records))
    reader = _Reader()
    ids = []
    for item in records.items:
        if isinstance(item, RecordLocation) and records_per_file[item.path] == 1:
            ids.append(record_id(item.path))
        else:
            ids.append(reader.read(item).id)
    return ids


def keeping(records: LazyRecords, wanted: Callable[[RecordLocation], bool]) -> LazyRecords:
    """Keeps the files that are `wanted`, and all the records that came from no file."""
    items = [item for item in records.items if isinstance(item, Record) or wanted(item)]
    return replace(records, items=items)


class _Reader:
    """Reads records, and parses a file of many kernels once if they are asked for in a row."""

    def __init__(self) -> None:
        self._last_path: Path | None = None
        self._last_records: list[PendingRecord] = []

    def read(self, item: RecordLocation | Record) -> Record:
        if isinstance(item, Record):
            return item
        with reading(item.path):
            if item.path != self._last_path:
                self._last_records = records_in(item.path)
                self._last_path = item.path
            make_record = self._last_records[item.number]
            return with_mark_of_collection(replace(make_record(), path=item.path))


def _is_path(source: object) -> bool:
    """Tells a path from a program, whose text has several lines and a brace."""
    if isinstance(source, str):
        return "\n" not in source.strip() or "{" not in source
    return isinstance(source, os.PathLike)


def _only_record(records: list[PendingRecord]) -> Record:
    if len(records) > 1:
        raise InputError(f"holds {len(records)} kernels. Use load_all to read them.")
    return records[0]()


def _count_records(path: Path) -> int:
    if path.suffix.lower() in (".npz", ".hlo", *PROGRAM_SUFFIXES):
        return 1
    try:
        return len(records_in(path))
    except (InputError, OSError):
        return 1  # The file's fault shows when it is read.


def of_kind(records: LazyRecords, kind: str | None) -> LazyRecords:
    """Keeps the collections of this kind, if a search found both layout and tile collections."""
    searched = [file for file in _files(records) if file.searched]
    collections = sorted({file.collection for file in searched if file.collection})
    kinds = {collection.partition(":")[0] for collection in collections}
    if len(kinds) < 2:
        return records
    if kind is None:
        raise InputError(
            f"{records.origin}: holds layout and tile collections, and one model ranks one kind. "
            f"Choose with --collection: {', '.join(collections)}."
        )

    def is_wanted(file: RecordLocation) -> bool:
        return not file.searched or not file.collection or file.collection.startswith(kind)

    return keeping(records, is_wanted)


def training_split(records: LazyRecords) -> tuple[LazyRecords, LazyRecords]:
    """Returns the records that may be trained on, and those that a search found under `valid/`."""
    training = keeping(records, lambda file: file.split not in _HELD_OUT_SPLITS)
    if len(records) > 0 and len(training) == 0:
        raise InputError(
            f"{records.origin}: no labelled graph to train on: it holds only valid/ and test/ "
            "files. Give a folder with train/ in it."
        )
    named = [file for file in _files(training) if file.collection and folder_of(file) == "valid"]
    if named:
        paths = [str(file.path) for file in named]
        warn(f"Training on validation files, since they were named: {first_few(paths)}.")
    validation = [file for file in _files(records) if file.split == "valid"]
    return training, replace(records, items=validation)


def evaluation_split(records: LazyRecords) -> LazyRecords:
    """Keeps only `valid/`, if a search found it beside other splits."""
    splits = {file.split for file in _files(records)} - {None}
    if "valid" not in splits or len(splits) == 1:
        return records
    _log.info("Evaluating valid/ only. Choose another split with --split.")
    return only_split(records, "valid")


def only_split(records: LazyRecords, split: str) -> LazyRecords:
    """Leaves out the files that a search found in the folders of other splits."""
    return keeping(records, lambda file: file.split in (None, split))


def _files(records: LazyRecords) -> list[RecordLocation]:
    return [item for item in records.items if isinstance(item, RecordLocation)]
