"""Writes a plan as the settings of MaxText 0.2.7, or says why MaxText cannot run it.

The settings go on top of MaxText's `base.yml` and the user's `model_name`. After a change here,
run `make check-maxtext`, which compares MaxText's reading of them with our own program.
"""

from itertools import product
from math import gcd, inf, nextafter
from typing import Any

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.attention import splash_blocks
from tpugraphs.programs.transformer.dimensions import layer_kinds
from tpugraphs.programs.transformer.setup import QUANTISED_TYPES, Setup
from tpugraphs.programs.transformer.splash_blocks import padded_length
from tpugraphs.programs.transformer.training import loss_tiles

Settings = dict[str, Any]

# The pairs of quantised weights and matmuls that MaxText can serve. Its `intmp`, which is meant for
# integer weights with wider matmuls, fails as it builds the model.
_SERVED_TYPES = {("int8", "int8"), ("fp8", "fp8"), ("fp8", "bfloat16")}
_LANES = 128  # The splash kernel's blocks are multiples of this.
_EXPERT_TILE = 1024  # The default of MaxText's grouped matmul, along both sides of a matrix.
_GATHERING_AXES = ("data", "expert", "context")  # Outside decoding, these split a weight's width.

# MaxText's logical axes, by what they run over.
_CACHED_BATCH = ("cache_batch", "cache_scale_batch")
_BATCH = (
    "decode_batch",
    "decode_batch_moe",
    "activation_batch",
    "activation_batch_attn",
    "activation_batch_moe",
    "activation_kv_batch",
    "activation_embed_and_logits_batch",
)
_HEADS = ("heads", "q_heads", "kv_heads", "cache_heads", "activation_heads", "activation_kv_heads")
_FEATURES = ("mlp", "vocab", "activation_mlp", "activation_vocab")
_WIDTH = ("embed", "embed_attn", "embed_vocab", "q_lora", "kv_lora")


def maxtext_settings(setup: Setup, cluster: Slice) -> Settings:
    """Returns MaxText's settings for a plan, for which `maxtext_obstacle` must give None."""
    settings: Settings = {"hardware": "gpu"} if _is_gpu(cluster) else {}
    settings |= _mesh(setup, cluster)
    settings["per_device_batch_size"] = _batch_per_device(setup)
    settings |= _lengths(setup)
    settings |= _attention(setup, cluster)
    settings |= _weights(setup)
    settings |= _matmuls(setup, cluster)
    if setup.model.experts:
        settings |= _experts(setup, cluster)
    if setup.job == "train":
        return settings | _training(setup)
    return settings | _serving(setup)


def maxtext_obstacle(setup: Setup, cluster: Slice) -> str | None:
    """Returns a sentence on why MaxText cannot run this plan, or None if it can."""
    return (
        _training_obstacle(setup)
        or _sharding_obstacle(setup, cluster)
        or _attention_obstacle(setup, cluster)
        or _type_obstacle(setup, cluster)
        or _cache_obstacle(setup)
    )


def _training_obstacle(setup: Setup) -> str | None:
    if setup.lora_rank:
        return "MaxText trains adapters in a trainer of their own, whose settings we do not know."
    if setup.job == "train" and setup.optimiser == "adafactor":
        return "MaxText has no Adafactor."
    return None


def _sharding_obstacle(setup: Setup, cluster: Slice) -> str | None:
    head_shards = setup.ways(setup.tensor_axes)
    if setup.model.kv_heads % head_shards:
        return (
            "MaxText keeps no copies of a key-value head, so it cannot split "
            f"{setup.model.kv_heads} of them over {_written(setup, setup.tensor_axes)}."
        )
    if setup.job == "prefill" and setup.batch_axes:
        return (
            "MaxText prefills one prompt at a time, so it cannot split a batch over "
            f"{_written(setup, setup.batch_axes)}."
        )
    if setup.job != "train" and setup.split_axes("context"):
        return "MaxText splits a sequence as this plan does only in training, not in serving."
    model = setup.model
    gathered = (
        setup.split_axes("data") if setup.job == "decode" else setup.split_axes(*_GATHERING_AXES)
    )
    splits = [(width, gathered) for width in (model.d_model, model.q_rank, model.kv_rank)]
    splits.append((model.vocab, setup.tensor_axes))
    for size, axes in splits:
        if size % setup.ways(axes):
            return (
                f"MaxText splits a weight's side of {size:,} over all of {_written(setup, axes)}, "
                "which do not divide it."
            )
    return None


def _attention_obstacle(setup: Setup, cluster: Slice) -> str | None:
    if not _is_flash(setup):
        return None
    if _is_gpu(cluster):
        return _cudnn_obstacle(setup)
    for window in _windows(setup):
        padded = padded_length(setup.length, window)
        if padded != setup.length:
            return (
                f"MaxText does not pad a length of {setup.length:,} to whole blocks of the splash "
                f"kernel, so give a length such as {padded:,}."
            )
    queries = _queries_of_a_kernel(setup, cluster)
    if queries % _LANES:
        return (
            f"MaxText would leave each device {queries:,} queries, and the splash kernel needs a "
            f"multiple of {_LANES}."
        )
    return None


def _cudnn_obstacle(setup: Setup) -> str | None:
    has_windows = any(setup.model.windows)
    if setup.job == "prefill" and (has_windows or setup.model.kv_rank):
        return "MaxText cannot prefill windowed or latent attention with cuDNN: give attention=dot."
    if has_windows and setup.split_axes("context"):
        return "On GPUs, MaxText splits windowed attention over context only for packed sequences."
    return None


def _type_obstacle(setup: Setup, cluster: Slice) -> str | None:
    if setup.weights in QUANTISED_TYPES and (setup.weights, setup.matmuls) not in _SERVED_TYPES:
        return (
            f"MaxText cannot serve {setup.weights} weights with {setup.matmuls} matmuls, but it "
            "can serve int8 or fp8 weights with matmuls of the same type."
        )
    if setup.weights == "int8" and setup.model.experts:
        return "MaxText cannot serve experts from int8 weights."
    if setup.weights == "int8" and setup.split_axes("data", "model"):
        return "MaxText loads all of an int8 checkpoint onto each device, and does not split it."
    if setup.job == "decode" and setup.model.kv_rank and setup.matmuls in QUANTISED_TYPES:
        return (
            f"With {setup.matmuls} matmuls, MaxText expands all of latent attention's cache in "
            "each step, which is far more work than this plan."
        )
    if setup.matmuls == "fp8" and _has_batched_experts(setup, cluster):
        if setup.job == "train" and setup.microbatches > 1:
            return "On GPUs, MaxText cannot train experts in fp8 with microbatches."
        if setup.weights == "fp8":
            return "On GPUs, MaxText cannot prefill experts from fp8 weights with fp8 matmuls."
    return None


def _cache_obstacle(setup: Setup) -> str | None:
    if setup.job == "train":
        return None
    if setup.cache in QUANTISED_TYPES:
        if setup.model.kv_rank:
            return "MaxText cannot quantise the cache of latent attention."
    elif setup.cache != _activations(setup):
        return (
            f"MaxText cannot keep a {setup.cache} cache beside {_activations(setup)} activations."
        )
    if setup.job == "decode" and any(_windows(setup)):
        return "MaxText caches and reads all tokens in a windowed layer, not only its window."
    return None


def _mesh(setup: Setup, cluster: Slice) -> Settings:
    """Returns the size of each of MaxText's axes, within a slice (ICI) and across slices (DCN).

    MaxText takes each host of GPUs for a slice. It gives spare devices to two default axes, so
    those are set to 1 unless the plan uses them.
    """
    names = {"replica": "data", "data": "fsdp", "expert": "expert", "context": "context"}
    # Between matmuls our model axis splits the sequence, where MaxText's `tensor` splits the width.
    names["model"] = "tensor" if setup.job == "decode" else "tensor_sequence"
    settings: Settings = {"ici_fsdp_parallelism": 1}
    if cluster.size > cluster.linked_devices:
        settings["dcn_data_parallelism"] = 1
    axes_within_slice = 0
    for axis, across in _ways_across_slices(setup, cluster).items():
        within = setup.mesh.shape[axis] // across
        if across > 1:
            settings[f"dcn_{names[axis]}_parallelism"] = across
        if within > 1:
            settings[f"ici_{names[axis]}_parallelism"] = within
            axes_within_slice += 1
    if axes_within_slice > 1 and not _is_gpu(cluster):
        # Otherwise each axis must take whole sides of the torus.
        settings["allow_split_physical_axes"] = "true"
    return settings


def _ways_across_slices(setup: Setup, cluster: Slice) -> dict[str, int]:
    """Returns how many slices each axis spans. The first axes span them."""
    slices = cluster.size // cluster.linked_devices
    ways = {}
    for axis, size in setup.mesh.shape.items():
        ways[axis] = gcd(slices, size)
        slices //= ways[axis]
    return ways


def _batch_per_device(setup: Setup) -> float:
    """Returns the sequences of one microbatch for each device, which may be a fraction.

    MaxText multiplies this by the devices and rounds down, so it must not fall short by a bit.
    """
    sequences = setup.batch // setup.microbatches if setup.job == "train" else setup.batch
    devices = setup.mesh.size
    if sequences % devices == 0:
        return sequences // devices
    share = sequences / devices
    return share if share * devices >= sequences else nextafter(share, inf)


def _lengths(setup: Setup) -> Settings:
    """Returns the lengths. In serving, the target is the longest prompt and answer together."""
    if setup.job == "train":
        return {"max_target_length": setup.length}
    if setup.job == "prefill":
        # MaxText requires room for an answer, though a prefill does not use it.
        return {"max_prefill_predict_length": setup.length, "max_target_length": 2 * setup.length}
    # A step reads both parts of the cache, so it matters little where they meet.
    return {"max_prefill_predict_length": setup.length // 2, "max_target_length": setup.length}


def _attention(setup: Setup, cluster: Slice) -> Settings:
    if not _is_flash(setup):
        return {"attention": "dot_product"}
    if not _is_gpu(cluster):
        return {"attention": "flash"} | _splash(setup, cluster) | _context(setup, cluster)
    if setup.job == "train":
        # Our sequences are whole. Packed ones would need a limit on their segments.
        return {"attention": "cudnn_flash_te", "packing": "false"}
    return {"attention": "cudnn_flash_jax"}  # MaxText cannot prefill through Transformer Engine.


def _splash(setup: Setup, cluster: Slice) -> Settings:
    """Returns the splash kernel's blocks: one set for windowed layers, and one for the others."""
    queries = _queries_of_a_kernel(setup, cluster)
    settings: Settings = {}
    for layer, window in zip(layer_kinds(setup.model), _windows(setup), strict=True):
        prefix = "local_sa" if layer.window else "sa"
        blocks = splash_blocks(setup.length, setup.length, window)
        names = ["block_q", "block_kv", "block_kv_compute"]
        if setup.job == "train":
            names += ["block_q_dkv", "block_kv_dkv", "block_kv_dkv_compute"]
            if not blocks.use_fused_bwd_kernel:
                names += ["block_q_dq", "block_kv_dq"]
            settings[f"{prefix}_use_fused_bwd_kernel"] = str(blocks.use_fused_bwd_kernel).lower()
        for name in names:
            extent = queries if name.startswith("block_q") else setup.length
            settings[f"{prefix}_{name}"] = gcd(getattr(blocks, name), extent)
    return settings


def _queries_of_a_kernel(setup: Setup, cluster: Slice) -> int:
    """Returns how many of a sequence's queries one device's splash kernel gets."""
    if _exchanges_heads(setup, cluster):
        return setup.length
    return setup.length // setup.ways(setup.split_axes("context"))


def _exchanges_heads(setup: Setup, cluster: Slice) -> bool:
    """Says whether MaxText can trade parts of a sequence for heads on TPUs, as our attention does.

    Where it cannot, it gathers the keys and values, which takes the same FLOPs.
    """
    if not setup.split_axes("context") or _ways_across_slices(setup, cluster)["context"] > 1:
        return False
    if any(setup.model.windows) or setup.model.kv_rank:
        return False
    context = setup.mesh.shape["context"]
    kv_heads = setup.model.kv_heads // setup.ways(setup.tensor_axes)
    return kv_heads % context == 0 or context % kv_heads == 0


def _context(setup: Setup, cluster: Slice) -> Settings:
    """Asks for DeepSpeed-Ulysses context parallelism, where MaxText can do it."""
    if not _exchanges_heads(setup, cluster):
        return {}
    return {
        "context_parallel_strategy": "ulysses",
        "context_parallel_load_balance": "false",
        "use_tokamax_splash": "true",
    }


def _weights(setup: Setup) -> Settings:
    if setup.weights == "fp8":
        return {
            "weight_dtype": "float8_e4m3fn",
            "unquantized_modules": "[token_embedder,logits_dense,gate]",
        }
    if setup.weights == "int8":
        # Without the second, MaxText would hold wide weights and quantise them in each step.
        return {"weight_dtype": "bfloat16", "checkpoint_is_quantized": "true"}
    return {"weight_dtype": setup.weights}


def _matmuls(setup: Setup, cluster: Slice) -> Settings:
    """Picks among MaxText's ways to quantise, of which each reaches only some of the matmuls."""
    if setup.matmuls == "bfloat16":
        return {}
    if setup.matmuls == "float32":
        return {"dtype": "float32"}
    if setup.matmuls == "int8":
        if setup.weights == "int8" or setup.model.experts:
            return {"quantization": "int8"}  # Qwix takes no stored int8, and skips the experts.
        return {"quantization": "int8", "use_qwix_quantization": "true"}
    if setup.weights == "fp8" and setup.job == "decode":
        return {"quantization": "serve_fp8_weight"}  # It does not scale the weights anew.
    if _has_batched_experts(setup, cluster):
        return {"quantization": "fp8"}  # The one below would skip these experts.
    # This scales each operand by its present values, as our program does. Plain `fp8` scales by
    # earlier steps, and so refuses microbatches.
    return {"quantization": "fp8_full", "use_qwix_quantization": "true"}


def _has_batched_experts(setup: Setup, cluster: Slice) -> bool:
    """Says whether all experts are one matmul, with room for a fixed number of tokens each."""
    return setup.model.experts > 0 and _is_gpu(cluster) and setup.job != "decode"


def _experts(setup: Setup, cluster: Slice) -> Settings:
    """Returns how the experts are computed.

    By default MaxText uses a TPU's grouped matmul, with room for the most uneven routing.
    """
    if _has_batched_experts(setup, cluster):
        return {"sparse_matmul": "false", "capacity_factor": LANGUAGE_MODEL.expert_capacity}
    if _is_gpu(cluster):
        return {"megablox": "false"}
    settings = _expert_tiles(setup) if setup.matmuls in QUANTISED_TYPES else {}
    if setup.job == "train" and setup.split_axes("expert"):
        settings["ragged_buffer_factor"] = LANGUAGE_MODEL.expert_capacity
    return settings


def _expert_tiles(setup: Setup) -> Settings:
    """Returns tiles that divide the experts, without which a quantised grouped matmul fails."""
    hidden = setup.model.d_ff // setup.ways(setup.split_axes("model"))
    passes = ("fwd", "dlhs", "drhs") if setup.job == "train" else ("fwd",)
    settings = {}
    for side, size in (("embed", setup.model.d_model), ("mlp", hidden)):
        if size % _EXPERT_TILE:
            dividing = (tile for tile in range(_EXPERT_TILE, 0, -_LANES) if size % tile == 0)
            tile = next(dividing, size)
            for matrix, pass_name in product(("wi", "wo"), passes):
                settings[f"{matrix}_tile_{pass_name}_{side}_dim"] = tile
    return settings


def _training(setup: Setup) -> Settings:
    """Returns the settings for rematerialisation, offloading, microbatches and the loss."""
    places = dict.fromkeys(setup.kept, "device") | dict.fromkeys(setup.offloaded, "offload")
    settings: Settings = {"remat_policy": "custom" if places else "full"}
    for name, tensors in _tensors(setup).items():
        if name in places:
            settings |= dict.fromkeys(tensors, places[name])
    if setup.microbatches > 1:
        settings["gradient_accumulation_steps"] = setup.microbatches
    tokens = round(_batch_per_device(setup) * setup.length)
    tiles = loss_tiles(tokens, setup.model.vocab) if setup.logits == "tiled" else 1
    if tiles > 1:
        settings["num_vocab_tiling"] = tiles
    if setup.is_unrolled:
        settings["scan_layers"] = False
    if setup.optimiser != "adamw":
        settings["opt_type"] = setup.optimiser
    if setup.offloads_optimiser:
        settings["optimizer_memory_host_offload"] = "true"
    return settings


def _tensors(setup: Setup) -> dict[str, list[str]]:
    """Returns MaxText's names for each result that our backward pass can keep."""
    tensors = {
        "input": ["decoder_layer_input"],
        "qkv": ["query_proj", "key_proj", "value_proj"],
        "attn_out": ["context" if _is_flash(setup) else "attention_out"],
        "out_proj": ["out_proj"],
        "mlp_in": ["mlpwi_0", "mlpwi_1"] if setup.model.gated_mlp else ["mlpwi"],
        "mlp_out": ["mlpwo"],
    }
    if setup.model.experts:
        tensors["mlp_in"] += ["moe_mlpwi_0", "moe_mlpwi_1"]
        tensors["mlp_out"] += ["moe_mlpwo"]
    return tensors


def _serving(setup: Setup) -> Settings:
    """Returns the settings for the key-value cache, and for the sharding of a decoding step."""
    settings: Settings = {}
    if setup.cache in QUANTISED_TYPES:
        settings["quantize_kvcache"] = "true"
        settings["kv_quant_dtype"] = setup.cache
    if setup.model.kv_rank:
        settings["mla_naive_kvcache"] = "false"
        if setup.job == "decode":
            settings["use_mla_absorbed_mqa"] = "true"  # It attends to the latent itself.
    rules = _decoding_rules(setup) if setup.job == "decode" else {}
    if rules:
        written = [f"[{name},[{','.join(axes)}]]" for name, axes in rules.items()]
        settings["logical_axis_rules"] = f"[{','.join(written)}]"
    return settings


def _decoding_rules(setup: Setup) -> dict[str, tuple[str, ...]]:
    """Returns the mesh axes of those logical axes that MaxText would split otherwise than we do."""
    rules: dict[str, tuple[str, ...]] = {}
    if setup.batch_axes:
        # By default every device would hold the cache of all sequences.
        rules |= dict.fromkeys(_CACHED_BATCH, ("data", "fsdp"))
    if setup.split_axes("expert"):
        # Outside the experts, MaxText splits the batch over this axis, and we split the heads.
        rules |= dict.fromkeys(_BATCH, ("data", "fsdp"))
        rules |= dict.fromkeys(_HEADS + _FEATURES, ("expert", "tensor"))
        rules |= dict.fromkeys(_WIDTH, ("fsdp",))
    return rules


def _is_gpu(cluster: Slice) -> bool:
    return cluster.device.platform == "gpu"


def _is_flash(setup: Setup) -> bool:
    return setup.attention == "flash" and setup.job != "decode"


def _activations(setup: Setup) -> str:
    return "float32" if setup.matmuls == "float32" else "bfloat16"


def _windows(setup: Setup) -> list[int]:
    """Returns each kind of layer's window, which is 0 if it takes in the whole sequence."""
    windows = [layer.window for layer in layer_kinds(setup.model)]
    return [window if window < setup.length else 0 for window in windows]


def _written(setup: Setup, axes: tuple[str, ...]) -> str:
    """Returns these axes with their sizes, as in "data=4, model=2"."""
    return ", ".join(f"{axis}={setup.mesh.shape[axis]}" for axis in axes)
