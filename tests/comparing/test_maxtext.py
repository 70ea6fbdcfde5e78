"""The settings that we print for MaxText. `make check-maxtext` tries them in MaxText itself."""

from dataclasses import replace
from math import prod

import pytest

import tpugraphs as tg
from tpugraphs.comparing.plans.maxtext import maxtext_obstacle, maxtext_settings
from tpugraphs.hardware.slices import slice_named
from tpugraphs.programs.transformer.attention import splash_blocks
from tpugraphs.programs.transformer.builder import LanguageModel

LLAMA = tg.Transformer(32, 4096, 32, 8, 128, 14336, 128_256)
MIXTURE = replace(LLAMA, d_model=2048, d_ff=768, experts=64, experts_per_token=4)
WINDOWED = replace(LLAMA, windows=(512, 0))
LATENT = replace(LLAMA, kv_heads=32, kv_rank=512, rope_dim=64)
PREFILL = {"job": "prefill", "batch": 1}
DECODE = {"job": "decode"}
INT8 = {"weights": "int8", "matmuls": "int8"}


def planned(device, mesh, model=LLAMA, slices=1, **options):
    setup = LanguageModel.of(model.build).setup(options | {"mesh": mesh})
    return setup, slice_named(device).replicated(slices)


def settings_for(*args, **options):
    plan = planned(*args, **options)
    assert maxtext_obstacle(*plan) is None
    return maxtext_settings(*plan)


@pytest.mark.parametrize(
    ("device", "slices", "axes"),
    [
        ("v6e-32", 2, {"dcn_data": 2, "ici_fsdp": 16, "ici_tensor_sequence": 2}),
        ("h100:64", 1, {"dcn_data": 2, "dcn_fsdp": 4, "ici_fsdp": 4, "ici_tensor_sequence": 2}),
    ],
)
def test_the_settings_make_up_the_mesh_and_the_batch(device, slices, axes):
    mesh = {"replica": 2, "data": 16, "model": 2}
    options = {"batch": 256, "microbatches": 2, "remat": "qkv", "offload": "input"}
    settings = settings_for(device, mesh, slices=slices, **options)
    stated = {name: ways for name, ways in settings.items() if name.endswith("_parallelism")}
    assert stated == {f"{axis}_parallelism": ways for axis, ways in axes.items()}
    assert prod(axes.values()) * settings["per_device_batch_size"] * 2 == 256
    assert settings["gradient_accumulation_steps"] == 2
    assert settings["decoder_layer_input"] == "offload"
    assert settings["key_proj"] == "device"


def test_two_axes_may_share_a_side_of_the_torus():
    assert settings_for("v6e-32", {"data": 16, "model": 2})["allow_split_physical_axes"] == "true"


def test_a_fraction_of_a_sequence_for_each_device_loses_none_when_rounded_down():
    model = tg.Transformer(2, 3136, 49, 49, 64, 3136, 3136)
    settings = settings_for("gb200:49", {"model": 49}, model, batch=1, **DECODE)
    assert int(49 * (1 / 49)) == 0
    assert int(49 * settings["per_device_batch_size"]) == 1


def test_gpus_are_named_and_take_whole_sequences():
    settings = settings_for("h100:8", {"data": 8})
    assert settings.items() >= {"hardware": "gpu", "packing": "false"}.items()
    assert settings_for("h100:8", {"model": 8}, **PREFILL)["attention"] == "cudnn_flash_jax"


@pytest.mark.parametrize("device", ["7x:2x2x1", "h100:8"])
def test_fp8_is_of_the_kind_that_allows_microbatches(device):
    settings = settings_for(device, {"data": 8}, matmuls="fp8", microbatches=2)
    assert settings.items() >= {"quantization": "fp8_full", "use_qwix_quantization": "true"}.items()


def test_quantised_experts_get_tiles_that_divide_them():
    settings = settings_for("v6e-8", {"data": 4, "model": 2}, MIXTURE, matmuls="int8")
    assert "use_qwix_quantization" not in settings
    assert settings["wi_tile_fwd_mlp_dim"] == settings["wo_tile_drhs_mlp_dim"] == 384


def test_experts_on_gpus_need_no_kernel_of_a_tpu():
    assert settings_for("h100:8", {"expert": 8}, MIXTURE)["sparse_matmul"] == "false"
    assert settings_for("h100:8", {"expert": 8}, MIXTURE, **DECODE)["megablox"] == "false"


def test_splash_gets_our_blocks_for_each_kind_of_layer():
    settings = settings_for("v6e-8", {"data": 8}, WINDOWED, length=32768)
    whole = splash_blocks(32768, 32768, 0)
    windowed = splash_blocks(32768, 32768, 512)
    assert settings["sa_block_q"] == whole.block_q != windowed.block_q
    assert settings["sa_block_kv_dkv"] == whole.block_kv_dkv
    assert settings["sa_use_fused_bwd_kernel"] == "true"
    assert settings["local_sa_block_q_dq"] == windowed.block_q_dq
    assert settings["local_sa_use_fused_bwd_kernel"] == "false"


def test_context_is_exchanged_for_heads_within_a_slice_and_gathered_across_slices():
    within = settings_for("v5e-8", {"context": 8}, length=4096)
    across = settings_for("v5e-4", {"context": 8}, slices=2, length=4096)
    assert within["context_parallel_strategy"] == "ulysses"
    assert "context_parallel_strategy" not in across
    assert across["sa_block_q"] == 4096 // 8 < within["sa_block_q"]


@pytest.mark.parametrize(("attention", "name"), [("flash", "context"), ("dot", "attention_out")])
def test_attentions_result_is_kept_by_the_name_that_its_kernel_gives_it(attention, name):
    settings = settings_for("v6e-8", {"data": 8}, remat="attn_out", attention=attention)
    assert [tensor for tensor, place in settings.items() if place == "device"] == [name]


def test_a_prompt_has_the_whole_length_and_a_cache_has_it_in_two_parts():
    prefill = settings_for("v6e-4", {"model": 4}, length=4096, **PREFILL)
    decode = settings_for("v6e-4", {"model": 4}, length=4096, **DECODE)
    assert prefill["max_prefill_predict_length"] == 4096 < prefill["max_target_length"]
    assert decode["max_prefill_predict_length"] < decode["max_target_length"] == 4096


def test_weights_and_the_cache_are_quantised_apart():
    weights = settings_for("v6e-1", {"model": 1}, **DECODE, **INT8)
    cache = settings_for("v6e-1", {"model": 1}, cache="fp8", **DECODE)
    assert weights["checkpoint_is_quantized"] == "true"
    assert "quantize_kvcache" not in weights
    assert cache.items() >= {"quantize_kvcache": "true", "kv_quant_dtype": "fp8"}.items()
    assert "quantization" not in cache


def test_the_cache_is_split_by_sequence_over_replicas_and_by_head_over_experts():
    mesh = {"replica": 2, "expert": 2, "model": 2}
    rules = settings_for("v6e-8", mesh, MIXTURE, **DECODE)["logical_axis_rules"]
    assert "[cache_batch,[data,fsdp]]" in rules
    assert "[cache_heads,[expert,tensor]]" in rules
    assert " " not in rules


def test_latent_attention_caches_the_latent_and_attends_to_it():
    settings = settings_for("v6e-4", {"model": 4}, LATENT, **DECODE)
    assert settings["mla_naive_kvcache"] == "false"
    assert settings["use_mla_absorbed_mqa"] == "true"


@pytest.mark.parametrize(
    ("device", "mesh", "model", "options", "reason"),
    [
        ("v6e-16", {"model": 16}, LLAMA, {}, "8 of them over model=16"),
        ("v6e-16", {"expert": 8, "model": 2}, MIXTURE, DECODE, "over expert=8, model=2"),
        ("v6e-4", {"replica": 4}, LLAMA, {"job": "prefill"}, "one prompt at a time"),
        ("v6e-4", {"context": 4}, LLAMA, DECODE, "only in training"),
        ("v5p-8192", {"data": 512, "expert": 8}, MIXTURE, {}, "side of 2,048"),
        ("v6e-4", {"data": 4}, LLAMA, {"length": 4000}, "such as 4,096"),
        ("v6e-8", {"context": 8}, WINDOWED, {"length": 512}, "64 queries"),
        ("h100:4", {"context": 4}, WINDOWED, {}, "packed sequences"),
        ("h100:4", {"model": 4}, LATENT, PREFILL, "attention=dot"),
        ("h100:4", {"data": 4}, MIXTURE, {"matmuls": "fp8", "microbatches": 2}, "microbatches"),
        ("v6e-4", {"model": 4}, LLAMA, DECODE | {"weights": "int4"}, "int4 weights"),
        ("v6e-4", {"model": 4}, LLAMA, DECODE | INT8, "onto each device"),
        ("v6e-1", {"model": 1}, MIXTURE, DECODE | INT8, "experts from int8"),
        ("v6e-4", {"model": 4}, LATENT, DECODE | {"matmuls": "fp8"}, "expands"),
        ("v6e-4", {"model": 4}, LATENT, DECODE | {"cache": "int8"}, "cannot quantise"),
        ("v6e-4", {"model": 4}, LLAMA, DECODE | {"cache": "float32"}, "float32 cache"),
        ("v6e-4", {"model": 4}, WINDOWED, DECODE, "not only its window"),
    ],
)
def test_what_maxtext_cannot_run_gets_a_reason(device, mesh, model, options, reason):
    assert reason in maxtext_obstacle(*planned(device, mesh, model, **options))
