"""Records as training sees them: distinct, measured configs."""

from typing import NamedTuple

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import Configs, merge_repeats
from tpugraphs.data.graph import Graph
from tpugraphs.data.loading import RecordsLike, each_record, origin_of
from tpugraphs.data.record import Record, name_of
from tpugraphs.errors import InputError, first_few, warn


class Example(NamedTuple):
    id: str
    graph: Graph
    configs: Configs
    targets: AnyArray  # [configs], in float64


def rankable_records(records: RecordsLike, purpose: str) -> list[Record]:
    """Those with an order to learn, which must all be of one kind. Warns of the others."""
    kept: list[Record] = []
    skipped = []
    for record in each_record(records):
        if record.targets is None:
            skipped.append(f"{name_of(record)} has no runtimes")
        elif len(np.unique(to_example(record).targets)) < 2:
            skipped.append(f"{name_of(record)} has no two configs with different runtimes")
        elif kept and record.kind != kept[0].kind:
            raise InputError(
                f"{name_of(record)} is a {record.kind} record, but {name_of(kept[0])} is a "
                f"{kept[0].kind} record. One model ranks one kind: give only those."
            )
        else:
            kept.append(record)
    if not kept:
        raise InputError(
            f"{origin_of(records)}: no labelled graph to {purpose} ({first_few(skipped)}). "
            "Give records with measured runtimes, such as a train/ folder."
        )
    if skipped:
        warn(f"Left out: {first_few(skipped)}.")
    devices = sorted({record.measured_by or "not stated (the dataset: TPU v3)" for record in kept})
    if len(devices) > 1:
        warn(
            f"The records to {purpose} were measured by different devices: {first_few(devices)}. "
            "What is fast on one may be slow on another, and the model cannot tell them apart."
        )
    return kept


def to_example(record: Record) -> Example:
    """Merges repeated configs. Noise only ever slows a run, so the fastest repeat counts."""
    targets = record.targets
    assert targets is not None
    measured = ~np.isnan(targets)
    distinct, inverse = merge_repeats(record.configs[measured])
    fastest = np.full(len(distinct), np.inf)
    np.minimum.at(fastest, inverse, targets[measured])
    return Example(record.id, record.graph, distinct, fastest)


def sample(example: Example, count: int, rng: np.random.Generator) -> Example:
    """Up to `count` of the example's configs, without repeats."""
    picked = rng.choice(len(example.configs), min(count, len(example.configs)), replace=False)
    return example._replace(configs=example.configs[picked], targets=example.targets[picked])
