"""Describes the devices that programs are timed for, and finds them by name."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import Annotated, Any

import psutil
from pydantic import Field, TypeAdapter, ValidationError

from tpugraphs.assumptions.table import Assumptions, default_assumptions
from tpugraphs.base.settings import Settings, fault_in

# A matrix unit that has no rate for one of these types widens it to the other.
_WIDENED = {"s4": "s8", "f4": "f8"}
# The names that drivers give to cards begin with one of these.
_GPU_BRANDS = re.compile(r"(nvidia|tesla|quadro|geforce|titan|grid|amd|radeon)(\b|_)")
# JAX's "TPU v5" is the v5p, but someone who types "tpu-v5" may as well mean the v5e.
_AMBIGUOUS_SPELLING = "tpuv5"

_Rate = Annotated[float, Field(ge=1e6, le=1e21)]
_Count = Annotated[int, Field(ge=1, le=1 << 16)]
_Topology = Annotated[str, Field(pattern=r"^[1-9]\d?(x[1-9]\d?){1,2}$")]


@dataclass(frozen=True, eq=False)
class Device:
    """One device as JAX shows it, from a table of `devices.toml` or of a user's file.

    Rates are peaks, and bandwidths are in bytes a second. Devices are compared by identity, which
    keeps them cheap as the keys of caches.

    Attributes:
        name: The platform and the model, such as "tpu-v5e".
        matrix_flops: The FLOPs a second of matmuls in bfloat16.
        matrix_size: The side of the square to which the matrix unit pads an operand.
        vector_ops: The operations a second of the vector unit.
        memory_bandwidth: The bandwidth of main memory.
        link_bandwidth: The bandwidth, one way, of a link to another chip or to a switch.
        host_bandwidth: The bandwidth to the host's memory.
        memory_gib: The most memory that the device can offer a program, which is less than its
            nameplate says. 0 stands for this machine's memory.
        memory_fraction: The share of that memory which JAX takes, or None for JAX's default.
        source: Where the figures come from.
        other_flops: The FLOPs a second of matmuls in the other types that have their own rate.
        kinds: JAX's `device_kind`, and then the names that profiles, Google Cloud and people use.
        only_by_name: Whether the device is never assumed for a profile that names none.
        on_chip_mib: The size of a TPU's vector memory, or of a GPU's L2 cache.
        dcn_bandwidth: One chip's bandwidth to other slices or hosts, or 0 if it has none.
        clock_hz: The clock rate, or 0 if it is not stated.
        cores: The cores that work as one device. A GPU's are its streaming multiprocessors.
        offloads_collectives: Whether SparseCores run the collectives while the main core goes on.
        compute_capability: A GPU's version, such as "9.0".
        per_host: How many GPUs the links join. Beyond those lies the data-centre network. A TPU
            has 0.
        devices_per_chip: How many devices JAX shows for one chip.
        axes: How many axes a topology has.
        wraps_at: An axis has its ends joined, as in a torus, if its length is a multiple of this.
            In three dimensions, all axes must be such multiples. With 0, no ends are joined.
        topologies: The slices that exist, smallest first, except those that are made of cubes.
        unsold_topologies: Those of them that are parts of a host, and cannot be rented alone.
        most_cubes: The larger slices are made of up to this many cubes of 4x4x4 chips.
        counted_per_chip: What one chip counts for in Google Cloud's names, such as `v5p-128`.
        model_assumptions: The `Assumptions` of the time model that is asked about the device, or
            None. No file sets this field, and it is left untyped so that pydantic skips it.
    """

    __pydantic_config__ = Settings.model_config

    name: str
    matrix_flops: _Rate
    matrix_size: _Count
    vector_ops: _Rate
    memory_bandwidth: _Rate
    link_bandwidth: _Rate
    host_bandwidth: _Rate
    memory_gib: Annotated[float, Field(gt=0, le=1 << 20)] = 0
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    source: str = ""
    other_flops: Mapping[str, _Rate] = field(default_factory=dict)
    kinds: tuple[str, ...] = ()
    only_by_name: bool = False
    on_chip_mib: Annotated[float, Field(ge=0)] = 0
    dcn_bandwidth: _Rate = 0
    clock_hz: _Rate = 0
    cores: _Count = 1
    offloads_collectives: bool = False
    compute_capability: Annotated[str, Field(pattern=r"^\d{1,2}\.\d$")] = ""
    per_host: _Count = 0
    devices_per_chip: _Count = 1
    axes: Annotated[int, Field(ge=1, le=3)] = 1
    wraps_at: _Count = 0
    topologies: tuple[_Topology, ...] = ()
    unsold_topologies: tuple[_Topology, ...] = ()
    most_cubes: Annotated[int, Field(ge=0, le=512)] = 0
    counted_per_chip: _Count = 1
    model_assumptions: Any = field(default=None, repr=False)

    @cached_property
    def platform(self) -> str:
        """The first part of the name: "tpu", "gpu" or "cpu"."""
        return self.name.partition("-")[0]

    @cached_property
    def assumptions(self) -> Assumptions:
        """The table that passes and costs ask: a time model's, or else the default one."""
        return self.model_assumptions or default_assumptions(self.platform)

    @property
    def total_memory_bytes(self) -> int:
        """The most memory that any setting lets a program use."""
        return int(self.memory_gib * 2**30) or psutil.virtual_memory().total

    @property
    def memory_bytes(self) -> int:
        """The memory that JAX offers a program."""
        fraction = self.memory_fraction or self.assumptions.memory_fraction
        return round(self.total_memory_bytes * fraction)

    def flops_in(self, matmul_type: str) -> float:
        """Returns the peak FLOPs a second of matmuls in a type such as "f8", "s4" or "tf32".

        A type without a rate of its own has that of the type it widens to, or else bfloat16's.
        """
        if matmul_type not in self.other_flops:
            matmul_type = _WIDENED.get(matmul_type, matmul_type)
        return self.other_flops.get(matmul_type, self.matrix_flops)


_SCHEMA = TypeAdapter(Device)


@lru_cache(256)
def with_assumptions(device: Device, assumptions: Assumptions) -> Device:
    """Returns the device with another table of assumptions.

    Equal arguments give the same object, since much is cached by its device.
    """
    if assumptions == device.assumptions:
        return device
    return replace(device, model_assumptions=assumptions)


def checked_device(name: str, table: Mapping[str, Any]) -> Device:
    """Returns the device that a TOML table describes, after validating each of its values."""
    # The table is validated as JSON, since pydantic then accepts a list for a tuple.
    table_json = json.dumps({**table, "name": name}, default=str)
    try:
        return _SCHEMA.validate_json(table_json)
    except ValidationError as error:
        raise fault_in(error) from error


@cache
def known_devices() -> dict[str, Device]:
    """Returns all devices of `devices.toml`, by name."""
    text = files(__package__).joinpath("devices.toml").read_text("utf-8")
    return {name: checked_device(name, table) for name, table in tomllib.loads(text).items()}


def guessable_devices(platform: str) -> list[Device]:
    """Returns the devices that a profile may be attributed to if it names none.

    Times cannot tell close relatives apart, so each further candidate makes a wrong guess likelier.
    """
    devices = known_devices().values()
    return [device for device in devices if device.platform == platform and not device.only_by_name]


def dataset_device() -> Device:
    """Returns the device that TpuGraphs was measured on, which is one core of a TPU v3."""
    return known_devices()["tpu-v3"]


def device_of_kind(kind: str) -> Device | None:
    """Returns the device with this name or `device_kind`. An unlisted card is the generic `gpu`.

    >>> [device_of_kind(kind).name for kind in ("v5e", "NVIDIA H200", "NVIDIA RTX A1000")]
    ['tpu-v5e', 'gpu-h200', 'gpu']
    """
    device = listed_device(kind)
    if device is None and _GPU_BRANDS.match(kind.strip().lower()):
        return known_devices()["gpu"]
    return device


def listed_device(name: str) -> Device | None:
    """Returns the entry of `devices.toml` that has this name, however it is spelled.

    Only a whole name counts. A part would mislead: an A10 is no A10G, and an H200 NVL is no H200.
    """
    name = name.strip().lower()
    for device in known_devices().values():
        if _goes_by(device, name):
            return device
    return None


def _goes_by(device: Device, name: str) -> bool:
    """Says whether a lower-case name is one of the device's, as it stands or once normalised."""
    short_name = device.name.removeprefix(f"{device.platform}-")
    device_names = [device.name, short_name, *map(str.lower, device.kinds)]
    if name in device_names:
        return True
    normalise = _plain_card_name if device.platform == "gpu" else _without_separators
    spelling = normalise(name)
    if spelling in ("", _AMBIGUOUS_SPELLING):
        return False
    return spelling in map(normalise, device_names)


def _without_separators(name: str) -> str:
    return re.sub(r"[\s_-]", "", name)


def _plain_card_name(name: str) -> str:
    """Returns the words that tell one card from another, in a fixed order.

    >>> _plain_card_name("nvidia a100-sxm4-80gb"), _plain_card_name("a100_80g_sxm")
    ('80gb a100 sxm', '80gb a100 sxm')
    """
    name = re.sub(r"[\s_-]+", " ", name)
    name = re.sub(r"\b(\d+) ?g(i?b)?\b", r"\1gb", name)  # "80 GiB" and "80G" are "80gb".
    name = re.sub(r"\bsxm\d\b", "sxm", name)  # The socket's version is left out.
    words = [word for word in name.split() if word not in ("nvidia", "gpu")]
    return " ".join(sorted(words))
