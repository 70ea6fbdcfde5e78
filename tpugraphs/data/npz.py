"""Reads and writes the dataset's `.npz` files.

Arrays are checked by their headers before any data is read. Layouts are streamed, so they are
never in memory as floats.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpugraphs.base.arrays import AnyArray, Shape, numbers
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import make_folder, write_atomically
from tpugraphs.data import schema
from tpugraphs.data.configs import Configs, layout_rows, rows_per_block, with_table
from tpugraphs.data.record import (
    Record,
    name_of,
    npz_bytes,
    record_id,
    relative_path,
    require_readable_version,
)
from tpugraphs.data.schema import (
    ELEMENT_BITS,
    LAYOUT_SLOTS,
    NAMES,
    NODE_FEATURES,
    TILE_FEATURES,
    WIDTHS,
)
from tpugraphs.data.tabulating import tabulate_rows, tabulate_slots
from tpugraphs.data.zipped_arrays import Member, open_zip

_REQUIRED_KEYS = ("node_feat", "node_opcode", "edge_index")
# These are the arrays that are read. Axes of the same name must agree, and None allows any shape.
_SHAPES: dict[str, Shape | None] = {
    "node_feat": ("nodes", NODE_FEATURES),
    "node_opcode": ("nodes",),
    "edge_index": ("edges", 2),
    "node_config_ids": ("configurable nodes",),
    "node_config_feat": ("configs", "configurable nodes", LAYOUT_SLOTS),
    "node_splits": None,
    "config_feat": ("configs", TILE_FEATURES),
    "config_runtime": ("configs",),
    "config_runtime_normalizers": ("configs",),
    "config_runtime_noise": ("configs",),
    "failed_node_config_feat": ("failed configs", "configurable nodes", LAYOUT_SLOTS),
    "failed_config_feat": ("failed configs", TILE_FEATURES),
    "default_node_config_feat": (1, "configurable nodes", LAYOUT_SLOTS),
    "default_config_feat": (1, TILE_FEATURES),
    "from_search": None,
    "format_version": (),
    "operands": ("operands", 2),
    NAMES: ("nodes", "bytes"),
    ELEMENT_BITS: ("nodes",),
    **{name: ("nodes", width) for name, width in WIDTHS.items()},
}
_LONGEST_TEXT_BYTES = 1 << 16  # `measured_by` only names a device and its software.


def read_npz(path: Path) -> Record:
    """Reads and checks a layout or tile file. Arrays with unknown names are ignored."""
    with open_zip(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        missing = [key for key in _REQUIRED_KEYS if key not in keys]
        if missing:
            raise InputError(
                f"is not a TpuGraphs record: it lacks {', '.join(missing)}. "
                "Give a layout or tile file in the dataset's format."
            )
        if "format_version" in keys:  # This comes first, as a later version may have other shapes.
            require_readable_version(_checked(Member(archive, "format_version")).read())
        members = {key: _checked(Member(archive, key)) for key in _SHAPES if key in keys}
        _check_lengths(members)

        arrays: dict[str, Any] = {}
        for key, member in members.items():
            holds_layouts = key.endswith("node_config_feat")
            arrays[key] = _stream_layouts(member) if holds_layouts else member.read()
        if "measured_by" in keys:
            arrays["measured_by"] = _read_text(Member(archive, "measured_by"))
    for key in ("config_runtime", "config_runtime_normalizers"):
        if key in arrays:
            _refuse_nan(key, arrays[key])
    return Record.from_arrays(**arrays, id=record_id(path))


def _refuse_nan(key: str, times: AnyArray) -> None:
    is_nan = np.isnan(times)
    if is_nan.any():
        raise InputError(f"{key} holds NaN at [{is_nan.argmax()}]. Write 0 for a failed run.")


def _checked(member: Member) -> Member:
    """Checks the size, type and shape in a member's header, and returns the member."""
    schema.check_size(member.key.removeprefix("failed_").removeprefix("default_"), member.shape)
    if not all(0 <= length <= schema.CHOICES for length in member.shape):
        raise InputError(f"{member.key} is damaged: its header gives the shape {member.shape}.")
    if member.dtype.kind not in ("biu" if member.key == "from_search" else "iuf"):
        raise InputError(f"{member.key} must hold numbers, not {member.dtype.name} values.")
    expected_shape = _SHAPES[member.key]
    has_no_edges = member.key == "edge_index" and 0 in member.shape
    if expected_shape is not None and not has_no_edges:
        numbers(member.key, member.placeholder, expected_shape)
    return member


def _check_lengths(members: dict[str, Member]) -> None:
    """Checks that axes of the same name agree, so that a fault shows before the long read."""
    first_with_axis: dict[str, tuple[str, int]] = {}
    for key, member in members.items():
        if key == "config_runtime" and member.shape == (0,):  # The record is unlabelled.
            continue
        for axis, length in zip(_SHAPES[key] or (), member.shape, strict=False):
            if not isinstance(axis, str):
                continue
            other_key, other_length = first_with_axis.setdefault(axis, (key, length))
            if length != other_length:
                raise InputError(
                    f"{key} has a length of {length} {axis}, but {other_key} has {other_length}. "
                    "They must agree."
                )


def _stream_layouts(member: Member) -> Configs:
    """Reads `[configs, columns, 18]` layouts, in the order in which the file stores them."""
    configs, columns, _ = member.shape
    if member.is_fortran and configs > 0 and columns > 0:
        table, choices = tabulate_slots(_fortran_slots(member), configs, columns)
    else:
        table, choices = tabulate_rows(_row_blocks(member), configs, columns)
    return with_table(table, choices).marked_as_search(None)


def _row_blocks(member: Member) -> Iterator[AnyArray]:
    """Yields checked `[some configs, columns, 18]` blocks of an array in C order."""
    columns = member.shape[1]
    configs_per_block = rows_per_block(columns)
    values_per_block = configs_per_block * max(columns, 1) * LAYOUT_SLOTS
    for number, piece in enumerate(member.pieces(values_per_block)):
        block = piece.reshape(-1, columns, LAYOUT_SLOTS)
        yield layout_rows(member.key, block, origin=(number * configs_per_block, 0, 0))


def _fortran_slots(member: Member) -> Iterator[AnyArray]:
    """Yields checked `[configs]` axes of an array in Fortran order: each column of each slot."""
    configs, columns, _ = member.shape
    for number, axes in enumerate(member.pieces(configs)):
        slot, column = divmod(number, columns)
        block = layout_rows(member.key, axes[:, None, None], origin=(0, column, slot))
        yield block[:, 0, 0]


def _read_text(member: Member) -> str:
    """Reads a scalar string. It is decoded here, since NumPy trusts every code point."""
    if member.shape or member.dtype.kind != "U" or member.dtype.itemsize > _LONGEST_TEXT_BYTES:
        raise InputError(f"{member.key} must be one short text.")
    content = member.read().astype(member.dtype.newbyteorder("<")).tobytes()
    return content.decode("utf-32-le", errors="replace")


def convert(
    records: Iterable[Record], folder: Path, *, extras: bool, overwrite: bool
) -> Iterator[tuple[Record, Path]]:
    """Writes each record as an `.npz` under `folder`, and yields it with its new path.

    A file that is there with other content is replaced only with `overwrite`.
    """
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
