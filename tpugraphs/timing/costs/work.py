"""Holds one kernel's work, as the seconds that each roofline term takes at the peak rates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.hardware.attention import Attention
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.links import crosses_hosts
from tpugraphs.hardware.matrix_unit import Matmul, has_unknown_algorithm, matmul_rate
from tpugraphs.hardware.roofline import TERMS, UNITS, Roofline
from tpugraphs.hardware.slices import Slice
from tpugraphs.hardware.tiles import stored_elements
from tpugraphs.xla.kernels import COLLECTIVES, FREE, MATMULS, Kernel
from tpugraphs.xla.program import Op

UNKNOWN_COUNT = "the loop has no known count, so it counts once"
# Launches, hops and grid steps have no peak rate. Each is counted as one microsecond, so that the
# coefficient of its term is its time in microseconds.
MICROSECOND = 1e-6


@dataclass(eq=False)
class Work:
    """The work of one kernel, to which the cost of each of its ops is added.

    Attributes:
        kernel: The first kernel that was seen to do this work.
        cluster: The devices that run the kernel.
        needed: The share of each op's result that the kernel's outputs depend on.
        terms: The seconds that each of the roofline's terms takes at the device's peak rates.
        flops: The FLOPs of the kernel's matmuls.
        padded_flops: The FLOPs that the matrix unit does, with its padding.
        bytes: The bytes that the kernel reads and writes.
        padded_bytes: The same bytes, with the padding of their tiles.
        stated_bytes: The bytes that the kernel says it moves. If this is 0, it moves its operands
            and results.
        pallas_bytes: The bytes that a Pallas kernel reads and writes, counted block by block.
        product: The sizes of the kernel's last matmul, or of its attention.
        unknown: The reason why a part of the cost is not counted, if there is one.
        is_unchecked: Whether the shipped model has learned nothing about kernels like this one.
    """

    kernel: Kernel
    cluster: Slice
    needed: dict[Op, float]
    terms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TERMS, 0.0))
    flops: float = 0
    padded_flops: float = 0
    bytes: float = 0
    padded_bytes: float = 0
    stated_bytes: float = 0
    pallas_bytes: tuple[float, float] | None = None
    product: Matmul | Attention | None = None
    unknown: str | None = None
    is_unchecked: bool = False

    @property
    def device(self) -> Device:
        """The device that runs the kernel."""
        return self.cluster.device

    @property
    def assumed(self) -> Assumptions:
        """The table of assumptions that costs ask."""
        return self.cluster.device.assumptions

    @cached_property
    def has_matmul(self) -> bool:
        """Whether any of the kernel's ops is a dot or a convolution."""
        return any(op.opcode in MATMULS for op in self.kernel.body)

    @property
    def matrix_seconds(self) -> float:
        """The least time that the kernel's matmuls can take: at the peak rate, without padding."""
        padded_seconds = self._seconds_of(("matmul", "half_matmul"))
        return padded_seconds * self.flops / max(self.padded_flops, self.flops, 1)

    @property
    def crosses_hosts(self) -> bool:
        """Whether the kernel sends anything to another slice, or to another host's GPUs."""
        collectives = (op for op in self.kernel.body if op.opcode in COLLECTIVES)
        return any(crosses_hosts(op, self.cluster) for op in collectives)

    @cached_property
    def fetching_share(self) -> float:
        """The share of a matmul's time in which it only waits for arguments, such as weights.

        That is the time which prefetching them could save. It is 0 for a kernel without a matmul.
        """
        read_seconds = self.terms["read"]
        if not self.has_matmul or not read_seconds:
            return 0
        arguments = (op for op in self.kernel.reads if op.opcode in FREE and not op.shape.space)
        argument_bytes = sum(op.bytes * self.needed[op] for op in arguments)
        argument_seconds = argument_bytes / self.device.memory_bandwidth
        exposed_read_seconds = read_seconds - self._seconds_of(UNITS["matrix"])
        total_seconds = self._seconds_of((*UNITS["memory"], *UNITS["serial"]))
        return max(0, min(argument_seconds, exposed_read_seconds)) / total_seconds

    def elements(self, op: Op) -> float:
        """Returns the elements of an op's results, with the padding of their tiles."""
        return sum(stored_elements(shape, self.device) for shape in op.shapes)

    def unfitted_seconds(self) -> float:
        """Returns the unfitted roofline's time, by which a compiler's choice can be guessed."""
        roofline = Roofline.unfitted(self.device.platform)
        terms = np.array([list(self.terms.values())])  # [1, terms]
        return float(roofline.seconds(terms)[0])

    def mark_unchecked(self) -> None:
        """Notes that the cost comes from an algorithm alone, unless calibration measures it."""
        self.is_unchecked = not self.assumed.calibrates_algorithms

    def add_terms(self, terms: Mapping[str, float]) -> None:
        """Adds seconds at the peak rates, which are given by term."""
        for term, seconds in terms.items():
            self.terms[term] += seconds

    def add_passes(self, passes: float, size: float) -> None:
        """Adds further passes through main memory, each of which reads and writes `size` bytes."""
        for term in ("read", "write"):
            self.terms[term] += passes * size / self.device.memory_bandwidth

    def add_vector(self, term: str, operations: float) -> None:
        """Adds the time of this many operations of the vector unit to a term."""
        self.terms[term] += operations / self.device.vector_ops

    def add_matmul(self, op: Op, matmul: Matmul, share: float = 1) -> None:
        """Adds a share of a matmul, in the types and precision of the op's first two operands."""
        assumed = self.assumed
        flops = matmul.flops * share
        is_emulated = op.operands[0].shape.dtype == "f16" and assumed.emulates_float16
        self.flops += flops
        self.product = matmul

        uses_vector_unit = assumed.multiplies_thin_matrices_on_vector_unit
        is_outer_or_inner_product = matmul.k <= 1 or max(matmul.m, matmul.n) <= 1
        is_depthwise = matmul.taps > 1 and matmul.n <= 1 and assumed.has_depthwise_kernels
        if uses_vector_unit and is_outer_or_inner_product:
            self.add_vector("elementwise", flops)
        elif is_depthwise:
            images = op.operands[0].shape
            padding = stored_elements(images, self.device) / max(1, images.elements)
            self.add_vector("elementwise", assumed.depthwise_ops * flops * padding)
        else:
            self._add_to_matrix_unit(op, matmul, share, is_emulated)

        if has_unknown_algorithm(op):
            self.unknown = "its algorithm is not known, so it counts as the default one"
        if is_emulated:  # The operands are converted again for each block.
            self.add_vector("half", flops / assumed.matmul_block)
        self._add_rereads(op, matmul, share)

    def add_flops(self, term: str, flops: float, rate: float) -> None:
        """Adds FLOPs of the matrix unit whose shapes, and so whose padding, are not known."""
        self.terms[term] += flops / rate
        self.flops += flops
        self.padded_flops += flops

    def add_host_work(self, size: float, what: str) -> None:
        """Adds a transfer of `size` bytes, and notes that `what` the host does is not counted."""
        if self.assumed.has_host_link:
            self.terms["host"] += size / self.device.host_bandwidth
        self.unknown = f"{what} is not counted, but for its transfers"

    def count_only_bytes(self, what: str) -> None:
        """Notes that the op which `what` names has no known cost."""
        self.unknown = f"{what} has no known cost, so only its bytes count"

    def _seconds_of(self, terms: Iterable[str]) -> float:
        return sum(self.terms[term] for term in terms)

    def _add_to_matrix_unit(self, op: Op, matmul: Matmul, share: float, is_emulated: bool) -> None:
        """Adds the time of a share of a matmul on the matrix unit, with its padding."""
        if matmul.taps > 1:
            term = "convolution"
        elif is_emulated:
            term = "half_matmul"
        else:
            term = "matmul"
        padded_flops = matmul.padded_flops(self.device) * share
        self.padded_flops += padded_flops
        self.terms[term] += padded_flops / matmul_rate(op, self.device)

    def _add_rereads(self, op: Op, matmul: Matmul, share: float) -> None:
        """Adds the further reads of a blocked matmul, if neither operand can stay on the chip."""
        bits = op.operands[0].shape.bits
        block = self.assumed.matmul_block
        shorter_side = min(matmul.m, matmul.n)
        smaller_operand_bytes = shorter_side * matmul.k * bits / 8
        room_bytes = self.device.on_chip_mib * 2**20 * self.assumed.held_operand_share
        if smaller_operand_bytes <= room_bytes or shorter_side <= block:
            return
        # A square block of the result takes 2 * block² * k FLOPs and reads 2 * block * k elements.
        blocked_bytes = matmul.flops / block * bits / 8
        reread_bytes = blocked_bytes - sum(operand.bytes for operand in op.operands[:2])
        self.terms["reread"] += max(0, reread_bytes) * share / self.device.memory_bandwidth
