"""An unchanged script gives the estimate of the `build` that its author would have written."""

from pathlib import Path

import pytest

import tpugraphs as tg
from tpugraphs.base.parts import import_file
from tpugraphs.programs.meshes import within

SAMPLES = Path(__file__).with_name("samples")
CHIPS = {"nnx": 4, "linen": 4, "equinox": 1, "keras": 1}


@pytest.mark.filterwarnings("error:.*made-up")
@pytest.mark.parametrize("framework", CHIPS)
def test_a_script_gives_its_build(framework, tmp_path, monkeypatch):
    chips = CHIPS[framework]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    path = SAMPLES / f"with_{framework}.py"
    device = f"tpu-v5e:{chips}"
    of_script = tg.estimate_script(path, device=device)
    assert list(tmp_path.iterdir()) == []

    mesh = tg.simulated_mesh(data=chips) if chips > 1 else None
    with within(mesh):
        function, args = import_file(path).build(*[mesh] if mesh else [])
        of_build = tg.estimate(function, *args, device=device)
    assert of_script.seconds == pytest.approx(of_build.seconds, rel=0.02)
    # Keras has put the next batch on the device already, which a `build` knows nothing of.
    next_batch = 2 * 4096 * 1024 * 4 if framework == "keras" else 0
    assert of_script.peak_bytes == pytest.approx(of_build.peak_bytes + next_batch, rel=0.02)
    assert set(of_script.run.calls) < {"step", "train_step", "<lambda>"}
    assert of_script.by("phase").share["backward"] > 0.3
