import math
from itertools import combinations, permutations

import numpy as np
import pytest

from tpugraphs.metrics import kendall_tau, ordered_pair_accuracy, slowdown


def tied_case(seed, size):
    rng = np.random.default_rng(seed)
    scores, targets = rng.integers(3, size=size), rng.integers(10, 14, size)
    scores[:2], targets[:2] = [0, 1], rng.permutation([10, 11])
    return scores, targets


@pytest.mark.parametrize("seed", range(10))
def test_tau_and_opa_match_their_definitions(seed):
    scores, targets = tied_case(seed, 30)
    pairs = np.array(list(combinations(range(30), 2))).T
    by_score, by_time = (np.sign(v[pairs[0]] - v[pairs[1]]) for v in (scores, targets))
    tau = by_score @ by_time / math.sqrt((by_score @ by_score) * (by_time @ by_time))
    assert kendall_tau(scores, targets) == pytest.approx(tau)
    credit = (1 + by_score * by_time)[by_time != 0] / 2
    assert ordered_pair_accuracy(scores, targets) == pytest.approx(credit.mean())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("k", [1, 2, 4, 100])
def test_slowdown_is_the_mean_over_all_tie_breaks(seed, k):
    scores, targets = tied_case(seed, 6)
    best = [targets[np.lexsort((order, scores))[:k]].min() for order in permutations(range(6))]
    assert slowdown(scores, targets, k) == pytest.approx(np.mean(best) / targets.min() - 1)


def test_a_constant_model_gains_nothing_from_a_fast_first_row():
    scores, targets = np.zeros(4), [1, 2, 3, 4]
    assert slowdown(scores, targets, 1) == pytest.approx(1.5)
    assert kendall_tau(scores, targets) == 0
    assert ordered_pair_accuracy(scores, targets) == 0.5


def test_constant_runtimes_have_no_tau():
    assert math.isnan(kendall_tau([1, 2], [5, 5]))
    assert math.isnan(ordered_pair_accuracy([1, 2], [5, 5]))
    assert math.isnan(kendall_tau([1], [5]))


def test_times_that_float32_would_merge_stay_apart():
    assert kendall_tau(np.arange(5), 70_000_000_000 + np.arange(5)) == pytest.approx(1)


def test_failed_runs_are_left_out():
    scores, targets = [0, 1, 2], [np.nan, 20, 10]
    assert kendall_tau(scores, targets) == pytest.approx(-1)
    assert slowdown(scores, targets, 1) == 1


@pytest.mark.parametrize("scores", [[1, 2, 3], [1, np.nan]])
def test_bad_scores_are_refused(scores):
    with pytest.raises(ValueError, match=r"shapes|NaN"):
        kendall_tau(scores, [1, 2])
