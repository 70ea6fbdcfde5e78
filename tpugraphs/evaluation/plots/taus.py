"""Tau, graph by graph."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tpugraphs.errors import InputError
from tpugraphs.evaluation.plots.figures import add_legend, label, labels, new_figure

_MOST_NAMED = 30
_WORST_NAMED = 5


def plot_taus(table: pd.DataFrame, references: pd.DataFrame | None = None) -> Figure:
    """A bar for each of up to 30 graphs, or else the sorted curve with the worst graphs named.

    Args:
        table: from `evaluate`.
        references: from `evaluate_references`, to draw beside it.
    """
    table = table.dropna(subset="kendall_tau").sort_values("kendall_tau")
    if table.empty:
        raise InputError("there is nothing to plot: no graph has two different runtimes.")
    rules = {}
    if references is not None:
        shown = references[references.id.isin(table.id) & (references.reference != "random")]
        rules = {label(name): rows for name, rows in shown.groupby("reference", sort=False)}
    few = len(table) <= _MOST_NAMED
    figure = new_figure(7.5, 1.9 + 0.28 * len(table) if few else 4.6)
    axes = figure.subplots()
    handles = (_bars if few else _curve)(axes, table, rules)
    graphs = f"{len(table):,} graph" + "s" * (len(table) > 1)
    axes.set_title(f"Mean tau {table.kendall_tau.mean():.2f}, over {graphs}")
    axes.grid(alpha=0.25, axis="x" if few else "both")
    if rules:
        add_legend(figure, handles, 5)
    return figure


def _bars(axes: Axes, table: pd.DataFrame, rules: dict[str, pd.DataFrame]) -> list[Any]:
    places = np.arange(len(table))
    handles: list[Any] = [axes.barh(places, table.kendall_tau, 0.7, alpha=0.5, label="the model")]
    for number, ((name, rows), marker) in enumerate(zip(rules.items(), cycle("osD^")), start=1):
        taus = table.id.map(rows.groupby("id").kendall_tau.mean())
        handles += axes.plot(taus, places, marker, color=f"C{number}", markersize=5, label=name)
    axes.set_yticks(places, labels(list(table.id)), parse_math=False)
    axes.axvline(0, color="black", linewidth=1)
    axes.set(
        xlabel="Kendall tau (0 is a random order)", ylabel="graph", ylim=(-0.7, len(table) - 0.3)
    )
    axes.set_xlim(min(axes.dataLim.xmin, 0) - 0.05, 1.02)
    return handles


def _curve(axes: Axes, table: pd.DataFrame, rules: dict[str, pd.DataFrame]) -> list[Any]:
    handles: list[Any] = []
    for name, rows in {"the model": table, **rules}.items():
        taus = np.sort(rows.kendall_tau.dropna())
        handles += axes.plot(np.linspace(0, 100, len(taus)), taus, label=name)
    worst = zip(labels(list(table.id))[:_WORST_NAMED], table.kendall_tau, strict=False)
    note = "\n".join(["lowest:", *(f"{name}   {tau:+.2f}" for name, tau in worst)])
    box = {"facecolor": "white", "edgecolor": "0.8", "alpha": 0.9}
    axes.text(97, -0.93, note, ha="right", size=8, bbox=box, parse_math=False)
    axes.set(xlabel="graphs, sorted by tau (%)", ylabel="Kendall tau (0 is a random order)")
    axes.set(xlim=(0, 100), ylim=(-1, 1.02))
    return handles
