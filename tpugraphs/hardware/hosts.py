"""Holds the settings that depend on who runs the devices: JAX's memory share and the network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import ceil
from typing import NamedTuple

from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.base.arrays import amount_of
from tpugraphs.base.errors import InputError
from tpugraphs.base.text import size
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.slices import Slice, slice_named

MEMORY_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# A stated bandwidth outside this range was meant in another unit.
_LEAST_NETWORK_BYTES_PER_SECOND = 1e7
_MOST_NETWORK_BYTES_PER_SECOND = 1e13
_CHIPS_OF_A_HOST = {"tpu": 4, "gpu": 8}  # Google Cloud's slices and NVIDIA's HGX boards have these.

# A network is given in bytes a second, either for all devices or by each device's name.
Network = float | Mapping[str, float]


class HostSettings(NamedTuple):
    """What a user has stated about the hosts.

    Attributes:
        memory_fraction: The share of a GPU's memory that JAX takes.
        networks: The bytes a second between hosts or slices, for each chip, by the device's name.
    """

    memory_fraction: float | None
    networks: Mapping[str, float]

    def applied_to(self, cluster: Slice) -> Slice:
        """Returns the slice, with these settings in place of its device's defaults."""
        device = cluster.device
        fraction = self.memory_fraction if device.platform == "gpu" else None
        network = self.networks.get(device.name)
        if fraction is None and network is None:
            return cluster
        return replace(cluster, device=_with_settings(device, fraction, network))


DEFAULT_HOSTS = HostSettings(None, {})


def host_settings(
    memory_fraction: float | None, network: Network | None, slices: Sequence[Slice]
) -> HostSettings:
    """Returns a user's settings, after checking them against the slices that they are for."""
    if memory_fraction is not None:
        memory_fraction = amount_of("the memory fraction", memory_fraction)
        if memory_fraction > 1:
            raise InputError(f"the memory fraction is {memory_fraction:g}. Give at most 1, as 0.9.")
        if all(cluster.device.platform != "gpu" for cluster in slices):
            raise InputError("the memory fraction is JAX's share of a GPU, and no GPU is named.")
    names = {cluster.device.name for cluster in slices}
    if not isinstance(network, Mapping):
        network = {} if network is None else dict.fromkeys(names, network)
    networks = {}
    for spelling, bandwidth in network.items():
        name = spelling if spelling in names else slice_named(spelling).device.name
        if name not in names:
            raise InputError(f"a network is stated for {name}, which is not among the devices.")
        networks[name] = _checked_bandwidth(bandwidth)
    return HostSettings(memory_fraction, networks)


def is_tight(peak_bytes: float, memory_bytes: float) -> bool:
    """Says whether a peak fits with so little room that it may not fit in fact."""
    tight_share = default_assumptions("gpu").tight_share  # All platforms have the same.
    return tight_share * memory_bytes < peak_bytes <= memory_bytes


def more_memory_advice(peak_bytes: float, device: Device) -> str:
    """Returns how to make room for a peak that only JAX's share of a card is too small for."""
    card_bytes = device.total_memory_bytes
    if not device.memory_bytes < peak_bytes <= card_bytes:
        return ""
    needed_fraction = ceil(100 * peak_bytes / card_bytes) / 100
    return (
        f"JAX takes {device.memory_bytes / card_bytes:.0%} of the card's {size(card_bytes)}, and a "
        f"peak of {size(peak_bytes)} needs {MEMORY_VARIABLE}={needed_fraction:g} or more. If you "
        "set that, say so with --memory-fraction (in Python, memory_fraction=)."
    )


def network_of(cluster: Slice) -> float | None:
    """Returns each chip's bytes a second to other hosts or slices, if the slice has others."""
    return cluster.device.dcn_bandwidth if cluster.size > cluster.linked_devices else None


def may_span_hosts(cluster: Slice) -> bool:
    """Says whether a job on the slice may be several processes, each with a part of the devices."""
    chips = cluster.size // cluster.device.devices_per_chip
    return chips > _CHIPS_OF_A_HOST.get(cluster.device.platform, chips)


def described_network(cluster: Slice) -> str:
    """Returns a sentence on the network between hosts or slices, if the slice has one."""
    bandwidth = network_of(cluster)
    if bandwidth is None:
        return ""
    between = "hosts, each card" if cluster.device.platform == "gpu" else "slices, each chip"
    rate = f"{bandwidth / 1e9:.4g} GB/s ({8 * bandwidth / 1e9:,.4g} Gbit/s)"
    return f"Between {between} is taken to send {rate}, which --network sets."


def _checked_bandwidth(stated: object) -> float:
    bandwidth = amount_of("the network's bandwidth", stated)
    if not _LEAST_NETWORK_BYTES_PER_SECOND <= bandwidth <= _MOST_NETWORK_BYTES_PER_SECOND:
        raise InputError(
            f"the network's bandwidth is {bandwidth:g} bytes a second. Give that of one chip, as "
            "in --network 200Gbps (in Python, network=25e9)."
        )
    return bandwidth


@cache
def _with_settings(device: Device, fraction: float | None, network: float | None) -> Device:
    """Returns the same object for the same settings, since much is cached by its device."""
    return replace(
        device,
        memory_fraction=fraction or device.memory_fraction,
        dcn_bandwidth=network or device.dcn_bandwidth,
    )
