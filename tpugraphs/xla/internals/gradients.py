"""Reads from a jaxpr whether it takes a gradient, and whether it also applies that gradient.

JAX marks an equation's name stack with `jvp` if it belongs to the forward pass of a gradient, and
with `transpose` as well if it belongs to the backward pass.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax._src import source_info_util
from jax.extend import core


class Gradient(NamedTuple):
    """What a program does with the gradient that it takes.

    Attributes:
        weights: the numbers of the arguments that are arrays of floats, and that the forward pass
            reads. A batch of floats is among them, but an optimiser's state is not.
        result_shapes: the shapes of the results that depend on the backward pass.
        is_applied: whether the program adds something that depends on the gradient to a weight.
    """

    weights: frozenset[int]
    result_shapes: frozenset[tuple[int, ...]]
    is_applied: bool


class _Ancestry(NamedTuple):
    """What a value was computed from. `arguments` is emptied where a gradient's pass reads it."""

    arguments: frozenset[int] = frozenset()
    has_forward: bool = False
    has_backward: bool = False


_CONSTANT = _Ancestry()


def gradient_in(jaxpr: Any) -> Gradient | None:
    """Returns what a closed jaxpr does with its gradient, or None if it takes none."""
    walk = _Walk()
    arguments = [
        _Ancestry(frozenset([number])) if _is_array_of_floats(aval) else _CONSTANT
        for number, aval in enumerate(jaxpr.in_avals)
    ]
    results = walk.through(jaxpr, arguments)
    if not walk.has_backward:
        return None
    result_shapes = frozenset(
        aval.shape
        for aval, ancestry in zip(jaxpr.out_avals, results, strict=True)
        if ancestry.has_backward
    )
    return Gradient(frozenset(walk.weights), result_shapes, walk.is_applied)


def is_in_backward_pass() -> bool:
    """Says whether this thread is running a backward pass op by op, outside any `jit`."""
    return "transpose" in _transforms(source_info_util.current_name_stack())


def belongs_to_gradient(equation: core.JaxprEqn) -> bool:
    """Says whether an equation is a part of a gradient's forward or backward pass."""
    return "jvp" in _transforms(equation.source_info.name_stack)


def inner_jaxprs(equation: core.JaxprEqn) -> Iterator[Any]:
    """Yields the jaxprs that an equation calls, as those of a loop or of a nested `jit`."""
    return core.jaxprs_in_params(equation.params)


class _Walk:
    """Follows the arguments of a program forwards, into every jaxpr that it calls."""

    def __init__(self) -> None:
        self.weights: set[int] = set()
        self.has_backward = False
        self.is_applied = False

    def through(self, jaxpr: Any, arguments: Sequence[_Ancestry]) -> list[_Ancestry]:
        """Returns the ancestry of each of a jaxpr's results, from that of its arguments."""
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        # An operand that picks a branch comes first, and is not passed on.
        known = dict(zip(reversed(jaxpr.invars), reversed(arguments), strict=False))

        def ancestry_of(atom: Any) -> _Ancestry:
            return _CONSTANT if isinstance(atom, core.Literal) else known.get(atom, _CONSTANT)

        for equation in jaxpr.eqns:
            operands = [ancestry_of(atom) for atom in equation.invars]
            known.update(zip(equation.outvars, self._results(equation, operands), strict=True))
        return [ancestry_of(atom) for atom in jaxpr.outvars]

    def _results(self, equation: core.JaxprEqn, operands: list[_Ancestry]) -> list[_Ancestry]:
        count = len(equation.outvars)
        if belongs_to_gradient(equation):
            merged = _merged(operands)
            is_backward = "transpose" in _transforms(equation.source_info.name_stack)
            self.has_backward |= is_backward
            self.weights |= merged.arguments
            return [_Ancestry(frozenset(), True, is_backward or merged.has_backward)] * count

        if equation.primitive.name in ("add", "sub"):
            self.is_applied |= self._is_update(*operands) or self._is_update(*operands[::-1])
        branches = [self.through(inner, operands) for inner in inner_jaxprs(equation)]
        branches = [results for results in branches if len(results) == count]
        if branches:
            return [_merged(results) for results in zip(*branches, strict=True)]
        return [_merged(operands)] * count

    def _is_update(self, weight: _Ancestry, change: _Ancestry) -> bool:
        is_weight = not weight.has_forward and not weight.arguments.isdisjoint(self.weights)
        return is_weight and change.has_backward


def _merged(ancestries: Sequence[_Ancestry]) -> _Ancestry:
    has_forward = any(ancestry.has_forward for ancestry in ancestries)
    has_backward = any(ancestry.has_backward for ancestry in ancestries)
    arguments = frozenset[int]().union(*(ancestry.arguments for ancestry in ancestries))
    return _Ancestry(arguments, has_forward, has_backward)


def _transforms(name_stack: Any) -> list[str]:
    entries = name_stack.stack
    return [entry.name for entry in entries if isinstance(entry, source_info_util.Transform)]


def _is_array_of_floats(aval: Any) -> bool:
    return bool(getattr(aval, "shape", ())) and jnp.issubdtype(aval.dtype, jnp.inexact)
