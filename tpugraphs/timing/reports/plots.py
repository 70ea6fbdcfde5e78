"""Draws an overview of one estimate, and a plot of a time model's errors."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tpugraphs.base.figures import PANEL_INCHES, add_legend, label, new_figure
from tpugraphs.base.text import duration
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.roofline import at_peak
from tpugraphs.timing.model.timeline import Timeline
from tpugraphs.timing.reports.diagnosis.evidence import Evidence
from tpugraphs.timing.reports.evaluation import Compared
from tpugraphs.timing.reports.kernel_rows import BOUNDS, KernelEstimate, grouped
from tpugraphs.xla.kernels import Kernel

# These are from the palette of Okabe and Ito, which colour-blind readers can tell apart.
_COLOUR_OF_BOUND = dict(zip(BOUNDS, ("#0072b2", "#009e73", "#e69f00", "#cc79a7"), strict=True))
_MOST_BARS = 12  # Further kernels share one bar.
_MOST_MEMORY_POINTS = 20_000  # A loop that would need more points is drawn as a flat line.
_CROWD_OF_POINTS = 1000  # From this many points on, they are drawn smaller so as to overlap less.
# The device's memory is marked only if it is less than this many times the program's peak. A higher
# line would squash the curve of the memory in use.
_FARTHEST_LIMIT_IN_PEAKS = 4
_BYTES_PER_GIB = 2**30
_FLOPS_PER_TFLOP = 1e12


def plot_estimate(name: str, kernels: Sequence[KernelEstimate], evidence: Evidence) -> Figure:
    """Returns a figure with a roofline chart, a breakdown of the time, and the memory over time."""
    cluster = evidence.plan.cluster
    call_seconds = evidence.prediction.total
    figure = new_figure(12, 7)
    panels = figure.subplot_mosaic(
        [["roofline", "breakdown"], ["memory", "memory"]], height_ratios=[2, 1]
    )
    _draw_roofline(panels["roofline"], kernels, call_seconds, cluster.device)
    _draw_breakdown(panels["breakdown"], grouped(kernels), call_seconds)
    _draw_memory(panels["memory"], evidence)
    subject = label(f"{name} on {cluster}")
    figure.suptitle(f"{subject}: {duration(call_seconds)}, predicted", parse_math=False)
    _add_legend_of_bounds(figure)
    return figure


def estimate_panels(kernels: Sequence[KernelEstimate], evidence: Evidence) -> dict[str, Figure]:
    """Returns the panels of `plot_estimate` as a figure each, which a narrow page can stack."""
    call_seconds = evidence.prediction.total
    breakdown = new_figure(*PANEL_INCHES)
    _draw_breakdown(breakdown.subplots(), grouped(kernels), call_seconds)
    _add_legend_of_bounds(breakdown)
    roofline = new_figure(*PANEL_INCHES)
    _draw_roofline(roofline.subplots(), kernels, call_seconds, evidence.plan.cluster.device)
    _add_legend_of_bounds(roofline)
    memory = new_figure(*PANEL_INCHES)
    _draw_memory(memory.subplots(), evidence)
    return {
        "The kernels that take longest": breakdown,
        "The memory in use during a call": memory,
        "The matmuls under the device's roofline": roofline,
    }


def plot_errors(programs: Sequence[Compared]) -> Figure:
    """Returns a scatter plot of each kernel's measured time against its predicted time."""
    rows = [row for program in programs for row in program["kernels"] if row["measured_seconds"]]
    predicted = [row["seconds"] for row in rows]
    measured = [row["measured_seconds"] for row in rows]
    colours = [_COLOUR_OF_BOUND[row["bound"]] for row in rows]
    area = 14 if len(rows) < _CROWD_OF_POINTS else 4
    diagonal = [min(predicted + measured, default=1e-6), max(predicted + measured, default=1)]

    figure = new_figure(5.6, 5.6)
    axes = figure.subplots()
    axes.scatter(predicted, measured, s=area, c=colours, alpha=0.6, lw=0)
    axes.plot(diagonal, diagonal, color="0.4", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="predicted seconds", ylabel="measured seconds")
    axes.set_title("Kernels above the line ran slower than predicted", size=10)
    _add_legend_of_bounds(figure)
    return figure


def _draw_roofline(
    axes: Axes, kernels: Sequence[KernelEstimate], call_seconds: float, device: Device
) -> None:
    """Draws each matmul kernel's FLOPs per second against its FLOPs per byte.

    A line above the points, the *roof*, shows the most that the device's peak rates allow.
    """
    shown = [kernel for kernel in kernels if kernel.flops and kernel.bytes]
    intensities = [kernel.flops / kernel.bytes for kernel in shown]

    # The roof rises with the memory's bandwidth up to the ridge point, and is flat beyond it.
    ridge = device.matrix_flops / device.memory_bandwidth
    lowest = min([ridge / 30, *intensities])
    highest = max([ridge * 5, *intensities])
    corners = np.array([lowest / 2, ridge, highest * 2])
    # These are the times of a kernel that moves one byte, and so does `corners` FLOPs.
    matrix_seconds, memory_seconds = at_peak(device, corners, 1)
    roof = corners / np.maximum(matrix_seconds, memory_seconds)
    axes.plot(corners, roof / _FLOPS_PER_TFLOP, color="0.4")

    rates = [kernel.flops / kernel.seconds / _FLOPS_PER_TFLOP for kernel in shown]
    areas = [12 + 900 * kernel.total_seconds / call_seconds for kernel in shown]
    colours = [_COLOUR_OF_BOUND[kernel.bound] for kernel in shown]
    axes.scatter(intensities, rates, s=areas, c=colours, alpha=0.6, lw=0)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte", ylabel="TFLOP/s")
    axes.set_title("Kernels with matmuls, under the peak. Area is time", size=10)


def _draw_breakdown(
    axes: Axes, rows: Sequence[tuple[str, KernelEstimate]], call_seconds: float
) -> None:
    """Draws a bar for each of the costliest groups of kernels, and one stacked bar for the rest.

    Each of the `rows` is a group's title and its merged kernels, as `grouped` returns them.
    """
    names = []
    percents = []
    colours = []
    for title, kernel in rows[:_MOST_BARS]:
        file_and_line = PurePath(kernel.source or "").name
        names.append(label(f"{title} {file_and_line}"))
        percents.append(100 * kernel.total_seconds / call_seconds)
        colours.append(_COLOUR_OF_BOUND[kernel.bound])
    axes.barh(range(len(names)), percents, color=colours)

    others = [kernel for _, kernel in rows[_MOST_BARS:]]
    if others:
        _draw_stacked_bar(axes, len(names), others, call_seconds)
        names.append(f"{len(others):,} others")
    axes.set_yticks(range(len(names)), names, size=8, parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("% of the time")
    axes.set_title("Where the time goes", size=10)


def _draw_stacked_bar(
    axes: Axes, position: int, kernels: Sequence[KernelEstimate], call_seconds: float
) -> None:
    """Draws one bar for all these kernels, with a part for each limiting resource."""
    left = 0.0
    for bound, colour in _COLOUR_OF_BOUND.items():
        seconds = sum(kernel.total_seconds for kernel in kernels if kernel.bound == bound)
        percent = 100 * seconds / call_seconds
        if percent:  # A bar of no width would make Matplotlib leave no margin after the last bar.
            axes.barh(position, percent, left=left, color=colour)
        left += percent


def _draw_memory(axes: Axes, evidence: Evidence) -> None:
    """Draws the bytes in use over one call, with lines at the peak and at the device's limit."""
    plan = evidence.plan
    timeline = evidence.prediction.timeline
    points = sorted(_memory_points(timeline, plan.usage.levels, 0, _MOST_MEMORY_POINTS))
    if not points:
        points = [(0, plan.peak_bytes)]
    _, last_level = points[-1]
    points.append((timeline.seconds, last_level))
    seconds, levels = np.array(points).T
    axes.fill_between(seconds * 1e3, levels / _BYTES_PER_GIB, step="post", color="0.6", lw=0)

    peak_gib = plan.peak_bytes / _BYTES_PER_GIB
    limit_gib = plan.cluster.device.memory_bytes / _BYTES_PER_GIB
    _mark_level(axes, "the peak", peak_gib, side="left")
    highest_gib = peak_gib
    if limit_gib < _FARTHEST_LIMIT_IN_PEAKS * peak_gib:
        _mark_level(axes, "a device's memory", limit_gib, side="right")
        highest_gib = max(peak_gib, limit_gib)
    top = 1.15 * highest_gib if highest_gib else None
    axes.set(xlabel="ms", ylabel="GiB", ylim=(0, top), xmargin=0)
    axes.set_title("Arrays alive on a device", size=10)


def _mark_level(axes: Axes, name: str, level: float, *, side: str) -> None:
    """Draws a dashed horizontal line, with its name at the "left" or the "right" end."""
    axes.axhline(level, color="0.2", ls="--", lw=1)
    share_of_width = 0.005 if side == "left" else 0.995
    place = (share_of_width, level)
    axes.annotate(name, place, xycoords=axes.get_yaxis_transform(), ha=side, va="bottom", size=8)


def _memory_points(
    timeline: Timeline, levels: Mapping[Kernel, float], start: float, most_points: float
) -> Iterator[tuple[float, float]]:
    """Yields the time at which each kernel starts, and the bytes in use while it runs.

    `levels` has those bytes for each kernel. A loop that has too many rounds to draw yields a
    single point, with the most bytes that it ever holds.
    """
    for kernel, offset, seconds, body, repeats in timeline.spans:
        if not body:
            if not kernel.is_async:
                yield start + offset, levels[kernel]
        elif repeats * len(body.spans) > most_points:
            body_levels = (levels[inner_kernel] for inner_kernel, _, _ in body.totals())
            yield start + offset, max(body_levels, default=levels[kernel])
        else:
            for round_number in range(round(repeats)):
                round_start = start + offset + seconds * round_number / repeats
                yield from _memory_points(body, levels, round_start, most_points / repeats)


def _add_legend_of_bounds(figure: Figure) -> None:
    patches = [Patch(color=colour, label=bound) for bound, colour in _COLOUR_OF_BOUND.items()]
    add_legend(figure, patches, len(BOUNDS))
