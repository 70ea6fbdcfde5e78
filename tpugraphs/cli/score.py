"""`tpugraphs score`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tpugraphs as tg
from tpugraphs.cli import options
from tpugraphs.cli.output import figure, print_json, print_table, printable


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
    from tpugraphs.data.ids import COLLECTIONS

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
    print(f"{printable(str(submission))} is valid{'' if data else ' in form'}.", end="")
    print("" if scored else unscored)


def _nulled(table: Any) -> Any:
    return table.astype(object).where(table.notna(), None)
