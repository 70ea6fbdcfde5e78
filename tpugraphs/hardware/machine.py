"""Finds the device that a user means, and says whether this machine has it."""

import os
import platform
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeAlias

import jax

from tpugraphs.base.errors import InputError
from tpugraphs.hardware.devices import Device, device_of_kind
from tpugraphs.hardware.hosts import MEMORY_VARIABLE
from tpugraphs.hardware.slices import Slice, slice_named

# A user gives a device by its name, by the path of a TOML file, or as JAX shows it.
DeviceLike: TypeAlias = str | os.PathLike[str] | jax.Device

# These settings of JAX change how fast the same HLO runs. Each is listed with its default.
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
    """Returns the text by which `slice_named` finds this device, or None if none is given."""
    if device is None or isinstance(device, str):
        return device
    if isinstance(device, os.PathLike):
        return os.fspath(device)
    if not hasattr(device, "device_kind"):
        raise InputError(
            f"device is a {type(device).__name__}. Give one jax.Device, or a name like tpu-v5e."
        )
    known_device = _known_device(device)
    if known_device is None:
        raise InputError(f"{device.device_kind} is not known. Name the most similar device.")
    return known_device.name


def local_slice() -> Slice:
    """Returns this machine's default device, as a slice without a topology."""
    device = _local_device()
    if device is None:
        device_kind = jax.devices()[0].device_kind
        raise InputError(f"this machine's {device_kind} is not known. Name a device.")
    return Slice(device)


def named_or_local(device: DeviceLike | None, slices: int = 1) -> Slice:
    """Returns the slices that a user names, or else this machine's device.

    If this machine has the named device, the result has the memory that JAX offers here.
    """
    name = device_name(device)
    cluster = slice_named(name) if name else local_slice()
    if is_present(cluster):
        cluster = replace(cluster, device=local_slice().device)
    return cluster.replicated(slices)


def is_present(cluster: Slice, devices: int = 1) -> bool:
    """Says whether this machine has at least this many of the slice's devices, in one slice."""
    local_device = _local_device()
    if local_device is None or local_device.name != cluster.device.name:
        return False
    return cluster.slices == 1 and devices <= len(jax.devices())


def require_present(cluster: Slice) -> None:
    """Raises an `InputError` unless this machine has all devices of the slice."""
    if not is_present(cluster, cluster.size):
        raise InputError(f"this machine has no {cluster}, so nothing can be measured on it here.")


def _known_device(device: jax.Device) -> Device | None:
    """Returns the entry of `devices.toml` for one of JAX's devices, or else its platform's."""
    return device_of_kind(device.device_kind) or device_of_kind(device.platform)


def _local_device() -> Device | None:
    """Returns this machine's device, with the memory that JAX may really use on it.

    On a GPU, that is by default 75% of the card's memory.
    """
    jax_device = jax.local_devices()[0]
    device = _known_device(jax_device)
    memory_stats = jax_device.memory_stats() or {}
    limit_bytes = memory_stats.get("bytes_limit")
    if device and limit_bytes:
        return _with_memory_limit(device, limit_bytes)
    return device


@cache
def _with_memory_limit(device: Device, limit_bytes: int) -> Device:
    """Returns the device with the memory that follows from JAX's limit.

    JAX reports only its own share of a card, so the card's size is worked out from that share.
    """
    fraction = 1.0
    if device.platform == "gpu":
        stated = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(MEMORY_VARIABLE)
        fraction = float(stated or device.assumptions.memory_fraction)
    return replace(device, memory_gib=limit_bytes / fraction / 2**30, memory_fraction=fraction)


def describe_device(device: jax.Device) -> str:
    """Returns one line that names the hardware, software and settings that a timing holds for."""
    hardware = device.device_kind
    if device.platform == "cpu":
        hardware = f"{_processor_name()}, {_usable_cores()} cores"
    parts = [f"{device.platform} ({hardware}), JAX {jax.__version__}"]
    for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"):
        flags = os.environ.get(variable, "").strip()
        if flags:
            parts.append(flags)
    parts.extend(_changed_run_settings())
    return ", ".join(parts)


def _changed_run_settings() -> list[str]:
    """Returns "name=value" for each of `_RUN_SETTINGS` that is not at its default."""
    values = jax.config.values
    changed = []
    for name, default in _RUN_SETTINGS.items():
        value = values.get(name, default)
        spelling = str(getattr(value, "name", value))  # An enum goes by its member's name.
        if spelling != default:
            changed.append(f"{name}={value}")
    return changed


def _usable_cores() -> int | None:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count()


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
