"""The mesh that people use for a job, where the user names none."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.base.errors import InputError
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.arguments import serving_bytes
from tpugraphs.programs.transformer.builder import LanguageModel

Axes = dict[str, int]


def usual_mesh(model: LanguageModel, options: Mapping[str, Any], cluster: Slice) -> Axes:
    """Returns the sizes of the mesh's axes.

    Training is fully sharded within each slice. Serving is tensor-parallel, over at most one host
    of GPUs or 16 TPU devices, and further devices hold replicas. Only if the weights and the cache
    would then not fit are the experts spread, or the tensor axis widened.
    """
    if (model.defaults | dict(options))["job"] not in ("prefill", "decode"):
        return {"replica": cluster.slices, "data": cluster.size // cluster.slices}
    room = LANGUAGE_MODEL.usable_serving_memory * cluster.device.memory_bytes
    too_large = []
    errors = []
    for axes in _serving_meshes(cluster):
        try:
            needed = serving_bytes(model.setup({**options, "mesh": axes}))
        except InputError as error:
            errors.append(error)
            continue
        if needed <= room:
            return axes
        too_large.append((needed, axes))
    if not too_large:
        raise errors[0]
    return min(too_large, key=lambda pair: pair[0])[1]


def _serving_meshes(cluster: Slice) -> Iterator[Axes]:
    """Yields every way to divide the devices, the most usual first."""
    per_slice = cluster.size // cluster.slices
    usual_ways = min(LANGUAGE_MODEL.usual_tensor_ways, cluster.joined)
    divisors = [ways for ways in range(1, per_slice + 1) if per_slice % ways == 0]
    usual = [ways for ways in reversed(divisors) if ways <= usual_ways]
    wider = [ways for ways in divisors if ways > usual_ways]
    for tensor in [*usual, *wider]:
        for expert in (ways for ways in divisors if per_slice % (tensor * ways) == 0):
            yield {"replica": cluster.size // (tensor * expert), "expert": expert, "model": tensor}
