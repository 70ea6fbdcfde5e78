"""Describes a kernel to the network that all GPUs share.

Nearly every feature is relative to the card: times at its peak rates, waves of tiles over its
cores, and bytes over its cache. So what the network learns holds for a card that was never
measured.

A kernel is of one of four categories: "dot" (a matmul), "attention", "collective" or "fusion". The
first three are described by their sizes alone, whichever library or fusion carries them out, and
their graph is a single blank node. A fusion keeps its graph from `features.py`. Each category has
its own columns in a kernel's vector, which are zero for the kernels of other categories.

The features' order and values are part of the stored format. That is why the scales and limits that
define them are constants here, and not entries of `tpugraphs/assumptions`:
`features.FEATURE_VERSION` pins them.
"""

from collections.abc import Sequence
from math import ceil, log, log1p

import numpy as np
from numpy.typing import ArrayLike

from tpugraphs.hardware.attention import Attention
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.links import group_size
from tpugraphs.hardware.matrix_unit import Matmul
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.timing.model.features import (
    NODE_WIDTH,
    TICKS_PER_SECOND,
    KernelGraph,
    alignment,
    graph_of,
    opcode_id,
)
from tpugraphs.xla.kernels import COLLECTIVES

# These define the features of fusions.
_FUSION_TERMS = ("elementwise", "transcendental", "reduction", "relayout", "index", "read", "write")

# These define the features of matmuls.
_RESULT_TILES = ((64, 64), (128, 128), (128, 256), (256, 256))  # Each is rows by columns.
_SMALL_TILE_ROWS = 16  # A matmul with no more rows or columns than this counts as thin.
_LARGE_TILE_ROWS = 128
_MOST_ALIGNMENT = 7  # All multiples of 64 count as equally well aligned.

# These define the features of attention.
_QUERY_BLOCK_ROWS = 128  # A block of threads is taken to handle this many queries.
_KEY_BLOCK_ROWS = 512  # Where keys are split among blocks, as in decoding, each gets this many.
_PAIR_BYTES = 4  # Two bfloat16 numbers: a query's and its output's, or a key's and its value's.
_RADIANS_PER_DOUBLING = np.pi * np.array([0.25, 0.5, 0.75])  # See `_fourier_features`.

# These define the features of collectives. One that exceeds a limit looks as if it were at it.
_COLLECTIVE_OPCODES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter")
_LARGEST_GROUP_DEVICES = 8  # No larger group was measured.
_LARGEST_COLLECTIVE_BYTES = 2**29
_LONGEST_COLLECTIVE_SECONDS = 4e-3
_SMALL_COLLECTIVE_BYTES = 2**16  # One feature is nearly flat below this size.

_LEAST_MICROSECONDS = 1e-6  # This keeps the ratio of two times finite.

# The number of columns of each category, in their order in a kernel's vector.
_CATEGORY_WIDTHS = {
    "fusion": 2 * len(_FUSION_TERMS) + 4,
    "dot": 27,
    "attention": 45,
    "collective": 9,
}
WIDTH = sum(_CATEGORY_WIDTHS.values())
_BLANK_NODE_OPCODES = {"dot": "dot", "attention": "custom-call", "collective": "all-reduce"}
_NO_EDGES = np.zeros((0, 2), np.int32)


def category_of(work: Work) -> str:
    """Returns a kernel's category. A convolution over several taps counts as a "fusion"."""
    if isinstance(work.product, Attention):
        return "attention"
    if isinstance(work.product, Matmul) and work.product.taps == 1:
        return "dot"
    if work.kernel.hero.opcode in COLLECTIVES:
        return "collective"
    return "fusion"


def generation_of(device: Device) -> str:
    """Returns a name for the cards that run the same kernels as this one: its compute capability.

    All cards of capability 10.x count as "10.0", since they differ only in size.
    """
    if device.compute_capability.startswith("10."):
        return "10.0"
    return device.compute_capability


def graphs_of(works: Sequence[Work], generations: Sequence[str]) -> list[KernelGraph]:
    """Returns the graph of each kernel. A `Work` that is repeated is described only once.

    Args:
        works: the work of each kernel.
        generations: those that the network knows. A kernel's last features are the one-hot code of
            its card's generation among these, which is all zero for any other generation.
    """
    graph_by_work = {work: _graph_of(work, generations) for work in dict.fromkeys(works)}
    return [graph_by_work[work] for work in works]


def _graph_of(work: Work, generations: Sequence[str]) -> KernelGraph:
    category = category_of(work)
    columns: list[ArrayLike] = []
    for column_category, width in _CATEGORY_WIDTHS.items():
        if column_category == category:
            columns.append(_category_features(work, category))
        else:
            columns.append(np.zeros(width))
    card_generation = generation_of(work.device)
    columns.append([generation == card_generation for generation in generations])
    kernel_features = np.concatenate(columns, dtype=np.float32)

    if category == "fusion":
        return graph_of(work)._replace(kernel=kernel_features)
    return KernelGraph(
        opcodes=np.array([opcode_id(_BLANK_NODE_OPCODES[category])]),
        nodes=np.zeros((1, NODE_WIDTH), np.float32),
        edges=_NO_EDGES,
        kernel=kernel_features,
    )


def _category_features(work: Work, category: str) -> list[float]:
    """Returns the columns of a kernel's vector that belong to its category."""
    if category == "fusion":
        return _fusion_features(work)
    if category == "collective":
        return _collective_features(work)
    if isinstance(work.product, Attention):
        return _attention_features(work.product, work.device)
    assert work.product is not None
    return _matmul_features(work.product, work)


def _fusion_features(work: Work) -> list[float]:
    kernel = work.kernel
    terms = np.array([work.terms[term] for term in _FUSION_TERMS])
    return [
        *np.log1p(terms * TICKS_PER_SECOND),
        *np.sqrt(terms / max(terms.sum(), 1e-30)),
        log1p(len(kernel.body)),
        log1p(len(kernel.reads)),
        log1p(len(kernel.outputs)),
        log1p(work.bytes / _cache_bytes(work.device)),
    ]


def _matmul_features(matmul: Matmul, work: Work) -> list[float]:
    """Returns the features of `batch` products of an m x k by a k x n matrix."""
    device = work.device
    batch = max(1, matmul.batch)
    m = max(1, matmul.m)
    k = max(1, matmul.k)
    n = max(1, matmul.n)
    shorter_side = min(m, n)
    element_bytes = work.kernel.hero.operands[0].shape.bits / 8
    left_bytes = element_bytes * k * m
    right_bytes = element_bytes * k * n
    elements = m * k + k * n + m * n  # These are both operands' and the result's.
    unpadded_seconds = work.terms["matmul"] * matmul.flops / max(1, work.padded_flops)

    wave_features: list[float] = []
    for rows, columns in _RESULT_TILES:
        tiles = batch * ceil(m / rows) * ceil(n / columns)
        wave_features += _wave_features(tiles, device)

    return [
        *_roofline_features(unpadded_seconds, batch * element_bytes * elements, device),
        *(log(size) for size in (m, n, k, shorter_side)),
        *(min(_MOST_ALIGNMENT, alignment(int(size))) for size in (m, n, k)),
        _log_padding(m, _SMALL_TILE_ROWS),
        _log_padding(m, _LARGE_TILE_ROWS),
        *wave_features,
        log(left_bytes / _cache_bytes(device)),
        log(right_bytes / _cache_bytes(device)),
        m * n / elements,
        shorter_side == 1,
        shorter_side <= _SMALL_TILE_ROWS,
    ]


def _attention_features(attention: Attention, device: Device) -> list[float]:
    """Returns the features of the forward pass, also for a kernel of the backward pass.

    No backward pass was measured, so it is taken to miss the roofline by the same factor.
    """
    batch = attention.batch
    queries = attention.queries
    keys = attention.keys
    heads = attention.heads
    kv_heads = attention.kv_heads
    depth = attention.depth
    heads_per_kv_head = heads / kv_heads
    queries_per_kv_head = queries * heads / kv_heads
    keys_read = keys * attention.read_share
    moved_bytes = _PAIR_BYTES * batch * depth * (heads * queries + kv_heads * keys_read)
    forward_seconds = attention._replace(is_backward=False).flops / device.matrix_flops
    padded_depth = 2 ** ceil(np.log2(depth))
    sizes = (
        batch,
        queries,
        keys_read,
        attention.keys_per_query,
        heads,
        kv_heads,
        heads_per_kv_head,
        depth,
    )

    # A library can split a sequence's work into blocks in three ways: by the queries of each head,
    # by all the queries that share a head of keys, or by the keys.
    blocks_by_queries = heads * ceil(queries / _QUERY_BLOCK_ROWS)
    blocks_by_grouped_queries = kv_heads * ceil(queries_per_kv_head / _QUERY_BLOCK_ROWS)
    blocks_by_keys = kv_heads * ceil(keys_read / _KEY_BLOCK_ROWS)

    return [
        *_roofline_features(forward_seconds, moved_bytes, device),
        *(log(size) for size in sizes),
        *_wave_features(batch * blocks_by_queries, device),
        *_wave_features(batch * blocks_by_grouped_queries, device),
        *_wave_features(batch * blocks_by_keys, device),
        log(padded_depth / depth),
        _log_padding(queries, _QUERY_BLOCK_ROWS),
        _log_padding(queries_per_kv_head, _QUERY_BLOCK_ROWS),
        _log_padding(attention.keys_per_query, _QUERY_BLOCK_ROWS),
        log(keys / keys_read),
        *_fourier_features([batch * kv_heads, keys, heads_per_kv_head]),
        queries == 1,
        keys == queries,
        0 < attention.window < keys,
    ]


def _collective_features(work: Work) -> list[float]:
    op = work.kernel.hero
    members = min(group_size(op, work.cluster), _LARGEST_GROUP_DEVICES)
    transfer_seconds = sum(work.terms[term] for term in UNITS["network"] if term != "hops")
    transfer_seconds = min(transfer_seconds, _LONGEST_COLLECTIVE_SECONDS)
    operand_bytes = sum(operand.bytes for operand in op.operands)
    whole_bytes = min(max(op.bytes, operand_bytes), _LARGEST_COLLECTIVE_BYTES)
    return [
        *(op.opcode == opcode for opcode in _COLLECTIVE_OPCODES),
        log(members),
        members == 2,
        log1p(transfer_seconds / MICROSECOND),
        log1p(whole_bytes / _SMALL_COLLECTIVE_BYTES),
        log1p(whole_bytes / members),
    ]


def _roofline_features(compute_seconds: float, moved_bytes: float, device: Device) -> list[float]:
    """Returns the times of arithmetic and of memory at their peak rates, and which is longer."""
    memory_seconds = moved_bytes / device.memory_bandwidth
    compute_microseconds = max(compute_seconds / MICROSECOND, _LEAST_MICROSECONDS)
    memory_microseconds = max(memory_seconds / MICROSECOND, _LEAST_MICROSECONDS)
    log_ratio = log(compute_microseconds / memory_microseconds)
    return [
        log1p(compute_microseconds),
        log1p(memory_microseconds),
        log_ratio,
        np.tanh(log_ratio),
        log(moved_bytes / _cache_bytes(device)),
    ]


def _wave_features(tiles: float, device: Device) -> list[float]:
    """Returns the logarithms of the number of waves, and of the loss to wave quantisation.

    In a wave, each core works on one tile. A last wave that is partly empty takes as long as any.
    """
    waves = tiles / device.cores
    return [log(waves), log(ceil(waves) / waves)]


def _log_padding(length: float, multiple: int) -> float:
    """Returns the logarithm of the factor by which rounding up to a multiple lengthens an axis."""
    return log(ceil(length / multiple) * multiple / length)


def _fourier_features(sizes: Sequence[float]) -> list[float]:
    """Returns sines and cosines of the sizes' logarithms, at several frequencies.

    Libraries change kernels at certain sizes. From smooth inputs alone, a network would blur those
    steps.
    """
    angles = np.outer(np.log2(sizes), _RADIANS_PER_DOUBLING).ravel()
    return [*np.sin(angles), *np.cos(angles)]


def _cache_bytes(device: Device) -> float:
    return max(1, device.on_chip_mib) * 2**20
