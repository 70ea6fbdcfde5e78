"""Finds attention that stores its scores, which a flash kernel would never write.

Attention is recognised by its dataflow. One matmul multiplies queries by keys to give the scores, a
softmax takes their exponentials, and a second matmul multiplies the result by the values.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import gcd
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpugraphs.hardware.tiles import LANES, SUBLANES, rounded
from tpugraphs.programs.transformer.splash_blocks import (
    block_size,
    fused_backward_block,
    padded_length,
)
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding
from tpugraphs.xla.program import Op

_SHORTEST_SEQUENCE = 512  # The scores of fewer tokens cost too little to be worth a flash kernel.
_LARGEST_HEAD_DEPTH = 256  # A matmul with a wider result is taken for a dense layer.
_MOST_KEY_DEPTHS = 4  # A key is at most this many times as wide as a value.
# The program does not tell sequences from heads. The flash kernel is estimated with up to so many
# heads to a sequence.
_MOST_HEADS_PER_SEQUENCE = 8


class _Sizes(NamedTuple):
    """The sizes of one attention.

    Attributes:
        heads: the number of heads, of all sequences together.
        queries: the number of queries of a head.
        keys: the number of keys of a head.
        depth: the width of a head's values.
        is_causal: whether the scores are masked. Any mask counts as a causal one.
    """

    heads: int
    queries: int
    keys: int
    depth: int
    is_causal: bool

    @property
    def scores(self) -> int:
        """The number of scores of all heads."""
        return self.heads * self.queries * self.keys


def find(evidence: Evidence) -> Iterator[Finding]:
    """Yields one finding for all attention layers of the same sizes."""
    if evidence.plan.cluster.device.platform == "cpu":
        return
    score_matmuls_by_sizes: dict[_Sizes, list[Op]] = defaultdict(list)
    for matmul in evidence.matmuls:
        attention = _attention_ending_in(matmul, evidence)
        if attention:
            sizes, score_matmul = attention
            score_matmuls_by_sizes[sizes].append(score_matmul)
    for sizes, score_matmuls in score_matmuls_by_sizes.items():
        without_repeats = list(dict.fromkeys(score_matmuls))
        with suppress(NotImplementedError):  # The card has no flash kernel for such heads.
            yield _finding(sizes, without_repeats, evidence)


def _attention_ending_in(matmul: Op, evidence: Evidence) -> tuple[_Sizes, Op] | None:
    """If a matmul reads attention's scores, returns the sizes and the matmul that makes them."""
    product = evidence.matmuls[matmul]
    rows = round(max(product.m, product.n))
    depth = round(min(product.m, product.n))
    contracted = round(product.k)
    if min(rows, contracted) < _SHORTEST_SEQUENCE or depth > _LARGEST_HEAD_DEPTH:
        return None

    score_count = round(product.batch) * rows * contracted
    chain = evidence.flow.upstream([matmul], lambda op: op.shape.elements == score_count)
    chain_opcodes = {op.opcode for op in chain}
    earlier_matmuls = [op for op in chain if op in evidence.matmuls and op is not matmul]
    score_matmuls = [op for op in earlier_matmuls if evidence.phase(op) != "backward"]
    # The gradient of a cross-entropy also follows a softmax, but only one matmul.
    is_gradient_of_logits = evidence.phase(matmul) == "backward" and len(earlier_matmuls) < 2
    if "exponential" not in chain_opcodes or not score_matmuls or is_gradient_of_logits:
        return None
    # A low-rank adapter also reads an activation into a few columns, but a wide layer has made it.
    if any(evidence.matmuls[op].k > _MOST_KEY_DEPTHS * depth for op in score_matmuls):
        return None

    score_matmul = score_matmuls[0]
    queries = round(evidence.matmuls[score_matmul].m)
    keys = round(evidence.matmuls[score_matmul].n)
    if queries % keys == 0 or (keys % queries == 0 and rows == keys):
        # In grouped-query attention, the heads that share their keys multiply the longer side.
        queries = keys = min(queries, keys)
    heads = score_matmul.shape.elements // (queries * keys)
    sizes = _Sizes(heads, queries, keys, depth, is_causal="select" in chain_opcodes)
    return sizes, score_matmul


def _finding(sizes: _Sizes, score_matmuls: list[Op], evidence: Evidence) -> Finding:
    """Returns what flash kernels would save over all kernels that write or read the scores."""

    def holds_scores(op: Op) -> bool:
        """Says whether an op's result has the size of the scores, or of a scan's stack of them."""
        return op.shape.elements % sizes.scores == 0 and sizes.keys in op.shape.dims

    flow = evidence.flow
    score_ops = [op for op in flow.connected(score_matmuls, holds_scores) if holds_scores(op)]
    readers = [user for op in score_ops for user in flow.users[op]]
    kernels = evidence.kernels_with([*score_ops, *readers])

    forward_seconds = _flash_seconds(sizes, evidence, with_gradient=False)
    backward_seconds = 0.0
    if any(evidence.blames[kernel].phase == "backward" for kernel in kernels):
        backward_seconds = _flash_seconds(sizes, evidence, with_gradient=True) - forward_seconds

    def replacement_seconds(score_matmul: Op) -> float:
        runs = evidence.runs[flow.kernels[score_matmul]]
        if evidence.phase(score_matmul) == "forward":
            return runs * (forward_seconds + backward_seconds)
        return runs * forward_seconds  # A recomputation brings no backward pass of its own.

    flash_seconds = sum(replacement_seconds(op) for op in score_matmuls)
    saved_seconds = evidence.seconds_of(kernels) - flash_seconds
    saved_bytes = evidence.bytes_saved(dict.fromkeys(score_ops, 0))

    later_ops = flow.downstream([score_matmuls[0]], holds_scores)
    softmax_lines = (op.origin.source for op in later_ops if op.opcode == "exponential")
    source = next(softmax_lines, None) or score_matmuls[0].origin.source
    if evidence.plan.cluster.device.platform == "gpu":
        remedy = _cudnn_remedy(sizes)
    else:
        remedy = _splash_remedy(sizes, is_training=backward_seconds > 0)
    fault = f"Attention stores its {sizes.queries:,} by {sizes.keys:,} scores for each head."
    return Finding("attention", source, f"{fault} {remedy}", saved_seconds, saved_bytes)


def _cudnn_remedy(sizes: _Sizes) -> str:
    """Returns the advice for a GPU, with every setting that the saving depends on."""
    causal = ", is_causal=True" if sizes.is_causal else ""
    return f'Use jax.nn.dot_product_attention(..., implementation="cudnn"{causal}) in bfloat16.'


def _splash_remedy(sizes: _Sizes, *, is_training: bool) -> str:
    """Returns the advice for a TPU, with every setting that the saving depends on.

    With its default blocks, the splash kernel is slower than XLA's own attention.
    """
    query_block = block_size(sizes.queries)
    key_block = block_size(sizes.keys)
    blocks = f"block_q={query_block}, block_kv={key_block}"
    if is_training:
        backward_key_block = fused_backward_block(padded_length(sizes.keys), key_block)
        blocks += f", block_q_dkv={query_block}, block_kv_dkv={backward_key_block}"
        blocks += f", block_kv_dkv_compute={key_block}, use_fused_bwd_kernel=True"
    mask = "CausalMask" if sizes.is_causal else "FullMask"
    remedy = f"Use Pallas's splash_attention with a {mask} and BlockSizes({blocks})"
    if sizes.queries % query_block or sizes.keys % key_block:
        remedy += ", and pad the sequences to whole blocks"
    return f"{remedy}. Its default blocks would be far slower."


def _flash_seconds(sizes: _Sizes, evidence: Evidence, *, with_gradient: bool) -> float:
    """Estimates flash attention of these sizes, and returns the time of its own kernels alone."""
    from tpugraphs.programs.transformer.attention import flash  # Pallas is slow to import.

    attend = partial(flash, is_causal=sizes.is_causal)

    def gradient(query: Array, key: Array, value: Array) -> tuple[Array, ...]:
        output, pull_back = jax.vjp(attend, query, key, value)
        return pull_back(output)

    query = _flash_operand(sizes, sizes.queries)
    key_or_value = _flash_operand(sizes, sizes.keys)
    program = gradient if with_gradient else attend
    prediction = evidence.predicted_alone(program, (query, key_or_value, key_or_value))
    totals = prediction.timeline.totals()
    return sum(seconds for kernel, _, seconds in totals if kernel.op.opcode == "custom-call")


def _flash_operand(sizes: _Sizes, length: int) -> jax.ShapeDtypeStruct:
    """Returns an operand `[sequences, length, heads, depth]`, padded to whole tiles."""
    heads = gcd(sizes.heads, _MOST_HEADS_PER_SEQUENCE)
    sequences = sizes.heads // heads
    tiled_length = int(rounded(length, LANES))
    tiled_depth = int(rounded(sizes.depth, SUBLANES))
    return jax.ShapeDtypeStruct((sequences, tiled_length, heads, tiled_depth), jnp.bfloat16)
