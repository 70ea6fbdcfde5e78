"""What all the models have in common: their settings, and what a step needs to know of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

Batch = Mapping[str, Array]
Shapes = dict[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True)
class Settings:
    """How a model is run, as opposed to what it computes.

    Attributes:
        dtype: the type of its activations.
        weight_dtype: the type in which its weights are stored.
        is_training: whether it drops out, and takes its batch norm's statistics from the batch.
        dropout: the rate of dropout in training, for the models that have any.
        multiplies_in_fp8: whether the dense layers of its blocks multiply in 8-bit floats.
        flash_from: attention over at least so many keys is flash attention. None means never.
        remat: what the backward pass computes again of each block: "none", "full", or
            "elementwise" for all but its dense layers.
        is_scanned: whether repeated blocks are one `scan`, and not a Python loop.
        mesh: the mesh of a step that is written for global arrays, and otherwise None.
        batch_axes: the axes of that mesh which split the batch.
        length_axis: the axis of that mesh which splits each sequence, if any.
    """

    dtype: Any = jnp.float32
    weight_dtype: Any = jnp.float32
    is_training: bool = False
    dropout: float = 0
    multiplies_in_fp8: bool = False
    flash_from: int | None = None
    remat: str = "none"
    is_scanned: bool = False
    mesh: Mesh | None = None
    batch_axes: tuple[str, ...] = ()
    length_axis: str | None = None

    @property
    def types(self) -> dict[str, Any]:
        """The two types, as Flax's layers take them."""
        return {"dtype": self.dtype, "param_dtype": self.weight_dtype}

    def dropped(self, inputs: Array, shared_axes: tuple[int, ...] = ()) -> Array:
        """Applies dropout, with one mask for all positions along the `shared_axes`."""
        return nn.Dropout(self.dropout, shared_axes, deterministic=not self.is_training)(inputs)

    def dense(self, features: int | tuple[int, ...], name: str, **options: Any) -> nn.Module:
        """Returns a dense layer of a block."""
        product = nn.fp8_ops.Fp8DirectDotGeneralOp if self.multiplies_in_fp8 else None
        return nn.DenseGeneral(
            features, name=name, dot_general_cls=product, **self.types, **options
        )

    def pinned(self, tokens: Array) -> Array:
        """Keeps `[batch, length, ...]` activations split as the inputs are."""
        if self.mesh is None:
            return tokens
        sharding = NamedSharding(self.mesh, P(self.batch_axes, self.length_axis))
        return jax.lax.with_sharding_constraint(tokens, sharding)


class Model(nn.Module):
    """A network that is called on a batch, and that knows its inputs and its loss."""

    settings: Settings

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        """Returns the arrays of a batch of so many examples, with any labels."""
        raise NotImplementedError

    @nn.nowrap
    def loss(self, outputs: Array, batch: Batch) -> Array:
        """Returns the mean loss, which by default is the cross-entropy with the labels."""
        logits = outputs.astype(jnp.float32)
        labels = jax.nn.one_hot(batch["labels"], logits.shape[-1])
        return optax.softmax_cross_entropy(logits, labels).mean()

    @nn.nowrap
    def trains(self, path: str) -> bool:
        """Says whether the weight with this path is trained. By default all are."""
        return True


def squared_error(outputs: Array, targets: Array) -> Array:
    """Returns the mean squared error, in float32."""
    return jnp.square(outputs.astype(jnp.float32) - targets).mean()


def rematerialised(block: type[nn.Module], settings: Settings) -> type[nn.Module]:
    """Returns the block's class, with the recomputation that the settings ask for."""
    if settings.remat == "none":
        return block
    keeps_dense_layers = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    policy = keeps_dense_layers if settings.remat == "elementwise" else None
    return nn.remat(block, policy=policy, prevent_cse=not settings.is_scanned)


def repeated(
    block: type[nn.Module], count: int, settings: Settings, *fields: Any, name: str = "layers"
) -> Callable[..., Any]:
    """Returns a function that passes its first argument through so many blocks, one after another.

    Args:
        block: the class of each block, whose first field is its settings.
        count: the number of blocks.
        settings: they say whether the blocks are scanned and rematerialised.
        *fields: the blocks' further fields.
        name: the start of the blocks' names.
    """
    block = rematerialised(block, settings)

    def unrolled(carry: Any, *shared: Any) -> Any:
        jitted = nn.jit(block)  # The program is the same, but the block is traced only once.
        for number in range(count):
            carry = jitted(settings, *fields, name=f"{name}_{number}")(carry, *shared)
        return carry

    def scanned(carry: Any, *shared: Any) -> Any:
        scan = nn.scan(
            lambda layer, carry: (layer(carry, *shared), None),
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            length=count,
        )
        carry, _ = scan(block(settings, *fields, name=f"stacked_{name}"), carry)
        return carry

    return scanned if settings.is_scanned else unrolled
