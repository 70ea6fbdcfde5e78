"""The devices that programs are timed for, and slices of them."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from math import prod

import psutil

from tpugraphs.errors import InputError

MOST_CHIPS = 16_384


@dataclass(frozen=True, eq=False)
class Device:
    """One entry of `devices.toml`.

    Attributes:
        kinds: what JAX and profiles call it.
        doubled: the beginnings of the element types that its matrix unit takes at twice the rate.
        cores: that work as one device.
        wraps_at: a torus axis has its ends joined if its length is a multiple of this. In three
            dimensions, all axes must be.
    """

    name: str
    source: str
    matrix_flops: float
    matrix_size: int
    vector_ops: float
    memory_bandwidth: float
    memory_gib: float
    link_bandwidth: float
    host_bandwidth: float
    kinds: tuple[str, ...] = ()
    doubled: tuple[str, ...] = ()
    on_chip_mib: float = 0
    cores: int = 1
    devices_per_chip: int = 1
    axes: int = 1
    wraps_at: int = 0

    @cached_property
    def platform(self) -> str:
        return self.name.partition("-")[0]

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30) or psutil.virtual_memory().total


@dataclass(frozen=True)
class Slice:
    """Chips joined in a grid. Without a `topology`, there are as many as a program needs."""

    device: Device
    topology: tuple[int, ...] = ()

    def __str__(self) -> str:
        return ":".join(filter(None, [self.device.name, "x".join(map(str, self.topology))]))

    @property
    def size(self) -> int:
        """In devices."""
        return prod(self.topology) * self.device.devices_per_chip if self.topology else 1

    @property
    def wrapped(self) -> tuple[bool, ...]:
        period = self.device.wraps_at
        whole = tuple(bool(period) and length % period == 0 for length in self.topology)
        return (all(whole),) * 3 if len(whole) == 3 else whole

    def holding(self, devices: int) -> "Slice":
        """Itself if it has a topology, and else the most even grid of so many devices."""
        if self.topology or devices <= 1:
            return self
        chips, lengths = -(-devices // self.device.devices_per_chip), [1] * self.device.axes
        for factor in reversed(_factors(chips)):
            lengths[lengths.index(min(lengths))] *= factor
        return Slice(self.device, tuple(sorted(lengths, key=lambda length: (length == 1, length))))


@cache
def known_devices() -> dict[str, Device]:
    table = tomllib.loads(files("tpugraphs.timing").joinpath("devices.toml").read_text("utf-8"))
    for fields in table.values():
        fields.update({key: tuple(v) for key, v in fields.items() if isinstance(v, list)})
    return {name: Device(name, **fields) for name, fields in table.items()}


def slice_named(text: str) -> Slice:
    """From "NAME" or "NAME:TOPOLOGY".

    >>> slice_named("tpu-v5e:4x4").size
    16
    """
    name, has_topology, topology = text.strip().lower().partition(":")
    devices = known_devices()
    if not (device := devices.get(name) or devices.get(f"tpu-{name}")):
        raise InputError(f"{text[:80]}: no such device. Give one of: {', '.join(devices)}.")
    if not has_topology:
        return Slice(device)
    lengths = topology.split("x")
    if len(lengths) != device.axes or not all(re.fullmatch(r"[1-9]\d{0,8}", n) for n in lengths):
        example = "x".join("224"[-device.axes :])
        raise InputError(
            f"{text[:80]}: is no slice of {device.name}, whose topology has {device.axes} "
            f"{'length' if device.axes == 1 else 'lengths'}, as in {device.name}:{example}."
        )
    if prod(map(int, lengths)) > MOST_CHIPS:
        raise InputError(f"{text}: has more than {MOST_CHIPS:,} chips, the limit for a slice.")
    return Slice(device, tuple(map(int, lengths)))


def device_of_kind(kind: str) -> Device | None:
    """By its own name, or by what JAX or a profile calls it."""
    devices = known_devices()
    for device in devices.values():
        for known in device.kinds:
            is_within = device.platform == "gpu" and known in kind  # As in "NVIDIA H100 80GB".
            if is_within or known.lower() == kind.lower():
                return device
    return devices.get(kind.lower())


def _factors(number: int) -> list[int]:
    factor = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [factor, *_factors(number // factor)] if factor else []
