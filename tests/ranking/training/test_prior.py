"""Training cannot run away from the physical terms, nor end worse than it began."""

import json
import logging

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tpugraphs import cli
from tpugraphs.gnn.log import read_log
from tpugraphs.ranking.features.search import count_decisions

WITH_TERMS = generated.SMALL | {"terms": True, "steps": 100}


def furthest_departure(records, prior):
    model = tg.train(records, overrides=WITH_TERMS | {"prior": prior})
    moved = model.weights["further.overall"] - model.untrained().weights["further.overall"]
    return float(np.abs(moved).max())


def test_the_terms_move_only_as_far_as_the_decisions_have_earned():
    records = [generated.layout_record(seed) for seed in range(2)]  # Each has 8 decisions.
    assert furthest_departure(records, prior=0) > 2
    assert 0.1 < furthest_departure(records, prior=16) < 1.1
    assert furthest_departure(records, prior=32) < 0.02


def test_nodes_that_change_together_are_one_decision():
    options = generated.layout_record(0).configs.options
    free = np.random.default_rng(0).integers(4, size=(200, 3))
    choices = np.column_stack([free, free, (free[:, 0] + 1) % 4, np.zeros(200, int)])
    assert count_decisions(tg.Configs.from_choices(options, choices)) == 3


@pytest.fixture
def contrary(tmp_path):
    """Training records, and validation records whose order is the untrained model's own."""
    records = [generated.layout_record(seed) for seed in range(2)]
    untrained = tg.train(records, steps=1, overrides=generated.SMALL).untrained()
    for split, sign in (("train", -1), ("valid", 1)):
        (tmp_path / split).mkdir()
        for record in records:
            scores = untrained.predict(record.graph, record.configs)
            runtimes = np.exp(sign * scores / scores.std())
            tg.Record("", record.graph, record.configs, runtimes).save(
                tmp_path / split / f"{record.id}.npz"
            )
    return untrained


def test_a_run_that_only_gets_worse_keeps_its_starting_weights(contrary, tmp_path, caplog):
    settings = generated.SMALL | {"steps": 40, "every": 20, "learning_rate": 0.01}
    with caplog.at_level(logging.WARNING):
        model = tg.train(tmp_path, overrides=settings, out=tmp_path / "run")
    assert "the starting weights are kept" in caplog.text
    assert model.spec.provenance["step"] == 0
    last = read_log(tmp_path / "run")[-1]
    assert last["valid_kendall_tau"] < 0.9 < last["start_valid_kendall_tau"]
    record = generated.layout_record(0)
    scores = (x.predict(record.graph, record.configs) for x in (model, contrary))
    generated.assert_same_scores(*scores)


def test_the_command_reports_that_the_start_was_kept(contrary, tmp_path, capsys):
    settings = ["--steps=40", "--set=width=16", "--set=training.configs_per_graph=32"]
    arguments = ["train", str(tmp_path), f"--out={tmp_path}/run", "--set=learning_rate=0.01"]
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([*arguments, *settings, "--json"])
    kept = json.loads(capsys.readouterr().out)["kept"]
    assert (kept["step"], kept["valid_kendall_tau"]) == (0, pytest.approx(1, abs=0.02))
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([*arguments, *settings, "--resume"])
    assert "the starting weights" in capsys.readouterr().out
