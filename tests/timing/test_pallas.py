import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import (
    flash_attention as flash,
    megablox,
    paged_attention as paged,
    splash_attention as splash,
)

import tpugraphs as tg
from tests.timing.programs import array

V6E_BANDWIDTH = 1640e9


def on_v6e(function, *args, **options):
    return tg.estimate(function, *args, device="tpu-v6e", **options)


def calls(found):
    assert found.unknown == []
    return [kernel for kernel in found.kernels if kernel.opcode == "custom-call"]


def splash_of(mask, block, heads=4):
    blocks = splash.BlockSizes(*[block] * 6, use_fused_bwd_kernel=True)
    masks = splash.MultiHeadMask([mask] * heads)
    return jax.vmap(splash.make_splash_mha_single_device(masks, block_sizes=blocks))


def gradient_of(attention):
    return jax.grad(lambda *args: attention(*args).astype(jnp.float32).sum(), (0, 1, 2))


@pytest.mark.parametrize("block", [256, 1024])
@pytest.mark.parametrize(
    "mask",
    [
        splash.FullMask((2048, 2048)),
        splash.CausalMask((2048, 2048)),
        splash.LocalMask((2048, 2048), (300, 0), 0),
    ],
)
def test_splash_multiplies_the_blocks_that_its_mask_touches(mask, block):
    touched = mask[:, :].reshape(-1, block, 2048 // block, block).any(axis=(1, 3)).sum()
    one_matmul = 2 * 4 * touched * 2 * block**2 * 128
    found = on_v6e(gradient_of(splash_of(mask, block)), *[array(2, 4, 2048, 128)] * 3)
    assert sorted(kernel.flops / one_matmul for kernel in calls(found)) == [2, 5]


def test_splash_takes_what_was_published_and_longer_with_small_blocks():
    args = array(4, 32, 8192, 128), *[array(4, 8, 8192, 128)] * 2
    mask = splash.CausalMask((8192, 8192))
    large, small = (on_v6e(gradient_of(splash_of(mask, n, 32)), *args) for n in (1024, 256))
    assert 26e-3 < sum(kernel.seconds for kernel in calls(large)) < 32e-3 * 1.12
    assert small.seconds > 1.5 * large.seconds


def test_flash_attention_skips_what_lies_above_the_diagonal():
    def flops(causal):
        attention = gradient_of(lambda *args: flash.flash_attention(*args, causal=causal))
        return sum(each.flops for each in calls(on_v6e(attention, *[array(1, 2, 1024, 128)] * 3)))

    assert flops(False) == (2 + 4 + 3) * 2 * 2 * 1024**2 * 128
    assert flops(True) == flops(False) * 36 / 64


def test_paged_attention_reads_the_pages_of_its_sequences_and_not_the_whole_pool():
    def attention(queries, keys, values, lengths, pages):
        return paged.paged_attention(
            queries, keys, values, lengths, pages, pages_per_compute_block=8
        )

    pool, tables = (
        array(8, 65536, 16, 128),
        (array(32, dtype="int32"), array(32, 256, dtype="int32")),
    )
    (kernel,) = calls(on_v6e(attention, array(32, 32, 128), pool, pool, *tables))
    cache = 2 * 32 * 4096 * 8 * 128 * 2
    assert kernel.bytes == pytest.approx(cache, rel=0.01)
    assert 1 < kernel.seconds / (cache / V6E_BANDWIDTH) < 4


def test_a_grouped_matmul_multiplies_each_row_once_however_many_groups_there_are():
    def seconds(groups):
        args = array(65536, 2048), array(groups, 2048, 2048), array(groups, dtype="int32")
        (kernel,) = calls(on_v6e(lambda *xs: megablox.gmm(*xs, tiling=(512, 2048, 2048)), *args))
        assert kernel.flops == 2 * (65536 + 512 * (groups - 1)) * 2048**2  # Where two groups meet.
        return kernel.seconds

    plain = on_v6e(jnp.matmul, array(65536, 2048), array(2048, 2048)).seconds
    assert plain < seconds(2) < seconds(16) < 2 * plain


def tiled_matmul(block, **options):
    def kernel(left, right, result):
        @pl.when(pl.program_id(2) == 0)
        def _():
            result[...] = jnp.zeros_like(result)

        result[...] += jnp.dot(left[...], right[...], preferred_element_type=jnp.float32)

    places = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
    *inputs, output = (pl.BlockSpec((block, block), place) for place in places)
    result, grid = array(4096, 4096, dtype="float32"), (4096 // block,) * 3
    return pl.pallas_call(kernel, result, grid=grid, in_specs=inputs, out_specs=output, **options)


@pytest.mark.parametrize("interpret", [False, True])
@pytest.mark.parametrize("block", [256, 1024])
def test_another_kernels_work_follows_from_its_grid_blocks_and_body(block, interpret):
    (kernel,) = calls(on_v6e(tiled_matmul(block, interpret=interpret), *[array(4096, 4096)] * 2))
    assert kernel.flops == 2 * 4096**3
    assert kernel.bytes == pytest.approx(4096**2 * (2 * 2 * 4096 / block + 4))


def test_an_authors_cost_estimate_counts_and_so_does_what_a_user_states():
    args, cost = [array(4096, 4096)] * 2, pl.CostEstimate(10**15, 0, 1024)
    assert calls(on_v6e(tiled_matmul(512, cost_estimate=cost), *args))[0].flops == 1e15
    named = tiled_matmul(512, name="mine")
    assert calls(on_v6e(named, *args, costs={"mine": {"flops": 1e15}}))[0].flops == 1e15
    assert on_v6e(named, *args, costs={"mine": 0.25}).seconds == pytest.approx(0.25, rel=1e-3)
    with pytest.raises(tg.InputError, match=r"no kernel called 'yours'.*test_pallas.py"):
        on_v6e(lambda *xs: -named(*xs), *args, costs={"yours": 1})


@pytest.mark.parametrize("name", ["", "None"])
def test_a_name_that_kernels_merely_lack_matches_none_of_them(name):
    with pytest.raises(tg.InputError, match="no kernel called"):
        on_v6e(jnp.tanh, array(512, 512), costs={name: 1})


def test_a_loop_of_unknown_count_is_listed_until_it_is_stated():
    def until_small(x):
        return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x @ x, x)

    once = on_v6e(until_small, array(4096, 4096))
    stated = on_v6e(until_small, array(4096, 4096), loops={once.unknown[0]["source"]: 20})
    assert stated.unknown == []
    assert stated.seconds == pytest.approx(20 * once.seconds, rel=0.3)


@pytest.mark.parametrize(("name", "side"), [("v4", 128), ("v5e", 128), ("v6e", 256), ("7x", 256)])
def test_a_kernel_can_ask_about_the_absent_chip(name, side):
    def function(x):
        return x[: pltpu.get_tpu_info().mxu_column_size] * 2

    found = tg.estimate(function, array(1024, 128), device=f"tpu-{name}")
    assert found.kernels[0].shape == f"bf16[{side},128]"


def test_a_kernel_with_a_loop_that_depends_on_data_is_not_passed_as_known():
    def kernel(count, source, result):
        result[...] = jax.lax.fori_loop(0, count[0], lambda _, x: x * 2, source[...])

    x, specs = (
        array(8, 128, dtype="float32"),
        [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()],
    )
    found = on_v6e(pl.pallas_call(kernel, x, in_specs=specs), np.ones(1, "int32"), x)
    assert ["no known count" in each["cause"] for each in found.unknown] == [True]
