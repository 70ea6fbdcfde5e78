"""A function's chosen layouts, as a JSON file that outlives the search."""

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
_REMEDY = "Tune the function again."
_LAYOUTS = TypeAdapter(dict[int, list[tuple[int, ...]]])


def write_choice(path: Path, space: LayoutSpace, config: Configs, found: Mapping[str, Any]) -> None:
    """Layouts go by site, which unlike a graph's node is the same on every platform."""
    layouts = {site: axes for site, axes in space._layouts(config).items() if any(axes)}
    program = jax_internals.structure_checksum(space._jaxpr)
    fields = {"program": program, "jax": jax.__version__, **found, "layouts": layouts}
    write_versioned(path, FORMAT_VERSION, fields)


def load_tuned(path: StrPath, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`function` with the layouts that `Tuned.save` or `tpugraphs tune --out` wrote.

    Nothing is searched or measured, so the arguments may be `jax.ShapeDtypeStruct`s.

    Raises:
        InputError: if the function's operations, or its arguments' shapes or types, have changed.
    """
    path, kinds = Path(path).expanduser(), {"program": str, "jax": str, "estimated": bool}
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give one that tuning saved.")
    saved = read_versioned(path, FORMAT_VERSION, kinds | {"layouts": dict}, _REMEDY)
    space = LayoutSpace(function, *args)
    with concerning(path):
        if saved["program"] != jax_internals.structure_checksum(space._jaxpr):
            upgraded = f", or JAX {saved['jax']} traced it differently"
            raise InputError(
                "was chosen for another program: the function or its arguments' shapes or types "
                f"have changed{upgraded * (saved['jax'] != jax.__version__)}. {_REMEDY}"
            )
        layouts = _checked(saved["layouts"], space)
    if saved["estimated"]:
        warn(f"{path} was chosen by a compiler's estimates, and was neither measured nor checked.")
    return space._wrapped(space._constrained(layouts))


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
