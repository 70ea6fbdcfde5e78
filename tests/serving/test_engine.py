"""The engine's step as a program, and the curves that are drawn through a few such steps."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import tpugraphs as tg
from tests.serving.models import LATENT, LLAMA, MIXTURE
from tpugraphs.assumptions.table import default_assumptions, fitted_parameters
from tpugraphs.compiler.planning import plan_of
from tpugraphs.compiler.sources import source_of
from tpugraphs.hardware.slices import slice_named
from tpugraphs.programs.engine import step
from tpugraphs.programs.engine.layout import Layout
from tpugraphs.programs.engine.paged_attention import PAGE_TOKENS, paged_attention
from tpugraphs.serving.steps import Mix
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.time_model import device_model


def estimated(layout, batch, device):
    cluster = slice_named(device)
    model = device_model(tg.TimeModel.pretrained(), cluster.device)
    cluster = cluster.assuming(model.assumptions)
    function, args = step.build_step(layout, batch, cluster.device.platform)
    return estimate_plan(
        plan_of(source_of(function, args, cluster, is_served=True), cluster), model
    )


@pytest.mark.parametrize(("key_depth", "value_depth"), [(8, 8), (16, 12)], ids=["heads", "latent"])
def test_paged_attention_agrees_with_dense_evaluation(key_depth, value_depth):
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(2, 2, 3, key_depth)).astype("float32")
    pages = rng.normal(size=(5, 2, PAGE_TOKENS, 16)).astype("float32")
    table = np.array([[4, 0], [1, 3]], "int32")
    entries = pages[table].swapaxes(1, 2).reshape(2, 2, -1, 16)
    weights = jax.nn.softmax(queries @ entries[..., :key_depth].swapaxes(-1, -2))
    attended = paged_attention(queries, pages, table, value_depth, interpret=True)
    np.testing.assert_allclose(attended, weights @ entries[..., -value_depth:], atol=1e-4)


@pytest.mark.parametrize("model", [LLAMA, MIXTURE, LATENT])
def test_one_device_holds_every_weight_once(model):
    assert Layout(model).weight_bytes == pytest.approx(2 * model.parameters, rel=1e-4)


def test_a_cache_is_split_by_its_heads_and_a_latent_one_by_its_sequences():
    assert [Layout(LLAMA, tensor=ways).cached_heads for ways in (1, 4, 8, 32)] == [8, 2, 1, 1]
    assert Layout(MIXTURE, expert=4).sequence_ways == 1
    assert (Layout(LATENT, expert=4).sequence_ways, Layout(LATENT).cached_depth) == (4, 320)


@pytest.mark.parametrize(
    ("layout", "device"),
    [
        (Layout(MIXTURE, expert=4, weights="int4"), "tpu-v6e:2x2"),
        (Layout(LATENT, expert=2, weights="fp8", matmuls="fp8"), "gpu-h100:2"),
        (Layout(replace(MIXTURE, windows=(128, 0)), tensor=2, data=2), "gpu-h100:4"),
    ],
)
def test_a_mixed_step_has_no_unknown_part_and_does_the_flops_of_its_tokens(layout, device):
    estimate = estimated(layout, step.Batch(8, 1024, 1016), device)
    model = layout.model
    in_layers = model.active_parameters - 2 * model.vocab * model.d_model
    least = 2 * in_layers * 1024 * layout.sequence_ways / layout.devices
    assert not estimate.unknown
    assert 1 <= sum(kernel.flops * kernel.count for kernel in estimate.kernels) / least < 1.6


def test_the_curves_give_a_step_that_was_not_among_their_points():
    served = tg.estimate_serving(LLAMA, device="tpu-v6e:2x2")._deployment
    factors = [name for name in fitted_parameters("tpu", "servers") if name.endswith("_factor")]
    plain = dict.fromkeys(factors, 1) | {"step_seconds": 0, "sequence_seconds": 0}
    assumed = replace(default_assumptions("tpu"), **plain)
    direct = estimated(served.server.layout, step.Batch(96, 4096, 2048), "tpu-v6e:2x2")
    interpolated = served.times.parts(Mix(96, 4096, 2048, 2048), assumed, cache_share=1)
    in_turn = sum(kernel.seconds * kernel.count for kernel in direct.kernels)
    assert sum(interpolated.values()) == pytest.approx(in_turn, rel=0.05)
