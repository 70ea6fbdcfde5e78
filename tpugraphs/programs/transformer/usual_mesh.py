"""The mesh that people use for a job, where the user names none."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.base.errors import InputError
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.arguments import serving_bytes
from tpugraphs.programs.transformer.builder import LanguageModel

AxisSizes = dict[str, int]


def usual_mesh(model: LanguageModel, options: Mapping[str, Any], cluster: Slice) -> AxisSizes:
    """Returns the sizes of the mesh's axes.

    Training is fully sharded within each slice. Serving is tensor-parallel, over at most one host
    of GPUs or 16 TPU devices, and further devices hold replicas. Only if the weights and the cache
    would then not fit are the experts split, or the tensor axis widened. If they fit on no mesh,
    the result is the mesh that needs the least memory.
    """
    job = (model.defaults | dict(options))["job"]
    if job not in ("prefill", "decode"):
        return {"replica": cluster.slices, "data": cluster.size // cluster.slices}

    usable_bytes = LANGUAGE_MODEL.usable_serving_memory * cluster.device.memory_bytes
    overfull_meshes = []
    errors = []
    for mesh in _serving_meshes(cluster):
        try:
            needed_bytes = serving_bytes(model.setup({**options, "mesh": mesh}))
        except InputError as error:
            errors.append(error)
            continue
        if needed_bytes <= usable_bytes:
            return mesh
        overfull_meshes.append((needed_bytes, mesh))
    if not overfull_meshes:
        raise errors[0]
    _, least_overfull_mesh = min(overfull_meshes, key=lambda bytes_and_mesh: bytes_and_mesh[0])
    return least_overfull_mesh


def _serving_meshes(cluster: Slice) -> Iterator[AxisSizes]:
    """Yields every way to divide the devices, the most usual first."""
    devices_per_slice = cluster.size // cluster.slices
    divisors = [ways for ways in range(1, devices_per_slice + 1) if devices_per_slice % ways == 0]
    most_usual_ways = min(LANGUAGE_MODEL.usual_tensor_ways, cluster.linked_devices)
    usual_ways = [ways for ways in reversed(divisors) if ways <= most_usual_ways]
    wider_ways = [ways for ways in divisors if ways > most_usual_ways]
    for tensor_ways in usual_ways + wider_ways:
        for expert_ways in divisors:
            devices_per_replica = tensor_ways * expert_ways
            if devices_per_slice % devices_per_replica == 0:
                replicas = cluster.size // devices_per_replica
                yield {"replica": replicas, "expert": expert_ways, "model": tensor_ways}
