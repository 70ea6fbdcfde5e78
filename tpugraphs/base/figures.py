"""Makes Matplotlib figures that need no screen, and draws users' names on them as plain text."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tpugraphs.base.files import SIGNATURE, require_replaceable, write_atomically
from tpugraphs.base.text import printable, shortened

PANEL_INCHES = (5.4, 3.9)  # A report's plots have this size, at which a phone can still show them.
# These are from Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_LONGEST_LABEL_CHARACTERS = 44  # A longer name would crowd out the plot.


class _NotebookFigure(Figure):
    """A figure that a notebook displays even if `pyplot` was never imported."""

    def _repr_png_(self) -> bytes:
        return rendered(self, "png")


def new_figure(width: float = 7, height: float = 4.4) -> Figure:
    """Returns an empty figure of this size in inches."""
    return _NotebookFigure(figsize=(width, height), dpi=110, layout="constrained")


def label(name: object) -> str:
    """Returns a form of the name that fits on a plot.

    Draw it with `parse_math=False`, or a dollar sign in it starts a formula.
    """
    return shortened(printable(str(name)), _LONGEST_LABEL_CHARACTERS)


def add_legend(figure: Figure, handles: Sequence[Artist], columns: int = 3, **style: Any) -> None:
    """Adds a legend below the figure, with the handles' labels as plain text."""
    names = [handle.get_label() for handle in handles]
    style |= {"loc": "outside lower center", "ncols": columns, "frameon": False}
    # Matplotlib hides a name that begins with an underscore, so the names are filled in afterwards.
    legend = figure.legend(handles, [""] * len(names), **style)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def set_ticks(
    axis: Axis, set_scale: Callable[[str], None], written: Callable[[float], str]
) -> None:
    """Labels an axis's ticks, and makes it logarithmic if its values span a wide range."""
    low, high = axis.get_data_interval()
    if high > 8 * low:
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=[1] if high > 300 * low else [1, 2, 5]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: written(value)))
    axis.set_minor_formatter(NullFormatter())


def save_figure(figure: Figure, path: Path, *, overwrite: bool = False) -> None:
    """Writes the figure in the format that the path's suffix names.

    An earlier plot of ours is replaced. Any other file is replaced only with `overwrite`.
    """
    require_replaceable(path, overwrite=overwrite)
    write_atomically(path, rendered(figure, path.suffix.removeprefix(".")))


def rendered(figure: Figure, file_format: str) -> bytes:
    """Returns the content of a file of this format, such as "png", that shows the figure."""
    stream = io.BytesIO()
    figure.savefig(stream, format=file_format, metadata={"Creator": SIGNATURE})
    return stream.getvalue()
