"""The `tpugraphs` command. Each subcommand imports the library as it runs, so help is quick."""

import logging
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import chain, takewhile
from typing import Any

import typer
from typer import Option
from typer.core import TyperGroup

import tpugraphs
from tpugraphs.base.errors import InputError
from tpugraphs.cli import (
    comparing,
    contest,
    data,
    evaluation,
    explanation,
    kaggle,
    ranking,
    serving,
    timing,
    training,
    tuning,
)
from tpugraphs.cli.groups import with_flags
from tpugraphs.cli.output import NoticeHandler, report_failure, show_warning

# `tpugraphs --help` lists the commands under these headings. A command's docstring is its help.
COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Time and memory of a JAX program": [
        timing.estimate,
        comparing.compare,
        serving.serving,
        timing.calibrate,
    ],
    "Faster forms of a JAX function": [tuning.tune, tuning.collect, tuning.demo],
    "Records and profiles": [data.download, data.inspect, data.convert],
    "Training and ranking": [
        training.train,
        evaluation.evaluate,
        training.crossval,
        ranking.rank,
        explanation.explain,
    ],
    "The Kaggle contest": [contest.contest, kaggle.submit, kaggle.score],
}
# Whoever repeats one of these wants an answer for each value, and would get only the last.
_UNREPEATABLE_FLAGS = (
    "--device",
    "--mesh",
    "--estimate",
    "--collection",
    "--split",
    "--recipe",
    "--init",
    "--model",
)
_LONGEST_SUMMARY = 200  # This is long enough that no command's first sentence is cut.

# The line with \b keeps the next one from being wrapped.
_HELP = """Predict how long XLA programs take, and which shardings, layouts and tiles are fast.

\b
Try: tpugraphs estimate llama-8b --device tpu-v6e:4x4 --mesh data=8,model=2
"""


class _Commands(TyperGroup):
    """Refuses a repeated flag whose earlier values would be lost, and lists commands by heading."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        if command:
            ctx.obj = shlex.join(["tpugraphs", *args])  # A report shows the command that made it.
            # What follows two hyphens is for a script.
            ours = takewhile(lambda argument: argument != "--", arguments)
            typed_flags = [argument.partition("=")[0] for argument in ours]
            for parameter in command.params:
                flag = parameter.opts[0]
                takes_one = flag in _UNREPEATABLE_FLAGS and not parameter.multiple
                if takes_one and typed_flags.count(flag) > 1:
                    raise InputError(
                        f"{flag} is given twice, but takes one value. Run once for each."
                    )
        return name, command, arguments

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, functions in COMMANDS.items():
            rows = []
            for function in functions:
                summary = self.commands[function.__name__].get_short_help_str(_LONGEST_SUMMARY)
                rows.append((function.__name__.ljust(width), summary))
            with formatter.section(heading):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in chain(*COMMANDS.values()):
    app.command()(with_flags(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(tpugraphs.__version__)
        raise typer.Exit


@app.callback(help=_HELP)
def _global_options(
    version: bool = Option(False, "--version", help="Show the version.", callback=_show_version),
) -> None:
    """Declares the flags that come before a command."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command line. It exits with 2 for bad input, and with 1 if the work itself failed."""
    logger = logging.getLogger("tpugraphs")
    handler = NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # A user's file may give the root logger a handler too.
    _silence_partial_cuda()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            app(arguments, prog_name="tpugraphs")
    except Exception as error:
        sys.exit(report_failure(error))
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _silence_partial_cuda() -> None:
    """Hides the traceback that JAX logs if the GPU compiler is installed without its runtime."""
    if find_spec("jax_cuda13_plugin") and not find_spec("nvidia.nccl"):
        logging.getLogger("jax._src.xla_bridge").addFilter(
            lambda record: "cuda" not in record.getMessage()
        )
