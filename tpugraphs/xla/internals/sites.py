"""Changing a jaxpr at its *sites*: its convolutions, dots and reshapes, numbered in program order.

A function that is called twice has sites for each call.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from tpugraphs.xla.internals.jaxprs import bodies_of, inner_jaxpr, scan_counts
from tpugraphs.xla.internals.rewrites import Order, Rewrite, parameters_of

_CONFIGURABLE = ("conv_general_dilated", "dot_general", "reshape")
_LOOPS = ("scan", "while")
_SITE_TAG, _TRANSPOSE_TAG = "tpugraphs_site_", "tpugraphs_transpose"

Axes = tuple[int, ...]  # All of a tensor's axes, from minor to major; none to leave it free.


class Site(NamedTuple):
    equation: Any
    in_loop: bool = False

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The output's, then the operands'."""
        return tuple(each.aval.shape for each in [*self.equation.outvars, *self.equation.invars])


def tag_sites(jaxpr: Any) -> tuple[Any, list[Site]]:
    """A jaxpr whose HLO instructions say which site they came from, and the sites."""
    sites = []

    def tag(number: int, equation: Any) -> list[Any]:
        sites.append(Site(equation))
        return [_tagged(equation, f"{_SITE_TAG}{number}")]

    def note(inside: range, loop: Any) -> list[Any]:
        for number in inside:
            sites[number] = sites[number]._replace(in_loop=True)
        return [loop]

    return _replaced(jaxpr, tag, note), sites


def site_of(op_name: str) -> int | None:
    """The site that an instruction of a tagged jaxpr came from, by its metadata."""
    found = re.search(rf"{_SITE_TAG}(\d+)", op_name)
    return int(found[1]) if found else None


def change_sites(
    jaxpr: Any, layouts: Mapping[int, Sequence[Axes]], rewrites: Mapping[int, Rewrite]
) -> Any:
    """A jaxpr in which some sites' tensors have these layouts, and other sites are rewritten."""

    def change(number: int, equation: Any) -> list[Any]:
        if number in rewrites:
            return _rewritten(equation, rewrites[number])
        return _constrained(equation, layouts[number]) if number in layouts else [equation]

    def hoist(inside: range, loop: Any) -> list[Any]:
        return _hoisted(loop) if rewrites.keys() & inside else [loop]

    return _replaced(jaxpr, change, hoist)


def _constrained(equation: Any, layouts: Sequence[Axes]) -> list[Any]:
    before, inputs = [], []
    for operand, axes in zip(equation.invars, layouts[1:], strict=True):
        inputs.append(Var(operand.aval) if axes else operand)
        before += _constraint(equation, operand, inputs[-1], axes)
    (output,), axes = equation.outvars, layouts[0]
    result = Var(output.aval) if axes else output
    after = _constraint(equation, result, output, axes)
    return [*before, equation.replace(invars=inputs, outvars=[result]), *after]


def _constraint(site: Any, source: Any, target: Any, axes: Axes) -> list[Any]:
    """Equations that take `source` to `target` through this layout."""
    if not axes:
        return []

    # If a constraint yields an output of `jit`, the returned array takes its layout, and eager
    # arithmetic on such an array is wrong (JAX 0.10.2). A copy, which compiles to nothing, ends
    # that. The one before the constraint does the same for a gradient, which flows backwards.
    def constrained(array: jax.Array) -> jax.Array:
        return jnp.copy(with_layout_constraint(jnp.copy(array), Layout(major_to_minor=axes[::-1])))

    steps = jax.make_jaxpr(constrained)(jax.ShapeDtypeStruct(source.aval.shape, "float32")).eqns
    chain = [source, *(Var(source.aval) for _ in steps[1:]), target]
    return [
        site.replace(primitive=step.primitive, params=step.params, invars=[old], outvars=[new])
        for step, old, new in zip(steps, chain[:-1], chain[1:], strict=True)
    ]


def _rewritten(equation: Any, rewrite: Rewrite) -> list[Any]:
    params, is_swapped = parameters_of(equation, rewrite)
    before, inputs = _into_orders(equation, equation.invars, dict(enumerate(rewrite[1:])))
    after, outputs = _out_of_orders(equation, equation.outvars, {0: rewrite.output})
    inputs = inputs[::-1] if is_swapped else inputs
    return [*before, equation.replace(invars=inputs, outvars=outputs, params=params), *after]


def _hoisted(loop: Any) -> list[Any]:
    """The loop, with its constants and its state held in the orders that its body wants.

    The body transposes them back, which cancels its own transposes.
    """
    params, is_scan = dict(loop.params), loop.primitive.name == "scan"
    key, skipped = ("jaxpr", 0) if is_scan else ("body_jaxpr", params["cond_nconsts"])
    counts = scan_counts(loop) if is_scan else (params["body_nconsts"], len(loop.outvars))
    constants, carried = counts
    wanted = _wanted(inner_jaxpr(params[key]), {})
    inputs = {place: order for place, order in wanted.items() if place < constants + carried}
    state = {place - constants: order for place, order in inputs.items() if place >= constants}
    params[key] = _in_orders(loop, params[key], inputs, state)
    if not is_scan:
        params["cond_jaxpr"] = _in_orders(loop, params["cond_jaxpr"], _shifted(state, skipped), {})
    before, invars = _into_orders(loop, loop.invars, _shifted(inputs, skipped))
    after, outvars = _out_of_orders(loop, loop.outvars, state)
    return [*before, loop.replace(invars=invars, outvars=outvars, params=params), *after]


def _wanted(jaxpr: Any, of_outputs: Mapping[int, Order]) -> dict[int, Order]:
    """For each input that reaches one of our transposes, the order that would make it needless."""
    wanted = {id(jaxpr.outvars[place]): order for place, order in of_outputs.items()}
    for equation in reversed(jaxpr.eqns):
        name, operands = equation.primitive.name, equation.invars
        given = {p: wanted[id(v)] for p, v in enumerate(equation.outvars) if id(v) in wanted}
        called = bodies_of(equation) if name != "cond" else []
        found: dict[int, Order] = {}
        if name == "transpose":
            own = equation.params["permutation"]
            if given or str(equation.source_info.name_stack).endswith(_TRANSPOSE_TAG):
                found = {0: tuple(own[axis] for axis in given.get(0, range(len(own))))}
        elif name in (*_CONFIGURABLE, *_LOOPS, "pallas_call", "shard_map") or equation.effects:
            continue
        elif called and len(inner_jaxpr(called[0]).invars) == len(operands):
            found = _wanted(inner_jaxpr(called[0]), given)
        elif 0 in given:  # Most others, like a sum or a slice, leave each axis where it is.
            found = dict.fromkeys(range(len(operands)), given[0])
        ranks = [len(getattr(operand.aval, "shape", ())) for operand in operands]
        wanted |= {id(operands[p]): o for p, o in found.items() if len(o) == ranks[p]}
    return {place: wanted[id(v)] for place, v in enumerate(jaxpr.invars) if id(v) in wanted}


def _in_orders(
    loop: Any, closed: Any, inputs: Mapping[int, Order], outputs: Mapping[int, Order]
) -> Any:
    """A body that takes and returns these of its values in other orders."""
    jaxpr = inner_jaxpr(closed)
    before, invars = _out_of_orders(loop, jaxpr.invars, inputs)
    after, outvars = _into_orders(loop, jaxpr.outvars, outputs)
    changed = jaxpr.replace(invars=invars, outvars=outvars, eqns=[*before, *jaxpr.eqns, *after])
    return changed if closed is jaxpr else closed.replace(jaxpr=changed)


def _into_orders(
    near: Any, values: Sequence[Any], orders: Mapping[int, Order]
) -> tuple[list[Any], list[Any]]:
    """Equations that transpose some of these values, and all values after that."""
    new = _transposed_variables(near, values, orders)
    return [_transpose(near, values[p], new[p], order) for p, order in orders.items()], new


def _out_of_orders(
    near: Any, values: Sequence[Any], orders: Mapping[int, Order]
) -> tuple[list[Any], list[Any]]:
    """Equations that make some of these values from transposed ones, and all values before that."""
    new = _transposed_variables(near, values, orders)
    inverses = {place: tuple(np.argsort(order).tolist()) for place, order in orders.items()}
    steps = (_transpose(near, new[p], values[p], order) for p, order in inverses.items())
    return [step.replace(source_info=near.source_info) for step in steps], new


def _transposed_variables(
    near: Any, values: Sequence[Any], orders: Mapping[int, Order]
) -> list[Any]:
    evaluate = jax.lax.transpose_p.abstract_eval
    with near.ctx.manager:
        return [
            Var(evaluate(value.aval, permutation=orders[place])[0]) if place in orders else value
            for place, value in enumerate(values)
        ]


def _transpose(near: Any, source: Any, target: Any, order: Order) -> Any:
    fields = {"primitive": jax.lax.transpose_p, "params": {"permutation": order}, "effects": set()}
    return _tagged(near.replace(invars=[source], outvars=[target], **fields), _TRANSPOSE_TAG)


def _tagged(equation: Any, tag: str) -> Any:
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(tag)))


def _shifted(orders: Mapping[int, Order], by: int) -> dict[int, Order]:
    return {place + by: order for place, order in orders.items()}


def _replaced(
    closed: Any,
    replace_site: Callable[[int, Any], list[Any]],
    replace_loop: Callable[[range, Any], list[Any]],
) -> Any:
    """Replaces each site, and then each loop around it. Calls and derivative rules stay."""
    count = 0

    def visit(value: Any) -> Any:
        if isinstance(value, Jaxpr):  # First: later versions of JAX make the two classes one.
            equations = [new for equation in value.eqns for new in visit_equation(equation)]
            return value if _same(equations, value.eqns) else value.replace(eqns=equations)
        if isinstance(value, ClosedJaxpr):
            inner = visit(value.jaxpr)
            return value if inner is value.jaxpr else value.replace(jaxpr=inner)
        if type(value) is tuple:
            items = tuple(map(visit, value))
            return value if _same(items, value) else items
        return value

    def visit_equation(equation: Any) -> list[Any]:
        nonlocal count
        name, first = equation.primitive.name, count
        if name in _CONFIGURABLE:
            count += 1
            return replace_site(first, equation)
        if name == "pallas_call":  # XLA does not lay out a kernel's inside.
            return [equation]
        params = {key: visit(value) for key, value in equation.params.items()}
        if not _same([*params.values()], [*equation.params.values()]):
            equation = equation.replace(params=params)
        return replace_loop(range(first, count), equation) if name in _LOOPS else [equation]

    return visit(closed)


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))
