"""Ranking a dataset's test files into a Kaggle submission, and scoring one as the contest does."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from tpugraphs import metrics
from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.cache import Cache, key_of
from tpugraphs.base.errors import InputError, concerning, first_few, warn
from tpugraphs.base.files import (
    StrPath,
    require_free,
    write_atomically,
)
from tpugraphs.base.progress import tracked
from tpugraphs.data.finding import Found, folder_of
from tpugraphs.data.loading import RecordsLike, as_lazy, only_split
from tpugraphs.data.record import (
    Record,
    collections_named,
    name_of,
    record_checksum,
    split_id,
)
from tpugraphs.ranking.evaluation.submission import (
    TILE_PICKS,
    RecordIndex,
    Row,
    read_submission,
    refuse,
    submission_bytes,
)
from tpugraphs.ranking.models.model import CostModel, pretrained_name_of, weights_checksum
from tpugraphs.ranking.models.predictor import Predictor, checked_scores, kind_of

_OR_FILL = "or accept made-up orders with --fill-missing (in Python, fill_missing=True)"
# The contest's sample lists 1,000 configs in every layout row, though some files hold one more.
_SAMPLE_ROW, _LONGER_FILE = 1000, 1001


def submit(
    data: RecordsLike,
    out: StrPath,
    models: Predictor | Mapping[str, Predictor] | None = None,
    *,
    sample: StrPath | None = None,
    fill_missing: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Writes a Kaggle CSV. With `CostModel`s, a call that was interrupted resumes.

    Args:
        data: records, files or folders. Of a folder with several splits, `test/` is taken.
        out: the CSV file.
        models: any `Predictor`, or one for each collection, or for the start of several, such as
            "tile" or "layout:nlp". The longest match counts. The others fall back on the
            pretrained models.
        sample: a submission whose rows are to be followed. By default, there is one per record.
        fill_missing: whether a row without a record may keep the sample's made-up order.
        overwrite: whether `out` may be replaced.
        progress: whether to show a bar in terminals and notebooks.

    Returns:
        Each row's `id` and `collection`, and whether it was `filled` with a made-up order.
    """
    require_free(out := Path(out).expanduser(), overwrite=overwrite)
    index = RecordIndex(only_split(as_lazy(data), "test"))
    given = {} if sample is None else _sample_orders(Path(sample).expanduser(), index)
    table = _rows(list(given) or index.ids, index)
    rankers = _models_for(set(table.collection[table.place >= 0]), {} if models is None else models)
    table["filled"] = table.place < 0
    if not fill_missing:
        _refuse_gaps(table, index.records.origin)

    orders, finished = {}, Cache(out.absolute().with_name(f".{out.name}.rows"))
    rows = list(zip(table.id, table.collection, table.place, strict=True))
    for name, collection, place in tracked(rows, "Ranking", progress):
        if place < 0:
            orders[name] = given[name]
        else:
            orders[name] = _order(index.records[place], rankers[collection], finished)
    write_atomically(out, submission_bytes(orders.items()))
    finished.remove()
    if filled := list(table.id[table.filled]):
        warn(f"{len(filled):,} rows have a made-up order: {first_few(filled)}.")
    return table.drop(columns="place")


def _sample_orders(sample: Path, index: RecordIndex) -> dict[str, AnyArray]:
    orders = {row.id: row.order for row in read_submission(sample)}
    wanted = set(map(index.find, orders))
    if unused := [name for place, name in enumerate(index.ids) if place not in wanted]:
        warn(f"Left out, since {sample} has no row for them: {first_few(unused)}.")
    return orders


def _rows(names: list[str], index: RecordIndex) -> pd.DataFrame:
    """`place` is the record's, or -1."""
    origin, collections = index.records.origin, [split_id(name.lower())[0] for name in names]
    if not names:
        raise InputError(f"{origin}: holds no test/ files. Choose another split with --split.")
    if unplaced := [name for name, found in zip(names, collections, strict=True) if not found]:
        raise InputError(
            f"{origin}: a row's ID names its collection, which is unknown for "
            f"{first_few(unplaced)}. Keep the dataset's folders, such as layout/xla/default/test."
        )
    places = [-1 if place is None else place for place in map(index.find, names)]
    return pd.DataFrame({"id": names, "collection": collections, "place": places})


def _models_for(
    needed: set[str], given: Predictor | Mapping[str, Predictor]
) -> dict[str, Predictor]:
    if not isinstance(given, Mapping):
        given = dict.fromkeys([kind] if (kind := kind_of(given)) else ["layout", "tile"], given)
    models = {}
    for name in sorted(given, key=len):
        for collection in collections_named(name):
            if not collection.startswith(kind := kind_of(given[name]) or ""):
                raise InputError(f"a {kind} model cannot rank {collection}.")
            models[collection] = given[name]
    for collection in sorted(needed - set(models)):
        models[collection] = CostModel.pretrained(pretrained_name_of(collection))
    return models


def _refuse_gaps(table: pd.DataFrame, origin: str) -> None:
    if len(absent := table[table.place < 0]):
        counts = ", ".join(f"{n} of {name}" for name, n in Counter(absent.collection).items())
        raise InputError(
            f"{origin}: the files of {len(absent):,} of the sample's rows are missing ({counts}): "
            f"{first_few(list(absent.id), 20)}. Add them, {_OR_FILL}."
        )


def _order(record: Record, model: Predictor, finished: Cache) -> AnyArray:
    """A finished row is reused only for the same weights and the same record."""

    def ranked() -> AnyArray:
        order = checked_scores(model, record.graph, record.configs).argsort(kind="stable")
        return order[: TILE_PICKS if record.kind == "tile" else None]

    with concerning(name_of(record)):
        if len(record.configs) == 0:
            raise InputError("holds no configs to rank. Use the dataset's .npz files.")
        if not isinstance(model, CostModel):  # Nothing tells whether it has changed.
            return ranked()
        return finished.integers(key_of(weights_checksum(model), record_checksum(record)), ranked)


def score(
    submission: StrPath, data: RecordsLike | None = None, *, progress: bool = False
) -> pd.DataFrame:
    """Checks a Kaggle CSV, and returns its rows' `id`, `collection` and `score`.

    A layout row scores Kendall's tau, and a tile row 1 less the slowdown of its first five configs.
    The score is NaN where there are no runtimes to compare. The contest's total is
    `table.groupby("collection").score.mean().mean()`.

    Args:
        submission: the CSV file.
        data: the records, files or folders that it ranks. Without them, only the form is checked.
        progress: whether to show a bar in terminals and notebooks.

    Raises:
        InputError: with the faulty lines, if the submission is not valid.
    """
    path = Path(submission).expanduser()
    rows = read_submission(path)
    if long := [row.label for row in rows if row.listed > len(row.order)]:
        warn(f"Only the first {TILE_PICKS} configs of a tile row count: {first_few(long)}.")
    scores = {} if data is None else _scores(path, rows, RecordIndex(as_lazy(data)), progress)
    return pd.DataFrame(
        {"id": row.id, "collection": row.collection, "score": scores.get(row.line, math.nan)}
        for row in rows
    )


def _scores(path: Path, rows: list[Row], index: RecordIndex, progress: bool) -> dict[int, float]:
    """By line."""
    origin, present = index.records.origin, {split_id(name)[0] for name in index.ids}
    known = [row for row in rows if present & {row.collection, None}] or rows
    places = [index.find(row.id) for row in known]
    scores, faults, short = {}, [], []
    for row, place in tracked(list(zip(known, places, strict=True)), "Scoring", progress):
        record = None if place is None else index.records[place]
        try:
            if record is None:
                raise InputError(f"has an unknown ID, which is not in {origin}")
            if (len(row.order), len(record.configs)) == (_SAMPLE_ROW, _LONGER_FILE):
                short.append(row.label)
                row = row._replace(order=np.append(row.order, _SAMPLE_ROW))
            scores[row.line] = _score(row, record)
        except InputError as fault:
            faults.append(f"{row.label} {fault}")
    with concerning(path):
        refuse(faults)
    if short:
        warn(
            f"These rows list {_SAMPLE_ROW:,} of {_LONGER_FILE:,} configs, as the contest's sample "
            f"does. The other is ranked last: {first_few(short)}."
        )
    if absent := sorted({row.collection for row in rows} - {row.collection for row in known}):
        warn(f"{origin} has no files of {', '.join(absent)}, so only their rows' form is checked.")
    if lacking := _lacking(index, {place for place in places if place is not None}):
        warn(f"{path} has no row for {len(lacking):,} records: {first_few(lacking)}.")
    return scores


def _lacking(index: RecordIndex, ranked: set[int]) -> list[str]:
    """The records without a row, of the splits that the submission is for."""
    splits = [isinstance(item, Found) and folder_of(item) for item in index.records.items]
    meant = {splits[place] for place in ranked}
    return [name for i, name in enumerate(index.ids) if splits[i] in meant and i not in ranked]


def _score(row: Row, record: Record) -> float:
    count, targets = len(record.configs), record.targets
    if not row.collection.startswith(record.kind):
        raise InputError(f"names a {record.kind} record")
    if row.order.max() >= count:
        raise InputError(f"has index {row.order.max()}, out of range for {count:,} configs")
    if record.kind == "layout" and len(row.order) < count:
        raise InputError(f"is an incomplete layout order: {len(row.order):,} of {count:,} configs")
    if targets is None or np.isnan(targets).all():
        return math.nan
    if record.kind == "layout":
        return metrics.kendall_tau(np.argsort(row.order), targets)
    # A failed run has no time, so picking one counts as picking the slowest.
    picked = np.nan_to_num(targets[row.order], nan=np.nanmax(targets))
    return float(2 - picked.min() / np.nanmin(targets))
