"""Draws a comparison: a point for each candidate, and a frontier for each device."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tpugraphs.base.figures import COLOURS, add_legend, label, new_figure, set_ticks
from tpugraphs.base.text import amount, dollars, duration, printable, shortened
from tpugraphs.comparing.choices import described, varied
from tpugraphs.comparing.standing import (
    Candidate,
    cost_of,
    cost_range,
    frontier,
    is_lower_bound,
    peak_of,
    seconds_of,
)

_FITS = "fits"
_TOO_LARGE = "does not fit"
_LOWER_BOUND = "lower bound only"
_MARKERS = {_FITS: "o", _TOO_LARGE: "x", _LOWER_BOUND: "^"}
_LETTERS = "ABCDEFGH"  # They name the best points of the frontiers in a key.
_LETTERS_PER_DEVICE = 4
_GIB = 2**30


class _Quantity(NamedTuple):
    """What an axis shows: its title, and the function that writes the label of a tick."""

    title: str
    written: Callable[[float], str]


_MEMORY = _Quantity("peak memory of a device, GiB", "{:g}".format)
_LATENCY = _Quantity("latency of a token", duration)

_XOfCandidate = Callable[[Candidate], float]
_YOfCost = Callable[[float], float]


def plot_candidates(candidates: Sequence[Candidate], *, is_decoding: bool) -> Figure:
    """Draws time or cost against memory, or for decoding, throughput against latency."""
    figure = new_figure(10, 6)
    axes = figure.subplots()
    shown = [candidate for candidate in candidates if _has_figures(candidate)]
    horizontal = _LATENCY if is_decoding else _MEMORY
    x_of = seconds_of if is_decoding else _peak_gibibytes
    vertical, y_of = _vertical_axis(shown, is_decoding)

    handles = []
    lettered = []
    devices = dict.fromkeys(candidate.device for candidate in shown)
    for device, colour in zip(devices, cycle(COLOURS), strict=False):
        on_device = [candidate for candidate in shown if candidate.device == device]
        for candidate in on_device:
            _draw_point(axes, candidate, x_of, y_of, colour)

        unbeaten = frontier(on_device, x_of)
        xs = [x_of(candidate) for candidate in unbeaten]
        ys = [y_of(cost_of(candidate)) for candidate in unbeaten]
        handles += axes.plot(xs, ys, color=colour, label=f"frontier of {label(device)}")
        best_first = unbeaten[::-1]
        lettered += best_first[:_LETTERS_PER_DEVICE]

        # A limit that is far beyond all points would squeeze them into a corner.
        limit = on_device[0].memory_bytes / _GIB
        if not is_decoding and max(map(x_of, on_device)) > limit / 20:
            handles.append(axes.axvline(limit, color=colour, ls="--", lw=1, label="its memory"))

    _draw_key(axes, lettered, varied(candidate.choice for candidate in candidates), x_of, y_of)
    axes.set(xlabel=horizontal.title, ylabel=vertical.title)
    if shown:
        set_ticks(axes.xaxis, axes.set_xscale, horizontal.written)
        set_ticks(axes.yaxis, axes.set_yscale, vertical.written)
    handles += _marker_handles(shown)
    axes.set_title("A bar is the 80% interval of a prediction", size=10)
    add_legend(figure, handles, max(1, min(4, len(handles))))
    return figure


def _has_figures(candidate: Candidate) -> bool:
    return bool(not candidate.failure and candidate.seconds and candidate.peak_bytes)


def _vertical_axis(shown: Sequence[Candidate], is_decoding: bool) -> tuple[_Quantity, _YOfCost]:
    """Returns the vertical axis, and the function that places a candidate's `cost_of` on it."""
    first = shown[0] if shown else Candidate({})
    if is_decoding:
        if first.cost:  # Decoding alone leaves out the prompts, and so has no price to show.
            title = "tokens for the same money, as a share of the best"
            return _Quantity(title, "{:.0%}".format), lambda cost: cost_of(first) / cost
        title = "tokens a second for each chip" if first.chips else "tokens a second"
        return _Quantity(title, amount), lambda cost: 1 / cost
    work = first.work or 1
    unit = f"for a work of {work:,.10g}" if first.work else "of a call"
    if first.cost:
        dollars_per_cost = first.cost / cost_of(first)
        title = "cost of the job" if first.days else f"cost {unit}"
        return _Quantity(title, dollars), lambda cost: cost * dollars_per_cost
    title = f"time of all chips {unit}" if first.chips else f"time {unit}"
    return _Quantity(title, duration), lambda cost: cost * work


def _draw_point(
    axes: Axes, candidate: Candidate, x_of: _XOfCandidate, y_of: _YOfCost, colour: str
) -> None:
    """Draws a candidate's marker, with a bar for the interval of a prediction."""
    x = x_of(candidate)
    if candidate.interval and not candidate.measured_seconds:
        ends = [y_of(cost) for cost in cost_range(candidate)]
        axes.plot([x, x], ends, color=colour, alpha=0.25)
    axes.plot(x, y_of(cost_of(candidate)), _MARKERS[_status(candidate)], color=colour)


def _draw_key(
    axes: Axes, lettered: Sequence[Candidate], names: list[str], x_of: _XOfCandidate, y_of: _YOfCost
) -> None:
    """Puts a letter beside these candidates, and lists their choices under the plot."""
    lines = []
    for letter, candidate in zip(_LETTERS, lettered, strict=False):
        point = (x_of(candidate), y_of(cost_of(candidate)))
        axes.annotate(letter, point, (4, 4), textcoords="offset points", size=8)
        choice = printable(described(candidate.choice, names))
        lines.append(f"{letter}  {shortened(choice, 150)}")
    axes.annotate(
        "\n".join(lines),
        xy=(0, 0),
        xytext=(0, -40),
        xycoords="axes fraction",
        textcoords="offset points",
        va="top",
        size=8,
        parse_math=False,
    )


def _marker_handles(shown: Sequence[Candidate]) -> list[Line2D]:
    """Returns an entry of the legend for each marker that is in use."""
    statuses = {_status(candidate) for candidate in shown}
    return [
        Line2D([], [], color="0.3", marker=marker, ls="", label=status)
        for status, marker in _MARKERS.items()
        if status in statuses
    ]


def _status(candidate: Candidate) -> str:
    if candidate.fits is False:
        return _TOO_LARGE
    return _LOWER_BOUND if is_lower_bound(candidate) else _FITS


def _peak_gibibytes(candidate: Candidate) -> float:
    return peak_of(candidate) / _GIB
