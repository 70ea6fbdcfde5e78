"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import tpugraphs as tg

if TYPE_CHECKING:
    from tpugraphs.data.loading import LazyRecords

Paths = Annotated[
    list[Path] | None,
    Argument(
        metavar="[PATH]...",
        help=".npz, .pb or HLO text files, or folders of them. By default, $TPUGRAPHS_DATA.",
        readable=False,
    ),
]
Collection = Annotated[
    str | None,
    Option("--collection", metavar="NAME", help="Only this one, such as layout:xla:default."),
]
Split = Annotated[str | None, Option("--split", metavar="NAME", help="Only train, valid or test.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Go on without files that cannot be read.")]
Model = Annotated[str, Option("--model", metavar="DIR", help="A folder that train wrote.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="NAME|FILE",
        help="layout, tile, gst or a TOML file. By default, the kind of the records.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as model.width=128."),
]
Steps = Annotated[int | None, Option("--steps", metavar="N", min=1, help="Training steps.")]
Seed = Annotated[int, Option("--seed", metavar="N", help="Fixes all that is random.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already in --out.")]


def records(paths: list[Path] | None, collection: str | None, split: str | None) -> "LazyRecords":
    return tg.load_all(*paths or (), collection=collection, split=split)
