import json

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tests.generated import SMALL, layout_arrays, layout_record
from tpugraphs.gnn.task import Task

RECORDS = [layout_record(seed) for seed in range(6)]
UNSEEN = [layout_record(seed) for seed in range(10, 15)]
FAST = SMALL | {"learning_rate": 5e-3}


def scores(model):
    return model.predict(UNSEEN[0].graph, UNSEEN[0].configs)


def tau(model, records=UNSEEN):
    return tg.evaluate(model, records).kendall_tau.mean()


def read_log(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def reversed_labels(seed):
    arrays = layout_arrays(seed)
    return tg.Record.from_arrays(**arrays | {"config_runtime": 3e10 - arrays["config_runtime"]})


@pytest.mark.parametrize("loss", ["pairwise_hinge", "pairwise_logistic", "list_mle", "mse"])
def test_every_loss_learns_a_planted_layout_rule(loss):
    # Squared error needs runtimes that differ by more than the planted ones' fifth digit.
    records = [
        tg.Record(record.id, record.graph, record.configs, record.runtimes - 10**10 + 10**5)
        for record in RECORDS
    ]
    model = tg.train(records, steps=300, overrides=FAST | {"loss": loss})
    generated.assert_learned(model, UNSEEN, 0.7)


def test_a_tile_model_learns_a_planted_rule_on_kernels_it_has_not_seen():
    kernels = [generated.tile_record(seed) for seed in range(100)]
    model = tg.train(
        kernels[:80], steps=500, overrides={"width": 32, "layers": 1, "learning_rate": 5e-3}
    )
    generated.assert_learned(model, kernels[80:], 0.8)
    assert tg.evaluate(model, kernels[80:]).slowdown_5.mean() < 0.02


@pytest.mark.slow
def test_training_improves_the_ranking_of_a_real_program_that_it_has_not_seen(real):
    model = tg.train([real(name) for name in ("alexnet", "mask_rcnn", "resnet50", "unet3d")])
    generated.assert_learned(model, real("efficientnet"), 0.45, gain=0.01)


@pytest.mark.parametrize("settings", [{}, {"members": 2}, {"network": "tgraph"}], ids=str)
def test_the_untrained_model_is_where_training_starts(settings):
    overrides = SMALL | settings | {"learning_rate": 1e-20}
    start = tg.train(RECORDS[0], steps=1, seed=3, overrides=overrides)
    for name, array in start.untrained(seed=3).weights.items():
        np.testing.assert_allclose(array, start.weights[name], atol=1e-12)


def test_the_seed_fixes_the_model():
    first, again, other = (
        scores(tg.train(RECORDS, steps=5, overrides=SMALL, seed=seed)) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_validation_keeps_the_best_weights_not_the_last(layout_model, tmp_path):
    # Training unlearns the rule, so every check is worse than the one before.
    wrong = [reversed_labels(seed) for seed in range(6)]
    overrides = FAST | {"every": 10}
    model = tg.train(
        wrong, steps=100, overrides=overrides, init=layout_model, valid=UNSEEN, out=tmp_path
    )
    checks = [line["valid_kendall_tau"] for line in read_log(tmp_path)]
    assert len(checks) == 10
    assert checks[-1] < max(checks) - 0.5
    # The best weights of all are those that it started from.
    generated.assert_same_scores(scores(model), scores(layout_model))
    np.testing.assert_array_equal(scores(tg.CostModel.load(tmp_path)), scores(model))


def test_init_continues_from_a_model_and_leaves_it_alone(layout_model):
    before = scores(layout_model)
    overrides = {"training.configs_per_graph": 32, "learning_rate": 1e-9}
    continued = tg.train(UNSEEN[1], "layout", steps=2, overrides=overrides, init=layout_model)
    generated.assert_same_scores(scores(continued), before)
    np.testing.assert_array_equal(scores(layout_model), before)


def test_an_override_of_the_init_models_settings_is_applied_or_refused(layout_model):
    def continued(recipe=None, **overrides):
        overrides |= {"training.configs_per_graph": 32, "learning_rate": 1e-9}
        return tg.train(UNSEEN[1], recipe, steps=1, overrides=overrides, init=layout_model)

    changed = continued(search_signs=False, hops=2, width=16).spec
    assert (changed.model.search_signs, changed.inputs.hops) == (False, 2)
    assert layout_model.spec.model.search_signs
    for key, value in {"width": 8, "attention": True, "members": 2, "physics": False}.items():
        with pytest.raises(tg.InputError, match=f"{key} is .* in the init model"):
            continued(**{key: value})
    with pytest.warns(UserWarning, match=r"replace the recipe's: .*model\.width"):
        continued("layout")


def test_statistics_come_from_the_training_graphs_and_are_not_trained(layout_model):
    start = tg.train(RECORDS, steps=1, overrides=SMALL)
    mean = layout_model.weights["standardiser.mean"]
    np.testing.assert_array_equal(mean, start.weights["standardiser.mean"])
    assert mean[13] == pytest.approx(np.log(2))


@pytest.mark.parametrize("bad_step", [0, 7, 10])
def test_a_non_finite_loss_keeps_the_last_good_weights(tmp_path, monkeypatch, bad_step):
    def step(optimiser, weights, moments, batch, index, real=Task.step):
        went_in.append(weights)
        result = real(optimiser, weights, moments, batch, index)
        return result._replace(loss=np.nan) if index == bad_step else result

    went_in = []
    monkeypatch.setattr(Task, "step", step)
    with pytest.raises(tg.DivergenceError, match="learning_rate") as caught:
        tg.train(RECORDS, steps=10, overrides=SMALL, out=tmp_path)
    for model in (caught.value.model, tg.CostModel.load(tmp_path)):
        for name, expected in went_in[max(bad_step - 1, 0)].items():
            np.testing.assert_array_equal(model.weights[name], expected)


def test_records_with_nothing_to_learn_are_left_out():
    unlabelled = tg.Record("blank", RECORDS[0].graph, RECORDS[0].configs)
    useless = [unlabelled, layout_record(7, configs=1)]
    with pytest.warns(UserWarning, match="blank has no runtimes; program7 has no two configs"):
        with_them = tg.train([*useless, *RECORDS], steps=3, overrides=SMALL)
    np.testing.assert_array_equal(
        scores(with_them), scores(tg.train(RECORDS, steps=3, overrides=SMALL))
    )


def test_kinds_cannot_be_mixed(layout_model):
    kernel = generated.tile_record(0)
    for records, arguments in [
        ([RECORDS[0], kernel], {}),
        (kernel, {"recipe": "layout"}),
        (kernel, {"init": layout_model}),
        (RECORDS, {"valid": kernel}),
    ]:
        with pytest.raises(tg.InputError, match=r"program0_0.* is a tile record"):
            tg.train(records, **arguments)
