"""Other ways to write a convolution or dot, which give the same result.

A rewrite transposes the operands, computes with their axes in that order, and transposes the result
back. The compiler cancels the transposes that meet.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from jax import lax

Order = tuple[int, ...]  # A tensor's axes from major to minor, as `transpose` takes them.


class Rewrite(NamedTuple):
    output: Order
    left: Order
    right: Order


# Those most likely to pay, each of which a search tries first at every operation at once.
FIRST_TRIED = ("channels last", "operands swapped", "channels first", "rows by columns")


def rewrites_of(equation: Any, *, in_loop: bool) -> dict[str, Rewrite]:
    """By name. In a loop even the present orders count, which moves the user's transposes out."""
    if equation.params.get("out_sharding") or equation.primitive.name == "reshape":
        return {}
    numbers = equation.params["dimension_numbers"]
    ranks = [len(each.aval.shape) for each in (*equation.outvars, *equation.invars)]
    present = Rewrite(*(tuple(range(rank)) for rank in ranks))
    is_dot = equation.primitive.name == "dot_general"
    found = _of_dot(numbers, present) if is_dot else _of_convolution(numbers)
    names: dict[Rewrite, str] = {}
    for name, rewrite in found.items():
        if in_loop or rewrite != present:
            names.setdefault(rewrite, name)
    return {name: rewrite for rewrite, name in names.items()}


def parameters_of(equation: Any, rewrite: Rewrite) -> tuple[dict[str, Any], bool]:
    """The equation's parameters for operands in these orders, and whether these are swapped."""
    params, numbers = equation.params, equation.params["dimension_numbers"]
    if equation.primitive.name != "dot_general":
        moved = map(_places, numbers, (rewrite.left, rewrite.right, rewrite.output))
        return params | {"dimension_numbers": lax.ConvDimensionNumbers(*moved)}, False
    is_swapped = rewrite.output != tuple(sorted(rewrite.output))
    step = -1 if is_swapped else 1
    numbers = tuple(tuple(map(_places, pair, rewrite[1:]))[::step] for pair in numbers)
    precision = params["precision"]
    precision = precision[::step] if isinstance(precision, tuple) else precision
    return params | {"dimension_numbers": numbers, "precision": precision}, is_swapped


def _of_convolution(numbers: Any) -> dict[str, Rewrite]:
    """Each of JAX's specs lists the batch, or a filter's outputs, then the features, then space."""
    image, kernel, output = map(tuple, numbers)

    def last(spec: Order) -> Order:
        return (spec[0], *spec[2:], spec[1])

    return {
        "channels last": Rewrite(last(output), last(image), (*kernel[2:], kernel[1], kernel[0])),
        "channels first": Rewrite(output, image, kernel),
    }


def _of_dot(numbers: Any, present: Rewrite) -> dict[str, Rewrite]:
    contracted, batch = numbers
    free = [
        [axis for axis in axes if axis not in (*contracted[side], *batch[side])]
        for side, axes in enumerate(present[1:])
    ]
    # The output has the batch axes, then the free ones of the first operand, then the second's.
    first, second = len(batch[0]), len(batch[0]) + len(free[0])
    swapped = (*range(first), *present.output[second:], *range(first, second))
    rows = [(*batch[side], *free[side], *contracted[side]) for side in (0, 1)]
    columns = [(*batch[side], *contracted[side], *free[side]) for side in (0, 1)]
    found = {"operands swapped": present._replace(output=swapped)} if all(free) else {}
    lines = {"rows": rows, "columns": columns}
    for (one, firsts), (other, seconds) in product(lines.items(), reversed(lines.items())):
        found[f"{one} by {other}"] = Rewrite(present.output, firsts[0], seconds[1])
        if all(free):
            found[f"{one} by {other}, swapped"] = Rewrite(swapped, seconds[0], firsts[1])
    return found


def _places(axes: Sequence[int], order: Order) -> Order:
    return tuple(order.index(axis) for axis in axes)
