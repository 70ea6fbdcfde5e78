"""Declares the flags and arguments that several commands share, and reads their values."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from typer import Argument, Option

import tpugraphs as tg
from tpugraphs.base.errors import InputError
from tpugraphs.base.settings import typed_value

_LONGEST_ECHO = 80  # An error repeats at most so many characters of what was typed.
_MESH_AXIS = re.compile(r"\s*(?P<name>\w+)\s*(?:=\s*(?P<size>[1-9][0-9]{0,8})\s*)?")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")
_PRETRAINED_TIME_MODEL = "time"


def option(metavar: str, help: str, default: Any = None, **checks: Any) -> Any:
    """Declares a flag that takes a value. A `default` of `...` makes it required.

    Like `flag` and `argument`, it is written as the default of a command's parameter.
    """
    return Option(default, metavar=metavar, help=help, **checks)


def flag(help: str, default: bool = False) -> Any:
    """Declares a flag that takes no value. One that is on by default also has a --no- form."""
    return Option(default, help=help)


def argument(metavar: str, help: str, default: Any = ...) -> Any:
    """Declares a positional argument. Our own readers check a path, since they can say more."""
    return Argument(default, metavar=metavar, help=help, readable=False)


PATHS = argument(
    "[PATH]...",
    "Read the records in these files or folders. A record is a graph with its configs, in an .npz, "
    ".pb, HLO or StableHLO file. The default is the folder in $TPUGRAPHS_DATA.",
    None,
)
COLLECTION = option("NAME", "Use only this collection of the dataset, such as layout:xla:default.")
SPLIT = option("NAME", "Use only this split of the dataset: train, valid or test.")
JSON = Option(False, "--json", help="Print the result as JSON.")
STEPS = option("N", "Train for this many steps.", min=1)
SEED = option("N", "Draw all random numbers from this seed.", 0)
OVERWRITE = flag("Replace what is already in --out.")
ARGS = option(
    "NAME",
    "Take the function's arguments from the tuple of this name in the target's file. The target "
    "then names the function itself.",
)
_SLICE_HELP = (
    "Give a name such as tpu-v5e:4x4, v5p-128 or gpu-h100:64, or a .toml file that describes the "
    "devices. They need not be present. The default is this machine."
)
SLICE = option("NAME[:TOPOLOGY]", f"Predict for these devices. {_SLICE_HELP}")
SLICES_TO_COMPARE = option(
    "NAME[:TOPOLOGY]",
    f"Compare on these devices. {_SLICE_HELP} Write tpu-v6e:any to search the sizes that "
    "are sold, and repeat the flag to rank across several.",
)
SLICES = option(
    "N", "Use this many copies of the --device slice. The mesh's first axis spans them.", 1, min=1
)
TIME_MODEL = option(
    "DIR",
    "Predict with the time model in this folder, such as one that calibrate wrote. The default is "
    "the pretrained model.",
)
SAVE_CORRECTED_MODEL = option(
    "DIR", "Write the time model that --measured has corrected to this folder."
)
PRICE = option(
    "DEVICE=DOLLARS",
    "Give the price of an hour of one chip, as in h100=3, or of several, as in h100:8=24, to see "
    "the cost. Repeat the flag for each device.",
)
TARGET_HELP = (
    "Write file.py:name, where name() returns (function, args). Or name a built-in program: mlp, "
    "cnn or attention, followed by -small, -medium or -large."
)
TRANSFORMER_HELP = (
    "For a language model, give its config.json, or write llama-1b, llama-8b, llama-70b or "
    "llama-405b."
)


def mesh_axes(text: str, *, sized: bool) -> dict[str, Any]:
    """Reads `--mesh` as each axis's size. Unless they must be `sized`, an axis may have None.

    >>> mesh_axes("data=4, model", sized=False)
    {'data': 4, 'model': None}
    """
    parts = text.split(",")
    axes = {}
    for part in parts:
        match = _MESH_AXIS.fullmatch(part)
        if match:
            axes[match["name"]] = int(match["size"]) if match["size"] else None
    # A part that is malformed or repeated leaves fewer axes than parts.
    if len(axes) < len(parts) or (sized and None in axes.values()):
        example = "data=4,model=2" if sized else "data,model"
        raise InputError(f"--mesh {text[:_LONGEST_ECHO]}: name each axis once, as in {example}.")
    return axes


def named_values(flag: str, texts: list[str] | None) -> dict[str, list[Any]]:
    """Reads each NAME=A,B as a name and its distinct values, which may be Python literals.

    >>> named_values("--option", ["remat=full,none", "block=(8,128),256, 1e-3,true"])
    {'remat': ['full', 'none'], 'block': [(8, 128), 256, 0.001, True]}
    """
    values_by_name = {}
    for text in texts or ():
        name, _, listed = (part.strip() for part in text.partition("="))
        values = [value.strip() for value in _COMMA_OUTSIDE_BRACKETS.split(listed)]
        if not name or not all(values) or name in values_by_name:
            raise _malformed(flag, text)
        values_by_name[name] = [typed_value(value) for value in dict.fromkeys(values)]
    return values_by_name


def single_values(flag: str, texts: list[str] | None) -> dict[str, Any]:
    """Reads each NAME=VALUE as `named_values` does, but refuses a list of values."""
    value_by_name = {}
    for name, values in named_values(flag, texts).items():
        if len(values) > 1:
            raise InputError(
                f"{flag} {name}: takes one value here. `tpugraphs compare` takes several."
            )
        value_by_name[name] = values[0]
    return value_by_name


def named_quantities(
    flag: str, texts: list[str] | None, read: Callable[[str, str], float]
) -> dict[str, float]:
    """Reads each NAME=QUANTITY with one of the readers in `base.quantities`."""
    quantities = {}
    for text in texts or ():
        name, _, quantity = (part.strip() for part in text.rpartition("="))
        if not name or name in quantities:
            raise _malformed(flag, text)
        quantities[name] = read(f"{flag} {name[:_LONGEST_ECHO]}", quantity)
    return quantities


def _malformed(flag: str, text: str) -> InputError:
    return InputError(f"{flag} {text[:_LONGEST_ECHO]}: write NAME=VALUE, and give each name once.")


def is_time_model(name: str) -> bool:
    """Says whether `--model` names a time model, and not a model that ranks configs."""
    folder = Path(name).expanduser()
    is_pretrained = name == _PRETRAINED_TIME_MODEL and not folder.exists()
    return is_pretrained or (folder / "time-model.json").exists()


def time_model(name: str | None) -> "tg.TimeModel":
    """Loads the time model in a folder. The pretrained one is the default, and is called "time"."""
    if not name or (name == _PRETRAINED_TIME_MODEL and not Path(name).exists()):
        return tg.TimeModel.pretrained()
    return tg.TimeModel.load(name)
