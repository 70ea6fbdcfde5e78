import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

from tpugraphs import losses

every_loss = pytest.mark.parametrize(
    "loss", [losses.pairwise_hinge, losses.pairwise_logistic, losses.list_mle, losses.mse]
)
SCORES = np.random.default_rng(0).normal(size=7).astype(np.float32)
TARGETS = np.array([3, 0, 3, 1, 5, 1, 2], np.float32)


def value_and_gradient(loss, *arrays):
    return jax.jit(jax.value_and_grad(loss))(*map(jnp.asarray, arrays))


@every_loss
def test_the_true_order_beats_its_reverse(loss):
    assert value_and_gradient(loss, TARGETS, TARGETS)[0] < loss(-TARGETS, TARGETS)


@every_loss
def test_shifting_and_shuffling_change_nothing(loss):
    order = np.random.default_rng(1).permutation(7)
    moved = value_and_gradient(loss, SCORES[order] + 3, TARGETS[order])[0]
    assert moved == pytest.approx(float(loss(SCORES, TARGETS)), rel=1e-5)


@every_loss
def test_masked_entries_do_not_count_even_if_nan(loss):
    expected, gradient = value_and_gradient(loss, SCORES, TARGETS)
    scores, targets = np.full((2, 2, 9), np.nan, np.float32)
    scores[0, :7], targets[0, :7] = SCORES, TARGETS
    found, padded = value_and_gradient(loss, scores, targets, ~np.isnan(scores))
    assert found == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(padded, np.pad(gradient[None], [(0, 1), (0, 2)]), atol=1e-6)


@every_loss
def test_huge_scores_stay_finite(loss):
    value, gradient = value_and_gradient(loss, SCORES * 1e6, TARGETS)
    assert np.isfinite([value, *gradient]).all()


@every_loss
def test_nothing_to_compare_is_zero(loss):
    value, gradient = value_and_gradient(loss, SCORES, TARGETS, np.arange(7) == 2)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        (losses.pairwise_hinge, lambda lead: max(0, 1 - lead)),
        (losses.pairwise_logistic, lambda lead: np.log1p(np.exp(-lead))),
    ],
)
def test_pairwise_losses_match_a_loop(loss, penalty):
    pairs = [(i, j) for i in range(7) for j in range(7) if TARGETS[i] > TARGETS[j]]
    expected = np.mean([penalty(SCORES[i] - SCORES[j]) for i, j in pairs])
    assert loss(SCORES, TARGETS) == pytest.approx(expected, rel=1e-5)


def test_list_mle_is_the_plackett_luce_likelihood():
    expected = np.mean([logsumexp(-SCORES[first:]) + SCORES[first] for first in range(6)])
    assert losses.list_mle(SCORES, np.arange(7)) == pytest.approx(expected, rel=1e-5)


def test_mse_is_the_variance_of_the_errors():
    assert losses.mse(SCORES, TARGETS) == pytest.approx(np.var(SCORES - TARGETS), rel=1e-5)
