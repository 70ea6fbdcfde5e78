"""Draws the README's plot of predicted against measured steps, each with its source left out.

python -m benchmarks.steps_picture docs/steps.png
"""

import sys
from pathlib import Path

from matplotlib.ticker import FuncFormatter

from benchmarks.judged_steps import HEADLINE, Judged, errors
from benchmarks.time_models import judged_models
from benchmarks.time_steps import parts_on
from tpugraphs.base.figures import new_figure, save_figure

# Each family has a title, a colour and a marker. People who confuse red and green can tell the
# colours apart.
_FAMILIES = {
    "training": ("language models, training", "#0072b2", "o"),
    "decoding": ("language models, decoding", "#56b4e9", "v"),
    "lora": ("LoRA", "#0072b2", "X"),
    "pipeline": ("pipelines", "#000000", "P"),
    "bert": ("BERT", "#cc79a7", "D"),
    "t5": ("T5", "#cc79a7", "^"),
    "vit": ("vision transformers", "#009e73", "^"),
    "resnet": ("ResNets", "#009e73", "s"),
    "efficientnet": ("EfficientNets", "#000000", "*"),
    "unet": ("diffusion U-Nets", "#e69f00", "s"),
    "dit": ("diffusion transformers", "#d55e00", "D"),
}


def rows_by_family() -> dict[str, list[Judged]]:
    """Returns all timed steps, under the keys of `_FAMILIES`."""
    on_tpus = parts_on("tpu")
    training = [*on_tpus["training"], *on_tpus["other architectures"], *parts_on("gpu")["training"]]
    families = {"training": training, "decoding": on_tpus["decoding"]}
    for row in judged_models():
        families.setdefault(row.step.family, []).append(row)
    return families


def draw(families: dict[str, list[Judged]], path: Path) -> None:
    """Writes the plot to this file."""
    figure = new_figure(7.2, 6.2)
    axes = figure.subplots()
    for family, (title, colour, marker) in _FAMILIES.items():
        rows = families[family]
        measured = [row.step.step_seconds for row in rows]
        predicted = [row.seconds[HEADLINE] for row in rows]
        label = f"{title}: {len(rows)} steps, {errors(rows).mean():.0%} off"
        axes.scatter(measured, predicted, 22, colour, marker=marker, linewidths=0, label=label)

    all_seconds = [row.step.step_seconds for rows in families.values() for row in rows]
    diagonal = [min(all_seconds) / 2, max(all_seconds) * 2]
    axes.plot(diagonal, diagonal, color="0.4", linewidth=1, zorder=0)
    axes.set(xscale="log", yscale="log", xlabel="measured seconds", ylabel="predicted seconds")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set_title("Published steps, each predicted with its source left out of the fit", size=10)
    axes.legend(frameon=False, fontsize=8, title="mean error", title_fontsize=8, alignment="left")
    save_figure(figure, path, overwrite=True)


if __name__ == "__main__":
    draw(rows_by_family(), Path(sys.argv[1]))
