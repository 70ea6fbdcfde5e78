"""A language model like Llama, of which only low-rank adapters (LoRA) are trained."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.models.base import Batch, Model, Settings, Shapes, repeated
from benchmarks.models.blocks import attend, rotated

ALL_TARGETS = ("query", "key", "value", "out", "gate", "up", "down")
_ADAPTER = "adapter"


class Sizes(NamedTuple):
    """The sizes of a block, and the `rank` of the adapters on the dense layers in `targets`."""

    width: int
    heads: int
    depth: int
    mlp_width: int
    rank: int
    targets: tuple[str, ...]


class Block(nn.Module):
    """Causal attention and a gated MLP."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        settings = self.settings
        sizes = self.sizes
        heads_shape = (*tokens.shape[:2], sizes.heads, sizes.depth)

        inputs = nn.RMSNorm(**settings.types)(tokens)
        query, key, value = (
            self._dense(inputs, sizes.heads * sizes.depth, name).reshape(heads_shape)
            for name in ("query", "key", "value")
        )
        attended = attend(settings, rotated(query), rotated(key), value, is_causal=True)
        tokens += self._dense(attended.reshape(*tokens.shape[:2], -1), sizes.width, "out")

        inputs = nn.RMSNorm(**settings.types)(tokens)
        gate = nn.silu(self._dense(inputs, sizes.mlp_width, "gate"))
        hidden = gate * self._dense(inputs, sizes.mlp_width, "up")
        return settings.pinned(tokens + self._dense(hidden, sizes.width, "down"))

    def _dense(self, inputs: Array, features: int, name: str) -> Array:
        dense = partial(self.settings.dense, use_bias=False)
        outputs = dense(features, name)(inputs)
        if name in self.sizes.targets:
            narrowed = dense(self.sizes.rank, f"{name}_{_ADAPTER}_in")(inputs)
            outputs += dense(features, f"{name}_{_ADAPTER}_out")(narrowed)
        return self.settings.pinned(outputs)


class AdaptedDecoder(Model):
    """The whole model. With `is_tied`, its embedding also gives its logits."""

    sizes: Sizes
    layers: int
    vocab: int
    length: int
    is_tied: bool

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        tokens = jax.ShapeDtypeStruct((batch, self.length), jnp.int32)
        return {"tokens": tokens, "labels": tokens}

    @nn.nowrap
    def trains(self, path: str) -> bool:
        return _ADAPTER in path

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        embedding = nn.Embed(self.vocab, self.sizes.width, **settings.types)
        tokens = settings.pinned(embedding(batch["tokens"]))
        tokens = repeated(Block, self.layers, settings, self.sizes)(tokens)
        tokens = nn.RMSNorm(**settings.types)(tokens)
        if self.is_tied:
            return settings.pinned(embedding.attend(tokens))
        return settings.pinned(nn.Dense(self.vocab, use_bias=False, **settings.types)(tokens))
