"""Each variant of Graph Segment Training against what it must equal."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tests.ranking.models.reference import reference_scores
from tests.stepping import (
    SEGMENTED,
    Bench,
    assert_same_gradients,
    assert_same_outcome,
    assert_same_weights,
)
from tpugraphs.ranking.sharing.states import dense_states
from tpugraphs.ranking.training.sampling import build_lists
from tpugraphs.ranking.training.task import DeviceInput
from tpugraphs.segment.history import Entry
from tpugraphs.segment.partition import partition

# Physics is read from a node's operands before the cut, which `without_cut_edges` cannot imitate.
CUT = SEGMENTED | {"physics": False}
WHOLE = {"prune": False, "physics": False}
PLAIN = CUT | {"history": False, "keep": 1.0}
HISTORICAL = CUT | {"history": True, "keep": 1.0}


def record_of(seed):
    arrays = generated.layout_arrays(seed, configurable=14, edges_per_node=2)
    # A broadcast's features depend on its operand, which `without_cut_edges` would take away.
    arrays["node_opcode"][arrays["node_opcode"] == generated.OPCODE_IDS["broadcast"]] = 2
    return tg.Record.from_arrays(**arrays)


def without_cut_edges(record):
    edges = record.graph.edge_index
    ends = partition(len(record.graph.node_feat), edges, 10, "metis")[edges]
    inside = ends[:, 0] == ends[:, 1]
    assert not inside.all()
    return replace(record, graph=replace(record.graph, edge_index=edges[inside]))


def redrawn(bench, sample, **draw):
    samples = [sample._replace(draw=sample.draw._replace(**draw))]
    return [DeviceInput(samples, build_lists(samples, bench.recipe))]


@pytest.fixture(params=["sum", "pooled"])
def readout(request):
    return request.param


def test_one_segment_equals_whole_graph_training(readout):
    records = [record_of(seed) for seed in range(3)]
    settings = generated.SMALL | {"prune": False, "readout": readout}
    one = tg.train(records, steps=10, overrides=settings | {"when": "always", "segments.nodes": 40})
    assert_same_weights(one, tg.train(records, steps=10, overrides=settings | {"when": "never"}))


def test_all_segments_fresh_equal_the_whole_cut_graph(readout):
    record = record_of(0)
    every = Bench([record], **PLAIN, readout=readout, per_step=8)
    whole = Bench([without_cut_edges(record)], **WHOLE, readout=readout)
    assert len(every.samples()[0].draw.fresh) > 2
    assert_same_outcome(every.outcome(), whole.outcome())


def test_plain_gst_summed_over_the_choice_of_segment_is_the_exact_gradient(readout):
    record = record_of(0)
    bench = Bench([record], **PLAIN, readout=readout)
    exact = Bench([without_cut_edges(record)], **WHOLE, readout=readout).outcome()
    (sample,) = bench.samples()
    everything = set(range(len(sample.segments)))
    outcomes = [
        bench.outcome(redrawn(bench, sample, fresh=(index,), stale=tuple(everything - {index})))
        for index in everything
    ]
    head = {name for name in bench.weights if name.startswith("pooled_head.")}
    # The head sees the whole graph at every choice, so each gives its exact gradient.
    summed = {
        name: sum(each.gradients[name] for each in outcomes)
        / (len(outcomes) if name in head else 1)
        for name in exact.gradients
    }
    assert len(outcomes) > 2
    assert [each.loss for each in outcomes] == pytest.approx([exact.loss] * len(outcomes), rel=1e-4)
    assert_same_gradients(summed, exact.gradients)


@pytest.mark.parametrize("prune", [False, True])
def test_a_fresh_table_gives_plain_gst(readout, prune):
    settings = {"readout": readout, "prune": prune, "learning_rate": 1e-30}
    historical, plain = (Bench([record_of(0)], **v | settings) for v in (HISTORICAL, PLAIN))
    historical.step(0)  # One entry is now written back, and the others are refilled.
    historical.task.counts.clear()
    found = historical.outcome(step=1)
    assert set(historical.task.counts) == {"hits", "age"}
    assert_same_outcome(found, plain.outcome(historical.task.draw(1)))
    assert "hits" not in plain.task.counts


def test_a_constant_added_to_an_entry_changes_no_gradient(readout):
    bench = Bench([record_of(0)], **HISTORICAL, readout=readout)
    before, (sample,) = bench.outcome(), bench.samples()
    entries, segment = bench.task.table._pools[sample.key], sample.draw.stale[0]
    values = entries[segment].values
    entries[segment] = Entry(values + 7 + np.arange(values.shape[1]), 0)
    assert_same_outcome(bench.outcome(), before)
    entries[segment] = Entry(values[::-1], 0)
    assert bench.outcome().loss != pytest.approx(before.loss, rel=1e-3)


@pytest.mark.parametrize("table_mib", [512.0, 0.0005, 0.0])
def test_the_table_never_mixes_graphs_configs_or_segments(table_mib):
    # With frozen weights, every score is the prediction, unless an entry came from elsewhere.
    twins = [replace(record_of(seed), id="same") for seed in (0, 1, 2)]
    settings = {"graphs_per_step": 2, "learning_rate": 1e-30, "table_mib": table_mib}
    bench = Bench(twins, **HISTORICAL | settings)
    for step in range(24):
        lists = [sample.pool for sample in bench.samples(step)]
        predicted = [bench.model.predict(item.graph, item.configs) for item in lists]
        result = bench.task.step(bench.weights, bench.moments, bench.task.inputs(step), step)
        generated.assert_same_scores(result.outputs.scores[:, 0], np.array(predicted))
        assert bench.task.table.size <= table_mib * 2**20
    assert (bench.task.counts["hits"] > 20) == (table_mib > 0)


def test_an_entry_keeps_the_weights_of_its_step_until_it_is_written_back():
    bench = Bench([record_of(0)], **HISTORICAL, learning_rate=0.1, warmup=0.0)
    bench.step(0)
    (sample,) = bench.samples(1)
    before = dict(bench.task.table._pools[sample.key])
    bench.step(1)
    for segment, entry in bench.task.table._pools[sample.key].items():
        assert entry.step == (segment in sample.draw.fresh)
        assert np.array_equal(entry.values, before[segment].values) != entry.step
        assert np.abs(entry.values.mean(axis=0)).max() < 1e-5 * entry.values.std()


@pytest.mark.parametrize("keep", [0.0, 0.5])
def test_dropping_stale_segments_is_unbiased(keep):
    bench = Bench([record_of(0)], **SEGMENTED, keep=keep, steps=1000)
    weights = np.zeros(len(bench.samples()[0].segments))
    for step in range(1000):
        draw = bench.task._sampler.sample(0, step).draw
        weights[list(draw.fresh)] += draw.fresh_weight / 1000
        weights[list(draw.stale)] += 1 / 1000
        assert keep or not draw.stale
    np.testing.assert_allclose(weights, 1, atol=0.15)


def test_tuning_the_head_leaves_the_encoder_and_reads_only_its_final_entries():
    settings = {"readout": "pooled", "steps": 6, "head_tuning": 0.5, "learning_rate": 0.05}
    bench = Bench([record_of(0)], **SEGMENTED | settings)
    for step in range(3):
        bench.step(step)
    trained = jax.device_get(bench.weights)
    for step in range(3, 6):
        (sample,) = bench.samples(step)
        model = replace(bench.model, weights=jax.device_get(bench.weights))
        result = bench.task.step(bench.weights, bench.moments, bench.task.inputs(step), step)
        scores = np.asarray(result.outputs.scores[0, 0])
        generated.assert_same_scores(scores - scores.mean(), model.predict(*sample.pool[:2]))
        bench.weights, bench.moments = result.weights, result.moments
    moved = {name for name in trained if not np.array_equal(trained[name], bench.weights[name])}
    assert moved == {name for name in bench.weights if name.startswith("pooled_head.")} != set()


def test_segments_share_states_exactly_with_attention_and_dropout():
    bench = Bench([record_of(0), record_of(1)], **SEGMENTED, per_step=2, dropout=0.3)
    dense = DeviceInput(bench.samples(), build_lists(bench.samples(), bench.recipe, dense_states))
    assert_same_outcome(bench.outcome(), bench.outcome([dense]))


def test_inference_runs_on_the_cut_graph(readout, tmp_path):
    record = record_of(0)
    Bench([record], **CUT, readout=readout).model.save(tmp_path)
    model, rows = tg.CostModel.load(tmp_path), np.unique(record.configs, axis=0)
    expected = reference_scores(model, without_cut_edges(record).graph, rows)
    generated.assert_same_scores(model.predict(record.graph, rows), expected)
    score = model.scorer(record.graph, context=rows)
    generated.assert_same_scores(np.concatenate([score(rows[:5]), score(rows[5:])]), expected)
