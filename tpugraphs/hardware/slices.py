"""The slices that exist, by their topologies and by Google Cloud's names."""

import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations_with_replacement
from math import prod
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

MOST_DEVICES = 18_432  # Those of a whole TPU7x pod, the largest slice.
_CUBE = 4  # Chips along each side.
# People also write a count as in "h100 x8", "h100x8", "8xh100" or "h100-8". Such a name must not
# pass for that of a card that is not listed.
_COUNT_IN_NAME = re.compile(r"(\bx|[*,]) ?\d+\)?$|(\dx|-)\d{1,2}$|\b\d{1,2} ?x(\b|[a-z]+\d)")

Topology = tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    """Chips joined in a grid.

    Attributes:
        topology: without one, there are as many chips as a program needs.
        mesh: the sizes of the axes of the program's mesh, which decide where its devices are.
        slices: how many such grids the data-centre network joins. The first axis spans them.
    """

    device: Device
    topology: Topology = ()
    mesh: tuple[int, ...] = ()
    slices: int = 1

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices} slices of {self.name}"

    @property
    def name(self) -> str:
        """Of one slice."""
        return ":".join(filter(None, [self.device.name, _written(self.topology)]))

    @property
    def size(self) -> int:
        """In devices, over all slices."""
        return self.slices * (
            prod(self.topology) * self.device.devices_per_chip if self.topology else 1
        )

    @property
    def joined(self) -> int:
        """Returns how many devices the links join: those of one slice, or one host's GPUs.

        Cards are spread evenly over their hosts, as a mesh needs. So 128 cards in racks of 72 are
        two racks of 64.
        """
        per_slice = self.size // self.slices
        if not self.device.per_host:
            return per_slice
        return max(cards for cards in range(1, self.device.per_host + 1) if per_slice % cards == 0)

    def assuming(self, assumptions: Assumptions) -> "Slice":
        """Returns the same devices, for which passes and costs ask this table."""
        return replace(self, device=with_assumptions(self.device, assumptions))

    def times(self, slices: int) -> "Slice":
        if type(slices) is not int or slices < 1:
            raise InputError(f"slices is {slices!r}. Give a whole number from 1 up.")
        if slices > 1 and not self.device.dcn_bandwidth:
            raise InputError(f"{self} comes in no slices. Name a TPU, as in tpu-v5e:16x16.")
        joined = replace(self, slices=slices)
        if self.device.per_host:  # GPUs come in hosts, however they are counted.
            joined = replace(self, topology=tuple(slices * cards for cards in self.topology))
        if joined.size > MOST_DEVICES:
            raise InputError(
                f"{joined} have {joined.size:,} devices. The limit is {MOST_DEVICES:,}."
            )
        return joined

    @property
    def wrapped(self) -> tuple[bool, ...]:
        period = self.device.wraps_at
        whole = tuple(bool(period) and length % period == 0 for length in self.topology)
        return (all(whole),) * 3 if len(whole) == 3 else whole

    def holding(self, devices: int) -> "Slice":
        """Itself if it has a topology, and else the smallest slice with so many devices."""
        if self.topology or devices <= 1:
            return self
        if self.device.platform != "tpu":
            return replace(self, topology=(devices,))
        chips, sold = (
            -(-devices // (self.slices * self.device.devices_per_chip)),
            _by_chips(self.device),
        )
        if chips > max(sold):
            largest = Slice(self.device, sold[max(sold)])
            raise InputError(
                f"needs {devices:,} devices, but the largest slice, {largest}, has "
                f"{largest.size:,}. Give more slices with --slices (in Python, slices=)."
            )
        return replace(self, topology=sold[min(count for count in sold if count >= chips)])


def slice_named(text: str) -> Slice:
    """Reads "NAME", "NAME:TOPOLOGY", "NAME:COUNT", or a name of Google Cloud's.

    NAME may be a TOML file. A topology counts chips, and a count the devices that JAX shows.

    >>> [str(slice_named(text)) for text in ("tpu-v5e:4x4", "v5p-384", "tpu7x", "TPU v4:8")]
    ['tpu-v5e:4x4', 'tpu-v5p:4x4x12', 'tpu-7x', 'tpu-v4:2x2x2']
    """
    file_name = re.fullmatch(r"(?is)(.*\.toml)(?::([^:]*))?", text)
    if file_name:
        device = read_device(Path(file_name[1]).expanduser())
        if file_name[2] is None:
            return Slice(device)
        return _sized(device, file_name[2], device.devices_per_chip, text)

    spelled = text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")
    name, colon, size = spelled.partition(":")
    stem, _, cloud_size = name.rpartition("-")
    cloud_tpu = listed_device(stem)
    if cloud_tpu and cloud_tpu.platform == "tpu" and cloud_size[:1].isdigit() and not colon:
        return _sized(cloud_tpu, cloud_size, cloud_tpu.counted_per_chip, text)

    device = _device_named(name.strip(), text)
    if not colon:
        return Slice(device)
    return _sized(device, size, device.devices_per_chip, text)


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


def _sized(device: Device, size: str, counted_per_chip: int, text: str) -> Slice:
    """Returns the slice of this size, which is a topology or a count. `text` is for messages."""
    lengths = [length.strip() for length in size.lower().split("x")]
    is_count = len(lengths) == 1
    is_shaped = is_count or len(lengths) == device.axes
    if not is_shaped or not all(re.fullmatch(r"[1-9]\d{0,8}", length) for length in lengths):
        example = "x".join("224"[-device.axes :])
        raise InputError(
            f"{text[:80]}: is no slice of {device.name}, whose topology has {device.axes} "
            f"{'length' if device.axes == 1 else 'lengths'}, as in {device.name}:{example}."
        )
    topology = tuple(map(int, lengths))
    if prod(topology) > MOST_DEVICES:
        raise InputError(f"{text}: has more than {MOST_DEVICES:,} devices, the limit.")
    if device.platform != "tpu":
        return Slice(device, topology)
    if topology == (1,) and device.devices_per_chip > 1:  # No topology has only half of a chip.
        return Slice(device)
    chips = prod(topology) / counted_per_chip if is_count else prod(topology)
    for known in _topologies(device):
        if prod(known) == chips and (is_count or sorted(known) == sorted(topology)):
            return Slice(device, known)
    raise InputError(f"{text}: is no slice of {device.name}. {_nearest(device, chips)}")


@cache
def _topologies(device: Device) -> list[Topology]:
    """Of those with as many chips, the one that is sold by default comes first: the most even."""
    sides = combinations_with_replacement(range(1, device.most_cubes + 1), 2)
    cubes = [
        (_CUBE * x, _CUBE * y, _CUBE * z)
        for x, y in sides
        for z in range(y, device.most_cubes // (x * y) + 1)
    ]
    listed = [tuple(map(int, text.split("x"))) for text in device.topologies]
    return [*listed, *sorted(cubes, key=lambda lengths: (prod(lengths), lengths[::-1]))]


@cache
def _by_chips(device: Device) -> dict[int, Topology]:
    return {prod(topology): topology for topology in reversed(_topologies(device))}


def _nearest(device: Device, chips: float) -> str:
    sold = _by_chips(device)
    below = [count for count in sorted(sold) if count <= chips][-1:]
    above = [count for count in sorted(sold) if count >= chips][:1]
    names = [f"{_written(sold[count])} ({count:,} chips)" for count in sorted({*below, *above})]
    return f"The {'nearest' if above else 'largest'} is {' or '.join(names)}."


def _written(topology: Topology) -> str:
    return "x".join(map(str, topology))
