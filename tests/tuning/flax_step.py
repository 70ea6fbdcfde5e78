"""A small Flax network and its training step."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

IMAGES = np.random.default_rng(1).normal(size=(4, 4, 4, 3)).astype(np.float32)
BATCH = {"images": IMAGES, "labels": np.arange(4) % 3}


class Network(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images):
        tokens = nn.relu(nn.Conv(8, (3, 3), dtype=self.dtype)(images)).reshape(len(images), -1, 8)
        return nn.Dense(3)(
            nn.MultiHeadDotProductAttention(num_heads=2, dtype=self.dtype)(tokens).mean(axis=1)
        )


def training_step(state, batch):
    def loss(params):
        logits = state.apply_fn(params, batch["images"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), {"loss": value}


def new_state(dtype="float32", optimiser=optax.adam):
    params = jax.jit(Network(dtype).init)(jax.random.key(0), IMAGES)
    return TrainState.create(apply_fn=Network(dtype).apply, params=params, tx=optimiser(1e-3))
