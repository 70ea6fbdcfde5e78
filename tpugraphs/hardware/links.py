"""Works out what a collective asks of the network, from its size, its group and the topology.

This is the latency-bandwidth (alpha-beta) model of collectives. The bytes give a time at the links'
peak rate, and the distances give a count of hops. The roofline has a coefficient for each.
"""

from math import log2, prod
from typing import NamedTuple

import numpy as np

from tpugraphs.hardware.placement import chip_coordinates
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla.attributes import group_of, pairs_of
from tpugraphs.xla.program import Op

_ALL_REDUCE_PASSES = 2  # A ring all-reduce is a reduce-scatter and then an all-gather.
# The results of a reduce-scatter hold the summed array either once, or twice or more. This value
# only has to lie between those two cases.
_MORE_THAN_ONE_COPY = 1.5


class Traffic(NamedTuple):
    """What one collective asks of the network. Each field is a term of the roofline.

    All fields but `hops` are seconds at the peak rate of the links.

    Attributes:
        ring: The time of a collective that passes its parts around a ring.
        exchange: The time of an all-to-all on a torus.
        within_chip: The time of the transfers between the two devices of one chip.
        neighbour: The time of a collective permute.
        hops: The latency, as a number of hops.
        between_slices: The time on the data-centre network, between slices or hosts.
    """

    ring: float = 0
    exchange: float = 0
    within_chip: float = 0
    neighbour: float = 0
    hops: float = 0
    between_slices: float = 0


class _Span(NamedTuple):
    """A group's extent along one axis of the slice.

    Attributes:
        members: The number of positions that the group has along the axis.
        spacing: The number of links between two neighbouring positions.
        is_ring: Whether the group reaches around an axis whose ends are joined.
    """

    members: int
    spacing: int
    is_ring: bool

    @property
    def directions(self) -> int:
        """The number of ways that lead from one member to another."""
        return 2 if self.is_ring else 1

    @property
    def hops(self) -> float:
        """The number of links between the two members that lie furthest apart."""
        steps = self.members / 2 if self.is_ring else self.members - 1
        return steps * self.spacing


def group_size(op: Op, cluster: Slice) -> int:
    """Returns the number of devices in each of a collective's replica groups."""
    return len(_members(op, cluster))


def crosses_hosts(op: Op, cluster: Slice) -> bool:
    """Says whether a collective joins devices that only the data-centre network connects."""
    is_permute = op.opcode == "collective-permute"
    devices = pairs_of(op) if is_permute else _members(op, cluster)
    return _lie_in_different_slices(devices, cluster)


def best_bandwidth(cluster: Slice) -> float:
    """Returns a rate in bytes a second that no collective on this slice exceeds."""
    device = cluster.device
    assumed = device.assumptions
    directions = sum(2 if is_wrapped else 1 for is_wrapped in cluster.wrapped)
    links_between_chips = directions**assumed.link_power
    links_within_chip = assumed.within_chip_links if device.devices_per_chip > 1 else 1
    return device.link_bandwidth * max(links_between_chips, links_within_chip)


def traffic_of(op: Op, cluster: Slice, *, has_latency: bool = True) -> Traffic:
    """Returns what a collective asks of a slice, which must hold all the devices that it names.

    One that is sent together with another has no latency of its own.
    """
    if op.opcode == "collective-permute":
        return _permute_traffic(op, cluster)
    members = _members(op, cluster)
    slice_of_member = members // cluster.linked_devices
    local_members = members[slice_of_member == slice_of_member[0]]
    slices = len(members) // len(local_members)
    traffic = _traffic_within_slice(op, local_members if slices > 1 else members, cluster)
    if not has_latency:
        traffic = traffic._replace(hops=0)
    if slices < 2:
        return traffic

    sizes = (len(members), len(local_members))
    network_seconds = _seconds_between_slices(op, *sizes, cluster, has_latency=has_latency)
    if cluster.device.per_host:
        # NCCL's rings pass through the links and the network at once, so the slower one decides.
        network_seconds = max(0, network_seconds - traffic.ring)
    return traffic._replace(between_slices=network_seconds)


def _members(op: Op, cluster: Slice) -> np.ndarray:
    """Returns the devices of a collective's first group. An op without groups joins all devices."""
    members = group_of(op)
    if members is not None:
        return members
    device_count = prod(cluster.mesh) if cluster.mesh else cluster.size
    return np.arange(device_count)


def _lie_in_different_slices(devices: np.ndarray, cluster: Slice) -> bool:
    """Says whether any neighbours along the last axis of `devices` are in two slices or hosts."""
    return bool(np.diff(devices // cluster.linked_devices).any())


def _whole_bytes(op: Op) -> float:
    """Returns the bytes of the whole array, of which each device sends or receives parts."""
    if op.opcode == "ragged-all-to-all":  # Its result is a buffer with room for the worst case.
        return min(op.bytes, op.operands[0].bytes)
    return max(op.bytes, sum(operand.bytes for operand in op.operands))


def _is_all_to_all(op: Op) -> bool:
    return op.opcode.endswith("all-to-all")


def _seconds_between_slices(
    op: Op, member_count: int, members_per_slice: int, cluster: Slice, *, has_latency: bool
) -> float:
    """Returns the time that a hierarchical collective spends on the data-centre network."""
    slices = member_count // members_per_slice
    whole_bytes = _whole_bytes(op)
    # Each slice first works by itself, so that a device sends only its own part to the others.
    # That saves nothing in an all-to-all, where no two devices send the same elements.
    sent_bytes = whole_bytes if _is_all_to_all(op) else whole_bytes / members_per_slice

    # A sum that several devices keep has to be gathered again, as in an all-reduce.
    is_replicated = (
        op.opcode == "reduce-scatter"
        and op.bytes * member_count > _MORE_THAN_ONE_COPY * whole_bytes
    )
    passes = _ALL_REDUCE_PASSES if is_replicated or op.opcode == "all-reduce" else 1

    transfer_seconds = _network_seconds(sent_bytes, cluster) * (slices - 1) / slices
    latency_seconds = (
        cluster.device.assumptions.exchange_seconds * log2(slices) if has_latency else 0
    )
    return passes * (transfer_seconds + latency_seconds)


def _network_seconds(sent_bytes: float, cluster: Slice) -> float:
    """Returns the time in which each device sends this many bytes over the data-centre network."""
    return sent_bytes * cluster.device.devices_per_chip / cluster.device.dcn_bandwidth


def _traffic_within_slice(op: Op, members: np.ndarray, cluster: Slice) -> Traffic:
    """Returns the traffic of a collective whose members are all joined by links."""
    if len(members) < 2:
        return Traffic()
    device = cluster.device
    assumed = device.assumptions
    whole_bytes = _whole_bytes(op)
    passes = _ALL_REDUCE_PASSES if op.opcode == "all-reduce" else 1
    chips = np.unique(chip_coordinates(cluster)[members], axis=0)  # [chips, axes]
    spans = _spans(chips, cluster)

    members_per_chip = len(members) / len(chips)
    bytes_within_chip = passes * whole_bytes * (members_per_chip - 1) / members_per_chip
    within_chip = bytes_within_chip / device.link_bandwidth / assumed.within_chip_links
    diameter = max(assumed.within_chip_hops, sum(span.hops for span in spans))
    hops = diameter**assumed.hop_power * passes**assumed.second_pass_power
    if not spans:  # The whole group is on one chip.
        return Traffic(within_chip=within_chip, hops=hops)

    # The devices of one chip share its links, unless they are in one group and send once for both.
    groups_per_chip = device.devices_per_chip / members_per_chip
    whole_seconds = whole_bytes * groups_per_chip / device.link_bandwidth
    pass_seconds = whole_seconds * (len(chips) - 1) / len(chips)
    if not assumed.has_torus:  # A switch joins all devices, so each pass is one hop.
        return Traffic(ring=passes * pass_seconds, hops=passes)

    if _is_all_to_all(op):
        # The bisection bandwidth decides: a quarter of all data crosses the middle of an axis each
        # way. The longest axis has the greatest load.
        load = max(span.members * span.spacing / (4 * span.directions) for span in spans)
        exchange = whole_bytes * device.devices_per_chip * load / device.link_bandwidth
        return Traffic(exchange=exchange, within_chip=within_chip, hops=hops)

    ring = passes * pass_seconds / _effective_links(members, spans, cluster)
    return Traffic(ring=ring, within_chip=within_chip, hops=hops)


def _spans(chips: np.ndarray, cluster: Slice) -> list[_Span]:
    """Returns the extent of these chips, `[chips, axes]`, along each axis on which they differ."""
    spans = []
    for column, length, is_wrapped in zip(chips.T, cluster.topology, cluster.wrapped, strict=True):
        positions = np.unique(column)
        if len(positions) > 1:
            spacing = int(np.diff(positions).min())
            is_ring = is_wrapped and len(positions) * spacing >= length
            spans.append(_Span(len(positions), spacing, is_ring))
    return spans


def _effective_links(members: np.ndarray, spans: list[_Span], cluster: Slice) -> float:
    """Returns the bandwidth that a ring collective has on a torus, as a multiple of one link's.

    A group whose members are spaced apart shares its links with the groups in between.
    """
    if len(members) == 2 and len(spans) > 1:
        # The two members lie across a corner, as on a ring through eight chips.
        sources, targets = chip_coordinates(cluster)[_all_pairs(members, cluster)]
        return 1 / _load_of_busiest_link(sources, targets, cluster)

    # Chips in an open line use one direction in all. Axes of two chips pair up into rings.
    links = sum(span.directions / span.spacing for span in spans if span.members > 2)
    links = max(links, 1 / min(span.spacing for span in spans))
    if links > 1:
        return links**cluster.device.assumptions.link_power
    return links


def _all_pairs(first_pair: np.ndarray, cluster: Slice) -> np.ndarray:
    """Returns each device and its partner, `[2, devices]`, if all pairs are like the first."""
    devices = np.arange(cluster.size // cluster.slices)
    stride = first_pair[1] - first_pair[0]
    is_second_of_pair = devices // stride % 2
    partners = np.where(is_second_of_pair, devices - stride, devices + stride)
    return np.stack([devices, partners % len(devices)])


def _permute_traffic(op: Op, cluster: Slice) -> Traffic:
    """Returns the traffic of a collective permute. The link that most pairs share decides it."""
    assumed = cluster.device.assumptions
    pairs = pairs_of(op)  # [pairs, 2]
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if not len(pairs):
        return Traffic()
    if _lie_in_different_slices(pairs, cluster):
        transfer_seconds = _network_seconds(_whole_bytes(op), cluster)
        return Traffic(between_slices=transfer_seconds + assumed.exchange_seconds)

    seconds = _whole_bytes(op) / cluster.device.link_bandwidth
    if not assumed.has_torus:
        return Traffic(neighbour=seconds, hops=assumed.permute_hops)

    if cluster.slices > 1:  # Each slice has links of its own.
        devices_per_slice = cluster.size // cluster.slices
        pairs = np.unique(pairs % devices_per_slice, axis=0)
    sources, targets = chip_coordinates(cluster)[pairs.T]
    load = _load_of_busiest_link(sources, targets, cluster)
    if not load:  # No transfer leaves its chip.
        return Traffic(within_chip=seconds / assumed.within_chip_links, hops=assumed.permute_hops)
    return Traffic(neighbour=seconds * load, hops=assumed.permute_hops * load)


def _load_of_busiest_link(sources: np.ndarray, targets: np.ndarray, cluster: Slice) -> int:
    """Returns how many transfers cross the busiest link, under dimension-order routing.

    Each transfer goes the shortest way along one axis after another. `sources` and `targets` are
    the coordinates of chips, `[transfers, axes]`.
    """
    positions = sources.copy()
    greatest_load = 0
    is_wrapped = cluster.wrapped
    for axis, length in enumerate(cluster.topology):
        distances = targets[:, axis] - positions[:, axis]
        if is_wrapped[axis]:  # The way around the back may be the shorter one.
            distances = (distances + length // 2) % length - length // 2

        # A link is indexed by its direction, and then by the chip that it leaves.
        loads = np.zeros((2, *cluster.topology), int)
        for step in range(np.abs(distances).max()):
            is_moving = np.abs(distances) > step
            directions = np.sign(distances[is_moving])
            links = (directions.clip(0), *positions[is_moving].T)
            np.add.at(loads, links, 1)
            positions[is_moving, axis] = (positions[is_moving, axis] + directions) % length
        greatest_load = max(greatest_load, int(loads.max()))
    return greatest_load
