"""The device that a user means, and whether this machine has it."""

import os
import platform
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax

from tpugraphs.base.errors import InputError
from tpugraphs.hardware.devices import Device, device_of_kind
from tpugraphs.hardware.hosts import MEMORY_VARIABLE
from tpugraphs.hardware.slices import Slice, slice_named

DeviceLike = str | Any  # A name, a TOML file, or a `jax.Device`.
# JAX's settings that change how fast the same HLO runs, with their defaults.
_RUN_SETTINGS = {
    "jax_disable_most_optimizations": "False",
    "jax_exec_time_optimization_effort": "0.0",
    "jax_memory_fitting_effort": "0.0",
    "jax_optimization_level": "UNKNOWN",
    "jax_memory_fitting_level": "O2",
    "jax_cpu_enable_async_dispatch": "True",
    "jax_enable_pgle": "False",
    "jax_debug_nans": "False",
    "jax_debug_infs": "False",
}


def device_name(device: DeviceLike | None) -> str | None:
    if device is None or isinstance(device, str):
        return device
    if isinstance(device, os.PathLike):
        return os.fspath(device)
    if not hasattr(device, "device_kind"):
        raise InputError(
            f"device is a {type(device).__name__}. Give one jax.Device, or a name like tpu-v5e."
        )
    if (known := _described(device)) is None:
        raise InputError(f"{device.device_kind} is not known. Name the most similar device.")
    return known.name


def local_slice() -> Slice:
    if (device := _local_device()) is None:
        kind = jax.devices()[0].device_kind
        raise InputError(f"this machine's {kind} is not known. Name a device.")
    return Slice(device)


def named_or_local(device: DeviceLike | None, slices: int = 1) -> Slice:
    cluster = slice_named(name) if (name := device_name(device)) else local_slice()
    cluster = replace(cluster, device=local_slice().device) if is_present(cluster) else cluster
    return cluster.times(slices)


def is_present(cluster: Slice, devices: int = 1) -> bool:
    local = _local_device()
    is_alike = local is not None and local.name == cluster.device.name
    return is_alike and cluster.slices == 1 and devices <= len(jax.devices())


def require_present(cluster: Slice) -> None:
    if not is_present(cluster, cluster.size):
        raise InputError(f"this machine has no {cluster}, so nothing can be measured on it here.")


def _described(device: Any) -> Device | None:
    return device_of_kind(device.device_kind) or device_of_kind(device.platform)


def _local_device() -> Device | None:
    """With the memory that JAX may really use there, which on a GPU is 75% by default."""
    present = jax.local_devices()[0]
    device, limit = _described(present), (present.memory_stats() or {}).get("bytes_limit")
    return _offering(device, limit) if device and limit else device


@cache
def _offering(device: Device, memory_bytes: int) -> Device:
    """JAX tells only its share of a card, from which the whole follows."""
    fraction = 1.0
    if device.platform == "gpu":
        stated = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(MEMORY_VARIABLE)
        fraction = float(stated or device.assumptions.memory_fraction)
    return replace(device, memory_gib=memory_bytes / fraction / 2**30, memory_fraction=fraction)


def describe_device(device: Any) -> str:
    """The hardware and software that a timing holds for."""
    hardware = device.device_kind
    if device.platform == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        hardware = f"{_processor()}, {cores} cores"
    flags = [os.environ.get(name, "").strip() for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    values = jax.config.values
    changed = [
        f"{name}={values[name]}"
        for name, usual in _RUN_SETTINGS.items()
        if str(getattr(values.get(name), "name", values.get(name, usual))) != usual
    ]
    parts = [f"{device.platform} ({hardware}), JAX {jax.__version__}", *flags, *changed]
    return ", ".join(filter(None, parts))


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
