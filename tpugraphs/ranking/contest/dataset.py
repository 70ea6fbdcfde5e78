"""Finds the dataset's files by collection and split, and reads their sizes from their headers."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import NamedTuple

from tpugraphs.base.cache import key_of
from tpugraphs.base.errors import InputError, reading
from tpugraphs.data.finding import RecordLocation
from tpugraphs.data.loading import LazyRecords
from tpugraphs.data.record import COLLECTIONS, SPLITS
from tpugraphs.data.schema import NODE_FEATURES, TILE_FEATURES
from tpugraphs.data.zipped_arrays import Member, open_zip

_FLOAT_BYTES = 4
_CACHED_BYTES_PER_CONFIG = 24  # The cache has a config's runtime, normalizer and first occurrence.


class FileSize(NamedTuple):
    """What the headers of an `.npz` say.

    Attributes:
        work: a number that the time of a training step grows with. It counts a layout graph's
            configurable nodes, since pruning keeps only those and their neighbours, and all nodes
            of a tile kernel.
        configs: the number of configs.
        inflated_bytes: the size of its configs and nodes, once they are decompressed.
        cached_bytes: the size of the record in the cache, and in memory.
    """

    work: int
    configs: int
    inflated_bytes: int
    cached_bytes: int


@dataclass(frozen=True)
class Dataset:
    """The `.npz` files of the dataset, in its official folders.

    Attributes:
        records: all of the files.
        splits: the files of each collection and split, where there are any.
    """

    records: LazyRecords
    splits: dict[tuple[str, str], list[RecordLocation]]

    @classmethod
    def among(cls, records: LazyRecords) -> "Dataset":
        """Sorts the records into collections and splits. Any other file is passed over."""
        splits = defaultdict(list)
        for file in records.items:
            if not isinstance(file, RecordLocation) or file.path.suffix.lower() != ".npz":
                continue
            split = file.path.parent.name.lower()
            if file.collection and split in SPLITS:
                splits[file.collection, split].append(file)
        dataset = cls(records, dict(splits))
        if not dataset.collections_with("train"):
            raise InputError(
                f"{records.origin}: holds no training files of the dataset. Give the folder that "
                "`tpugraphs download` filled, with folders such as npz/layout/xla/default/train."
            )
        return dataset

    def collections_with(self, split: str) -> list[str]:
        """Returns the collections that have files of this split."""
        return [collection for collection in COLLECTIONS if (collection, split) in self.splits]

    def files(self, collection: str, split: str) -> list[RecordLocation]:
        """Returns the files of one collection and split, of which there may be none."""
        return self.splits.get((collection, split), [])

    def read(self, files: list[RecordLocation]) -> LazyRecords:
        """Returns the records of some files."""
        return replace(self.records, items=files)

    @property
    def training_checksum(self) -> str:
        """A checksum of the names and sizes of the training files, wherever they lie."""
        return key_of(
            *(
                (collection, file.path.name, file.path.stat().st_size)
                for collection in COLLECTIONS
                for file in self.files(collection, "train")
            )
        )


def size_of(path: Path) -> FileSize:
    """Reads the sizes of a layout or tile file, without decompressing its arrays."""
    with reading(path), open_zip(path) as archive:
        is_layout = "node_config_feat.npy" in archive.namelist()
        nodes = Member(archive, "node_feat").shape[:1]
        shape = Member(archive, "node_config_feat" if is_layout else "config_feat").shape
    configs = prod(shape[:1])
    node_bytes = prod(nodes) * NODE_FEATURES * _FLOAT_BYTES
    # The cache keeps a byte for each choice of a layout, and the whole row of a tile config.
    config_bytes = prod(shape[1:2]) if is_layout else TILE_FEATURES * _FLOAT_BYTES
    return FileSize(
        work=max(1, prod(shape[1:2] if is_layout else nodes)),
        configs=configs,
        inflated_bytes=node_bytes + prod(shape) * _FLOAT_BYTES,
        cached_bytes=node_bytes + configs * (config_bytes + _CACHED_BYTES_PER_CONFIG),
    )
