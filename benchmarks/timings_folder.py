"""Finds the published profiles and tables of kernels, which are too large for the repository."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path


def timings() -> Path:
    """Returns the folder that `TPUGRAPHS_TIMINGS` names. docs/model-card.md lists its sources."""
    return Path(os.environ["TPUGRAPHS_TIMINGS"])


def data_checksum(paths: Iterable[Path]) -> str:
    """Returns the SHA-256 of the contents of these files, and of the files in these folders."""
    digest = hashlib.sha256()
    for path in paths:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        for file in filter(Path.is_file, files):
            digest.update(file.read_bytes())
    return digest.hexdigest()
