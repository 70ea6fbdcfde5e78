"""Finds the part of a program that is cheap to run on a CPU, and that needs no made-up value."""

from collections.abc import Collection, Sequence
from typing import Any

from jax._src import state
from jax.extend import core

from tpugraphs.xla.internals import hollow
from tpugraphs.xla.internals.gradients import belongs_to_gradient, inner_jaxprs

# These need the real device, or would hand values to the script's own Python.
_NEVER_RUN = ("pallas", "callback", "ffi_call", "dot_product_attention", "custom_partitioning")
_MOST_ELEMENTS_COMPUTED = 1 << 26  # An equation that computes more, in a loop, takes too long.


def runnable_equations(
    jaxpr: Any, made_up_arguments: Collection[int], devices: int
) -> tuple[list[core.JaxprEqn], list[bool]]:
    """Returns a closed jaxpr's equations that can run, and whether they give each of its results.

    Args:
        jaxpr: the program.
        made_up_arguments: the numbers of the arguments whose values are not true.
        devices: how many devices the program runs on.
    """
    unknown = {jaxpr.jaxpr.invars[number] for number in made_up_arguments}

    def is_known(atom: Any) -> bool:
        return isinstance(atom, core.Literal) or atom not in unknown

    equations = []
    for equation in jaxpr.eqns:
        has_operands = all(map(is_known, equation.invars))
        if has_operands and _elements_computed(equation, devices) <= _MOST_ELEMENTS_COMPUTED:
            equations.append(equation)
            continue
        unknown.update(equation.outvars)
        # The equation may have written to a mutable array.
        unknown.update(atom for atom in equation.invars if isinstance(atom.aval, state.AbstractRef))
    are_true = [is_known(atom) and _is_small(atom, devices) for atom in jaxpr.jaxpr.outvars]
    return equations, are_true


def part_of(jaxpr: Any, equations: Sequence[core.JaxprEqn], results: Sequence[int]) -> Any:
    """Returns a closed jaxpr with the same arguments, and only these equations and results."""
    inner = jaxpr.jaxpr
    part = inner.replace(
        eqns=list(equations),
        outvars=[inner.outvars[number] for number in results],
        effects=core.no_effects,
        debug_info=inner.debug_info.with_unknown_names(),
    )
    return core.ClosedJaxpr(part, jaxpr.consts)


def _elements_computed(equation: core.JaxprEqn, devices: int) -> float:
    """Counts the elements that an equation makes. One that must not run makes infinitely many."""
    has_outside_effect = any(not isinstance(effect, state.RefEffect) for effect in equation.effects)
    must_not_run = (
        has_outside_effect
        or belongs_to_gradient(equation)
        or any(name in equation.primitive.name for name in _NEVER_RUN)
        or not all(_is_small(atom, devices) for atom in [*equation.invars, *equation.outvars])
    )
    if must_not_run:
        return float("inf")
    in_one_round = sum(
        _elements_computed(inner_equation, devices)
        for inner in inner_jaxprs(equation)
        for inner_equation in inner.eqns
    )
    rounds = equation.params["length"] if equation.primitive.name == "scan" else 1
    return max(1, rounds) * in_one_round + sum(_size(result) for result in equation.outvars)


def _is_small(atom: Any, devices: int) -> bool:
    return hollow.is_small(_size(atom), devices)


def _size(atom: Any) -> int:
    return getattr(atom.aval, "size", 0)
