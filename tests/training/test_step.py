"""The training objective on shared, dense, joined and padded plans."""

import jax
import numpy as np
import pytest

from tests import generated
from tests.generated import assert_same_scores
from tests.stepping import Bench, assert_same_outcome
from tpugraphs.inputs import padding
from tpugraphs.inputs.states import dense_states
from tpugraphs.segment.objective import Objective
from tpugraphs.training import devices, memory
from tpugraphs.training.batches import build_batch, pad_batch
from tpugraphs.training.examples import Measured
from tpugraphs.training.sampling import graph_at
from tpugraphs.training.trainer import DeviceInput


@pytest.fixture(params=["layout", "tile", "resnet50"])
def records(request):
    if request.param == "resnet50":
        return [request.getfixturevalue("real")("resnet50")]
    make = getattr(generated, f"{request.param}_record")
    return [make(0), make(1, configs=9), make(2)]


def test_shared_gradients_equal_dense_ones_with_attention_and_dropout(records):
    bench = Bench(records, dropout=0.3)
    dense = DeviceInput(bench.visits(), build_batch(bench.visits(), bench.recipe, dense_states))
    assert_same_outcome(bench.outcome(), bench.outcome([dense]))


def test_padding_changes_no_gradient(records, monkeypatch):
    def doubled(needed):
        nodes, states, messages = padding.bucket_sizes(needed)
        return padding.Sizes(2 * nodes, *(tuple(2 * n for n in ns) for ns in (states, messages)))

    bench = Bench(records, dropout=0.3)
    usual = bench.outcome()
    monkeypatch.setattr(devices, "bucket_sizes", doubled)
    longer = bench.recipe.changed("training", configs_per_graph=50)
    padded = DeviceInput(bench.visits(), build_batch(bench.visits(), longer))
    assert_same_outcome(bench.outcome([padded]), usual)


def test_training_scores_are_predictions_unless_dropout_is_on(records):
    bench = Bench(records)
    lists = [visit.pool for visit in bench.visits()]
    predicted = np.concatenate([bench.model.predict(item.graph, item.configs) for item in lists])
    assert_same_scores(bench.outcome().scores, predicted)
    dropped = Bench(records, dropout=0.3).outcome().scores
    assert np.std(dropped - predicted) > 0.01 * np.std(predicted)


def test_a_list_that_does_not_fit_is_shortened_with_its_targets():
    bench = Bench([generated.layout_record(0, nodes=400, configurable=200)], memory_mib=12.0)
    (visit,) = bench.visits()
    short = build_batch([visit], bench.recipe)
    count = short.where.sum()
    assert memory.SHORTEST_LIST < count < 32
    pool = visit.pool._replace(
        configs=visit.pool.configs[:count], targets=visit.pool.targets[:count]
    )
    roomy = bench.recipe.changed("training", memory_mib=1e9)
    jax.tree.map(
        np.testing.assert_array_equal, short, build_batch([visit._replace(pool=pool)], roomy)
    )
    tiny = bench.recipe.changed("training", memory_mib=1e-9)
    assert build_batch([visit], tiny).where.sum() == memory.SHORTEST_LIST


@pytest.mark.parametrize("settings", [{"readout": "pooled"}, {"attention": False, "width": 128}])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the estimate is for CPUs")
def test_the_memory_estimate_is_near_the_compiler_s(settings):
    record = generated.layout_record(0, nodes=2000, configurable=500, configs=300)
    bench = Bench([record], **{"width": 64, "training.configs_per_graph": 256} | settings)
    batch = build_batch(bench.visits(), bench.recipe)
    sizes = padding.bucket_sizes(padding.sizes_of(batch.plan))
    description = bench.model._description.model_copy(update={"model": bench.recipe.model})
    objective = Objective(description.architecture, "pairwise_hinge", 0, 0)
    weights = {
        k: np.zeros(shape, np.float32) for k, shape in description.architecture.shapes().items()
    }

    def loss(weights, batch):
        return objective.compare(objective.score(weights, batch, None).scores, batch)

    lowered = jax.jit(jax.grad(loss)).lower(weights, pad_batch(batch, sizes))
    counted = lowered.compile().memory_analysis().temp_size_in_bytes
    assert 0.7 < counted / memory.step_bytes(bench.recipe.model, sizes, 256) < 1.1


def test_repeats_count_once_with_their_fastest_run():
    record = generated.layout_record(0, configs=2)
    record = record.with_measurements(record.configs[[0, 0, 1]], [7, 5, np.nan])
    assert sorted(Measured(record).targets) == [5, record.runtimes[1]]


def test_times_that_float32_would_merge_keep_their_ranks():
    bench = Bench([generated.layout_record(0)])
    (visit,) = bench.visits()
    close = visit._replace(pool=visit.pool._replace(targets=7e10 + np.arange(32.0)))
    assert build_batch([close], bench.recipe).ranks.tolist() == [list(range(32))]


@pytest.mark.parametrize(("graphs", "lanes"), [(6, 1), (6, 4), (5, 2), (3, 16), (20, 16)])
def test_graphs_come_equally_often_and_each_lane_keeps_to_its_own(graphs, lanes):
    drawn = np.array(
        [
            [graph_at(graphs, lanes, lane, 0, step) for step in range(3 * graphs)]
            for lane in range(lanes)
        ]
    )
    for cycle in np.split(drawn[..., 0], 3, axis=1):
        assert np.bincount(cycle.ravel()).tolist() == [lanes] * graphs
    for own, earlier in drawn.transpose(0, 2, 1):
        assert len(set(own)) <= -(-graphs // lanes) + 1
        assert earlier.tolist() == [list(own[:at]).count(graph) for at, graph in enumerate(own)]


def test_the_rate_warms_up_and_decays():
    bench = Bench([generated.layout_record(0)], steps=100, warmup=0.1, learning_rate=1.0)
    rates = np.array([bench.trainer.optimiser.learning_rate(step) for step in range(100)])
    assert (np.diff(rates[:11]) > 0).all()
    assert (np.diff(rates[10:]) < 0).all()
    assert rates[[10, 55]] == pytest.approx([1, 0.5])
    assert 0 < rates[-1] < 1e-3


@pytest.mark.parametrize(("share", "silenced"), [(0.0, False), (1.0, True)])
def test_training_reads_the_signs_of_all_candidates_unless_they_are_dropped(share, silenced):
    measured = generated.layout_record(0, configs=30)
    unmeasured = generated.layout_record(0, configs=300).configs
    record = measured.with_measurements(unmeasured, np.full(300, np.nan))
    bench = Bench([record], search_signs=True, attention=False, sign_dropout=share)
    (visit,) = bench.visits()
    scores = bench.model.scorer(record.graph, record.configs)(visit.pool.configs)
    difference = np.abs(bench.outcome().scores - scores + scores.mean()).max()
    assert (difference > 1e-3 * scores.std()) == silenced
