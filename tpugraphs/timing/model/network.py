"""The graph neural network that corrects the roofline.

It reads a kernel's graph, and returns the logarithm of the factor by which to multiply the
roofline's time for that kernel. Users' models store the names of `Architecture`'s fields and of
`KernelNetwork`'s attributes, so neither may be renamed.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from pydantic import Field

from tpugraphs.base.arrays import AnyArray, pad_rows, starts_of
from tpugraphs.base.settings import Settings
from tpugraphs.data.schema import OPCODES
from tpugraphs.gnn import layers
from tpugraphs.gnn.messages import Messages, adjacency_of, pad_messages
from tpugraphs.gnn.weights import Weights, default_jax_settings, with_weights
from tpugraphs.timing.model import gpu_features, loop_features
from tpugraphs.timing.model.features import KERNEL_WIDTH, NODE_WIDTH, KernelGraph

# Every batch of a network is padded to the same sizes, so that it is compiled only once.
BATCH_KERNELS = 192
_BATCH_NODES = 1536  # This is room for 8 nodes in each kernel.
_SMALL_BATCH_NODES = 320  # This is enough where most kernels are a single node.

_Names = Annotated[tuple[str, ...], Field(strict=False, max_length=64)]


class Architecture(Settings):
    """The sizes and inputs of a network. A stored model records its own, so defaults may change.

    Attributes:
        width: the number of values in a node's state.
        rounds: the number of rounds of message passing.
        head: the width of the dense layers that follow the pooling of a kernel's nodes.
        further_layers: the number of hidden dense layers beyond the first two.
        sees_loops: whether the network also takes the `loop_features`, as a CPU's does.
        generations: the generations of the cards that a network of GPUs has learned from. A network
            that has any takes the `gpu_features`.
        kinds: the categories of kernel of which a network of GPUs has seen enough to span all
            their sizes.
    """

    width: int = Field(default=48, ge=1, le=4096)
    rounds: int = Field(default=2, ge=0, le=32)
    head: int = Field(default=160, ge=1, le=4096)
    further_layers: int = Field(default=0, ge=0, le=32)
    sees_loops: bool = False
    generations: _Names = ()
    kinds: _Names = ()

    @property
    def batch_nodes(self) -> int:
        """The padded number of nodes in a batch. A GPU's kernels are one node, but for fusions."""
        if self.kinds in ((), ("fusion",)):
            return _BATCH_NODES
        return _SMALL_BATCH_NODES

    @property
    def kernel_width(self) -> int:
        """The number of features of a kernel as a whole."""
        if self.generations:
            return gpu_features.WIDTH + len(self.generations)
        if self.sees_loops:
            return KERNEL_WIDTH + loop_features.WIDTH
        return KERNEL_WIDTH


class KernelBatch(NamedTuple):
    """The graphs of several kernels, joined into one and padded to fixed sizes.

    Attributes:
        opcodes: `[nodes]`, the number of each node's opcode.
        nodes: `[nodes, NODE_WIDTH]`, the features of each node.
        kernel_indices: `[nodes]`, the kernel that each node belongs to. For a node of padding it is
            `BATCH_KERNELS`, which is out of range, so that pooling drops the node.
        kernels: `[BATCH_KERNELS, kernel_width]`, the features of each kernel as a whole.
        messages: those that pass along the edges in each round, in both directions.
    """

    opcodes: AnyArray
    nodes: AnyArray
    kernel_indices: AnyArray
    kernels: AnyArray
    messages: Messages


class KernelNetwork(nnx.Module):
    """Passes messages among a kernel's nodes, pools them, and applies a residual MLP."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        width = architecture.width
        head = architecture.head
        self.node_scale = layers.Standardiser(NODE_WIDTH)
        self.kernel_scale = layers.Standardiser(architecture.kernel_width)
        self.opcodes = nnx.Embed(len(OPCODES), width, rngs=rngs)
        self.inputs = nnx.Linear(NODE_WIDTH, width, rngs=rngs)
        self.rounds = nnx.List(
            layers.MessagePassing(width, width, rngs=rngs) for _ in range(architecture.rounds)
        )
        self.first = nnx.Linear(2 * width + architecture.kernel_width, head, rngs=rngs)
        self.second = nnx.Linear(head, head, rngs=rngs)
        self.further = nnx.List(
            nnx.Linear(head, head, rngs=rngs) for _ in range(architecture.further_layers)
        )
        # The last layer starts at zero, so that an untrained network leaves the roofline as it is.
        self.last = nnx.Linear(head, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, batch: KernelBatch) -> Array:
        """Returns the logarithm of each kernel's factor, as `[BATCH_KERNELS]`."""
        node_features = self.node_scale(jnp.asarray(batch.nodes))
        states = self.opcodes(jnp.asarray(batch.opcodes)) + self.inputs(node_features)
        for pass_messages in self.rounds:
            states = pass_messages(nnx.silu(states), batch.messages, states)

        # A node's state is read as positive costs. Costs add up, and the result is a logarithm, so
        # one pooling is the logarithm of their sum. The other, their maximum, tells what dominates.
        costs = nnx.softplus(states)  # [nodes, width]
        log_total = jnp.log1p(layers.sum_into(costs, batch.kernel_indices, BATCH_KERNELS))
        largest = jax.ops.segment_max(
            costs, batch.kernel_indices, BATCH_KERNELS, indices_are_sorted=True
        )
        kernel_features = self.kernel_scale(jnp.asarray(batch.kernels))
        largest = jnp.maximum(largest, 0)  # A kernel of padding has no nodes, so it had -inf.

        hidden = nnx.silu(self.first(jnp.hstack([log_total, largest, kernel_features])))
        for layer in (self.second, *self.further):
            hidden += nnx.silu(layer(hidden))
        return self.last(hidden)[:, 0]


def batch_of(graphs: Sequence[KernelGraph], batch_nodes: int) -> tuple[KernelBatch, int]:
    """Joins as many graphs as fit in one batch, starting from the first.

    Args:
        graphs: the graphs that wait for a batch.
        batch_nodes: the padded number of nodes, which is also the most edges that a batch can have.

    Returns:
        The batch, and the number of graphs in it.
    """
    candidates = graphs[:BATCH_KERNELS]
    node_counts = np.array([len(graph.opcodes) for graph in candidates])
    edge_counts = np.array([len(graph.edges) for graph in candidates])
    fits = (node_counts.cumsum() <= batch_nodes) & (edge_counts.cumsum() <= batch_nodes)
    count = int(fits.sum())

    opcodes, nodes, edges, kernels = zip(*graphs[:count], strict=True)
    kernel_indices = np.repeat(np.arange(count, dtype=np.int32), node_counts[:count])
    # Each graph numbers its nodes from 0, so its edges are shifted to where its nodes start.
    first_nodes = starts_of(node_counts[:count])[:-1]
    edge_shifts = np.repeat(first_nodes, edge_counts[:count])
    joined_edges = np.concatenate(edges) + edge_shifts[:, None]
    adjacency = adjacency_of(joined_edges, np.zeros(len(kernel_indices), bool))
    batch_messages = 2 * batch_nodes  # An edge carries a message in each direction.

    batch = KernelBatch(
        opcodes=pad_rows(np.concatenate(opcodes, dtype=np.int32), batch_nodes),
        nodes=pad_rows(np.concatenate(nodes), batch_nodes),
        kernel_indices=pad_rows(kernel_indices, batch_nodes, BATCH_KERNELS),
        kernels=pad_rows(np.array(kernels, np.float32), BATCH_KERNELS),
        messages=pad_messages(adjacency.messages(), batch_messages, batch_nodes, batch_nodes),
    )
    return batch, count


@default_jax_settings()
def corrections(
    architecture: Architecture, stored: Mapping[str, AnyArray], graphs: Sequence[KernelGraph]
) -> np.ndarray:
    """Returns the logarithm of each kernel's factor, by a network with the `stored` weights."""
    weights = jax.device_put(stored)
    # No result is fetched until all batches are dispatched, so that the host builds the next batch
    # while the device runs the one before.
    dispatched = []
    start = 0
    while start < len(graphs):
        batch, count = batch_of(graphs[start : start + BATCH_KERNELS], architecture.batch_nodes)
        dispatched.append((predict(architecture, weights, batch), count))
        start += count
    return np.concatenate([np.asarray(log_factors)[:count] for log_factors, count in dispatched])


@cache
def abstract_network(architecture: Architecture) -> KernelNetwork:
    """Returns a network whose weights have shapes but no values."""
    return nnx.eval_shape(lambda: KernelNetwork(architecture, nnx.Rngs(0)))


@partial(jax.jit, static_argnums=0)
def predict(architecture: Architecture, weights: Weights, batch: KernelBatch) -> Array:
    """Returns the logarithm of each kernel's factor, as `[BATCH_KERNELS]` with the padding."""
    network = with_weights(abstract_network(architecture), weights)
    return network(batch)
