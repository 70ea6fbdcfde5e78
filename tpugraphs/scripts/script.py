"""Describes a user's script: what to run, with which arguments, and which of its programs count."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from pathlib import Path

from tpugraphs.base.arrays import amount_of
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.base.quantities import count

DEFAULT_TIMEOUT_SECONDS = 300
_LONGEST_TIMEOUT_SECONDS = 1e6
_MODULE_NAME = re.compile(r"\w+(\.\w+)*")


@dataclass(frozen=True)
class Script:
    """A Python script with its arguments, which `compare` takes in place of a `build` function.

    Wherever an argument or the `work` has `{name}`, `compare` fills in each value of the option of
    that name. [Estimating a script](scripts.md) says how the script is run.

    Attributes:
        path: the script's file. With `module`, it is a module's name, as `python -m` takes it.
        args: the script's own command line.
        module: whether `path` names a module.
        step: the name of the jitted function that is the step, or the names of several that make up
            one step together. By default the step is found by its gradient.
        work: how much one step gets done, in a unit such as tokens. It may be a product in text, as
            in "{batch}*2048".
        timeout: the seconds that the script may take to reach its step.
        unguarded: whether to run the script even on a system that cannot stop native code from
            writing files.

    Examples:
        >>> import tpugraphs as tg
        >>> script = tg.Script("train.py", ["--batch", "{batch}"], work="{batch}*2048")
        >>> options = {"batch": [64, 128]}
        >>> tg.compare(script, options, device="tpu-v6e:2x4").best  # doctest: +SKIP
        {'batch': 128}
    """

    path: StrPath
    args: Sequence[str] = ()
    _: KW_ONLY
    module: bool = False
    step: str | Sequence[str] | None = None
    work: float | str | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    unguarded: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.args, str | bytes):
            raise InputError("give the script's arguments as a list, as in ['--batch', '64'].")
        if amount_of("the timeout", self.timeout) > _LONGEST_TIMEOUT_SECONDS:
            raise InputError(f"the timeout is {self.timeout}. Give at most a million seconds.")
        if self.module and not _MODULE_NAME.fullmatch(str(self.path)):
            raise InputError(f"{self.path}: is no module's name, such as package.train.")
        object.__setattr__(self, "args", tuple(map(str, self.args)))

    def __str__(self) -> str:
        return shlex.join([str(self.path), *self.args])


def name_of(script: Script) -> str:
    """Returns the script's file name without its folder, or its module's name."""
    return str(script.path) if script.module else Path(script.path).name


def step_names(script: Script) -> list[str]:
    """Returns the names of the programs that the user has chosen as the step, if any."""
    names = script.step.split(",") if isinstance(script.step, str) else script.step or ()
    return [name.strip() for name in names if name.strip()]


def work_of(script: Script) -> float | None:
    """Returns the work of one step as a number, if the script states it.

    >>> work_of(Script("train.py", work="64*2k"))
    128000.0
    """
    if isinstance(script.work, str):
        return float(prod(count("the work", factor) for factor in script.work.split("*")))
    return script.work


def filled(script: Script, values: Mapping[str, object]) -> Script:
    """Returns the script with each value in place of its `{name}`. Other braces stay as they are.

    >>> filled(Script("train.py", ["--sizes={'batch': {batch}}"]), {"batch": 8}).args
    ("--sizes={'batch': 8}",)
    """
    for name in values:
        if not any(f"{{{name}}}" in argument for argument in script.args):
            raise InputError(
                f"the option {name} is in none of the script's arguments. Write {{{name}}} where "
                "its value belongs."
            )

    def fill(text: str) -> str:
        return re.sub(r"\{([^{}]+)\}", lambda match: str(values.get(match[1], match[0])), text)

    work = fill(script.work) if isinstance(script.work, str) else script.work
    return replace(script, args=[fill(argument) for argument in script.args], work=work)
