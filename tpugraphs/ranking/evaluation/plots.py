"""Draws rankings, training runs and segments, as Matplotlib figures that need no screen."""

import math
from collections.abc import Iterable, Mapping
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from tpugraphs import metrics
from tpugraphs.base.arrays import AnyArray, numbers
from tpugraphs.base.errors import InputError, concerning
from tpugraphs.base.figures import add_legend, label, new_figure
from tpugraphs.base.files import StrPath
from tpugraphs.base.text import counted
from tpugraphs.data.graph import Graph
from tpugraphs.data.loading import RecordsLike
from tpugraphs.data.record import shared_collection
from tpugraphs.gnn.log import read_log
from tpugraphs.ranking.evaluation.report import Scored, labelled, scored
from tpugraphs.ranking.models.predictor import Predictor, kind_of
from tpugraphs.ranking.sharing.graph import prune
from tpugraphs.segment.partition import Partitioner, partition as partition_nodes

Rankings = Mapping[str, tuple[ArrayLike, ArrayLike | None]]  # Each graph's scores and targets.

_MOST_GRAPHS_DRAWN_SINGLY = 6  # More graphs are pooled into one picture.
_MOST_DOTS = 4000  # A panel shows a sample of a graph with more configs.
_LARGEST_K = 100  # The slowdown is drawn for up to this many measured configs.
_RANK_BINS = 20  # The pooled ranks have this many bins along each axis.
_MOST_BARS = 30  # The names of more graphs would not be legible, so their taus make a curve.
_WORST_GRAPHS_NAMED = 5  # A note beside that curve names this many.
_MOST_CELLS_PER_SIDE = 200  # With more segments, several share a cell of the picture of edges.
_CURVE_TITLES = {
    "loss": "training loss",
    "valid_kendall_tau": "validation tau",
}  # By the log's key.


class _Ranking(NamedTuple):
    """The scores and the targets of those configs of a graph that have a runtime."""

    scores: AnyArray
    targets: AnyArray


def plot_ranks(rankings: Predictor | Rankings, records: RecordsLike | None = None) -> Figure:
    """Plots each config's predicted rank against its measured rank.

    Up to six graphs get a panel each. More are pooled into one picture of the density.

    Args:
        rankings: any `Predictor`, or a mapping from a graph's name to `(scores, record.targets)`.
        records: the records for a predictor to rank, as for `evaluate`.

    Returns:
        A Matplotlib figure. A notebook shows it, and its `savefig` method writes it to a file.

    Examples:
        >>> import tpugraphs as tg
        >>> scores = [0.1, 0.3, 0.2]
        >>> runtimes = [10, 20, 30]
        >>> figure = tg.plot_ranks({"my program": (scores, runtimes)})
        >>> figure.savefig("ranks.png")  # doctest: +SKIP
    """
    graphs = _measured_rankings(rankings, records)
    if len(graphs) > _MOST_GRAPHS_DRAWN_SINGLY:
        return _pooled_ranks(list(graphs.values()))
    rows = 1 if len(graphs) < 4 else 2
    columns = math.ceil(len(graphs) / rows)
    figure = new_figure(1 + 3.6 * columns, 0.6 + 3.6 * rows)
    named_rankings = zip(_labels(graphs), graphs.values(), strict=True)
    for panel, (name, ranking) in enumerate(named_rankings, start=1):
        _draw_ranks(figure.add_subplot(rows, columns, panel), name, ranking)
    figure.supxlabel("measured rank (1 is fastest)", size=10)
    figure.supylabel("predicted rank", size=10)
    return figure


def _draw_ranks(axes: Axes, name: str, ranking: _Ranking) -> None:
    count = len(ranking.scores)
    shown = np.random.default_rng(0).permutation(count)[:_MOST_DOTS]
    measured_ranks = rankdata(ranking.targets)[shown]
    predicted_ranks = rankdata(ranking.scores)[shown]
    dot_size, opacity = _dot_style(count)
    axes.plot([1, count], [1, count], color="0.6", linewidth=1)
    axes.scatter(measured_ranks, predicted_ranks, dot_size, alpha=opacity, linewidth=0)
    tau = metrics.kendall_tau(ranking.scores, ranking.targets)
    axes.set_title(f"{name}\ntau {tau:.2f}, {count:,} configs", size=10, parse_math=False)
    axes.locator_params(integer=True, nbins=5)


def _dot_style(count: int) -> tuple[int, float]:
    """Returns the size and the opacity at which so many dots can still be told apart."""
    if count < 200:
        return 20, 0.8
    if count < 1500:
        return 5, 0.6
    return 5, 0.35


def _pooled_ranks(graphs: list[_Ranking]) -> Figure:
    """Draws the mean over the graphs of a 2D histogram of predicted and measured ranks."""
    density = np.zeros((_RANK_BINS, _RANK_BINS))
    rng = np.random.default_rng(0)
    unit_square = [(0, 1), (0, 1)]
    for scores, targets in graphs:
        predicted = _jittered_ranks(scores, rng)
        measured = _jittered_ranks(targets, rng)
        histogram, _, _ = np.histogram2d(predicted, measured, _RANK_BINS, unit_square, density=True)
        density += histogram
    figure = new_figure(6, 5)
    axes = figure.subplots()
    image = axes.imshow(density / len(graphs), "Blues", vmin=0, origin="lower", extent=(0, 1, 0, 1))
    figure.colorbar(image, label="configs, relative to a random order")
    axes.set(xlabel="measured rank in its graph (0% is fastest)", ylabel="predicted rank")
    axes.set_title(f"{len(graphs):,} graphs, weighted equally")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _jittered_ranks(values: AnyArray, rng: np.random.Generator) -> AnyArray:
    """Returns ranks from 0 to 1, each moved within its width, or short lists would draw a grid."""
    return (rankdata(values) - rng.random(len(values))) / len(values)


def plot_slowdowns(rankings: Predictor | Rankings, records: RecordsLike | None = None) -> Figure:
    """Plots how much slower the best of the first K configs is than the best of all, against K.

    Up to six graphs get a line each. Of more, it shows the mean, the median and the middle 80%. A
    dashed line shows what a random order would give.

    Args:
        rankings: any `Predictor`, or a mapping from a graph's name to `(scores, record.targets)`.
        records: the records for a predictor to rank, as for `evaluate`.

    Returns:
        A Matplotlib figure. A notebook shows it, and its `savefig` method writes it to a file.

    Examples:
        >>> import tpugraphs as tg
        >>> scores = [0.2, 0.1, 0.3]
        >>> runtimes = [10, 20, 30]
        >>> figure = tg.plot_slowdowns({"my program": (scores, runtimes)})
        >>> figure.savefig("slowdowns.png")  # doctest: +SKIP
    """
    graphs = _measured_rankings(rankings, records)
    most_configs = max(len(ranking.scores) for ranking in graphs.values())
    largest_k = min(most_configs, _LARGEST_K)
    ks = np.unique(np.geomspace(1, largest_k, 21).round().astype(int))
    slowdowns = _slowdowns(graphs.values(), ks)
    # Tied scores give the expected slowdown of a random order.
    all_tied = [_Ranking(0 * scores, targets) for scores, targets in graphs.values()]
    random_slowdowns = _slowdowns(all_tied, ks)

    figure = new_figure()
    axes = figure.subplots()
    handles: list[Artist] = []
    if len(graphs) <= _MOST_GRAPHS_DRAWN_SINGLY:
        for name, row in zip(_labels(graphs), slowdowns, strict=True):
            handles += axes.plot(ks, row, marker=".", label=name)
    else:
        low, median, high = np.quantile(slowdowns, [0.1, 0.5, 0.9], axis=0)
        handles += axes.plot(ks, slowdowns.mean(axis=0), label=f"mean of {len(graphs):,} graphs")
        handles += axes.plot(ks, median, "C0:", label="median")
        handles.append(axes.fill_between(ks, low, high, alpha=0.15, label="middle 80% of graphs"))
    random_mean = random_slowdowns.mean(axis=0)
    handles += axes.plot(ks, random_mean, "k--", label="a random order, on average")
    _format_slowdown_axes(axes, largest_k)
    add_legend(figure, handles, columns=2)
    return figure


def _slowdowns(graphs: Iterable[_Ranking], ks: AnyArray) -> AnyArray:
    """Returns the `[graphs, ks]` top-K slowdowns."""
    rows = []
    for scores, targets in graphs:
        rows.append([metrics.slowdown(scores, targets, k) for k in ks])
    return np.array(rows)


def _format_slowdown_axes(axes: Axes, largest_k: int) -> None:
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=1e-3, linscale=0.5)  # Slowdowns span decades, down to 0.
    axes.set(xlabel="K, the number of configs measured", ylabel="slowdown of the best of them")
    axes.set_ylim(-1e-4, 1.5 * max(axes.dataLim.ymax, 0.01))
    axes.set_title("The price of measuring only the top K")
    axes.set_xticks([k for k in (1, 2, 5, 10, 20, 50, 100) if k <= largest_k])
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    axes.grid(alpha=0.25)


def add_ranking(rankings: dict[str, Any], graph: Scored) -> None:
    """Adds a graph's scores and targets under its id. A prime tells apart those that share one."""
    name = graph.record.id
    while name in rankings:
        name += "'"
    rankings[name] = graph.scores, graph.record.targets


def _measured_rankings(
    rankings: Predictor | Rankings, records: RecordsLike | None
) -> dict[str, _Ranking]:
    """Returns the checked ranking of each graph that has runtimes, by its name."""
    if not isinstance(rankings, Mapping):
        rankings = _rankings_by(rankings, records)
    graphs = {}
    for name, (scores, targets) in rankings.items():
        if targets is None:
            continue
        with concerning(name):
            targets = numbers("targets", targets, ("configs",))
            scores = numbers("scores", scores, targets.shape)
        is_measured = ~np.isnan(targets)
        if is_measured.any():
            graphs[name] = _Ranking(scores[is_measured], targets[is_measured])
    if not graphs:
        raise InputError("there is nothing to plot: no graph has measured runtimes.")
    return graphs


def _rankings_by(model: Predictor, records: RecordsLike | None) -> Rankings:
    if records is None:
        raise InputError("a predictor needs records to rank. Give them as the second argument.")
    rankings: dict[str, tuple[ArrayLike, ArrayLike | None]] = {}
    for record in labelled(records, kind_of(model), None, skip_bad=False, progress=False):
        add_ranking(rankings, scored(model, record))
    return rankings


def plot_taus(table: pd.DataFrame, references: pd.DataFrame | None = None) -> Figure:
    """Plots Kendall's tau of each graph.

    Up to 30 graphs get a bar each. More make a sorted curve, beside which the worst are named.

    Args:
        table: a table from `evaluate`.
        references: a table from `evaluate_references`, whose taus are drawn beside the model's.

    Returns:
        A Matplotlib figure. A notebook shows it, and its `savefig` method writes it to a file.

    Examples:
        >>> import pandas as pd
        >>> import tpugraphs as tg
        >>> table = pd.DataFrame({"id": ["bert", "resnet"], "kendall_tau": [0.4, 0.7]})
        >>> figure = tg.plot_taus(table)
        >>> figure.savefig("taus.png")  # doctest: +SKIP
    """
    table = table.dropna(subset="kendall_tau").sort_values("kendall_tau")
    if table.empty:
        raise InputError("there is nothing to plot: no graph has two different runtimes.")
    by_reference = {}
    if references is not None:
        shown = references[references.id.isin(table.id) & (references.reference != "random")]
        by_reference = {label(name): rows for name, rows in shown.groupby("reference", sort=False)}

    if len(table) <= _MOST_BARS:
        figure = new_figure(7.5, 1.9 + 0.28 * len(table))
        axes = figure.subplots()
        handles = _draw_tau_bars(axes, table, by_reference)
    else:
        figure = new_figure(7.5, 4.6)
        axes = figure.subplots()
        handles = _draw_tau_curves(axes, table, by_reference)
    axes.set_title(f"Mean tau {table.kendall_tau.mean():.2f}, over {counted(len(table), 'graph')}")
    if by_reference:
        add_legend(figure, handles, columns=5)
    return figure


def _draw_tau_bars(
    axes: Axes, table: pd.DataFrame, by_reference: dict[str, pd.DataFrame]
) -> list[Any]:
    """Draws the model's taus as bars and the references' as markers. Returns the legend's items."""
    positions = np.arange(len(table))
    bars = axes.barh(positions, table.kendall_tau, 0.7, alpha=0.5, label="the model")
    handles: list[Any] = [bars]
    markers = cycle("osD^v")
    for number, (name, rows) in enumerate(by_reference.items(), start=1):
        taus = table.id.map(rows.groupby("id").kendall_tau.mean())
        colour = f"C{number}"
        handles += axes.plot(taus, positions, next(markers), color=colour, markersize=5, label=name)
    axes.set_yticks(positions, _labels(table.id), parse_math=False)
    axes.axvline(0, color="black", linewidth=1)
    axes.set(xlabel="Kendall tau (0 is a random order)", ylabel="graph")
    axes.set_ylim(-0.7, len(table) - 0.3)
    axes.set_xlim(min(axes.dataLim.xmin, 0) - 0.05, 1.02)
    axes.grid(alpha=0.25, axis="x")
    return handles


def _draw_tau_curves(
    axes: Axes, table: pd.DataFrame, by_reference: dict[str, pd.DataFrame]
) -> list[Artist]:
    """Draws the sorted taus of the model and of each reference, and returns the legend's items."""
    handles: list[Artist] = []
    for name, rows in {"the model": table, **by_reference}.items():
        taus = np.sort(rows.kendall_tau.dropna())
        handles += axes.plot(np.linspace(0, 100, len(taus)), taus, label=name)
    worst = zip(_labels(table.id)[:_WORST_GRAPHS_NAMED], table.kendall_tau, strict=False)
    note = "\n".join(["lowest:", *(f"{name}   {tau:+.2f}" for name, tau in worst)])
    box = {"facecolor": "white", "edgecolor": "0.8", "alpha": 0.9}
    axes.text(97, -0.93, note, ha="right", size=8, bbox=box, parse_math=False)
    axes.set(xlabel="graphs, sorted by tau (%)", ylabel="Kendall tau (0 is a random order)")
    axes.set(xlim=(0, 100), ylim=(-1, 1.02))
    axes.grid(alpha=0.25, axis="both")
    return handles


def plot_learning(folder: StrPath) -> Figure:
    """Plots a training run's loss, and its tau on the validation graphs if it had any.

    Args:
        folder: the `out` folder of `train`. The run may still be going on.

    Returns:
        A Matplotlib figure. A notebook shows it, and its `savefig` method writes it to a file.

    Examples:
        >>> import tpugraphs as tg
        >>> model = tg.train("npz/layout/xla/default", out="runs/xla")  # doctest: +SKIP
        >>> tg.plot_learning("runs/xla").savefig("learning.png")  # doctest: +SKIP
    """
    folder = Path(folder).expanduser()
    log = read_log(folder)
    keys = [key for key in _CURVE_TITLES if any(key in line for line in log)]
    figure = new_figure(1.5 + 4 * len(keys), 3.6)
    for panel, key in enumerate(keys, start=1):
        steps = [line["step"] for line in log if key in line]
        values = [line[key] for line in log if key in line]
        axes = figure.add_subplot(1, len(keys), panel)
        axes.plot(steps, values, marker="." if len(steps) < 100 else "")
        axes.set(xlabel="step", ylabel=_CURVE_TITLES[key])
        axes.set_xlim(left=0)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.25)
    figure.suptitle(f"Training of {label(folder.absolute().name)}", parse_math=False)
    return figure


def plot_segments(
    graph: Graph,
    nodes: int = 2000,
    *,
    hops: int | None = 1,
    partition: Partitioner = "metis",
    name: str = "the graph",
) -> Figure:
    """Plots how a graph is cut into segments, as training does with a graph too large for memory.

    One panel shows which nodes each segment holds, and the other which segments the edges join.

    Args:
        graph: the graph to cut.
        nodes: the most nodes in a segment, as a recipe's `segments.nodes`.
        hops: nodes that are more than this many edges from every configurable node are pruned
            before the graph is cut. With None, nothing is pruned.
        partition: "metis" or "ranges", as a recipe's `segments.partition`.
        name: what the title calls the graph.

    Returns:
        A Matplotlib figure. A notebook shows it, and its `savefig` method writes it to a file.

    Examples:
        >>> import tpugraphs as tg
        >>> record = tg.load("program.npz")  # doctest: +SKIP
        >>> tg.plot_segments(record.graph, nodes=500).savefig("segments.png")  # doctest: +SKIP
    """
    if nodes < 1 or partition not in ("metis", "ranges"):
        raise InputError('nodes must be at least 1, and partition "metis" or "ranges".')
    kept_nodes, edges = prune(graph, hops)
    if len(kept_nodes) == 0:
        raise InputError(f"{name} has no configurable node, so pruning leaves nothing to cut.")
    renumbered_edges = np.searchsorted(kept_nodes, edges)
    node_segments = partition_nodes(len(kept_nodes), renumbered_edges, nodes, partition)
    edge_segments = node_segments[renumbered_edges]  # [edges, 2]: the consumer's and the operand's.
    segment_count = int(node_segments.max()) + 1

    figure = new_figure(10, 4.6)
    node_axes, edge_axes = figure.subplots(1, 2, width_ratios=[4, 3])
    _draw_segment_nodes(figure, node_axes, graph, kept_nodes, node_segments, segment_count)
    _draw_segment_edges(figure, edge_axes, edge_segments, segment_count)
    for axes in (node_axes, edge_axes):
        axes.locator_params(integer=True, min_n_ticks=1)
    cut_edges = np.count_nonzero(edge_segments[:, 0] != edge_segments[:, 1])
    cut_share = cut_edges / max(len(edge_segments), 1)
    (title,) = _labels([name])
    figure.suptitle(
        f"{title}: {len(kept_nodes):,} of {len(graph.node_feat):,} nodes kept, in "
        f"{counted(segment_count, 'segment')}; {cut_share:.0%} of their edges cut",
        parse_math=False,
    )
    return figure


def _draw_segment_nodes(
    figure: Figure,
    axes: Axes,
    graph: Graph,
    kept_nodes: AnyArray,
    node_segments: AnyArray,
    segment_count: int,
) -> None:
    """Draws a tick for each kept node in its segment's row, with configurable nodes set apart."""
    configurable_nodes: ArrayLike = [] if graph.node_config_ids is None else graph.node_config_ids
    is_configurable = np.isin(kept_nodes, configurable_nodes)
    tick_size = min(max(90 / segment_count, 1), 12)
    groups = [
        (~is_configurable, -0.2, "0.6", "other node"),
        (is_configurable, 0.2, "C3", "configurable node"),
    ]
    handles = []
    for is_member, shift, colour, text in groups:
        if is_member.any():
            handles += axes.plot(
                kept_nodes[is_member],
                node_segments[is_member] + shift,
                color=colour,
                label=text,
                marker="|",
                linestyle="",
                markersize=tick_size,
            )
    axes.set(xlabel="node, in program order", ylabel="segment", ylim=(-0.5, segment_count - 0.5))
    add_legend(figure, handles, markerscale=12 / tick_size)


def _draw_segment_edges(
    figure: Figure, axes: Axes, edge_segments: AnyArray, segment_count: int
) -> None:
    """Draws the number of edges between each pair of segments."""
    span = (-0.5, segment_count - 0.5)
    bins = min(segment_count, _MOST_CELLS_PER_SIDE)
    consumer_segments, operand_segments = edge_segments.T
    edge_counts, _, _ = np.histogram2d(consumer_segments, operand_segments, bins, [span, span])
    scale = LogNorm(1, max(edge_counts.max(), 10))
    image = axes.imshow(edge_counts, "viridis_r", scale, origin="lower", extent=(*span, *span))
    figure.colorbar(image, label="edges; those off the diagonal are cut")
    axes.set(xlabel="the operand's segment", ylabel="the consumer's segment")


def _labels(ids: Iterable[object]) -> list[str]:
    """Returns names that fit on a plot, without the collection if all the ids share one."""
    _, short_names = shared_collection([str(graph_id) for graph_id in ids])
    return [label(name) for name in short_names]
