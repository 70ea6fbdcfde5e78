"""Trains a network, a loss and a feature of your own, and compares them with the built-in ones.

    python examples/own_network.py DATA [STEPS]

DATA is the folder of the TpuGraphs dataset, and STEPS is how long each network trains.
"""

import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike

import tpugraphs as tg

WIDEST_GAP = 0.01  # A pair whose targets lie further apart than this counts for no more.


class GatedSage(nnx.Module):
    """One round of GraphSAGE, with a gate by which each node decides how much of it to take in."""

    # A node's cost depends on nothing more than one edge away. Stating this lets the library share
    # states between configs, prune the graph and cut it into segments.
    reach = 1

    def __init__(self, widths: tg.Widths, settings: tg.ModelSettings, *, rngs: nnx.Rngs) -> None:
        width = settings.width
        self.inputs = tg.layers.Inputs(widths, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.mix = tg.layers.MessagePassing(width, 2 * width, rngs=rngs)
        self.cost = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, batch: tg.Batch, context: tg.layers.Context) -> Array:
        """Returns the cost of each state of the last layer, as `[states, 1]`."""
        (messages,) = batch.messages
        embedded = self.norm(self.inputs(batch))
        embedded = context.dropout(embedded, batch.layers[0])

        mixed = self.mix(nnx.gelu(embedded), messages)
        update, gate = jnp.split(mixed, 2, axis=1)
        residual = tg.layers.gather(embedded, messages.parents)
        hidden = residual + nnx.sigmoid(gate) * update

        sizes = tg.layers.gather(jnp.asarray(batch.nodes.sizes), batch.layers[1].nodes)
        return self.cost(nnx.gelu(hidden)) * sizes[:, None]


def weighted_pairs(scores: Array, targets: Array, *, where: Array) -> Array:
    """Returns a pairwise logistic loss, in which a pair counts by the gap between its runtimes.

    All three arguments are `[lists, configs]`, and `where` is false for padding.
    """
    gaps = jnp.maximum(targets[:, :, None] - targets[:, None, :], 0)
    weights = jnp.minimum(gaps, WIDEST_GAP) * where[:, :, None] * where[:, None, :]
    penalties = jax.nn.softplus(scores[:, None, :] - scores[:, :, None])
    return (weights * penalties).sum() / jnp.maximum(weights.sum(), 1e-9)


def degrees(graph: tg.Graph) -> ArrayLike:
    """Returns how many operands and how many consumers each node has, as `[nodes, 2]`."""
    node_count = len(graph.node_feat)
    consumers, operands = graph.edge_index.T
    operand_counts = np.bincount(consumers, minlength=node_count)
    consumer_counts = np.bincount(operands, minlength=node_count)
    return np.column_stack([operand_counts, consumer_counts])


def main(data: str, steps: str = "300") -> None:
    """Trains, saves and reloads the network, and cross-validates it beside the built-in one."""
    records = tg.load_all(data, collection="layout:xla:default", split="train")
    parts: dict[str, Any] = {"network": GatedSage, "loss": weighted_pairs, "features": [degrees]}

    model = tg.train(records, steps=int(steps), **parts)
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        # A saved model holds no code, so loading needs the network and the features again.
        loaded = tg.CostModel.load(folder, network=GatedSage, features=[degrees])
    graph = records[0].graph
    configs = records[0].configs
    assert np.array_equal(loaded.predict(graph, configs), model.predict(graph, configs))

    # Both sides get the same folds, seeds and steps.
    tables = {
        "GatedSage": tg.crossval(records, seeds=1, steps=int(steps), **parts),
        "GatedSage, untrained": tg.evaluate(loaded.untrained(), records),
        "built-in": tg.crossval(records, seeds=1, steps=int(steps)),
    }
    for name, table in tables.items():
        print(f"{name}: tau {table.kendall_tau.mean():.3f}")
    print(
        "GatedSage minus built-in:", tg.paired_difference(tables["GatedSage"], tables["built-in"])
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
