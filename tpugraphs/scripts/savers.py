"""Keeps a script's saving of large hollow arrays quick.

A guard throws away whatever is written, but writing the zeros of a large model would take minutes
and fill the memory. So Orbax saves nothing, and past a budget other savers get empty arrays.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from wrapt import register_post_import_hook, wrap_function_wrapper

from tpugraphs.xla.internals.hollow import allocation_of

# Up to this much is really written, so that a small script can read back what it has saved.
_BUDGET_BYTES = 256 << 20
_SAVERS = {
    "numpy": ("save", "savez", "savez_compressed"),
    "jax.numpy": ("save", "savez"),
    "pickle": ("dump",),
    "cloudpickle": ("dump",),
    "flax.serialization": ("msgpack_serialize",),
    "safetensors.numpy": ("save", "save_file"),
    "safetensors.flax": ("save", "save_file"),
    "h5py": ("Group.create_dataset",),
}

_Function = Callable[..., Any]
_Arguments = tuple[Any, ...]


class _Budget:
    """Counts the made-up bytes that savers have been given."""

    def __init__(self) -> None:
        self._bytes = 0

    def save(self, saver: _Function, _: object, args: _Arguments, options: dict[str, Any]) -> Any:
        """Calls a saver, with empty arrays in place of the hollow ones if the budget is spent."""
        made_up = [leaf for leaf in jax.tree.leaves((args, options)) if allocation_of(leaf)]
        self._bytes += sum(leaf.nbytes for leaf in made_up)
        if made_up and self._bytes > _BUDGET_BYTES:
            args, options = jax.tree.map(_emptied, (args, options))
        return saver(*args, **options)


def install() -> None:
    """Wraps each saver as soon as its library is imported."""
    budget = _Budget()
    for module, names in _SAVERS.items():
        register_post_import_hook(partial(_wrap_all, names, budget.save), module)
    register_post_import_hook(_skip_orbax, "orbax.checkpoint")


def _wrap_all(names: tuple[str, ...], wrapper: _Function, module: Any) -> None:
    for name in names:
        wrap_function_wrapper(module, name, wrapper)


def _emptied(leaf: Any) -> Any:
    return np.zeros(0, np.float32) if allocation_of(leaf) else leaf


def _skip_orbax(orbax: Any) -> None:
    _wrap_all(("Checkpointer.save", "AsyncCheckpointer.save"), _make_folder_alone, orbax)
    wrap_function_wrapper(orbax, "CheckpointManager.save", lambda *_: True)


def _make_folder_alone(_: _Function, __: object, args: _Arguments, options: dict[str, Any]) -> None:
    """Makes a checkpoint's folder, since a script may go on to list it or to write into it."""
    directory = str(args[0] if args else options["directory"])
    if "://" not in directory:
        Path(directory).mkdir(parents=True, exist_ok=True)
