"""Places a model's replicas on a cluster, and works out how many requests their caches hold."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import jax

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.base.errors import InputError
from tpugraphs.base.text import size
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.engine.layout import Layout
from tpugraphs.programs.transformer.setup import TYPES
from tpugraphs.serving.settings import Job

AXES = ("replica", "data", "expert", "model")
_ACTIVATION_BYTES = 2
_LOGIT_BYTES = 4


@dataclass(frozen=True)
class Server:
    """A model on a cluster.

    Attributes:
        job: the model, its requests and the engine's settings.
        layout: how one replica divides the model.
        cluster: all devices, of which each replica has as many as its layout.
    """

    job: Job
    layout: Layout
    cluster: Slice

    @property
    def replicas(self) -> int:
        """How many copies of the model answer requests side by side."""
        return self.cluster.size // self.layout.devices

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis of more than one device."""
        sizes = (self.replicas, self.layout.data, self.layout.expert, self.layout.tensor)
        return {axis: ways for axis, ways in zip(AXES, sizes, strict=True) if ways > 1}

    @property
    def replica_cluster(self) -> Slice:
        """The devices of one replica."""
        if self.replicas == 1:
            return self.cluster
        return Slice(self.cluster.device).with_room_for(self.layout.devices)

    @property
    def usable_bytes(self) -> float:
        """The memory that the engine takes of a device. JAX's own share does not hold for it."""
        return self.job.memory_share * self.cluster.device.total_memory_bytes

    @property
    def cache_bytes(self) -> float:
        """What the weights and the activations leave of a device's memory, for the cache."""
        job = self.job
        model = job.model
        widths = self.cluster.device.assumptions.activation_widths * model.d_model
        hidden = 3 * max(model.d_ff, model.dense_d_ff) / self.layout.head_ways
        activations = _ACTIVATION_BYTES * job.chunk * (widths + hidden)
        logits = _LOGIT_BYTES * job.max_batch * model.vocab
        return self.usable_bytes - self.layout.weight_bytes - activations - logits

    @property
    def request_bytes(self) -> float:
        """The cache that a whole request takes on each device that holds it."""
        layout = self.layout
        entries = layout.cached_tokens(self.job.prompt + self.job.answer) * layout.cached_heads
        return entries * layout.cached_depth * jax.dtypes.itemsize_bits(TYPES[self.job.cache]) / 8

    @property
    def cache_batch(self) -> int:
        """How many whole requests one replica's cache holds."""
        return self.layout.sequence_ways * max(0, int(self.cache_bytes // self.request_bytes))

    @property
    def most_slots(self) -> int:
        """How many requests one replica's cache and its engine's limit allow at once."""
        return min(self.cache_batch, self.job.max_batch * self.layout.sequence_ways)

    @property
    def remedy(self) -> str:
        """A sentence on what may end a `shortage`."""
        if self.cache_bytes <= 0:
            return "Take more devices, or narrower weights."
        return "Take more devices, a narrower cache, or shorter requests."

    @property
    def shortage(self) -> str | None:
        """The message of an error on why not even one request fits, or None if one does."""
        if self.cache_batch:
            return None
        usable = f"the {size(self.usable_bytes)} that the engine takes of a device"
        if self.cache_bytes <= 0:
            weights = size(self.layout.weight_bytes)
            return f"on {self.cluster}, {weights} of weights leave no room for a cache in {usable}."
        return (
            f"on {self.cluster}, no cache can hold a request of {self.job.prompt:,.0f} + "
            f"{self.job.answer:,.0f} tokens. It needs {size(self.request_bytes)}, and the weights "
            f"leave {size(self.cache_bytes)} of {usable}."
        )


def server_on(job: Job, cluster: Slice, mesh: Any) -> Server:
    """Returns the server with this mesh, or with the usual one if `mesh` is None.

    Args:
        job: what is served.
        cluster: the devices. Without a topology, there are as many as the mesh has.
        mesh: a `jax.sharding.Mesh`, or the size of each of its axes.
    """
    if mesh is None:
        return _usual_server(job, cluster)
    axes = _checked_axes(getattr(mesh, "shape", mesh))
    devices = prod(axes.values())
    cluster = cluster.with_room_for(devices)
    if devices != cluster.size:
        raise InputError(f"the mesh has {devices:,} devices, but {cluster} has {cluster.size:,}.")
    # Without experts, groups that hold different sequences share nothing, and so are replicas.
    data = axes.get("data", 1) if job.model.experts else 1
    layout = _layout(job, cluster, axes.get("model", 1), axes.get("expert", 1), data)
    return Server(job, layout, cluster)


def layouts_of(job: Job, cluster: Slice, devices: int) -> list[Layout]:
    """Returns the usual ways to divide a model among so many devices, the most usual first.

    Experts are shared out over the devices, or else split as the other matrices are.
    """
    layouts = []
    for expert in _expert_ways(job, devices):
        with suppress(InputError):
            layouts.append(_layout(job, cluster, devices // expert, expert, 1))
    return layouts


def _expert_ways(job: Job, devices: int) -> list[int]:
    return [devices, 1] if job.model.experts and devices > 1 else [1]


def _layout(job: Job, cluster: Slice, tensor: int, expert: int, data: int) -> Layout:
    return Layout(job.model, tensor, expert, data, job.weights, job.matmuls_on(cluster.device))


def _usual_server(job: Job, cluster: Slice) -> Server:
    """Returns the widest usual replica that fits, or else the server that comes closest."""
    servers = [
        Server(job, layout, cluster)
        for devices in _replica_sizes(cluster)
        for layout in layouts_of(job, cluster, devices)
    ]
    fitting = (server for server in servers if server.cache_batch)
    return next(fitting, None) or max(servers, key=lambda server: server.cache_bytes)


def _replica_sizes(cluster: Slice) -> Iterator[int]:
    """Yields the usual sizes of a replica, largest first, and then the larger ones."""
    divisors = [ways for ways in range(1, cluster.size + 1) if cluster.size % ways == 0]
    most_usual = min(LANGUAGE_MODEL.usual_tensor_ways, cluster.linked_devices)
    yield from (ways for ways in reversed(divisors) if ways <= most_usual)
    yield from (ways for ways in divisors if ways > most_usual)


def _checked_axes(axes: object) -> dict[str, int]:
    if not isinstance(axes, Mapping):
        raise InputError("mesh must give the size of each axis, as in {'model': 8}.")
    for name, ways in axes.items():
        if not isinstance(ways, int) or ways < 1:
            raise InputError(f"the mesh's axis {name} needs a whole size from 1 up.")
        if name not in AXES and ways > 1:
            raise InputError(f"the mesh has an axis {name!r}. A server takes: {', '.join(AXES)}.")
    return dict(axes)
