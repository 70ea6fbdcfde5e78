"""Writing records as the dataset's `.npz` files."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpugraphs.data.arrays import AnyArray
from tpugraphs.data.ids import relative_path
from tpugraphs.data.record import FORMAT_VERSION, Record, name_of
from tpugraphs.errors import InputError
from tpugraphs.files import make_folder, write_atomically


def convert(
    records: Iterable[Record], folder: Path, *, extras: bool, overwrite: bool
) -> Iterator[tuple[Record, Path]]:
    """Writes each record under `folder`. A file with other content stays, unless `overwrite`."""
    written: dict[Path, str] = {}
    for record in records:
        path = folder / relative_path(record)
        if path in written:
            raise InputError(
                f"{name_of(record)} and {written[path]} would both be written to {path}. "
                "Convert them into different folders."
            )
        content = npz_bytes(record, extras=extras)
        if path.exists() and not overwrite and path.read_bytes() != content:
            raise InputError(f"{path}: already exists. Choose another folder, or use --overwrite.")
        make_folder(path.parent)
        write_atomically(path, content)
        written[path] = name_of(record)
        yield record, path


def npz_bytes(record: Record, *, extras: bool = True) -> bytes:
    stream = io.BytesIO()
    np.savez_compressed(stream, allow_pickle=False, **record_arrays(record, extras=extras))
    return stream.getvalue()


def record_arrays(record: Record, *, extras: bool = True) -> dict[str, Any]:
    """The official keys in the real files' types, and with `extras` all else that is known."""
    graph, count = record.graph, len(record.configs)
    arrays: dict[str, AnyArray] = {
        "node_feat": graph.node_feat,
        "node_opcode": graph.node_opcode,
        "edge_index": graph.edge_index,
        "config_runtime": _times(record.runtimes, np.zeros(count)),
    }
    if graph.node_config_ids is None:
        arrays["config_feat"] = np.asarray(record.configs)
        arrays["config_runtime_normalizers"] = _times(record.normalizers, np.ones(count))
    else:
        arrays["node_config_ids"] = graph.node_config_ids
        arrays["node_config_feat"] = np.asarray(record.configs)
        if graph.node_splits is not None:
            arrays["node_splits"] = graph.node_splits[None]

    added = dict(graph.extras)
    if record.measured_by is not None:
        added["measured_by"] = np.array(record.measured_by)
    if record.noise is not None:
        added["config_runtime_noise"] = record.noise
    if extras and added:
        arrays |= added | {"format_version": np.array(FORMAT_VERSION)}
    return arrays


def _times(times: AnyArray | None, default: AnyArray) -> AnyArray:
    """Zero for a failed run. Whole numbers as in the dataset, unless that would round any."""
    times = default if times is None else np.nan_to_num(times)
    return times.astype(np.int64) if (times % 1 == 0).all() and (times < 2**63).all() else times
