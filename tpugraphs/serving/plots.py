"""Draws latency against throughput, for one server or for all that a plan has tried."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tpugraphs.base.figures import COLOURS, PANEL_INCHES, add_legend, new_figure, set_ticks
from tpugraphs.base.text import amount, duration, printable

_TITLES = {"per_token": "time of each further token", "first_token": "time to the first token"}
_DASHES = ("-", "--", ":", "-.")  # They tell apart the lines that share a colour.
_LEGEND_ROW_INCHES = 0.2


class Point(NamedTuple):
    """A server under one load. Its `note` is written beside it."""

    throughput: float
    first_token: float
    per_token: float
    note: str = ""


class Series(NamedTuple):
    """One server under rising loads, and the load at which it is meant to run, if there is one."""

    name: str
    points: Sequence[Point]
    chosen: Point | None


class Chart(NamedTuple):
    """What the two plots show. `first_token` and `per_token` are the targets, in seconds."""

    throughput_title: str
    series: Sequence[Series]
    first_token: float | None = None
    per_token: float | None = None

    def figure(self) -> Figure:
        """Returns both plots side by side."""
        width, height = PANEL_INCHES
        figure = new_figure(2 * width, height + 1)
        for axes, latency in zip(figure.subplots(ncols=2), _TITLES, strict=True):
            handles = self._draw(axes, latency)
        add_legend(figure, handles, columns=4, fontsize=8)
        return figure

    def panels(self) -> dict[str, Figure]:
        """Returns each plot as a figure of its own, by its description."""
        width, height = PANEL_INCHES
        figures = {}
        for latency, title in _TITLES.items():
            figure = new_figure(width, height + _LEGEND_ROW_INCHES * len(self.series) / 2)
            add_legend(figure, self._draw(figure.subplots(), latency), columns=2, fontsize=8)
            figures[f"The {title}, against the throughput"] = figure
        return figures

    def _draw(self, axes: Axes, latency: str) -> list[Line2D]:
        handles = []
        styles = cycle((colour, dashes) for dashes in _DASHES for colour in COLOURS)
        for series, (colour, dashes) in zip(self.series, styles, strict=False):
            xs = [point.throughput for point in series.points]
            ys = [getattr(point, latency) for point in series.points]
            marker = "." if series.points[0].note else ""
            name = printable(series.name)
            handles += axes.plot(xs, ys, color=colour, ls=dashes, marker=marker, label=name)
            for point, x, y in zip(series.points, xs, ys, strict=True):
                axes.annotate(
                    point.note, (x, y), (-4, 4), textcoords="offset points", size=8, ha="right"
                )
            if series.chosen:
                chosen = (series.chosen.throughput, getattr(series.chosen, latency))
                axes.plot(*chosen, "o", color=colour, markerfacecolor="none", markersize=10)
        target = getattr(self, latency)
        if target:
            axes.axhline(target, color="0.2", ls="--", lw=1)
            place = (0.99, target)
            axes.annotate(
                "the target",
                place,
                xycoords=axes.get_yaxis_transform(),
                ha="right",
                va="bottom",
                size=8,
            )
        axes.set(xlabel=self.throughput_title, ylabel=_TITLES[latency])
        axes.set_title("A ring marks the load that the answer is for", size=10)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(lambda value, _: amount(value) if value else "0")
        axes.locator_params(axis="x", nbins=5)
        set_ticks(axes.yaxis, axes.set_yscale, duration)
        return handles
