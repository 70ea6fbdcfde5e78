"""Taking the part of a dataset that a job is for, when the user named more than that."""

import logging

from tpugraphs.data.finding import Found, folder_of
from tpugraphs.data.loading import LazyRecords, keeping
from tpugraphs.errors import InputError, first_few, warn

_log = logging.getLogger(__name__)
_HELD_OUT = ("valid", "test")


def of_kind(records: LazyRecords, kind: str | None) -> LazyRecords:
    """Where a search found collections of both kinds, those of this kind."""
    collections = sorted({f.collection for f in _files(records) if f.collection and f.searched})
    if len({collection.partition(":")[0] for collection in collections}) < 2:
        return records
    if kind is None:
        raise InputError(
            f"{records._origin}: holds layout and tile collections, and one model ranks one kind. "
            f"Choose with --collection: {', '.join(collections)}."
        )
    return keeping(
        records, lambda f: not (f.collection and f.searched) or f.collection.startswith(kind), True
    )


def training_split(records: LazyRecords) -> tuple[LazyRecords, LazyRecords]:
    """What may be trained on, and what a search found under `valid/`."""
    training = keeping(records, lambda file: file.split not in _HELD_OUT, others=True)
    if len(training) == 0 < len(records):
        raise InputError(
            f"{records._origin}: no labelled graph to train on: it holds only valid/ and test/ "
            "files. Give a folder with train/ in it."
        )
    if named := [str(f.path) for f in _files(training) if f.collection and folder_of(f) == "valid"]:
        warn(f"Training on validation files, since they were named: {first_few(named)}.")
    return training, keeping(records, lambda file: file.split == "valid", others=False)


def evaluation_split(records: LazyRecords) -> LazyRecords:
    """Where a search found `valid/` beside other splits, only that."""
    splits = {file.split for file in _files(records)} - {None}
    if "valid" not in splits or len(splits) == 1:
        return records
    _log.info("Evaluating valid/ only. Choose another split with --split.")
    return only_split(records, "valid")


def only_split(records: LazyRecords, split: str) -> LazyRecords:
    """Where a search passed through split folders, only this one."""
    return keeping(records, lambda file: file.split in (None, split), others=True)


def _files(records: LazyRecords) -> list[Found]:
    return [item for item in records._items if isinstance(item, Found)]
