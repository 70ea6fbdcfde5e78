"""Describes a round of a graph network's message passing as flat arrays, and pads those arrays.

JAX compiles a function anew for each shape of its inputs, so the arrays are padded to a few sizes.

Messages pass between *states*. A state is one row of a layer's activations. It stands for one node,
in all the configs that look the same to that node.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.base.arrays import AnyArray, pad_rows, starts_of


class Messages(NamedTuple):
    """One round of message passing, from the states of a layer to those of the next.

    Attributes:
        parents: `[states]`. For each state of the later layer, the index of the same node's state
            in the earlier layer.
        senders: `[messages]`, each `2 * state + direction`. `state` is the sender's index in the
            earlier layer. `direction` is 0 if the sender is an operand of the receiver, and 1 if it
            is a consumer. A state's row has a half for each direction, so this indexes the halves.
        receivers: `[messages]`, indices of states of the later layer, in ascending order.
        weights: `[messages]`, one over the number of the receiver's neighbours in that direction.
            The weighted sum is thus a mean over operands plus a mean over consumers.
        firsts: each state's first few messages, if they were moved out of the arrays above so that
            they can be gathered, which is faster than scattering them. Item `k` holds the
            `[states]` senders and the `[states]` weights of every state's `k`th message. It is
            empty unless a network that has a `propagate` method is scoring configs.
        by_node: None, unless every node has one state for each config, so that the states form a
            `[nodes, configs]` grid. It is then the same round with nodes in place of states, and
            one of its messages carries the rows of all the configs.
    """

    parents: AnyArray
    senders: AnyArray
    receivers: AnyArray
    weights: AnyArray
    firsts: tuple[tuple[AnyArray, AnyArray], ...] = ()
    by_node: "Messages | None" = None


def pad_messages(sent: Messages, size: int, senders: int, receivers: int) -> Messages:
    """Pads a round with messages that have no weight, and whose receiver is out of range.

    Args:
        sent: the round to pad.
        size: the number of messages, with the padding.
        senders: the padded number of states of the earlier layer.
        receivers: the padded number of states of the later layer.
    """
    return Messages(
        parents=_pad_cyclically(sent.parents, receivers, senders),
        senders=_pad_cyclically(sent.senders, size, 2 * senders),
        receivers=pad_rows(sent.receivers.astype(np.int32, copy=False), size, receivers),
        weights=pad_rows(sent.weights, size),
    )


def _pad_cyclically(indices: AnyArray, size: int, rows: int) -> AnyArray:
    """Pads indices to `size` with 0, 1, 2 and so on, starting again at `rows`.

    A gather's gradient is a scatter, which a GPU would serialise if all the padding read one row.
    """
    padding = np.arange(size - len(indices), dtype=np.int32) % rows
    return np.concatenate([indices, padding], dtype=np.int32)


class Adjacency(NamedTuple):
    """A graph's neighbours in compressed sparse rows.

    A *link* is one entry in a node's list of neighbours, through which it receives a message. An
    edge usually gives two links, one in the list of each of its ends.

    Attributes:
        starts: `[nodes + 1]`. Node `v` has the links `starts[v]:starts[v + 1]`.
        neighbours: `[links]`, the node at the other end.
        directions: `[links]`, 0 if the neighbour is an operand, and 1 if it is a consumer.
        weights: `[links]`, one over the node's number of links in that direction.
    """

    starts: AnyArray
    neighbours: AnyArray
    directions: AnyArray
    weights: AnyArray

    def among(self, first: int, end: int) -> "Adjacency":
        """Returns the adjacency of the nodes `first:end`, renumbered from 0.

        These nodes must have no neighbours outside that range.
        """
        links = slice(self.starts[first], self.starts[end])
        return Adjacency(
            starts=self.starts[first : end + 1] - links.start,
            neighbours=self.neighbours[links] - first,
            directions=self.directions[links],
            weights=self.weights[links],
        )

    def messages(self) -> Messages:
        """Returns a round in which each node is one state, with a message for each link."""
        nodes = np.arange(len(self.starts) - 1, dtype=np.int32)
        return Messages(
            parents=nodes,
            senders=2 * self.neighbours + self.directions,
            receivers=np.repeat(nodes, np.diff(self.starts)),
            weights=self.weights,
        )


def adjacency_of(edges: AnyArray, is_deaf: AnyArray) -> Adjacency:
    """Returns the adjacency of a graph. An edge that is repeated counts once.

    Args:
        edges: `[edges, 2]`, each a consumer and its operand.
        is_deaf: `[nodes]`, True for a node that gets no messages from its consumers.
    """
    consumers, operands = edges.T
    node_count = len(is_deaf)
    is_two_way = ~is_deaf[operands]
    # A group holds the links of one node in one direction, and is numbered 2 * node + direction.
    groups = np.concatenate([2 * consumers, 2 * operands[is_two_way] + 1])
    neighbours = np.concatenate([operands, consumers[is_two_way]])

    # One integer for each link lets `unique` sort the links and drop the repeats.
    keys = np.unique(groups * node_count + neighbours)
    groups, neighbours = np.divmod(keys, max(node_count, 1))
    group_sizes = np.bincount(groups)
    return Adjacency(
        starts=starts_of(np.bincount(groups // 2, minlength=node_count)),
        neighbours=neighbours,
        directions=groups % 2,
        weights=(1 / group_sizes[groups]).astype(np.float32),
    )
