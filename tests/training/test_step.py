"""The training objective on shared, dense, joined and padded plans."""

from functools import partial

import jax
import numpy as np
import pytest

from tests import generated
from tests.generated import assert_same_scores, random_model
from tpugraphs.inputs import padding
from tpugraphs.inputs.states import dense_states
from tpugraphs.training import batches
from tpugraphs.training.examples import Pool, Pools
from tpugraphs.training.recipe_files import read_recipe
from tpugraphs.training.step import Objective, Optimiser


def recipe(kind="layout", **overrides):
    return read_recipe(kind, generated.SMALL | {"layers": 2, "extras": []} | overrides, kind)


def lists_of(records):
    return [Pool(record).sample(32, np.random.default_rng(0)) for record in records]


@partial(jax.jit, static_argnums=0)
def scores_and_gradients(objective, weights, batch):
    key = jax.random.key(0)
    return objective.scores(weights, batch, key), jax.grad(objective)(weights, batch, key)


def outcome(kind, batch, dropout=0.3):
    model = random_model(kind)
    objective = Objective(model._description.architecture, "pairwise_logistic", 0.1, dropout)
    scores, gradients = scores_and_gradients(objective, model._weights, batch)
    return np.asarray(scores)[batch.where], gradients


def assert_same_outcome(found, expected):
    assert_same_scores(found[0], expected[0])
    for name, gradient in expected[1].items():
        largest = np.abs(gradient).max()
        assert largest > 0, name
        np.testing.assert_allclose(found[1][name], gradient, atol=1e-3 * largest, err_msg=name)


@pytest.fixture(params=["layout", "tile", "resnet50"])
def lists(request):
    if request.param == "resnet50":
        return lists_of([request.getfixturevalue("real")("resnet50")])
    make = getattr(generated, f"{request.param}_record")
    return lists_of([make(0), make(1, configs=9), make(2)])


def test_shared_gradients_equal_dense_ones_with_attention_and_dropout(lists):
    kind = lists[0].graph.kind
    shared = batches.build_batch(lists, recipe(kind))
    dense = batches.build_batch(lists, recipe(kind), dense_states)
    assert_same_outcome(outcome(kind, shared), outcome(kind, dense))


def test_padding_changes_no_gradient(lists, monkeypatch):
    def doubled(plan):
        nodes, states, messages = padding.bucket_sizes(plan)
        return padding.Sizes(2 * nodes, *(tuple(2 * n for n in ns) for ns in (states, messages)))

    kind = lists[0].graph.kind
    usual = outcome(kind, batches.build_batch(lists, recipe(kind)))
    monkeypatch.setattr(batches, "bucket_sizes", doubled)
    longer = recipe(kind, **{"training.configs_per_graph": 50})
    assert_same_outcome(outcome(kind, batches.build_batch(lists, longer)), usual)


def test_training_scores_are_predictions_unless_dropout_is_on(lists):
    kind = lists[0].graph.kind
    batch, model = batches.build_batch(lists, recipe(kind)), random_model(kind)
    predicted = np.concatenate([model.predict(item.graph, item.configs) for item in lists])
    assert_same_scores(outcome(kind, batch, dropout=0.0)[0], predicted)
    assert np.std(outcome(kind, batch)[0] - predicted) > 0.01 * np.std(predicted)


def test_a_list_with_too_many_states_is_shortened_with_its_targets():
    (example,) = lists_of([generated.layout_record(0)])
    whole = batches.build_batch([example], recipe())
    limit = np.count_nonzero(whole.plan.layers[-1].shares) - 20
    short = batches.build_batch([example], recipe(states_per_graph=limit))
    count = short.where.sum()
    assert 8 <= count < 32
    assert np.count_nonzero(short.plan.layers[-1].shares) <= limit
    cut = example._replace(configs=example.configs[:count], targets=example.targets[:count])
    jax.tree.map(np.testing.assert_array_equal, short, batches.build_batch([cut], recipe()))
    assert batches.build_batch([example], recipe(states_per_graph=1)).where.sum() == 8


def test_repeats_count_once_with_their_fastest_run():
    record = generated.layout_record(0, configs=2)
    record = record.with_measurements(record.configs[[0, 0, 1]], [7, 5, np.nan])
    assert sorted(Pool(record).targets) == [5, record.runtimes[1]]


def test_times_that_float32_would_merge_keep_their_ranks():
    (example,) = lists_of([generated.layout_record(0)])
    close = example._replace(targets=7e10 + np.arange(32.0))
    assert batches.build_batch([close], recipe()).ranks.tolist() == [list(range(32))]


def test_every_graph_comes_once_an_epoch():
    examples = Pools([partial(generated.layout_record, seed) for seed in range(6)])
    settings = recipe(graphs_per_step=4)
    drawn = [
        item.id for step in range(3) for item in batches.draw_lists(examples, settings, 0, step)
    ]
    assert sorted(drawn[:6]) == sorted(drawn[6:]) == [f"program{seed}" for seed in range(6)]


def test_the_rate_warms_up_and_decays():
    settings = recipe(steps=100, warmup=0.1, learning_rate=1.0).training
    optimiser = Optimiser(random_model()._description.architecture, settings, 0)
    rates = np.array([optimiser.learning_rate(step) for step in range(100)])
    assert (np.diff(rates[:11]) > 0).all()
    assert (np.diff(rates[10:]) < 0).all()
    assert rates[[10, 55]] == pytest.approx([1, 0.5])
    assert 0 < rates[-1] < 1e-3
