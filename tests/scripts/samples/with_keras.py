"""Keras's `fit`, which is told its backend only here."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np

BATCH, WIDTH = 4096, 1024


def make():
    layers = keras.layers.Dense(8 * WIDTH, activation="relu"), keras.layers.Dense(WIDTH)
    return keras.Sequential([keras.Input((WIDTH,)), *layers]), keras.optimizers.Adam()


def build():
    model, optimiser = make()
    optimiser.build(model.trainable_variables)

    def step(weights, moments, x, y):
        def loss_of(weights):
            return ((model.stateless_call(weights, [], x)[0] - y) ** 2).mean()

        loss, gradients = jax.value_and_grad(loss_of)(weights)
        return loss, optimiser.stateless_apply(moments, gradients, weights)

    state = ([x.value for x in part] for part in (model.trainable_variables, optimiser.variables))
    x = jax.ShapeDtypeStruct((BATCH, WIDTH), "float32")
    return jax.jit(step, donate_argnums=(0, 1)), (*state, x, x)


if __name__ == "__main__":
    model, optimiser = make()
    model.compile(optimiser, "mse")
    data = np.zeros((2 * BATCH, WIDTH), np.float32)
    model.save_weights("start.weights.h5")
    model.fit(data, data, batch_size=BATCH, epochs=100)
