"""Serving a language model: its mesh, its types, and what a step reads and holds."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import tpugraphs as tg
from tpugraphs.hardware.slices import slice_named
from tpugraphs.programs.transformer.arguments import serving_bytes
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.programs.transformer.experts import experts_reached
from tpugraphs.programs.transformer.model import presets
from tpugraphs.programs.transformer.usual_mesh import usual_mesh

GIB = 2**30
# One dense layer and one of experts, so that every axis has something to split.
MIXTURE = tg.Transformer(2, 1024, 8, 4, 128, 2048, 8192, experts=4, experts_per_token=2)
MIXTURE = replace(MIXTURE, dense_layers=1)
LATENT = replace(MIXTURE, kv_heads=8, kv_rank=256, q_rank=384, rope_dim=64, value_dim=256)
QWEN_32B = tg.Transformer(64, 5120, 64, 8, 128, 25600, 151936, qk_norm=True)
QWEN_30B_A3B = tg.Transformer(48, 2048, 32, 4, 128, 768, 151936, experts=128, experts_per_token=8)
DEEPSEEK = tg.Transformer(61, 7168, 128, 128, 128, 2048, 129280, experts=256, experts_per_token=8)
DEEPSEEK = replace(DEEPSEEK, kv_rank=512, q_rank=1536, rope_dim=64, serving_weights="fp8")
DEEPSEEK = replace(DEEPSEEK, shared_d_ff=2048, dense_layers=3, dense_d_ff=18432)


def estimated(model, job, device, mesh=None, **options):
    function, args, _ = model.build(mesh and tg.simulated_mesh(**mesh), job, **options)
    return tg.estimate(function, *args, device=device)


def held(model, mesh=None, **options):
    choice = {"job": "decode", "mesh": mesh or {"data": 1}, **options}
    return serving_bytes(LanguageModel.of(model.build).setup(choice))


@pytest.mark.parametrize("device", ["tpu-v5e:2x2", "gpu-h100:4"])
@pytest.mark.parametrize("axis", ["replica", "data", "expert", "context", "model"])
@pytest.mark.parametrize("job", ["train", "prefill", "decode"])
def test_every_job_runs_on_every_axis(job, axis, device):
    estimate = estimated(MIXTURE, job, device, {axis: 4}, batch=8, length=1024)
    assert estimate.unknown == []
    assert estimate.scenario.mesh == {axis: 4}
    # No device does much more than its share of the matmuls, but for those of a cache's tokens.
    done = sum(kernel.flops * kernel.count for kernel in estimate.kernels)
    useful = estimate.utilisation * estimate.seconds * slice_named(device).device.matrix_flops
    assert 0.9 < done / useful < (7 if job == "decode" else 2.2)


@pytest.mark.parametrize(
    ("job", "device", "weights"),
    [
        ("prefill", "gpu-h100:8", "fp8"),
        ("prefill", "v5e-8", "int4"),
        ("decode", "gpu-h100:8", "int4"),
        ("decode", "v5e-8", "int8"),
    ],
)
def test_quantised_latent_experts_are_served_on_several_axes_at_once(job, device, weights):
    mesh = {"data": 2, "expert": 2, "model": 2}
    estimate = estimated(LATENT, job, device, mesh, batch=8, length=1001, weights=weights)
    assert estimate.unknown == []


@pytest.mark.parametrize(
    ("model", "device", "options", "expected"),
    [
        ("llama-8b", "v5e-8", {"job": "decode"}, {"model": 8}),
        ("llama-8b", "v5e-64", {"job": "prefill"}, {"replica": 4, "model": 16}),
        ("llama-8b", "gpu-h100:16", {"job": "decode"}, {"replica": 2, "model": 8}),
        ("llama-405b", "gpu-h100:16", {"job": "decode"}, {"model": 16}),
        (DEEPSEEK, "gpu-h100:16", {"job": "decode"}, {"expert": 2, "model": 8}),
        ("llama-8b", "v5e-8", {}, {"data": 8}),
    ],
)
def test_each_job_gets_the_mesh_that_people_use(model, device, options, expected):
    build = presets().get(model, model).build
    axes = usual_mesh(LanguageModel.of(build), options, slice_named(device))
    assert {axis: size for axis, size in axes.items() if size > 1} == expected


@pytest.mark.parametrize(
    ("model", "weights", "gib"), [(QWEN_32B, "fp8", 32), (presets()["llama-70b"], "int4", 37)]
)
def test_quantised_weights_take_what_their_checkpoints_do_and_are_read_once(model, weights, gib):
    assert held(model, batch=1, length=1, weights=weights) == pytest.approx(gib * GIB, rel=0.01)
    estimate = estimated(model, "decode", "gpu-h100", batch=1, weights=weights)
    assert estimate.peak_bytes < 1.05 * gib * GIB
    assert 1 < estimate.seconds / (gib * GIB / 3.35e12) < 2


def test_the_cache_has_a_type_of_its_own():
    def cache_bytes(**types):
        longer, shorter = (held(QWEN_32B, batch=1, length=n, **types) for n in (2, 1))
        return longer - shorter

    values = 2 * 64 * 8 * 128
    assert cache_bytes(weights="int8") == cache_bytes(weights="float32") == 2 * values
    assert cache_bytes(cache="fp8") == values


def test_latent_attention_caches_only_its_latents():
    _, (_, caches, *_), _ = DEEPSEEK.build(job="decode", batch=1, length=1)
    assert sum(array.size for array in jax.tree.leaves(caches)) == 61 * 576
    estimate = estimated(DEEPSEEK, "decode", "gpu-h200:8", {"model": 8}, batch=32, length=8192)
    assert estimate.peak_bytes == pytest.approx(90 * GIB, rel=0.1)
    assert estimate.findings == []


@pytest.mark.parametrize("device", ["gpu-h100", "tpu-v5p"])
def test_decoding_reads_only_the_experts_and_the_embeddings_that_it_reaches(device):
    estimate = estimated(QWEN_30B_A3B, "decode", device, batch=1, length=128)
    read = sum(kernel.bytes * kernel.count for kernel in estimate.kernels)
    looked_up = QWEN_30B_A3B.vocab * QWEN_30B_A3B.d_model
    assert read == pytest.approx(2 * (QWEN_30B_A3B.active_parameters - looked_up), rel=0.05)
    assert estimate.peak_bytes < 1.005 * 2 * QWEN_30B_A3B.parameters


@pytest.mark.parametrize(
    ("tokens", "picks", "experts", "devices"),
    [(1, 8, 128, 1), (16, 8, 128, 1), (8, 8, 256, 4), (4, 2, 8, 2), (512, 2, 8, 1)],
)
def test_the_count_of_reached_experts_is_that_of_a_simulation(tokens, picks, experts, devices):
    chosen = np.random.default_rng(0).random((300, tokens, experts)).argsort()[..., :picks]
    is_reached = np.stack([np.isin(np.arange(experts), trial) for trial in chosen])
    simulated = is_reached.reshape(300, devices, -1).sum(axis=2).max(axis=1).mean()
    assert experts_reached(tokens, picks, experts, devices) == pytest.approx(simulated, abs=1)


@pytest.mark.parametrize(("length", "padded"), [(4000, 4096), (4224, 4480), (100, 128)])
def test_a_length_is_padded_to_the_kernels_block_and_that_is_said(length, padded):
    model = replace(presets()["llama-1b"], layers=2, vocab=8192)
    odd, whole = (estimated(model, "train", "v6e", batch=4, length=n) for n in (length, 4096))
    assert odd.work == 4 * length
    assert f"padded to {padded:,}" in str(odd)
    assert "padded" not in str(whole)
    assert odd.seconds < 1.3 * whole.seconds


@pytest.mark.parametrize("place", [0, 1000, -1])
@pytest.mark.parametrize("device", ["v5e-8", "gpu-h100:8"])
def test_one_position_of_a_sharded_axis_can_be_taken(device, place):
    sharding = jax.NamedSharding(tg.simulated_mesh(model=8), jax.P(None, "model"))
    x = jax.ShapeDtypeStruct((8, 2048, 4096), "bfloat16", sharding=sharding)
    estimate = tg.estimate(lambda x: jax.numpy.tanh(x)[:, place], x, device=device)
    assert estimate.network_seconds > 0
