"""Explains, node by node, why a model takes one config to be faster than another."""

import numpy as np
import pandas as pd

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError
from tpugraphs.data.configs import Configs, ConfigsLike, configs_for
from tpugraphs.data.graph import Graph
from tpugraphs.data.schema import EXTRAS, OPCODES, node_name
from tpugraphs.gnn.weights import default_jax_settings
from tpugraphs.ranking.features.physics import place
from tpugraphs.ranking.features.tensors import Tensors, find_tensors, shapes_of
from tpugraphs.ranking.models.model import CostModel, scoring_of


@default_jax_settings()
def explain(
    model: CostModel, graph: Graph, configs: ConfigsLike, config: int, against: int
) -> pd.DataFrame:
    """Splits the difference between the scores of two configs among the graph's nodes.

    The table has these columns:

    - `node`, `name`, `opcode`, `shape`: the node's number, its HLO name where the graph has names,
      its opcode, and its output's shape.
    - `difference`: the node's part. With `scores = model.predict(graph, configs)`, the column adds
      up to `scores[config] - scores[against]`. So a negative part means that the node looks faster
      in `config`.
    - `layout`, `against_layout`: in each of the two configs, the minor axes of the node's output,
      input and kernel (here, a convolution's weights), or the tile sizes for a tile record. They
      are missing for a node that is not configurable, whose cost follows its neighbours'.
    - `padding`, `against_padding`: for each of those tensors, its size in TPU v3 tiles over its
      true size, to two decimals. It is None where the compiler chooses the layout.

    Args:
        model: the model whose scores to explain.
        graph: the program.
        configs: all the candidates, since a config's score can depend on the others.
        config: the index of the config to explain.
        against: the index of the config to compare it with.

    Returns:
        A table with a row for each node whose cost differs, with the largest difference first.

    Examples:
        >>> import tpugraphs as tg
        >>> record = tg.load("program.npz")  # doctest: +SKIP
        >>> model = tg.CostModel.pretrained()  # doctest: +SKIP
        >>> best = model.predict(record.graph, record.configs).argmin()  # doctest: +SKIP
        >>> why = tg.explain(model, record.graph, record.configs, best, against=0)  # doctest: +SKIP
    """
    scoring = scoring_of(model, graph)
    configs = configs_for(graph, configs)
    for index in (config, against):
        if not isinstance(index, int | np.integer) or not 0 <= index < len(configs):
            raise InputError(
                f"there is no config {index}: the {len(configs):,} configs are numbered from 0."
            )
    pair = configs[[config, against]]
    _, reference = scoring.predict(configs)
    nodes, differences = scoring.differences(pair, reference)
    largest_first = np.argsort(-np.abs(differences), kind="stable")
    shown = largest_first[: np.count_nonzero(differences)]
    nodes = nodes[shown]

    shapes, ranks = shapes_of(graph, nodes)
    table = pd.DataFrame(
        {
            "node": nodes,
            "name": [node_name(graph.extras, node) for node in nodes],
            "opcode": [OPCODES[opcode] for opcode in graph.node_opcode[nodes]],
            "shape": [
                f"[{_joined(dims[:rank])}]" for dims, rank in zip(shapes, ranks, strict=True)
            ],
            "difference": differences[shown],
        }
    )
    choices = _tile_columns(pair, nodes) if pair.kind == "tile" else _layout_columns(graph, pair)
    return table.join(choices, on="node")


def _layout_columns(graph: Graph, pair: Configs) -> pd.DataFrame:
    """Returns the layouts and paddings of both configs, indexed by configurable node."""
    tensors = find_tensors(graph, EXTRAS)
    layouts, against_layouts = np.asarray(pair, int)  # Each is [configurable nodes, 18].
    columns = {
        "layout": _layout_texts(tensors, layouts),
        "against_layout": _layout_texts(tensors, against_layouts),
        "padding": _paddings(tensors, layouts),
        "against_padding": _paddings(tensors, against_layouts),
    }
    return pd.DataFrame(columns, index=graph.node_config_ids)


def _paddings(tensors: Tensors, layouts: AnyArray) -> list[tuple[float | None, ...]]:
    """Returns, for each configurable node, the padding ratio of each tensor that it has."""
    placement = place(tensors, np.arange(len(layouts)), layouts)
    ratios = np.where(placement.chosen, placement.padding.round(2), None)  # type: ignore[call-overload]
    exists = tensors.nodes >= 0  # [configurable nodes, 3]
    return [tuple(row[mask]) for row, mask in zip(ratios, exists, strict=True)]


def _layout_texts(tensors: Tensors, layouts: AnyArray) -> list[str]:
    """Returns a text such as "{1,0} auto" for each configurable node, with a word per tensor."""
    by_tensor = layouts.reshape(tensors.shapes.shape)  # [configurable nodes, 3, axes]
    exists = tensors.nodes >= 0
    has_layout = (by_tensor >= 0).any(axis=2)
    texts = []
    for node_layouts, is_shown in zip(by_tensor, exists | has_layout, strict=True):
        texts.append(" ".join(_axes_text(axes) for axes in node_layouts[is_shown]))
    return texts


def _axes_text(axes: AnyArray) -> str:
    """Writes one tensor's minor axes, which are padded with -1, as XLA does."""
    if axes.max() < 0:
        return "auto"
    return "{" + _joined(axes[axes >= 0]) + "}"


def _tile_columns(pair: Configs, nodes: AnyArray) -> pd.DataFrame:
    """Returns the tile sizes of both configs, which are the same for all of these nodes."""
    features, against_features = np.asarray(pair)
    columns = {
        "layout": _tile_text(features),
        "against_layout": _tile_text(against_features),
        "padding": np.nan,
        "against_padding": np.nan,
    }
    return pd.DataFrame(columns, index=nodes)


def _tile_text(features: AnyArray) -> str:
    """Writes the kernel's, the output's and the input's window sizes, as in "[] [8,1] []"."""
    windows = features.reshape(3, -1)[:, :-2]  # Each window's last two are its sum and product.
    return " ".join(f"[{_joined(sizes[sizes > 0])}]" for sizes in windows)


def _joined(values: AnyArray) -> str:
    return ",".join(f"{value:.0f}" for value in values)
