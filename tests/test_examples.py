from itertools import permutations

import numpy as np

from examples.autotune import autotune
from tests import generated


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
