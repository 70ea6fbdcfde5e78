"""A training run's curves."""

from pathlib import Path

from matplotlib.figure import Figure

from tpugraphs.evaluation.plots.figures import label, new_figure
from tpugraphs.files import StrPath
from tpugraphs.training.log import read_log

_CURVES = {"loss": "training loss", "valid_kendall_tau": "validation tau"}


def plot_learning(folder: StrPath) -> Figure:
    """The loss, and tau on the validation graphs if there were any, of `train(..., out=folder)`."""
    folder = Path(folder).expanduser()
    log = read_log(folder)
    curves = [key for key in _CURVES if any(key in line for line in log)]
    figure = new_figure(1.5 + 4 * len(curves), 3.6)
    for place, key in enumerate(curves, start=1):
        axes, lines = figure.add_subplot(1, len(curves), place), [x for x in log if key in x]
        marker = "." if len(lines) < 100 else ""
        axes.plot([line["step"] for line in lines], [line[key] for line in lines], marker=marker)
        axes.set(xlabel="step", ylabel=_CURVES[key])
        axes.set_xlim(left=0)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.25)
    figure.suptitle(f"Training of {label(folder.absolute().name)}", parse_math=False)
    return figure
