"""A cache of compiled code on disk, so that a shape is compiled once per machine, not per run.

JAX has one such cache for the whole process, so the library leaves it to the command line.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from tpugraphs.base.cache import cache_folder
from tpugraphs.xla.internals import stages

_LEAST_COMPILE_SECONDS = 0.1  # JAX's default of a second would leave out most scoring functions.
_FILE_TIME_SLACK_SECONDS = 2  # The times of files can be this coarse.


def use_compilation_cache() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set one up."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if jax.process_count() > 1:  # On JAX 0.12, a cached step waits for its peers for ever.
        return
    folder = cache_folder() / "compiled"
    with suppress(OSError):  # A read-only home folder only makes starting slower.
        folder.mkdir(parents=True, exist_ok=True)
        _remove_damaged_entries(folder)
    if not os.access(folder, os.W_OK):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_COMPILE_SECONDS)


def _remove_damaged_entries(folder: Path) -> None:
    """Removes the entries that a kill has cut short, which JAX would never replace.

    JAX writes an entry in place. A marker file's time says up to when the entries were checked.
    """
    marker = folder / "checked"
    started = time.time() - _FILE_TIME_SLACK_SECONDS
    checked_until = marker.stat().st_mtime if marker.exists() else 0
    for entry in folder.glob("*-cache"):
        is_new = entry.stat().st_ctime >= checked_until
        if is_new and not stages.is_whole_cache_entry(entry.read_bytes()):
            entry.unlink(missing_ok=True)
    marker.touch()
    os.utime(marker, (started, started))
