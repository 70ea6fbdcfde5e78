"""The commands for the Kaggle contest: `submit` and `score`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import tpugraphs as tg
from tpugraphs.base.errors import InputError
from tpugraphs.cli import options
from tpugraphs.cli.compilation import use_compilation_cache
from tpugraphs.cli.groups import Code
from tpugraphs.cli.options import argument, flag, option
from tpugraphs.cli.output import figure, print_json, print_table, print_text

if TYPE_CHECKING:
    import pandas as pd


def submit(
    code: Code,
    out: Path = option("CSV", "Write the submission to this file.", ...),
    paths: list[Path] | None = options.PATHS,
    model: list[str] | None = option(
        "[COLLECTION=]DIR|NAME",
        "Rank a collection with this model, as in layout:nlp=runs/nlp. Without a collection, a "
        "layout or tile model ranks all layout or all tile collections. The flag may be repeated, "
        "and other collections get the pretrained models.",
    ),
    sample: Path | None = option(
        "CSV", "Write the same rows as this file, which is Kaggle's sample submission."
    ),
    collection: str | None = options.COLLECTION,
    split: str | None = options.SPLIT,
    fill_missing: bool = flag(
        "If a row of the sample has no record, keep the sample's order of configs for it."
    ),
    overwrite: bool = options.OVERWRITE,
    as_json: bool = options.JSON,
) -> None:
    """Rank the dataset's test files into a Kaggle submission.

    If it is interrupted, the same command resumes.
    """
    records = tg.load_all(*(paths or ()), collection=collection, split=split)
    models = _models_by_collection(model or [], code)
    table = tg.submit(
        records, out, models, sample=sample, fill_missing=fill_missing, overwrite=overwrite
    )
    counts = {
        str(name): {"rows": len(rows), "filled": int(rows.filled.sum())}
        for name, rows in table.groupby("collection")
    }
    if as_json:
        filled = list(table.id[table.filled])
        print_json({"path": str(out), "rows": len(table), "collections": counts, "filled": filled})
        return
    cells = [[name, f"{count['rows']:,}", f"{count['filled']:,}"] for name, count in counts.items()]
    print_table(["collection", "rows", "made up"], cells)
    print_text(f"Wrote {len(table):,} rows to {out}.")


def _models_by_collection(texts: list[str], code: Code) -> dict[str, "tg.Predictor"]:
    """Loads each `--model`, under its collection or else under "layout" or "tile"."""
    use_compilation_cache()
    models: dict[str, tg.Predictor] = {}
    for text in texts:
        collection, name = _collection_and_model(text)
        model = code.predictor(name)
        key = collection or getattr(model, "kind", None) or "layout"
        if models.setdefault(key, model) is not model:
            raise InputError(f"two models are given for {key}. Write --model COLLECTION=DIR.")
    return models


def _collection_and_model(text: str) -> tuple[str, str]:
    """Splits [COLLECTION=]MODEL. A folder's own name may have an equals sign in it."""
    if Path(text).is_dir():
        return "", text
    before, _, after = text.partition("=")
    return (before, after) if after else ("", before)


def score(
    submission: Path = argument("CSV", "Name the submission's file."),
    data: list[Path] | None = option(
        "PATH",
        "Score against the records in this file or folder. The flag may be repeated. The default "
        "is the folder in $TPUGRAPHS_DATA. Without either, only the submission's form is checked.",
    ),
    form_only: bool = flag("Check only the submission's form, and read no records."),
    split: str | None = options.SPLIT,
    as_json: bool = options.JSON,
) -> None:
    """Check a Kaggle submission, and score it where there are labels.

    The labels are measured runtimes, which the dataset's train and valid splits have.
    """
    from tpugraphs.data.record import COLLECTIONS

    has_data = not form_only and bool(data or os.environ.get("TPUGRAPHS_DATA"))
    records = tg.load_all(*(data or ()), split=split) if has_data else None
    table = tg.score(submission, records, progress=True)
    by_collection = table.groupby("collection").agg(
        rows=("score", "size"), scored=("score", "count"), score=("score", "mean")
    )
    collections = _with_nulls(by_collection).to_dict("index")
    scored_collections = int(by_collection.score.count())
    total = float(by_collection.score.mean()) if scored_collections else None
    if as_json:
        graphs = _with_nulls(table).to_dict("records")
        print_json(
            {"rows": len(table), "graphs": graphs, "collections": collections, "total": total}
        )
        return

    rows = [
        [str(name), f"{row['rows']:,}", f"{row['scored']:,}", figure(row["score"], ".4f")]
        for name, row in collections.items()
    ]
    if scored_collections:
        title = f"total, over {scored_collections} of {len(COLLECTIONS)} collections"
        rows.append([title, f"{len(table):,}", f"{table.score.count():,}", figure(total, ".4f")])
    titles = ["collection", "rows", "scored", "score"]
    print_table(titles, rows, last_apart=1 if scored_collections else 0)

    verdict = f"{submission} is valid." if has_data else f"{submission} is valid in form."
    if not scored_collections:
        verdict += (
            " Its records have no runtimes to score by."
            if has_data
            else " Give --data to score it."
        )
    print_text(verdict)


def _with_nulls(table: "pd.DataFrame") -> "pd.DataFrame":
    """Replaces NaN by None, which JSON can hold."""
    return table.astype(object).where(table.notna(), None)
