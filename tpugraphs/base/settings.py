"""The base of every group of settings, and reading and comparing their values."""

import ast
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from tpugraphs.base.errors import InputError

_WORDS = {"true": True, "false": False, "null": None}


class Settings(BaseModel):
    """Immutable and hashable, with no unknown keys and no silent conversions."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By `section.key`, with NumPy's numbers as plain ones.

    >>> flatten({"kind": "tile", "model": {"width": np.int64(8)}})
    {'kind': 'tile', 'model.width': 8}
    """
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value.item() if isinstance(value, np.generic) else value
    return flat


def changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys whose values differ. One that is newer than `before` does not count."""
    return [key for key, value in now.items() if before.get(key, value) != value]


def typed_value(text: str) -> Any:
    """A value on a command line: as in Python or TOML, but text needs no quotes.

    >>> [typed_value(text) for text in ("3e-4", "false", "(8, 128)", "[dot_axes, 2]", "mse")]
    [0.0003, False, (8, 128), ['dot_axes', 2], 'mse']
    """
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
        return [typed_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return text


def fault_in(error: ValidationError) -> InputError:
    """The first, in the words of the file or flag that gave the value."""
    fault = error.errors()[0]
    if isinstance(cause := fault.get("ctx", {}).get("error"), InputError):
        return cause
    key = ".".join(map(str, fault["loc"]))[:80]
    expected = re.sub(r"^(Input|String|Value error,) ", "", fault["msg"])
    return InputError(f"{key} {expected}, not {reprlib.repr(fault['input'])}.")
