"""Defines what a network is, and runs any network as pure functions of a dictionary of weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from pydantic import Field

from tpugraphs.base.errors import InputError
from tpugraphs.base.parts import BY_NAME, Part, part_validator
from tpugraphs.base.settings import Settings
from tpugraphs.gnn.layers import Standardiser, Statistic
from tpugraphs.gnn.messages import Messages
from tpugraphs.gnn.weights import Weights, weights_of, with_weights
from tpugraphs.ranking.features.nodes import Widths
from tpugraphs.ranking.models.layers import Context, Dropout
from tpugraphs.ranking.sharing.batch import Batch, States, blank_batch

MOST_MEMBERS = 64
_BUILT_IN = {
    "tpugraphs": "tpugraphs.ranking.models.gnn:CostGnn",
    "tgraph": "tpugraphs.ranking.models.published:TGraph",
    "paper-gcn": "tpugraphs.ranking.models.published:PaperGcn",
    "paper-sage": "tpugraphs.ranking.models.published:PaperSage",
    "paper-sage-late": "tpugraphs.ranking.models.published:PaperSageLate",
}

ArrayTree = Any  # A JAX pytree of arrays, whose structure is up to the network.
_Module = Any  # An instance of a `Network`, which may have any of the optional members.
_Inputs = TypeVar("_Inputs")
_Result = TypeVar("_Result")


class ModelSettings(Settings):
    """The `model` section of a recipe, which a network's constructor gets.

    A network of your own may read whichever of `width`, `layers`, `attention` and `readout` it has
    a use for.

    Attributes:
        network: the network's class, or the name of a built-in one.
        width: the number of channels.
        layers: the number of rounds of message passing.
        attention: whether the network attends across configs.
        attended: with how many of the context's configs the attention compares a config when it is
            scored. 0 means all of them.
        search_signs: whether the model uses statistics of the configs that a genetic search has
            tried, such as how rare an option is among them, as hints of speed.
        readout: "sum" adds up a cost for each node. "pooled" adds up 16 numbers for each node, and
            a small head reads those.
        members: the number of networks in an ensemble, each with its own weights.

    Examples:
        >>> from flax import nnx
        >>> import tpugraphs as tg
        >>> def make_rounds(settings: tg.ModelSettings, rngs: nnx.Rngs):
        ...     return nnx.List(
        ...         tg.layers.MessagePassing(settings.width, settings.width, rngs=rngs)
        ...         for _ in range(settings.layers)
        ...     )
    """

    network: Annotated[Part, part_validator(_BUILT_IN), BY_NAME]
    width: int = Field(ge=2, le=4096)
    layers: int = Field(ge=0, le=32)
    attention: bool
    attended: int = Field(default=0, ge=0)
    search_signs: bool
    readout: Literal["sum", "pooled"]
    members: int = Field(ge=1, le=MOST_MEMBERS)


class Network(Protocol):
    """A `flax.nnx.Module` that gives each node a cost. A config's score is the sum over its nodes.

    Pass such a class to `train` as `network=`. It needs only a constructor and `__call__`. It then
    gets *dense* batches, which have a row for every node of a whole graph under every config, and
    it may do anything with those rows. Each of these further members is optional:

    - `reach` is the number of rounds of message passing. Set it only if a node's output depends on
      no node that is more edges away than that. Configs that look the same to a node then share one
      row, called a *state* (see `Batch`), which saves work and changes no score. The network may
      then also be given pruned graphs, and segments of large graphs.
    - `readout(sums)` turns `[..., outputs]` sums into `[...]` scores. Each sum is one of the
      network's outputs, added up over a config's nodes, minus the mean of that sum over the
      configs. Without a `readout`, the first output is the node's cost.
    - `centred = False` gives the readout the sums without that mean subtracted. Graphs are then
      never cut into segments.
    - `embed(batch)` and `propagate(embedded, layers, messages, context)` split `__call__` into two
      halves, which lets `CostModel.scorer` cache the results for states. `embed` returns any pytree
      of arrays with a row for each state of layer 0, and `propagate` computes the outputs from
      that. It must read messages through `layers.aggregate` or `MessagePassing`.

    Args:
        widths: the widths of a batch's features.
        settings: the recipe's `model` section, with its `width` and `layers`.
        rngs: the source of the initial weights, all of which must be `nnx.Param`s.

    Examples:
        >>> from flax import nnx
        >>> import tpugraphs as tg
        >>> class Sage(nnx.Module):
        ...     reach = 1
        ...     def __init__(self, widths, settings, *, rngs):
        ...         self.inputs = tg.layers.Inputs(widths, settings.width, rngs=rngs)
        ...         self.mix = tg.layers.MessagePassing(settings.width, 1, rngs=rngs)
        ...     def __call__(self, batch, context):
        ...         return self.mix(nnx.gelu(self.inputs(batch)), batch.messages[0])
        >>> records = tg.load_all("data", collection="layout:xla:default")  # doctest: +SKIP
        >>> model = tg.train(records, network=Sage)  # doctest: +SKIP
    """

    def __init__(self, widths: Widths, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        """Makes the weights."""

    def __call__(self, batch: Batch, context: Context) -> Array:
        """Computes what each state adds to its configs' sums.

        Args:
            batch: the nodes, their options and the messages between them.
            context: gives means over the other configs, and dropout.

        Returns:
            `[states of the last layer, outputs]`.
        """


class Output(NamedTuple):
    """The result of running a network on a batch.

    Attributes:
        values: `[states of the last layer, outputs]`.
        means: the results of `Context.mean_over_configs` in order, each `[nodes, ...]`.
    """

    values: Array
    means: tuple[Array, ...]


@dataclass(frozen=True)
class PureNetwork:
    """A network without its weights. It is hashable, so models of one shape share compiled code.

    In an ensemble, every weight has a first axis over the members. The members' outputs lie side by
    side. Every other array with a row for each node or state has the members as its second axis.
    """

    widths: Widths
    settings: ModelSettings

    @property
    def reach(self) -> int | None:
        """How many hops away a node's cost can depend on, or None if the network does not say."""
        return getattr(_abstract_module(self), "reach", None)

    @property
    def rounds(self) -> int:
        """How many rounds of messages a batch holds. In a dense batch, one stands for all."""
        return 1 if self.reach is None else self.reach

    @property
    def is_centred(self) -> bool:
        """Whether the sums' mean over the configs is subtracted before the readout."""
        return getattr(_abstract_module(self), "centred", True)

    @property
    def takes_segments(self) -> bool:
        """Whether graphs may be cut into segments for this network."""
        return self.reach is not None and self.is_centred

    @property
    def has_readout(self) -> bool:
        """Whether a readout follows the sum over the nodes."""
        return getattr(_abstract_module(self), "readout", None) is not None

    @property
    def has_halves(self) -> bool:
        """Whether the network can run as `embed` and then `propagate`, as caching needs."""
        return self.reach is not None and hasattr(_abstract_module(self), "propagate")

    @property
    def output_shapes(self) -> Output:
        """The shapes for a small batch. Finding them checks the network, and compiles nothing."""
        return _output_shapes(self)

    @property
    def outputs(self) -> int:
        """How many numbers each node adds to its graph's sum, over all members."""
        return self.output_shapes.values.shape[1]

    def shapes(self, variable_type: type = nnx.Variable) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each weight of this type, by its name."""
        member_axis = (self.settings.members,) if self.settings.members > 1 else ()
        weights = weights_of(_abstract_module(self), variable_type)
        return {name: member_axis + weight.shape for name, weight in weights.items()}

    def trainable(self, weights: Weights) -> Weights:
        """Returns those of the weights that training changes, in the order of their names."""
        return {name: weights[name] for name in sorted(self.shapes(nnx.Param))}

    @partial(jax.jit, static_argnums=0)
    def initial_weights(self, seed: int, mean: Array, deviation: Array) -> Weights:
        """Returns random weights, along with these statistics for standardising node values."""

        def weights_of_member(member: Array) -> Weights:
            module = _new_module(self, jax.random.fold_in(jax.random.key(seed), member))
            for _, part in nnx.iter_graph(module):
                if isinstance(part, Standardiser):
                    part.fit(mean, deviation)
            return weights_of(module)

        if self.settings.members == 1:
            return weights_of_member(jnp.array(0))
        return jax.vmap(weights_of_member)(jnp.arange(self.settings.members))

    def apply(
        self,
        weights: Weights,
        batch: Batch,
        means: tuple[Array, ...] = (),
        dropout: Dropout | None = None,
    ) -> Output:
        """Runs the network on a batch.

        Args:
            weights: all the weights, by name.
            batch: a padded batch.
            means: fixes the first means over configs. Any later ones are over the batch's configs.
            dropout: the step's dropout in training, and otherwise None.
        """
        if self.reach is None:
            batch = _with_repeated_layers(batch, self.settings.layers)

        def run(module: _Module, known_means: tuple[Array, ...], member: Array | None) -> Output:
            member_dropout = dropout
            if dropout is not None and member is not None:
                member_dropout = dropout._replace(key=jax.random.fold_in(dropout.key, member))
            context = Context(len(batch.nodes.opcodes), known_means, member_dropout)
            values = module(batch, context)
            return Output(values, tuple(context.means))

        output = self._map_members(run, weights, means)
        return output._replace(values=output.values.reshape(len(output.values), -1))

    @partial(jax.jit, static_argnums=0)
    def embed(self, weights: Weights, batch: Batch) -> ArrayTree:
        """Runs the network's first half, which gives a row for each state of layer 0."""
        return self._map_members(lambda module, _inputs, _member: module.embed(batch), weights, ())

    def propagate(
        self,
        weights: Weights,
        embedded: ArrayTree,
        layers: tuple[States, ...],
        messages: tuple[Messages, ...],
        means: tuple[Array, ...],
    ) -> Array:
        """Runs the network's second half, given all its means over configs.

        Returns:
            `[states of the last layer, outputs]`.
        """

        def run(
            module: _Module, inputs: tuple[ArrayTree, tuple[Array, ...]], _member: Array | None
        ) -> Array:
            member_embedded, member_means = inputs
            context = Context(nodes=0, known=member_means, dropout=None)
            return module.propagate(member_embedded, layers, messages, context)

        values = self._map_members(run, weights, (embedded, means))
        return values.reshape(len(layers[-1].nodes), -1)

    def scores(self, weights: Weights, sums: Array) -> Array:
        """Takes the `[..., outputs]` sums over the nodes to `[members, ...]` scores."""

        def score(member_weights: Weights, member_sums: Array) -> Array:
            module = with_weights(_abstract_module(self), member_weights)
            return module.readout(member_sums) if self.has_readout else member_sums[..., 0]

        if self.settings.members == 1:
            return score(weights, sums)[None]
        by_member = sums.reshape(*sums.shape[:-1], self.settings.members, -1)
        return jax.vmap(score, in_axes=(0, sums.ndim - 1))(weights, by_member)

    def _map_members(
        self,
        run: Callable[[_Module, _Inputs, Array | None], _Result],
        weights: Weights,
        inputs: _Inputs,
    ) -> _Result:
        """Calls `run(module, the member's part of the inputs, member)` for each member.

        A network that is no ensemble gets None for the member.
        """

        def run_member(
            member_weights: Weights, member_inputs: _Inputs, member: Array | None
        ) -> _Result:
            module = with_weights(_abstract_module(self), member_weights)
            return run(module, member_inputs, member)

        if self.settings.members == 1:
            return run_member(weights, inputs, None)
        members = jnp.arange(self.settings.members)
        return jax.vmap(run_member, in_axes=(0, 1, 0), out_axes=1)(weights, inputs, members)


def _with_repeated_layers(batch: Batch, rounds: int) -> Batch:
    """Repeats a dense batch's one round of messages, so that a network can loop over its rounds."""
    return batch._replace(
        layers=_Repeated(batch.layers[:1] * (rounds + 1)),
        messages=_Repeated(batch.messages * max(rounds, 1)),
    )


class _Repeated(tuple[Any, ...]):
    """A tuple of equal items that takes any index, even one beyond its length."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index if isinstance(index, slice) else 0)


@cache
def _abstract_module(network: PureNetwork) -> nnx.Module:
    """Returns the network's module, with shapes in place of its weights."""
    module = nnx.eval_shape(lambda: _new_module(network, jax.random.key(0)))
    other_state = weights_of(module).keys() - weights_of(module, (nnx.Param, Statistic)).keys()
    if other_state:
        raise InputError(
            f"the network {network.settings.network} holds {min(other_state)}, which is no "
            "nnx.Param. It must keep no other state: for dropout, use context.dropout."
        )
    return module


@cache
def _output_shapes(network: PureNetwork) -> Output:
    weights = {name: np.zeros(shape, np.float32) for name, shape in network.shapes().items()}
    batch = blank_batch(network.widths, network.reach)
    output = jax.eval_shape(network.apply, weights, batch)
    if len(output.values) != len(batch.layers[-1].nodes):
        raise InputError(
            f"the network {network.settings.network} must return a row for each state of the "
            f"batch's last layer. With a reach of {network.reach}, it must pass that many messages."
        )
    return output


def _new_module(network: PureNetwork, key: Array) -> _Module:
    """Calls the network's constructor, with this key for its random weights."""
    part = network.settings.network
    constructor = getattr(part.code, "func", part.code)  # This looks through a `partial`.
    is_other_class = isinstance(constructor, type) and not issubclass(constructor, nnx.Module)
    is_instance = isinstance(constructor, nnx.Module)
    if is_other_class or is_instance:
        raise InputError(f"the network {part} must be a subclass of flax.nnx.Module, as a class.")
    return part.code(network.widths, network.settings, rngs=nnx.Rngs(key))
