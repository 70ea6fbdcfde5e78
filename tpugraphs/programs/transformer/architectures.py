"""The model families that a `config.json` may be of: how each is read, and its defaults.

A file may leave out whatever its family has by default. The defaults here are those of the
configuration classes in transformers 5, against which the tests check them. A key that is `null`
is not absent: it switches its feature off.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tpugraphs.programs.transformer.dimensions import MOST_LAYERS

Config = dict[str, Any]  # The keys and values of a config.json.
Fields = dict[str, Any]  # The keyword arguments of `Transformer`.


class Architecture(NamedTuple):
    """One family of models.

    Attributes:
        read: turns a config, with the defaults filled in, into the arguments of `Transformer`.
        defaults: the value of each key that a file may leave out.
    """

    read: Callable[[Config], Fields]
    defaults: Config


def _dense(config: Config, is_windowed: Callable[[int], bool] = lambda layer: True) -> Fields:
    """Reads the keys that nearly all families share.

    Args:
        config: the file's keys, with the family's defaults filled in.
        is_windowed: says by a layer's index whether it uses the model's sliding window. It is asked
            only if the model has one, and the file lists no `layer_types`.
    """
    heads = config["num_attention_heads"]
    return {
        "layers": config["num_hidden_layers"],
        "d_model": config["hidden_size"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "d_ff": config["intermediate_size"],
        "vocab": config["vocab_size"],
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
        "windows": _windows(config, is_windowed),
    }


def _windows(config: Config, is_windowed: Callable[[int], bool]) -> list[int]:
    """Returns the shortest list whose repetition gives each layer's window."""
    window = config.get("sliding_window")
    if not window or not config.get("use_sliding_window", True):
        return [0]
    if config.get("layer_types"):
        windows = [window if name == "sliding_attention" else 0 for name in config["layer_types"]]
    else:
        layers = range(min(config["num_hidden_layers"], MOST_LAYERS))
        windows = [window if is_windowed(layer) else 0 for layer in layers]
    for period in range(1, len(windows)):
        if windows[period:] == windows[:-period]:
            return windows[:period]
    return windows


def _experts(config: Config, count_key: str) -> Fields:
    """Reads how many experts there are, and how many a token is sent to.

    `count_key` is the family's name for the first. transformers 5 saves it as `num_local_experts`.
    """
    return {
        "experts": config.get("num_local_experts") or config[count_key],
        "experts_per_token": config["num_experts_per_tok"],
    }


def _mixtral(config: Config) -> Fields:
    return _dense(config) | _experts(config, "num_local_experts")


def _qwen2(config: Config) -> Fields:
    return _dense(config, is_windowed=lambda layer: layer >= config["max_window_layers"])


def _qwen3(config: Config) -> Fields:
    return _qwen2(config) | {"qk_norm": True}


def _qwen_experts(config: Config) -> Fields:
    return _experts(config, "num_experts") | {
        "d_ff": config["moe_intermediate_size"],
        "dense_d_ff": config["intermediate_size"],
        "shared_d_ff": config.get("shared_expert_intermediate_size") or 0,
        "experts_every": config.get("decoder_sparse_step") or 1,
        "dense_layers": len(config.get("mlp_only_layers") or ()),
    }


def _qwen2_moe(config: Config) -> Fields:
    def is_windowed(layer: int) -> bool:
        return layer % 2 == 0 and layer < config["max_window_layers"]

    return _dense(config, is_windowed) | _qwen_experts(config)


def _qwen3_moe(config: Config) -> Fields:
    return _dense(config) | _qwen_experts(config) | {"qk_norm": True}


def _gemma2(config: Config) -> Fields:
    return _dense(config, is_windowed=lambda layer: layer % 2 == 0) | {"post_norms": True}


def _gemma3(config: Config) -> Fields:
    """Reads Gemma 3, in which every sixth layer by default sees all tokens."""
    period = config.get("sliding_window_pattern") or 6
    fields = _dense(config, is_windowed=lambda layer: (layer + 1) % period != 0)
    return fields | {"post_norms": True, "qk_norm": True}


def _olmo2(config: Config) -> Fields:
    """Reads OLMo 2 or 3. If there is a window, every fourth layer still sees all tokens.

    These models normalise each block's result in place of its input, which costs the same.
    """
    return _dense(config, is_windowed=lambda layer: (layer + 1) % 4 != 0) | {"qk_norm": True}


def _olmoe(config: Config) -> Fields:
    return _dense(config) | _experts(config, "num_experts") | {"qk_norm": True}


def _smollm3(config: Config) -> Fields:
    """Reads SmolLM3, in which only the layers without rotary embeddings can have a window."""
    interval = config.get("no_rope_layer_interval") or 4
    return _dense(config, is_windowed=lambda layer: (layer + 1) % interval == 0)


def _deepseek(config: Config) -> Fields:
    """Reads a DeepSeek model, which has latent attention if it states a `kv_lora_rank`."""
    fields = _dense(config) | _experts(config, "n_routed_experts")
    shared_experts = config.get("n_shared_experts") or 0
    fields |= {
        "d_ff": config["moe_intermediate_size"],
        "dense_d_ff": config["intermediate_size"],
        "shared_d_ff": shared_experts * config["moe_intermediate_size"],
        "experts_every": config.get("moe_layer_freq") or 1,
        "dense_layers": config.get("first_k_dense_replace") or 0,
    }
    if not config.get("kv_lora_rank"):
        return fields
    return fields | {
        "kv_heads": fields["heads"],
        "kv_rank": config["kv_lora_rank"],
        "q_rank": config.get("q_lora_rank") or 0,
        "head_dim": config["qk_nope_head_dim"],
        "rope_dim": config["qk_rope_head_dim"],
        "value_dim": config["v_head_dim"],
    }


def _gpt2(config: Config) -> Fields:
    width = config["n_embd"]
    heads = config["n_head"]
    return {
        "layers": config["n_layer"],
        "d_model": width,
        "heads": heads,
        "kv_heads": heads,
        "head_dim": width // heads,
        "d_ff": config.get("n_inner") or 4 * width,
        "vocab": config["vocab_size"],
        "gated_mlp": False,
        "tied_embeddings": bool(config["tie_word_embeddings"]),
        "positions": config["n_positions"],
    }


def _sizes(
    *, layers: int, width: int, heads: int, kv_heads: int | None, d_ff: int, vocab: int
) -> Config:
    """Returns the main sizes by a config's keys. If `kv_heads` is None, no head is shared."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": d_ff,
        "vocab_size": vocab,
    }


# Several families share these defaults.
_TIED = {"tie_word_embeddings": True}
_WINDOW = {"sliding_window": 4096}
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN_WINDOWS = _WINDOW | {"use_sliding_window": False, "max_window_layers": 28}
_LATENT_ATTENTION = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}

_LLAMA = _sizes(layers=32, width=4096, heads=32, kv_heads=None, d_ff=11008, vocab=32000)
_MISTRAL = _sizes(layers=32, width=4096, heads=32, kv_heads=8, d_ff=14336, vocab=32000)
_MINISTRAL3 = {
    **_sizes(layers=34, width=4096, heads=32, kv_heads=8, d_ff=14336, vocab=131072),
    "head_dim": 128,
}
_QWEN2 = {
    **_sizes(layers=32, width=4096, heads=32, kv_heads=32, d_ff=22016, vocab=151936),
    **_QWEN_WINDOWS,
}
_QWEN3 = _QWEN2 | {"head_dim": 128}
_QWEN2_VL = {
    **_sizes(layers=80, width=8192, heads=64, kv_heads=8, d_ff=29568, vocab=152064),
    **_QWEN_WINDOWS,
    "max_window_layers": 80,
}
_QWEN_MOE = {
    **_sizes(layers=24, width=2048, heads=16, kv_heads=16, d_ff=5632, vocab=151936),
    **_QWEN_WINDOWS,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
_QWEN3_MOE = {
    **_sizes(layers=24, width=2048, heads=32, kv_heads=4, d_ff=6144, vocab=151936),
    **_QWEN_WINDOWS,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_GEMMA = {
    **_sizes(layers=28, width=3072, heads=16, kv_heads=16, d_ff=24576, vocab=256000),
    **_TIED,
    "head_dim": 256,
}
_GEMMA2 = {
    **_sizes(layers=26, width=2304, heads=8, kv_heads=4, d_ff=9216, vocab=256000),
    **_TIED,
    **_WINDOW,
    "head_dim": 256,
}
_DEEPSEEK_V2 = {
    **_sizes(layers=32, width=4096, heads=32, kv_heads=None, d_ff=11008, vocab=102400),
    **_LATENT_ATTENTION,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
}
_DEEPSEEK_V3 = {
    **_sizes(layers=61, width=7168, heads=128, kv_heads=128, d_ff=18432, vocab=129280),
    **_LATENT_ATTENTION,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
}
_PHI3 = _sizes(layers=32, width=3072, heads=32, kv_heads=None, d_ff=8192, vocab=32064)
_OLMO = _LLAMA | {"vocab_size": 50304}
_OLMOE = {
    **_sizes(layers=16, width=2048, heads=16, kv_heads=None, d_ff=2048, vocab=50304),
    "num_experts": 64,
    "num_experts_per_tok": 8,
}
_SMOLLM3 = {
    **_sizes(layers=36, width=2048, heads=16, kv_heads=4, d_ff=11008, vocab=128256),
    **_TIED,
    "use_sliding_window": False,
}
_GPT2 = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}

# The keys are the values of `model_type`. Three families are not in transformers: Kimi K2 and MiMo
# bring DeepSeek-V3's and Qwen2's classes under other names, and the first DeepSeek has no defaults.
ARCHITECTURES = {
    "llama": Architecture(_dense, _LLAMA),
    "mistral": Architecture(_dense, _MISTRAL | _WINDOW),
    "ministral": Architecture(_dense, _MISTRAL | _WINDOW),
    "ministral3": Architecture(_dense, _MINISTRAL3),
    "mixtral": Architecture(_mixtral, _MISTRAL | _EIGHT_EXPERTS),
    "qwen2": Architecture(_qwen2, _QWEN2),
    "qwen2_moe": Architecture(_qwen2_moe, _QWEN_MOE | {"shared_expert_intermediate_size": 5632}),
    "qwen2_vl": Architecture(_qwen2, _QWEN2_VL),
    "qwen2_5_vl": Architecture(_qwen2, _QWEN2_VL),
    "qwen3": Architecture(_qwen3, _QWEN3),
    "qwen3_moe": Architecture(_qwen3_moe, _QWEN3_MOE),
    "qwen3_vl": Architecture(_qwen3, _QWEN3),
    "qwen3_vl_moe": Architecture(_qwen3_moe, _QWEN_MOE | _TIED),
    "mimo": Architecture(_qwen2, _QWEN2),
    "gemma": Architecture(_dense, _GEMMA),
    "gemma2": Architecture(_gemma2, _GEMMA2),
    "gemma3": Architecture(_gemma3, _GEMMA2 | {"vocab_size": 262208}),
    "deepseek": Architecture(_deepseek, {}),
    "deepseek_v2": Architecture(_deepseek, _DEEPSEEK_V2),
    "deepseek_v3": Architecture(_deepseek, _DEEPSEEK_V3),
    "kimi_k2": Architecture(_deepseek, _DEEPSEEK_V3),
    "phi3": Architecture(_dense, _PHI3),
    "olmo": Architecture(_dense, _OLMO),
    "olmo2": Architecture(_olmo2, _OLMO),
    "olmo3": Architecture(_olmo2, _OLMO | _WINDOW),
    "olmoe": Architecture(_olmoe, _OLMOE),
    "granite": Architecture(_dense, _LLAMA),
    "granitemoe": Architecture(_mixtral, _LLAMA | _EIGHT_EXPERTS),
    "smollm3": Architecture(_smollm3, _SMOLLM3),
    "gpt2": Architecture(_gpt2, _GPT2 | _TIED),
}
