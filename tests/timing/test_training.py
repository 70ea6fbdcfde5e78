"""Training on profiles has what the shared trainer gives: checkpoints, resuming and a log."""

import json
import signal

import pytest

import tpugraphs as tg
from tests.manual import ROOT
from tests.ranking.training.launching import finish, saves, started, wait_until
from tests.timing.small_networks import learning_from
from tpugraphs.gnn.log import read_log
from tpugraphs.timing.learning import fitting, task

PROFILES = ROOT / "tests/stored/calibration-1/profiles"
SMALL = (
    "import sys; from tpugraphs.cli import main;"
    "from tpugraphs.timing.learning import fitting, task;"
    "from tests.timing.small_networks import learning_from;"
    "fitting.fit_assumptions = learning_from(20);"
    "task._STEPS_BETWEEN_CHECKPOINTS = 10; main(sys.argv[1:])"
)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(fitting, "fit_assumptions", learning_from(20))
    monkeypatch.setattr(task, "_STEPS_BETWEEN_CHECKPOINTS", 10)


def outcome(folder):
    """The description names the weights by their checksum."""
    log = [{k: v for k, v in line.items() if "seconds" not in k} for line in read_log(folder)]
    return json.loads((folder / "time-model.json").read_text()), log


def test_ctrl_c_saves_and_the_run_resumes_to_the_same_model(tmp_path, monkeypatch, interruptible):
    def signalling(self, weights, moments, inputs, step, real=task.TimeTask.step):
        if step == 24:
            signal.raise_signal(signal.SIGINT)
        return real(self, weights, moments, inputs, step)

    tg.TimeModel.train(PROFILES, steps=45, out=tmp_path / "calm")
    with monkeypatch.context() as patch:
        patch.setattr(task.TimeTask, "step", signalling)
        with pytest.raises(KeyboardInterrupt):
            tg.TimeModel.train(PROFILES, steps=45, out=(out := tmp_path / "stopped"))
    assert "25" in saves(out)
    with pytest.raises(tg.InputError, match="the steps was 45, and is now 46"):
        tg.TimeModel.train(PROFILES, steps=46, out=out, resume=True)
    tg.TimeModel.train(PROFILES, steps=45, out=out, resume=True)
    assert outcome(out) == outcome(tmp_path / "calm")
    log = read_log(out)
    assert [line["step"] for line in log] == [20, 40, 45]
    assert log[-1]["loss"] < log[0]["loss"]
    assert any((out / "tensorboard").iterdir())
    assert tg.plot_learning(out).axes


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_model(tmp_path):
    def command(out):
        return ["-c", SMALL, "train", PROFILES, "--steps=300", "--resume", f"--out={out}"]

    with started(command(tmp_path / "calm")) as process:
        finish(process)
    out = tmp_path / "killed"
    for _ in range(2):
        seen = saves(out)
        with started(command(out)) as process:
            wait_until(lambda seen=seen: any(map(str.isdecimal, saves(out) - seen)), process)
    assert not (out / "time-model.json").exists()
    with started(command(out)) as process:
        assert "Resuming at step" in finish(process)
    assert outcome(out) == outcome(tmp_path / "calm")
