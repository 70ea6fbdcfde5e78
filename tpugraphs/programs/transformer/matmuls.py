"""Products with weights, which may be quantised.

For a product in a narrow type (int8 or fp8), each operand is scaled to fill that type, forwards and
backwards. That is dynamic absmax quantisation, with one scale for a whole array.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpugraphs.programs.transformer.setup import TYPES
from tpugraphs.xla.internals.absent import traced_platform

# Arrays by name. A matrix may be a `GroupQuantised`, and a whole model has a list under "layers".
Weights = Mapping[str, Any]
# The left operand, the right operand, and the sizes of the groups of rows, if there are groups.
_Operands = tuple[Array, Array, Array | None]

_LEAST_MAGNITUDE = 1e-20  # This keeps the scale of an array of zeros from being zero.


class GroupQuantised(NamedTuple):
    """A 4-bit matrix, as two arrays or as their shapes.

    Attributes:
        values: the 4-bit integers. Along one axis they form groups, each of which shares a scale.
        scales: has the shape of `values`, but one entry for each group along that axis.
    """

    values: Any
    scales: Any


class Adapted(NamedTuple):
    """A frozen matrix with a low-rank adapter.

    Attributes:
        frozen: the matrix, which may be quantised.
        narrowing: has the matrix's axes of inputs, and then one of the rank.
        widening: has an axis of the rank, and then the matrix's axes of outputs.
    """

    frozen: Array | GroupQuantised
    narrowing: Array
    widening: Array


class _GroupedAxes(NamedTuple):
    """The axes of a grouped matmul, whose left operand has its rows sorted by expert."""

    left_contracted: int
    right_contracted: int
    right_experts: tuple[int, ...]


# In these formulas, `t` is the token, `e` the expert, `i` the input and `o` the output feature.
_GROUPED_AXES = {
    "ti,eio->to": _GroupedAxes(1, 1, (0,)),  # The forward pass.
    "to,eio->ti": _GroupedAxes(1, 2, (0,)),  # The gradient of the rows.
    "ti,to->eio": _GroupedAxes(0, 0, ()),  # The gradient of the weights.
}


def dequantised(weights: Array | GroupQuantised, dtype: DTypeLike) -> Array:
    """Returns the weights as a plain array of this type."""
    if not isinstance(weights, GroupQuantised):
        return weights.astype(dtype)
    values, scales = weights
    shorter_axes = [axis for axis in range(values.ndim) if scales.shape[axis] != values.shape[axis]]
    group_axis = shorter_axes[0] if shorter_axes else 0  # If each group has one value, any will do.
    member_axis = group_axis + 1  # This new axis runs over the values within a group.
    grouped = values.reshape(*scales.shape[:member_axis], -1, *scales.shape[member_axis:])
    scaled = grouped.astype(dtype) * jnp.expand_dims(scales.astype(dtype), member_axis)
    return scaled.reshape(values.shape)


def product(
    formula: str,
    inputs: Array,
    weights: Array | GroupQuantised | Adapted,
    matmuls: str,
    sizes: Array | None = None,
) -> Array:
    """Multiplies activations by weights.

    Args:
        formula: the product, as for `jnp.einsum`.
        inputs: the left operand.
        weights: the right operand, in the type in which it is stored.
        matmuls: the name of the type in which to multiply.
        sizes: `[experts]`, which makes this a grouped matmul. The rows of `inputs` are then sorted
            by expert, and this says how many belong to each.
    """
    if isinstance(weights, Adapted):
        return product(formula, inputs, weights.frozen, matmuls) + _change(formula, inputs, weights)
    if isinstance(weights, GroupQuantised):
        weights = dequantised(weights, inputs.dtype)
    if is_narrow(matmuls):
        return _quantised_product(formula, TYPES[matmuls], inputs, weights, sizes)
    return _multiply(formula, inputs, weights.astype(inputs.dtype), sizes)


def is_narrow(matmuls: str) -> bool:
    """Says whether the type of this name is so narrow that a product's operands must be scaled."""
    return jnp.dtype(TYPES[matmuls]).itemsize == 1


def _change(formula: str, inputs: Array, weights: Adapted) -> Array:
    """Returns what an adapter adds to a product. In its formulas, `z` is the rank."""
    operand_axes, result_axes = formula.split("->")
    left_axes, right_axes = operand_axes.split(",")
    input_axes = right_axes[: weights.narrowing.ndim - 1]
    token_axes = left_axes.removesuffix(input_axes)
    output_axes = right_axes.removeprefix(input_axes)
    narrowed = jnp.einsum(f"{left_axes},{input_axes}z->{token_axes}z", inputs, weights.narrowing)
    return jnp.einsum(f"{token_axes}z,z{output_axes}->{result_axes}", narrowed, weights.widening)


def _multiply(
    formula: str,
    left: Array,
    right: Array,
    sizes: Array | None,
    result_dtype: DTypeLike | None = None,
) -> Array:
    """Multiplies two arrays of one type, by a grouped matmul if there are `sizes`."""
    if sizes is None:
        return jnp.einsum(formula, left, right, preferred_element_type=result_dtype or left.dtype)
    axes = _GROUPED_AXES[formula]
    contracted_axes = ([axes.left_contracted], [axes.right_contracted])
    batch_axes = ((), ())
    dimensions = jax.lax.RaggedDotDimensionNumbers(
        dot_dimension_numbers=(contracted_axes, batch_axes),
        lhs_ragged_dimensions=[0],
        rhs_group_dimensions=axes.right_experts,
    )
    return jax.lax.ragged_dot_general(
        left, right, sizes, dimensions, preferred_element_type=result_dtype
    )


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _quantised_product(
    formula: str, dtype: DTypeLike, left: Array, right: Array, sizes: Array | None
) -> Array:
    """Multiplies in a narrow type, and returns bfloat16. Its gradients are such products too."""
    narrow_left, left_scale = _quantise(left, dtype)
    narrow_right, right_scale = _quantise(right, dtype)
    # A TPU rounds integer sums as it stores them, which halves the bytes that devices exchange.
    keeps_integers = dtype == jnp.int8 and (traced_platform() != "tpu" or sizes is not None)
    result_dtype = jnp.int32 if keeps_integers else jnp.bfloat16
    result = _multiply(formula, narrow_left, narrow_right, sizes, result_dtype)
    return result.astype(jnp.bfloat16) * (left_scale * right_scale)


def _quantised_product_forward(
    formula: str, dtype: DTypeLike, left: Array, right: Array, sizes: Array | None
) -> tuple[Array, _Operands]:
    return _quantised_product(formula, dtype, left, right, sizes), (left, right, sizes)


def _quantised_product_backward(
    formula: str, dtype: DTypeLike, operands: _Operands, cotangent: Array
) -> tuple[Array, Array | None, None]:
    left, right, sizes = operands
    operand_axes, result_axes = formula.split("->")
    left_axes, right_axes = operand_axes.split(",")
    left_formula = f"{result_axes},{right_axes}->{left_axes}"
    right_formula = f"{left_axes},{result_axes}->{right_axes}"
    left_gradient = _quantised_product(left_formula, dtype, cotangent, right, sizes)
    if right.dtype == dtype:  # Weights that are stored narrow are frozen.
        return left_gradient, None, None
    right_gradient = _quantised_product(right_formula, dtype, left, cotangent, sizes)
    return left_gradient, right_gradient, None


_quantised_product.defvjp(_quantised_product_forward, _quantised_product_backward)


def _quantise(array: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns the array in a narrow type, and the scale that brings back its values."""
    if array.dtype == dtype:
        return array, jnp.bfloat16(1)
    is_integer = dtype == jnp.int8
    largest = float(jnp.iinfo(dtype).max if is_integer else jnp.finfo(dtype).max)
    array = array.astype(jnp.bfloat16)
    scale = jnp.maximum(jnp.abs(array).max(), _LEAST_MAGNITUDE) / largest
    scaled = jnp.clip(array / scale, -largest, largest)
    if is_integer:
        scaled = jnp.round(scaled)
    return scaled.astype(dtype), scale
