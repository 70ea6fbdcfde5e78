"""The whole contest, on generated files of all five collections."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tests.manual import ROOT
from tpugraphs import cli
from tpugraphs.data.record import COLLECTIONS
from tpugraphs.ranking.contest import run, training
from tpugraphs.ranking.contest.budget import Budget
from tpugraphs.ranking.contest.state import Request, read_state
from tpugraphs.ranking.evaluation import kaggle
from tpugraphs.ranking.training.task import RankingTask

STORED = ROOT / "tests/stored/contest-1"
# Without attention, terms and pairs, the layout network is one that other tests have compiled.
TINY = generated.SMALL | {"layers": 1, "attention": False, "pairs": False, "terms": False}
TINY |= {"dropout": 0.0, "graphs_per_step": 1, "checkpoint_every": 2, "loss": "pairwise_logistic"}
SETTINGS = {"members": 2, "steps": 4, "overrides": TINY, "progress": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("contest")
    for collection in COLLECTIONS:
        kind, source, *_ = collection.split(":")
        arrays = generated.tile_arrays if kind == "tile" else generated.layout_arrays
        for seed, split in enumerate(["train", "train", "train", "valid", "test"]):
            name = f"{source}{seed}_0.npz" if kind == "tile" else f"{source}{seed}.npz"
            generated.save(root / "npz" / collection.replace(":", "/") / split / name, arrays(seed))
    (root / "eval_indices").mkdir()
    (root / "eval_indices/xla_default.json").write_text(json.dumps({"xla3": list(range(20))}))
    return root


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, tg.contest(data, out, **SETTINGS)


def test_it_trains_judges_and_writes_a_submission_that_score_accepts(data, finished):
    out, result = finished
    assert sorted(tg.score(result.submission, data).collection) == sorted(COLLECTIONS)
    model = tg.CostModel.load(out / "models/layout-xla-default")
    assert model.spec.model.members == 2
    valid = tg.load_all(data, collection="layout:xla:default", split="valid")
    tau = tg.evaluate(model, valid, indices=data / "eval_indices").kendall_tau.mean()
    assert result.standings.ours["layout:xla:default"] == pytest.approx(tau)
    assert result.standings["1st"]["layout mean"] == 0.674
    assert not result.standings.comparable.any()
    assert (result.forecast.seconds > 0).all()


def test_members_hold_out_different_programs_in_every_stage_and_never_see_valid(finished):
    out, _ = finished
    held_out = []
    for member in ("member-1", "member-2"):
        runs = [json.loads(x.read_text())["asked"] for x in out.glob(f"{member}/layout*/run.json")]
        taught, validated = (
            {name.rpartition(":")[2] for asked in runs for name, _ in asked[role]}
            for role in ("training", "validation")
        )
        assert (len(runs), len(taught), len(validated)) == (5, 4, 2)
        assert not {"xla3", "nlp3"} & (taught | validated)
        assert sum(asked["settings"]["the init model"] is not None for asked in runs) == 4
        held_out.append(validated)
    assert not held_out[0] & held_out[1]


def test_it_resumes_in_each_stage_and_ends_with_the_same_submission(
    data, finished, tmp_path, monkeypatch
):
    calls = Counter()

    def failing(owner, name, *numbers):
        real = getattr(owner, name)

        def stand_in(*args, **keywords):
            calls[name] += 1
            if calls[name] in numbers:
                raise ConnectionError(name)
            return real(*args, **keywords)

        monkeypatch.setattr(owner, name, stand_in)

    failing(run, "measure_pace", 2)
    failing(training, "check_records", 2)
    failing(RankingTask, "lists", 23, 33, 51)  # These fall in the joint, a tuning and the tile run.
    failing(run, "standings_of", 1)
    failing(kaggle, "checked_scores", 3)
    for _ in range(7):
        with pytest.raises(ConnectionError):
            tg.contest(data, tmp_path, **SETTINGS)
    resumed = tg.contest(data, tmp_path, **SETTINGS)
    assert resumed.submission.read_bytes() == finished[1].submission.read_bytes()
    np.testing.assert_array_equal(resumed.standings.ours, finished[1].standings.ours)


def test_the_command_prints_its_forecast_before_the_standings(data, finished, capsys):
    settings = [f"--set={key}={value}" for key, value in TINY.items()]
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(
            ["contest", str(data), f"--out={finished[0]}", "--members=2", "--steps=4", *settings]
        )
    printed = capsys.readouterr().out
    assert printed.index("of disk") < printed.index("1st") < printed.index("submission.csv")
    assert "cannot all be compared" in printed


def test_other_settings_or_other_files_in_the_folder_are_refused(data, finished, tmp_path):
    with pytest.raises(tg.InputError, match="members was 2, and is now 3"):
        tg.contest(data, finished[0], **SETTINGS | {"members": 3})
    (tmp_path / "submission.csv").write_text("mine")
    with pytest.raises(tg.InputError, match="holds files that are no contest's"):
        tg.contest(data, tmp_path, **SETTINGS)
    with pytest.raises(tg.InputError, match="no training files of the dataset"):
        tg.contest(data / "npz/tile/xla/test", tmp_path / "new")
    with pytest.raises(tg.InputError, match="hours is 0"):
        tg.contest(data, tmp_path / "new", hours=0)


def stored_state():
    asked = Request(**json.loads((STORED / "contest.json").read_text())["asked"])
    return read_state(STORED, asked)


def test_the_first_format_opens():
    state = stored_state()
    assert (state.members, set(state.paces), len(state.begun)) == (2, set(COLLECTIONS), 12)


@pytest.mark.parametrize("hours", [0.5, 2, 10, 1000])
def test_a_budget_is_kept_and_used(hours):
    pace = {"step_seconds": 0.02, "compiling_seconds": 10, "scoring_seconds": 1e-4}
    paces = {name: x.model_copy(update=pace) for name, x in stored_state().paces.items()}
    budget = Budget(paces, {})
    members, steps = budget.fitted_to(hours, None)
    needed_hours = budget.total_seconds(steps, members) / 3600
    assert needed_hours <= hours
    assert needed_hours > 0.85 * hours or (members, steps) == budget.fitted_to(None, None)


def test_later_runs_are_cut_if_earlier_ones_were_slow(data, finished, tmp_path, monkeypatch):
    shutil.copy(finished[0] / "contest.json", tmp_path)
    fields = json.loads((tmp_path / "contest.json").read_text())
    fields["asked"]["overrides"]["training.steps"] = 20
    (tmp_path / "contest.json").write_text(json.dumps(fields | {"begun": {}}))
    monkeypatch.setattr(training, "read_log", lambda _: [{"seconds": 3600}])
    tg.contest(data, tmp_path, **SETTINGS | {"members": 1, "steps": 20, "hours": 1})
    first, *later = json.loads((tmp_path / "contest.json").read_text())["begun"].values()
    assert (first, set(later)) == (20, {10})


def test_score_reads_the_dataset_that_the_variable_names(data, finished, monkeypatch, capsys):
    monkeypatch.setenv("TPUGRAPHS_DATA", str(data))
    totals = []
    for flags in ([], ["--form-only"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(["score", str(finished[1].submission), "--json", *flags])
        totals.append(json.loads(capsys.readouterr().out)["total"])
    assert totals[0] is not None
    assert totals[1] is None
