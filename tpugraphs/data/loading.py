"""Finding files and reading them as records."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import overload

from tpugraphs.data.npz import read_npz
from tpugraphs.data.record import Record
from tpugraphs.errors import InputError, concerning
from tpugraphs.files import StrPath

RecordsLike = Record | StrPath | Iterable[Record | StrPath]


def load(path: StrPath) -> Record:
    """Reads a layout or tile `.npz` file."""
    path = _existing(path)
    with concerning(path):
        if path.is_dir():
            raise InputError("is a folder. Name one file in it, or use load_all.")
        try:
            return read_npz(path)
        except OSError as error:
            raise InputError(f"cannot be read ({error.strerror}).") from error


def load_all(*paths: StrPath | Iterable[StrPath]) -> Sequence[Record]:
    """The records in these files and folders, each read when it is asked for.

    Folders are searched at every depth, in the order of their names. A file that is reached twice
    counts once.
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
    return LazyRecords(list(files.values()), ", ".join(map(str, given)))


def each_record(records: RecordsLike) -> Iterator[Record]:
    """One record or many, with any paths among them read in turn."""
    for item in [records] if isinstance(records, Record | str | os.PathLike) else records:
        yield from [item] if isinstance(item, Record) else load_all(item)


def origin_of(records: RecordsLike) -> str:
    """What a message calls these records."""
    if isinstance(records, LazyRecords):
        return records.origin
    if isinstance(records, Record):
        return records.id
    return str(records) if isinstance(records, str | os.PathLike) else "the given records"


class LazyRecords(Sequence[Record]):
    """Holds paths only, so that a whole collection can be walked in the memory of one file."""

    def __init__(self, files: list[Path], origin: str) -> None:
        self._files = files
        self.origin = origin

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyRecords": ...
    def __getitem__(self, index: int | slice) -> "Record | LazyRecords":
        if isinstance(index, slice):
            return LazyRecords(self._files[index], self.origin)
        return load(self._files[index])

    def __iter__(self) -> Iterator[Record]:
        return map(load, self._files)

    def __repr__(self) -> str:
        return f"<{len(self)} records in {self.origin}>"


def _existing(path: StrPath) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    return path


def _files_in(folder: Path) -> list[Path]:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() == ".npz"
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not files:
        raise InputError(f"{folder}: holds no .npz file. Give a folder of TpuGraphs records.")
    return files
