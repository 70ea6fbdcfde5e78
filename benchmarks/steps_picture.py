"""Draws the README's plot of predicted against measured steps, each with its source left out.

python -m benchmarks.steps_picture docs/steps.png
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib.ticker import FuncFormatter

from benchmarks.time_steps import Judged, errors, judge, parts_of
from tpugraphs.base.figures import new_figure, save_figure


def draw(on_tpus: Sequence[Judged], on_gpus: Sequence[Judged], path: Path) -> None:
    """Writes the plot to this file."""
    tpu_parts = parts_of(on_tpus)
    series = [
        ("training on TPUs", tpu_parts["training"], "#0072b2", "o"),
        ("training on GPUs", on_gpus, "#009e73", "s"),
        ("other architectures", tpu_parts["other architectures"], "#e69f00", "D"),
        ("decoding on TPUs", tpu_parts["decoding"], "#cc79a7", "^"),
    ]
    figure = new_figure(6.4, 5.4)
    axes = figure.subplots()
    for name, rows, colour, marker in series:
        measured = [row.step.step_seconds for row in rows]
        predicted = [row.estimate.seconds for row in rows]
        label = f"{name}: {len(rows)} steps, {errors(rows).mean():.0%} off on average"
        axes.scatter(measured, predicted, 20, colour, marker=marker, linewidths=0, label=label)

    all_seconds = [row.step.step_seconds for row in on_tpus]
    diagonal = [min(all_seconds) / 2, max(all_seconds) * 2]
    axes.plot(diagonal, diagonal, color="0.4", linewidth=1, zorder=0)
    axes.set(xscale="log", yscale="log", xlabel="measured seconds", ylabel="predicted seconds")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set_title("Published steps, each predicted with its source left out of the fit", size=10)
    axes.legend(frameon=False, fontsize=9)
    save_figure(figure, path, overwrite=True)


if __name__ == "__main__":
    draw(judge("tpu"), judge("gpu"), Path(sys.argv[1]))
