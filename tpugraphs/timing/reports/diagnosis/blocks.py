"""Finds Pallas kernels whose blocks are so small that starting each step takes most of the time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tpugraphs.hardware.matrix_unit import Matmul
from tpugraphs.timing.costs.work import MICROSECOND
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding
from tpugraphs.xla.attributes import backend_setting
from tpugraphs.xla.kernels import Kernel
from tpugraphs.xla.pallas_cost import PallasCost, pallas_cost

_ADVISED_ATTENTION_BLOCK_TOKENS = 512  # Larger blocks of queries and keys gain little more.
_ADVISED_STEP_BYTES = 2**21  # A step that moves this much hides its own start.
_LONG_STEP_SECONDS = MICROSECOND  # So does a step whose matmuls take this long.
_LEAST_GROWTH_FACTOR = 4  # A block that is nearly large enough is not worth a finding.


class _Change(NamedTuple):
    """Advice on a kernel's blocks, and the factors by which it changes the roofline's terms."""

    advice: str
    factors: dict[str, float]


def find(evidence: Evidence) -> Iterator[Finding]:
    """Yields one finding for each line, which holds a kernel's forward and backward passes."""
    if evidence.plan.cluster.device.platform != "tpu":
        return
    saved_seconds: dict[tuple[str | None, str], float] = defaultdict(float)
    for kernel in evidence.runs:
        cost = pallas_cost(kernel.op)
        if not cost or not evidence.work(kernel).terms["grid_step"]:
            continue
        name = str(backend_setting(kernel.op, "name"))
        if "flash" in name or "splash" in name:
            change = _larger_attention_blocks(kernel, cost, evidence)
        else:
            change = _larger_blocks(kernel, cost, evidence)
        if change:
            seconds = evidence.seconds_saved(kernel, change.factors)
            saved_seconds[kernel.source, change.advice] += seconds
    for (source, advice), seconds in saved_seconds.items():
        yield Finding("blocks", source, advice, seconds)


def _larger_attention_blocks(
    kernel: Kernel, cost: PallasCost, evidence: Evidence
) -> _Change | None:
    """Returns the change to larger blocks of queries and keys, if the present ones are small."""
    float_operands = [op for op in kernel.op.operands if op.shape.dtype.startswith(("bf", "f"))]
    lengths = [op.shape.dims[-2] for op in float_operands]
    if not cost.matmuls or not lengths:
        return None
    # The first product is that of a block of queries and one of keys.
    _, queries, depth, keys = next(iter(cost.matmuls))
    side = min(_ADVISED_ATTENTION_BLOCK_TOKENS, max(lengths))
    growth = side**2 / (queries * keys)
    if growth < _LEAST_GROWTH_FACTOR:
        return None

    # One large block does the work of `growth` small ones, with less padding.
    device = evidence.plan.cluster.device
    flops_in_small_blocks = Matmul(growth, queries, depth, keys).padded_flops(device)
    flops_in_large_block = Matmul(1, side, depth, side).padded_flops(device)
    factors = {
        "grid_step": 1 / growth,
        "fetch": 1 / growth,
        "read": growth**-0.5,  # A step's reads grow with its block's side, and not with its area.
        "matmul": flops_in_large_block / flops_in_small_blocks,
    }
    advice = (
        f"The attention kernel works in blocks of {queries:,} by {keys:,}, so its steps are too "
        f"short. Give it block_sizes in which every block of queries and keys is {side:,} or more."
    )
    return _Change(advice, factors)


def _larger_blocks(kernel: Kernel, cost: PallasCost, evidence: Evidence) -> _Change | None:
    """Returns the change to fewer and larger steps, if the kernel's steps are short."""
    work = evidence.work(kernel)
    steps = cost.steps
    growth = int(min(steps, _ADVISED_STEP_BYTES * steps / max(1, work.bytes)))
    has_short_steps = work.terms["matmul"] < steps * _LONG_STEP_SECONDS
    if growth < _LEAST_GROWTH_FACTOR or not has_short_steps:
        return None
    growth = 1 << (growth.bit_length() - 1)  # This rounds down to a power of two.
    advice = (
        f"The Pallas kernel takes {steps:,.0f} steps, each too short to hide its start. Make its "
        f"blocks hold {growth:,} times as much, and its grid as much smaller."
    )
    return _Change(advice, {"grid_step": 1 / growth, "fetch": 1 / growth})
