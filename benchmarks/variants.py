"""The variants of Graph Segment Training, as changes to the `gst` recipe."""

from typing import Any

_PLAIN = {"history": False, "head_tuning": 0.0}
VARIANTS: dict[str, dict[str, Any]] = {
    "whole graph": _PLAIN | {"when": "never"},
    "GST": _PLAIN | {"keep": 1.0},
    "GST-One": _PLAIN | {"keep": 0.0},
    "+EFD": {},
    "+EFD, id ranges": {"partition": "ranges"},
}
