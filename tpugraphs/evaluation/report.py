"""A model's metrics on labelled records."""

from typing import Any

import numpy as np
import pandas as pd

from tpugraphs import metrics
from tpugraphs.cost_model import CostModel, require_same_kind
from tpugraphs.data.ids import program_of
from tpugraphs.data.loading import RecordsLike, each_record, origin_of
from tpugraphs.data.record import Record, name_of
from tpugraphs.errors import InputError, concerning, first_few, warn
from tpugraphs.progress import tracked

_TOP_KS = {"layout": (1, 10, 100), "tile": (1, 5, 10)}
_SLOWDOWN = "slowdown_"


def evaluate(model: CostModel, records: RecordsLike, *, progress: bool = False) -> pd.DataFrame:
    """A row per labelled graph. Unlabelled ones are left out, with a warning.

    The columns are `id`, `program`, `configs` (those with a runtime), `kendall_tau`, `opa`, and
    `slowdown_K` for K of 1, 10 and 100 (layout) or 1, 5 and 10 (tile). Tau and OPA are NaN where
    all runtimes are equal, so `.mean()` leaves such graphs out.
    """
    rows, unlabelled = [], []
    for record in tracked(each_record(records), "Evaluating", progress):
        with concerning(name_of(record)):
            require_same_kind(model, record.graph)
        if record.targets is None or np.isnan(record.targets).all():
            unlabelled.append(f"{name_of(record)} has no runtimes")
        else:
            rows.append(_row(model, record))
    if not rows:
        raise InputError(
            f"{origin_of(records)}: no labelled graph to evaluate on ({first_few(unlabelled)}). "
            "Give records with measured runtimes; unlabelled ones can only be ranked."
        )
    if unlabelled:
        warn(f"Left out: {first_few(unlabelled)}.")
    return pd.DataFrame(rows)


def metric_columns(table: pd.DataFrame) -> list[str]:
    return ["kendall_tau", "opa", *(name for name in table.columns if name.startswith(_SLOWDOWN))]


def as_json(row: "pd.Series[Any]") -> dict[str, Any]:
    """A row as the commands print it: slowdowns under one key, and null for NaN."""
    fields: dict[str, Any] = {}
    for name, value in row.to_dict().items():
        value = None if pd.isna(value) else value
        if str(name).startswith(_SLOWDOWN):
            fields.setdefault("slowdown", {})[str(name).removeprefix(_SLOWDOWN)] = value
        else:
            fields[str(name)] = value
    return fields


def _row(model: CostModel, record: Record) -> dict[str, Any]:
    scores, targets = model.predict(record.graph, record.configs), np.asarray(record.targets)
    return {
        "id": record.id,
        "program": program_of(record),
        "configs": int(np.isfinite(targets).sum()),
        "kendall_tau": metrics.kendall_tau(scores, targets),
        "opa": metrics.ordered_pair_accuracy(scores, targets),
        **{f"{_SLOWDOWN}{k}": metrics.slowdown(scores, targets, k) for k in _TOP_KS[record.kind]},
    }
