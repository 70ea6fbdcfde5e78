"""Checks that a variant of a program (a candidate) gives the same outputs as the original program.

Floats cannot be expected to match exactly. To learn how far they may differ, we run *probes*: runs
of the original on inputs that are changed by about as much as rounding would change them. A
*narrow* type is a float type of fewer than 32 bits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpugraphs.base.arrays import AnyArray
from tpugraphs.measuring.runnable import Fill, on_host

# These are relative tolerances, by the bytes of a float, or of one part of a complex number.
# Another layout adds numbers in another order, so they lie well above the error of one rounding.
_TOLERANCES = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-9}
_PROBES = 3  # This is the number of probes.
_PROBE_MARGIN = 8  # An output may differ by this many times the most that a probe changed it.
# If the function multiplies in 16 bits, a probe changes wider inputs by multiples of this relative
# step. It is large enough that some of them round to a different 16-bit value.
_HALF_PRECISION_STEP = 2**-12
_STRAY_SHARE = 0.01  # With inputs of both signs, this share of an output's entries may be wrong.
_NUDGED_SHARE = 0.1  # In an array of a narrow type, a probe may change this share of the entries.


class OutputCheck:
    """Compares outputs with the original's, array by array.

    A float entry may differ by `tolerance * (its magnitude + the array's mean magnitude)`, where
    the tolerance depends on the dtype. That is too strict for outputs that magnify rounding errors.
    For example, Adam divides a gradient by its own magnitude, so a gradient that is only rounding
    error gives an update of full size. Each output may therefore also differ by a multiple of the
    most that a probe changed it. Integer and boolean outputs get no tolerance.
    """

    def __init__(
        self,
        original: Callable[..., Sequence[Any]],
        arrays: Sequence[Any],
        half_precision: bool = False,
        fill: Fill = "positive",
    ) -> None:
        """Runs the original, to learn its outputs and how much rounding moves them.

        Args:
            original: takes the arrays, and returns a flat list of outputs.
            arrays: the inputs that every candidate is run on.
            half_precision: whether the function multiplies in 16 bits, so that even a float32
                output is only that exact.
            fill: which random numbers the arrays hold: "positive", "signed" or "large". The last
                two have both signs. Such inputs cancel in sums, and can land where a ReLU or a
                maximum switches sides. So with them, probes also change inputs of narrow types, and
                a small share of any output's entries may be wrong. With "large", an entry is also
                ignored if it is infinite or NaN in either output.
        """
        has_both_signs = fill != "positive"
        self._half_precision = half_precision
        self._may_overflow = fill == "large"
        self._stray_share = _STRAY_SHARE if has_both_signs else 0
        self._expected = [on_host(output) for output in original(*arrays)]
        self._slack = [0.0] * len(self._expected)  # Each output may differ by this much more.
        rng = np.random.default_rng(0)
        for _ in range(_PROBES):
            outputs = original(
                *(_nudged(array, half_precision, has_both_signs, rng) for array in arrays)
            )
            self._widen_slack(outputs)

    def fault(self, outputs: Sequence[Any]) -> str | None:
        """Returns what is wrong with these outputs, or None if they match the original's."""
        for number, (output, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            actual = on_host(output)
            if actual.shape != expected.shape or actual.dtype != expected.dtype:
                return f"output {number} has another shape or type"
            is_wrong = actual != expected
            if _is_float(expected):
                is_wrong &= ~self._is_tolerated(actual, expected, self._slack[number])
            if is_wrong.sum() > self._stray_share * is_wrong.size:
                return f"output {number} differs from the original's in {is_wrong.sum()} entries"
        return None

    def _widen_slack(self, probed_outputs: Sequence[Any]) -> None:
        for number, (output, expected) in enumerate(
            zip(probed_outputs, self._expected, strict=True)
        ):
            if _is_float(expected):
                moved = _finite(_distance(on_host(output), expected)).max(initial=0)
                self._slack[number] = max(self._slack[number], _PROBE_MARGIN * float(moved))

    def _is_tolerated(self, actual: AnyArray, expected: AnyArray, slack: float) -> AnyArray:
        """Says for each entry of a float output whether it may differ as it does."""
        sizes = np.abs(_widened(expected))
        is_finite = np.isfinite(sizes)
        typical_size = _finite(sizes).mean() if is_finite.any() else 0
        tolerance = _tolerance(expected, self._half_precision)
        allowed = tolerance * (sizes + typical_size) + slack
        is_close = is_finite & (_distance(actual, expected) <= allowed)
        are_both_nan = np.isnan(actual) & np.isnan(expected)
        if self._may_overflow:
            has_overflowed = ~(is_finite & np.isfinite(_widened(actual)))
            return is_close | are_both_nan | has_overflowed
        return is_close | are_both_nan


def _tolerance(array: AnyArray, half_precision: bool) -> float:
    real_bytes = max(jnp.finfo(array.dtype).bits // 8, 1)
    # Accelerators multiply float32 in 16 or 19 bits by default.
    if half_precision or (real_bytes == 4 and jax.default_backend() != "cpu"):
        real_bytes = min(real_bytes, 2)
    return _TOLERANCES[real_bytes]


def _nudged(
    array: jax.Array, half_precision: bool, nudge_narrow_types: bool, rng: np.random.Generator
) -> jax.Array:
    """Returns an input for a probe, with its floats changed by about the error of rounding.

    An array of any other type is returned as it is.
    """
    if not _is_float(array):
        return array
    float_info = jnp.finfo(array.dtype)
    is_narrow = float_info.bits < 32
    if is_narrow and not nudge_narrow_types:
        return array

    values = _widened(np.asarray(array))
    step = float(float_info.eps)
    if is_narrow:  # Even the smallest change is large in such a type, so few entries get one.
        steps = rng.integers(-1, 2, values.shape)
        is_picked = rng.random(values.shape) < _NUDGED_SHARE
        steps = np.where(is_picked, steps, 0)
    else:
        steps = rng.integers(-2, 3, values.shape)
        if half_precision:
            step = _HALF_PRECISION_STEP
    # Floats with whole values are left alone. They may be masks, labels or counts, for which even
    # a tiny change can alter the result completely.
    is_whole = values == np.round(values)
    moved = np.where(is_whole, values, values * (1 + step * steps))
    return jax.device_put(moved.astype(array.dtype), array.sharding)


def _is_float(array: AnyArray | jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _widened(array: AnyArray) -> AnyArray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _distance(actual: AnyArray, expected: AnyArray) -> AnyArray:
    with np.errstate(invalid="ignore"):
        return np.abs(_widened(actual) - _widened(expected))


def _finite(values: AnyArray) -> AnyArray:
    return np.asarray(values)[np.isfinite(values)]
