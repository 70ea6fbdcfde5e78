"""Holds the settings for one step of a built-in language model.

They say how arrays are sharded, which data types are used, and which activations are kept for the
backward pass. The mesh may have any of five axes:

`replica` splits the batch, and keeps whole copies of the weights. `data` splits the batch and the
weights. `expert` splits the experts of a mixture of experts. `context` splits each sequence.
`model` splits each matmul, which is tensor parallelism. The properties of `Setup` give the details,
some of which differ in decoding.

The mesh axis `model` is not to be confused with the field `Setup.model`, which holds the language
model's dimensions.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import lcm, prod
from typing import Any

import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec as P
from jax.typing import DTypeLike

from tpugraphs.base.arrays import round_up
from tpugraphs.base.errors import InputError
from tpugraphs.programs.transformer.dimensions import (
    Dimensions,
    LayerKind,
    Tokens,
    Weight,
    flops_per_token,
    layer_kinds,
    layer_weights,
)
from tpugraphs.programs.transformer.remat import OPTIMISER, kept_activations, offloaded_names

Axes = tuple[str, ...]  # The names of some of a mesh's axes.

AXES = ("replica", "data", "expert", "context", "model")
TYPES = {
    "float32": jnp.float32,
    "bfloat16": jnp.bfloat16,
    "int8": jnp.int8,
    "fp8": jnp.float8_e4m3fn,
    "int4": jnp.int4,
}
QUANTISED_TYPES = ("int8", "fp8", "int4")
OPTIMISERS = ("adamw", "adafactor", "sgd", "muon")
_TRAINED_TYPES = ("float32", "bfloat16")
_COMPUTED_TYPES = (*_TRAINED_TYPES, "int8", "fp8")
_DEFAULT_BATCH_SEQUENCES = 32  # The docstring of `Transformer.build` promises this.
_LARGEST_COUNT = 2**31 - 1  # JAX indexes arrays with int32.


@dataclass(frozen=True)
class Setup:
    """The settings of one step. Making them checks them, and needs neither devices nor tracing.

    The fields from `mesh` to `optimiser` are the arguments of `Transformer.build`, with their
    defaults filled in.

    Attributes:
        lora_rank: as for `build`, but 0 where all weights are trained.
        offload: as for `build`, but "" where nothing is offloaded.
        length: the tokens of each sequence, padded until the mesh splits them evenly.
        asked_length: the length that the user gave.
    """

    model: Dimensions
    mesh: Mesh | AbstractMesh
    job: str
    batch: int
    length: int
    remat: str
    offload: str
    attention: str
    weights: str
    matmuls: str
    microbatches: int
    cache: str
    logits: str
    loop: str
    lora_rank: int
    lora_targets: str | None
    optimiser: str
    asked_length: int

    @classmethod
    def of(
        cls, model: Dimensions, mesh: Mesh | AbstractMesh, options: Mapping[str, Any]
    ) -> "Setup":
        """Returns the setup for a call of `build`, whose other arguments are all in `options`.

        An abstract mesh is enough to check the options, but building the step needs a `Mesh`.
        """
        fields = dict(options)
        _require_count("length", fields["length"])
        _require_count("microbatches", fields["microbatches"])
        if fields["batch"] is None:
            batch_parts = _shards(mesh, ("replica", "data", "expert")) * fields["microbatches"]
            fields["batch"] = round_up(_DEFAULT_BATCH_SEQUENCES, multiple=batch_parts)
        _require_count("batch", fields["batch"])

        if fields["offload"] in (None, "none"):
            fields["offload"] = ""
        if fields["lora_rank"] is None:
            fields["lora_rank"] = 0
        is_trained = fields["job"] == "train" and not fields["lora_rank"]
        for name, default in _default_types(model, fields["weights"], is_trained).items():
            if fields[name] is None:
                fields[name] = default

        length_axes = ("context",) if fields["job"] == "decode" else ("context", "model")
        fields["asked_length"] = fields["length"]
        fields["length"] = round_up(fields["length"], multiple=_shards(mesh, length_axes))
        return cls(model, mesh, **fields)

    def __post_init__(self) -> None:
        _require_usable_axes(self.mesh)
        _require_among("job", self.job, ("train", "prefill", "decode"))
        _require_among("attention", self.attention, ("flash", "dot"))
        _require_among("matmuls", self.matmuls, _COMPUTED_TYPES)
        self._require_usable_adapters()
        is_trained = self.job == "train" and not self.lora_rank
        _require_among("weights", self.weights, _TRAINED_TYPES if is_trained else TYPES)
        _require_among("optimiser", self.optimiser, OPTIMISERS)
        _require_among("cache", self.cache, _COMPUTED_TYPES)
        _require_among("logits", self.logits, ("tiled", "whole"))
        _require_among("loop", self.loop, ("scan", "unrolled"))
        # These two raise an error for a name that is not known.
        kept_activations(self.remat)
        offloaded_names(self.offload)
        self._require_even_splits()

    @property
    def dtype(self) -> DTypeLike:
        """The type of the activations."""
        return jnp.float32 if self.matmuls == "float32" else jnp.bfloat16

    @property
    def batch_axes(self) -> Axes:
        """The axes that split the batch.

        Decoding may have a single sequence, so there all devices along `expert` see all sequences.
        """
        if self.job == "decode":
            return self.split_axes("replica", "data")
        return self.split_axes("replica", "data", "expert")

    @property
    def length_axes(self) -> Axes:
        """The mesh axes that split each sequence between the attention and feed-forward blocks.

        There the `model` axis has no matmul to split, so it splits the sequence as `context` does.
        """
        return () if self.job == "decode" else self.split_axes("context", "model")

    @property
    def context_axes(self) -> Axes:
        """The mesh axes that split each sequence inside a block.

        The `model` axis is not among them, because there it splits the features.
        """
        return () if self.job == "decode" else self.split_axes("context")

    @property
    def tensor_axes(self) -> Axes:
        """The axes of tensor parallelism, which split the features within a block."""
        return (
            self.split_axes("expert", "model") if self.job == "decode" else self.split_axes("model")
        )

    @property
    def head_axes(self) -> Axes:
        """Those of the `tensor_axes` that together split the attention heads evenly."""
        return self.dividing(self.model.heads, self.tensor_axes)

    @property
    def tokens(self) -> Tokens:
        """The tokens of one call and their FLOPs, without padding."""
        count = self.batch if self.job == "decode" else self.batch * self.asked_length
        is_frozen = bool(self.lora_rank)
        flops = flops_per_token(self.model, self.job, self.asked_length, is_frozen=is_frozen)
        return Tokens(count, count * flops)

    @property
    def adapted(self) -> set[str]:
        """The names of the matrices that have adapters. An expert's go by those of a dense MLP."""
        if self.lora_targets is None:
            return self._matrix_names
        return {name.strip() for name in str(self.lora_targets).split("+")}

    @property
    def offloads_optimiser(self) -> bool:
        """Whether the host keeps the optimiser's state."""
        return OPTIMISER in offloaded_names(self.offload)

    @property
    def is_unrolled(self) -> bool:
        """Whether each layer has its own weights and its own ops. Only training can be unrolled."""
        return self.job == "train" and self.loop == "unrolled"

    @property
    def stacks(self) -> list[tuple[LayerKind, int]]:
        """The kind and the number of the layers in each stack of weights."""
        kinds = layer_kinds(self.model).items()
        if self.is_unrolled:
            return [(kind, 1) for kind, count in kinds for _ in range(count)]
        return list(kinds)

    @property
    def offloaded(self) -> set[str]:
        """The activations that the host keeps for the backward pass."""
        return offloaded_names(self.offload) - {OPTIMISER}

    @property
    def kept(self) -> set[str]:
        """The activations that the device keeps for the backward pass, besides a layer's input."""
        return kept_activations(self.remat) - self.offloaded

    def with_heads_for_each_device(self) -> "Setup":
        """Returns the setup with the key-value heads repeated until they split evenly.

        Devices that would have shared a head then have a copy each, so that in decoding none has to
        fetch it from another.
        """
        kv_heads = lcm(self.model.kv_heads, self.ways(self.head_axes))
        return replace(self, model=replace(self.model, kv_heads=kv_heads))

    def split_axes(self, *axes: str) -> Axes:
        """Returns those of these axes along which the mesh has more than one device."""
        return tuple(axis for axis in axes if self.mesh.shape.get(axis, 1) > 1)

    def ways(self, axes: Axes) -> int:
        """Returns the number of shards into which these axes together split an array."""
        return _shards(self.mesh, axes)

    def dividing(self, size: int, axes: Axes) -> Axes:
        """Drops axes from the front until the rest split `size` evenly, and returns the rest."""
        while size % self.ways(axes):
            axes = axes[1:]
        return axes

    def stored(self, weight: Weight) -> P:
        """Returns how a weight is split between its uses.

        The axes that split tokens also split the weight's "embed" dimension, as in fully sharded
        data parallelism (FSDP). Each use gathers those parts.
        """
        if self.job == "decode":
            return self._weight_spec(weight, fsdp_axes=self.split_axes("data"))
        return self._weight_spec(weight, fsdp_axes=self.split_axes("data", "expert", "context"))

    def used(self, weight: Weight) -> P:
        """Returns how a weight is split in its matmul, once its parts have been gathered."""
        return self._weight_spec(weight, fsdp_axes=())

    def _weight_spec(self, weight: Weight, fsdp_axes: Axes) -> P:
        """Maps a weight's logical axes to the mesh's, as MaxText's `logical_axis_rules` do."""
        rules: dict[str | None, Axes] = {
            "embed": fsdp_axes,
            "heads": self.head_axes,
            "mlp": self.tensor_axes,
            "vocab": self.tensor_axes,
        }
        if "experts" in weight.axes:  # A mesh axis can split only one dimension of an array.
            for logical_axis, mesh_axes in rules.items():
                rules[logical_axis] = tuple(axis for axis in mesh_axes if axis != "expert")
            rules["experts"] = self.split_axes("expert")
        spec = [
            self.dividing(size, rules.get(logical_axis, ()))
            for size, logical_axis in zip(weight.shape, weight.axes, strict=True)
        ]
        return P(*spec)

    @property
    def _matrix_names(self) -> set[str]:
        return {
            name.removeprefix("expert_")
            for kind in layer_kinds(self.model)
            for name, weight in layer_weights(self.model, kind).items()
            if len(weight.shape) > 1 and name != "router"
        }

    def _require_usable_adapters(self) -> None:
        if self.lora_rank == 0 and self.lora_targets is None:
            return
        _require_count("lora_rank", self.lora_rank)
        if self.job != "train":
            raise InputError("lora_rank is for training. To serve, merge the adapters.")
        for name in sorted(self.adapted):
            _require_among("a name in lora_targets", name, sorted(self._matrix_names))

    def _require_even_splits(self) -> None:
        model = self.model
        # Within attention, the axes that otherwise split the sequence split the heads.
        attention_axes = self.split_axes("model") if self.job == "decode" else self.length_axes
        self._require_divisible("a batch", self.batch, self.batch_axes)
        self._require_divisible("heads", model.heads, attention_axes)
        self._require_divisible("d_ff", model.d_ff, self.split_axes("model"))
        self._require_divisible("d_model", model.d_model, self.split_axes("data"))
        self._require_divisible("experts", model.experts, self.split_axes("expert"))

        sequences_per_device = self.batch // self.ways(self.batch_axes)
        if sequences_per_device % self.microbatches:
            raise InputError(
                f"a batch of {self.batch:,} leaves a device {sequences_per_device:,} sequences, "
                f"which {self.microbatches:,} microbatches cannot divide."
            )

    def _require_divisible(self, name: str, size: int, axes: Axes) -> None:
        """Raises an error unless the axes split `size` evenly.

        A size of 0, such as the number of experts in a model that has none, must not be split.
        """
        shards = self.ways(axes)
        if max(size, 1) % shards:
            mesh = ", ".join(f"{axis}={self.mesh.shape[axis]}" for axis in axes)
            raise InputError(f"{name} of {size:,} cannot be divided by {shards:,} ({mesh}).")


def abstract_mesh(axes: Mapping[str, int]) -> AbstractMesh:
    """Returns a mesh without devices, which is enough for a `Setup` but not to build its step."""
    return AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes))


def _shards(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    """Returns the product of these axes' sizes. An axis that the mesh lacks has size 1."""
    sizes = mesh.shape
    return prod(sizes.get(axis, 1) for axis in axes)


def _default_types(model: Dimensions, weights: str | None, is_trained: bool) -> dict[str, str]:
    """Returns the defaults of the options `weights` and `matmuls`.

    Weights that are trained are float32, whatever a checkpoint has. Others take both types from the
    checkpoint. But if the user asks for another type of weights than the checkpoint's, the matmuls
    default to bfloat16.
    """
    if is_trained or weights not in (None, model.serving_weights):
        return {"weights": "float32", "matmuls": "bfloat16"}
    if model.serving_weights not in TYPES:
        raise InputError(
            f"the model's weights are {model.serving_weights}, which is not covered. State the "
            f"nearest type with the option weights: {', '.join(TYPES)}."
        )
    return {"weights": model.serving_weights, "matmuls": model.serving_matmuls}


def _require_usable_axes(mesh: Mesh | AbstractMesh) -> None:
    for axis in mesh.axis_names:
        if axis not in AXES:
            raise InputError(f"the mesh has an axis {axis!r}. Give any of: {', '.join(AXES)}.")
    if AxisType.Explicit in mesh.axis_types:
        raise InputError("the mesh's axes must be Auto, as those of tg.simulated_mesh are.")


def _require_count(option: str, value: object) -> None:
    if type(value) is not int or not 1 <= value <= _LARGEST_COUNT:
        raise InputError(f"{option} is {value!r}. Give a whole number from 1 up.")


def _require_among(option: str, value: object, known: Collection[str]) -> None:
    if value not in list(known):  # Unlike a dict, a list can be searched for an unhashable value.
        raise InputError(f"{option} is {value!r}. Give one of: {', '.join(known)}.")
