"""A chosen config, taken out of the dataset's encoding and put in XLA's own terms."""

from typing import Any

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import ConfigsLike, one_config
from tpugraphs.data.graph import Graph
from tpugraphs.data.schema import AXIS_SLOTS, OPCODE_IDS
from tpugraphs.errors import InputError

_WINDOWS = ("kernel_window_bounds", "output_window_bounds", "input_window_bounds")


def export_config(graph: Graph, config: ConfigsLike) -> dict[str, Any]:
    """One config, as the JSON form of the protobuf message that XLA keeps it in.

    For layout, that is an `HloModuleConfigProto`, whose `layout_config` has the minor axes of each
    configurable node's tensors. For tile, it is the `backend_config` of the kernel's instruction.
    To apply layouts to a JAX function, see `LayoutSpace`.
    """
    row = np.asarray(one_config(graph, config), np.int64)[0]
    if graph.node_config_ids is not None:
        opcodes = graph.node_opcode[graph.node_config_ids]
        return {"layout_config": [{"lists": own} for own in map(_layouts, row, opcodes)]}
    bounds = map(_bounds, row.reshape(len(_WINDOWS), -1))
    return {"window_config": dict(zip(_WINDOWS, bounds, strict=True))}


def _layouts(slots: AnyArray, opcode: int) -> list[dict[str, list[int]]]:
    """Of the output, and then of each operand."""
    tensors = slots.reshape(-1, AXIS_SLOTS)[: 2 if opcode == OPCODE_IDS["reshape"] else None]
    return [{"vals": axes[axes >= 0].tolist()} for axes in tensors]


def _bounds(summary: AnyArray) -> list[int]:
    leading, total = summary[:AXIS_SLOTS], summary[AXIS_SLOTS]
    if leading.sum() != total:
        raise InputError(
            f"this config's window has over {AXIS_SLOTS} axes, which it does not keep."
        )
    return np.trim_zeros(leading.tolist(), "b")
