"""Describes slices of devices, and finds them by their topologies or Google Cloud's names."""

import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations_with_replacement
from math import ceil, prod
from pathlib import Path

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.base.errors import InputError
from tpugraphs.hardware.device_files import read_device
from tpugraphs.hardware.devices import (
    Device,
    device_of_kind,
    known_devices,
    listed_device,
    with_assumptions,
)

MOST_DEVICES = 18_432  # The largest slice, a whole TPU7x pod, has this many.
_CUBE_SIDE_CHIPS = 4  # Large three-dimensional slices are built from cubes of 4x4x4 chips.
# People also write a count as in "h100 x8", "h100x8", "8xh100" or "h100-8". Such a name must not
# pass for that of a card that is not listed.
_COUNT_IN_NAME = re.compile(r"(\bx|[*,]) ?\d+\)?$|(\dx|-)\d{1,2}$|\b\d{1,2} ?x(\b|[a-z]+\d)")

Topology = tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    """Chips that are joined in a grid, or several such grids that a network joins.

    Attributes:
        device: The device of which the slice is made.
        topology: The chips along each axis. If it is empty, there are as many as a program needs.
        mesh: The sizes of the axes of the program's mesh, which decide where its devices lie.
        slices: How many grids the data-centre network joins. The mesh's first axis spans them.
    """

    device: Device
    topology: Topology = ()
    mesh: tuple[int, ...] = ()
    slices: int = 1

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices} slices of {self.name}"

    @property
    def name(self) -> str:
        """The name of a single slice, such as "tpu-v5e:4x4"."""
        if not self.topology:
            return self.device.name
        return f"{self.device.name}:{_topology_text(self.topology)}"

    @property
    def size(self) -> int:
        """The number of devices in all slices. A slice without a topology counts as one device."""
        if not self.topology:
            return self.slices
        return self.slices * prod(self.topology) * self.device.devices_per_chip

    @property
    def chips(self) -> int:
        """The number of chips in all slices, which is what is paid for."""
        return ceil(self.size / self.device.devices_per_chip)

    @property
    def linked_devices(self) -> int:
        """The number of devices that the links join: those of one slice, or one host's GPUs.

        Cards are divided evenly among their hosts, as a mesh needs. So 128 cards in racks of 72 are
        two racks of 64.
        """
        per_slice = self.size // self.slices
        if not self.device.per_host:
            return per_slice
        return max(cards for cards in range(1, self.device.per_host + 1) if per_slice % cards == 0)

    @property
    def wrapped(self) -> tuple[bool, ...]:
        """Whether each axis has its ends joined. Three axes are all joined, or none is."""
        period = self.device.wraps_at
        is_multiple = tuple(period > 0 and length % period == 0 for length in self.topology)
        if len(self.topology) == 3 and not all(is_multiple):
            return (False, False, False)
        return is_multiple

    def assuming(self, assumptions: Assumptions) -> "Slice":
        """Returns the same devices, for which passes and costs ask this table."""
        return replace(self, device=with_assumptions(self.device, assumptions))

    def replicated(self, slices: int) -> "Slice":
        """Returns this many copies of the slice, joined by the data-centre network."""
        if type(slices) is not int or slices < 1:
            raise InputError(f"slices is {slices!r}. Give a whole number from 1 up.")
        if slices > 1 and not self.device.dcn_bandwidth:
            raise InputError(f"{self} comes in no slices. Name a TPU, as in tpu-v5e:16x16.")
        if self.device.per_host:  # GPUs come in hosts, so further slices are just further cards.
            cluster = replace(self, topology=tuple(slices * cards for cards in self.topology))
        else:
            cluster = replace(self, slices=slices)
        if cluster.size > MOST_DEVICES:
            raise InputError(
                f"{cluster} have {cluster.size:,} devices. The limit is {MOST_DEVICES:,}."
            )
        return cluster

    def with_room_for(self, devices: int) -> "Slice":
        """Returns this slice if it has a topology, and else the smallest with enough devices."""
        if self.topology or devices <= 1:
            return self
        if self.device.platform != "tpu":  # Only TPUs come in fixed topologies.
            return replace(self, topology=(devices,))

        chips_per_slice = ceil(devices / (self.slices * self.device.devices_per_chip))
        topologies = _default_topologies(self.device)
        sufficient_counts = [count for count in topologies if count >= chips_per_slice]
        if not sufficient_counts:
            largest = Slice(self.device, topologies[max(topologies)])
            raise InputError(
                f"needs {devices:,} devices, but the largest slice, {largest}, has "
                f"{largest.size:,}. Give more slices with --slices (in Python, slices=)."
            )
        return replace(self, topology=topologies[min(sufficient_counts)])


def slice_named(text: str) -> Slice:
    """Returns the slice that "NAME", "NAME:TOPOLOGY", "NAME:COUNT" or Google Cloud's name means.

    NAME may be a TOML file. A topology is in chips, and a count is in devices as JAX shows them.

    >>> [str(slice_named(text)) for text in ("tpu-v5e:4x4", "v5p-384", "tpu7x", "TPU v4:8")]
    ['tpu-v5e:4x4', 'tpu-v5p:4x4x12', 'tpu-7x', 'tpu-v4:2x2x2']
    """
    file_match = re.fullmatch(r"(?is)(.*\.toml)(?::([^:]*))?", text)
    if file_match:
        path, size = file_match.groups()
        device = read_device(Path(path).expanduser())
        if size is None:
            return Slice(device)
        return _slice_of_size(device, size, device.devices_per_chip, text)

    spelled = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    name, colon, size = spelled.partition(":")

    # Google Cloud puts a TPU's size after a hyphen, as in "v5p-384".
    stem, _, cloud_size = name.rpartition("-")
    cloud_tpu = listed_device(stem)
    if cloud_tpu and cloud_tpu.platform == "tpu" and cloud_size[:1].isdigit() and not colon:
        return _slice_of_size(cloud_tpu, cloud_size, cloud_tpu.counted_per_chip, text)

    device = _device_named(name.strip(), text)
    if not colon:
        return Slice(device)
    return _slice_of_size(device, size, device.devices_per_chip, text)


def without_any(name: str) -> str | None:
    """Returns the device of a name that leaves its size open, or None for any other name.

    >>> without_any("tpu-v6e:any"), without_any("tpu-v6e:4")
    ('tpu-v6e', None)
    """
    device, _, size = name.rpartition(":")
    return device if device and size.strip().lower() == "any" else None


def sizes_sold(device: Device) -> list[Slice]:
    """Returns the clusters of a device that are sold, smallest first.

    For TPUs those are the default topologies of a power of two of chips, without the parts of a
    host that cannot be rented alone. GPUs come as a power of two of cards.
    """
    if device.platform != "tpu":
        counts = [2**power for power in range(MOST_DEVICES.bit_length())]
        return [Slice(device, (count,)) for count in counts]
    return [
        Slice(device, topology)
        for chips, topology in sorted(_default_topologies(device).items())
        if chips.bit_count() == 1 and _topology_text(topology) not in device.unsold_topologies
    ]


def _device_named(name: str, text: str) -> Device:
    """Returns the device, but refuses a name that seems to hold a count, which would be lost."""
    device = listed_device(name)
    if device:
        return device
    without_number = re.sub(r"[\s_-]\d+$", "", name)
    if _COUNT_IN_NAME.search(name) or listed_device(without_number):
        raise InputError(f"{text[:80]}: no such device. Put a count after a colon: gpu-h100:8.")
    device = device_of_kind(name)
    if device is None:
        names = ", ".join(known_devices())
        raise InputError(f"{text[:80]}: no such device. Give a .toml file, or one of: {names}.")
    return device


def _slice_of_size(device: Device, size: str, counted_per_chip: int, text: str) -> Slice:
    """Returns the slice whose size is written as a topology or as a count.

    One chip adds `counted_per_chip` to a count. `text` is the user's whole name, for messages.
    """
    lengths = _parsed_lengths(device, size, text)
    if device.platform != "tpu":  # Only TPUs come in fixed topologies.
        return Slice(device, lengths)
    if lengths == (1,) and device.devices_per_chip > 1:  # No topology has only half of a chip.
        return Slice(device)

    is_count = len(lengths) == 1
    chips = lengths[0] / counted_per_chip if is_count else prod(lengths)
    for topology in _topologies(device):
        if prod(topology) == chips and (is_count or sorted(topology) == sorted(lengths)):
            return Slice(device, topology)
    raise InputError(f"{text}: is no slice of {device.name}. {_nearest_slices(device, chips)}")


def _parsed_lengths(device: Device, size: str, text: str) -> tuple[int, ...]:
    """Returns the numbers in a size such as "8" or "2x4": one count, or one for each axis."""
    if without_any(text):
        raise InputError(f"{text[:80]}: only compare and serving search the sizes. Name one.")
    words = [word.strip() for word in size.lower().split("x")]
    are_numbers = all(re.fullmatch(r"[1-9]\d{0,8}", word) for word in words)
    if not are_numbers or len(words) not in (1, device.axes):
        example = _topology_text((2, 2, 4)[-device.axes :])
        noun = "length" if device.axes == 1 else "lengths"
        raise InputError(
            f"{text[:80]}: is no slice of {device.name}, whose topology has {device.axes} "
            f"{noun}, as in {device.name}:{example}."
        )
    lengths = tuple(map(int, words))
    if prod(lengths) > MOST_DEVICES:
        raise InputError(f"{text}: has more than {MOST_DEVICES:,} devices, the limit.")
    return lengths


@cache
def _topologies(device: Device) -> list[Topology]:
    """Returns all topologies of a TPU.

    Among those with equally many chips, the most even one comes first. It is sold by default.
    """
    listed = [tuple(map(int, text.split("x"))) for text in device.topologies]
    made_of_cubes = []
    for x, y in combinations_with_replacement(range(1, device.most_cubes + 1), 2):
        for z in range(y, device.most_cubes // (x * y) + 1):  # The sides are x <= y <= z cubes.
            made_of_cubes.append((_CUBE_SIDE_CHIPS * x, _CUBE_SIDE_CHIPS * y, _CUBE_SIDE_CHIPS * z))
    made_of_cubes.sort(key=lambda lengths: (prod(lengths), lengths[::-1]))
    return [*listed, *made_of_cubes]


@cache
def _default_topologies(device: Device) -> dict[int, Topology]:
    """Returns the topology that is sold by default, for each number of chips."""
    defaults: dict[int, Topology] = {}
    for topology in _topologies(device):
        defaults.setdefault(prod(topology), topology)
    return defaults


def _nearest_slices(device: Device, chips: float) -> str:
    """Returns a sentence that names the slices just below and just above this many chips."""
    topologies = _default_topologies(device)
    smaller = [count for count in topologies if count <= chips]
    larger = [count for count in topologies if count >= chips]
    counts = set()
    if smaller:
        counts.add(max(smaller))
    if larger:
        counts.add(min(larger))
    names = [f"{_topology_text(topologies[count])} ({count:,} chips)" for count in sorted(counts)]
    return f"The {'nearest' if larger else 'largest'} is {' or '.join(names)}."


def _topology_text(topology: Topology) -> str:
    return "x".join(map(str, topology))
