"""The work in one kernel, as the seconds that each kind of it would take at the device's peak."""

from collections.abc import Mapping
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
MICROSECOND = 1e-6


@dataclass(eq=False)
class Work:
    """The cost of each of the kernel's ops is added to it.

    Attributes:
        kernel: the first that was seen to do this work.
        needed: the fraction of each op's result that the kernel's outputs depend on.
        derived_bytes: what a Pallas kernel reads and writes, block by block.
        stated_bytes: what it says that it moves. Otherwise that is its operands and results.
        product: the sizes of its last matmul, or of its attention.
        unknown: why a part of its cost is not counted.
        is_unchecked: it is of a kind that the shipped model has learned nothing about.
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
    derived_bytes: tuple[float, float] | None = None
    product: Matmul | Attention | None = None
    unknown: str | None = None
    is_unchecked: bool = False

    @property
    def device(self) -> Device:
        return self.cluster.device

    @property
    def assumed(self) -> Assumptions:
        return self.cluster.device.assumptions

    @cached_property
    def has_matmul(self) -> bool:
        return any(op.opcode in MATMULS for op in self.kernel.body)

    @property
    def matrix_seconds(self) -> float:
        """The least time that its matmuls can take: at the peak rate, and without padding."""
        padded_seconds = sum(self.terms[term] for term in ("matmul", "half_matmul"))
        return padded_seconds * self.flops / max(self.padded_flops, self.flops, 1)

    @property
    def crosses_hosts(self) -> bool:
        """Whether it sends anything to another slice, or to another host's GPUs."""
        collectives = (op for op in self.kernel.body if op.opcode in COLLECTIVES)
        return any(crosses_hosts(op, self.cluster) for op in collectives)

    @cached_property
    def fetching_share(self) -> float:
        """Of a matmul's time: that in which it only waits for arguments, such as its weights."""
        if not self.has_matmul or not (reading := self.terms["read"]):
            return 0
        given = (op for op in self.kernel.reads if op.opcode in FREE and not op.shape.space)
        fetching = sum(op.bytes * self.needed[op] for op in given) / self.device.memory_bandwidth
        computing = sum(self.terms[term] for term in UNITS["matrix"])
        whole = sum(self.terms[term] for term in (*UNITS["memory"], *UNITS["serial"]))
        return max(0, min(fetching, reading - computing)) / whole

    def elements(self, op: Op) -> float:
        """Of its results, with their padding."""
        return sum(stored_elements(shape, self.device) for shape in op.shapes)

    def expected_seconds(self) -> float:
        """Returns its time before any measurement, by which a compiler's choice can be guessed."""
        roofline = Roofline.expected(self.device.platform)
        return float(roofline.seconds(np.array([[*self.terms.values()]]))[0])

    def mark_unchecked(self) -> None:
        """Notes that its cost comes from its algorithm alone. A CPU's calibration learns it."""
        self.is_unchecked = self.device.platform != "cpu"

    def add_terms(self, terms: Mapping[str, float]) -> None:
        """Adds the seconds of each kind of work."""
        for term, seconds in terms.items():
            self.terms[term] += seconds

    def add_passes(self, passes: float, size: float) -> None:
        """Adds so many further rounds of reading and writing so many bytes."""
        for term in ("read", "write"):
            self.terms[term] += passes * size / self.device.memory_bandwidth

    def add_vector(self, term: str, operations: float) -> None:
        self.terms[term] += operations / self.device.vector_ops

    def add_matmul(self, op: Op, matmul: Matmul, share: float = 1) -> None:
        """In the types and the precision of the op's first two operands."""
        device, left, flops = self.device, op.operands[0].shape, matmul.flops * share
        is_half = left.dtype == "f16" and self.assumed.emulates_float16
        self.flops, self.product = self.flops + flops, matmul
        may_be_thin = self.assumed.multiplies_thin_matrices_on_vector_unit
        if may_be_thin and (matmul.k <= 1 or max(matmul.m, matmul.n) <= 1):
            self.add_vector("elementwise", flops)
        elif may_be_thin and matmul.taps > 1 and matmul.n <= 1:  # Depthwise.
            self.add_vector("elementwise", 2 * flops)
        else:
            self.padded_flops += (padded := matmul.padded_flops(device.matrix_size) * share)
            term = "convolution" if matmul.taps > 1 else "half_matmul" if is_half else "matmul"
            self.terms[term] += padded / matmul_rate(op, device)
        if has_unknown_algorithm(op):
            self.unknown = "its algorithm is not known, so it counts as the default one"
        block = self.assumed.matmul_block
        if is_half:  # Anew for each block.
            self.add_vector("half", flops / block)
        held = min(matmul.m, matmul.n) * matmul.k * left.bits / 8
        if (
            held > device.on_chip_mib * 2**20 * self.assumed.held_operand_share
            and min(matmul.m, matmul.n) > block
        ):
            again = matmul.flops / block * left.bits / 8 - sum(o.bytes for o in op.operands[:2])
            self.terms["reread"] += max(0, again) * share / device.memory_bandwidth

    def add_flops(self, term: str, flops: float, rate: float) -> None:
        """Of the matrix unit, in shapes that are not known."""
        self.terms[term] += flops / rate
        self.flops += flops
        self.padded_flops += flops

    def add_host_work(self, size: float, what: str) -> None:
        if self.assumed.has_host_link:
            self.terms["host"] += size / self.device.host_bandwidth
        self.unknown = f"{what} is not counted, but for its transfers"

    def count_only_bytes(self, what: str) -> None:
        self.unknown = f"{what} has no known cost, so only its bytes count"
