"""The loss of a step's lists of configs, and its gradients."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpugraphs import losses
from tpugraphs.base.errors import InputError
from tpugraphs.base.parts import Part
from tpugraphs.gnn.hosts import SAME, SPLIT, device_mesh
from tpugraphs.gnn.layers import Overall, gather, sum_into
from tpugraphs.gnn.weights import Weights
from tpugraphs.ranking.models.gnn import without_free_cost
from tpugraphs.ranking.models.layers import Dropout
from tpugraphs.ranking.models.network import PureNetwork
from tpugraphs.ranking.training.sampling import Lists


class ListScores(NamedTuple):
    scores: Array  # [lists, members, configs]. Each member of an ensemble ranks by itself.
    fresh: Array  # [lists, fresh segments, configs, outputs]


@dataclass(frozen=True)
class RankingObjective:
    network: PureNetwork
    loss: Part
    mse_weight: float
    dropout: float
    free_cost: bool = True

    @property
    def fast(self) -> Collection[str]:
        return self.network.shapes(Overall)

    def trainable(self, weights: Weights) -> Weights:
        return self.network.trainable(weights)

    def gradients(self, weights: Weights, lists: Lists, key: Array) -> tuple[Any, Weights]:
        """Each device scores its own lists. The loss is over all, however they are split."""
        specs = SAME, SPLIT, SAME
        score = jax.shard_map(self.score, mesh=device_mesh(), in_specs=specs, out_specs=SPLIT)

        def loss(trainable: Weights) -> tuple[Array, ListScores]:
            scored = score(weights | trainable, lists, key)
            return self.compare(scored.scores, lists), scored

        outputs, gradients = jax.value_and_grad(loss, has_aux=True)(self.trainable(weights))
        return outputs, gradients if self.free_cost else without_free_cost(gradients)

    def score(self, weights: Weights, lists: Lists, key: Array) -> ListScores:
        network, stale = self.network, jnp.asarray(lists.stale)
        dropout = Dropout(self.dropout, key, jnp.asarray(lists.node_ids)) if self.dropout else None
        values = network.apply(weights, lists.batch, dropout=dropout).values
        if network.is_centred:
            # Node by node: in float32, the sum would bury the differences between configs.
            last = lists.batch.layers[-1]
            means = sum_into(values * last.shares[:, None], last.nodes, len(lists.slots))
            values -= gather(means, last.nodes)
            stale -= stale.mean(axis=1, keepdims=True, where=lists.where[..., None])
        fresh = sum_into(gather(values, lists.last_states), lists.slots, lists.fresh_weights.size)
        fresh = fresh.reshape(*lists.fresh_weights.shape, *fresh.shape[1:])
        sums = (fresh * lists.fresh_weights[..., None, None]).sum(axis=1) + stale
        return ListScores(network.scores(weights, sums).swapaxes(0, 1), fresh)

    def compare(self, scores: Array, lists: Lists) -> Array:
        """The loss. It reads only the labels of `lists`, so they may be those of all devices."""
        targets, where = (jnp.repeat(x, scores.shape[1], 0) for x in (lists.targets, lists.where))
        scores = scores.reshape(targets.shape)
        if jnp.shape(loss := self.loss.code(scores, targets, where=where)) != ():
            raise InputError(f"the loss {self.loss} must return a scalar, not {jnp.shape(loss)}.")
        if self.mse_weight and self.loss.code is not losses.mse:
            loss += self.mse_weight * losses.mse(scores, targets, where)
        return loss
