"""The table of historical segment embeddings."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray


class PoolKey(NamedTuple):
    """Fixes a graph and a list of its configs."""

    lane: int
    graph: int
    pool: int


class Entry(NamedTuple):
    values: AnyArray  # [the pool's configs, outputs], centred on the pool.
    step: int  # Whose weights gave it.


class HistoryTable:
    """A segment's entry covers its whole pool, so that configs never differ by when they were seen.

    An entry is either whole or absent. A full table takes no new ones: graphs come round in turn,
    so evicting one to make room for another would only lose both.
    """

    def __init__(self, limit: float) -> None:
        """`limit` is in bytes."""
        self._limit = limit
        self._pools: dict[PoolKey, dict[int, Entry]] = {}
        self.size = 0

    def read(self, key: PoolKey, segment: int) -> Entry | None:
        return self._pools.get(key, {}).get(segment)

    def write(self, key: PoolKey, segment: int, values: AnyArray, step: int) -> None:
        entry = Entry((values - values.mean(axis=0)).astype(np.float32), step)
        self._put(key, segment, entry)

    def release(self, key: PoolKey) -> None:
        self.size -= sum(entry.values.nbytes for entry in self._pools.pop(key, {}).values())

    def clear(self) -> None:
        self._pools, self.size = {}, 0

    def arrays(self) -> dict[str, AnyArray]:
        """The whole table, for a checkpoint. An empty one has no arrays."""
        index, values = [], []
        for key, entries in self._pools.items():
            index += [(*key, segment, e.step, len(e.values)) for segment, e in entries.items()]
            values += [entry.values for entry in entries.values()]
        return {"index": np.array(index), "values": np.concatenate(values)} if index else {}

    def restore(self, arrays: Mapping[str, AnyArray]) -> None:
        self.clear()
        first = 0
        for *key, segment, step, configs in arrays["index"].tolist() if arrays else ():
            # A copy, since a view would keep the whole array alive until its last pool ends.
            values = arrays["values"][first : first + configs].copy()
            self._put(PoolKey(*key), segment, Entry(values, step))
            first += configs

    def _put(self, key: PoolKey, segment: int, entry: Entry) -> None:
        added = 0 if self.read(key, segment) else entry.values.nbytes
        if self.size + added <= self._limit:
            self._pools.setdefault(key, {})[segment] = entry
            self.size += added
