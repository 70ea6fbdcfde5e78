"""The `tpugraphs` command. Each subcommand imports the library as it runs, so help is quick."""

import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import tpugraphs
from tpugraphs.cli import comparing, data, kaggle, ranking, timing, training, tuning
from tpugraphs.cli.output import NoticeHandler, report_failure, show_warning

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    timing.estimate,
    comparing.compare,
    timing.calibrate,
    tuning.demo,
    data.download,
    data.inspect,
    training.train,
    ranking.rank,
    ranking.evaluate,
    ranking.explain,
    training.crossval,
    kaggle.submit,
    kaggle.score,
    data.convert,
    tuning.collect,
    tuning.tune,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(tpugraphs.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Predict how long XLA programs take, and which of their layouts and tiles are fast."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 2 for bad input, and with 1 if the work itself failed."""
    logger, handler = logging.getLogger("tpugraphs"), NoticeHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # A user's file may give the root logger a handler too.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            app(arguments, prog_name="tpugraphs")
    except Exception as error:
        sys.exit(report_failure(error))
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
