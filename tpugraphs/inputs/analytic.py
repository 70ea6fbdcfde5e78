"""An estimate of what a layout config wastes, from padding and copies alone. Nothing is learned."""

import numpy as np
from numpy.typing import NDArray

from tpugraphs.data.configs import Configs, option_table, rows_per_block
from tpugraphs.data.extras import EXTRAS
from tpugraphs.data.graph import Graph
from tpugraphs.inputs.chains import find_chains
from tpugraphs.inputs.physics import place
from tpugraphs.inputs.tensors import find_tensors

# The published peaks of a TPU v3 chip. Only their ratio affects a ranking.
_FLOPS_PER_SECOND = 123e12
_BYTES_PER_SECOND = 900e9


def wasted_seconds(graph: Graph, configs: Configs) -> NDArray[np.float64]:
    """`[configs]`: computing and moving needless padding, and copying between unlike layouts."""
    tensors, table = find_tensors(graph, EXTRAS), option_table(configs)
    columns = table.columns
    placed = place(tensors, columns, table.rows)
    extra = placed.excess - 1
    by_option = tensors.flops[columns] * extra[:, 0] / _FLOPS_PER_SECOND
    by_option += (tensors.sizes[columns] * extra).sum(axis=1) / _BYTES_PER_SECOND

    pairs, axes = find_chains(graph, tensors)
    # A copy reads and writes, and the compiler can put it at the smaller end of the chain.
    by_pair = 2 * tensors.sizes.ravel()[pairs].min(axis=1) / _BYTES_PER_SECOND
    minors = np.where(placed.chosen, placed.minor, -1)
    seconds, step = np.zeros(len(configs)), 16 * rows_per_block(len(table.counts))
    for first in range(0, len(configs), step):
        rows = configs.choices[first : first + step] + table.starts[:-1]
        near, far = (minors[rows[:, ends // 3], ends % 3] for ends in pairs.T)
        copied = (near >= 0) & (far >= 0) & (axes[np.arange(len(pairs)), near] != far)
        seconds[first : first + step] = by_option[rows].sum(axis=1) + copied @ by_pair
    return seconds
