"""What a record is called, and which program it comes from."""

import os
import re
from pathlib import Path

from tpugraphs.data.record import Record

_COLLECTION = "tile:xla|layout:(?:xla|nlp):(?:default|random)"
_SPLITS = ("train", "valid", "test")
_IN_FOLDERS = re.compile(f":({_COLLECTION})(?::(?:{'|'.join(_SPLITS)}))?$")
_IN_ID = re.compile(f"^(?:{_COLLECTION}):")


def record_id(path: Path) -> str:
    """The Kaggle ID where the path tells the collection, else the stem.

    >>> record_id(Path("npz/layout/xla/default/train/resnet50.8x8.fp16.npz"))
    'layout:xla:default:resnet50.8x8.fp16'
    >>> record_id(Path("/data/resnet50.npz"))
    'resnet50'
    """
    # Links are not followed: the user's own folder names count, not a download cache's.
    folders = Path(os.path.normpath(path.absolute())).parent.parts
    collection = _IN_FOLDERS.search(":".join(folders))
    return f"{collection[1]}:{path.stem}" if collection else path.stem


def program_of(record: Record) -> str:
    """The stem, which collections share; for a tile kernel, up to its last underscore."""
    stem = _IN_ID.sub("", record.id)
    return (stem.rpartition("_")[0] or stem) if record.kind == "tile" else stem


def relative_path(record: Record) -> Path:
    """Where an `.npz` of the record belongs, so that it keeps its id and its split."""
    stem = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", _IN_ID.sub("", record.id))
    collection = _IN_ID.match(record.id)
    folders = collection[0].split(":") if collection else []
    if folders and record.path and record.path.parent.name in _SPLITS:
        folders.append(record.path.parent.name)
    return Path(*folders, f"{stem}.npz")
