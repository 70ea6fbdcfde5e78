"""Ranking losses, which training minimises.

Every loss takes `scores`, `targets` and an optional mask `where`, all `[..., configs]`, with lower
meaning faster. The last axis is a *list*: configs of one graph that are compared with each other.
Each list is averaged first, and then the lists that have anything to compare, so that a long list
weighs no more than a short one. Adding a constant to a list's scores changes nothing.

Give ranks or log-ratios as targets, since 32-bit numbers cannot hold raw nanoseconds exactly. In
the formulas, `s` stands for the scores and `t` for the targets.
"""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

__all__ = ["Loss", "list_mle", "mse", "pairwise_hinge", "pairwise_logistic"]


class Loss(Protocol):
    """A function that training minimises. Pass one of your own to `train` as `loss=`.

    JAX must be able to trace it. Adding a constant to a list's scores should not change it.

    Examples:
        >>> import tpugraphs as tg
        >>> def hinge_and_mse(scores, targets, *, where):
        ...     hinge = tg.losses.pairwise_hinge(scores, targets, where)
        ...     return hinge + 0.1 * tg.losses.mse(scores, targets, where)
        >>> records = tg.load_all("data", collection="layout:xla:default")  # doctest: +SKIP
        >>> model = tg.train(records, loss=hinge_and_mse)  # doctest: +SKIP
    """

    def __call__(self, scores: Array, targets: Array, /, *, where: Array) -> Array:
        """Computes the loss of one training step.

        Args:
            scores: `[lists, configs]`, the model's scores. Each row is a *list*: some configs of
                one graph, which are compared with each other.
            targets: `[lists, configs]`, `log(runtime / fastest runtime in the same list)`.
            where: `[lists, configs]`, False for padding, which must not count.

        Returns:
            A scalar.
        """


def pairwise_hinge(scores: Array, targets: Array, where: Array | None = None) -> Array:
    """Computes the pairwise hinge loss, as in RankSVM.

    Args:
        scores: `[..., configs]`, the model's scores.
        targets: `[..., configs]`, in the order of the true runtimes.
        where: `[..., configs]`, False for configs that must not count.

    Returns:
        The mean of `max(0, 1 - (s_i - s_j))` over the pairs with `t_i > t_j`. A tie is no pair.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> float(tg.losses.pairwise_hinge(jnp.array([0.0, 0.25]), jnp.array([1, 2])))
        0.75
    """
    return _pairwise_loss(lambda margin: jax.nn.relu(1 - margin), scores, targets, where)


def pairwise_logistic(scores: Array, targets: Array, where: Array | None = None) -> Array:
    """Computes the pairwise logistic loss, as in RankNet.

    Args:
        scores: `[..., configs]`, the model's scores.
        targets: `[..., configs]`, in the order of the true runtimes.
        where: `[..., configs]`, False for configs that must not count.

    Returns:
        The mean of `log(1 + exp(-(s_i - s_j)))` over the pairs with `t_i > t_j`. A tie is no pair.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> round(float(tg.losses.pairwise_logistic(jnp.zeros(2), jnp.array([1, 2]))), 3)
        0.693
    """
    return _pairwise_loss(lambda margin: jax.nn.softplus(-margin), scores, targets, where)


def list_mle(scores: Array, targets: Array, where: Array | None = None) -> Array:
    """Computes the ListMLE loss.

    Without ties, this is the negative Plackett-Luce log-likelihood of picking the configs fastest
    first. Tied configs do not compete with each other, so their order in the list does not matter.

    Args:
        scores: `[..., configs]`, the model's scores.
        targets: `[..., configs]`, in the order of the true runtimes.
        where: `[..., configs]`, False for configs that must not count.

    Returns:
        The mean of `log(1 + sum(exp(s_i - s_j) for t_j > t_i))` over the configs that beat another.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> loss = tg.losses.list_mle(jnp.zeros(3), jnp.array([1, 2, 3]))
        >>> round(float(loss), 3)  # (log 3 + log 2) / 2
        0.896
    """
    scores, targets, where = _masked(scores, targets, where)
    beats = jnp.swapaxes(_is_slower(targets, where), -1, -2)
    is_itself = jnp.broadcast_to(jnp.eye(scores.shape[-1], dtype=bool), beats.shape)
    # A config's difference from itself is 0, which gives the 1 in the formula.
    logits = jnp.where(beats | is_itself, _score_differences(scores), -jnp.inf)
    return _mean_of_lists(jax.nn.logsumexp(logits, axis=-1), beats.any(axis=-1))


def mse(scores: Array, targets: Array, where: Array | None = None) -> Array:
    """Computes the mean squared error, after centring scores and targets within each list.

    Args:
        scores: `[..., configs]`, the model's scores.
        targets: `[..., configs]`, such as the logs of the runtimes.
        where: `[..., configs]`, False for configs that must not count.

    Returns:
        The mean of `(s_i - t_i)^2`, over the lists that have at least two configs.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> float(tg.losses.mse(jnp.array([5.0, 5.0]), jnp.array([0.0, 1.0])))
        0.25
    """
    scores, targets, where = _masked(scores, targets, where)
    errors = scores - targets.astype(scores.dtype)
    counts = where.sum(axis=-1, keepdims=True, dtype=errors.dtype)
    errors -= errors.sum(axis=-1, keepdims=True) / jnp.maximum(counts, 1)
    return _mean_of_lists(errors**2, where & (counts > 1))


def _masked(scores: Array, targets: Array, where: Array | None) -> tuple[Array, Array, Array]:
    """Zeroes what is masked, since a NaN there would still reach the gradient."""
    if where is None:
        where = jnp.ones(scores.shape, bool)
    return jnp.where(where, scores, 0), jnp.where(where, targets, 0), where


def _score_differences(scores: Array) -> Array:
    """Returns `[..., configs, configs]`, with `s_i - s_j` at `[i, j]`."""
    return scores[..., :, None] - scores[..., None, :]


def _is_slower(targets: Array, where: Array) -> Array:
    """Returns `[..., configs, configs]`, with True at `[i, j]` if both count and `t_i > t_j`."""
    is_slower = targets[..., :, None] > targets[..., None, :]
    return is_slower & where[..., :, None] & where[..., None, :]


def _pairwise_loss(
    penalty: Callable[[Array], Array], scores: Array, targets: Array, where: Array | None
) -> Array:
    """Averages a penalty on the margin by which a slower config's score exceeds a faster one's."""
    scores, targets, where = _masked(scores, targets, where)
    flat_shape = (*scores.shape[:-1], -1)  # [..., pairs]
    penalties = penalty(_score_differences(scores)).reshape(flat_shape)
    return _mean_of_lists(penalties, _is_slower(targets, where).reshape(flat_shape))


def _mean_of_lists(terms: Array, is_counted: Array) -> Array:
    """Averages the counted terms within each list, and then over the lists that have any."""
    counts = is_counted.sum(axis=-1, dtype=terms.dtype)
    list_means = jnp.where(is_counted, terms, 0).sum(axis=-1) / jnp.maximum(counts, 1)
    return list_means.sum() / jnp.maximum((counts > 0).sum(dtype=terms.dtype), 1)
