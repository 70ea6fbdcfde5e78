import json
import shutil
import signal

import pytest

import tpugraphs as tg
from benchmarks import recordings
from tests.manual import ROOT
from tests.timing.configs import CONFIGS
from tests.timing.small_networks import learning_from
from tpugraphs.gnn.log import read_log
from tpugraphs.gnn.task import Task
from tpugraphs.programs import families
from tpugraphs.timing.learning import calibration, fitting, storage, task

LLAMA = "llama-1b"
STORED = ROOT / "tests/stored/calibration-1"
OWN = """
import jax.numpy as jnp
def build():
    return lambda x: jnp.sort(jnp.tanh(x @ x)), (jnp.ones((200, 200)),)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_sharded_step_with_a_scan_and_pallas_kernels_on_16_chips(run, tmp_path):
    flags = "--device tpu-v5e:4x4 --mesh data=8,model=2 --plot a.png --trace a.json --json"
    found = run(f"estimate {flags}", LLAMA)
    assert (found["device"], found["route"], found["unknown"]) == ("tpu-v5e:4x4", "predicted", [])
    assert found["fits"]
    # By hand: 1.236e9 weights, of which 0.973e9 are in layers that run their forward pass twice.
    tokens, attention = 32 * 2048, 16 * 16 * 2048 * 2048
    flops = tokens * (6 * 1.236e9 + 2 * 0.973e9 + attention) / 16
    assert sum(k["flops"] * k["count"] for k in found["kernels"]) == pytest.approx(flops, rel=0.1)
    assert 1 < found["seconds"] / (flops / 197e12) < 5
    assert found["peak_bytes"] > 12 * 1.236e9 / 16
    calls = [kernel for kernel in found["kernels"] if kernel["opcode"] == "custom-call"]
    assert sum(kernel["count"] for kernel in calls) == 16 * 3  # Forwards twice, backwards once.
    assert all("transformer/" in kernel["source"] for kernel in found["kernels"][:5])
    assert {"matrix", "memory", "network"} <= {kernel["bound"] for kernel in found["kernels"]}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "a.json").read_text())["traceEvents"]


def test_a_config_is_a_target_and_one_measured_step_corrects_others(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gpt2"][0]))
    line = "estimate config.json --device v5e-4 --slices 2 --json --option"
    small, large = (run(f"{line} batch={batch}") for batch in (32, 64))
    assert (small["slices"], small["device"], small["unknown"]) == (2, "tpu-v5e:2x2", [])
    run(f"{line} batch=32 --measured {1.5 * small['seconds']} --save-model mine")
    corrected = run(f"{line} batch=64 --model mine")
    assert corrected["seconds"] == pytest.approx(1.5 * large["seconds"], rel=0.02)


def test_the_terminal_shows_the_total_the_split_and_the_top_kernels(run):
    printed = run("estimate attention-small --device tpu-v6e --top 2").out
    for part in (
        "attention-small on tpu-v6e takes",
        "fits in the 31.2 GiB",
        "bounds it",
        " others",
    ):
        assert part in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("estimate mlp-small --device tpu-v9", "no such device"),
        (
            f"estimate {LLAMA} --device tpu-v5e:4x4 --mesh data=4,model=2",
            "8 devices, but the slice",
        ),
        (f"estimate {LLAMA} --mesh data=64", "this machine has"),
        (f"estimate {LLAMA} --mesh data=2,data=2", "each axis once"),
        (f"estimate {LLAMA} --device v5e-8 --option remat=some", "remat is 'some'"),
        (f"estimate {LLAMA} --device v5e-8 --option colour=red", "colour"),
        (f"estimate {LLAMA} --device v5e-8 --option batch=12", "12 cannot be divided by 8"),
        (f"estimate {LLAMA} --device v5e-8 --measured 1", "go together"),
        ("estimate mlp-small --device v5e --loop nothing=3", "no loop called 'nothing'"),
        (f"estimate {LLAMA} --device tpu-v5e --mesh x=4", "has an axis 'x'"),
        (
            f"estimate {LLAMA} --device tpu-v5e --mesh data=3,model=1",
            "2,048 cannot be divided by 3",
        ),
        ("estimate nothing.hlo", "nothing.hlo: no such"),
        ("estimate mlp-small --plot a.txt", "ends in .png"),
        (f"estimate mlp-small --model {STORED}/../model-1-tile", "one that ranks configs"),
        ("estimate mlp-small --device v5e --device=v6e", "--device is given twice"),
        ("estimate mlp-small --by layer", "cannot be listed by layer"),
        (f"estimate {LLAMA} --device tpu-v6e --mesh data=512,model=1", "the largest slice"),
        (f"estimate {STORED}/profiles/mlp-00000.times.csv", "is a profile"),
        ("calibrate --out a --minutes 0", "above 0"),
        (f"train {STORED}/profiles --out a --recipe tile", "--recipe is for records"),
        (f"crossval {STORED}/profiles --folds 99", "must be from 2 to 6"),
        (f"train {STORED}/profiles --out {STORED}", "already holds a model"),
    ],
)
def test_bad_input_is_refused(run, line, message):
    assert message in run(line, status=2).err


def test_profiles_go_through_inspect_train_evaluate_and_crossval(run, tmp_path):
    recordings.write_xplane(tmp_path / "job.xplane.pb", 2)
    (described,) = run("inspect job.xplane.pb --json")
    assert (described["name"], described["kernels"]) == ("jit_step", 200)
    before = run("evaluate job.xplane.pb --plots plots --json")
    losses = [k["measured_seconds"] - k["seconds"] for k in before["programs"][0]["kernels"]]
    assert losses == sorted(losses, reverse=True)
    assert (tmp_path / "plots/kernels.png").exists()
    assert "tpu-v5e" in run("train job.xplane.pb --init time --out better").out
    after = run("evaluate job.xplane.pb --model better --json")
    errors = [each["summary"]["programs"]["median_error"] for each in (before, after)]
    assert errors[1] < errors[0] / 5
    assert "add.200" in run("evaluate job.xplane.pb").out

    first, again = (run(f"crossval {STORED}/profiles --folds 2 --out folds --json") for _ in "12")
    assert len({each["name"] for each in first["programs"]}) == len([*STORED.glob("*/*.csv")])
    assert first["summary"]["kernels"] == pytest.approx(again["summary"]["kernels"], rel=1e-4)
    assert len([*tmp_path.glob("folds/fold-*.json")]) == 2


def test_the_datasets_tile_kernels_are_profiles_of_a_v3(run, sample):
    found = run("evaluate --device tpu-v3 --json", sample / "pb/op_tuning_data.pb")
    assert [each["device"] for each in found["programs"]] == ["tpu-v3"] * 15


def test_calibrate_resumes_without_measuring_twice_and_learns_the_users_program(
    run, tmp_path, monkeypatch
):
    few = {
        name: families.FAMILIES[name]
        for name in ("elementwise", "reduction", "contraction", "rearrangement")
    }
    for module in (families, calibration):
        monkeypatch.setattr(module, "FAMILIES", few)
    monkeypatch.setattr(families, "VARIED", [])
    (tmp_path / "own.py").write_text(OWN)
    line = "calibrate own.py:build --out here --minutes 0.001"
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "_fit", lambda *_: 1 / 0)
        run(line, status=1)
    measured = calibration.measured
    monkeypatch.setattr(calibration, "measured", None)
    report = run(f"{line} --json")
    assert (report["programs"], report["left_out"]["programs"]["count"]) == (5, 1)
    assert "left out" in run(line).out
    found = run("estimate own.py:build --model here --json")
    assert found["checked"]
    kernels = tg.TimeModel.load("here").evaluate("here/profiles/own-own.build.times.csv")
    slowest = kernels.loc[kernels.measured_seconds.idxmax()]
    assert slowest.seconds == pytest.approx(slowest.measured_seconds, rel=0.3)
    assert "seed 0" in run(f"{line} --seed 1", status=2).err

    monkeypatch.setattr(calibration, "measured", measured)
    (tmp_path / "edited").mkdir()
    (tmp_path / "edited/own.py").write_text(OWN.replace("jnp.sort", "jnp.sin"))
    run(line.replace("own.py", "edited/own.py"))
    kernels = tg.TimeModel().evaluate("here/profiles/own-own.build.times.csv")
    assert "sort" not in {*kernels.opcode}


@pytest.mark.parametrize("version", [1, 2])
def test_a_calibration_of_every_format_still_reports(run, tmp_path, monkeypatch, version):
    shutil.copytree(STORED, tmp_path / "old")
    shutil.copy(STORED.with_name(f"calibration-{version}") / "calibration.json", tmp_path / "old")
    state = json.loads((tmp_path / "old/calibration.json").read_text())
    monkeypatch.setattr(calibration, "describe_device", lambda _: "another machine")
    assert "was calibrated" in run("calibrate --out old --minutes 0.001", status=2).err
    monkeypatch.setattr(calibration, "describe_device", lambda _: state["machine"])
    assert (
        run("calibrate --out old --minutes 0.001 --json")["left_out"] == state["report"]["left_out"]
    )


@pytest.mark.parametrize(
    "flag", ["--plot a.png", "--plot a.svg", "--plot a.pdf", "--trace a.json", "--trace a.json.gz"]
)
def test_a_plot_or_a_trace_replaces_only_its_like_unless_asked(run, tmp_path, flag):
    line, path = f"estimate mlp-small --device tpu-v5e {flag}", tmp_path / flag.split()[1]
    path.write_text("precious")
    assert "--overwrite" in run(line, status=2).err
    assert path.read_text() == "precious"
    run(f"{line} --overwrite")
    run(line)


def test_nothing_else_is_overwritten_either(run, tmp_path):
    recordings.write_trace(target := tmp_path / "job.trace.json", 1)
    (picture := tmp_path / "kernels.png").write_text("precious")
    before = target.read_bytes()
    for line, cause in [
        ("estimate job.trace.json --trace ./job.trace.json --overwrite", "the target itself"),
        ("estimate mlp-small --device v5e --trace job.trace.json", "--overwrite"),
        ("compare llama-1b --mesh data,model --device v5e-8 --plot kernels.png", "--overwrite"),
        ("evaluate job.trace.json --device v5e --plots .", "--overwrite"),
    ]:
        assert cause in run(line, status=2).err
    assert (target.read_bytes(), picture.read_text()) == (before, "precious")


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("ending", ["Ctrl-C", "killed"])
def test_training_on_profiles_resumes_to_the_same_model(run, tmp_path, monkeypatch, ending):
    def interrupted(self, *args):
        if args[-1] == 25 and ending == "killed":
            raise SystemExit(137)
        if args[-1] == 25:
            signal.raise_signal(signal.SIGINT)
        return Task.step(self, *args)

    monkeypatch.setattr(fitting, "fit_assumptions", learning_from(10))
    monkeypatch.setattr(task, "_STEPS_BETWEEN_CHECKPOINTS", 10)
    recordings.write_xplane(tmp_path / "job.xplane.pb", 1)
    line = "train job.xplane.pb --steps 40 --out"
    run(f"{line} whole")
    with monkeypatch.context() as patch:
        patch.setattr(task.TimeTask, "step", interrupted)
        run(f"{line} parts", status=137 if ending == "killed" else 130)
    assert "unfinished run" in run(f"{line} parts", status=2).err
    assert "the seed was 0" in run(f"{line} parts --resume --seed 1", status=2).err
    assert f"step {20 if ending == 'killed' else 26}." in run(f"{line} parts --resume").err
    assert "already finished" in run(f"{line} parts --resume").err

    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert (parts / "time-model.json").read_text() == (whole / "time-model.json").read_text()
    assert storage.read(parts)["tpu-v5e"].network.weights["last.kernel"].any()
    losses = [[(x["step"], x["loss"]) for x in read_log(each)] for each in (whole, parts)]
    assert losses[0] == losses[1]
    assert losses[0][-1][1] < losses[0][0][1]
    assert tg.plot_learning(parts).axes
    assert [*parts.glob("tensorboard/*")]
    assert "jit" not in (parts / "run.json").read_text()
