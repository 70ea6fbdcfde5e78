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
Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="DIR|NAME",
        help="A folder that train wrote. By default, the pretrained model: layout.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="NAME|FILE",
        help="Such as layout, tile, gst, or a TOML file. By default, the kind of the records.",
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


def model(given: str | None) -> "tg.CostModel":
    """A model folder goes before a pretrained model of the same name."""
    from tpugraphs.cost_model import pretrained_names

    if given is None:
        return tg.CostModel.pretrained()
    if given in pretrained_names() and not Path(given, "model.json").exists():
        return tg.CostModel.pretrained(given)
    return tg.CostModel.load(given)
