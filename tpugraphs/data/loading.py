"""Finding files and reading them as records."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, overload

from tpugraphs.data.formats import SUFFIXES, records_in
from tpugraphs.data.hlo.reading import Pending, program_records, text_records
from tpugraphs.data.record import Record
from tpugraphs.errors import InputError, concerning
from tpugraphs.files import StrPath

RecordsLike = Record | StrPath | Iterable[Record | StrPath]


def load(source: StrPath | Any) -> Record:
    """Reads one record.

    Args:
        source: the path of an `.npz`, a `.pb` or an HLO text file; or a program in memory: a
            lowered JAX function, an `HloModuleProto` or its bytes, or HLO text. A program has no
            configs of its own, so it is given a fixed sample of its legal layouts.
    """
    if _is_path(source):
        path = _existing(source)
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name one file in it, or use load_all.")
        with _reading(path):
            return replace(_only(records_in(path)), path=path)
    return _only(text_records(source, None) if isinstance(source, str) else program_records(source))


def load_all(*paths: StrPath | Iterable[StrPath]) -> Sequence[Record]:
    """The records in these files and folders, each read when it is asked for.

    Folders are searched at every depth, in the order of their names. A file that is reached twice
    counts once. A `.pb` file may hold many kernels.
    """
    given = [
        _existing(path)
        for group in paths
        for path in ([group] if isinstance(group, str | os.PathLike) else group)
    ]
    files: dict[Path, Path] = {}
    for path in given:
        for file in _files_in(path) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    places = [(file, index) for file in files.values() for index in range(_count(file))]
    return LazyRecords(places, ", ".join(map(str, given)))


def each_record(records: RecordsLike) -> Iterator[Record]:
    """One record or many, with any paths and programs among them read in turn."""
    many = isinstance(records, Iterable) and not isinstance(records, str | bytes)
    items: Any = records if many else [records]
    for item in items:
        if isinstance(item, Record):
            yield item
        else:
            yield from load_all(item) if _is_path(item) else [load(item)]


def origin_of(records: RecordsLike) -> str:
    """What a message calls these records."""
    if isinstance(records, LazyRecords):
        return records.origin
    if isinstance(records, Record):
        return records.id
    return str(records) if _is_path(records) else "the given records"


class LazyRecords(Sequence[Record]):
    """Holds paths only, so that a whole collection can be walked in the memory of one file."""

    def __init__(self, places: list[tuple[Path, int]], origin: str) -> None:
        self._places = places
        self.origin = origin

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyRecords": ...
    def __getitem__(self, index: int | slice) -> "Record | LazyRecords":
        if isinstance(index, slice):
            return LazyRecords(self._places[index], self.origin)
        return next(iter(LazyRecords([self._places[index]], self.origin)))

    def __iter__(self) -> Iterator[Record]:
        for path, places in groupby(self._places, key=lambda place: place[0]):
            with _reading(path):
                pending = records_in(path)
                for _, index in places:
                    yield replace(pending[index](), path=path)

    def __repr__(self) -> str:
        return f"<{len(self)} records in {self.origin}>"


def _is_path(source: object) -> bool:
    if isinstance(source, str):
        return "\n" not in source.strip() or "{" not in source
    return isinstance(source, os.PathLike)


def _only(records: list[Pending]) -> Record:
    if len(records) > 1:
        raise InputError(f"holds {len(records)} kernels. Use load_all to read them.")
    return records[0]()


def _count(path: Path) -> int:
    if path.suffix.lower() in (".npz", ".hlo", ".txt"):
        return 1
    with _reading(path):
        return len(records_in(path))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with concerning(path):
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot be read ({error.strerror}).") from error


def _existing(path: StrPath) -> Path:
    path = Path(path).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises for a name that is too long.
        raise InputError(f"{path}: no such file or folder. Check the path.")
    return path


def _files_in(folder: Path) -> list[Path]:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not files:
        raise InputError(
            f"{folder}: holds no .npz file, nor any .pb or .hlo. Give a folder of records."
        )
    # The dataset's `pb/` mirrors its `npz/`, and a converted file may lie beside its source.
    converted = {_twin_key(path) for path in files if path.suffix.lower() == ".npz"}
    return [p for p in files if p.suffix.lower() == ".npz" or _twin_key(p) not in converted]


def _twin_key(path: Path) -> tuple[str, ...]:
    return (*("npz" if part == "pb" else part for part in path.parent.parts), path.stem)
