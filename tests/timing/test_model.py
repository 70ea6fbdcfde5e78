import json
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import tpugraphs as tg
from benchmarks import recordings, tpu_programs
from benchmarks.published.tables import described
from tests.manual import ROOT
from tests.timing.programs import array, dense
from tests.timing.small_networks import learning_from
from tpugraphs.timing.learning import fitting
from tpugraphs.timing.model.network import Architecture
from tpugraphs.timing.time_model import compared

STORED = ROOT / "tests/stored"


def errors(table, column="seconds"):
    return np.abs(table[column] / table.measured_seconds - 1)


@pytest.fixture
def recording(tmp_path):
    recordings.write_xplane(path := tmp_path / "someone.xplane.pb", 2)
    return path


def test_one_profile_improves_its_own_kernels_and_spares_the_others(recording):
    model, matmul = tg.TimeModel.pretrained(), (dense, array(8192, 8192), array(8192, 8192))
    before = errors(model.evaluate(recording)).median()
    others = [tg.estimate(*matmul, device=name).seconds for name in ("tpu-v5e", "tpu-v4")]
    assert model.update(recording) is model
    assert errors(model.evaluate(recording)).median() < min(0.03, before / 4)
    after = [tg.estimate(*matmul, device=n, model=model).seconds for n in ("tpu-v5e", "tpu-v4")]
    assert after == [pytest.approx(others[0], rel=0.2), others[1]]
    assert model.devices["tpu-v5e"] == tg.TimeModel.pretrained().devices["tpu-v5e"] + 1


def test_a_later_measurement_replaces_an_earlier_one(recording):
    (first,) = tg.load_profiles(recording)
    slower = {
        kernel: each._replace(seconds=3 * each.seconds) for kernel, each in first.timings.items()
    }
    second = replace(first, timings=slower)
    assert errors(tg.TimeModel().update(first).update(second).evaluate(second)).median() < 0.05


def test_the_network_learns_what_no_roofline_can_and_is_stored_whole(tmp_path, monkeypatch):
    """These generated times tell two ops apart that the roofline counts alike."""
    monkeypatch.setattr(fitting, "fit_assumptions", learning_from(40))

    def profile(function, rows):
        seconds = (3 if function is jnp.maximum else 1) * rows * 2e-8
        return described(
            f"{function} {rows}", "tpu-v5e", seconds, function, *[array(rows, 1024)] * 2
        )

    model = tg.TimeModel.train(
        [profile(f, 1024 + 64 * n) for f in (jnp.add, jnp.maximum) for n in range(30)], steps=150
    )
    model.save(tmp_path)
    for each in (model, tg.TimeModel.load(tmp_path)):
        found = [
            tg.estimate(f, *[array(2016, 1024)] * 2, device="tpu-v5e", model=each).seconds
            for f in (jnp.add, jnp.maximum)
        ]
        assert found == pytest.approx([2016 * 2e-8, 2016 * 6e-8], rel=0.12)
    far = dense, array(8192, 8192), array(8192, 8192)
    assert 1 < tg.estimate(*far, device="tpu-v5e", model=model).seconds / (2 * 8192**3 / 197e12) < 2


def test_a_saved_model_holds_no_text_of_a_profile_and_is_not_replaced_unasked(recording, tmp_path):
    model = tg.TimeModel.train(recording)
    assert model.evaluate(recording).source[0] == recordings.SOURCE
    model.save(folder := tmp_path / "model")
    content = b"".join(path.read_bytes() for path in folder.iterdir())
    assert not [
        word for word in (b"someone", b"private", b"jit_step", b".py", b"/tmp") if word in content
    ]
    np.testing.assert_allclose(
        tg.TimeModel.load(folder).evaluate(recording).seconds,
        model.evaluate(recording).seconds,
        1e-5,
    )
    with pytest.raises(tg.InputError, match="already holds a model"):
        tg.TimeModel.pretrained().save(folder)
    with pytest.raises(tg.InputError, match="one that predicts times"):
        tg.CostModel.load(folder)


def test_the_first_format_still_gives_its_times():
    model = tg.TimeModel.load(STORED / "calibration-1")
    expected = json.loads((STORED / "calibration-1/seconds.json").read_text())
    found = model.evaluate(STORED / "calibration-1/profiles").sort_values(["program", "name"])
    np.testing.assert_allclose(found.seconds, expected, rtol=1e-3)


def test_the_second_format_gives_its_times_with_an_architecture_of_its_own():
    folder = STORED / "time-model-2"
    stored = json.loads((folder / "time-model.json").read_text())["devices"]["cpu"]
    assert stored["architecture"] != Architecture().model_dump()
    found = tg.TimeModel.load(folder).evaluate(STORED / "calibration-1/profiles")
    expected = json.loads((folder / "seconds.json").read_text())
    np.testing.assert_allclose(found.sort_values(["program", "name"]).seconds, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(format_version=99), "Upgrade"),
        (lambda fields: fields.update(weights="../x"), "bad weights"),
        (lambda fields: fields["devices"]["cpu"]["roofline"].pop("read"), "does not agree"),
        (lambda fields: fields["devices"]["cpu"]["roofline"].update(read=-1.0), "bad devices.cpu"),
        (lambda fields: fields["devices"].update(gpu=fields["devices"]["cpu"]), "does not agree"),
    ],
)
def test_a_damaged_model_is_refused(tmp_path, change, message):
    shutil.copytree(STORED / "calibration-1", tmp_path, dirs_exist_ok=True)
    change(fields := json.loads((path := tmp_path / "time-model.json").read_text()))
    path.write_text(json.dumps(fields))
    with pytest.raises(tg.InputError, match=f"time-model.json: .*{message}"):
        tg.TimeModel.load(tmp_path)


def test_a_profile_of_an_unnamed_or_unknown_device_says_so(tmp_path):
    recordings.write_trace(tmp_path / "a.trace.json", 1)
    with pytest.warns(UserWarning, match="No device is named in jit_step"):
        tg.TimeModel().evaluate(tmp_path / "a.trace.json")
    recordings.write_xplane(path := tmp_path / "a.xplane.pb", 1, "TPU v99")
    with pytest.raises(tg.InputError, match="'TPU v99', which is not known"):
        tg.TimeModel.train(path)
    assert tg.TimeModel.train(path, device="tpu-v6e").devices == {"tpu-v6e": 1}


def test_the_shipped_model_is_in_step_with_the_code(timings, monkeypatch):
    """It has learned from these, so this shows no accuracy. It fails if the features change."""
    monkeypatch.setenv("TPUGRAPHS_TIMINGS", str(timings))
    rows = tpu_programs.v4_rows()[::120]
    monkeypatch.setattr(tpu_programs, "v4_rows", lambda: rows)
    model, ratios = tg.TimeModel.pretrained(), []
    for program in compared(model, tpu_programs.v4_programs.__wrapped__(), None):
        ratios.append(program["seconds"] / program["measured_seconds"])
    assert np.median(np.abs(np.log(ratios))) < 0.05
    table = model.evaluate(timings / "tpu-v5p", device="tpu-v5p:2x2x1").query(
        "measured_seconds > 5e-6"
    )
    assert errors(table).median() < errors(table, "analytic_seconds").median()
