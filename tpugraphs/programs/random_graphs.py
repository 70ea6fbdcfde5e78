"""Draws random graphs of ops to profile.

They make the compiler produce fusions that the model-like programs of `families.py` would not. A
graph is a chain of *steps*, each of which is one operation on the previous result. Each function in
`_STEPS` draws one step, given `dims`, the shape of the array that the step is applied to.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tpugraphs.programs.draws import BINARY, REDUCTIONS, UNARY, Dims, Draft, Draws, channels_last

# A function of an array, and its further arguments. Each of those is either an array, or a shape
# that is to be filled with random floats.
Step = tuple[Callable[..., Array], list[Any]]

_FEWEST_ELEMENTS = 2000  # A chain ends once its array is smaller than this.
_MOST_GROWTH = 3  # No array has over this many times the elements of the first.
_MOST_MULTIPLY_ADDS = 2e9  # This limits the time of one matmul or convolution.
_MOST_MATRIX_ELEMENTS = 2**22  # This limits the memory of one matrix of weights.
_MOST_SORTED_ELEMENTS = 2e5  # Sorting more would take seconds.


class _Link(NamedTuple):
    """A step in a chain.

    Attributes:
        function: the op.
        arguments: its further arguments, as in a `Step`.
        skip_from: the position of an earlier value that the op's result is combined with, if any.
        combine: the binary op that combines them.
    """

    function: Callable[..., Array]
    arguments: list[Any]
    skip_from: int | None
    combine: Callable[[Array, Array], Array]


def random_graph(draws: Draws) -> Draft:
    """Draws a chain of random steps, with skip connections between results of the same shape.

    It returns a function that runs the chain, and a list of its arguments, as in a `Step`.
    """
    # The input's rank is picked from this tuple, so ranks 2 and 3 are twice as likely as 1 and 4.
    input_shape = draws.dims((1, 2, 2, 3, 3, 4), most=3e6)
    links = _draw_chain(draws, input_shape)

    def run(x: Array, *arguments: Array) -> Array:
        if not links:
            return 2 * x
        values = [x]
        remaining = iter(arguments)
        for link in links:
            operands = [next(remaining) for _ in link.arguments]
            result = link.function(values[-1], *operands).astype(x.dtype)
            if link.skip_from is not None:
                result = link.combine(result, values[link.skip_from])
            values.append(result)
        return values[-1]

    further_args = [argument for link in links for argument in link.arguments]
    return run, [input_shape, *further_args]


def _draw_chain(draws: Draws, input_shape: Dims) -> list[_Link]:
    """Draws some steps, and keeps those whose result is neither a scalar, empty, nor too large."""
    shapes = [input_shape]
    links = []
    for _ in range(draws.pick(1, 2, 3, 4, 6)):
        draw_step = draws.pick(*_STEPS)
        function, further_args = draw_step(draws, shapes[-1])
        abstract_args = [_abstract(argument) for argument in (shapes[-1], *further_args)]
        shape = jax.eval_shape(function, *abstract_args).shape
        if shape and 0 < prod(shape) <= _MOST_GROWTH * prod(input_shape):
            skip_from = None
            if shape in shapes and draws.pick(False, False, True):
                skip_from = shapes.index(shape)
            links.append(_Link(function, further_args, skip_from, draws.pick(*BINARY)))
            shapes.append(shape)
        if prod(shapes[-1]) < _FEWEST_ELEMENTS:
            break
    return links


def _abstract(argument: Any) -> Any:
    """Turns a shape into an abstract float32 array, and returns a real array unchanged."""
    return jax.ShapeDtypeStruct(argument, "float32") if type(argument) is tuple else argument


def _axis(draws: Draws, dims: Dims) -> int:
    """Draws an axis, of which the last is twice as likely as any other."""
    return draws.pick(len(dims) - 1, *range(len(dims)))


def _unary(draws: Draws, dims: Dims) -> Step:
    function = draws.pick(
        *UNARY,
        jnp.floor,
        lambda x: jnp.log1p(abs(x)),
        lambda x: jnp.where(x > 0, x, jnp.expm1(x)),
        lambda x: lax.rsqrt(abs(x) + 1),
    )
    return function, []


def _binary(draws: Draws, dims: Dims) -> Step:
    """Draws an elementwise op whose other operand is broadcast along some axes."""
    function = draws.pick(*BINARY)
    other_shape = tuple(draws.pick(size, size, 1) for size in dims)
    return function, [other_shape]


def _reduce(draws: Draws, dims: Dims) -> Step:
    """Draws a reduction, or one whose result is broadcast back, as in a normalisation."""
    reduce = draws.pick(*REDUCTIONS, jnp.sum, jnp.sum)
    axis = _axis(draws, dims)
    if len(dims) > 1 and draws.pick(False, True):
        return partial(reduce, axis=axis), []
    statistic = draws.pick(jnp.mean, jnp.max, jnp.std)
    combine = draws.pick(*BINARY)
    return lambda x: combine(x, statistic(x, axis, keepdims=True)), []


def _move(draws: Draws, dims: Dims) -> Step:
    """Draws an op that mostly moves data."""
    axis = _axis(draws, dims)
    order = draws.rng.permutation(len(dims)).tolist()
    padding = [(0, 0)] * len(dims)
    padding[axis] = (1, 2)
    function = draws.pick(
        lambda x: x.transpose(order),
        lambda x: x.reshape(dims[::-1]),
        lambda x: jnp.concatenate(jnp.array_split(x, 3, axis)[::-1], axis),
        lambda x: jnp.pad(x, padding),
        lambda x: jnp.repeat(x, 2, axis),
        lambda x: jnp.diff(x, axis=axis),
        lambda x: lax.slice_in_dim(x, 0, None, 2, axis),
        lambda x: lax.dynamic_update_index_in_dim(x, x.sum(axis), 0, axis),
    )
    return function, []


def _multiply(draws: Draws, dims: Dims) -> Step:
    """Draws a batched matmul, or a contraction of any one axis with a matrix."""
    axis = _axis(draws, dims)
    widest = min(1024, _MOST_MULTIPLY_ADDS / prod(dims), _MOST_GROWTH * dims[axis])
    width = draws.size(1, max(2, widest))
    if len(dims) > 2 and draws.pick(False, True):
        return jnp.matmul, [(*dims[:-2], dims[-1], width)]
    width = max(1, min(width, _MOST_MATRIX_ELEMENTS // dims[axis]))
    return lambda x, matrix: jnp.tensordot(x, matrix, (axis, 0)), [(dims[axis], width)]


def _slide(draws: Draws, dims: Dims) -> Step:
    """Draws a convolution or a pooling over the axes between the first and the last.

    If the array has no such axes, it draws a matmul instead.
    """
    if len(dims) < 3:
        return _multiply(draws, dims)
    rank = len(dims) - 2
    channels = dims[-1]
    side = draws.pick(1, 2, 3, 5)
    stride = draws.pick(1, 1, 2)
    sides = (side,) * rank
    strides = (stride,) * rank

    is_too_costly = channels > 256 or prod(dims) * channels * side**rank > _MOST_MULTIPLY_ADDS
    if is_too_costly or draws.pick(False, False, True):
        start, combine = draws.pick((-np.inf, lax.max), (0.0, lax.add))

        def pool(x: Array) -> Array:
            return lax.reduce_window(x, start, combine, (1, *sides, 1), (1, *strides, 1), "SAME")

        return pool, []

    groups = draws.pick(1, 1, 1, channels)
    axes = channels_last(rank)

    def convolve(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x, kernel, strides, "SAME", dimension_numbers=axes, feature_group_count=groups
        )

    return convolve, [(*sides, channels // groups, channels)]


def _index(draws: Draws, dims: Dims) -> Step:
    """Draws a gather, a scatter or a mask along one axis."""
    axis = draws.pick(0, _axis(draws, dims))
    indices = draws.rng.integers(dims[axis], size=dims[axis], dtype=np.int32)
    axes_before = (slice(None),) * axis
    axes_after = range(1, len(dims) - axis)
    function = draws.pick(
        lambda x, at: jnp.take(x, at, axis),
        lambda x, at: x.at[(*axes_before, at)].add(x),
        lambda x, at: jnp.where(jnp.expand_dims(at % 2, axes_after), x, 0),
    )
    return function, [indices]


def _sort(draws: Draws, dims: Dims) -> Step:
    """Draws a sort or a top-k. For a large array, it draws a unary op."""
    if prod(dims) > _MOST_SORTED_ELEMENTS:
        return _unary(draws, dims)
    axis = _axis(draws, dims)
    function = draws.pick(
        partial(jnp.sort, axis=axis),
        lambda x: lax.top_k(x, min(4, dims[-1]))[0],
    )
    return function, []


def _loop(draws: Draws, dims: Dims) -> Step:
    """Draws a scan over the rows. For a vector, or for many rows, it draws a binary op."""
    if len(dims) < 2 or dims[0] > 128:
        return _binary(draws, dims)
    unary = draws.pick(*UNARY)
    combine = draws.pick(*BINARY)

    def step(state: Array, row: Array) -> tuple[Array, Array]:
        return jnp.tanh(combine(state, row)), unary(state)

    def scan_rows(x: Array) -> Array:
        _, outputs = lax.scan(step, x[0], x)
        return outputs

    return scan_rows, []


_COMMON_STEPS = (_unary, _binary, _reduce, _move, _multiply)  # These are twice as likely.
_STEPS = (*_COMMON_STEPS, *_COMMON_STEPS, _slide, _index, _sort, _loop)
