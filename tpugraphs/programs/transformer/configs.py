"""A Hugging Face `config.json`, as the arguments of `Transformer`."""

from pathlib import Path

from tpugraphs.base.errors import InputError, first_line, warn
from tpugraphs.base.files import decode_text, first_bytes, parse_json
from tpugraphs.programs.transformer.architectures import ARCHITECTURES, Config, Fields
from tpugraphs.programs.transformer.checkpoint_types import checkpoint_types

_LARGEST_FILE_BYTES = 1 << 20  # A real config has a few kilobytes.
_LONGEST_QUOTE_CHARACTERS = 120  # An error quotes no more of an unknown architecture's names.
# Each of these multimodal families has this text model, unless its file names another.
_TEXT_MODELS = {
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "paligemma": "gemma",
}
# A file with several models may state these once, for all of them.
_SHARED_KEYS = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
# Each of these keys shows that the model has a part besides its text model.
_TOWERS = {
    "vision_config": "vision tower",
    "vision_tower": "vision tower",
    "mm_vision_tower": "vision tower",
    "audio_config": "audio tower",
}


def read_config(path: Path) -> Fields:
    """Returns the sizes and types of the file's text model, and warns if it has other models."""
    whole_config = _parsed(path)
    config = _text_config(whole_config)
    model_type = config["model_type"]
    if model_type not in ARCHITECTURES:
        classes = whole_config.get("architectures")
        names = [*classes, model_type] if isinstance(classes, list) else [model_type]
        quoted_names = ", ".join(map(str, names))[:_LONGEST_QUOTE_CHARACTERS]
        raise InputError(
            f"is of the architecture {quoted_names}, which is not covered. "
            f"These are: {', '.join(ARCHITECTURES)}. For another, estimate a script that trains "
            "it: your own, MaxText's trainer, or the PyTorch model through torchax. See "
            "docs/scripts.md. Or give its sizes to tg.Transformer(...)."
        )
    architecture = ARCHITECTURES[model_type]
    try:
        sizes = architecture.read(architecture.defaults | config)
    except KeyError as error:
        raise InputError(f"lacks {error}, which a {model_type} model needs.") from error
    except (TypeError, ZeroDivisionError) as error:
        raise InputError(f"has a size that is no positive number ({first_line(error)}).") from error
    _warn_of_towers(path, whole_config)
    return sizes | checkpoint_types(config)


def _parsed(path: Path) -> Config:
    """Returns the file's JSON object, which must have a `model_type`."""
    content = first_bytes(path, _LARGEST_FILE_BYTES + 1)
    if len(content) > _LARGEST_FILE_BYTES:
        raise InputError("is over 1 MiB, so it is no model's config.json.")
    try:
        config = parse_json(decode_text(content))
    except ValueError as error:
        raise InputError(f"is not valid JSON ({first_line(error)}).") from error
    if not isinstance(config, dict) or not config.get("model_type"):
        raise InputError("has no model_type, so it is no Hugging Face model's config.json.")
    return config


def _text_config(whole_config: Config) -> Config:
    """Returns the part that describes the text model, with its plain `model_type`."""
    outer_type = str(whole_config["model_type"])
    config = whole_config
    if isinstance(whole_config.get("text_config"), dict):
        shared = {key: whole_config[key] for key in _SHARED_KEYS if key in whole_config}
        shared["model_type"] = _TEXT_MODELS.get(outer_type, outer_type)
        config = whole_config["text_config"]
        config = config | {key: value for key, value in shared.items() if config.get(key) is None}
    return config | {"model_type": str(config["model_type"]).removesuffix("_text")}


def _warn_of_towers(path: Path, whole_config: Config) -> None:
    towers = {tower for key, tower in _TOWERS.items() if whole_config.get(key) is not None}
    if towers or "text_config" in whole_config:
        left_out = " and ".join(sorted(towers)) or "vision or audio tower"
        warn(f"{path}: only the text model is counted, without the {left_out}.")
