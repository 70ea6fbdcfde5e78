"""What `collect` and `tune` share."""

import os
from typing import Annotated

from typer import Option

from tpugraphs.cli.output import figure, milliseconds, printable

TARGET_HELP = (
    "file.py:name, where name() returns (function, args); or a built-in program: mlp, cnn or "
    "attention, with -small, -medium or -large."
)
Arguments = Annotated[
    str | None,
    Option(
        "--args",
        metavar="NAME",
        help="The file's tuple of arguments, if the target is the function itself.",
    ),
]
Estimate = Annotated[
    str | None,
    Option(
        "--estimate",
        metavar="tpu-v3|tpu-v5e",
        help="Take that compiler's estimates, neither measured nor checked. Needs the tpu extra.",
    ),
]
Repeats = Annotated[int, Option("--repeats", metavar="N", min=3, help="Timings of each config.")]
Fresh = Annotated[bool, Option("--fresh", help="Ignore cached measurements.")]


def prepare_for(estimate: str | None) -> None:
    """Call before JAX is imported. With the TPU compiler installed, it would search for a TPU."""
    from tpugraphs.tuning.tpu.compiler import WITHOUT_A_TPU

    if estimate:
        os.environ.update(WITHOUT_A_TPU)


def cost(value: int | None, estimated: bool) -> str:
    return figure(value, ",.0f") if estimated else milliseconds(value)


def source(measured_by: str, estimated: bool) -> str:
    return printable(f"These are {measured_by}." if estimated else f"Measured by {measured_by}.")
