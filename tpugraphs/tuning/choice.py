"""A function's chosen layouts, as a JSON file that outlives the search."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from pydantic import TypeAdapter, ValidationError

from tpugraphs import jax_internals
from tpugraphs.data.configs import Configs
from tpugraphs.errors import InputError, concerning, warn
from tpugraphs.files import StrPath, read_versioned, write_versioned
from tpugraphs.tuning.space import LayoutSpace

FORMAT_VERSION = 1
_FIELDS = {"program": str, "outline": str, "jax": str, "estimated": bool, "layouts": dict}
_REMEDY = "Tune the function again."
_LAYOUTS = TypeAdapter(dict[int, list[tuple[int, ...]]])


def write_choice(path: Path, space: LayoutSpace, config: Configs, found: Mapping[str, Any]) -> None:
    """Layouts go by site, which unlike a graph's node is the same on every platform."""
    layouts = {site: axes for site, axes in space._layouts(config).items() if any(axes)}
    program = jax_internals.structure_checksum(space._jaxpr)
    identity = {"program": program, "outline": _outline(space), "jax": jax.__version__}
    write_versioned(path, FORMAT_VERSION, {**identity, **found, "layouts": layouts})


def load_tuned(path: StrPath, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`function` with the layouts that `Tuned.save` or `tpugraphs tune --out` wrote.

    Nothing is searched or measured, so the arguments may be `jax.ShapeDtypeStruct`s.

    Raises:
        InputError: if the function's operations, or its arguments' shapes or types, have changed.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give one that tuning saved.")
    saved = read_versioned(path, FORMAT_VERSION, _FIELDS, _REMEDY)
    space = LayoutSpace(function, *args)
    with concerning(path):
        if saved["program"] != jax_internals.structure_checksum(space._jaxpr):
            if saved["jax"] == jax.__version__ or saved["outline"] != _outline(space):
                raise InputError(
                    "was chosen for another program: the function or its arguments' shapes or "
                    f"types have changed. {_REMEDY}"
                )
            warn(
                f"{path} was chosen with JAX {saved['jax']}, so only the function's shapes could "
                "be compared. Its layouts may no longer be the fastest."
            )
        layouts = _checked(saved["layouts"], space)
    if saved["estimated"]:
        warn(f"{path} was chosen by a compiler's estimates, and was neither measured nor checked.")
    return space._wrapped(space._constrained(layouts))


def _outline(space: LayoutSpace) -> str:
    """A checksum that outlasts a change in how JAX traces: of the arguments, results and sites."""
    ends = [*space._jaxpr.in_avals, *space._jaxpr.out_avals]
    shapes = [(end.shape, str(end.dtype)) for end in ends], jax_internals.tag_sites(space._jaxpr)[1]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def _checked(saved: object, space: LayoutSpace) -> dict[int, list[tuple[int, ...]]]:
    sites = dict(enumerate(jax_internals.tag_sites(space._jaxpr)[1]))
    try:
        layouts = _LAYOUTS.validate_python(saved)
        if all(
            not axes or sorted(axes) == list(range(len(shape)))
            for site, tensors in layouts.items()
            for axes, shape in zip(tensors, sites[site], strict=True)
        ):
            return layouts
    except (ValidationError, KeyError, ValueError):
        pass
    raise InputError(f"is damaged: its layouts do not fit the program's tensors. {_REMEDY}")
