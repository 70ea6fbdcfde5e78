"""Sizes a run's lists and caches from the memory that is there, where its recipe says "auto"."""

import jax
import psutil

from tpugraphs.gnn import hosts
from tpugraphs.ranking.training.recipe import Recipe

# A step's memory is only estimated, and the batches of the next steps wait on the device too.
_ACCELERATOR_SHARE = 0.5
# On a CPU, the steps share the memory with the records and with everything else.
_CPU_SHARE = 0.25
# The training and the validation records each get this share of the memory that is free.
_RECORDS_SHARE = 0.3


def with_memory_settled(recipe: Recipe) -> Recipe:
    """Returns the recipe with a number in place of each "auto". All processes must call it."""
    training = recipe.training
    if training.memory_mib == "auto":
        lists_per_device = max(1, training.graphs_per_step // jax.device_count())
        local_mib = _step_bytes_of_a_device() / lists_per_device / 2**20
        # All processes must build lists of the same length, so the smallest memory decides.
        recipe = recipe.changed("training", memory_mib=min(hosts.gather([max(1, local_mib // 1)])))
    if training.records_mib == "auto":
        free_bytes = psutil.virtual_memory().available
        recipe = recipe.changed("training", records_mib=_RECORDS_SHARE * free_bytes // 2**20)
    return recipe


def _step_bytes_of_a_device() -> float:
    """Returns the memory that a step may use on each of this process's devices."""
    devices = jax.local_devices()
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    if all(limits):
        return _ACCELERATOR_SHARE * min(limits)
    return _CPU_SHARE * psutil.virtual_memory().total / len(devices)
