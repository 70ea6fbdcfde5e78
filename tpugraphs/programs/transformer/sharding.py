"""The sharding constraints of the forward pass, from which XLA's partitioner derives collectives.

They follow Megatron-LM's tensor and sequence parallelism. Between blocks, each token lies on one
device. Within a block, the tensor axes split the features, and all their devices see all tokens.
"""

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec as P

from tpugraphs.programs.transformer.dimensions import Weight
from tpugraphs.programs.transformer.setup import Axes, Setup


def constrained(setup: Setup, array: Array, spec: P) -> Array:
    """Returns the array, which the mesh must split as `spec` says."""
    return jax.lax.with_sharding_constraint(array, NamedSharding(setup.mesh, spec))


def gathered(setup: Setup, stored: Array, weight: Weight, spec: P) -> Array:
    """Gathers the parts of a stored weight, until it is split only as `spec` says.

    The weight first takes the activations' type, unless it is quantised. The constraint in between
    makes each device convert its part before the all-gather, which then moves fewer bytes.
    """
    is_quantised = stored.dtype.itemsize == 1
    converted = stored if is_quantised else stored.astype(setup.dtype)
    in_parts = constrained(setup, converted, setup.stored(weight))
    return constrained(setup, in_parts, spec)


def split_by_token(setup: Setup, activations: Array) -> Array:
    """Splits `[batch, length, ...]` as between blocks, where no token's features are divided."""
    return constrained(setup, activations, P(setup.batch_axes, setup.length_axes))


def split_for_matmul(setup: Setup, activations: Array) -> Array:
    """Splits `[batch, length, ...]` as it enters a matmul whose weights the tensor axes split."""
    return constrained(setup, activations, P(setup.batch_axes, setup.context_axes))


def split_by_feature(setup: Setup, activations: Array) -> Array:
    """Splits `[batch, length, features]` as it leaves a matmul whose weights are split."""
    return _split_features(setup, activations, setup.tensor_axes)


def split_by_head(setup: Setup, activations: Array) -> Array:
    """Splits `[batch, length, heads, depth]`, or `[batch, length, heads * depth]`, by heads."""
    return _split_features(setup, activations, setup.head_axes)


def _split_features(setup: Setup, activations: Array, axes: Axes) -> Array:
    feature_axes = setup.dividing(activations.shape[2], axes)
    return constrained(setup, activations, P(setup.batch_axes, setup.context_axes, feature_axes))
