"""Keeping a collected record without losing an earlier one."""

from pathlib import Path

import numpy as np

from tpugraphs.data.conversion import npz_bytes
from tpugraphs.data.loading import load
from tpugraphs.data.record import Record
from tpugraphs.errors import InputError
from tpugraphs.files import write_atomically


def save_collected(record: Record, path: Path, *, overwrite: bool) -> None:
    """A file may grow by more configs of the same program and device. Else it needs `overwrite`."""
    if path.exists() and not overwrite and not _extends(record, load(path)):
        raise InputError(
            f"{path}: already holds other measurements. Choose another folder, or use --overwrite. "
            "The new measurements are cached, so they will not be repeated."
        )
    write_atomically(path, npz_bytes(record))


def _extends(new: Record, old: Record) -> bool:
    if new.runtimes is None or old.runtimes is None:
        return old.runtimes is None and new.measured_by == old.measured_by
    count = len(old.configs)
    if not (
        new.measured_by == old.measured_by
        and np.array_equal(new.graph.node_feat, old.graph.node_feat)
        and np.array_equal(new.configs[:count], old.configs)
    ):
        return False
    # More groups move the usual baseline, which scales all times alike.
    ratios = (new.runtimes[:count] / old.runtimes)[~np.isnan(old.runtimes)]
    return bool(np.allclose(ratios, ratios[0], rtol=1e-3))
