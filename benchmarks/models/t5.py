"""T5 in version 1.1: an encoder and a decoder, with gated MLPs and biases for relative position."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.models.base import Batch, Model, Settings, Shapes, repeated
from benchmarks.models.blocks import Attention, Mlp

_BUCKETS = 32  # Distances between tokens fall into so many classes.
_ALONG_LENGTH = (-2,)  # T5 has one dropout mask for all the tokens of a sequence.


class Sizes(NamedTuple):
    """The sizes of a block."""

    width: int
    heads: int
    depth: int
    mlp_width: int


class Block(nn.Module):
    """An encoder's block, or a decoder's if it is given the `encoded` source."""

    settings: Settings
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens: Array, bias: Array, encoded: Array | None = None) -> Array:
        settings = self.settings
        sizes = self.sizes
        is_decoder = encoded is not None
        norm = partial(nn.RMSNorm, **settings.types)
        dropped = partial(settings.dropped, shared_axes=_ALONG_LENGTH)
        attention = partial(
            Attention, settings, sizes.heads, sizes.depth, False, dropout_axes=_ALONG_LENGTH
        )
        tokens += dropped(attention(is_causal=is_decoder)(norm()(tokens), bias=bias))
        if is_decoder:
            tokens += dropped(attention()(norm()(tokens), encoded))
        mlp = Mlp(settings, sizes.mlp_width, is_gated=True, use_bias=False)
        return settings.pinned(tokens + dropped(mlp(norm()(tokens), _ALONG_LENGTH)))


class T5(Model):
    """T5, which is trained to give each next token of the target."""

    sizes: Sizes
    encoder_layers: int
    decoder_layers: int
    vocab: int
    source_length: int
    target_length: int

    @nn.nowrap
    def inputs(self, batch: int) -> Shapes:
        source = jax.ShapeDtypeStruct((batch, self.source_length), jnp.int32)
        target = jax.ShapeDtypeStruct((batch, self.target_length), jnp.int32)
        return {"source": source, "target": target, "labels": target}

    @nn.compact
    def __call__(self, batch: Batch) -> Array:
        settings = self.settings
        embedding = nn.Embed(self.vocab, self.sizes.width, **settings.types)
        encoder = repeated(Block, self.encoder_layers, settings, self.sizes, name="encoder")
        decoder = repeated(Block, self.decoder_layers, settings, self.sizes, name="decoder")

        encoded = encoder(embedding(batch["source"]), self._position_bias(self.source_length))
        encoded = nn.RMSNorm(**settings.types)(encoded)
        target_bias = self._position_bias(self.target_length)
        decoded = decoder(embedding(batch["target"]), target_bias, encoded)
        decoded = nn.RMSNorm(**settings.types)(decoded)
        return nn.Dense(self.vocab, use_bias=False, name="logits", **settings.types)(decoded)

    def _position_bias(self, length: int) -> Array:
        """Returns `[1, heads, length, length]`. As in T5X, a matmul looks the buckets up."""
        distances = np.abs(np.arange(length)[:, None] - np.arange(length))
        buckets = jax.nn.one_hot(np.minimum(distances, _BUCKETS - 1), _BUCKETS)
        bias = nn.Dense(self.sizes.heads, use_bias=False, **self.settings.types)(buckets)
        return bias.transpose(2, 0, 1)[None]
