"""Stores finished figures, so that a benchmark can resume but never reports on other code.

Figures go into a subfolder that is named after a checksum of the code, the recipes, the shipped
weights and the device. After any change to those, a benchmark starts afresh.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from tpugraphs.base.files import write_atomically
from tpugraphs.hardware.machine import describe_device

_ROOT = Path(__file__).parents[1]
_SOURCE_FOLDERS = ("tpugraphs", "configs", "benchmarks")
# A model's JSON holds the checksum of its weights. The last two are the published measurements.
_SOURCE_SUFFIXES = (".py", ".toml", ".json", ".csv", ".npz")


def work_folder(parent: str) -> Path:
    """Returns the subfolder of `parent` for this code on this device.

    It also points `TPUGRAPHS_CACHE` into that subfolder, since the cache holds timings of trials.
    """
    device = describe_device(jax.devices()[0])
    folder = Path(parent) / code_checksum(_ROOT, device)
    os.environ["TPUGRAPHS_CACHE"] = str(folder / "cache")
    return folder


def code_checksum(root: Path, device: str) -> str:
    """Returns a checksum of the device's name and of the source files of a checkout."""
    digest = hashlib.sha256(device.encode())
    paths = [path for folder in _SOURCE_FOLDERS for path in (root / folder).rglob("*")]
    for path in sorted(paths):
        if path.suffix in _SOURCE_SUFFIXES:
            digest.update(bytes(path.relative_to(root)) + path.read_bytes())
    return digest.hexdigest()[:12]


def load_or_compute(path: Path, compute: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the figures in a JSON file. If there is no such file, it computes and stores them."""
    if path.exists():
        print(f"Reusing {path}, from {time.ctime(path.stat().st_mtime)}.", file=sys.stderr)
    else:
        figures = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, figures.encode())
    return json.loads(path.read_bytes())
