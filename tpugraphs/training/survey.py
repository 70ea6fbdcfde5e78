"""A first pass over the records, so that any fault shows before training starts."""

from typing import NamedTuple

import numpy as np

from tpugraphs.data.hlo.reading import Pending
from tpugraphs.data.ids import program_of
from tpugraphs.data.loading import LazyRecords, each_record
from tpugraphs.data.record import name_of
from tpugraphs.data.schema import Kind
from tpugraphs.errors import InputError, first_few, warn
from tpugraphs.progress import tracked
from tpugraphs.training.examples import Pool


class Surveyed(NamedTuple):
    """What is kept of a record that has an order to learn."""

    id: str
    name: str
    program: str
    kind: Kind
    extras: frozenset[str]
    read: Pending


def survey(
    records: LazyRecords,
    purpose: str,
    *,
    skip_bad: bool = False,
    required: bool = True,
    progress: bool = True,
) -> list[Surveyed]:
    """The rankable records, which must all be of one kind. Warns of the others."""
    kept: list[Surveyed] = []
    skipped, devices = [], set()
    walk = each_record(records, skip_bad=skip_bad)
    for record, read in tracked(walk, "Reading", progress, len(records)):
        name = name_of(record)
        if record.targets is None:
            skipped.append(f"{name} has no runtimes")
        elif len(np.unique(Pool(record).targets)) < 2:
            skipped.append(f"{name} has no two configs with different runtimes")
        elif kept and record.kind != kept[0].kind:
            raise InputError(
                f"{name} is a {record.kind} record, but {kept[0].name} is a {kept[0].kind} record. "
                "One model ranks one kind: give only those."
            )
        else:
            extras = frozenset(record.graph.extras)
            kept.append(Surveyed(record.id, name, program_of(record), record.kind, extras, read))
            devices.add(record.measured_by or "not stated (the dataset: TPU v3)")
    if required and not kept:
        raise InputError(
            f"{records._origin}: no labelled graph to {purpose} ({first_few(skipped)}). "
            "Give records with measured runtimes, such as a train/ folder."
        )
    if skipped:
        warn(f"Left out: {first_few(skipped)}.")
    if len(devices) > 1:
        warn(
            f"The records to {purpose} were measured by different devices: "
            f"{first_few(sorted(devices))}. What is fast on one may be slow on another, and the "
            "model cannot tell them apart."
        )
    return kept
