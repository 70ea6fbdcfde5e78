"""Sketches a training plan's time and memory on the back of an envelope.

A sketch only decides which plans are estimated, and the search corrects it by those estimates. So
its factors are round numbers.
"""

from collections.abc import Set
from math import prod
from typing import NamedTuple

from jax.dtypes import itemsize_bits

from tpugraphs.hardware.links import best_bandwidth
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.dimensions import Dimensions, flops_per_token
from tpugraphs.programs.transformer.setup import TYPES, Setup

_SHARE_OF_PEAK = 0.6  # Large matmuls reach this share of the peak rate.
_ROWS_AT_HALF_RATE = 512  # A matmul with so few rows reaches half of that.
_EXPOSED_SHARE = 0.25  # Of a transfer that runs beside other work, this share is not hidden.
_ACTIVATION_BYTES = 2  # Activations are in bfloat16.
_LOGITS_BYTES = 1 << 30  # This much is set aside for the logits of the loss.
_LARGEST_SMALL_GROUP = 16  # Only a larger group of devices has all of a torus's links.
_MOMENTS = {"adamw": 2, "muon": 1, "adafactor": 0, "sgd": 0}  # Each is as large as the weights.


class Sketch(NamedTuple):
    """The rough time of a step, and the rough peak of one device's memory."""

    seconds: float
    bytes: float


def training_sketch(setup: Setup, cluster: Slice) -> Sketch:
    """Returns the rough time and memory of one training step."""
    step = _Step(setup, cluster)
    return Sketch(step.seconds(), step.peak_bytes())


class _Step:
    """One device's part of a training step."""

    def __init__(self, setup: Setup, cluster: Slice) -> None:
        self._setup = setup
        self._model = setup.model
        self._cluster = cluster
        self._mesh = dict(setup.mesh.shape)
        self._tensor_ways = self._mesh["model"]
        self._expert_ways = self._mesh.get("expert", 1)
        self._weight_shards = cluster.size // self._mesh["replica"]
        self._tokens = setup.batch * setup.length / cluster.size
        self._widths = _activation_widths(setup.model)

    def seconds(self) -> float:
        """Returns the time. Computing, gathering weights and offloading mostly overlap."""
        setup = self._setup
        gathered_bytes = (
            6 * setup.microbatches * self._model.parameters / self._tensor_ways / self._expert_ways
        )
        gathering = self._sending_seconds(gathered_bytes, "data", "context")
        to_host = self._activation_bytes(setup.offloaded) / self._cluster.device.host_bandwidth
        overlapped = (self._computing_seconds(), gathering, 2 * to_host)
        return (
            (1 - _EXPOSED_SHARE) * max(overlapped)
            + _EXPOSED_SHARE * sum(overlapped)
            + self._waiting_seconds()
        )

    def peak_bytes(self) -> float:
        """Returns the state and the kept activations, with what one layer or the head needs."""
        setup = self._setup
        model = self._model
        # The state is the weights, the optimiser's moments, a gradient, and any sum of gradients.
        moments = 0 if setup.offloads_optimiser else _MOMENTS[setup.optimiser]
        gradients = 1 if setup.microbatches == 1 else 2
        copies = 1 if setup.lora_rank else 1 + moments + gradients
        weight_bytes = itemsize_bits(TYPES[setup.weights]) / 8
        state = copies * weight_bytes * model.parameters / self._weight_shards

        kept_names = ({"input"} | setup.kept) - setup.offloaded
        kept = self._activation_bytes(kept_names) / setup.microbatches

        # A layer at work holds its activations, its gathered input and its gathered weights.
        activations = self._activation_bytes(set(self._widths))
        inputs = self._activation_bytes({"input"})
        all_layers = (2 * activations + 3 * self._tensor_ways * inputs) / setup.microbatches
        all_layers += 4 * model.parameters / self._tensor_ways / self._expert_ways
        whole_logits = 2 * model.vocab * self._tokens / setup.microbatches
        logits = whole_logits if setup.logits == "whole" else _LOGITS_BYTES
        head = 4 * model.vocab * model.d_model + logits
        return state + kept + max(all_layers / model.layers, head)

    def _computing_seconds(self) -> float:
        setup = self._setup
        flops = flops_per_token(self._model, "train", setup.length, is_frozen=bool(setup.lora_rank))
        saved = setup.kept | setup.offloaded
        recomputed_flops = sum(
            forward for name, forward in _forward_flops(setup).items() if name not in saved
        )
        slowdown = 1 + _ROWS_AT_HALF_RATE * setup.microbatches / self._tokens / self._tensor_ways
        rate = _SHARE_OF_PEAK * self._cluster.device.matrix_flops / slowdown
        return self._tokens * (flops + recomputed_flops) / rate

    def _waiting_seconds(self) -> float:
        """Returns the time of the collectives that nothing hides, over each axis in turn."""
        model = self._model
        trained = 0 if self._setup.lora_rank else model.parameters
        gradients = 4 * self._setup.microbatches * trained / self._weight_shards
        inputs = self._activation_bytes({"input"})
        attention = self._activation_bytes({"qkv", "attn_out"})
        seconds = self._sending_seconds(gradients, "replica")
        seconds += self._sending_seconds(8 * self._tensor_ways * inputs, "model")
        seconds += self._sending_seconds(6 * attention, "context")
        seconds += self._sending_seconds(10 * model.experts_per_token * inputs, "expert")
        return seconds

    def _activation_bytes(self, names: Set[str]) -> float:
        """Returns the size of these activations, for all layers and all of a device's tokens."""
        width = sum(self._widths[name] for name in names)
        return _ACTIVATION_BYTES * self._tokens * self._model.layers * width

    def _sending_seconds(self, size_bytes: float, *axes: str) -> float:
        """Returns the time of a ring collective of this size over these axes."""
        ways = prod(self._mesh.get(axis, 1) for axis in axes)
        return size_bytes * (1 - 1 / ways) / self._bandwidth(axes[0], ways)

    def _bandwidth(self, first_axis: str, ways: int) -> float:
        """Returns the bytes a second of each device, in a group that begins at this axis."""
        cluster = self._cluster
        has_all_links = ways > _LARGEST_SMALL_GROUP or cluster.device.per_host
        torus_axes = len(cluster.topology) or 1
        local_bandwidth = best_bandwidth(cluster) / (1 if has_all_links else torus_axes)
        if ways == 1:
            return local_bandwidth

        # A mesh's last axes lie within a host or a slice, so a group spans all axes after its own.
        names = list(self._mesh)
        spanned_devices = prod(self._mesh[name] for name in names[names.index(first_axis) :])
        if spanned_devices <= cluster.linked_devices:
            return local_bandwidth
        local_members = max(1, cluster.linked_devices * ways // spanned_devices)
        return min(local_bandwidth, cluster.device.dcn_bandwidth * local_members)


def _activation_widths(model: Dimensions) -> dict[str, float]:
    """Returns how many numbers a layer keeps of each token, by the names that `remat` takes."""
    hidden = model.d_ff * max(1, model.experts_per_token) + model.shared_d_ff
    return {
        "input": model.d_model,
        "qkv": (model.heads + 2 * model.kv_heads) * model.head_dim,
        "attn_out": model.heads * model.head_dim,
        "out_proj": model.d_model,
        "mlp_in": hidden * (2 if model.gated_mlp else 1),
        "mlp_out": 0,
    }


def _forward_flops(setup: Setup) -> dict[str, float]:
    """Returns the FLOPs that compute each activation in all layers, for one token.

    Attention counts double, since it runs at half the rate.
    """
    model = setup.model
    widths = _activation_widths(model)
    # Each number of an activation is a sum of so many products. For the others, that is `d_model`.
    depths = {"attn_out": 2 * setup.length, "out_proj": widths["attn_out"], "input": 0}
    return {
        name: 2 * model.layers * width * depths.get(name, model.d_model)
        for name, width in widths.items()
    }
