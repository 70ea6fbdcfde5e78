"""Divides a language model among the devices of one replica, as a serving engine does."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.base.errors import InputError
from tpugraphs.programs.transformer.dimensions import Dimensions, LayerKind, layer_kinds
from tpugraphs.programs.transformer.matmuls import GroupQuantised
from tpugraphs.programs.transformer.setup import TYPES

Shapes = dict[str, Any]  # Each value is a `ShapeDtypeStruct`, or a `GroupQuantised` of two.


@dataclass(frozen=True)
class Layout:
    """One replica of a model. Making a layout checks that its devices can divide the model.

    Attributes:
        model: the language model.
        tensor: over how many devices each matmul is split, and each expert too.
        expert: over how many further devices the experts are shared out. Outside the experts, these
            split the matmuls as `tensor` does. But a latent cache has no heads to split, so with
            latent attention they split the sequences as `data` does.
        data: how many groups of devices each attend for a part of the sequences. The experts are
            shared out over the groups too.
        weights: the type of the layers' matrices.
        matmuls: the type in which they are multiplied.
    """

    model: Dimensions
    tensor: int = 1
    expert: int = 1
    data: int = 1
    weights: str = "bfloat16"
    matmuls: str = "bfloat16"

    def __post_init__(self) -> None:
        model = self.model
        if model.heads % self.head_ways:
            raise InputError(f"{model.heads} heads cannot be split over {self.head_ways} devices.")
        if max(model.experts, 1) % self.expert_ways:
            raise InputError(
                f"{model.experts} experts cannot be shared out over {self.expert_ways} devices."
            )

    @property
    def devices(self) -> int:
        """The number of devices of the replica."""
        return self.tensor * self.expert_ways

    @property
    def expert_ways(self) -> int:
        """The number of parts into which the experts are divided."""
        return self.expert * self.data

    @property
    def head_ways(self) -> int:
        """The number of devices that split attention's heads, and the matmuls outside experts."""
        return self.tensor if self.model.kv_rank else self.tensor * self.expert

    @property
    def sequence_ways(self) -> int:
        """The number of groups of devices, each of which holds a part of the sequences."""
        return self.devices // self.head_ways

    @property
    def heads(self) -> int:
        """One device's query heads."""
        return self.model.heads // self.head_ways

    @property
    def kv_heads(self) -> int:
        """One device's key-value heads. Devices that share a head each have a copy of it."""
        return gcd(self.heads, ceil(self.model.kv_heads / self.head_ways))

    @property
    def cached_heads(self) -> int:
        """The heads in one device's cache. All of a latent cache is one head."""
        return 1 if self.model.kv_rank else self.kv_heads

    @property
    def cached_depth(self) -> int:
        """The elements cached for one token in one head: a key and a value, or a latent."""
        model = self.model
        if model.kv_rank:
            return model.kv_rank + model.rope_dim
        return model.head_dim + model.rope_dim + model.value_depth

    def cached_tokens(self, length: float) -> float:
        """Returns how many entries a sequence of this length has in all layers' caches."""
        return sum(layers * min(kind.window or length, length) for kind, layers in self._kinds)

    def scores(self, length: float) -> float:
        """Returns how many pairs of a prompt's tokens attention compares, in all layers."""
        total = 0.0
        for kind, layers in self._kinds:
            reach = min(kind.window or length, length)
            total += layers * reach * (length - reach / 2)
        return total

    @cached_property
    def weight_bytes(self) -> float:
        """The bytes of one device's weights."""
        stacks = [(1, self.outer_weights())]
        stacks += [(n, self.layer_weights(kind)) for kind, n in self._kinds]
        return sum(
            count * prod(array.shape) * jax.dtypes.itemsize_bits(array.dtype) / 8
            for count, weights in stacks
            for array in jax.tree.leaves(weights)
        )

    def outer_weights(self) -> Shapes:
        """Returns one device's part of the embedding and of the output head."""
        model = self.model
        table = ShapeDtypeStruct((ceil(model.vocab / self.head_ways), model.d_model), jnp.bfloat16)
        names = ["embedding"] if model.tied_embeddings else ["embedding", "head"]
        return dict.fromkeys(names, table) | {"norm": _vector(model.d_model)}

    def layer_weights(self, kind: LayerKind) -> Shapes:
        """Returns one device's part of a layer. Matrices that read the same input are joined."""
        model = self.model
        weights = {"attention_norm": _vector(model.d_model), "mlp_norm": _vector(model.d_model)}
        weights |= self._attention_weights()
        dense_width = model.shared_d_ff if kind.has_experts else model.dense_d_ff or model.d_ff
        if dense_width:
            weights["up"], weights["down"] = self._mlp((), ceil(dense_width / self.head_ways))
        if kind.has_experts:
            experts = (model.experts // self.expert_ways,)
            width = ceil(model.d_ff / self.tensor)
            weights["expert_up"], weights["expert_down"] = self._mlp(experts, width)
            weights["router"] = ShapeDtypeStruct((model.d_model, model.experts), jnp.bfloat16)
        return weights

    @cached_property
    def _kinds(self) -> list[tuple[LayerKind, int]]:
        return list(layer_kinds(self.model).items())

    def _attention_weights(self) -> Shapes:
        model = self.model
        query_width = self.heads * (model.head_dim + model.rope_dim)
        weights = {"out": self._matrix(self.heads * model.value_depth, model.d_model)}
        if not model.kv_rank:
            width = query_width + self.kv_heads * self.cached_depth
            return weights | {"qkv": self._matrix(model.d_model, width)}
        width = (model.q_rank or query_width) + self.cached_depth
        weights["qkv"] = self._matrix(model.d_model, width)
        if model.q_rank:
            weights["query"] = self._matrix(model.q_rank, query_width)
        for name, depth in (("key", model.head_dim), ("value", model.value_depth)):
            weights[name] = ShapeDtypeStruct((self.heads, model.kv_rank, depth), jnp.bfloat16)
        return weights

    def _mlp(self, experts: tuple[int, ...], width: int) -> tuple[Any, Any]:
        model = self.model
        up_width = 2 * width if model.gated_mlp else width
        up = self._matrix(*experts, model.d_model, up_width)
        return up, self._matrix(*experts, width, model.d_model)

    def _matrix(self, *shape: int) -> ShapeDtypeStruct | GroupQuantised:
        values = ShapeDtypeStruct(shape, TYPES[self.weights])
        if self.weights != "int4":
            return values
        *experts, inputs, outputs = shape
        groups = inputs // gcd(inputs, LANGUAGE_MODEL.weights_per_scale)
        return GroupQuantised(values, ShapeDtypeStruct((*experts, groups, outputs), jnp.bfloat16))


def _vector(width: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((width,), jnp.bfloat16)
