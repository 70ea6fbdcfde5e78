"""Scores against runtimes, config by config."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from tpugraphs import metrics
from tpugraphs.data.arrays import AnyArray, numbers
from tpugraphs.errors import InputError, concerning
from tpugraphs.evaluation.plots.figures import add_legend, labels, new_figure

Rankings = Mapping[str, tuple[ArrayLike, ArrayLike | None]]

_MOST_DRAWN_SINGLY = 6
_MOST_DOTS = 4000
_LARGEST_K = 100
_BINS = 20


def plot_ranks(rankings: Rankings) -> Figure:
    """Predicted against measured rank: a panel for each of up to six graphs, or all pooled.

    Args:
        rankings: by graph name, `(scores, record.targets)`.
    """
    graphs = _measured(rankings)
    if len(graphs) > _MOST_DRAWN_SINGLY:
        return _pooled_ranks(list(graphs.values()))
    rows, columns = (1, len(graphs)) if len(graphs) < 4 else (2, -(-len(graphs) // 2))
    figure = new_figure(1 + 3.6 * columns, 0.6 + 3.6 * rows)
    for place, (name, (scores, targets)) in enumerate(
        zip(labels(list(graphs)), graphs.values(), strict=True), start=1
    ):
        axes, count = figure.add_subplot(rows, columns, place), len(scores)
        shown = np.random.default_rng(0).permutation(count)[:_MOST_DOTS]
        size, alpha = (20, 0.8) if count < 200 else (5, 0.6 if count < 1500 else 0.35)
        axes.plot([1, count], [1, count], color="0.6", linewidth=1)
        axes.scatter(rankdata(targets)[shown], rankdata(scores)[shown], size, alpha=alpha, lw=0)
        tau = metrics.kendall_tau(scores, targets)
        axes.set_title(f"{name}\ntau {tau:.2f}, {count:,} configs", size=10, parse_math=False)
        axes.locator_params(integer=True, nbins=5)
    figure.supxlabel("measured rank (1 is fastest)", size=10)
    figure.supylabel("predicted rank", size=10)
    return figure


def plot_slowdowns(rankings: Rankings) -> Figure:
    """How far the best of the K configs ranked first is from the best of all, against K.

    Args:
        rankings: by graph name, `(scores, record.targets)`.
    """
    graphs = _measured(rankings)
    longest = min(max(len(scores) for scores, _ in graphs.values()), _LARGEST_K)
    ks = np.unique(np.geomspace(1, longest, 21).round().astype(int))
    ours, random = (
        np.array([[metrics.slowdown(s * scale, t, k) for k in ks] for s, t in graphs.values()])
        for scale in (1, 0)
    )
    figure = new_figure()
    axes = figure.subplots()
    lines: list[Any] = []
    if len(graphs) <= _MOST_DRAWN_SINGLY:
        for name, row in zip(labels(list(graphs)), ours, strict=True):
            lines += axes.plot(ks, row, marker=".", label=name)
    else:
        low, median, high = np.quantile(ours, [0.1, 0.5, 0.9], axis=0)
        lines += axes.plot(ks, ours.mean(axis=0), label=f"mean of {len(graphs):,} graphs")
        lines += axes.plot(ks, median, "C0:", label="median")
        lines.append(axes.fill_between(ks, low, high, alpha=0.15, label="middle 80% of graphs"))
    lines += axes.plot(ks, random.mean(axis=0), "k--", label="a random order, on average")
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=1e-3, linscale=0.5)  # Slowdowns span decades, down to 0.
    axes.set(xlabel="K, the number of configs measured", ylabel="slowdown of the best of them")
    axes.set_ylim(-1e-4, 1.5 * max(axes.dataLim.ymax, 0.01))
    axes.set_title("The price of measuring only the top K")
    axes.set_xticks([k for k in (1, 2, 5, 10, 20, 50, 100) if k <= longest])
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.grid(alpha=0.25)
    add_legend(figure, lines, 2)
    return figure


def _pooled_ranks(graphs: list[tuple[AnyArray, AnyArray]]) -> Figure:
    density = np.zeros((_BINS, _BINS))
    rng = np.random.default_rng(0)
    for pair in graphs:
        # Each config is spread over its rank's width, or short lists would draw a grid.
        predicted, measured = ((rankdata(x) - rng.random(len(x))) / len(x) for x in pair)
        density += np.histogram2d(predicted, measured, _BINS, [(0, 1)] * 2, density=True)[0]
    figure = new_figure(6, 5)
    axes = figure.subplots()
    image = axes.imshow(density / len(graphs), "Blues", vmin=0, origin="lower", extent=(0, 1, 0, 1))
    figure.colorbar(image, label="configs, relative to a random order")
    axes.set(xlabel="measured rank in its graph (0% is fastest)", ylabel="predicted rank")
    axes.set_title(f"{len(graphs):,} graphs, weighted equally")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _measured(rankings: Rankings) -> dict[str, tuple[AnyArray, AnyArray]]:
    graphs = {}
    for name, (scores, targets) in rankings.items():
        if targets is None:
            continue
        with concerning(name):
            targets = numbers("targets", targets, ("configs",))
            scores, kept = numbers("scores", scores, targets.shape), ~np.isnan(targets)
        if kept.any():
            graphs[name] = scores[kept], targets[kept]
    if not graphs:
        raise InputError("there is nothing to plot: no graph has measured runtimes.")
    return graphs
