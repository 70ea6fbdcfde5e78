"""`jax.jit` with a cache on disk, so that a shape is compiled once per machine, not per run."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import jax

from tpugraphs.files import cache_folder

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def compiled(
    function: Callable[_Arguments, _Result], static_argnums: int | tuple[int, ...]
) -> Callable[_Arguments, _Result]:
    jitted = jax.jit(function, static_argnums=static_argnums)

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        _use_persistent_cache()
        return jitted(*args, **kwargs)

    return call


@cache
def _use_persistent_cache() -> None:
    """JAX has one cache per process, so one that the user has set up is left as it is."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if jax.process_count() > 1:  # On JAX 0.12, a cached step waits for its peers for ever.
        return
    folder = cache_folder() / "compiled"
    with suppress(OSError):  # A read-only home folder only makes starting slower.
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX's default of a second would leave out most scoring functions.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
