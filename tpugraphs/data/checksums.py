"""Telling whether two graphs or records are the same, whatever their files are called."""

import hashlib
from collections.abc import Iterable

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.configs import option_table
from tpugraphs.data.graph import Graph
from tpugraphs.data.record import Record


def graph_checksum(graph: Graph) -> str:
    """Of the program alone, so that its `default` and `random` files, and its `.pb`, agree."""
    return checksum([graph.node_feat, graph.node_opcode, graph.edge_index])


def record_checksum(record: Record) -> str:
    """Of all that training reads."""
    graph, configs = record.graph, record.configs
    arrays: list[AnyArray | None] = [graph.node_feat, graph.node_opcode, graph.edge_index]
    arrays += [graph.node_config_ids, option_table(configs).rows, configs.choices, record.targets]
    arrays += [graph.extras[name] for name in sorted(graph.extras)]
    return checksum(array for array in arrays if array is not None)


def checksum(arrays: Iterable[AnyArray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
