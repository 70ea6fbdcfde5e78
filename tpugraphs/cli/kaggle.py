"""The commands for the contest: `submit` and `score`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tpugraphs as tg
from tpugraphs.cli import options
from tpugraphs.cli.compilation import use_compilation_cache
from tpugraphs.cli.output import figure, print_json, print_table, print_text, printable
from tpugraphs.errors import InputError


def submit(
    out: Annotated[Path, Option(metavar="CSV", help="Where the submission is written.")],
    paths: options.Paths = None,
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="[COLLECTION=]DIR|NAME",
            help="Such as layout:nlp=runs/nlp. Without a collection, for all of the model's kind. "
            "Other collections get the pretrained models.",
        ),
    ] = None,
    network: options.Network = None,
    features: options.Features = None,
    sample: Annotated[
        Path | None, Option(metavar="CSV", help="The sample submission, whose rows are followed.")
    ] = None,
    collection: options.Collection = None,
    split: options.Split = None,
    fill_missing: Annotated[
        bool,
        Option("--fill-missing", help="Keep the sample's order for a row without a file."),
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Rank the dataset's test files into a Kaggle submission. The same command resumes."""
    table = tg.submit(
        options.records(paths, collection, split),
        out,
        _by_collection(models or [], network, features),
        sample=sample,
        fill_missing=fill_missing,
        overwrite=overwrite,
    )
    counts = {
        str(name): {"rows": len(rows), "filled": int(rows.filled.sum())}
        for name, rows in table.groupby("collection")
    }
    if as_json:
        filled = list(table.id[table.filled])
        print_json({"path": str(out), "rows": len(table), "collections": counts, "filled": filled})
        return
    rows = ([name, f"{n['rows']:,}", f"{n['filled']:,}"] for name, n in counts.items())
    print_table(["collection", "rows", "made up"], rows)
    print(f"Wrote {len(table):,} rows to {printable(str(out))}.")


def _by_collection(
    given: list[str], network: str | None, features: list[str] | None
) -> dict[str, "tg.Predictor"]:

    use_compilation_cache()
    models: dict[str, tg.Predictor] = {}
    for text in given:
        name, _, source = ("", "", text) if Path(text).is_dir() else text.partition("=")
        model = options.predictor(source or name, network, features)
        key = (source and name) or getattr(model, "kind", None) or "layout"
        if models.setdefault(key, model) is not model:
            raise InputError(f"two models are given for {key}. Write --model COLLECTION=DIR.")
    return models


def score(
    submission: Annotated[Path, Argument(metavar="CSV", help="A Kaggle file.", readable=False)],
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH", help="The records it ranks. Without them, only its form is checked."
        ),
    ] = None,
    split: options.Split = None,
    as_json: options.Json = False,
) -> None:
    """Check a Kaggle submission, and score it where there are labels."""
    from tpugraphs.data.record import COLLECTIONS

    table = tg.score(submission, tg.load_all(data, split=split) if data else None, progress=True)
    by_collection = table.groupby("collection").score.agg(rows="size", scored="count", score="mean")
    collections = _nulled(by_collection).to_dict("index")
    scored = int(by_collection.score.count())
    total = float(by_collection.score.mean()) if scored else None
    if as_json:
        graphs = _nulled(table).to_dict("records")
        print_json(
            {"rows": len(table), "graphs": graphs, "collections": collections, "total": total}
        )
        return
    rows = [
        [name, f"{row['rows']:,}", f"{row['scored']:,}", figure(row["score"], ".4f")]
        for name, row in collections.items()
    ]
    if scored:
        title = f"total, over {scored} of {len(COLLECTIONS)} collections"
        rows.append([title, f"{len(table):,}", f"{table.score.count():,}", figure(total, ".4f")])
    print_table(["collection", "rows", "scored", "score"], rows, scored > 0)
    unscored = " Its records have no runtimes to score by." if data else " Give --data to score it."
    print_text(f"{submission} is valid{'' if data else ' in form'}.{'' if scored else unscored}")


def _nulled(table: Any) -> Any:
    return table.astype(object).where(table.notna(), None)
