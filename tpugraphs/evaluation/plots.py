"""Pictures of a model's results, as Matplotlib figures that need no screen."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from tpugraphs.files import write_atomically


def plot_predicted_against_measured(scores: ArrayLike, runtimes: ArrayLike, title: str) -> Figure:
    """A dot per config, with runtimes in nanoseconds. Config 0 is marked as the default."""
    scores, milliseconds = np.asarray(scores), np.asarray(runtimes) / 1e6
    figure = Figure(figsize=(6.4, 4.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.scatter(scores, milliseconds, s=22, alpha=0.75, label="a layout")
    for index, marker, colour, label in [
        (0, "s", "black", "the compiler's choice"),
        (int(scores.argmin()), "o", "tab:red", "predicted fastest"),
    ]:
        axes.plot(
            scores[index],
            milliseconds[index],
            marker,
            color=colour,
            fillstyle="none",
            markersize=11,
            label=label,
        )
    axes.set_xlabel("predicted score (lower is faster)")
    axes.set_ylabel("measured time (ms)")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    stream = io.BytesIO()
    figure.savefig(stream, format=path.suffix.removeprefix("."))
    write_atomically(path, stream.getvalue())
