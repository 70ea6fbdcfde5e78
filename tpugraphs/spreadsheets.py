"""CSV files as people save them: with any usual delimiter, a title above, and further columns."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tpugraphs.errors import InputError
from tpugraphs.files import decode_text

_LARGEST_FILE = 256 << 20
_LINES_BEFORE_HEADER = 20


class Sheet(NamedTuple):
    """`columns` are in lower case, without spaces or underscores. Each row has its line number."""

    columns: list[str]
    delimiter: str
    rows: list[tuple[int, list[str]]]


def read_sheet(path: Path, header: Sequence[str], purpose: str) -> Sheet:
    """The rows below the line that names all of `header`, each with a cell for every column."""
    lines = io.StringIO(_text(path, purpose)).readlines()
    with _long_fields():
        start, delimiter, columns = _header(lines, header)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        rows = [
            (start + reader.line_num, [*map(str.strip, cells), *[""] * (len(columns) - len(cells))])
            for cells in reader
        ]
    return Sheet(columns, delimiter, rows)


def _text(path: Path, purpose: str) -> str:
    try:
        if not path.is_file():
            raise InputError("no such file. Check the path.")
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"is over {_LARGEST_FILE >> 20} MiB, the limit for {purpose}.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}).") from error
    if content.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise InputError("is an archive or a workbook. Unpack it, or save it as CSV.")
    return decode_text(content).replace("\0", "")


@contextmanager
def _long_fields() -> Iterator[None]:
    """The limit of `csv` is the whole process's, and shorter than a long layout order."""
    limit = csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_FILE))
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _header(lines: Sequence[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER], start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [*map(_plain, cells)]
            if all(names.count(_plain(name)) == 1 for name in wanted):
                return number, delimiter, names
    begins = f"begins with {lines[0].strip()[:40]!r}" if lines else "is empty"
    raise InputError(f"needs the header {','.join(wanted)}, but {begins}.")


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name).lower()
