"""What a collective asks of the network, by its size, its group and the slice's topology."""

from math import prod
from typing import NamedTuple

from tpugraphs.data.hlo.details import Group, group_of
from tpugraphs.data.hlo.program import Op
from tpugraphs.timing.devices import Slice

# Neither twice the links nor twice the hops make twice the difference: a collective's phases cannot
# keep every link busy, and their start-ups overlap.
_LINK_POWER, _HOP_POWER = 0.72, 0.55
_WITHIN_CHIP = 6  # The join between the two devices of a chip, in links.


class Traffic(NamedTuple):
    """Seconds at the links' peak, and a count for the latency."""

    ring: float = 0
    exchange: float = 0
    within_chip: float = 0
    neighbour: float = 0
    hops: float = 0


class _Span(NamedTuple):
    """A group's extent along one axis of the slice."""

    members: int
    spacing: int
    is_ring: bool

    @property
    def hops(self) -> float:
        return (self.members / 2 if self.is_ring else self.members - 1) * self.spacing


def group_size(op: Op, where: Slice) -> int:
    return (group_of(op) or Group(where.size, 1)).size


def best_bandwidth(where: Slice) -> float:
    """Bytes a second, which no collective on this slice exceeds."""
    directions = sum(1 + is_wrapped for is_wrapped in where.wrapped)
    links = max(1, directions) ** _LINK_POWER
    return where.device.link_bandwidth * max(
        links, _WITHIN_CHIP * (where.device.devices_per_chip > 1)
    )


def traffic_of(op: Op, where: Slice) -> Traffic:
    group = group_of(op) or Group(where.size, 1)
    if group.size < 2:
        return Traffic()
    where = where.holding(group.size * group.stride)
    link = where.device.link_bandwidth
    volume = max(op.bytes, sum(operand.bytes for operand in op.operands))
    on_chip, spans = _spans(group, where)
    # The devices of one chip share its links, unless they are in one group and send once for both.
    sharing = where.device.devices_per_chip / on_chip
    if op.opcode.startswith("collective-"):
        if not spans:
            return Traffic(within_chip=volume / link / _WITHIN_CHIP, hops=0.25)
        distance = min(span.spacing for span in spans)
        return Traffic(neighbour=volume * sharing * distance / link, hops=0.25 * distance)

    passes = 2 if op.opcode == "all-reduce" else 1
    within_chip = passes * volume * (on_chip - 1) / on_chip / link / _WITHIN_CHIP
    hops = max(0.5, sum(span.hops for span in spans)) ** _HOP_POWER * passes**0.2
    if not spans:
        return Traffic(within_chip=within_chip, hops=hops)
    chips = prod(span.members for span in spans)
    seconds = volume * sharing / link * (chips - 1) / chips
    if where.device.platform != "tpu":  # All are joined through a switch.
        return Traffic(ring=passes * seconds, hops=passes)
    if op.opcode.endswith("all-to-all"):
        # A quarter of all data crosses the middle of an axis each way. The longest axis decides.
        load = max(span.members * span.spacing / (4 * (1 + span.is_ring)) for span in spans)
        exchange = volume * where.device.devices_per_chip * load / link
        return Traffic(exchange=exchange, within_chip=within_chip, hops=hops)
    # Chips in an open line use one direction in all. Axes of two chips pair up into rings.
    directions = sum((1 + span.is_ring) / span.spacing for span in spans if span.members > 2)
    directions = max(directions, 1 / min(span.spacing for span in spans))
    ring = passes * seconds / (directions**_LINK_POWER if directions > 1 else directions)
    return Traffic(ring=ring, within_chip=within_chip, hops=hops)


def _spans(group: Group, where: Slice) -> tuple[int, list[_Span]]:
    """How many of the group share a chip, and its extent along each axis that it uses.

    Devices are numbered within a chip first, and then along each axis in turn. JAX's meshes put an
    axis on whole axes of the slice, or on adjoining parts of them, so its members are neighbours.
    """
    size, stride = group
    per_chip = where.device.devices_per_chip
    on_chip = min(size, per_chip) if stride < per_chip else 1
    size, stride = -(-size // on_chip), max(1, stride // per_chip)
    spans = []
    for length, is_wrapped in zip(where.topology, where.wrapped, strict=True):
        members = min(size, max(1, length // stride))
        if members > 1:
            spans.append(_Span(members, min(stride, 2), is_wrapped and members * stride >= length))
        size, stride = -(-size // members), max(1, stride // length)
    if size > 1:  # The group is larger than the slice was said to be.
        spans.append(_Span(size, 1, False))
    return on_chip, spans
