"""Checks records before training starts, and keeps only a few of them in memory at once."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError, first_few, warn
from tpugraphs.base.progress import tracked
from tpugraphs.data.cache import SMALLEST_MAPPED_BYTES
from tpugraphs.data.configs import Configs, concatenate, first_occurrences, option_table
from tpugraphs.data.graph import Graph
from tpugraphs.data.hlo.reading import PendingRecord
from tpugraphs.data.loading import LazyRecords, each_record
from tpugraphs.data.record import Record, name_of, program_of, record_checksum
from tpugraphs.data.schema import Kind
from tpugraphs.gnn import hosts
from tpugraphs.ranking.features.search import Signs, count_decisions, distinct_sample, read_signs

_FAILURE_SLOWDOWN = 2  # A failed run counts as this many times slower than the slowest run.
_CONFIGS_TO_COUNT_DECISIONS = 512  # A choice that varies in none of so many teaches little.
_BYTES_PER_CONFIG = 40  # This roughly covers a config's times and its row number.
_BYTES_PER_RECORD = 10_000  # This roughly covers the Python objects around a record's arrays.


class ConfigList(NamedTuple):
    """Distinct configs of one graph, with what was measured for them."""

    graph: Graph
    configs: Configs
    targets: AnyArray  # [configs], in float64


class _Pool(NamedTuple):
    """A result of `MeasuredConfigs.pool`, with the arguments that gave it."""

    size: int
    seed: tuple[int, ...]
    configs: ConfigList
    uniform: float


class MeasuredConfigs:
    """A record's distinct, measured configs.

    Noise only ever slows a run, so of a repeated config the fastest run counts. The configs are
    held as row numbers, so those of a memory-mapped record are read only when they are drawn.

    Attributes:
        record: the labelled record.
        targets: `[configs]`, the times to learn from: the fastest of each distinct, measured
            config.
        size_bytes: roughly the memory that the record takes, with what is derived from its graph.
    """

    def __init__(self, record: Record) -> None:
        targets = record.targets
        assert targets is not None
        # The first occurrence of each config gets its fastest time, and all other rows stay NaN.
        fastest = np.full(len(targets), np.nan)
        np.fmin.at(fastest, first_occurrences(record.configs), targets)
        self._rows = np.flatnonzero(~np.isnan(fastest))
        self._signs_by_version: dict[int, Signs] = {}
        self._last_pool: _Pool | None = None
        self.record = record
        self.targets = fastest[self._rows]
        self.size_bytes = _estimated_bytes(record)

    @property
    def may_be_mapped(self) -> bool:
        """Whether the record is large enough to be mapped from its file in the cache."""
        return self.size_bytes >= SMALLEST_MAPPED_BYTES

    def signs(self, feature_version: int) -> Signs:
        """Returns the record's search signs.

        They are read from all of the record's configs, measured or not, as they are when a record
        is ranked.
        """
        if feature_version not in self._signs_by_version:
            sample = distinct_sample(self.record.configs)
            self._signs_by_version[feature_version] = read_signs(sample, feature_version)
        return self._signs_by_version[feature_version]

    def pool(self, count: int, seed: tuple[int, ...]) -> tuple[ConfigList, float]:
        """Returns a *pool*, and a random number from 0 to 1 that stays the same for that pool.

        A pool is a sample of configs that several training steps rank. The number decides whether
        those steps hide the search signs from the network.

        The last pool is kept, so that the batches which are prepared ahead of their steps share one
        copy of it.
        """
        pool = self._last_pool  # This is read only once, since other threads may replace it.
        if pool is None or (pool.size, pool.seed) != (count, seed):
            rng = np.random.default_rng(seed)
            configs = self.sample(count, rng)
            pool = _Pool(count, seed, configs, uniform=rng.random())
            self._last_pool = pool
        return pool.configs, pool.uniform

    def sample(self, count: int, rng: np.random.Generator) -> ConfigList:
        """Draws up to `count` configs, without replacement."""
        available = len(self._rows)
        picked = rng.choice(available, min(count, available), replace=False)
        configs = self.record.configs[self._rows[picked]]
        return ConfigList(self.record.graph, configs, self.targets[picked])


def _estimated_bytes(record: Record) -> int:
    configs = record.configs
    graph_bytes = 2 * record.graph.node_feat.nbytes  # What is derived from it takes as much again.
    config_bytes = configs.choices.nbytes + option_table(configs).rows.nbytes
    return graph_bytes + config_bytes + _BYTES_PER_CONFIG * len(configs) + _BYTES_PER_RECORD


def with_failures_last(read: PendingRecord) -> Record:
    """Reads a record, and gives each failed config a time that ranks it behind all that ran."""
    record = read()
    if record.failed is None or record.targets is None:
        return record
    failure_targets = np.full(len(record.failed), _FAILURE_SLOWDOWN * np.nanmax(record.targets))
    configs = concatenate(record.configs, record.failed)
    configs = configs.marked_as_search(record.configs.from_search)
    targets = np.concatenate([record.targets, failure_targets])
    return Record(record.id, record.graph, configs, targets, path=record.path)


class RecordCache:
    """A thread-safe cache that reads records as they are needed, and drops the least recently used.

    The largest record does not count towards the limit. It has to fit in memory anyway, and would
    otherwise be read and cut into segments again each time that another graph had been used.
    """

    def __init__(self, readers: Sequence[PendingRecord], limit_bytes: float) -> None:
        self._readers = readers
        self._limit_bytes = limit_bytes
        self._held: OrderedDict[int, MeasuredConfigs] = OrderedDict()
        self._held_bytes = 0
        self._mapped = 0
        self._lock = threading.Lock()
        # A record is read under a lock of its own, so that other threads can go on meanwhile.
        self._reading_locks = [threading.Lock() for _ in readers]
        # A large record is mapped from the cache, which keeps a file open.
        self._most_mapped = os.sysconf("SC_OPEN_MAX") // 3

    def __len__(self) -> int:
        return len(self._readers)

    def __getitem__(self, index: int) -> MeasuredConfigs:
        with self._reading_locks[index]:
            with self._lock:
                if index in self._held:
                    self._held.move_to_end(index)
                    return self._held[index]
            measured = MeasuredConfigs(self._readers[index]())
            with self._lock:
                self._held[index] = measured
                self._held_bytes += measured.size_bytes
                self._mapped += measured.may_be_mapped
                while self._is_over_limit():
                    self._drop_least_recent()
            return measured

    def _is_over_limit(self) -> bool:
        if self._mapped > self._most_mapped:
            return True
        if self._held_bytes <= self._limit_bytes:  # This saves the search for the largest.
            return False
        largest_bytes = max(measured.size_bytes for measured in self._held.values())
        return self._held_bytes - largest_bytes > self._limit_bytes

    def _drop_least_recent(self) -> None:
        _, dropped = self._held.popitem(last=False)
        self._held_bytes -= dropped.size_bytes
        self._mapped -= dropped.may_be_mapped


class RecordSummary(NamedTuple):
    """What stays in memory of a record that training can use.

    Attributes:
        id: the record's id.
        name: what a message calls the record.
        program: the program that it belongs to, by which cross-validation groups records.
        kind: "layout" or "tile".
        extras: the names of the optional arrays in its `Graph.extras`.
        measured_by: the device and software behind its runtimes.
        measured: the number of distinct configs that have a runtime.
        decisions: the number of independent choices that vary among its configs.
        checksum: the checksum of the whole record.
        graph_checksum: the checksum of its graph alone.
        read: reads the whole record again.
    """

    id: str
    name: str
    program: str
    kind: Kind
    extras: list[str]
    measured_by: str
    measured: int
    decisions: int
    checksum: str
    graph_checksum: str
    read: PendingRecord


def check_records(
    records: LazyRecords,
    purpose: str,
    *,
    skip_bad: bool = False,
    required: bool = True,
    progress: bool = True,
) -> list[RecordSummary]:
    """Returns a summary of each record that training can use, and warns of the others.

    A record can be used if it has two configs with different runtimes. Those records must be all
    layout or all tile. If training runs in several processes, each reads some of the records, and
    tells the others what it found.

    Args:
        records: the records to check.
        purpose: what they are for, in words for messages, such as "train on".
        skip_bad: whether to go on, with a warning, without files that cannot be read.
        required: whether it is an error if no record is of use.
        progress: whether to show a bar.
    """
    local_outcomes = hosts.together(lambda: _check_local_share(records, skip_bad, progress))
    summaries = []
    skip_reasons = []
    for index, outcome in hosts.gather(local_outcomes):
        if isinstance(outcome, str):
            skip_reasons.append(outcome)
        else:
            summaries.append(RecordSummary(**outcome, read=partial(records.__getitem__, index)))

    _require_one_kind(summaries)
    if required and not summaries:
        raise InputError(
            f"{records.origin}: no labelled graph to {purpose} ({first_few(skip_reasons)}). "
            "Give records with measured runtimes, such as a train/ folder."
        )
    if skip_reasons:
        warn(f"Left out: {first_few(skip_reasons)}.")
    devices = {summary.measured_by for summary in summaries}
    if len(devices) > 1:
        warn(
            f"The records to {purpose} were measured by different devices: "
            f"{first_few(sorted(devices))}. What is fast on one may be slow on another, and the "
            "model cannot tell them apart."
        )
    return summaries


def has_order_to_learn(record: Record) -> bool:
    """Says whether `check_records` would keep the record."""
    return not isinstance(_summary_or_reason(record), str)


def _require_one_kind(summaries: Sequence[RecordSummary]) -> None:
    for other in summaries[1:]:
        first = summaries[0]
        if other.kind != first.kind:
            raise InputError(
                f"{other.name} is a {other.kind} record, but {first.name} is a {first.kind} "
                "record. One model ranks one kind: give only those."
            )


def _check_local_share(
    records: LazyRecords, skip_bad: bool, progress: bool
) -> list[tuple[int, dict[str, Any] | str]]:
    """Returns the index and the `_summary_or_reason` of each record of this process's share."""
    share = hosts.local_share(len(records))
    readable = each_record(records[share.start : share.stop], skip_bad=skip_bad)
    return [
        (share[index], _summary_or_reason(record))
        for record, index in tracked(readable, "Reading", progress, len(share))
    ]


def _summary_or_reason(record: Record) -> dict[str, Any] | str:
    """Returns the fields of `RecordSummary` as JSON values, or why the record is of no use."""
    name = name_of(record)
    if record.targets is None:
        return f"{name} has no runtimes"
    measured = MeasuredConfigs(record)
    targets = measured.targets
    if len(np.unique(targets)) < 2:
        return f"{name} has no two configs with different runtimes"
    sample = measured.sample(_CONFIGS_TO_COUNT_DECISIONS, np.random.default_rng(0))
    return {
        "id": record.id,
        "name": name,
        "program": program_of(record),
        "kind": record.kind,
        "extras": list(record.graph.extras),
        "measured_by": record.measured_by or "not stated (the dataset: TPU v3)",
        "measured": len(targets),
        "decisions": count_decisions(sample.configs),
        "checksum": record_checksum(record),
        "graph_checksum": record.graph.checksum,
    }
