"""A function's arguments, split into the arrays that are traced and everything else."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tpugraphs.errors import InputError

_TRACED = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, bool, int, float, complex)


class Signature:
    """As under `jax.jit`, arrays and numbers are traced. Other leaves, such as text, are fixed."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        leaves = jax.tree.leaves(args)
        self._structure: Any = jax.tree.structure(args)
        self._fixed = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, _TRACED)}
        self._kinds = [_describe(leaf) for leaf in leaves]

    def arrays(self, args: tuple[Any, ...]) -> list[Any]:
        """The traced leaves of arguments like the original ones."""
        leaves, structure = jax.tree.flatten_with_path(args)
        if self._structure != structure:
            raise InputError(
                "the arguments are structured differently from those that the layouts were "
                "chosen for. Make a new LayoutSpace for them."
            )
        for (path, leaf), expected in zip(leaves, self._kinds, strict=True):
            if _describe(leaf) != expected:
                raise InputError(
                    f"args{jax.tree_util.keystr(path)} is {_describe(leaf)}, but the layouts were "
                    f"chosen for {expected}. Make a new LayoutSpace for these arguments."
                )
        return [leaf for place, (_, leaf) in enumerate(leaves) if place not in self._fixed]

    def arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The inverse of `arrays`."""
        remaining = iter(arrays)
        leaves = [
            self._fixed[place] if place in self._fixed else next(remaining)
            for place in range(len(self._kinds))
        ]
        return jax.tree.unflatten(self._structure, leaves)


def _describe(leaf: Any) -> Any:
    if not isinstance(leaf, _TRACED):
        return leaf
    kind = jax.typeof(leaf)
    return f"{kind.dtype}{list(kind.shape)}"
