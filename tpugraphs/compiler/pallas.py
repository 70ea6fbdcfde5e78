"""The work of a program's Pallas kernels, which their custom calls carry to the time model.

Where JAX's own kernels depend on data, they are taken to meet the usual case: tokens that are
spread over the experts at random, and a cache that is full.
"""

import json
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.hardware.tiles import SUBLANES
from tpugraphs.xla.attributes import StatedCost
from tpugraphs.xla.internals.pallas import Call, Derived, calls_in, derive, is_of_jax


def describer(closed: Any) -> Callable[[Call], str]:
    """From a call within this jaxpr, as its lowering sees it, to its custom call's settings."""
    known: dict[int, Call] = {}
    for call in calls_in(closed):
        first = known.setdefault(id(call.params["jaxpr"]), call)
        if not all(map(np.array_equal, first.tables, call.tables)):  # One kernel, and two masks.
            known[id(call.params["jaxpr"])] = call._replace(tables=[None] * len(call.tables))

    def described(call: Call) -> str:
        name = call.params["name"] or call.function.partition(" ")[0]
        return json.dumps({"name": name, **_settings(known.get(id(call.params["jaxpr"]), call))})

    return described


def _settings(call: Call) -> dict[str, Any]:
    """An author's own estimate counts. Those of JAX's kernels ignore their masks and blocks."""
    is_built_in, stated = is_of_jax(call.params), call.params["cost_estimate"]
    if stated and not is_built_in:
        return {"cost_estimate": {name: int(getattr(stated, name)) for name in StatedCost._fields}}
    if is_built_in and "paged_attention" in call.function:
        work = _paged_attention(call)
    else:
        work = derive(
            _with_even_groups(call) if is_built_in and "megablox" in call.function else call
        )
    matmuls = [[*shape, count] for shape, count in work.matmuls.items() if count]
    return {"derived": vars(work) | {"matmuls": matmuls}}


def _with_even_groups(call: Call) -> Call:
    """A tile of rows in which two groups meet is multiplied once for each."""
    mapping, groups = call.params["grid_mapping"], call.operands[0].size - 1
    arrays = [*call.operands[len(call.tables) :], *call.results]
    own = next(array.shape[0] for array in arrays if len(array.shape) == 3)  # On this device.
    rows, height = arrays[0].shape[0] * own // groups, mapping.block_mappings[0].block_aval.shape[0]
    visits = np.arange(count := max(1, rows // height) + min(own, rows) - 1)
    offsets = np.arange(groups + 1) * rows // own
    of_visits = visits * own // count, visits * max(1, rows // height) // count
    padded = (
        np.pad(each, (0, max(0, call.operands[1].size - count)))[: call.operands[1].size]
        for each in of_visits
    )
    grid = tuple(size or count for size in call.grid)
    return call._replace(grid=grid, tables=[offsets, *padded, np.zeros(1, int)])


def _paged_attention(call: Call) -> Derived:
    """These kernels fetch pages themselves, as many as each sequence has."""
    (lengths, pages, *_), (queries, *pools) = call.operands, call.operands[len(call.tables) :]
    pools = [pool for pool in pools if len(pool.shape) == 4]
    is_ragged = "ragged" in call.function
    page, depth = pools[0].shape[1 if is_ragged else 2], pools[0].shape[-1]
    heads = pools[0].shape[2] // 2 if is_ragged else pools[0].shape[0]
    tokens = pages.size * page if call.tables[0] is None else int(call.tables[0].sum())
    rows, length = queries.size // (depth * heads * lengths.size), tokens // lengths.size
    work = Derived(steps=prod(size or 1 for size in call.grid), is_parallel=True)
    for shape in (depth, length), (length, depth):
        work.matmuls["bfloat16", max(rows, 1), *shape] += heads * lengths.size
    work.transcendental = heads * tokens * max(rows, SUBLANES)
    work.vector = default_assumptions("tpu").paged_attention_ops * work.transcendental
    work.written = queries.size * queries.dtype.itemsize
    work.read = work.written + 2 * tokens * heads * depth * pools[0].dtype.itemsize
    return work
