import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import tpugraphs as tg
from tests.manual import ROOT
from tpugraphs.comparing.proposals import code_for, proposed


def unsharded(width=64, batch=32, layers=3):
    """A step of Adam, on an embedding and a stack of gated blocks."""

    def loss(weights, tokens):
        def block(x, own):
            return x + (jax.nn.silu(x @ own["gate"]) * (x @ own["up"])) @ own["down"], None

        x, _ = jax.lax.scan(block, weights["embed"][tokens], weights["layers"])
        return jnp.square(x * weights["scale"]).mean()

    def step(weights, moments, tokens):
        changes, moments = optimiser.update(jax.grad(loss)(weights, tokens), moments)
        return optax.apply_updates(weights, changes), moments

    def matrix(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    wide, optimiser = matrix(layers, width, 4 * width), optax.adam(1e-3)
    stack = {"gate": wide, "up": wide, "down": matrix(layers, 4 * width, width)}
    weights = {"embed": matrix(1024, width), "layers": stack, "scale": matrix(width)}
    tokens = jax.ShapeDtypeStruct((batch, 128), "int32")
    return jax.jit(step, donate_argnums=(0, 1)), (
        weights,
        jax.eval_shape(optimiser.init, weights),
        tokens,
    )


def proposal(strategy, mesh):
    step, args = unsharded()
    paths = [path for path, _ in jax.tree.leaves_with_path(args)]
    return args, paths, proposed(step.trace(*args).jaxpr, paths, strategy, mesh)


@pytest.mark.parametrize(
    ("strategy", "model", "up", "down", "embed"),
    [
        ("data", 1, P(), P(), P()),
        ("fsdp", 1, P(None, None, "data"), P(None, "data"), P("data")),
        ("tensor", 4, P(None, None, "model"), P(None, "model"), P("model")),
        ("fsdp+tensor", 4, P(None, "data", "model"), P(None, "model", "data"), P("model", "data")),
    ],
)
def test_proposals_are_the_textbook_ones(strategy, model, up, down, embed):
    args, _, specs = proposal(strategy, {"data": 2, "model": model})
    weights, (adam, _), tokens = jax.tree.unflatten(jax.tree.structure(args), specs)
    layers = {"gate": up, "up": up, "down": down}
    assert weights == adam.mu == adam.nu == {"embed": embed, "layers": layers, "scale": P()}
    assert (adam.count, tokens) == (P(), P("data"))


def test_the_printed_code_applies_the_specs():
    mesh = {"data": 2, "model": 2}
    _, paths, specs = proposal("fsdp+tensor", mesh)
    script = f"""
import jax, json, numpy
from {__name__} import unsharded
args = jax.tree.map(lambda leaf: numpy.zeros(leaf.shape, leaf.dtype), unsharded()[1])
{code_for(paths, specs, mesh)}
print(json.dumps([[*leaf.sharding.spec] for leaf in jax.tree.leaves(args)]))
"""
    four = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    script = script.replace(__name__, "tests.comparing.test_proposals")
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | four, cwd=ROOT
    )
    assert json.loads(printed) == [[*spec] for spec in specs]


@pytest.mark.usefixtures("in_this_process")
def test_a_model_too_large_for_one_chip_gets_a_sharding_that_fits():
    options = {"width": [8192], "batch": [64]}  # Weights and moments take 27 GiB.
    found = tg.compare(unsharded, options, device="tpu-v5e:2x2", propose=True)
    fits = {(c.choice["sharding"], c.choice["mesh"]["model"]): c.fits for c in found.candidates}
    assert {*fits} == {("data", 1), ("fsdp", 1), ("tensor", 2), ("tensor", 4), ("fsdp+tensor", 2)}
    assert fits["data", 1] is False
    assert found.candidates[0].fits
    assert "'/down': P(None, " in found.code
