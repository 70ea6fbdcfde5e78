"""Which of a script's programs make up its step, and what memory is counted beside them."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import tpugraphs as tg
from tests.timing.programs import array

WEIGHTS, X = array(4096, 4096, dtype="float32"), array(2048, 4096, dtype="float32")
MATRIX_BYTES = 4096 * 4096 * 4
estimate_script = partial(tg.estimate_script, device="tpu-v5e")


def loss(weights, x):
    return jnp.tanh(x @ weights).sum()


def seconds(function, *args):
    return tg.estimate(function, *args, device="tpu-v5e").seconds


def test_accumulated_gradients_are_added_up_without_the_evaluation_between_steps(script):
    path = script("""
        slope = jax.jit(jax.grad(jnp.sin))(1.0)
        weights, x = jnp.ones((4096, 4096)), jnp.ones((2048, 4096))

        @jax.jit
        def accumulate(weights, total, x):
            return weights, total + jax.grad(loss)(weights, x)

        @jax.jit
        def apply(weights, total):
            return weights - 0.1 * total

        while True:
            total = jnp.zeros_like(weights)
            for _ in range(4):
                weights, total = accumulate(weights, total, x)
            weights = apply(weights, total / 4)
            evaluated = jax.jit(loss)(weights, x)
    """)
    estimate = estimate_script(path)
    assert estimate.run.calls == {"accumulate": 4, "true_divide": 1, "apply": 1}
    accumulating = seconds(lambda w, t, x: (w, t + jax.grad(loss)(w, x)), WEIGHTS, WEIGHTS, X)
    updating = seconds(lambda t: t / 4, WEIGHTS) + seconds(lambda w, t: w - 0.1 * t, *[WEIGHTS] * 2)
    assert estimate.seconds == pytest.approx(4 * accumulating + updating, rel=0.02)
    # Adding each gradient to the total is the optimiser's work too.
    assert updating < estimate.by("phase").seconds["optimiser"] < 1.5 * updating
    for total in (sum(estimate.split.values()), estimate.by("line").seconds.sum()):
        assert total == pytest.approx(estimate.seconds)
    assert estimate.utilisation * estimate.seconds == pytest.approx(8 * 2 * 2048 * 4096**2 / 197e12)

    slower = tg.TimeModel.pretrained().update([estimate.measured(1.5 * estimate.seconds)])
    corrected = tg.estimate(jax.grad(loss), WEIGHTS, X, device="tpu-v5e", model=slower).seconds
    assert corrected > 1.2 * seconds(jax.grad(loss), WEIGHTS, X)


def test_the_peak_counts_what_the_script_keeps_and_initialisation_is_checked(script):
    path = script("""
        whole = jnp.ones((1 << 16, 1 << 17))
        del whole
        average = jnp.ones((4096, 4096))
        on_the_host = jax.device_put(average, jax.devices("cpu")[0])
        given_away = jnp.ones((4096, 4096))
        train(jax.jit(jnp.sin, donate_argnums=0)(given_away))
    """)
    with pytest.warns(UserWarning, match="Initialisation would not fit: it puts 32.0 GiB"):
        estimate = estimate_script(path)
    alone = tg.estimate(lambda w, x: w - 0.1 * jax.grad(loss)(w, x), WEIGHTS, X, device="tpu-v5e")
    assert estimate.peak_bytes - alone.peak_bytes == MATRIX_BYTES
    assert estimate.peak_interval[1] - alone.peak_interval[1] == pytest.approx(MATRIX_BYTES)
    assert (estimate.fits, estimate.initialisation_fits) == (True, False)
    assert "initialisation needs 32.0 GiB" in str(estimate)


SERVING = """
    @jax.jit
    def make_layer(seed):
        return jnp.full((4096, 4096), seed, jnp.float32)

    @jax.jit
    def predict(weights, x):
        return x @ weights

    layers = [make_layer(seed) for seed in range(3)]
    for _ in range(int(sys.argv[1])):
        predict(layers[0], jnp.ones((2048, 4096)))
"""


def test_without_a_gradient_the_step_is_what_repeats_or_what_is_named(script):
    path = script(SERVING)
    with pytest.warns(UserWarning, match="so the step is predict"):
        endless = estimate_script(path, ["1000000000"])
    assert endless.seconds == pytest.approx(seconds(jnp.matmul, X, WEIGHTS))
    named = estimate_script(path, ["1"], step="make_layer,predict")
    assert named.run.calls == {"make_layer": 3, "predict": 1}
    with pytest.raises(tg.InputError, match=r"named serve.*make_layer \(3 calls\); predict \(1 c"):
        estimate_script(path, ["1"], step="serve")


def test_a_gradient_outside_jit_is_refused_with_its_line(script):
    path = script("""
        for _ in range(3):
            gradient = jax.grad(jax.jit(loss))(jnp.ones((512, 512)), jnp.ones((512, 512)))
    """)
    with pytest.raises(tg.InputError, match=r"op by op, at train.py:\d+ \(`gradient = "):
        estimate_script(path)
