"""Lists the ways to run a language model on a cluster, of which a search tries a few.

Each way is a *plan*. It is held as a `Choice`, which is a dict from the names of options to their
values, and includes the mesh. `docs/language-models.md` explains the options and the mesh's axes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import lcm
from typing import Any

from tpugraphs.assumptions.language_models import LANGUAGE_MODEL
from tpugraphs.base.errors import InputError
from tpugraphs.comparing.choices import MESH, Choice, meshes_of
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.programs.transformer.dimensions import Dimensions
from tpugraphs.programs.transformer.setup import Setup

# For training, these options are searched beside the mesh.
_TRAINING_OPTIONS: dict[str, list[Any]] = {
    "remat": ["none", "qkv+attn_out", "attn_out", "full"],
    "offload": ["none", "input", "input+qkv"],
    "microbatches": [1, 2, 4, 8, 16, 32],
}
# If the user gives no batch size for training, the batch has about `_TOKENS_PER_DEVICE` tokens for
# each device, but no more than about `_MOST_BATCH_TOKENS` in total.
_TOKENS_PER_DEVICE = 1 << 14
_MOST_BATCH_TOKENS = 1 << 24
# For serving, these are the numbers of sequences to try on each shard of the batch.
_SERVED_SEQUENCES = {"prefill": (1, 8), "decode": tuple(2**power for power in range(11))}


def plans_for(
    model: LanguageModel, stated: Choice, cluster: Slice, clusters: Sequence[Slice]
) -> list[Choice]:
    """Returns a plan for each mesh and each combination of the options that the user left open.

    Plans that are invalid, or that split sequences needlessly, are left out. Of several plans that
    give the same program, only one is kept.

    Args:
        model: the language model, with any keywords that the user fixed by `functools.partial`.
        stated: what the user has chosen, which every plan keeps.
        cluster: the devices to plan for.
        clusters: all the clusters in the comparison. One training batch is chosen to suit them all.
    """
    plans = {}
    errors = []
    for choice in _completions(model, stated, cluster, clusters):
        try:
            setup = model.setup(choice)
            if _is_sensible(setup):
                plans[_identity(setup)] = choice
        except InputError as error:
            errors.append(error)
    if not plans:
        raise InputError(f"no mesh of {cluster} suits the model. With the first, {errors[0]}")
    return list(plans.values())


def _completions(
    model: LanguageModel, stated: Choice, cluster: Slice, clusters: Sequence[Slice]
) -> Iterator[Choice]:
    settings = model.defaults | stated
    fixed_names = {*stated, *model.fixed_keywords}
    options = dict(_TRAINING_OPTIONS) if settings["job"] == "train" else {}
    cluster_sizes = [compared.size for compared in clusters]
    for mesh in _meshes(model.model, cluster):
        options["batch"] = _batches(settings, mesh, cluster_sizes)
        open_options = {name: values for name, values in options.items() if name not in fixed_names}
        for values in product(*open_options.values()):
            yield stated | dict(zip(open_options, values, strict=True)) | {MESH: mesh}


def _identity(setup: Setup) -> tuple[Setup, bool]:
    """Returns a key that is the same for plans that give the same program.

    `remat` names the activations that are kept for the backward pass. An offloaded activation is
    kept on the host whether or not `remat` names it, so the key lists only those that stay on the
    device. `remat="none"` is marked apart, because it also keeps the results of all matmuls.
    """
    canonical = replace(setup, remat="+".join(sorted(setup.kept)))
    return canonical, setup.remat == "none"


def _meshes(model: Dimensions, cluster: Slice) -> Iterator[dict[str, int]]:
    """Yields the meshes to try, in rising size of `model`, and then in falling size of `data`."""
    free_axes = ["replica", "data", "expert", "context"]
    if not model.experts:
        free_axes.remove("expert")
    for tensor_ways in range(1, min(LANGUAGE_MODEL.usual_tensor_ways, cluster.linked_devices) + 1):
        if cluster.size % tensor_ways:
            continue
        meshes = meshes_of(dict.fromkeys(free_axes) | {"model": tensor_ways}, cluster.size)
        meshes.sort(key=lambda mesh: -mesh["data"])
        for mesh in meshes:
            has_enough_heads = tensor_ways * mesh["context"] <= model.heads
            if has_enough_heads and mesh["replica"] % cluster.slices == 0:
                yield mesh


def _batches(
    settings: Mapping[str, Any], mesh: dict[str, int], cluster_sizes: Sequence[int]
) -> list[int]:
    """Returns the batch sizes to try. For training it is one size that splits on every cluster."""
    served_sequences = _SERVED_SEQUENCES.get(str(settings["job"]))
    if served_sequences:
        batch_shards = mesh["replica"] * mesh["data"]
        return [sequences * batch_shards for sequences in served_sequences]
    try:
        multiple = lcm(*cluster_sizes) * settings["microbatches"]
        tokens = min(_TOKENS_PER_DEVICE * max(cluster_sizes), _MOST_BATCH_TOKENS)
        return [multiple * max(1, round(tokens / settings["length"] / multiple))]
    except (TypeError, ZeroDivisionError):  # `Setup` will say what is wrong with the settings.
        return [1]


def _is_sensible(setup: Setup) -> bool:
    """Returns False for a plan that splits its sequences over the `context` axis without need.

    The split is needed if there are too few sequences to occupy all the devices, or if a device's
    part of one sequence would be too long. It is never tried for decoding.
    """
    if not setup.split_axes("context"):
        return True
    tensor_ways = setup.ways(setup.split_axes("model"))
    are_too_few = setup.batch < setup.mesh.size // tensor_ways
    are_too_long = setup.length // tensor_ways > _TOKENS_PER_DEVICE
    return setup.job != "decode" and (are_too_few or are_too_long)
