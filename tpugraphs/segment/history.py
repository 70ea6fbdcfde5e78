"""Chooses which segments get gradients in a training step, and stores segments' outputs.

In Graph Segment Training, a step encodes only a few *fresh* segments of a graph with gradients.
Each of the others is either dropped at random (stale embedding dropout), or counts as *stale*: it
adds its output without gradients. That output is read from a history table, if the recipe has one.
A step that trains on a graph is a *visit* to that graph.

A table with an entry for every graph, config and segment would stay almost empty. So a graph is
trained on the same sample of its configs, its *pool*, for several visits in a row. An *entry* of
the table holds one segment's outputs for all the configs of a pool.

An entry is stored with its mean over the pool subtracted. A ranking loss sees only differences
between configs, so a constant that a segment adds to all of them is free to drift in training.
Subtracting the mean keeps that drift out of comparisons.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.settings import Settings
from tpugraphs.segment.partition import Partitioner

# These are added to a seed, so that the two random draws are independent.
_ORDER_STREAM = 0
_DROPOUT_STREAM = 1


class SegmentSettings(Settings):
    """The `segments` section of a recipe. `configs/layout.toml` explains its keys."""

    when: Literal["auto", "always", "never"]
    nodes: int = Field(ge=1)
    partition: Partitioner
    per_step: int = Field(ge=1, le=4096)
    keep: float = Field(ge=0, le=1)
    keep_rises: bool
    history: bool
    pool_life: float = Field(ge=0, le=1)
    table_mib: float = Field(ge=0)
    head_tuning: float = Field(ge=0, lt=1)


class Draw(NamedTuple):
    """What one training step does with a graph's segments.

    Attributes:
        pool: the number of the pool. Visits with the same number use the same configs, so they can
            share table entries.
        lasts: whether the next visit has this pool too.
        fresh: the segments that are encoded with gradients.
        fresh_weight: how many times each fresh segment counts, to make up for the dropped ones.
        stale: the segments that count once, without gradients.
    """

    pool: int
    lasts: bool
    fresh: tuple[int, ...]
    fresh_weight: float
    stale: tuple[int, ...]


def draw(
    settings: SegmentSettings, segments: int, visit: int, visits: float, seed: Sequence[int]
) -> Draw:
    """Draws the fresh and the stale segments for one visit to a graph.

    A pool lasts for at most one pass over the segments, and in that time none is fresh twice. So a
    graph of one segment gets new configs at every visit. However many segments there are, an entry
    is computed once. It is then reused until its segment is fresh, or until the pool ends.

    Args:
        settings: the recipe's `segments` section.
        segments: how many segments the graph has.
        visit: how many visits to the graph came before this one.
        visits: how many visits the graph gets in the whole run.
        seed: the seed of the random draws, which must be the same for all visits to the graph.
    """
    fresh_count = min(settings.per_step, segments)
    uses_table = settings.history and settings.keep > 0
    pool_visits = 1
    if uses_table:
        pool_visits = min(_most_pool_visits(settings, visits), segments // fresh_count)
    pool, turn = divmod(visit, pool_visits)
    order = np.random.default_rng([*seed, _ORDER_STREAM, pool]).permutation(segments)
    fresh = order[turn * fresh_count : (turn + 1) * fresh_count]

    keep = settings.keep
    if uses_table and settings.keep_rises:
        # Entries go stale ever more slowly as the learning rate decays, and dropping them then only
        # adds noise. So the chance of keeping one rises to 1 over the first half of the run.
        keep += (1 - keep) * min(2 * visit / visits, 1)
    # A segment is dropped for all configs or for none. Otherwise their scores would differ by what
    # was dropped, and not only by the options that they take.
    is_stale = np.random.default_rng([*seed, _DROPOUT_STREAM, visit]).random(segments) < keep
    is_stale[fresh] = False
    return Draw(
        pool=pool,
        lasts=turn + 1 < pool_visits,
        fresh=tuple(fresh.tolist()),
        fresh_weight=keep + (1 - keep) * segments / fresh_count,
        stale=tuple(np.flatnonzero(is_stale).tolist()),
    )


def draw_for_head(settings: SegmentSettings, segments: int, visit: int, visits: float) -> Draw:
    """Returns the draw for a step that trains only the head, the network's last part.

    The head reads the combined outputs of the segments. No segment is fresh or dropped, so each
    counts once, as in inference.
    """
    pool_visits = _most_pool_visits(settings, visits)
    pool, turn = divmod(visit, pool_visits)
    return Draw(
        pool=pool,
        lasts=turn + 1 < pool_visits,
        fresh=(),
        fresh_weight=0.0,
        stale=tuple(range(segments)),
    )


def _most_pool_visits(settings: SegmentSettings, visits: float) -> int:
    """Returns how many visits a pool may last.

    That is a share of the run, because how wrong an entry is depends on how much of the run has
    passed since it was written.
    """
    return max(1, round(settings.pool_life * visits))


class PoolKey(NamedTuple):
    """Identifies a graph and a list of its configs.

    Attributes:
        stream: the list's position in its step. A step ranks several lists, each of which is some
            configs of one graph.
        graph: the number of the training record.
        pool: the number of the pool, from `Draw.pool`.
    """

    stream: int
    graph: int
    pool: int


class Entry(NamedTuple):
    """One segment's outputs for a pool's configs, which are to be summed with other segments'.

    Attributes:
        values: `[the pool's configs, outputs]`, with the mean over the configs subtracted.
        step: the step whose weights gave the values.
    """

    values: AnyArray
    step: int


class HistoryTable:
    """Holds an entry for each segment of each pool, up to a limit in bytes.

    An entry covers its whole pool or is absent, so the values of configs that are compared always
    come from the same weights. A full table takes no new entries, and evicts none. Graphs are
    visited in turn, so with eviction each entry would be pushed out before it was read again.

    Attributes:
        size: the bytes of all the entries' values.
    """

    def __init__(self, limit: float) -> None:
        """Makes an empty table that holds at most `limit` bytes."""
        self._limit_bytes = limit
        self._pools: dict[PoolKey, dict[int, Entry]] = {}
        self.size = 0

    def read(self, key: PoolKey, segment: int) -> Entry | None:
        """Returns the segment's entry for this pool, if there is one."""
        return self._pools.get(key, {}).get(segment)

    def write(self, key: PoolKey, segment: int, values: AnyArray, step: int) -> None:
        """Centres `[configs, outputs]` values, and stores them if there is room."""
        centred = values - values.mean(axis=0)
        self._put(key, segment, Entry(centred.astype(np.float32), step))

    def release(self, key: PoolKey) -> None:
        """Forgets all entries of a pool that has ended."""
        entries = self._pools.pop(key, {})
        self.size -= sum(entry.values.nbytes for entry in entries.values())

    def clear(self) -> None:
        """Forgets all entries."""
        self._pools = {}
        self.size = 0

    def arrays(self) -> dict[str, AnyArray]:
        """Returns the whole table as arrays, for a checkpoint. An empty table has none.

        "index" has a row for each entry: its pool's key, its segment, its step and its number of
        configs. "values" has the values of all entries, one after another.
        """
        index = []
        values = []
        for key, entries in self._pools.items():
            for segment, entry in entries.items():
                index.append((*key, segment, entry.step, len(entry.values)))
                values.append(entry.values)
        if not index:
            return {}
        return {"index": np.array(index), "values": np.concatenate(values)}

    def restore(self, arrays: Mapping[str, AnyArray]) -> None:
        """Replaces the table's contents with what `arrays` returned earlier."""
        self.clear()
        if not arrays:
            return
        first = 0
        for *key, segment, step, config_count in arrays["index"].tolist():
            # A view would keep the whole array alive until its last pool ends, so this is a copy.
            values = arrays["values"][first : first + config_count].copy()
            self._put(PoolKey(*key), segment, Entry(values, step))
            first += config_count

    def _put(self, key: PoolKey, segment: int, entry: Entry) -> None:
        is_new = self.read(key, segment) is None
        added_bytes = entry.values.nbytes if is_new else 0
        if self.size + added_bytes <= self._limit_bytes:
            self._pools.setdefault(key, {})[segment] = entry
            self.size += added_bytes
