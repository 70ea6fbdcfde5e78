"""Adapters, frozen narrow weights and the optimisers of the built-in model."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpugraphs as tg
from tests.timing.test_transformer import DENSE, LATENT, TINY, estimated, flops, on_this_machine


def bytes_of(tree):
    leaves = jax.tree.leaves(tree)
    return sum(prod(leaf.shape) * jax.dtypes.itemsize_bits(leaf.dtype) / 8 for leaf in leaves)


def test_adapters_give_the_loss_of_merged_weights_and_alone_are_trained():
    options = {"length": 8, "optimiser": "sgd"}
    step, args = on_this_machine(TINY, "train", lora_rank=2, lora_targets="query+down", **options)
    adapters, state, *batch, frozen = args
    (stack,) = frozen["layers"]
    merged = dict(stack)
    for name, (narrowing, widening) in adapters["layers"][0].items():
        merged[name] = stack[name] + jnp.einsum("lir,lr...->li...", narrowing, widening)
    whole_step, (_, whole_state, *_) = on_this_machine(TINY, "train", **options)
    weights = jax.tree.map(jnp.copy, frozen | {"layers": [merged]})
    expected = whole_step(weights, whole_state, *batch)[-1]

    adapters, state, loss = step(adapters, state, *batch, frozen)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    assert set(adapters["layers"][0]) == {"query", "down"}
    assert step(adapters, state, *batch, frozen)[-1] < loss


def test_frozen_weights_have_no_gradients_and_narrow_ones_take_less_memory():
    whole = estimated(DENSE, remat="none", batch=1)
    adapted = estimated(DENSE, remat="none", batch=1, lora_rank=8)
    assert flops(adapted, "dot") / flops(whole, "dot") == pytest.approx(2 / 3, abs=0.03)
    in_layers = DENSE.parameters - 2 * DENSE.vocab * DENSE.d_model
    frozen = {
        it: DENSE.build(lora_rank=8, weights=it)[1][-1] for it in ("bfloat16", "int8", "int4")
    }
    saved = [bytes_of(frozen["bfloat16"]) - bytes_of(frozen[it]) for it in ("int8", "int4")]
    np.testing.assert_allclose(saved, [in_layers, 1.5 * in_layers], rtol=0.03)


def test_every_matmul_of_a_latent_mixture_takes_an_adapter_on_a_mesh():
    estimate = estimated(LATENT, mesh={"data": 2, "expert": 2}, lora_rank=8, weights="int4")
    assert not estimate.unknown


@pytest.mark.parametrize(
    ("optimiser", "copies"), [("adamw", 2), ("muon", 1.21), ("adafactor", 0), ("sgd", 0)]
)
def test_an_optimiser_keeps_so_many_copies_of_the_weights(optimiser, copies):
    _, (weights, state, *_), _ = DENSE.build(optimiser=optimiser)
    assert bytes_of(state) / bytes_of(weights) == pytest.approx(copies, abs=0.01)


def test_muon_multiplies_and_offloaded_state_trades_memory_for_time():
    plain = estimated(DENSE, batch=1)
    offloaded = estimated(DENSE, batch=1, offload="optimiser")
    assert flops(estimated(DENSE, batch=1, optimiser="muon")) > 1.5 * flops(plain)
    assert plain.peak_bytes - offloaded.peak_bytes > 2 * DENSE.parameters
    assert offloaded.seconds > plain.seconds


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_rank": -1}, "lora_rank"),
        ({"lora_rank": 4, "lora_targets": "query+values"}, "values"),
        ({"lora_targets": "query"}, "lora_rank"),
        ({"optimiser": "lion"}, "optimiser is 'lion'"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(tg.InputError, match=cause):
        DENSE.build(**options)
