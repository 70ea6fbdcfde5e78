"""Turns an HLO module into a graph, with the dataset's 140 features for each instruction."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tpugraphs.base.arrays import AnyArray, first_equal_rows, numbered, starts_of
from tpugraphs.base.errors import first_few, warn
from tpugraphs.data.graph import Graph
from tpugraphs.data.schema import (
    AXIS_SLOTS,
    ELEMENT_BITS,
    LARGEST_AXIS,
    NAMES,
    NODE_FEATURES,
    OPCODE_IDS,
    WIDTHS,
    check_size,
    packed_names,
)
from tpugraphs.xla import protos
from tpugraphs.xla.computations import Node, computations_of, damaged
from tpugraphs.xla.messages import text
from tpugraphs.xla.shapes import TYPE_NAMES, shape_of
from tpugraphs.xla.text import NEWER_ELEMENTWISE

# These are XLA's numbers for the element types, in the order of the dataset's one-hot columns. The
# first is "invalid", which also stands for types that are newer than the dataset.
ELEMENT_TYPES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 16, 15, 18, 13, 14, 17)
# This gives the width in bits of each such newer type, by XLA's number for it.
NEWER_TYPE_BITS = {
    number: shape_of(name, ()).bits
    for number, name in enumerate(TYPE_NAMES)
    if number not in ELEMENT_TYPES and shape_of(name, ()).bits
}

_IS_ROOT_COLUMN = 0  # This column of `node_feat` marks the root of a computation.
_WINDOW_FIELDS = (
    "size",
    "stride",
    "padding_low",
    "padding_high",
    "window_dilation",
    "base_dilation",
)
# The dataset's `node_splits` array divides the nodes into groups of computations. A group ends
# after each computation whose name contains one of these words.
_SPLIT_WORDS = (b"cluster", b"while", b"cond")
# With these opcodes, `dimensions` lists axes of the output.
_LISTS_OUTPUT_AXES = (b"broadcast", b"concatenate", b"iota", b"reverse", b"transpose")
# With these, it lists axes of the first operand.
_LISTS_OPERAND_AXES = (b"reduce", b"sort")


def official_features(instruction: protos.Instruction) -> list[float]:
    """Returns an instruction's row of `node_feat`, as the dataset defines it."""
    shape = instruction.shape
    window = instruction.window.dimensions
    convolution = instruction.convolution
    element_type = shape.element_type if shape.element_type in ELEMENT_TYPES else 0
    reversals = [dimension.reversal for dimension in window]
    return [
        0,  # This column says whether it is a computation's root. `Module.graph` fills it in.
        0,  # The dataset's `element_size_in_bits` is not read.
        *(element_type == column_type for column_type in ELEMENT_TYPES),
        *summarised(shape.dimensions, 6),
        len(shape.tuple_shapes),
        instruction.parameter_number,
        *leading(instruction.dimensions, 6),
        *_summarised_fields(window, _WINDOW_FIELDS, 6),
        *leading(reversals, 6),
        reversals.count(True),
        reversals.count(False),
        convolution.input_batch,
        convolution.input_feature,
        *leading(convolution.input_spatial, 4),
        convolution.kernel_input_feature,
        convolution.kernel_output_feature,
        *leading(convolution.kernel_spatial, 4),
        convolution.output_batch,
        convolution.output_feature,
        instruction.feature_group_count,
        instruction.batch_group_count,
        *_summarised_fields(instruction.slices, ("start", "stride", "limit"), 2),
        *summarised(instruction.dynamic_slice_sizes, 2),
        *_summarised_fields(instruction.padding.dimensions, ("low", "high"), 2),
        instruction.is_stable,
        *leading(shape.layout.minor_to_major, 6),
    ]


def extra_features(instruction: protos.Instruction) -> dict[str, list[int]]:
    """Returns an instruction's row of each array that we add to those of the dataset.

    `schema.WIDTHS` lists these arrays, with the number of columns of each.
    """
    dot = instruction.dot
    counted_lists = (
        instruction.shape.layout.minor_to_major,
        instruction.dimensions,
        instruction.convolution.input_spatial,
        instruction.convolution.kernel_spatial,
    )
    dot_lists = (dot.lhs_contracting, dot.rhs_contracting, dot.lhs_batch, dot.rhs_batch)
    return {
        "axis_counts": [min(len(axes), AXIS_SLOTS) for axes in counted_lists],
        "dot_axes": axis_slots(dot_lists),
        "gather_axes": _indexing_axes(instruction, "gather"),
        "scatter_axes": _indexing_axes(instruction, "scatter"),
    }


def leading(values: Sequence[int], slots: int, padding: int = 0) -> list[int]:
    """Returns the values, cut or padded to a length of `slots`."""
    missing = slots - len(values)
    return list(values[:slots]) + [padding] * missing


def summarised(values: Sequence[int], slots: int) -> list[float]:
    """Returns the leading values, and then the sum and the product of all.

    >>> summarised([2, 3, 4], 2)
    [2, 3, 9, 24.0]
    """
    return [*leading(values, slots), sum(values), math.prod(values, start=1.0)]


def axis_slots(lists: Iterable[Sequence[int]]) -> list[int]:
    """Lays lists of axes end to end, each in six slots that are padded with -1."""
    return [axis for axes in lists for axis in leading(axes, AXIS_SLOTS, -1)]


def _summarised_fields(
    dimensions: Sequence[protos.Message], fields: Sequence[str], slots: int
) -> list[float]:
    """Summarises, field by field, the values that a field has in each of these dimensions."""
    features: list[float] = []
    for field in fields:
        values = [getattr(dimension, field) for dimension in dimensions]
        features += summarised(values, slots)
    return features


def _indexing_axes(instruction: protos.Instruction, field: str) -> list[int]:
    """Returns the dimension numbers in the field "gather" or "scatter", or all -1 without it."""
    axes: protos.IndexingAxes = getattr(instruction, field)
    index_vector = axes.index_vector if instruction.HasField(field) else -1
    return [*axis_slots([axes.window, axes.collapsed, axes.indexed]), index_vector]


def holds_instructions(module: protos.HloModuleProto) -> bool:
    """Says whether bytes that parsed as an HLO module really were an HLO module.

    Protobuf is not self-describing, so other messages can parse as a module. They then have no
    instruction with an opcode.
    """
    return any(
        instruction.opcode
        for computation in module.computations
        for instruction in computation.instructions
    )


class Module:
    """An `HloModuleProto`, with its instructions numbered as the dataset numbers nodes.

    Args:
        proto: the module.
        inline: whether to replace each call by the instructions that it calls. Pass False for a
            module of the dataset, whose records number the instructions without inlining.

    Attributes:
        instructions: all instructions, computation by computation.
        operands: for each instruction, the numbers of its operands, in order.
        origins: for each instruction, its number before calls were inlined.
    """

    def __init__(self, proto: protos.HloModuleProto, *, inline: bool = False) -> None:
        self._computations = computations_of(proto, inline=inline)
        self._nodes = [node for computation in self._computations for node in computation.nodes]
        self._numbers = {node: number for number, node in enumerate(self._nodes)}
        self.instructions = [node.instruction for node in self._nodes]
        self.operands = [
            [self._numbers[operand] for operand in node.operands] for node in self._nodes
        ]
        self.origins = [node.origin for node in self._nodes]

    def graph(self, configurable: Sequence[int] | None) -> Graph:
        """Returns the module as a graph.

        Args:
            configurable: the nodes whose layouts a config chooses. Pass None if the module is one
                kernel, whose configs choose tile sizes.
        """
        check_size("node_feat", (len(self._nodes),))
        # The copies that inlining makes have the same features, which are worked out once.
        distinct, row_of_node = numbered(first_equal_rows(np.array(self.origins)[:, None]))
        distinct_arrays = _node_arrays([self._nodes[number] for number in distinct])
        arrays = {name: array[row_of_node] for name, array in distinct_arrays.items()}
        roots = [self._numbers[computation.root] for computation in self._computations]
        arrays["node_feat"][roots, _IS_ROOT_COLUMN] = 1
        arrays["operands"] = self._operand_pairs()
        if configurable is not None:
            arrays["node_config_ids"] = np.array(configurable, int)
            arrays["node_splits"] = self._splits()
        return Graph.from_arrays(edge_index=self._edges(), **arrays)

    def _edges(self) -> list[tuple[int, int]]:
        """Returns an edge from each node to each distinct operand and each root that it calls."""
        edges = []
        for consumer, node in enumerate(self._nodes):
            called_roots = [self._numbers[computation.root] for computation in node.called]
            producers = sorted({*self.operands[consumer], *called_roots})
            edges += [(consumer, producer) for producer in producers]
        return edges

    def _operand_pairs(self) -> AnyArray:
        """Returns `[operands, 2]` rows of a consumer and an operand, in order and with repeats."""
        pairs = [
            (consumer, operand)
            for consumer, operands in enumerate(self.operands)
            for operand in operands
        ]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def _splits(self) -> AnyArray:
        """Returns `node_splits`: the boundaries between groups of computations, with both ends."""
        sizes = np.array([len(computation.nodes) for computation in self._computations])
        ends = starts_of(sizes)[1:]
        boundaries = [0, len(self._nodes)]
        for computation, end in zip(self._computations, ends, strict=True):
            if any(word in computation.name for word in _SPLIT_WORDS):
                boundaries.append(end)
        return np.unique(boundaries)


def _node_arrays(nodes: Sequence[Node]) -> dict[str, AnyArray]:
    """Returns the arrays of a graph that have a row for each node. No node is marked as a root."""
    arrays: dict[str, AnyArray] = {"node_feat": np.empty((len(nodes), NODE_FEATURES), np.float32)}
    for name, width in WIDTHS.items():
        arrays[name] = np.empty((len(nodes), width), np.int16)
    with np.errstate(over="ignore"):  # The graph refuses what becomes infinite.
        for number, node in enumerate(nodes):
            _check_axes(node)
            arrays["node_feat"][number] = official_features(node.instruction)
            for name, row in extra_features(node.instruction).items():
                if min(row) < -1 or max(row) > LARGEST_AXIS:
                    raise damaged(node.instruction, "has an axis out of range")
                arrays[name][number] = row

    instructions = [node.instruction for node in nodes]
    opcodes = [text(instruction.opcode) for instruction in instructions]
    element_types = [instruction.shape.element_type for instruction in instructions]
    arrays["node_opcode"] = np.array([OPCODE_IDS.get(opcode, 0) for opcode in opcodes])
    arrays[NAMES] = packed_names([instruction.name for instruction in instructions])
    bits = [NEWER_TYPE_BITS.get(element_type, 0) for element_type in element_types]
    if any(bits):
        arrays[ELEMENT_BITS] = np.array(bits)
    _warn_of_unknown(set(opcodes), set(element_types))
    return arrays


def _warn_of_unknown(opcodes: set[str], element_types: set[int]) -> None:
    """Warns of the opcodes and element types that neither the dataset nor this package knows."""
    unknown_opcodes = sorted(opcodes.difference(OPCODE_IDS, NEWER_ELEMENTWISE))
    unknown_types = sorted(element_types.difference(ELEMENT_TYPES, NEWER_TYPE_BITS))
    unknown = [f"opcode {opcode!r}" for opcode in unknown_opcodes]
    unknown += [f"XLA element type {number}" for number in unknown_types]
    if unknown:
        warn(f'Newer than the dataset, so read as "unknown": {first_few(unknown, 10)}.')


def _check_axes(node: Node) -> None:
    """Refuses axes that are repeated or out of range, which XLA's parser leaves to a later pass."""
    tensors = [node, *node.operands]
    for axes, tensor in zip(_named_axes(node.instruction), tensors, strict=False):
        rank = len(tensor.instruction.shape.dimensions)
        distinct_valid_axes = set(axes).intersection(range(rank))
        if len(distinct_valid_axes) < len(axes):
            fault = f"names the axes {list(axes)[:8]} of a tensor of rank {rank}"
            raise damaged(
                node.instruction, f"{fault}, but they must be distinct and below the rank"
            )


def _named_axes(instruction: protos.Instruction) -> list[Sequence[int]]:
    """Returns the axes that an instruction refers to: a list for its output, then its operands."""
    opcode = instruction.opcode
    if opcode == b"dot":
        dot = instruction.dot
        return [[], [*dot.lhs_batch, *dot.lhs_contracting], [*dot.rhs_batch, *dot.rhs_contracting]]
    if opcode == b"convolution":
        axes = instruction.convolution
        return [
            [axes.output_batch, axes.output_feature],
            [axes.input_batch, axes.input_feature, *axes.input_spatial],
            [axes.kernel_input_feature, axes.kernel_output_feature, *axes.kernel_spatial],
        ]
    if opcode in _LISTS_OUTPUT_AXES:
        return [instruction.dimensions]
    if opcode in _LISTS_OPERAND_AXES:
        return [[], instruction.dimensions]
    return []
