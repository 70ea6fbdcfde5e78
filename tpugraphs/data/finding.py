"""Which files a path stands for: a file, a split, a collection or a whole dataset."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tpugraphs.data.ids import SPLITS, collection_at, collections_named
from tpugraphs.errors import InputError
from tpugraphs.files import StrPath, absolute

_SUFFIXES = (".npz", ".pb", ".hlo")


class Found(NamedTuple):
    """A file, or later one of the records in it.

    Attributes:
        split: the split folder that the search passed through. None if the user named that folder
            or the file, and so chose it knowingly.
        searched: whether it was found in a folder, and not named itself.
    """

    path: Path
    collection: str | None
    split: str | None = None
    searched: bool = False
    number: int = 0


def existing(path: StrPath) -> Path:
    path = Path(path).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises for a name that is too long.
        raise InputError(f"{path}: no such file or folder. Check the path.")
    return path


def default_root() -> Path:
    if root := os.environ.get("TPUGRAPHS_DATA"):
        return Path(root).expanduser()
    raise InputError("no path was given. Give one, or set TPUGRAPHS_DATA to the dataset's folder.")


def find_files(paths: Sequence[Path], collection: str | None, split: str | None) -> list[Found]:
    """In order, and each once. With a `collection` or a `split`, only the files in it."""
    files: dict[Path, Found] = {}
    for path in paths:
        for file in _search(path) if path.is_dir() else [Found(path, collection_at(path))]:
            if files.setdefault(key := file.path.resolve(), file).split and not file.split:
                files[key] = file
    found = list(files.values())
    origin = ", ".join(map(str, paths))
    if collection is not None:
        wanted, present = collections_named(collection), {file.collection for file in found}
        if not (found := [file for file in found if file.collection in wanted]):
            others = ", ".join(sorted(filter(None, present))) or "none"
            raise InputError(f"{origin}: holds no {collection} files. Its collections: {others}.")
    if split is not None:
        if split not in SPLITS:
            raise InputError(f"{split}: no such split. Give one of: {', '.join(SPLITS)}.")
        found = [f._replace(split=None) for f in found if (f.split or folder_of(f)) == split]
        if not found:
            raise InputError(f"{origin}: holds no {split}/ files. Give another split or folder.")
    return found


def folder_of(file: Found) -> str:
    return absolute(file.path).parent.name


def _search(folder: Path) -> list[Found]:
    files = []
    for path in sorted(_walk(folder, set())):
        below = path.relative_to(folder).parts[:-1]
        collection = collection_at(path)
        # Beside a dataset's `npz/`, only what mirrors its collections belongs to it.
        if below[:1] == ("pb",) and collection is None and (folder / "npz").is_dir():
            continue
        split = next((part.lower() for part in below[::-1] if part.lower() in SPLITS), None)
        files.append(Found(path, collection, split, searched=True))
    if not files:
        raise InputError(
            f"{folder}: holds no .npz file, nor any .pb or .hlo. Give a folder of records."
        )
    converted = {_twin_key(file) for file in files if _is_npz(file)}
    return [file for file in files if _is_npz(file) or _twin_key(file) not in converted]


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links to folders, once each, and passes over what systems leave behind."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}).") from error
    for child in children:
        if child.name.startswith(".") or child.name == "__MACOSX":
            continue
        if child.is_dir():
            yield from _walk(child, visited)
        elif child.suffix.lower() in _SUFFIXES:
            yield child


def _is_npz(file: Found) -> bool:
    return file.path.suffix.lower() == ".npz"


def _twin_key(file: Found) -> tuple[object, ...]:
    folder = (file.collection, folder_of(file)) if file.collection else file.path.parent
    return folder, file.path.stem
