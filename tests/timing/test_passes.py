"""What our passes make of the parts of ordinary models. XLA's GPU compiler does the same."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import tpugraphs as tg
from tests.timing.programs import MIB, array, opcodes

GIB = 2**30


@pytest.fixture(autouse=True)
def our_passes(monkeypatch):
    monkeypatch.setenv("TPUGRAPHS_GPU_COMPILER", "0")


on_gpu = partial(tg.estimate, device="gpu-h100")


def moved_bytes(estimate):
    return sum(kernel.bytes * kernel.count for kernel in estimate.kernels)


def test_a_gpus_matmul_adds_a_bias_and_a_residual_unless_its_result_is_needed_too():
    args = array(4096, 1024), array(1024, 1024), array(1024)
    assert opcodes(on_gpu(lambda x, w, b: x @ w + b + x, *args)) == ["dot"]
    assert opcodes(on_gpu(lambda x, w, b: (x @ w, x @ w + b), *args)) == ["add", "dot"]


def test_a_gpu_copies_the_heads_that_one_matmul_makes_for_another_but_no_argument():
    def scores(x, w, keys):
        return jnp.einsum("bqhd,bkhd->bhqk", jnp.einsum("bqw,whd->bqhd", x, w), keys)

    estimate = on_gpu(scores, array(8, 512, 256), array(256, 4, 64), array(8, 512, 4, 64))
    assert opcodes(estimate) == ["copy", "dot", "dot"]


def test_a_softmax_reads_its_array_once_on_a_gpu_unless_its_sums_are_needed_or_its_rows_long():
    x = array(4096, 4096, dtype="float32")
    assert moved_bytes(on_gpu(jax.nn.softmax, x)) == pytest.approx(2 * 64 * MIB)
    assert moved_bytes(on_gpu(lambda x: (jax.nn.softmax(x), x.max(-1)), x)) > 3 * 64 * MIB
    assert moved_bytes(on_gpu(jax.nn.softmax, array(128, 2**17, dtype="float32"))) > 3 * 64 * MIB


@pytest.mark.parametrize("device", ["gpu-h100", "tpu-v5e"])
def test_a_mask_of_dropout_is_drawn_once_however_many_use_it(device):
    def dropped(key, x, weights):
        is_kept = jax.random.bernoulli(jax.random.wrap_key_data(key), 0.9, x.shape)
        for w in weights:
            x = jnp.where(is_kept, x, 0) @ w
        return x

    def seconds(uses):
        args = array(2, dtype="uint32"), array(2**18, 128), [array(128, 128)] * uses
        return tg.estimate(dropped, *args, device=device).split["vector"]

    assert 0 < seconds(4) < 1.3 * seconds(1)


def test_a_gather_widens_only_what_it_takes():
    def picked(logits, labels):
        return jnp.take_along_axis(logits.astype(jnp.float32), labels[:, None], -1)

    estimate = on_gpu(picked, array(8192, 8192), array(8192, dtype="int32"))
    assert estimate.peak_bytes == pytest.approx(128 * MIB, rel=0.01)


def test_a_gpu_fills_the_stacks_of_all_scans_at_once():
    """JAX's issue 27748 reports this, and XLA's GPU compiler asks for 112 GiB."""

    def loss(rate, x):
        step = jax.checkpoint(lambda x, _: (x + jnp.sin(rate * x), None))
        for _ in range(10):
            x = jax.checkpoint(lambda x: lax.scan(step, x, length=1000)[0])(x)
        return x.sum()

    args = array(dtype="float32"), array(30000, 100, dtype="float32")
    estimate = on_gpu(jax.value_and_grad(loss), *args)
    assert estimate.peak_bytes == pytest.approx(112 * GIB, rel=0.2)
    assert not estimate.fits


def test_decoding_on_a_tpu_reads_its_cache_where_it_lies():
    scores = partial(jnp.einsum, "bkhd,btkd->bkht")
    cache = array(32, 8192, 8, 128)
    assert "copy" not in opcodes(tg.estimate(scores, array(32, 8, 4, 128), cache, device="v5e"))
    assert "copy" in opcodes(tg.estimate(scores, array(32, 8, 512, 128), cache, device="v5e"))


def convolved(images, kernel, groups=1):
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", dimension_numbers=axes, feature_group_count=groups
    )


@pytest.mark.parametrize("device", ["gpu-h100", "tpu-v4"])
@pytest.mark.parametrize(("features", "groups"), [(3, 1), (128, 1), (128, 128)])
def test_a_filters_gradient_costs_little_more_than_its_convolution(device, features, groups):
    def gradient(images, kernel, cotangent):
        return jax.vjp(lambda kernel: convolved(images, kernel, groups), kernel)[1](cotangent)

    images, kernel = array(128, 56, 56, features), array(7, 7, features // groups, 128)
    forward = tg.estimate(partial(convolved, groups=groups), images, kernel, device=device)
    backward = tg.estimate(gradient, images, kernel, array(128, 56, 56, 128), device=device)
    assert backward.seconds < 1.5 * forward.seconds


def test_a_gpu_convolves_images_as_they_lie():
    assert opcodes(on_gpu(convolved, array(128, 56, 56, 3), array(7, 7, 3, 128))) == ["convolution"]


@pytest.mark.parametrize("device", ["gpu-h100", "tpu-v5e"])
def test_a_cumulative_sum_does_not_grow_with_the_square_of_its_length(device):
    short, long = (
        tg.estimate(partial(jnp.cumsum, axis=0), array(rows, 2**26 // rows), device=device).seconds
        for rows in (512, 8192)
    )
    assert long < 2 * short


def test_many_small_all_reduces_take_as_long_as_one_of_their_size():
    mesh = tg.simulated_mesh(data=64)

    def seconds(count):
        summed = jax.shard_map(
            partial(lax.psum, axis_name="data"), mesh=mesh, in_specs=P("data"), out_specs=P()
        )
        parts = [array(64, 2**18 // count, mesh=mesh, spec=["data"])] * count
        return tg.estimate(summed, parts, device="tpu-v5e").network_seconds

    assert seconds(32) == pytest.approx(seconds(1), rel=0.25)


def test_the_kernels_that_read_a_sum_of_activations_do_not_hide_it():
    mesh = tg.simulated_mesh(model=8)

    def block(x, down, up):
        hidden = lax.psum(x @ down, "model")
        return jnp.cumsum(jnp.sin(hidden), axis=0) @ up

    specs = P(None, "model"), P("model"), P(None, "model")
    mapped = jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=specs[0])
    args = [array(8192, 8192, mesh=mesh, spec=spec) for spec in specs]
    estimate = tg.estimate(mapped, *args, device="gpu-h100:8")
    assert estimate.split["network"] == pytest.approx(estimate.network_seconds)


def gradients_of_layers(layers, device):
    """Each layer keeps an input of 128 MiB and a hidden array of 1 GiB for the backward pass."""

    def loss(weights, x):
        for up, down in weights:
            x += jax.nn.gelu(x @ up) @ down
        return x.astype(jnp.float32).sum()

    weights = [(array(512, 4096), array(4096, 512))] * layers
    return tg.estimate(jax.grad(loss), weights, array(2**17, 512), device=device)


def test_a_tpu_computes_again_what_it_has_no_room_for_and_only_then():
    def flops(estimate):
        return sum(kernel.flops * kernel.count for kernel in estimate.kernels)

    roomy, short = (gradients_of_layers(18, device) for device in ("tpu-v5p", "tpu-v5e"))
    assert roomy.peak_bytes > short.memory_bytes
    assert short.fits
    one_matmul = 2 * 2**17 * 512 * 4096
    repeats = (flops(short) - flops(roomy)) / one_matmul
    assert repeats == pytest.approx((roomy.peak_bytes - short.peak_bytes) / GIB, abs=1.1)
    assert sum(each.bytes for each in short.buffers) == pytest.approx(short.peak_bytes)
    assert short.by("phase").seconds.sum() == pytest.approx(short.seconds)


def test_a_program_that_is_too_large_and_has_no_kernel_does_not_fit():
    same = jax.jit(lambda x: x, donate_argnums=0)
    assert not tg.estimate(same, array(2**17, 2**17), device="tpu-v5e").fits


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_gpu_keeps_its_copies_when_it_plans_again_for_lack_of_memory(is_scanned):
    mesh = tg.simulated_mesh(data=2)

    def attend(x, w):
        heads = jnp.einsum("bqw,whd->bqhd", x, w)
        return x * jnp.einsum("bqhd,bkhd->bhqk", heads, heads).sum()

    def layers(x, shard):
        w = lax.all_gather(shard, "data", tiled=True)
        x = attend(attend(x, w), w)
        return lax.scan(lambda x, _: (attend(x, w), None), x, length=2)[0] if is_scanned else x

    mapped = jax.shard_map(layers, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    args = [array(*dims, mesh=mesh, spec=["data"]) for dims in ((16, 4096, 512), (512, 8, 64))]
    roomy, short = (
        tg.estimate(mapped, *args, device="gpu-h100:2", memory_fraction=share)
        for share in (1, 0.01)
    )
    assert (roomy.fits, short.fits) == (True, False)
    assert opcodes(short).count("copy") == opcodes(roomy).count("copy") > 0


def test_only_temporaries_widen_the_peaks_interval_and_its_upper_end_must_fit():
    x = array(8192, 8192)
    assert on_gpu(jnp.matmul, x, x).peak_interval == (384 * MIB, 384 * MIB)

    def chain(x, w):
        return (x @ w @ w).sum()

    estimate = on_gpu(chain, array(2**20, 8192), x, memory_fraction=0.67)
    low, high = estimate.peak_interval
    assert low < estimate.peak_bytes < estimate.memory_bytes < high
    assert (estimate.fits, estimate.tight) == (False, False)
    assert estimate.excess_bytes == high - estimate.memory_bytes
    assert "does not safely fit" in str(estimate)
    assert estimate.as_json()["peak_interval"] == [low, high]


def pipeline(stages, microbatches, last_stage_width=4096):
    mesh = tg.simulated_mesh(stage=stages, model=2)

    def layer(width, x, w):
        return lax.psum(
            jnp.tanh(x @ jnp.tile(w, width // 4096)) @ jnp.tile(w, width // 4096).T, "model"
        )

    def run(x, w):
        def tick(x, _):
            stage = lax.axis_index("stage")
            x = lax.cond(stage == 0, partial(layer, 4096), lambda x, w: x, x, w)
            x = lax.cond(stage > 0, partial(layer, last_stage_width), lambda x, w: x, x, w)
            return lax.ppermute(x, "stage", [(n, n + 1) for n in range(stages - 1)]), None

        return lax.scan(tick, x, length=microbatches + stages - 1)[0]

    mapped = jax.shard_map(run, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    args = array(32768, 4096, mesh=mesh), array(4096, 4096, mesh=mesh)
    return tg.estimate(mapped, *args, device="tpu-v5p")


def test_a_pipeline_has_its_bubble_and_the_time_and_peak_of_its_fullest_stage():
    short, long, uneven = pipeline(4, 1), pipeline(4, 13), pipeline(4, 1, 4 * 4096)
    assert long.seconds / short.seconds == pytest.approx(16 / 4, rel=0.05)
    # The stages work side by side, although each has collectives of its own.
    assert uneven.split["matrix"] / short.split["matrix"] == pytest.approx(4, rel=0.1)
    hidden_bytes = 32768 * 4096 * 2
    assert uneven.peak_bytes - short.peak_bytes == pytest.approx(3 * hidden_bytes, rel=0.25)
