"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Paths = Annotated[
    list[Path],
    Argument(
        metavar="PATH...", help=".npz, .pb or HLO text files, or folders of them.", readable=False
    ),
]
Model = Annotated[str, Option("--model", metavar="DIR", help="A folder that train wrote.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="NAME|FILE",
        help="layout, tile or a TOML file. By default, the kind of the records.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as model.width=128."),
]
Steps = Annotated[int | None, Option("--steps", metavar="N", min=1, help="Training steps.")]
Seed = Annotated[int, Option("--seed", metavar="N", help="Fixes all that is random.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already in --out.")]
