"""XLA's own compiler, for GPUs that are absent. It needs the extra `gpu-compiler`."""

import os
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import tpugraphs as tg
from tests.timing.programs import array, dense, gradient_of_matmuls, opcodes

MODEL = tg.Transformer(4, 4096, 32, 8, 128, 14336, 32000)


@pytest.mark.parametrize(
    ("device", "matmuls"), [("gpu-a100:16", "bfloat16"), ("gpu-b200:16", "fp8")]
)
def test_the_routes_agree_on_a_training_step(device, matmuls, monkeypatch):
    mesh, before = tg.simulated_mesh(data=8, model=2), (dict(os.environ), jax.devices())
    step, args, _ = MODEL.build(mesh, length=4096, matmuls=matmuls)
    compiled = tg.estimate(step, *args, device=device)
    assert (dict(os.environ), jax.devices()) == before
    assert (compiled.route, compiled.unknown) == ("compiled", [])
    assert Path(compiled.kernels[0].source).parent.name == "transformer"
    monkeypatch.setenv("TPUGRAPHS_GPU_COMPILER", "0")
    predicted = tg.estimate(step, *args, device=device)
    assert predicted.route == "predicted"
    for key in ("phase", "module"):
        ours, theirs = (each.by(key).share for each in (predicted, compiled))
        assert ours.sub(theirs, fill_value=0).abs().max() < 0.15
    widths = (each.interval[1] / each.seconds for each in (predicted, compiled))
    assert next(widths) == pytest.approx(next(widths), rel=0.15)
    assert compiled.findings == predicted.findings == []
    assert any("argument weights" in each.source for each in compiled.buffers if each.source)
    assert predicted.seconds == pytest.approx(compiled.seconds, rel=0.3)
    assert predicted.peak_bytes == pytest.approx(compiled.peak_bytes, rel=0.3)


def test_a_described_card_gets_the_compilers_kernels_and_memory(tmp_path):
    (path := tmp_path / "card.toml").write_text(
        "matrix_flops = 5e14\nmemory_bandwidth = 1.8e12\nmemory_gib = 96\ncores = 188\n"
        'compute_capability = "12.0"'
    )
    found = tg.estimate(dense, array(4096, 2048), array(2048, 1024), device=path)
    assert (found.route, [each.opcode for each in found.kernels]) == (
        "compiled",
        ["custom-call", "tanh"],
    )
    assert 28 * 2**20 <= found.peak_bytes <= 64 * 2**20  # With cuBLAS's workspace.


def test_convolutions_and_attention_outside_a_shard_map_compile():
    def function(image, kernel, x):
        mixed = jax.nn.dot_product_attention(x, x, x, is_causal=True, implementation="cudnn")
        return jax.lax.conv(image, kernel, (1, 1), "SAME"), mixed

    by_batch = partial(array, mesh=tg.simulated_mesh(data=4), spec=["data"])
    args = by_batch(32, 64, 56, 56), array(64, 64, 3, 3), by_batch(8, 1024, 8, 64)
    found = tg.estimate(function, *args, device="gpu-h100:4")
    flops = 2 * 8 * 64 * 56**2 * 64 * 9 + 2 * 2 * 8 * 1024 * 1025 * 64
    assert (found.route, found.unknown, found.network_seconds) == ("compiled", [], 0)
    assert sum(each.flops for each in found.kernels) == pytest.approx(flops, rel=0.05)


def test_a_mean_over_one_card_compiles():
    mesh = tg.simulated_mesh(data=1)
    mean = partial(jax.lax.pmean, axis_name="data")
    mapped = jax.shard_map(mean, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    found = tg.estimate(mapped, [array(256, mesh=mesh), array(256, 256, mesh=mesh)], device="a100")
    assert (found.route, found.network_seconds) == ("compiled", 0)


def test_the_compiler_drops_the_roundings_of_a_checkpoint():
    args = array(2048, 2048), array(2048, 2048)
    gradient = gradient_of_matmuls(checkpointed=True)
    assert "reduce_precision" in jax.jit(gradient).lower(*args).as_text()
    saving = tg.estimate(gradient, *args, device="gpu-h100")
    plain = tg.estimate(gradient_of_matmuls(checkpointed=False), *args, device="gpu-h100")
    assert (saving.route, opcodes(saving)) == ("compiled", opcodes(plain))


def test_a_ragged_dot_compiles_to_a_dense_one():
    args = array(262144, 2560), array(64, 2560, 1280), array(64, dtype="int32")
    found = tg.estimate(jax.lax.ragged_dot, *args, device="gpu-b200")
    assert (found.route, found.peak_bytes > 80 * 2**30) == ("compiled", True)
    assert found.seconds == pytest.approx(0.0747, rel=0.3)


def test_int8_weights_are_read_as_they_are():
    def widened(x, w):
        return x @ w.astype(x.dtype)

    narrow, wide = (
        tg.estimate(widened, array(16, 16384), array(16384, 16384, dtype=dtype), device="gpu-h100")
        for dtype in ("int8", "bfloat16")
    )
    assert narrow.route == "compiled"
    assert narrow.seconds < 0.7 * wide.seconds


def test_a_served_model_costs_the_same_with_the_extra_and_without(monkeypatch):
    step, args, _ = MODEL.build(job="decode", weights="int4")
    with_extra = tg.estimate(step, *args, device="gpu-h100")
    monkeypatch.setenv("TPUGRAPHS_GPU_COMPILER", "0")
    assert tg.estimate(step, *args, device="gpu-h100").seconds == with_extra.seconds


def test_what_it_cannot_compile_is_predicted():
    foreign = jax.ffi.ffi_call("mystery", array(8, 8))
    with pytest.warns(UserWarning, match="cannot compile"):
        found = tg.estimate(lambda x: jnp.tanh(foreign(x)), array(8, 8), device="gpu-h100")
    assert (found.route, len(found.unknown)) == ("predicted", 1)
