"""The training objective on shared, dense, joined and padded batches."""

import jax
import numpy as np
import pytest

from tests import generated
from tests.generated import assert_same_scores
from tests.stepping import Bench, assert_same_outcome
from tpugraphs import losses
from tpugraphs.base.parts import as_part
from tpugraphs.ranking.sharing import batch
from tpugraphs.ranking.sharing.batch import bucket_sizes, sizes_of
from tpugraphs.ranking.sharing.states import dense_states
from tpugraphs.ranking.training import sampling
from tpugraphs.ranking.training.objective import RankingObjective
from tpugraphs.ranking.training.records import MeasuredConfigs
from tpugraphs.ranking.training.sampling import build_lists, graph_at, pad_lists
from tpugraphs.ranking.training.task import DeviceInput


@pytest.fixture(params=["layout", "tile", "resnet50"])
def records(request):
    if request.param == "resnet50":
        return [request.getfixturevalue("real")("resnet50")]
    make = getattr(generated, f"{request.param}_record")
    return [make(0), make(1, configs=9), make(2)]


def test_shared_gradients_equal_dense_ones_with_attention_and_dropout(records):
    bench = Bench(records, dropout=0.3)
    dense = DeviceInput(bench.samples(), build_lists(bench.samples(), bench.recipe, dense_states))
    assert_same_outcome(bench.outcome(), bench.outcome([dense]))


def test_padding_changes_no_gradient(records, monkeypatch):
    def doubled(needed):
        nodes, states, messages = batch.bucket_sizes(needed)
        return batch.Sizes(2 * nodes, *(tuple(2 * n for n in ns) for ns in (states, messages)))

    bench = Bench(records, dropout=0.3)
    usual = bench.outcome()
    monkeypatch.setattr("tpugraphs.ranking.training.shapes.bucket_sizes", doubled)
    longer = bench.recipe.changed("training", configs_per_graph=50)
    padded = DeviceInput(bench.samples(), build_lists(bench.samples(), longer))
    assert_same_outcome(bench.outcome([padded]), usual)


def test_training_scores_are_predictions_unless_dropout_is_on(records):
    bench = Bench(records)
    lists = [sample.pool for sample in bench.samples()]
    predicted = np.concatenate([bench.model.predict(item.graph, item.configs) for item in lists])
    assert_same_scores(bench.outcome().scores, predicted)
    dropped = Bench(records, dropout=0.3).outcome().scores
    assert np.std(dropped - predicted) > 0.01 * np.std(predicted)


def test_a_list_that_does_not_fit_is_shortened_with_its_targets():
    bench = Bench([generated.layout_record(0, nodes=400, configurable=200)], memory_mib=12.0)
    (sample,) = bench.samples()
    short = build_lists([sample], bench.recipe)
    count = short.where.sum()
    assert sampling.SHORTEST_LIST < count < 32
    pool = sample.pool._replace(
        configs=sample.pool.configs[:count], targets=sample.pool.targets[:count]
    )
    roomy = bench.recipe.changed("training", memory_mib=1e9)
    jax.tree.map(
        np.testing.assert_array_equal, short, build_lists([sample._replace(pool=pool)], roomy)
    )
    tiny = bench.recipe.changed("training", memory_mib=1e-9)
    assert build_lists([sample], tiny).where.sum() == sampling.SHORTEST_LIST


@pytest.mark.parametrize("settings", [{"readout": "pooled"}, {"attention": False, "width": 128}])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the estimate is for CPUs")
def test_the_memory_estimate_is_near_the_compiler_s(settings):
    record = generated.layout_record(0, nodes=2000, configurable=500, configs=300)
    bench = Bench([record], **{"width": 64, "training.configs_per_graph": 256} | settings)
    lists = build_lists(bench.samples(), bench.recipe)
    sizes = bucket_sizes(sizes_of(lists.batch))
    description = bench.model.spec.model_copy(update={"model": bench.recipe.model})
    objective = RankingObjective(description.network, as_part(losses.pairwise_hinge), 0, 0)
    weights = {k: np.zeros(shape, np.float32) for k, shape in description.network.shapes().items()}

    def loss(weights, batch):
        return objective.loss_of(objective.score(weights, batch, None).scores, batch)

    lowered = jax.jit(jax.grad(loss)).lower(weights, pad_lists(lists, sizes))
    counted = lowered.compile().memory_analysis().temp_size_in_bytes
    assert 0.7 < counted / sampling.step_bytes(bench.recipe.network, sizes, 256) < 1.1


def test_repeats_count_once_with_their_fastest_run():
    record = generated.layout_record(0, configs=2)
    record = record.with_measurements(record.configs[[0, 0, 1]], [7, 5, np.nan])
    assert sorted(MeasuredConfigs(record).targets) == [5, record.runtimes[1]]


def test_times_that_float32_would_merge_keep_their_ranks():
    bench = Bench([generated.layout_record(0)])
    (sample,) = bench.samples()
    close = sample._replace(pool=sample.pool._replace(targets=7e10 + np.arange(32.0)))
    assert (np.diff(build_lists([close], bench.recipe).targets) > 0).sum() == 31


@pytest.mark.parametrize(("graphs", "streams"), [(6, 1), (6, 4), (5, 2), (3, 16), (20, 16)])
def test_graphs_come_equally_often_and_each_stream_keeps_to_its_own(graphs, streams):
    drawn = np.array(
        [
            [graph_at(graphs, streams, stream, 0, step) for step in range(3 * graphs)]
            for stream in range(streams)
        ]
    )
    for cycle in np.split(drawn[..., 0], 3, axis=1):
        assert np.bincount(cycle.ravel()).tolist() == [streams] * graphs
    for own, earlier in drawn.transpose(0, 2, 1):
        assert len(set(own)) <= -(-graphs // streams) + 1
        assert earlier.tolist() == [list(own[:at]).count(graph) for at, graph in enumerate(own)]


def test_the_rate_warms_up_and_decays():
    bench = Bench([generated.layout_record(0)], steps=100, warmup=0.1, learning_rate=1.0)
    rates = np.array([bench.task.rates(step).learning_rate for step in range(100)])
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
    (sample,) = bench.samples()
    scores = bench.model.scorer(record.graph, record.configs)(sample.pool.configs)
    difference = np.abs(bench.outcome().scores - scores + scores.mean()).max()
    assert (difference > 1e-3 * scores.std()) == silenced
