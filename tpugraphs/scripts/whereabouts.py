"""Names the line of a script on which something happens."""

import inspect
import linecache
import traceback
from pathlib import Path
from types import FrameType

from tpugraphs.base.errors import is_users_file

_LONGEST_CODE_CHARACTERS = 80


def line_at(file: str, line: int) -> str:
    """Returns a text such as "train.py:12 (`batch = next(loader)`)"."""
    code = linecache.getline(file, line).strip()[:_LONGEST_CODE_CHARACTERS]
    place = f"{Path(file).name}:{line}"
    return f"{place} (`{code}`)" if code else place


def users_line() -> str | None:
    """Returns the innermost line of the user's own code that this thread is running, if any."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if is_users_file(frame.f_code.co_filename):
            return line_at(frame.f_code.co_filename, line)
    return None


def calling_frame() -> FrameType:
    """Returns the innermost frame of this thread that belongs to neither JAX nor this package."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return next((frame for frame in frames if not _is_of_jax_or_ours(frame)), frames[-1])


def _is_of_jax_or_ours(frame: FrameType) -> bool:
    """Says whether a frame runs code of JAX, of NumPy or of this package."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("jax", "jaxlib", "numpy", "tpugraphs")
