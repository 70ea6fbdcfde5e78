"""Trains a small GPT on the bytes of a text file, with its weights sharded over all devices.

This is an ordinary Flax script, and knows nothing of tpugraphs:

    python examples/train_gpt.py --layers 2 --width 128 --length 64 --batch 8 --steps 100
    tpugraphs estimate examples/train_gpt.py --device tpu-v6e:2x4 -- --batch 128
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

_VOCABULARY = 256
_HEAD_WIDTH = 128


class Block(nnx.Module):
    """Causal self-attention and a perceptron, each with a norm before it and a residual around."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(width, dtype=jnp.bfloat16, rngs=rngs)
        self.project = nnx.Linear(width, 3 * width, dtype=jnp.bfloat16, rngs=rngs)
        self.mix = nnx.Linear(width, width, dtype=jnp.bfloat16, rngs=rngs)
        self.perceptron_norm = nnx.RMSNorm(width, dtype=jnp.bfloat16, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=jnp.bfloat16, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.lax.with_sharding_constraint(x, P("data"))
        heads = self.project(self.attention_norm(x)).reshape(*x.shape[:2], -1, _HEAD_WIDTH)
        queries, keys, values = jnp.split(heads, 3, axis=2)
        attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        x += self.mix(attended.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.perceptron_norm(x))))


class GPT(nnx.Module):
    """Predicts each next byte of a text."""

    def __init__(self, layers: int, width: int, length: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(_VOCABULARY, width, dtype=jnp.bfloat16, rngs=rngs)
        self.positions = nnx.Embed(length, width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x)).astype(jnp.float32)


@nnx.jit(static_argnums=(0, 1, 2))
def initialise(layers: int, width: int, length: int) -> tuple[GPT, nnx.Optimizer[GPT]]:
    """Returns the model and its optimiser, with the rows of every matrix sharded."""
    model = GPT(layers, width, length, nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adamw(3e-4), wrt=nnx.Param)

    def sharded(array: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, P("data") if array.ndim == 2 else P())

    nnx.update((model, optimiser), jax.tree.map(sharded, nnx.state((model, optimiser))))
    return model, optimiser


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: GPT, optimiser: nnx.Optimizer[GPT], text: jax.Array) -> jax.Array:
    """Updates the model on a batch, and returns the loss."""

    def loss_of(model: GPT) -> jax.Array:
        logits = model(text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimiser.update(model, gradients)
    return loss


def main() -> None:
    """Trains, and saves the embeddings now and then."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__))
    parser.add_argument("--out", type=Path, default=Path("runs/gpt"))
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10_000)
    settings = parser.parse_args()

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    jax.set_mesh(mesh)
    model, optimiser = initialise(settings.layers, settings.width, settings.length)
    corpus = np.frombuffer(settings.text.read_bytes(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(corpus, settings.length + 1)
    random = np.random.default_rng(0)
    settings.out.mkdir(parents=True, exist_ok=True)

    for step in range(settings.steps):
        if step % 1000 == 0:
            np.save(settings.out / "embeddings.npy", model.tokens.embedding[...])
        batch = windows[random.integers(len(windows), size=settings.batch)]
        loss = train_step(model, optimiser, jax.device_put(batch, NamedSharding(mesh, P("data"))))
        if step % 10 == 0:
            print(f"Step {step}: the loss is {loss:.3f}.")


if __name__ == "__main__":
    main()
