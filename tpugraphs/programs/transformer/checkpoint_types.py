"""The types in which a Hugging Face checkpoint is served, by its `dtype` and its quantisation."""

from typing import NamedTuple

from tpugraphs.programs.transformer.architectures import Config, Fields

_FP8_METHODS = ("fp8", "fbgemm_fp8")
_FOUR_BIT_FLOAT_METHODS = ("mxfp4", "nvfp4", "fp_quant")
_DEFAULT_BITS = {"awq": 4, "eetq": 8}  # These methods' weights have this width unless it is stated.
_LONGEST_NAME_CHARACTERS = 40  # The name of an unknown type is quoted in an error.


class _Types(NamedTuple):
    weights: str
    has_quantised_activations: bool


def checkpoint_types(config: Config) -> Fields:
    """Returns a `Transformer`'s `serving_weights` and `serving_matmuls`.

    Types of one width cost the same, so float16 counts as bfloat16, and any 4-bit type as int4. A
    quantisation that is not known goes by its name, which is refused only if the model is served.

    >>> checkpoint_types({"quantization_config": {"quant_method": "awq", "bits": 4}})
    {'serving_weights': 'int4', 'serving_matmuls': 'bfloat16'}
    """
    quantisation = config.get("quantization_config")
    if isinstance(quantisation, dict) and quantisation:
        types = _quantised_types(quantisation)
    else:
        dtype = str(config.get("dtype") or config.get("torch_dtype"))
        weights = "float32" if dtype.endswith("float32") else "bfloat16"
        types = _Types(weights, has_quantised_activations=False)
    has_narrow_matmuls = types.has_quantised_activations and types.weights in ("int8", "fp8")
    matmuls = types.weights if has_narrow_matmuls else "bfloat16"
    return {"serving_weights": types.weights, "serving_matmuls": matmuls}


def _quantised_types(quantisation: Config) -> _Types:
    """Reads a `quantization_config`, whose keys depend on the library that wrote it."""
    method = str(quantisation.get("quant_method", "")).lower()
    algorithm = str(quantisation.get("quant_algo", "")).lower()
    if method in _FP8_METHODS or algorithm == "fp8":
        return _Types("fp8", has_quantised_activations=True)
    if method in _FOUR_BIT_FLOAT_METHODS or algorithm == "nvfp4":
        return _Types("int4", has_quantised_activations=False)

    # These two keys are those of bitsandbytes.
    if quantisation.get("load_in_4bit"):
        return _Types("int4", has_quantised_activations=False)
    if quantisation.get("load_in_8bit"):
        return _Types("int8", has_quantised_activations=True)

    scheme = _first_weight_scheme(quantisation.get("config_groups"))
    if scheme:
        bits = scheme["weights"].get("num_bits")
        is_float = scheme["weights"].get("type") == "float"
        weights = _type_name(bits, method, is_float=is_float)
        return _Types(weights, has_quantised_activations=bool(scheme.get("input_activations")))

    bits = quantisation.get("bits") or quantisation.get("w_bit") or _DEFAULT_BITS.get(method)
    return _Types(_type_name(bits, method, is_float=False), has_quantised_activations=False)


def _first_weight_scheme(config_groups: object) -> Config | None:
    """Returns the first scheme of the compressed-tensors format that quantises weights."""
    if not isinstance(config_groups, dict):
        return None
    for scheme in config_groups.values():
        if isinstance(scheme, dict) and isinstance(scheme.get("weights"), dict):
            return scheme
    return None


def _type_name(bits: object, method: str, *, is_float: bool) -> str:
    """Returns our name for a type of this width, or else a description such as "3-bit gptq"."""
    if bits == 4:
        return "int4"
    if bits == 8:
        return "fp8" if is_float else "int8"
    description = method or "quantised"
    if bits:
        description = f"{bits}-bit {description}"
    return description[:_LONGEST_NAME_CHARACTERS]
