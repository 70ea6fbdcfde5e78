"""A first pass over the records, so that any fault shows before training starts."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpugraphs.data.checksums import graph_checksum, record_checksum
from tpugraphs.data.hlo.reading import Pending
from tpugraphs.data.ids import program_of
from tpugraphs.data.loading import LazyRecords, each_record
from tpugraphs.data.record import Record, name_of
from tpugraphs.data.schema import Kind
from tpugraphs.errors import InputError, first_few, warn
from tpugraphs.progress import tracked
from tpugraphs.training import processes
from tpugraphs.training.examples import Measured


class Surveyed(NamedTuple):
    """What is kept of a record that has an order to learn."""

    id: str
    name: str
    program: str
    kind: Kind
    extras: list[str]
    measured_by: str
    measured: int  # Distinct configs with a runtime.
    checksum: str
    graph_checksum: str
    read: Pending


def survey(
    records: LazyRecords,
    purpose: str,
    *,
    skip_bad: bool = False,
    required: bool = True,
    progress: bool = True,
) -> list[Surveyed]:
    """The rankable records, which must all be of one kind. Warns of the others.

    Each process reads its own share, and tells the others what it found.
    """
    found = processes.gather(processes.together(lambda: _own_facts(records, skip_bad, progress)))
    skipped = [facts for _, facts in found if isinstance(facts, str)]
    kept = [
        Surveyed(**facts, read=partial(records.__getitem__, index))
        for index, facts in found
        if isinstance(facts, dict)
    ]
    if other := next((record for record in kept if record.kind != kept[0].kind), None):
        raise InputError(
            f"{other.name} is a {other.kind} record, but {kept[0].name} is a {kept[0].kind} "
            "record. One model ranks one kind: give only those."
        )
    if required and not kept:
        raise InputError(
            f"{records._origin}: no labelled graph to {purpose} ({first_few(skipped)}). "
            "Give records with measured runtimes, such as a train/ folder."
        )
    if skipped:
        warn(f"Left out: {first_few(skipped)}.")
    if len(devices := {record.measured_by for record in kept}) > 1:
        warn(
            f"The records to {purpose} were measured by different devices: "
            f"{first_few(sorted(devices))}. What is fast on one may be slow on another, and the "
            "model cannot tell them apart."
        )
    return kept


def _own_facts(records: LazyRecords, skip_bad: bool, progress: bool) -> list[Any]:
    share = processes.own_share(len(records))
    walk = each_record(records[share.start : share.stop], skip_bad=skip_bad)
    return [
        [share[index], _facts(record)]
        for record, index in tracked(walk, "Reading", progress, len(share))
    ]


def _facts(record: Record) -> dict[str, Any] | str:
    """The fields of `Surveyed`, or why the record is of no use."""
    name = name_of(record)
    if record.targets is None:
        return f"{name} has no runtimes"
    targets = Measured(record).targets
    if len(np.unique(targets)) < 2:
        return f"{name} has no two configs with different runtimes"
    return {
        "id": record.id,
        "name": name,
        "program": program_of(record),
        "kind": record.kind,
        "extras": list(record.graph.extras),
        "measured_by": record.measured_by or "not stated (the dataset: TPU v3)",
        "measured": len(targets),
        "checksum": record_checksum(record),
        "graph_checksum": graph_checksum(record.graph),
    }
