"""What a user says of a server: its model, its requests, and its engine's settings."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from tpugraphs.base.arrays import amount_of
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.hardware.devices import Device
from tpugraphs.programs.targets import PRESETS, config_name
from tpugraphs.programs.transformer.model import Transformer, presets
from tpugraphs.programs.transformer.setup import TYPES

DEFAULT_PROMPT_TOKENS = 1024
DEFAULT_ANSWER_TOKENS = 256
# These are vLLM's defaults on large cards.
DEFAULT_CHUNK_TOKENS = 8192
DEFAULT_MAX_BATCH = 1024
DEFAULT_MEMORY_SHARE = 0.9

_MOST_COUNT = 1e9
_EIGHT_BIT_TYPES = ("int8", "fp8")
_COMPUTED_TYPES = ("float32", "bfloat16", *_EIGHT_BIT_TYPES)
_SPELLINGS = {"float16": "bfloat16"}  # Types of one width cost the same.


@dataclass(frozen=True)
class Job:
    """A model that is served, whatever the devices. `estimate_serving` explains the fields.

    Attributes:
        name: what the user calls the model.
        matmuls: as it was given, or None if it follows from the weights and the device.
    """

    name: str
    model: Transformer
    prompt: float
    answer: float
    weights: str
    matmuls: str | None
    cache: str
    chunk: int
    max_batch: int
    memory_share: float

    def matmuls_on(self, device: Device) -> str:
        """Returns the type of the matmuls. vLLM multiplies fp8 weights in fp8 wherever it can."""
        if self.matmuls:
            return self.matmuls
        if self.weights == self.model.serving_weights:
            return self.model.serving_matmuls
        return "fp8" if self.weights == "fp8" and "f8" in device.other_flops else "bfloat16"


def job_of(
    model: Transformer | StrPath,
    *,
    prompt: float,
    answer: float,
    weights: str | None,
    matmuls: str | None,
    cache: str | None,
    chunk: int | None,
    max_batch: int | None,
    memory_share: float | None,
) -> Job:
    """Checks the arguments that an estimate and a plan share, and fills in their defaults."""
    name, transformer = _named_model(model)
    stored_type = _type("weights", weights or transformer.serving_weights, TYPES)
    multiplied_type = matmuls and _type("matmuls", matmuls, _COMPUTED_TYPES)
    if multiplied_type in _EIGHT_BIT_TYPES and stored_type not in (multiplied_type, "int4"):
        raise InputError(
            f"an engine multiplies in {multiplied_type} only if the weights are {multiplied_type} "
            f"or int4, and they are {stored_type}."
        )
    share = DEFAULT_MEMORY_SHARE
    if memory_share is not None:
        share = amount_of("memory_share", memory_share)
    if share > 1:
        raise InputError(f"memory_share is {share:g}. Give at most 1, as in 0.9.")
    return Job(
        name=name,
        model=transformer,
        prompt=count_of("prompt", prompt),
        answer=count_of("answer", answer),
        weights=stored_type,
        matmuls=multiplied_type,
        cache=_type("cache", cache or "bfloat16", _COMPUTED_TYPES),
        chunk=round(count_of("chunk", DEFAULT_CHUNK_TOKENS if chunk is None else chunk)),
        max_batch=round(
            count_of("max_batch", DEFAULT_MAX_BATCH if max_batch is None else max_batch)
        ),
        memory_share=share,
    )


def count_of(name: str, value: Any) -> float:
    """Returns a count of at least 1. It may be a mean, and so need not be whole."""
    count = amount_of(name, value)
    if not 1 <= count <= _MOST_COUNT:
        raise InputError(f"{name} is {count:g}. Give a number from 1 to a billion.")
    return count


def _named_model(model: Transformer | StrPath) -> tuple[str, Transformer]:
    if isinstance(model, Transformer):
        return f"A model of {model.parameters / 1e9:.3g} billion weights", model
    if not isinstance(model, str | PathLike):
        raise InputError(
            f"model is a {type(model).__name__}. Give a Transformer, a config.json, or one of: "
            f"{', '.join(PRESETS)}."
        )
    if model in PRESETS:
        return str(model), presets()[str(model)]
    if not Path(model).expanduser().exists():
        raise InputError(
            f"{model}: no such file. Give a config.json, or one of: {', '.join(PRESETS)}."
        )
    return config_name(model), Transformer.from_config(model)


def _type(name: str, value: object, known: Any) -> str:
    spelled = _SPELLINGS.get(str(value), str(value))
    if spelled not in known:
        raise InputError(f"{name} is {str(value)[:40]!r}. Give one of: {', '.join(known)}.")
    return spelled
