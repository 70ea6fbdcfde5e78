"""What a collective asks of the network, by its size, its group and the slice's topology."""

from math import log2, prod
from typing import NamedTuple

import numpy as np

from tpugraphs.hardware.placement import chip_coordinates
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla.attributes import group_of, pairs_of
from tpugraphs.xla.program import Op


class Traffic(NamedTuple):
    """Seconds at the links' peak, and a count for the latency."""

    ring: float = 0
    exchange: float = 0
    within_chip: float = 0
    neighbour: float = 0
    hops: float = 0
    between_slices: float = 0


class _Span(NamedTuple):
    """A group's extent along one axis of the slice."""

    members: int
    spacing: int
    directions: int  # 2 on a ring, and 1 on an open line.

    @property
    def hops(self) -> float:
        return (self.members / 2 if self.directions == 2 else self.members - 1) * self.spacing


def group_size(op: Op, cluster: Slice) -> int:
    return len(_members(op, cluster))


def crosses_hosts(op: Op, cluster: Slice) -> bool:
    """Says whether a collective joins devices that only the data-centre network connects."""
    is_permute = op.opcode == "collective-permute"
    devices = pairs_of(op) if is_permute else _members(op, cluster)
    return bool(np.diff(devices // cluster.joined).any())


def best_bandwidth(cluster: Slice) -> float:
    """Bytes a second, which no collective on this slice exceeds."""
    assumed = cluster.device.assumptions
    directions = sum(2 if is_wrapped else 1 for is_wrapped in cluster.wrapped)
    within_chip = assumed.within_chip_links if cluster.device.devices_per_chip > 1 else 1
    return cluster.device.link_bandwidth * max(directions**assumed.link_power, within_chip)


def traffic_of(op: Op, cluster: Slice) -> Traffic:
    """`cluster` has room for all the devices that the op names."""
    if op.opcode == "collective-permute":
        return _permutation(op, cluster)
    members, per_slice = _members(op, cluster), cluster.joined
    own = members[members // per_slice == members[0] // per_slice]
    if (slices := len(members) // len(own)) < 2:
        return _within_slice(op, members, cluster)
    # Each slice first works by itself, so that a device sends only its own part to the others.
    part = _volume(op) / (1 if op.opcode.endswith("all-to-all") else len(own))
    is_copied = op.opcode == "reduce-scatter" and op.bytes * len(members) > 1.5 * _volume(op)
    passes = 2 if is_copied or op.opcode == "all-reduce" else 1
    seconds = passes * (
        _between_slices(part, cluster) * (slices - 1) / slices
        + cluster.device.assumptions.exchange_seconds * log2(slices)
    )
    within = _within_slice(op, own, cluster)
    if not cluster.device.per_host:
        return within._replace(between_slices=seconds)
    # NCCL's rings pass through both at once, so the slower decides.
    return within._replace(between_slices=max(0, seconds - within.ring))


def _between_slices(size: float, cluster: Slice) -> float:
    return size * cluster.device.devices_per_chip / cluster.device.dcn_bandwidth


def _within_slice(op: Op, members: np.ndarray, cluster: Slice) -> Traffic:
    if len(members) < 2:
        return Traffic()
    assumed = cluster.device.assumptions
    link, volume = cluster.device.link_bandwidth, _volume(op)
    places = np.unique(chip_coordinates(cluster)[members], axis=0)
    chips, spans = len(places), _spans(places, cluster)
    on_chip = len(members) / chips
    # The devices of one chip share its links, unless they are in one group and send once for both.
    sharing = cluster.device.devices_per_chip / on_chip
    passes = 2 if op.opcode == "all-reduce" else 1
    within_chip = passes * volume * (on_chip - 1) / on_chip / link / assumed.within_chip_links
    hops = (
        max(assumed.within_chip_hops, sum(span.hops for span in spans)) ** assumed.hop_power
        * passes**assumed.second_pass_power
    )
    if not spans:
        return Traffic(within_chip=within_chip, hops=hops)
    seconds = volume * sharing / link * (chips - 1) / chips
    if not assumed.has_torus:  # All are joined through a switch.
        return Traffic(ring=passes * seconds, hops=passes)
    if op.opcode.endswith("all-to-all"):
        # A quarter of all data crosses the middle of an axis each way. The longest axis decides.
        load = max(span.members * span.spacing / (4 * span.directions) for span in spans)
        exchange = volume * cluster.device.devices_per_chip * load / link
        return Traffic(exchange=exchange, within_chip=within_chip, hops=hops)
    # Chips in an open line use one direction in all. Axes of two chips pair up into rings.
    directions = sum(span.directions / span.spacing for span in spans if span.members > 2)
    directions = max(directions, 1 / min(span.spacing for span in spans))
    if len(members) == 2 and len(spans) > 1:  # Across a corner, as on a ring through eight chips.
        sources, targets = chip_coordinates(cluster)[_all_pairs(members, cluster)]
        directions = 1 / _busiest_link(sources, targets, cluster)
    ring = passes * seconds / (directions**assumed.link_power if directions > 1 else directions)
    return Traffic(ring=ring, within_chip=within_chip, hops=hops)


def _members(op: Op, cluster: Slice) -> np.ndarray:
    members = group_of(op)
    return (
        np.arange(prod(cluster.mesh) if cluster.mesh else cluster.size)
        if members is None
        else members
    )


def _all_pairs(first: np.ndarray, cluster: Slice) -> np.ndarray:
    """`[2, devices]`: each device and its partner, if all pairs lie as far apart as the first."""
    devices, stride = np.arange(cluster.size // cluster.slices), first[1] - first[0]
    partners = np.where(devices // stride % 2, devices - stride, devices + stride)
    return np.stack([devices, partners % len(devices)])


def _volume(op: Op) -> float:
    """The bytes of the whole array, of which each device sends or receives parts."""
    if op.opcode == "ragged-all-to-all":  # Its result is a buffer with room for the worst case.
        return min(op.bytes, op.operands[0].bytes)
    return max(op.bytes, sum(operand.bytes for operand in op.operands))


def _spans(chips: np.ndarray, cluster: Slice) -> list[_Span]:
    """The extent of these chips, `[chips, axes]`, along each axis that they use."""
    spans = []
    for column, length, is_wrapped in zip(chips.T, cluster.topology, cluster.wrapped, strict=True):
        if len(places := np.unique(column)) > 1:
            spacing = int(np.diff(places).min())
            is_ring = is_wrapped and len(places) * spacing >= length
            spans.append(_Span(len(places), spacing, 2 if is_ring else 1))
    return spans


def _permutation(op: Op, cluster: Slice) -> Traffic:
    """The link that most pairs share decides."""
    pairs = pairs_of(op)
    if not len(pairs := pairs[pairs[:, 0] != pairs[:, 1]]):
        return Traffic()
    if np.diff(pairs // cluster.joined).any():
        return Traffic(
            between_slices=_between_slices(_volume(op), cluster)
            + cluster.device.assumptions.exchange_seconds
        )
    if cluster.slices > 1:  # Each slice has links of its own.
        pairs = np.unique(pairs % (cluster.size // cluster.slices), axis=0)
    assumed = cluster.device.assumptions
    seconds = _volume(op) / cluster.device.link_bandwidth
    if not assumed.has_torus:
        return Traffic(neighbour=seconds, hops=assumed.permute_hops)
    sources, targets = chip_coordinates(cluster)[pairs.T]
    if not (sharing := _busiest_link(sources, targets, cluster)):
        return Traffic(within_chip=seconds / assumed.within_chip_links, hops=assumed.permute_hops)
    return Traffic(neighbour=seconds * sharing, hops=assumed.permute_hops * sharing)


def _busiest_link(sources: np.ndarray, targets: np.ndarray, cluster: Slice) -> int:
    """How many transfers cross it, if each goes the shortest way along one axis after another."""
    places, most = sources.copy(), 0
    for axis, (length, is_wrapped) in enumerate(
        zip(cluster.topology, cluster.wrapped, strict=True)
    ):
        distances = targets[:, axis] - places[:, axis]
        if is_wrapped:
            distances = (distances + length // 2) % length - length // 2
        loads = np.zeros(
            (2, *cluster.topology), int
        )  # By direction, and by the chip that it leaves.
        for step in range(np.abs(distances).max()):
            moving = np.abs(distances) > step
            directions = np.sign(distances[moving])
            np.add.at(loads, (directions.clip(0), *places[moving].T), 1)
            places[moving, axis] = (places[moving, axis] + directions) % length
        most = max(most, int(loads.max()))
    return most
