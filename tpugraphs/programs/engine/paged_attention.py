"""A Pallas kernel with which each sequence's newest token attends to its pages of the cache."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pallas_tpu

PAGE_TOKENS = 1024  # Engines have smaller pages, and fetch about so many tokens of them at once.
_MASKED_LOGIT = -1e30


def paged_attention(
    queries: Array, pages: Array, page_table: Array, value_depth: int, *, interpret: bool = False
) -> Array:
    """Applies attention with an online softmax, one page at a time.

    Args:
        queries: `[sequences, kv_heads, queries of a head, key_depth]`, already scaled.
        pages: `[pages, kv_heads, PAGE_TOKENS, depth]`. A token's key is the first `key_depth`
            elements of its entry, and its value the last `value_depth`. In a latent they overlap.
        page_table: `[sequences, pages of a sequence]`. Only these pages are read.
        value_depth: the size of a value.
        interpret: whether to run the kernel as plain JAX, which needs no TPU.

    Returns:
        `[sequences, kv_heads, queries of a head, value_depth]`.
    """
    sequences, kv_heads, group, key_depth = queries.shape

    def of_sequence(depth: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, kv_heads, group, depth), lambda row, *_: (row, 0, 0, 0))

    def page_of(row: Array, step: Array, table: Any) -> tuple[Any, ...]:
        return table[row, step], 0, 0, 0

    statistics = pallas_tpu.VMEM((kv_heads, group, 1), jnp.float32)
    total = pallas_tpu.VMEM((kv_heads, group, value_depth), jnp.float32)
    grid = pallas_tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=page_table.shape,
        in_specs=[of_sequence(key_depth), pl.BlockSpec((None, *pages.shape[1:]), page_of)],
        out_specs=of_sequence(value_depth),
        scratch_shapes=[statistics, statistics, total],
    )
    kernel = pl.pallas_call(
        partial(_attend_to_page, page_table.shape[1]),
        jax.ShapeDtypeStruct((sequences, kv_heads, group, value_depth), queries.dtype),
        grid_spec=grid,
        compiler_params=pallas_tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="paged",
    )
    return kernel(page_table, queries, pages)


def _attend_to_page(
    steps: int, _: Any, queries: Any, page: Any, result: Any, highest: Any, mass: Any, total: Any
) -> None:
    """Adds one page to the running maximum of the logits, their mass, and the weighted values."""
    step = pl.program_id(1)

    @pl.when(step == 0)
    def start() -> None:
        highest[...] = jnp.full_like(highest, _MASKED_LOGIT)
        mass[...] = jnp.zeros_like(mass)
        total[...] = jnp.zeros_like(total)

    keys = page[:, :, : queries.shape[-1]]
    values = page[:, :, page.shape[-1] - result.shape[-1] :]
    logits = jnp.einsum("hgd,htd->hgt", queries[...], keys, preferred_element_type=jnp.float32)
    new_highest = jnp.maximum(highest[...], logits.max(axis=-1, keepdims=True))
    decay = jnp.exp(highest[...] - new_highest)
    weights = jnp.exp(logits - new_highest)
    weighted = jnp.einsum(
        "hgt,htd->hgd", weights.astype(values.dtype), values, preferred_element_type=jnp.float32
    )
    highest[...] = new_highest
    mass[...] = decay * mass[...] + weights.sum(axis=-1, keepdims=True)
    total[...] = decay * total[...] + weighted

    @pl.when(step == steps - 1)
    def finish() -> None:
        result[...] = (total[...] / mass[...]).astype(result.dtype)
