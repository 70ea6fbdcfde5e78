"""`tpugraphs rank`."""

from typing import Annotated

from typer import Option

from tpugraphs.cli import options
from tpugraphs.cli.output import print_json, print_table, printable
from tpugraphs.errors import concerning, warn
from tpugraphs.progress import tracked

_ROWS_SHOWN = 10


def rank(
    paths: options.Paths = None,
    model: options.Model = None,
    collection: options.Collection = None,
    split: options.Split = None,
    skip_bad: options.SkipBad = False,
    top: Annotated[
        int | None,
        Option(
            metavar="K",
            min=1,
            help=f"How many configs to list. By default {_ROWS_SHOWN}, or all with --json.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List each record's configs, fastest first, by their index in its file."""
    from tpugraphs.data.loading import each_record
    from tpugraphs.data.selection import of_kind

    records = options.records(paths, collection, split)
    cost_model = options.model(model)
    records = of_kind(records, cost_model.kind)
    scored = []
    for record, _ in tracked(
        each_record(records, skip_bad=skip_bad), "Ranking", total=len(records)
    ):
        with concerning(record.path):
            scores = cost_model.predict(record.graph, record.configs)
        if len(scores) == 0:
            warn(f"{record.path} holds a graph but no configs, so there is nothing to rank.")
        scored.append((record.id, scores.argsort(kind="stable"), scores))

    if as_json:
        print_json(
            [
                {"id": name, "order": order[:top].tolist(), "scores": scores.tolist()}
                for name, order, scores in scored
            ]
        )
        return
    for number, (name, order, scores) in enumerate(scored):
        shown = order[: top or _ROWS_SHOWN]
        print("\n" * (number > 0) + f"{printable(name)}: {len(shown)} of {len(order):,} configs")
        print_table(
            ["rank", "config", "score"],
            ([str(place), str(i), f"{scores[i]:.4f}"] for place, i in enumerate(shown, start=1)),
        )
