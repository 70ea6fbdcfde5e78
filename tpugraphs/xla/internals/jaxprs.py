"""Reading and changing jaxprs."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal as Constant
from jax.sharding import Sharding


class JitSettings(NamedTuple):
    """By the place of a flat argument."""

    donated: list[int]
    shardings: dict[int, Any]


def jit_settings(closed: Any) -> JitSettings | None:
    """If the jaxpr is nothing but a call of a jitted function."""
    if [equation.primitive.name for equation in closed.eqns] != ["jit"]:
        return None
    call, settings = closed.eqns[0], JitSettings([], {})
    places = {id(variable): place for place, variable in enumerate(inner_jaxpr(closed).invars)}
    stated = zip(call.params["donated_invars"], call.params["in_shardings"], strict=True)
    for variable, (is_donated, sharding) in zip(call.invars, stated, strict=True):
        if (place := places.get(id(variable))) is not None:
            if is_donated:
                settings.donated.append(place)
            if isinstance(sharding, Sharding):
                settings.shardings[place] = sharding
    return settings


def inner_jaxpr(closed: Any) -> Any:
    """The jaxpr of a closed one. Later versions of JAX make the two classes one."""
    return closed if isinstance(closed, Jaxpr) else closed.jaxpr


def bodies_of(equation: Any) -> list[Any]:
    """The jaxprs that it calls."""
    settings = (x if isinstance(x, tuple) else (x,) for x in equation.params.values())
    return [each for own in settings for each in own if isinstance(each, Jaxpr | ClosedJaxpr)]


def interpret(
    closed: Any,
    given: Iterable[tuple[Any, Any]],
    rule: Callable[[Any, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda literal: np.asarray(literal.val),
) -> list[Any]:
    """Its outputs, from the values `given` to variables. A variable without one reads as None.

    `rule(equation, operands)` returns the values of as many outputs as it knows.
    """
    jaxpr, values = inner_jaxpr(closed), dict(given)

    def read(atom: Any) -> Any:
        return constant(atom) if isinstance(atom, Constant) else values.get(atom)

    for equation in jaxpr.eqns:
        outputs = rule(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, outputs, strict=False))
    return [*map(read, jaxpr.outvars)]


def with_outputs(closed: Any, places: Sequence[int]) -> Any:
    jaxpr = inner_jaxpr(closed)
    if len(places) == len(jaxpr.outvars):
        return closed
    fewer = jaxpr.replace(
        outvars=[jaxpr.outvars[place] for place in places],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    return fewer if closed is jaxpr else closed.replace(jaxpr=fewer)


def scan_counts(scan: Any) -> tuple[int, int]:
    """How many of its operands are constants, and how many are carried."""
    if "num_consts" in scan.params:
        return scan.params["num_consts"], scan.params["num_carry"]
    constants, carried, _ = scan.params["ft_in"].unpack()
    return len(constants), len(carried)


def structure_checksum(closed: Any) -> str:
    """Of a jaxpr's operations, wiring, shapes and types. Names and constant arrays do not count.

    It is built from plain values, so that it is the same in every process and on every platform.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return program(getattr(value, "jaxpr", value))
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Number | str | np.dtype) else None

    def program(jaxpr: Any) -> list[Any]:
        numbers: dict[Any, int] = {}

        def variables(group: Any) -> list[Any]:
            return [
                (
                    str(v.val) if isinstance(v, Constant) else numbers.setdefault(v, len(numbers)),
                    getattr(v.aval, "shape", None),
                    str(getattr(v.aval, "dtype", None)),
                )
                for v in group
            ]

        parts = [variables([*jaxpr.constvars, *jaxpr.invars])]
        for equation in jaxpr.eqns:
            params = {key: plain(v) for key, v in sorted(equation.params.items()) if key != "name"}
            given = [(key, value) for key, value in params.items() if value]
            parts.append(
                [equation.primitive.name, given, variables([*equation.invars, *equation.outvars])]
            )
        return [*parts, variables(jaxpr.outvars)]

    return hashlib.sha256(repr(plain(closed)).encode()).hexdigest()
