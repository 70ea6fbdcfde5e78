"""`tpugraphs submit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import tpugraphs as tg
from tpugraphs.cli import options
from tpugraphs.cli.output import print_json, print_table, printable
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
            "Layout collections fall back on the pretrained models.",
        ),
    ] = None,
    sample: Annotated[
        Path | None, Option(metavar="CSV", help="The sample submission, whose rows are followed.")
    ] = None,
    collection: options.Collection = None,
    split: options.Split = None,
    fill_missing: Annotated[
        bool,
        Option("--fill-missing", help="Make up an order for a row without a file or a model."),
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Rank the dataset's test files into a Kaggle submission. The same command resumes."""
    table = tg.submit(
        options.records(paths, collection, split),
        out,
        _by_collection(models or []),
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


def _by_collection(given: list[str]) -> dict[str, "tg.CostModel"]:
    models: dict[str, tg.CostModel] = {}
    for text in given:
        name, _, source = ("", "", text) if Path(text).is_dir() else text.partition("=")
        model = options.model(source or name)
        if models.setdefault(key := (source and name) or model.kind, model) is not model:
            raise InputError(f"two models are given for {key}. Write --model COLLECTION=DIR.")
    return models
