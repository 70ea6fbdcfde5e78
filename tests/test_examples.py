import re
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest

import tpugraphs as tg
from examples.autotune import autotune
from tests import generated
from tests.manual import ROOT


def test_the_autotuner_beats_random_search_with_options_never_seen(layout_model):
    record = generated.layout_record(20, configs=0)
    # Two minor axes only, where every layout in training named all three.
    outputs = np.array([[*axes, *[-1] * 16] for axes in permutations(range(3), 2)])
    rng = np.random.default_rng(0)

    def measure(configs):
        # This "hardware" dislikes axis 1, which the model's training ranked in the middle.
        minor = np.asarray(configs)[:, :, 0]
        times = 1 + np.choose(minor.astype(int), [1, 3, 0]).sum(axis=1)
        return np.where(rng.random(len(configs)) < 0.1, np.nan, times)

    tuned = autotune(layout_model, record, [outputs] * 8, measure)
    assert len(tuned.configs) == 40
    assert np.isnan(tuned.runtimes).any()
    random_search = [np.nanmin(measure(outputs[rng.integers(6, size=(40, 8))])) for _ in range(20)]
    assert np.nanmin(tuned.runtimes) == 1 < np.median(random_search) - 1


@pytest.mark.usefixtures("compiled_once")
@pytest.mark.parametrize("example", ["own_network", "boosted_trees"])
def test_a_research_example_runs_on_real_files_with_public_names_alone(example, sample, tmp_path):
    for name in ("unet3d", "alexnet_train_batch_32"):
        (link := tmp_path / f"layout/xla/default/train/{name}.npz").parent.mkdir(0o777, True, True)
        link.symlink_to(sample / "npz" / link.relative_to(tmp_path))
    path = ROOT / f"examples/{example}.py"
    printed = subprocess.check_output([sys.executable, path, tmp_path, "5"], text=True)
    assert re.search(
        r"minus built-in: kendall_tau [+-]\d\.\d+ \(95% interval .* of 2 programs", printed
    )
    assert re.findall(r".*import.*tpugraphs.*|from tpugraphs", path.read_text()) == [
        "import tpugraphs as tg"
    ]
    assert set(re.findall(r"\btg\.(\w+)", path.read_text())) <= set(dir(tg))
