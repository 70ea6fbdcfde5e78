"""Prints results on standard output, and everything else on standard error."""

import json
import logging
import shutil
import sys
import textwrap
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from tpugraphs.base.errors import DivergenceError, InputError, first_line, is_out_of_memory
from tpugraphs.base.files import require_replaceable
from tpugraphs.base.progress import console
from tpugraphs.base.sections import Block, Code, Section
from tpugraphs.base.text import printable, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
# These are widths, in a terminal's columns.
_NARROWEST_NAME = 12  # A table's first column is never folded to less than this.
_COLUMN_GAP = 2
_SOURCE_WIDTH = 18
_UNLIMITED_WIDTH = 10_000  # With this width, Rich keeps every line whole.


class NoticeHandler(logging.Handler):
    """Prints the library's log as notices."""

    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def show_warning(message: Warning | str, *_: object) -> None:
    """Prints a warning without its file and line. It stands in for `warnings.showwarning`."""
    notice(f"Warning: {message}")


def report_failure(error: Exception) -> int:
    """Prints an error and returns the exit status. Only a fault of ours gets a traceback."""
    if isinstance(error, OSError) and error.filename:
        notice(f"Error: {error.filename}: {error.strerror}.")
    elif isinstance(error, InputError | DivergenceError | OSError):
        notice(f"Error: {error}")
    elif is_out_of_memory(error):
        cause = first_line(error) or "nothing more could be allocated"
        notice(f"Error: out of memory ({cause}). Use smaller inputs or settings, or free some.")
    else:
        traceback.print_exception(error)
    return 2 if isinstance(error, InputError) else 1


def notice(text: str) -> None:
    """Prints a line on standard error."""
    console.print(printable(text))


def print_json(value: object) -> None:
    """Prints a value as one line of strict JSON, which has no NaN."""
    print(json.dumps(value, allow_nan=False))


def print_text(*paragraphs: str) -> None:
    """Prints each paragraph. In a terminal its lines break between words, and in a pipe never."""
    width = shutil.get_terminal_size().columns
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for text in map(printable, paragraphs):
        print(wrapper.fill(text) if sys.stdout.isatty() else text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], last_apart: int = 0) -> None:
    """Prints a table, whose first column is text and whose others are figures.

    Args:
        header: the title of each column.
        rows: the cells of each row. A row may be shorter than the header.
        last_apart: how many of the last rows are sums, which a line sets apart.
    """
    output = Console(markup=False, highlight=False, emoji=False)
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    cells = [[printable(cell) for cell in row] for row in rows]
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for index, row in enumerate(cells, start=1):
        table.add_row(*row, end_section=index == len(cells) - last_apart)
    if not output.is_terminal:
        output.width = _UNLIMITED_WIDTH
    elif _full_width(table, output) > output.width:
        _narrow(table, header, cells, output.width)
        # Rich would cut off what still does not fit. A terminal only wraps it.
        output.width = _UNLIMITED_WIDTH
    output.print(table)


def print_sections(sections: Iterable[Section]) -> None:
    """Prints the sections that are not empty, with a blank line between any two."""
    for index, section in enumerate(section for section in sections if section.blocks):
        if index:
            print()
        for block in section.blocks:
            _print_block(block)


def _print_block(block: Block) -> None:
    if isinstance(block, str):
        print_text(block)
    elif isinstance(block, Code):
        for line in block.text.split("\n"):
            print(printable(line))
    else:
        widths = [block.widths.get(title, _UNLIMITED_WIDTH) for title in block.titles]
        rows = [list(map(shortened, row, widths)) for row in block.rows]
        print_table([printable(title) for title in block.titles], rows, block.sums)


def _full_width(table: Table, output: Console) -> int:
    return output.measure(table, options=output.options.update_width(_UNLIMITED_WIDTH)).maximum


def _narrow(table: Table, header: Sequence[str], cells: list[list[str]], width: int) -> None:
    """Narrows a table. Titles give way first, and then the names. Figures and words stay whole."""
    taken_width = 0
    for index, column in enumerate(table.columns[1:], start=1):
        texts = header[index].split() + [row[index] for row in cells if index < len(row)]
        column_width = max(map(cell_len, texts), default=0)
        column.min_width = column_width
        column.max_width = column_width
        taken_width += column_width + _COLUMN_GAP
    table.columns[0].max_width = max(width - taken_width, _NARROWEST_NAME)


def named_rows(title: str, ids: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the title and the cells of a column of records' ids.

    In a terminal, a collection that all ids share moves into the title, to save room.
    """
    from tpugraphs.data.record import shared_collection

    collection, short_ids = shared_collection(ids)
    if collection and sys.stdout.isatty():
        return f"{title} of {collection}", short_ids
    return title, list(ids)


def metric_titles(metrics: dict[str, Any]) -> list[str]:
    """Returns the titles of the columns that `metric_cells` fills."""
    return ["tau", "OPA", *(f"top-{k} slowdown" for k in metrics["slowdown"])]


def metric_cells(metrics: dict[str, Any]) -> list[str]:
    """Returns the cells for a ranking's metrics, from their JSON form."""
    agreements = [figure(metrics[name], ".3f") for name in ("kendall_tau", "opa")]
    slowdowns = [figure(slowdown, ".1%") for slowdown in metrics["slowdown"].values()]
    return agreements + slowdowns


def figure(value: float | None, style: str) -> str:
    """Formats a number for a table, or gives a dash for None."""
    return "-" if value is None else format(value, style)


def line_of(source: str | None) -> str:
    """Shortens a "path/file.py:line" to fit in a table."""
    return shortened(PurePath(source or "-").name, _SOURCE_WIDTH)


def prepare_picture(path: Path | None, overwrite: bool) -> None:
    """Raises if `--plot` could not be written, so that this is known before the work is done."""
    if not path:
        return
    if path.suffix.lower() not in _PICTURE_SUFFIXES:
        suffixes = ", ".join(_PICTURE_SUFFIXES)
        raise InputError(f"--plot {path}: name a file that ends in {suffixes}.")
    require_replaceable(path, overwrite=overwrite)


def save_picture(picture: "Figure", path: Path, overwrite: bool) -> None:
    """Writes a picture, and says so."""
    from tpugraphs.base.figures import save_figure

    save_figure(picture, path, overwrite=overwrite)
    notice(f"Saved {path}.")
