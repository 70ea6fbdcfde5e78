"""Writes a Kaggle submission from a dataset's test files, and scores a submission.

A submission is a CSV file. Each *row* has the ID of one record and the indices of its configs,
fastest first. The ID starts with the record's *collection*, which is one of the dataset's five
parts, such as "layout:xla:default" or "tile:xla".
"""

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
from tpugraphs.base.files import StrPath, require_free, write_atomically
from tpugraphs.base.progress import tracked
from tpugraphs.data.finding import RecordLocation, folder_of
from tpugraphs.data.loading import RecordsLike, as_lazy, only_split
from tpugraphs.data.record import Record, collections_named, name_of, record_checksum, split_id
from tpugraphs.ranking.evaluation.submission import (
    TILE_PICKS,
    RecordIndex,
    Row,
    read_submission,
    require_no_faults,
    submission_bytes,
)
from tpugraphs.ranking.models.model import CostModel, pretrained_name_of, weights_checksum
from tpugraphs.ranking.models.predictor import Predictor, checked_scores, kind_of

_NO_RECORD = -1  # The `position` of a row for which no record was given.
# The contest's sample lists 1,000 configs in every layout row, though some files hold one more.
_SAMPLE_ROW_CONFIGS = 1000
_LONGER_FILE_CONFIGS = 1001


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
    """Ranks the configs of test records, and writes the CSV file that the Kaggle contest takes.

    If the models are `CostModel`s, repeating a call that was interrupted resumes it.

    Args:
        data: records, files or folders. If a folder has several splits, only `test/` is read.
        out: the CSV file to write.
        models: one `Predictor`, or a mapping with one for each of the dataset's collections, such
            as "layout:xla:default". A key may also be a prefix of such names, such as "tile" or
            "layout:nlp". If several keys match a collection, the longest is used. A collection
            without a model gets a pretrained one.
        sample: a submission file, such as the contest's sample. The output gets the same row IDs in
            the same order. Without a sample, the output has one row for each record.
        fill_missing: whether a row of the sample whose record is not in `data` may be copied from
            the sample, with its placeholder order of configs. Otherwise such a row is an error.
        overwrite: whether `out` may be replaced.
        progress: whether to show a bar in terminals and notebooks.

    Returns:
        A table with each row's `id` and `collection`, and `filled`, which says whether the row was
        copied from the sample.

    Examples:
        >>> import tpugraphs as tg
        >>> models = {"layout:xla": tg.CostModel.load("runs/xla")}  # doctest: +SKIP
        >>> rows = tg.submit("npz", "submission.csv", models)  # doctest: +SKIP
    """
    out = Path(out).expanduser()
    require_free(out, overwrite=overwrite)
    index = RecordIndex(only_split(as_lazy(data), "test"))
    sample_orders = {} if sample is None else _sample_orders(Path(sample).expanduser(), index)
    table = _rows_to_write(list(sample_orders) or index.ids, index)
    needed_collections = set(table.collection[~table.filled])
    model_by_collection = _models_for(needed_collections, {} if models is None else models)
    if not fill_missing:
        _require_all_records(table, index.records.origin)

    finished_rows = Cache(out.absolute().with_name(f".{out.name}.rows"))
    orders = {}
    rows = list(zip(table.id, table.collection, table.position, strict=True))
    for row_id, collection, position in tracked(rows, "Ranking", progress):
        if position == _NO_RECORD:
            orders[row_id] = sample_orders[row_id]
        else:
            model = model_by_collection[collection]
            orders[row_id] = _ranked_order(index.records[position], model, finished_rows)
    write_atomically(out, submission_bytes(orders.items()))
    finished_rows.remove()

    filled_ids = list(table.id[table.filled])
    if filled_ids:
        warn(f"{len(filled_ids):,} rows have a made-up order: {first_few(filled_ids)}.")
    return table.drop(columns="position")


def _sample_orders(sample: Path, index: RecordIndex) -> dict[str, AnyArray]:
    """Returns the sample's orders by ID, and warns of records for which it has no row."""
    orders = {row.id: row.order for row in read_submission(sample)}
    wanted = {index.find(row_id) for row_id in orders}
    unused = [name for position, name in enumerate(index.ids) if position not in wanted]
    if unused:
        warn(f"Left out, since {sample} has no row for them: {first_few(unused)}.")
    return orders


def _rows_to_write(ids: list[str], index: RecordIndex) -> pd.DataFrame:
    """Returns the table that `submit` returns, with the `position` of each row's record."""
    origin = index.records.origin
    if not ids:
        raise InputError(f"{origin}: holds no test/ files. Choose another split with --split.")
    collections = [split_id(row_id.lower())[0] for row_id in ids]
    unknown = [name for name, collection in zip(ids, collections, strict=True) if not collection]
    if unknown:
        raise InputError(
            f"{origin}: a row's ID names its collection, which is unknown for "
            f"{first_few(unknown)}. Keep the dataset's folders, such as layout/xla/default/test."
        )
    positions = [_NO_RECORD if position is None else position for position in map(index.find, ids)]
    table = pd.DataFrame({"id": ids, "collection": collections, "position": positions})
    table["filled"] = table.position == _NO_RECORD
    return table


def _models_for(
    needed_collections: set[str], models: Predictor | Mapping[str, Predictor]
) -> dict[str, Predictor]:
    """Returns a model for at least each needed collection: the user's, or else a pretrained one."""
    if not isinstance(models, Mapping):
        kind = kind_of(models)
        prefixes = [kind] if kind else ["layout", "tile"]
        models = dict.fromkeys(prefixes, models)
    by_collection = {}
    for prefix in sorted(models, key=len):  # A longer match comes later, and so counts.
        model = models[prefix]
        for collection in collections_named(prefix):
            kind = kind_of(model)
            if kind and not collection.startswith(kind):
                raise InputError(f"a {kind} model cannot rank {collection}.")
            by_collection[collection] = model
    for collection in sorted(needed_collections - set(by_collection)):
        by_collection[collection] = CostModel.pretrained(pretrained_name_of(collection))
    return by_collection


def _require_all_records(table: pd.DataFrame, origin: str) -> None:
    absent = table[table.filled]
    if absent.empty:
        return
    by_collection = Counter(absent.collection)
    counts = ", ".join(f"{count} of {collection}" for collection, count in by_collection.items())
    raise InputError(
        f"{origin}: the files of {len(absent):,} of the sample's rows are missing ({counts}): "
        f"{first_few(list(absent.id), 20)}. Add them, or accept made-up orders with --fill-missing "
        "(in Python, fill_missing=True)."
    )


def _ranked_order(record: Record, model: Predictor, finished_rows: Cache) -> AnyArray:
    """Returns the config indices of a record's row, with the fastest first.

    A row that an interrupted call finished is reused, but only for the same weights and record.
    """

    def rank() -> AnyArray:
        order = checked_scores(model, record.graph, record.configs).argsort(kind="stable")
        return order[:TILE_PICKS] if record.kind == "tile" else order

    with concerning(name_of(record)):
        if len(record.configs) == 0:
            raise InputError("holds no configs to rank. Use the dataset's .npz files.")
        if not isinstance(model, CostModel):  # Nothing tells whether such a model has changed.
            return rank()
        key = key_of(weights_checksum(model), record_checksum(record))
        return finished_rows.integers(key, rank)


def score(
    submission: StrPath, data: RecordsLike | None = None, *, progress: bool = False
) -> pd.DataFrame:
    """Checks a Kaggle submission, and scores its rows as the contest does.

    A layout row's score is Kendall's tau. A tile row's score is 1 minus the slowdown of the fastest
    of its first five configs: 0.9, if that is 10% slower than the record's best config. For the
    contest's total, average the scores within each collection, and then average those means.

    Args:
        submission: the CSV file.
        data: the records, files or folders that it ranks. Without them, only the form is checked.
        progress: whether to show a bar in terminals and notebooks.

    Returns:
        A table with each row's `id`, `collection` and `score`. The score is NaN where there are no
        runtimes to compare.

    Raises:
        InputError: with the faulty lines, if the submission is not valid.

    Examples:
        >>> import tpugraphs as tg
        >>> table = tg.score("submission.csv", "npz/tile/xla/valid")  # doctest: +SKIP
        >>> total = table.groupby("collection").score.mean().mean()  # doctest: +SKIP
    """
    path = Path(submission).expanduser()
    rows = read_submission(path)
    overlong = [row.label for row in rows if row.listed > len(row.order)]
    if overlong:
        warn(f"Only the first {TILE_PICKS} configs of a tile row count: {first_few(overlong)}.")
    scores = {}
    if data is not None:
        scores = _scores_by_line(path, rows, RecordIndex(as_lazy(data)), progress)
    return pd.DataFrame(
        {"id": row.id, "collection": row.collection, "score": scores.get(row.line, math.nan)}
        for row in rows
    )


def _scores_by_line(
    path: Path, rows: list[Row], index: RecordIndex, progress: bool
) -> dict[int, float]:
    """Scores the rows of the collections that the records cover, and reports every faulty line."""
    origin = index.records.origin
    covered_rows = _covered_rows(rows, index)
    positions = [index.find(row.id) for row in covered_rows]
    scores = {}
    faults = []
    completed_labels = []
    pairs = list(zip(covered_rows, positions, strict=True))
    for row, position in tracked(pairs, "Scoring", progress):
        if position is None:
            faults.append(f"{row.label} has an unknown ID, which is not in {origin}")
            continue
        record = index.records[position]
        if len(row.order) == _SAMPLE_ROW_CONFIGS and len(record.configs) == _LONGER_FILE_CONFIGS:
            completed_labels.append(row.label)
            row = row._replace(order=np.append(row.order, _LONGER_FILE_CONFIGS - 1))
        try:
            scores[row.line] = _row_score(row, record)
        except InputError as fault:
            faults.append(f"{row.label} {fault}")
    with concerning(path):
        require_no_faults(faults)

    if completed_labels:
        warn(
            f"These rows list {_SAMPLE_ROW_CONFIGS:,} of {_LONGER_FILE_CONFIGS:,} configs, as the "
            f"contest's sample does. The other is ranked last: {first_few(completed_labels)}."
        )
    absent = sorted({row.collection for row in rows} - {row.collection for row in covered_rows})
    if absent:
        warn(f"{origin} has no files of {', '.join(absent)}, so only their rows' form is checked.")
    unranked = _ids_without_row(index, {position for position in positions if position is not None})
    if unranked:
        warn(f"{path} has no row for {len(unranked):,} records: {first_few(unranked)}.")
    return scores


def _covered_rows(rows: list[Row], index: RecordIndex) -> list[Row]:
    """Returns the rows whose collection has at least one record in the index."""
    collections = {split_id(record_id)[0] for record_id in index.ids}
    if None in collections:  # A record whose path tells no collection may be that of any row.
        return rows
    covered = [row for row in rows if row.collection in collections]
    # If no row is covered, the records are the wrong ones, and every row is reported as unknown.
    return covered or rows


def _ids_without_row(index: RecordIndex, ranked_positions: set[int]) -> list[str]:
    """Returns the IDs of the records that have no row, in the splits that the submission is for."""
    folders = [
        folder_of(item) if isinstance(item, RecordLocation) else None
        for item in index.records.items
    ]
    submitted_folders = {folders[position] for position in ranked_positions}
    return [
        record_id
        for position, record_id in enumerate(index.ids)
        if folders[position] in submitted_folders and position not in ranked_positions
    ]


def _row_score(row: Row, record: Record) -> float:
    """Returns a row's score, or raises an `InputError` if the row does not fit its record."""
    count = len(record.configs)
    if not row.collection.startswith(record.kind):
        raise InputError(f"names a {record.kind} record")
    if row.order.max() >= count:
        raise InputError(f"has index {row.order.max()}, out of range for {count:,} configs")
    if record.kind == "layout" and len(row.order) < count:
        raise InputError(f"is an incomplete layout order: {len(row.order):,} of {count:,} configs")

    targets = record.targets
    if targets is None or np.isnan(targets).all():
        return math.nan
    if record.kind == "layout":
        predicted_ranks = np.argsort(row.order)
        return metrics.kendall_tau(predicted_ranks, targets)
    # A failed run has no time, so picking one counts as picking the slowest.
    picked_times = np.nan_to_num(targets[row.order], nan=np.nanmax(targets))
    return float(2 - picked_times.min() / np.nanmin(targets))
