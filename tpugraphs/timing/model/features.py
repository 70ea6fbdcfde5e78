"""Describes a kernel to the learned corrections, as a graph and as a point.

The graph is the network's input: a node for each op, and a vector for the kernel as a whole, which
describes its work and the program around it. The point is a much shorter vector, in which distance
means likeness. `neighbours.py` uses points to find the measured kernels that are like a new one.

Users' models hold weights and points that were computed from these features, so the features' order
and values are part of the stored format. That is why the scales and limits that define them are
constants here, and not entries of `tpugraphs/assumptions`: `FEATURE_VERSION` pins them.
"""

import zlib
from collections import Counter
from collections.abc import Container, Sequence
from math import log1p, prod
from typing import NamedTuple

import numpy as np

from tpugraphs.data.schema import OPCODE_IDS
from tpugraphs.hardware.matrix_unit import matmul_of
from tpugraphs.hardware.roofline import TERMS
from tpugraphs.timing.costs.work import Work
from tpugraphs.xla.attributes import backend_setting
from tpugraphs.xla.kernels import MATMULS, Kernel
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape

# A stored model records this. Raise it when any feature changes, here or in `gpu_features.py` or
# `loop_features.py`.
FEATURE_VERSION = 1

TICKS_PER_SECOND = 1e7  # A roofline term is counted in tenths of a microsecond before its `log1p`.
_MOST_NODES = 64  # A larger kernel is described by the ops that compute the most elements.
_MOST_EDGES_PER_NODE = 2  # This limits a graph's edges in all, so that it always fits in a batch.
_MOST_VISITS = 1e15  # Nested reductions multiply their counts, which must stay finite.
_FUSION_KINDS = (b"kLoop", b"kInput", b"kOutput", b"kCustom")  # These are XLA's `FusionKind`.

_POINT_FLOOR_SHARE = 0.05  # A term well below this share of all terms hardly moves a point.
_POINT_EPSILON_SECONDS = 1e-12  # This keeps the logarithms finite for a kernel without work.
_CALL_NAME_BUCKETS = 4093  # A prime number of buckets makes it rare for two names to share one.
_CALL_NAME_SPACING = 4  # Kernels in different buckets lie too far apart to be neighbours.

# These roofline terms have no feature of their own. "half_matmul" is added to "matmul", and the
# rest, which belong to Pallas kernels and to transfers between slices, are dropped.
_HIDDEN_TERMS = ("half_matmul", "between_matmuls", "between_slices", "grid_step", "fetch")
_VISIBLE_TERMS = tuple(term for term in TERMS if term not in _HIDDEN_TERMS)
# Multiplying by this `[terms, visible terms]` matrix does that adding and dropping.
_TO_VISIBLE_TERMS = np.array(
    [[term in (visible, f"half_{visible}") for visible in _VISIBLE_TERMS] for term in TERMS]
)

# Each width is a number of features.
_OP_WIDTH = 15  # `_op_features` returns these.
_MATMUL_WIDTH = 8  # `_matmul_features` returns these, which are the last of an op's.
NODE_WIDTH = 30  # `_node_features` returns these.
PROGRAM_WIDTH = 4  # `Workload.program_features` returns these.
# `_kernel_features` returns all of these but the program's.
KERNEL_WIDTH = 2 * len(_VISIBLE_TERMS) + len(_FUSION_KINDS) + 5 + PROGRAM_WIDTH
_STRUCTURE_WIDTH = 4  # `_structure_coordinates` returns these.
POINT_WIDTH = len(_VISIBLE_TERMS) + 1 + _STRUCTURE_WIDTH

# The network has an embedding for each opcode of the TpuGraphs dataset. An opcode that XLA gained
# later borrows the embedding of the most similar one.
_STAND_IN_OPCODES = {
    "ragged-dot": "dot",
    "scaled-dot": "dot",
    "topk": "sort",
    "erf": "tanh",
    "sinh": "exponential",
    "cosh": "exponential",
    "exp2": "exponential",
    "asin": "atan2",
    "acos": "atan2",
    "atan": "atan2",
    "asinh": "log",
    "acosh": "log",
    "atanh": "log",
    "log2": "log",
    "mulhi": "multiply",
    "fma": "multiply",
    "ragged-all-to-all": "all-to-all",
    "collective-broadcast": "all-gather",
    "collective-reduce": "all-reduce",
}


class KernelGraph(NamedTuple):
    """The network's input for one kernel.

    Attributes:
        opcodes: `[nodes]`, the number of each node's opcode.
        nodes: `[nodes, NODE_WIDTH]`, the features of each node.
        edges: `[edges, 2]`, each the index of a consumer and that of its operand.
        kernel: `[Architecture.kernel_width]`, the features of the kernel as a whole.
    """

    opcodes: np.ndarray
    nodes: np.ndarray
    edges: np.ndarray
    kernel: np.ndarray


def graphs_of(works: Sequence[Work], further: np.ndarray) -> list[KernelGraph]:
    """Returns the graph of each kernel. A `Work` that is repeated is described only once.

    Args:
        works: the work of each kernel.
        further: `[kernels, features]`, which are appended to the features of each kernel as a
            whole. They describe, for example, the program that it is in.
    """
    graph_by_work = {work: graph_of(work) for work in dict.fromkeys(works)}
    graphs = []
    for work, further_features in zip(works, further, strict=True):
        graph = graph_by_work[work]
        graphs.append(graph._replace(kernel=np.append(graph.kernel, further_features)))
    return graphs


def graph_of(work: Work) -> KernelGraph:
    """Returns a kernel's graph, without the features of the program around it.

    An array that the kernel reads from outside is a "parameter" node, whichever op produced it.
    """
    kernel = work.kernel
    ops = [*kernel.reads, *kernel.body]
    if len(ops) > _MOST_NODES:
        ops.sort(key=lambda op: -op.shape.elements * work.needed[op])
        ops = ops[:_MOST_NODES]

    reads = set(kernel.reads)
    use_counts = Counter(operand for op in kernel.body for operand in op.operands)
    opcodes = [opcode_id("parameter" if op in reads else op.opcode) for op in ops]
    nodes = [_node_features(op, work, use_counts[op], is_read=op in reads) for op in ops]
    return KernelGraph(
        opcodes=np.array(opcodes),
        nodes=np.array(nodes, np.float32).reshape(-1, NODE_WIDTH),
        edges=_edges_among(ops, reads),
        kernel=_kernel_features(work),
    )


def opcode_id(opcode: str) -> int:
    """Returns the row of the network's embedding for an opcode, or 0 if it is unknown."""
    return OPCODE_IDS.get(_STAND_IN_OPCODES.get(opcode, opcode), 0)


def points_of(works: Sequence[Work], terms: np.ndarray) -> np.ndarray:
    """Returns a point for each kernel, such that kernels within a distance of about 1 behave alike.

    A point holds the kernel's mix of roofline terms, their total, and its structure. The mix does
    not change with the kernel's size, so a kernel that is twice as large differs in one coordinate.

    Args:
        works: the work of each kernel.
        terms: `[kernels, terms]`, the seconds of each roofline term at the device's peak rates.

    Returns:
        The points, as `[kernels, POINT_WIDTH]`.
    """
    visible_terms = terms @ _TO_VISIBLE_TERMS
    floor = _POINT_FLOOR_SHARE * visible_terms.sum(axis=1, keepdims=True)
    log_size = np.log(floor + _POINT_EPSILON_SECONDS)
    mix = np.log(visible_terms + floor + _POINT_EPSILON_SECONDS) - log_size
    structure = np.reshape([_structure_coordinates(work) for work in works], (-1, _STRUCTURE_WIDTH))
    return np.hstack([mix, log_size, structure]).astype(np.float32)


def alignment(length: int) -> int:
    """Returns 1 more than the number of times that 2 divides a length.

    >>> alignment(7), alignment(96)
    (1, 6)
    """
    lowest_set_bit = length & -length
    return lowest_set_bit.bit_length()


def is_minor_axis_among(shape: Shape, axes: Container[int]) -> bool:
    """Returns whether the axis that is contiguous in memory is one of these. A scalar has none."""
    return bool(shape.layout) and shape.layout[0] in axes


def _structure_coordinates(work: Work) -> list[float]:
    """Returns the part of a kernel's point that does not come from its roofline terms."""
    name_bucket = zlib.crc32(_custom_call_name(work.kernel).encode()) % _CALL_NAME_BUCKETS
    return [
        log1p(len(work.kernel.body)),
        log1p(len(work.kernel.reads)),
        log1p(work.padded_bytes / max(1, work.bytes)),
        name_bucket * _CALL_NAME_SPACING,
    ]


def _custom_call_name(kernel: Kernel) -> str:
    """Returns a custom call's target and its name without a number, or "" for any other kernel.

    Custom calls are alike only if this is the same. A model stores only a checksum of it.
    """
    hero = kernel.hero
    if hero.opcode != "custom-call":
        return ""
    return f"{hero.proto.custom_call_target!r} {hero.name.rstrip('.0123456789')}"


def _edges_among(ops: Sequence[Op], reads: Container[Op]) -> np.ndarray:
    """Returns the distinct `[edges, 2]` from consumers to operands, as indices into `ops`."""
    index_of = {op: index for index, op in enumerate(ops)}
    edges = []
    for op in ops:
        if op in reads:  # Its operands belong to another kernel.
            continue
        for operand in op.operands:
            if operand in index_of:
                edges.append((index_of[op], index_of[operand]))
    distinct_edges = list(dict.fromkeys(edges))
    kept_edges = distinct_edges[: _MOST_EDGES_PER_NODE * len(ops)]
    return np.array(kept_edges, np.int32).reshape(-1, 2)


def _kernel_features(work: Work) -> np.ndarray:
    """Returns the features of a kernel as a whole: its roofline terms, and how it was fused."""
    kernel = work.kernel
    terms = np.array(list(work.terms.values())) @ _TO_VISIBLE_TERMS
    return np.array(
        [
            *np.log1p(terms * TICKS_PER_SECOND),
            *np.sqrt(terms / terms.sum()),
            *(kernel.op.proto.fusion_kind == fusion_kind for fusion_kind in _FUSION_KINDS),
            log1p(_thread_count(kernel)),
            log1p(len(kernel.body)),
            log1p(len(kernel.reads)),
            log1p(len(kernel.outputs)),
            log1p(_recomputation_factor(work)),
        ],
        np.float32,
    )


def _thread_count(kernel: Kernel) -> int:
    """Returns among how many threads XLA's CPU compiler split a kernel, or 1 if it did not."""
    partitions = backend_setting(kernel.op, "outer_dimension_partitions") or ()
    return prod(int(count) for count in partitions if str(count).isdecimal())


def _recomputation_factor(work: Work) -> float:
    """Returns how many times more a kernel would compute if it kept no intermediate result.

    Each op would then be evaluated afresh for every element that uses it. One such evaluation of
    one element is a visit.
    """
    visits = {op: float(op.shape.elements) for op in work.kernel.outputs}
    total_visits = 0.0
    needed_elements = 0.0
    for op in reversed(work.kernel.body):
        op_visits = visits.get(op, 0)
        total_visits += op_visits
        needed_elements += op.shape.elements * work.needed[op]
        for operand in op.operands:
            fan_in = 1.0
            if "reduce" in op.opcode:
                fan_in = operand.shape.elements / max(1, op.shape.elements)
            operand_visits = min(op_visits * fan_in, _MOST_VISITS)
            visits[operand] = max(visits.get(operand, 0), operand_visits)
    return total_visits / max(1, needed_elements)


def _node_features(op: Op, work: Work, use_count: int, *, is_read: bool) -> list[float]:
    """Returns the features of one op of a kernel, or of an array that the kernel reads."""
    op_features = [0.0] * _OP_WIDTH if is_read else _op_features(op)
    return [
        is_read,
        op in work.kernel.outputs,
        log1p(use_count),
        log1p(op.shape.elements * work.needed[op]),
        *_shape_features(op.shape),
        *op_features,
    ]


def _shape_features(shape: Shape) -> list[float]:
    """Returns the features of an op's result: its sizes, its type, and where and how it lies."""
    lengths = shape.lengths  # These go from minor to major, and end with two added sizes of 1.
    rank = len(lengths) - 2
    is_floating_or_complex = shape.dtype[0] in "fbc"
    is_outside_main_memory = shape.space > 0
    is_transposed = bool(shape.dims) and shape.layout[:1] != (len(shape.dims) - 1,)
    return [
        log1p(shape.elements),
        log1p(lengths[0]),
        log1p(lengths[1]),
        rank,
        alignment(lengths[0]),
        alignment(lengths[1]),
        log1p(shape.bits),
        is_floating_or_complex,
        shape.dtype in ("bf16", "f16"),
        is_outside_main_memory,
        is_transposed,
    ]


def _op_features(op: Op) -> list[float]:
    """Returns the features of how an op makes its result from its first operand."""
    result = op.shape
    operand = op.operands[0].shape if op.operands else result
    minor_lengths = {shape.dims[shape.layout[0]] for shape in (operand, result) if shape.layout}
    keeps_minor_length = len(minor_lengths) == 1

    axes = op.proto.dimensions
    acts_on_minor_axis = False
    keeps_last_axis = False
    if op.opcode == "transpose":
        keeps_last_axis = list(axes[-1:]) == [len(result.dims) - 1]
    elif op.opcode == "reduce":  # It names axes of its operand.
        acts_on_minor_axis = is_minor_axis_among(operand, axes)
    else:
        acts_on_minor_axis = is_minor_axis_among(result, axes)

    window = op.proto.window.dimensions
    matmul_features = _matmul_features(op) if op.opcode in MATMULS else [0.0] * _MATMUL_WIDTH
    return [
        log1p(operand.elements) - log1p(result.elements),
        keeps_minor_length,
        acts_on_minor_axis,
        keeps_last_axis,
        log1p(prod(max(0, axis.size) for axis in window)),
        log1p(prod(max(1, axis.stride) for axis in window)),
        log1p(prod(max(1, axis.base_dilation * axis.window_dilation) for axis in window)),
        *matmul_features,
    ]


def _matmul_features(op: Op) -> list[float]:
    """Returns the sizes of a dot or a convolution, and whether it contracts along minor axes."""
    proto = op.proto
    return [
        *(log1p(size) for size in matmul_of(op)),
        is_minor_axis_among(op.operands[0].shape, proto.dot.lhs_contracting),
        is_minor_axis_among(op.operands[1].shape, proto.dot.rhs_contracting),
        log1p(proto.feature_group_count * proto.batch_group_count),
    ]
