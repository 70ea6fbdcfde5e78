"""The attention kernels of `attention.csv`, each with the blocks that its source ran it with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import flash_attention as flash, splash_attention as splash

from benchmarks.published.tables import described, read_table
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.xla.kernels import Schedule

_HEAD_DIM = 128


@dataclass(frozen=True)
class _Row:
    """Causal attention in bfloat16. The kernels "flash" and "plain" also add a full bias.

    Attributes:
        window: how many earlier tokens a token sees, or 0 for all.
        within_step: whether the kernels were timed within a step, without the ops around them.
        forward_ms: the time of the forward pass, if the source gives it.
        both_ms: the time of the forward and the backward pass together, if the source gives it.
    """

    id: str
    device: str
    kernel: Literal["splash", "flash", "plain"]
    batch: int
    length: int
    heads: int
    kv_heads: int
    window: int
    query_block: int
    key_block: int
    backward_block: int
    fused_backward: bool
    within_step: bool
    source: str
    forward_ms: float | None = None
    both_ms: float | None = None


@cache
def attention_kernels() -> list[Profile]:
    """Returns profiles that are named after their row, and then "forward" or "both"."""
    return [profile for row in read_table("attention", _Row) for profile in _profiles(row)]


def _profiles(row: _Row) -> list[Profile]:
    shapes = [
        (row.batch, heads, row.length, _HEAD_DIM) for heads in (row.heads, *[row.kv_heads] * 2)
    ]
    attend: Callable[..., Array]
    if row.kernel == "splash":
        attend = _splash(row)
    else:
        attend = partial(_flash, row.query_block) if row.kernel == "flash" else _plain
        shapes.append((row.batch, row.heads, row.length, row.length))
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]

    def loss(*arrays: Array) -> Array:
        return attend(*arrays).astype(jnp.float32).sum()

    passes = {"forward": (attend, row.forward_ms), "both": (jax.grad(loss, (0, 1, 2)), row.both_ms)}
    profiles = []
    for name, (function, milliseconds) in passes.items():
        if milliseconds:
            profile = described(f"{row.id} {name}", row.device, milliseconds / 1e3, function, *args)
            profiles.append(_only_pallas_kernels(profile) if row.within_step else profile)
    return profiles


def _splash(row: _Row) -> Callable[..., Array]:
    # The fused backward kernel also gives the queries' gradient, which otherwise has its own.
    dq_block = None if row.fused_backward else row.backward_block
    blocks = splash.BlockSizes(
        block_q=row.query_block,
        block_kv=row.key_block,
        block_kv_compute=row.key_block,
        block_q_dkv=row.backward_block,
        block_kv_dkv=row.backward_block,
        block_kv_dkv_compute=row.backward_block,
        block_q_dq=dq_block,
        block_kv_dq=dq_block,
        use_fused_bwd_kernel=row.fused_backward,
    )
    shape = (row.length, row.length)
    mask = splash.LocalMask(shape, (row.window, 0), 0) if row.window else splash.CausalMask(shape)
    masks = splash.MultiHeadMask([mask] * row.heads)
    return jax.vmap(splash.make_splash_mha_single_device(masks, block_sizes=blocks))


def _flash(block: int, query: Array, key: Array, value: Array, bias: Array) -> Array:
    # The fourth size is the batch's block, and the rest are those of the backward kernels.
    blocks = flash.BlockSizes(block, block, block, 1, *[block] * 7)
    return flash.flash_attention(query, key, value, bias, causal=True, block_sizes=blocks)


def _plain(query: Array, key: Array, value: Array, bias: Array) -> Array:
    is_visible = jnp.tri(query.shape[2], dtype=bool)
    logits = jnp.where(is_visible, query @ key.mT + bias, -1e9)
    return jax.nn.softmax(logits.astype(jnp.float32)).astype(value.dtype) @ value


def _only_pallas_kernels(profile: Profile) -> Profile:
    assert profile.schedule
    kernels = [kernel for kernel in profile.schedule.kernels if kernel.op.opcode == "custom-call"]
    return replace(profile, schedule=Schedule(kernels, profile.schedule.root))
