"""Finds the files that a path stands for: a file, a split, a collection or a whole dataset."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tpugraphs.base.errors import InputError, first_few
from tpugraphs.base.files import StrPath, absolute
from tpugraphs.data.formats import PROGRAM_SUFFIXES, holds_program
from tpugraphs.data.record import SPLITS, collection_at, collections_named

_RECORD_SUFFIXES = (".npz", ".pb", ".hlo")  # A search takes these without looking inside.
_PACKED_SUFFIXES = (".tar", ".tgz", ".zip", ".gz", ".bz2", ".xz", ".zst")
_DUMP_SUFFIXES = (".txt", ".pb", ".mlir")
# This is how `--xla_dump_to` names the files of one module. Old versions put a time first.
_DUMP_NAME = re.compile(r"(?P<module>(?:\d+\.)?module_\d+)\..*")


class RecordLocation(NamedTuple):
    """Where a record is: a file, and later one of the records in that file.

    Attributes:
        path: the file.
        collection: the collection that the file's folders name, or None.
        split: the split folder that the search passed through. It is None if the user named that
            folder or the file, and so chose it knowingly.
        searched: whether the file was found in a folder, and not named itself.
        number: the record's position in the file.
    """

    path: Path
    collection: str | None
    split: str | None = None
    searched: bool = False
    number: int = 0


def existing(path: StrPath) -> Path:
    """Returns the path with `~` expanded, and raises an `InputError` if nothing is there."""
    path = Path(path).expanduser()
    if not os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises for a name that is too long.
        raise InputError(f"{path}: no such file or folder. Check the path.")
    return path


def default_root() -> Path:
    """Returns the dataset's folder, which `TPUGRAPHS_DATA` names."""
    root = os.environ.get("TPUGRAPHS_DATA")
    if root:
        return Path(root).expanduser()
    raise InputError("no path was given. Give one, or set TPUGRAPHS_DATA to the dataset's folder.")


def find_files(
    paths: Sequence[Path], collection: str | None, split: str | None
) -> list[RecordLocation]:
    """Returns the files that these paths stand for, in order, and each once.

    With a `collection` or a `split`, only the files in it are returned.
    """
    files = _distinct_files(paths)
    origin = ", ".join(map(str, paths))
    if collection is not None:
        files = _in_collection(files, collection, origin)
    if split is not None:
        files = _in_split(files, split, origin)
    return files


def _distinct_files(paths: Sequence[Path]) -> list[RecordLocation]:
    by_real_path: dict[str, RecordLocation] = {}
    for path in paths:
        files = _search(path) if path.is_dir() else [RecordLocation(path, collection_at(path))]
        for file in files:
            real_path = os.path.realpath(file.path)
            earlier = by_real_path.get(real_path)
            # A file that the user chose knowingly counts as such, even if a search also reached it.
            if earlier is None or (earlier.split and not file.split):
                by_real_path[real_path] = file
    return list(by_real_path.values())


def _in_collection(
    files: Sequence[RecordLocation], collection: str, origin: str
) -> list[RecordLocation]:
    wanted = collections_named(collection)
    kept = [file for file in files if file.collection in wanted]
    if not kept:
        present = sorted({file.collection for file in files if file.collection})
        others = ", ".join(present) or "none"
        raise InputError(f"{origin}: holds no {collection} files. Its collections: {others}.")
    return kept


def _in_split(files: Sequence[RecordLocation], split: str, origin: str) -> list[RecordLocation]:
    if split not in SPLITS:
        raise InputError(f"{split}: no such split. Give one of: {', '.join(SPLITS)}.")
    kept = [file for file in files if (file.split or folder_of(file)) == split]
    if not kept:
        raise InputError(f"{origin}: holds no {split}/ files. Give another split or folder.")
    # Naming the split is choosing it knowingly.
    return [file._replace(split=None) for file in kept]


def folder_of(file: RecordLocation) -> str:
    """Returns the name of the file's folder, in lower case."""
    return absolute(file.path).parent.name.lower()


def files_under(folder: Path) -> list[Path]:
    """Returns the files at every depth below a folder, sorted, and without hidden ones."""
    return sorted(_walk(folder, set()))


def dumped_modules(paths: Sequence[Path]) -> list[list[Path]]:
    """Groups by module the files that `--xla_dump_to` wrote. A module has one for each stage."""
    stages_by_module = defaultdict(list)
    for path in paths:
        # A `module.mlir` has a folder to itself, and the folder bears the module's name.
        named = path.parent if path.name == "module.mlir" else path
        match = _DUMP_NAME.fullmatch(named.name)
        if match and path.suffix in _DUMP_SUFFIXES:
            stages_by_module[named.parent, match["module"]].append(path)
    return list(stages_by_module.values())


def _search(folder: Path) -> list[RecordLocation]:
    """Returns the records and programs below a folder. An `.npz` stands for its `.pb` too."""
    paths = files_under(folder)
    has_npz_tree = any((folder / name).is_dir() for name in ("npz", "NPZ"))
    readable = [path for path in _one_per_dumped_module(paths) if is_readable(path)]
    files = []
    for path in sorted(readable):
        subfolders = path.relative_to(folder).parts[:-1]
        collection = collection_at(path)
        # Beside a dataset's `npz/`, only what mirrors its collections belongs to it.
        is_in_pb_tree = subfolders[:1] in [("pb",), ("PB",)]
        if has_npz_tree and is_in_pb_tree and collection is None:
            continue
        files.append(RecordLocation(path, collection, _innermost_split(subfolders), searched=True))
    if not files:
        raise _nothing_found(folder, paths)
    converted = {_twin_key(file) for file in files if _is_npz(file)}
    return [file for file in files if _is_npz(file) or _twin_key(file) not in converted]


def _innermost_split(subfolders: Sequence[str]) -> str | None:
    for name in reversed(subfolders):
        if name.lower() in SPLITS:
            return name.lower()
    return None


def _nothing_found(folder: Path, paths: Sequence[Path]) -> InputError:
    packed = [path.name for path in paths if path.suffix.lower() in _PACKED_SUFFIXES]
    if packed:
        return InputError(
            f"{folder}: holds only files that are still packed: {first_few(packed)}. Unpack them."
        )
    return InputError(
        f"{folder}: holds no .npz file, nor any .pb, HLO or StableHLO. Give a folder of "
        "records or programs."
    )


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yields files at every depth, but not hidden ones or those that macOS adds to an archive.

    Links to folders are followed, but no folder is visited twice.
    """
    real_folder = folder.resolve()
    if real_folder in visited:
        return
    visited.add(real_folder)
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}).") from error
    for child in children:
        if child.name.startswith(".") or child.name == "__MACOSX":
            continue
        if child.is_dir():
            yield from _walk(child, visited)
        else:
            yield child


def is_readable(path: Path) -> bool:
    """Says whether a file looks like a record or a program."""
    suffix = path.suffix.lower()
    return suffix in _RECORD_SUFFIXES or (suffix in PROGRAM_SUFFIXES and holds_program(path))


def _one_per_dumped_module(paths: Sequence[Path]) -> list[Path]:
    """Returns the paths, with only one stage of each module that XLA has dumped."""
    modules = dumped_modules(paths)
    dumped = {path for stages in modules for path in stages}
    kept = [path for path in paths if path not in dumped]
    for stages in modules:
        for path in sorted(stages, key=_stage_preference):
            if is_readable(path):
                kept.append(path)
                break
    return kept


def _stage_preference(path: Path) -> tuple[bool, bool]:
    """Prefers the stage before optimisation, where layouts are still open, and HLO to MLIR."""
    return ".before_optimizations." not in path.name, path.suffix == ".mlir"


def _is_npz(file: RecordLocation) -> bool:
    return file.path.suffix.lower() == ".npz"


def _twin_key(file: RecordLocation) -> tuple[object, ...]:
    """Returns a key that an `.npz` shares with the file that it was converted from."""
    if file.collection:
        return file.collection, folder_of(file), file.path.stem
    return file.path.parent, file.path.stem
