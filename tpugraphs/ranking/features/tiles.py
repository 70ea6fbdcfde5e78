"""What a tile config costs a kernel on a TPU v3, as the terms of a roofline.

A kernel works through its output in steps, one window at a time. A config gives the window's bounds
from the major axis to the minor one, with the last two in whole tiles of 8 x 128 elements. A
convolution also has a window on its weights.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray
from tpugraphs.data import schema
from tpugraphs.data.graph import Graph
from tpugraphs.data.schema import AXIS_SLOTS, OPCODE_IDS
from tpugraphs.hardware.devices import dataset_device
from tpugraphs.hardware.roofline import at_peak
from tpugraphs.hardware.tiles import LANES, SUBLANES
from tpugraphs.ranking.features.settings import FEATURE_VERSION
from tpugraphs.ranking.features.tensors import bytes_of, order_of_operands, shapes_of

TILE_TERMS = 7

_STEP_SECONDS, _RUN_SECONDS = 150e-9, 5e-9  # To start a step, and a contiguous run of memory.
_WEIGHT_BOUNDS, _OUTPUT_BOUNDS = slice(0, 6), slice(8, 14)
_KERNEL_OUTPUT_FEATURES, _OUTPUT_FEATURES = 7, 13  # Among a convolution's axes.


class Extents(NamedTuple):
    """A tensor's `[6]` sizes as a window counts them, padded with 1 at the minor end."""

    sizes: AnyArray
    features: AnyArray  # [6]: True at a convolution's output features

    def steps(self, bounds: AnyArray) -> AnyArray:
        """`[options, 6]`. No bound stands for the whole axis."""
        return np.where(bounds > 0, np.ceil(self.sizes / bounds.clip(1)), 1)

    def waste(self, bounds: AnyArray) -> AnyArray:
        """`[options]`: what the windows cover, over the tensor's size."""
        covered = self.steps(bounds) * np.where(bounds > 0, bounds.clip(1, self.sizes), self.sizes)
        return (covered / self.sizes).prod(axis=1)


class TiledKernel(NamedTuple):
    """`weights` is all 1, and the last three are 0, without a convolution."""

    output: Extents
    weights: Extents
    bytes: float
    input_bytes: float
    weight_bytes: float
    flops: float


def tiled_kernel(graph: Graph) -> TiledKernel:
    nodes = np.arange(len(graph.node_feat))
    sizes, (shapes, _) = bytes_of(graph, nodes, FEATURE_VERSION), shapes_of(graph, nodes)
    is_root = graph.node_feat[:, 0] > 0
    is_parameter = graph.node_opcode == OPCODE_IDS["parameter"]
    moved = sizes[is_parameter].max(initial=0) + sizes[is_root].max(initial=0)
    convolutions = nodes[graph.node_opcode == OPCODE_IDS["convolution"]]
    if len(convolutions) == 0 or len(pair := _operands(graph, convolutions[-1])) == 0:
        # A reduction steps through its input. Of equal tensors, the last has the output's layout.
        largest = np.lexsort([nodes, shapes.prod(axis=1)])[-1]
        nothing = Extents(np.ones(AXIS_SLOTS), np.zeros(AXIS_SLOTS, bool))
        return TiledKernel(_extents(graph, largest, -1), nothing, moved, 0, 0, 0)
    node, (inputs, weights) = convolutions[-1], pair
    axes = graph.node_feat[node, schema.CONVOLUTION_AXES].clip(0, AXIS_SLOTS - 1).astype(int)
    features = axes[_KERNEL_OUTPUT_FEATURES]
    flops = 2 * shapes[node].prod() * shapes[weights].prod() / shapes[weights, features]
    return TiledKernel(
        _extents(graph, node, axes[_OUTPUT_FEATURES]),
        _extents(graph, weights, features),
        *(sizes[[node, inputs, weights]].sum(), sizes[inputs], sizes[weights], flops),
    )


def tile_terms(kernel: TiledKernel, options: AnyArray) -> AnyArray:
    """`[options, TILE_TERMS]`, each over the least time that the kernel could take."""
    output, weights, device = kernel.output, kernel.weights, dataset_device()
    bounds, weight_bounds = options[:, _OUTPUT_BOUNDS], options[:, _WEIGHT_BOUNDS]
    by_axis = output.steps(bounds)
    columns, rows = (by_axis.prod(axis=1, where=x) for x in (output.features, ~output.features))
    summed = weights.steps(weight_bounds).prod(axis=1, where=~weights.features)
    steps = columns * rows * summed
    multiplying, moving = at_peak(device, kernel.flops, kernel.bytes)
    # An operand stays where it is, unless the next step needs another part of it.
    read_again = kernel.input_bytes * (columns - 1)
    read_again += kernel.weight_bytes * np.where(summed > 1, rows - 1, 0)
    is_cut = np.maximum.accumulate((by_axis > 1)[:, ::-1], axis=1)[:, ::-1]
    runs = np.where(is_cut[:, 1:], output.sizes[:-1], by_axis[:, :-1]).prod(axis=1) * by_axis[:, -1]
    loaded_tiles = weights.sizes.prod() if kernel.flops else 0
    terms = [
        steps * _STEP_SECONDS,
        runs * _RUN_SECONDS,
        moving * (output.waste(bounds) - 1) / 4,
        multiplying * (output.waste(bounds) * weights.waste(weight_bounds) - 1),
        read_again / device.memory_bandwidth,
        # Each step loads its weights into the matrix unit, a tile in eight cycles.
        (rows - 1) * loaded_tiles * SUBLANES / device.clock_hz,
        # Nothing overlaps the first step's reading, or the last one's writing.
        moving / steps / 4,
    ]
    least = max(moving, multiplying) + _STEP_SECONDS
    return (np.column_stack(terms) / least).astype(np.float32)


def _operands(graph: Graph, convolution: int) -> list[int]:
    """The input and the weights, of which the latter has the output's features."""
    pairs = graph.extras.get("operands", graph.edge_index)
    operands = pairs[pairs[:, 0] == convolution, 1][:2].tolist()
    both = operands[:1] + operands[-1:]
    if "operands" in graph.extras or not both:
        return both
    return order_of_operands(graph, convolution, both)


def _extents(graph: Graph, node: int, features: int) -> Extents:
    (shape,), (rank,) = shapes_of(graph, np.array([node]))
    order = graph.node_feat[node, schema.LAYOUT][:rank].clip(0, AXIS_SLOTS - 1).astype(int)
    order = order if len(set(order.tolist())) == rank else np.arange(rank)[::-1]
    sizes = shape[order]
    sizes[:2] = np.ceil(sizes[:2] / ([LANES, SUBLANES] if rank > 1 else [LANES * SUBLANES] * rank))
    spare = (0, AXIS_SLOTS - rank)
    is_feature = np.pad(order[::-1] == features, spare)
    return Extents(np.pad(sizes[::-1], spare, constant_values=1), is_feature)
