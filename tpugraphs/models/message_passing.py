"""One round of message passing, from the states of one layer to those of the next."""

from flax import nnx
from jax import Array

from tpugraphs.inputs.plan import Messages
from tpugraphs.models.rows import gather, sum_into


class MessagePassing(nnx.Module):
    """A residual GraphSAGE layer with separate weights for a node, its operands and its consumers.

    The weights are applied before the messages are sent, since the earlier layer has fewer states.
    """

    def __init__(self, inputs: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.own = nnx.Linear(inputs, width, rngs=rngs)
        self.neighbours = nnx.Linear(inputs, 2 * width, use_bias=False, rngs=rngs)

    def __call__(self, residual: Array, inputs: Array, messages: Messages) -> Array:
        """Takes `[earlier states, width]` and `[earlier states, inputs]` to `[states, width]`."""
        by_direction = self.neighbours(inputs).reshape(2 * len(inputs), -1)
        sent = gather(by_direction, messages.senders) * messages.weights[:, None]
        heard = sum_into(sent, messages.receivers, len(messages.parents))
        for senders, weights in messages.firsts:
            heard += gather(by_direction, senders) * weights[:, None]
        return gather(residual + self.own(inputs), messages.parents) + heard
