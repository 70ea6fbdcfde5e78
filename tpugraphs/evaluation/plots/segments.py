"""How a graph falls into segments."""

from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from tpugraphs.data.graph import Graph
from tpugraphs.errors import InputError
from tpugraphs.evaluation.plots.figures import add_legend, labels, new_figure
from tpugraphs.inputs.pruning import prune
from tpugraphs.inputs.settings import Partitioner
from tpugraphs.segment.partition import partition as partition_nodes

_MOST_CELLS = 200


def plot_segments(
    graph: Graph,
    nodes: int = 2000,
    *,
    hops: int | None = 1,
    partition: Partitioner = "metis",
    name: str = "the graph",
) -> Figure:
    """Which nodes each segment holds, and which segments the cut edges join.

    Args:
        nodes, partition: as a recipe's `segments.nodes` and `segments.partition`.
        hops: how far from a configurable node pruning keeps the graph. None keeps all of it.
        name: for the title.
    """
    if nodes < 1 or partition not in ("metis", "ranges"):
        raise InputError('nodes must be at least 1, and partition "metis" or "ranges".')
    kept, edges = prune(graph, hops)
    if len(kept) == 0:
        raise InputError(f"{name} has no configurable node, so pruning leaves nothing to cut.")
    ends = np.searchsorted(kept, edges)
    segments = partition_nodes(len(kept), ends, nodes, partition)
    joined, count = segments[ends], int(segments.max()) + 1
    figure = new_figure(10, 4.6)
    members, links = figure.subplots(1, 2, width_ratios=[4, 3])

    chosen = np.isin(kept, [] if graph.node_config_ids is None else graph.node_config_ids)
    style: dict[str, Any] = {
        "marker": "|",
        "linestyle": "",
        "markersize": min(max(90 / count, 1), 12),
    }
    groups = [(~chosen, -0.2, "0.6", "other node"), (chosen, 0.2, "C3", "configurable node")]
    handles = [
        members.plot(kept[mask], segments[mask] + shift, color=colour, label=text, **style)[0]
        for mask, shift, colour, text in groups
        if mask.any()
    ]
    members.set(xlabel="node, in program order", ylabel="segment", ylim=(-0.5, count - 0.5))
    add_legend(figure, handles, markerscale=12 / style["markersize"])

    span = (-0.5, count - 0.5)
    cells = np.histogram2d(joined[:, 0], joined[:, 1], min(count, _MOST_CELLS), [span] * 2)[0]
    scale = LogNorm(1, max(cells.max(), 10))
    image = links.imshow(cells, "viridis_r", scale, origin="lower", extent=(*span, *span))
    figure.colorbar(image, label="edges; those off the diagonal are cut")
    links.set(xlabel="the operand's segment", ylabel="the consumer's segment")
    for axes in (members, links):
        axes.locator_params(integer=True, min_n_ticks=1)
    cut = np.count_nonzero(joined[:, 0] != joined[:, 1]) / max(len(joined), 1)
    figure.suptitle(
        f"{labels([name])[0]}: {len(kept):,} of {len(graph.node_feat):,} nodes kept, in {count:,} "
        f"segment{'s' * (count > 1)}; {cut:.0%} of their edges cut",
        parse_math=False,
    )
    return figure
