"""Finds the calls of Pallas kernels in a jaxpr, with what constants say of their grids and tables.

A *table* is an operand that a kernel prefetches into scalar memory. Tables often decide how much
work a kernel does: splash attention's say which blocks its mask leaves out. So integer constants
are propagated from the top of the program down to each call.
"""

import operator
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from jax.extend.core import JaxprEqn, Var

from tpugraphs.xla.internals.jaxprs import AnyJaxpr, bodies_of, inner_jaxpr, interpret, scan_counts

Constant: TypeAlias = np.ndarray | None  # A variable's value, or None if it is not known.
_Value = TypeVar("_Value")

_MOST_TABLE_ELEMENTS = 1 << 22  # A constant of this size would be too slow to follow.
# Each output of these primitives holds the values of the operand at the same position.
_VALUE_PRESERVING = {
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "pvary",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
    "stop_gradient",
}


class Call(NamedTuple):
    """One call of a Pallas kernel.

    Attributes:
        params: the parameters of its `pallas_call` equation.
        operands: the abstract value (shape and type) of each operand. The tables come first.
        results: the abstract value of each result.
        grid: the size of each axis of its grid, or None where that depends on data.
        tables: the value of each operand in scalar memory, or None where that depends on data.
    """

    params: Mapping[str, Any]
    operands: list[Any]
    results: list[Any]
    grid: tuple[int | None, ...]
    tables: list[Constant]

    @property
    def function(self) -> str:
        """The name of the kernel's function, followed by a space and where it is defined."""
        return self.params["jaxpr"].debug_info.func_src_info

    @property
    def inputs(self) -> list[Any]:
        """The abstract values of the operands that are not tables."""
        return self.operands[len(self.tables) :]


def is_of_jax(params: Mapping[str, Any]) -> bool:
    """Says whether the kernel of a `pallas_call` is one of those that come with JAX."""
    return "jax/experimental/pallas/ops/" in params["jaxpr"].debug_info.func_src_info


def call_of(
    params: Mapping[str, Any],
    operands: Sequence[Any],
    results: Sequence[Any],
    values: Sequence[Constant] = (),
) -> Call:
    """Returns the call that a `pallas_call` equation makes.

    Args:
        params: the equation's parameters.
        operands: the abstract values of its operands: first the sizes of the grid's dynamic axes,
            then the tables, and then the other inputs.
        results: the abstract values of its results.
        values: the values of the first operands, as far as they are known.
    """
    mapping = params["grid_mapping"]
    first_table = mapping.num_dynamic_grid_bounds
    padded_values = [*values, *[None] * len(operands)]
    dynamic_sizes = (None if size is None else int(size) for size in padded_values[:first_table])
    grid = tuple(size if isinstance(size, int) else next(dynamic_sizes) for size in mapping.grid)
    tables = padded_values[first_table : first_table + mapping.num_index_operands]
    return Call(params, list(operands[first_table:]), list(results), grid, tables)


def calls_in(closed: AnyJaxpr) -> list[Call]:
    """Returns all calls of kernels in a jaxpr, with the tables that its constants decide."""
    calls: list[Call] = []
    unknown_inputs = [None] * len(inner_jaxpr(closed).invars)
    _propagate_constants(closed, unknown_inputs, calls)
    return calls


def loop_invariant(scan: JaxprEqn, values: Sequence[_Value]) -> list[_Value | None]:
    """Returns the values of a scan's operands, with None for those that change between rounds."""
    constant_count, _ = scan_counts(scan)
    return [value if position < constant_count else None for position, value in enumerate(values)]


def _propagate_constants(
    closed: AnyJaxpr, inputs: Sequence[Constant], calls: list[Call]
) -> list[Constant]:
    """Returns what is known of a jaxpr's outputs, and adds the kernels that it calls to `calls`."""
    jaxpr = inner_jaxpr(closed)
    known: dict[Var, Constant] = {}
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
        if _is_integer(variable) and value.size < _MOST_TABLE_ELEMENTS:
            known[variable] = np.asarray(value)
    for variable, value in zip(jaxpr.invars, inputs, strict=True):
        known[variable] = _fitted_to(value, variable)

    def evaluate(equation: JaxprEqn, operands: list[Constant]) -> list[Constant]:
        primitive = equation.primitive.name
        if primitive in _VALUE_PRESERVING:
            return list(map(_fitted_to, operands, equation.outvars))
        if primitive == "pallas_call":
            operand_avals = [variable.aval for variable in equation.invars]
            result_avals = [variable.aval for variable in equation.outvars]
            calls.append(call_of(equation.params, operand_avals, result_avals, operands))
            return []
        outputs: list[Constant] = []
        for body in bodies_of(equation):
            outputs = _propagate_constants(body, _body_inputs(equation, body, operands), calls)
        # The outputs of control flow are not simply those of one run of one body.
        return [] if primitive in ("scan", "while", "cond") else outputs

    return interpret(jaxpr, known.items(), evaluate)


def _body_inputs(equation: JaxprEqn, body: AnyJaxpr, operands: list[Constant]) -> list[Constant]:
    """Returns what is known of the inputs of a jaxpr that an equation calls."""
    unknown: list[Constant] = [None] * len(inner_jaxpr(body).invars)
    if equation.primitive.name == "while":
        return unknown
    # A body takes the equation's last operands. A `cond`, for one, has its index before those.
    inputs = (unknown + operands)[len(operands) :]
    return loop_invariant(equation, inputs) if equation.primitive.name == "scan" else inputs


def _is_integer(variable: Var) -> bool:
    """Says whether a variable holds integers or booleans. A random key's type has no `kind`."""
    aval: Any = variable.aval
    return getattr(aval.dtype, "kind", "") in ("i", "u", "b")


def _fitted_to(value: Constant, variable: Var) -> Constant:
    """Returns a value in the shape of the variable that takes it, or None if it cannot have that.

    Inside a `shard_map` the variable is only one device's part of the value. The last device's
    part is taken, since it has the most work under a causal mask.
    """
    shape = getattr(variable.aval, "shape", None)
    if value is None or shape is None:
        return None
    if value.size == prod(shape):
        return value.reshape(shape)
    is_part = value.ndim == len(shape) and all(map(operator.ge, value.shape, shape))
    if not is_part:
        return None
    return value[tuple(slice(-size, None) for size in shape)]
