"""The devices that programs are timed for, and the names that they go by."""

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

# What a matrix unit widens a type to, if it has no rate for the type itself.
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
    """One entry of `devices.toml`.

    Attributes:
        matrix_flops: of matmuls in bfloat16.
        other_flops: of matmuls in those other types that have a rate of their own.
        memory_gib: the most that it can offer a program, which is less than its nameplate says.
            0 is this machine's.
        memory_fraction: the share of that which JAX takes. None is JAX's default.
        dcn_bandwidth: of a chip, to other slices or hosts. 0 if it has none.
        kinds: what JAX calls it, and then what profiles, Google Cloud and people do.
        only_by_name: it is never assumed for a profile that names no device.
        on_chip_mib: a TPU's vector memory, or a GPU's L2 cache.
        cores: that work as one device. A GPU's are its streaming multiprocessors.
        compute_capability: of a GPU, such as "9.0".
        per_host: how many GPUs the links join. Beyond those lies the data-centre network.
        offloads_collectives: to its SparseCores, so that its main core goes on meanwhile.
        wraps_at: a torus axis has its ends joined if its length is a multiple of this. In three
            dimensions, all axes must be.
        topologies: its slices, smallest first, but for those that are made of cubes.
        most_cubes: its larger slices are made of up to this many cubes of 4x4x4 chips.
        counted_per_chip: what one chip counts for in Google Cloud's names, as in `v5p-128`.
        model_assumptions: the table of the time model that is asked about it. No file gives this.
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
    most_cubes: Annotated[int, Field(ge=0, le=512)] = 0
    counted_per_chip: _Count = 1
    model_assumptions: Any = field(default=None, repr=False)

    @cached_property
    def platform(self) -> str:
        return self.name.partition("-")[0]

    @cached_property
    def assumptions(self) -> Assumptions:
        """What passes and costs take for granted: a time model's table, or the default one."""
        return self.model_assumptions or default_assumptions(self.platform)

    @property
    def total_memory_bytes(self) -> int:
        """Returns the most memory that any setting lets a program use."""
        return int(self.memory_gib * 2**30) or psutil.virtual_memory().total

    @property
    def memory_bytes(self) -> int:
        """Returns the memory that JAX offers a program."""
        fraction = self.memory_fraction or self.assumptions.memory_fraction
        return round(self.total_memory_bytes * fraction)

    def flops_in(self, kind: str) -> float:
        """The peak of matmuls in "f8", "s4", "tf32" or the like."""
        widened = self.other_flops.get(_WIDENED.get(kind, kind), self.matrix_flops)
        return self.other_flops.get(kind, widened)


@lru_cache(256)
def with_assumptions(device: Device, assumptions: Assumptions) -> Device:
    """Returns the device under another table. Much is cached by device, so equal ones are one."""
    if assumptions == device.assumptions:
        return device
    return replace(device, model_assumptions=assumptions)


def checked_device(name: str, table: Mapping[str, Any]) -> Device:
    try:  # Through JSON, in which a list stands for a tuple.
        return _SCHEMA.validate_json(json.dumps({**table, "name": name}, default=str))
    except ValidationError as error:
        raise fault_in(error) from error


_SCHEMA = TypeAdapter(Device)


@cache
def known_devices() -> dict[str, Device]:
    table = tomllib.loads(files(__package__).joinpath("devices.toml").read_text("utf-8"))
    return {name: checked_device(name, entry) for name, entry in table.items()}


def guessable_devices(platform: str) -> list[Device]:
    """Returns the devices that a profile may be attributed to if it names none.

    Times cannot tell close relatives apart, so each further candidate makes a wrong guess likelier.
    """
    devices = known_devices().values()
    return [device for device in devices if device.platform == platform and not device.only_by_name]


def dataset_device() -> Device:
    """What TpuGraphs was measured on: one core of a TPU v3."""
    return known_devices()["tpu-v3"]


def device_of_kind(kind: str) -> Device | None:
    """Returns the device with this name. A card that is not listed is just a `gpu`.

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
        short_name = device.name.removeprefix(f"{device.platform}-")
        names = [device.name, short_name, *map(str.lower, device.kinds)]
        if name in names:
            return device
        plain = _plain_card_name if device.platform == "gpu" else _without_separators
        spelling = plain(name)
        if spelling not in ("", _AMBIGUOUS_SPELLING) and spelling in map(plain, names):
            return device
    return None


def _without_separators(name: str) -> str:
    return re.sub(r"[\s_-]", "", name)


def _plain_card_name(name: str) -> str:
    """Returns the words that tell one card from another, in a fixed order.

    >>> _plain_card_name("nvidia a100-sxm4-80gb"), _plain_card_name("a100_80g_sxm")
    ('80gb a100 sxm', '80gb a100 sxm')
    """
    name = re.sub(r"[\s_-]+", " ", name)
    name = re.sub(r"\b(\d+) ?g(i?b)?\b", r"\1gb", name)
    name = re.sub(r"\bsxm\d\b", "sxm", name)
    words = [word for word in name.split() if word not in ("nvidia", "gpu")]
    return " ".join(sorted(words))
