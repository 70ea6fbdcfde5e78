"""Computes the loss of a step's lists of configs, and its gradients."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpugraphs import losses
from tpugraphs.base.errors import InputError
from tpugraphs.base.parts import Part
from tpugraphs.gnn.hosts import REPLICATED, SHARDED, device_mesh
from tpugraphs.gnn.layers import Overall, gather, sum_into
from tpugraphs.gnn.weights import Weights
from tpugraphs.ranking.models.gnn import departures, without_free_cost
from tpugraphs.ranking.models.layers import Dropout
from tpugraphs.ranking.models.network import PureNetwork
from tpugraphs.ranking.training.sampling import Lists


class ListScores(NamedTuple):
    """What the network makes of a step's lists.

    Attributes:
        scores: `[lists, members, configs]`. Each member of an ensemble ranks by itself.
        fresh: `[lists, fresh segments, configs, outputs]`, the sum over each fresh segment's nodes,
            which goes into the history table.
    """

    scores: Array
    fresh: Array


@dataclass(frozen=True)
class RankingObjective:
    """The `Objective` of a ranking model. Its fields, but for `network`, are `training` keys."""

    network: PureNetwork
    loss: Part
    mse_weight: float
    dropout: float
    free_cost: bool = True

    @property
    def fast(self) -> Collection[str]:
        """The names of the `Overall` weights, which have a higher learning rate."""
        return self.network.shapes(Overall)

    def trainable(self, weights: Weights) -> Weights:
        """Returns those of the weights that the optimiser changes."""
        return self.network.trainable(weights)

    def departures(self, weights: Weights) -> Weights:
        """Returns how far the built-in network's weights lie from its untrained costs."""
        if not self.network.settings.network.is_built_in:
            return {}
        return departures(weights, self.network.widths)

    def gradients(
        self, weights: Weights, lists: Lists, key: Array
    ) -> tuple[tuple[Array, ListScores], Weights]:
        """Returns `((loss, scores), the gradients of the trainable weights)`.

        Each device scores its share of the lists. The loss is then taken over all lists, so it does
        not depend on how they are shared out.
        """
        score_on_devices = jax.shard_map(
            self.score,
            mesh=device_mesh(),
            in_specs=(REPLICATED, SHARDED, REPLICATED),
            out_specs=SHARDED,
        )

        def loss_and_scores(trainable: Weights) -> tuple[Array, ListScores]:
            scored = score_on_devices(weights | trainable, lists, key)
            return self.loss_of(scored.scores, lists), scored

        differentiated = jax.value_and_grad(loss_and_scores, has_aux=True)
        outputs, gradients = differentiated(self.trainable(weights))
        if not self.free_cost:
            gradients = without_free_cost(gradients)
        return outputs, gradients

    def score(self, weights: Weights, lists: Lists, key: Array) -> ListScores:
        """Scores one device's lists, from their fresh segments and the sum of their stale ones."""
        network = self.network
        stale = jnp.asarray(lists.stale)
        dropout = Dropout(self.dropout, key, jnp.asarray(lists.node_ids)) if self.dropout else None
        values = network.apply(weights, lists.batch, dropout=dropout).values  # [states, outputs]
        if network.is_centred:
            # Each node is centred on its mean over the configs before the nodes are added up. In
            # float32, the sum would otherwise bury the differences between configs.
            states = lists.batch.layers[-1]
            node_means = sum_into(values * states.shares[:, None], states.nodes, len(lists.slots))
            values -= gather(node_means, states.nodes)
            stale -= stale.mean(axis=1, keepdims=True, where=lists.where[..., None])

        by_node = gather(values, lists.last_states)  # [nodes, configs, outputs]
        by_slot = sum_into(by_node, lists.slots, lists.fresh_weights.size)
        fresh = by_slot.reshape(*lists.fresh_weights.shape, *by_slot.shape[1:])
        weighted = fresh * lists.fresh_weights[..., None, None]
        sums = weighted.sum(axis=1) + stale  # [lists, configs, outputs]
        return ListScores(network.scores(weights, sums).swapaxes(0, 1), fresh)

    def loss_of(self, scores: Array, lists: Lists) -> Array:
        """Returns the loss of `[lists, members, configs]` scores.

        It reads only the labels of `lists`, so these may be the lists of all devices.
        """
        members = scores.shape[1]
        targets = jnp.repeat(lists.targets, members, axis=0)  # [lists * members, configs]
        where = jnp.repeat(lists.where, members, axis=0)
        scores = scores.reshape(targets.shape)
        loss = self.loss.code(scores, targets, where=where)
        if jnp.shape(loss) != ():
            raise InputError(f"the loss {self.loss} must return a scalar, not {jnp.shape(loss)}.")
        if self.mse_weight and self.loss.code is not losses.mse:
            loss += self.mse_weight * losses.mse(scores, targets, where)
        return loss
