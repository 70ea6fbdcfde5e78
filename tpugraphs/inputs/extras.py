"""Node values from a graph's extras."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tpugraphs.data import schema
from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.extras import WIDTHS, Extra
from tpugraphs.data.graph import Graph
from tpugraphs.data.opcodes import OPCODE_IDS

# `axis_counts` adds no values: it corrects the official ones.
_VALUES = {**WIDTHS, "axis_counts": 0, "operands": 2 * (schema.AXIS_SLOTS + 1)}


def extra_width(extras: Sequence[Extra]) -> int:
    return sum(_VALUES[name] for name in extras)


def extra_values(graph: Graph, nodes: NDArray[np.int64], extras: Sequence[Extra]) -> list[AnyArray]:
    """`[nodes, values]` for each extra. One that the graph lacks is NaN, to be read as average."""
    values = []
    for name in filter(_VALUES.get, extras):
        if name not in graph.extras:
            values.append(np.full((len(nodes), _VALUES[name]), np.nan))
        else:
            values.append(
                (_by_position(graph) if name == "operands" else graph.extras[name])[nodes]
            )
    return values


def _by_position(graph: Graph) -> AnyArray:
    """For positions 0 and 1: that operand's shape, and how many products take the node there."""
    pairs = graph.extras["operands"]
    consumers, operands = pairs[np.argsort(pairs[:, 0], kind="stable")].T
    positions = np.arange(len(pairs)) - np.searchsorted(consumers, consumers)
    products = np.isin(graph.node_opcode[consumers], [OPCODE_IDS["convolution"], OPCODE_IDS["dot"]])
    values = np.zeros((len(graph.node_feat), 2, schema.AXIS_SLOTS + 1), np.float32)
    for position in (0, 1):
        here = positions == position
        values[consumers[here], position, :-1] = graph.node_feat[operands[here], schema.SHAPE]
        values[:, position, -1] = np.bincount(operands[here & products], minlength=len(values))
    return values.reshape(len(values), -1)
