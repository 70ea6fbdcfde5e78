from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import tpugraphs as tg
from tests.timing import flax_llama
from tests.timing.programs import array
from tpugraphs.programs.transformer import attention, experts, matmuls

DENSE = tg.Transformer(4, 1024, 8, 4, 128, 4096, 8192)
MIXTURE = replace(DENSE, experts=4, experts_per_token=2, shared_d_ff=512, dense_layers=1)
LATENT = replace(MIXTURE, kv_heads=8, kv_rank=256, q_rank=384, rope_dim=64)
TINY = tg.Transformer(2, 32, 4, 2, 8, 64, 50)


def estimated(model, job="train", device="tpu-v5p", mesh=None, **options):
    mesh = mesh and tg.simulated_mesh(**mesh)
    function, args, _ = model.build(mesh, job, **{"batch": 16, "length": 1024} | options)
    return tg.estimate(function, *args, device=device)


def flops(found, opcode=None):
    return sum(k.flops * k.count for k in found.kernels if opcode in (None, k.opcode))


@pytest.mark.parametrize(
    ("mesh", "options", "cause"),
    [
        ({"replica": 2, "data": 4}, {"batch": 12}, r"12 .* by 8 \(replica=2, data=4\)"),
        ({"model": 16}, {}, r"heads of 8 .* by 16 \(model=16\)"),
        ({"context": 3}, {}, r"heads of 8 .* by 3 \(context=3\)"),
        ({"expert": 2}, {}, r"experts of 0 .* by 2"),
        ({"data": 4}, {"batch": 8, "microbatches": 4}, "2 sequences, which 4 microbatches"),
        ({"data": 1}, {"offload": "weights"}, "offload is 'weights'"),
        ({"data": 1}, {"weights": "int8"}, "weights is 'int8'"),
    ],
)
def test_what_does_not_divide_or_exist_is_named(mesh, options, cause):
    with pytest.raises(tg.InputError, match=cause):
        DENSE.build(tg.simulated_mesh(**mesh), **options)


def filled(args):
    rng = np.random.default_rng(0)

    def values(each):
        is_whole = jnp.issubdtype(each.dtype, jnp.integer)
        drawn = rng.integers(50, size=each.shape) if is_whole else rng.normal(0, 0.3, each.shape)
        return jnp.asarray(drawn, each.dtype)

    return jax.tree.map(values, args)


def on_this_machine(model, job, **options):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    types = dict.fromkeys(("weights", "matmuls", "cache"), "float32")
    function, args, _ = model.build(mesh, job, **{"batch": 4} | types | options)
    return function, filled(args)


def test_it_trains_and_neither_remat_nor_microbatches_change_the_result():
    def losses(**options):
        step, (weights, moments, *batch) = on_this_machine(TINY, "train", length=8, **options)
        state, found = (weights, jax.tree.map(jnp.zeros_like, moments)), []
        for _ in range(3):
            *state, loss = step(*state, *batch)
            found.append(float(loss))
        return found

    plain = losses(remat="none")
    assert np.all(np.diff(plain) < 0)
    assert losses(remat="qkv", microbatches=2) == pytest.approx(plain, rel=1e-5)


def test_unrolled_layers_with_whole_logits_give_the_same_loss():
    step, (weights, moments, *batch) = on_this_machine(TINY, "train", length=8)
    (stack,) = weights["layers"]
    layers = [jax.tree.map(lambda x, n=n: x[n : n + 1], stack) for n in range(TINY.layers)]
    unrolled_weights = jax.tree.map(jnp.copy, weights | {"layers": layers})
    options = {"length": 8, "loop": "unrolled", "logits": "whole"}
    unrolled, (_, unrolled_moments, *_) = on_this_machine(TINY, "train", **options)
    *_, loss = unrolled(unrolled_weights, unrolled_moments, *batch)
    assert float(loss) == pytest.approx(float(step(weights, moments, *batch)[-1]), rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        TINY,
        replace(TINY, experts=16, experts_per_token=2),
        replace(
            TINY, kv_heads=4, kv_rank=16, rope_dim=4, value_dim=6, experts=4, experts_per_token=2
        ),
    ],
)
def test_decoding_from_a_cache_agrees_with_reading_the_whole_prompt(model):
    prefill, (weights, tokens) = on_this_machine(model, "prefill", length=8)
    expected, whole = prefill(weights, tokens)
    cache = jax.tree.map(lambda each: each.at[:, :, :, 7].set(0), whole)
    found, cache = on_this_machine(model, "decode", length=8)[0](weights, cache, tokens[:, 7], 7)
    assert np.array_equal(found, expected)
    np.testing.assert_allclose(cache[0][1], whole[0][1], atol=1e-4)


def test_sorting_rows_by_expert_agrees_with_dense_evaluation():
    rng = np.random.default_rng(0)
    rows, chosen = rng.normal(size=(6, 8)), rng.integers(4, size=(6, 2))
    weights = {"up": rng.normal(size=(4, 8, 5)), "down": rng.normal(size=(4, 5, 8))}
    dense = jax.nn.gelu(rows @ weights["up"]) @ weights["down"]
    found = experts._grouped(
        "float32", jax.tree.map(jnp.asarray, weights), jnp.array(rows), jnp.array(chosen)
    )
    np.testing.assert_allclose(found, dense[chosen, np.arange(6)[:, None]], atol=1e-4)


def test_batches_of_rows_with_room_for_all_have_the_gradients_of_sorted_rows():
    rows, up, down = filled(
        [array(*shape, dtype="float32") for shape in [(6, 8), (4, 8, 5), (4, 5, 8)]]
    )
    chosen = jnp.array(np.random.default_rng(0).random((6, 4)).argsort()[:, :2])

    def gradients(route):
        def loss(rows, weights):
            return jnp.sin(route("float32", weights, rows, chosen)).sum()

        return jax.tree.leaves(jax.grad(loss, (0, 1))(rows, {"up": up, "down": down}))

    batched = gradients(partial(experts._batched, room=6))
    for found, expected in zip(batched, gradients(experts._grouped), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_four_bit_matrix_is_its_values_times_their_groups_scales():
    rng = np.random.default_rng(0)
    values, scales = rng.integers(-8, 8, (3, 8, 5)), rng.normal(size=(3, 2, 5))
    matrix = matmuls.GroupQuantised(jnp.array(values, jnp.int4), jnp.array(scales))
    expected = values * scales.repeat(4, axis=1)
    np.testing.assert_allclose(matmuls.dequantised(matrix, jnp.float32), expected, rtol=1e-6)


@pytest.mark.parametrize("narrow", ["int8", "fp8"])
@pytest.mark.parametrize(("formula", "sizes"), [("ti,eio->teo", None), ("ti,eio->to", [5, 0, 11])])
def test_narrow_products_have_nearly_the_gradients_of_wide_ones(narrow, formula, sizes):
    x, weights = filled([array(16, 32), array(3, 32, 8)])

    def gradients(kind):
        product = partial(matmuls.product, formula, matmuls=kind, sizes=sizes and jnp.array(sizes))
        return jax.grad(lambda *args: jnp.sin(product(*args)).sum(), (0, 1))(x, weights)

    for found, expected in zip(gradients(narrow), gradients("bfloat16"), strict=True):
        np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=0.2)


@pytest.mark.parametrize("reach", [100, 128, 300, 1023])
def test_the_quick_mask_gives_splash_the_same_blocks_as_its_own(reach):
    quick, own = (
        splash.make_splash_mha_single_device(
            splash.MultiHeadMask([kind((1024, 1024), (reach, 0), 0)])
        )
        for kind in (attention._Causal, splash.LocalMask)
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, *map(jax.tree.leaves, (quick, own))))


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (DENSE, {"replica": 2, "data": 2, "model": 2}),
        (DENSE, {"data": 4, "context": 2}),
        (MIXTURE, {"data": 2, "expert": 4}),
        (LATENT, {"data": 4, "model": 2}),
    ],
)
def test_each_device_does_its_share_of_six_flops_for_each_active_weight_and_token(model, mesh):
    found = estimated(model, mesh=mesh, remat="none")
    weights = model.active_parameters - model.vocab * model.d_model
    assert found.unknown == []
    assert 1 < flops(found) / (6 * weights * 16 * 1024 / 8) < 1.6  # With attention and padding.
    assert 0 < found.split["network"] < found.network_seconds


def test_remat_trades_time_for_memory_and_the_host_takes_what_is_offloaded():
    deep = replace(DENSE, layers=24)
    full, some, none = (estimated(deep, remat=each) for each in ("full", "qkv+mlp_in", "none"))
    assert full.seconds > some.seconds > none.seconds
    assert full.peak_bytes < some.peak_bytes < none.peak_bytes
    offloaded = estimated(deep, offload="qkv+mlp_in")
    assert flops(offloaded) == flops(some)
    assert offloaded.peak_bytes < 1.3 * full.peak_bytes


def test_keeping_everything_keeps_no_gathered_weights():
    deep = replace(DENSE, layers=32)
    found = estimated(deep, mesh={"data": 32}, batch=32, length=128, remat="none")
    assert found.peak_bytes < 2 * deep.parameters


def test_narrow_matmuls_and_windows_save_time():
    wide = replace(DENSE, d_model=4096, d_ff=16384)
    assert estimated(wide, matmuls="int8").seconds < 0.8 * estimated(wide).seconds
    whole, windowed = (
        flops(estimated(replace(DENSE, windows=each), "prefill", length=8192), "custom-call")
        for each in ((), (512,))
    )
    assert windowed < whole / 4


def test_decoding_takes_the_time_to_read_the_weights_and_needs_two_sums_a_layer():
    model = tg.Transformer(8, 8192, 64, 4, 128, 28672, 1024)
    found = estimated(model, "decode", "tpu-v5e", {"model": 8}, batch=4, weights="int8")
    assert 1 < found.seconds / (model.parameters / 8 / 820e9) < 1.6
    in_layers = {k.opcode for k in found.kernels if k.bound == "network" and k.count >= 8}
    assert in_layers == {"all-reduce"}


def test_a_users_own_flax_model_with_splash_attention_gets_the_same_answer():
    mesh, model = tg.simulated_mesh(data=8), tg.Transformer(32, 4096, 32, 8, 128, 14336, 128256)
    step, args = flax_llama.build(mesh, model, batch=8, length=8192)
    own = tg.estimate(step, *args, device="tpu-v6e")
    ours = estimated(model, device="tpu-v6e", mesh={"data": 8}, batch=8, length=8192)
    assert own.unknown == []
    assert own.seconds == pytest.approx(ours.seconds, rel=0.1)
