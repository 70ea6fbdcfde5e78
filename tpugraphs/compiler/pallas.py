"""Describes the work of a program's Pallas kernels, for their custom calls to carry.

The time model reads the description back from the compiled module. Where the work of JAX's own
kernels depends on data, they are taken to meet the usual case: tokens that are routed to the
experts at random, and a cache that is full.
"""

import json
from collections.abc import Callable
from math import prod

import numpy as np
from jax.extend.core import ClosedJaxpr

from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.hardware.tiles import SUBLANES
from tpugraphs.xla.attributes import StatedCost
from tpugraphs.xla.internals.pallas import Call, calls_in, is_of_jax
from tpugraphs.xla.internals.pallas_counting import count_cost
from tpugraphs.xla.pallas_cost import BlockMatmul, PallasCost


def describer(program: ClosedJaxpr) -> Callable[[Call], str]:
    """Returns a function that gives the backend config, as JSON, of any call in this program.

    A lowering rule sees only the shapes of a call's operands. So the values of the tables are
    first gathered from the whole program, and are later looked up by the call's kernel.
    """
    calls_by_kernel: dict[int, Call] = {}
    for call in calls_in(program):
        earlier = calls_by_kernel.setdefault(_kernel_id(call), call)
        if not _have_equal_tables(earlier, call):
            # One kernel is called with two masks, and its lowering cannot tell the calls apart.
            calls_by_kernel[_kernel_id(call)] = call._replace(tables=[None] * len(call.tables))

    def describe(call: Call) -> str:
        name = call.params["name"] or call.function.partition(" ")[0]
        cost = _cost_of(calls_by_kernel.get(_kernel_id(call), call))
        if isinstance(cost, StatedCost):
            return json.dumps({"name": name, "cost_estimate": cost._asdict()})
        return json.dumps({"name": name, **cost.as_backend_config()})

    return describe


def _kernel_id(call: Call) -> int:
    return id(call.params["jaxpr"])


def _have_equal_tables(first: Call, second: Call) -> bool:
    """Says whether two calls have the same tables. Two that are both unknown count as the same."""
    pairs = zip(first.tables, second.tables, strict=False)
    return all(np.array_equal(np.asarray(left), np.asarray(right)) for left, right in pairs)


def _cost_of(call: Call) -> StatedCost | PallasCost:
    """Returns the estimate of the kernel's author if there is one, and else the counted work.

    JAX's own kernels are always counted, since their estimates ignore their masks and blocks.
    """
    if not is_of_jax(call.params):
        stated = call.params["cost_estimate"]
        if stated:
            return StatedCost(
                int(stated.flops), int(stated.transcendentals), int(stated.bytes_accessed)
            )
        return count_cost(call)
    if "paged_attention" in call.function:
        return _paged_attention_cost(call)
    if "megablox" in call.function:
        return count_cost(_with_even_groups(call))
    return count_cost(call)


def _with_even_groups(call: Call) -> Call:
    """Returns a call of Megablox's grouped matmul, with the tables for groups of equal size.

    The kernel visits each tile of rows once for each group that has rows in it. So a tile in which
    two groups meet is multiplied twice. The tables hold the row at which each group starts, the
    group of each visit, the tile of each visit, and the first group that is on this device.
    """
    offsets_table, groups_table = call.operands[:2]
    groups = offsets_table.size - 1
    arrays = [*call.inputs, *call.results]
    # The one array with three axes has a matrix for each of the groups on this device.
    local_groups = next(array.shape[0] for array in arrays if len(array.shape) == 3)
    local_rows = arrays[0].shape[0] * local_groups // groups
    tile_rows = call.params["grid_mapping"].block_mappings[0].block_aval.shape[0]
    tiles = max(1, local_rows // tile_rows)
    visits = tiles + min(local_groups, local_rows) - 1

    group_offsets = np.arange(groups + 1) * local_rows // local_groups
    group_of_visit = np.arange(visits) * local_groups // visits
    tile_of_visit = np.arange(visits) * tiles // visits
    first_group = np.zeros(1, int)
    return call._replace(
        grid=tuple(size or visits for size in call.grid),
        tables=[
            group_offsets,
            _with_length(group_of_visit, groups_table.size),
            _with_length(tile_of_visit, groups_table.size),
            first_group,
        ],
    )


def _with_length(table: np.ndarray, length: int) -> np.ndarray:
    """Returns the table cut off at this length, or padded to it with zeros."""
    padding = max(0, length - len(table))
    return np.pad(table, (0, padding))[:length]


def _paged_attention_cost(call: Call) -> PallasCost:
    """Returns the work of JAX's paged attention, or of its ragged paged attention.

    These kernels fetch the cache's pages themselves, as many as each sequence has, so their blocks
    do not tell what they read.
    """
    lengths, page_indices = call.operands[:2]
    queries, *other_inputs = call.inputs
    cache = next(array for array in other_inputs if len(array.shape) == 4)
    if "ragged" in call.function:  # Keys and values share one array.
        _, page_size, key_and_value_heads, head_dim = cache.shape
        kv_heads = key_and_value_heads // 2
    else:
        kv_heads, _, page_size, head_dim = cache.shape

    known_lengths = call.tables[0]
    if known_lengths is None:
        cached_tokens = page_indices.size * page_size
    else:
        cached_tokens = int(known_lengths.sum())
    sequences = lengths.size
    mean_length = cached_tokens // sequences
    query_rows = queries.size // (head_dim * kv_heads * sequences)  # These share a key head.

    cost = PallasCost(steps=prod(size or 1 for size in call.grid), is_parallel=True)
    queries_by_keys = BlockMatmul("bfloat16", max(query_rows, 1), head_dim, mean_length)
    scores_by_values = BlockMatmul("bfloat16", max(query_rows, 1), mean_length, head_dim)
    cost.matmuls[queries_by_keys] += kv_heads * sequences
    cost.matmuls[scores_by_values] += kv_heads * sequences

    padded_scores = kv_heads * cached_tokens * max(query_rows, SUBLANES)
    cost.transcendental_ops = padded_scores
    cost.vector_ops = default_assumptions("tpu").paged_attention_ops * padded_scores

    query_bytes = queries.size * queries.dtype.itemsize
    key_bytes = cached_tokens * kv_heads * head_dim * cache.dtype.itemsize
    cost.read_bytes = query_bytes + 2 * key_bytes  # The values are as large as the keys.
    cost.written_bytes = query_bytes
    return cost
