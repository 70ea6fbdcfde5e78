"""Peak memory against cases worked out by hand. Each array here takes 64 MiB unless it says so."""

import jax
import jax.numpy as jnp
import pytest

import tpugraphs as tg
from tests.timing.programs import MIB, array, dense

X = array(4096, 4096, dtype=jnp.float32)


def arrays_held(function, *args):
    return tg.estimate(function, *args, device="tpu-v5e").peak_bytes / (64 * MIB)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: x + w, 3),
        (lambda x, w: jnp.exp(jnp.sin(x) * w + 1), 3),  # One fusion, with nothing between.
        (lambda x, w: (x * w).sum(), 2),
        (lambda x, w: x @ w @ w, 4),
        (lambda x, w: x @ w @ w @ w @ w @ w, 4),  # Each product frees the one before.
        (jax.jit(lambda x, w: x + w, donate_argnums=0), 2),
        (jax.jit(lambda x, w: x.at[3].set(w[0]), donate_argnums=0), 2),
        (lambda x, w: x.at[3].set(w[0]), 3),
    ],
)
def test_arguments_results_and_what_lies_between(function, expected):
    assert arrays_held(function, X, X) == pytest.approx(expected, abs=0.01)


def test_rematerialisation_keeps_one_array_of_each_layer():
    def growth_by_layer(wrap):
        def loss(x, w, length):
            layer = wrap(lambda x, _: (jnp.sin(jnp.sin(jnp.sin(x @ w) @ w) @ w), None))
            return jax.lax.scan(layer, x, length=length)[0].sum()

        gradient = jax.jit(jax.grad(loss, 1), static_argnums=2)
        return (arrays_held(gradient, X, X, 20) - arrays_held(gradient, X, X, 10)) / 10

    assert growth_by_layer(jax.checkpoint) == pytest.approx(1, abs=0.01)
    assert growth_by_layer(lambda f: f) == pytest.approx(6, abs=0.01)  # 3 inputs, and 3 cosines.


def test_a_program_that_is_too_large_says_by_how_much():
    found = tg.estimate(dense, array(65536, 65536), array(65536, 65536), device="tpu-v5e")
    assert (found.fits, found.peak_bytes, found.excess_bytes) == (False, 24 << 30, 8.25 * 2**30)
    assert "8.25 GiB more than" in str(found)
    assert tg.estimate(dense, array(65536, 65536), array(65536, 65536), device="tpu-v5p").fits


@pytest.mark.parametrize("device", ["tpu-v5e:2x2", "cpu:4"])
@pytest.mark.parametrize("states_results", [True, False])
def test_a_sharded_argument_is_donated_whoever_shards_the_results(device, states_results):
    sharding = jax.NamedSharding(tg.simulated_mesh(data=4), jax.P("data"))
    x = jax.ShapeDtypeStruct((4 * 4096, 4096), jnp.float32, sharding=sharding)
    update = jax.jit(jnp.sin, donate_argnums=0, out_shardings=sharding if states_results else None)
    assert tg.estimate(update, x, device=device).peak_bytes == 64 * MIB
