"""Describes a program's kernels to a user, with one row for all that are alike."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpugraphs.hardware.links import group_size
from tpugraphs.hardware.roofline import UNITS, Roofline
from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.model.device_model import Prediction
from tpugraphs.timing.model.workload import Workload
from tpugraphs.xla.kernels import COLLECTIVES, Kernel

# The resources that can limit a kernel. Serial work only adds to the time of the busiest of them.
BOUNDS = tuple(unit for unit in UNITS if unit != "serial")
_TIE_BREAKING_SECONDS = 1e-30


@dataclass(frozen=True)
class KernelEstimate:
    """The predicted time of a kernel, as `Estimate.kernels` lists it.

    A kernel is what a device runs in one go: one op, or several that the compiler has fused.
    Kernels that do the same work for the same line of source share one `KernelEstimate`.

    Attributes:
        name: the kernel's name in the HLO, which is XLA's form of the program.
        opcode: what the kernel's main op does, as in "dot" or "all-reduce".
        shape: the type and the sizes of that op's largest result, as in "bf16[4096,4096]".
        source: the "file:line" of your code that the kernel comes from, or None if the program
            does not say.
        seconds: the time of one run.
        count: how many runs there are in one call of the program.
        total_seconds: the time that those runs add to the call. It is less than `seconds * count`
            if they overlap with other work.
        bound: the resource that limits the kernel: the "matrix" unit, the "vector" unit, "memory"
            or the "network".
        padding_waste: the share of the kernel's work on the matrix unit that is padding, or the
            share of its bytes that is padding if that is more.
        flops: the FLOPs of one run, without padding. Only matmuls and convolutions count.
        bytes: the bytes that one run reads and writes, without padding.
        unknown: whether a part of the kernel's cost is not known, so that `seconds` is only a
            lower bound.
        devices: how many devices take part, if the kernel is a collective. Otherwise it is 1.
        module: the innermost of your modules that holds all these kernels, as in "Block/gate", or
            None if the program does not say.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> matrix = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        >>> kernel = tg.estimate(jnp.matmul, matrix, matrix, device="tpu-v5e").kernels[0]
        >>> kernel.opcode, kernel.shape, kernel.bound
        ('dot', 'bf16[4096,4096]', 'matrix')
        >>> kernel.flops == 2 * 4096**3
        True
    """

    name: str
    opcode: str
    shape: str
    source: str | None
    seconds: float
    count: int
    total_seconds: float
    bound: str
    padding_waste: float
    flops: float
    bytes: float
    unknown: bool
    devices: int
    module: str | None


def kernel_rows(
    workload: Workload, roofline: Roofline, prediction: Prediction
) -> list[KernelEstimate]:
    """Returns a row for the kernels that do the same work for the same line, costliest first."""
    totals_by_work_and_line = defaultdict(list)
    for kernel, kernel_runs, kernel_seconds in prediction.timeline.totals():
        work = workload.works[workload.rows[kernel]]
        totals_by_work_and_line[work, kernel.source].append((kernel, kernel_runs, kernel_seconds))

    bounds = bounds_of(roofline, workload)
    rows = []
    for (work, _), totals in totals_by_work_and_line.items():
        kernels, runs, exposed_seconds = zip(*totals, strict=True)
        if not any(runs):
            continue
        # The same work is several distinct kernels if its kernels differ in how often they run.
        distinct = [workload.rows[kernel] for kernel in kernels]
        row = KernelEstimate(
            **kernel_identity(kernels[0]),
            seconds=float(prediction.seconds[distinct] @ runs / sum(runs)),
            count=round(sum(runs)),
            total_seconds=sum(exposed_seconds),
            bound=bounds[distinct[0]],
            padding_waste=_padding_waste(work),
            flops=float(work.flops),
            bytes=float(work.bytes),
            unknown=bool(work.unknown and not prediction.is_recalled[distinct[0]]),
            devices=_devices_taking_part(kernels[0], workload),
            module=_common_module(kernel.origin.module for kernel in kernels),
        )
        rows.append(row)
    return sorted(rows, key=lambda row: -row.total_seconds)


def grouped(kernels: Sequence[KernelEstimate]) -> list[tuple[str, KernelEstimate]]:
    """Merges the kernels that would look alike in a table.

    Collectives with the same opcode over as many devices are merged, whatever they carry. Other
    kernels are merged if they have the same opcode, shape and source.

    Returns:
        A title and a merged row for each group, costliest first. The row is the group's first,
        with the count and the total time of the whole group.
    """
    groups: dict[tuple[str, str | None], list[KernelEstimate]] = defaultdict(list)
    for kernel in kernels:
        if kernel.devices > 1:
            groups[f"{kernel.opcode} over {kernel.devices:,}", None].append(kernel)
        else:
            opcode = kernel.opcode.replace("custom-call", "call")
            groups[f"{opcode} {kernel.shape}", kernel.source].append(kernel)
    rows = [(title, _merged(members)) for (title, _), members in groups.items()]
    return sorted(rows, key=lambda row: -row[1].total_seconds)


def kernel_identity(kernel: Kernel) -> dict[str, Any]:
    """Returns the "name", "opcode", "shape" and "source" by which a user knows a kernel."""
    hero = kernel.hero
    largest_shape = max(hero.shapes, key=lambda shape: shape.bytes, default=hero.shape)
    return {
        "name": kernel.op.name,
        "opcode": hero.opcode,
        "shape": str(largest_shape),
        "source": kernel.source,
    }


def bounds_of(roofline: Roofline, workload: Workload) -> list[str]:
    """Returns the limiting resource of each distinct kernel: the unit that is busy longest."""
    busy_seconds = roofline.by_unit(workload.terms)[:, : len(BOUNDS)]  # [distinct kernels, units]
    # A kernel that keeps no unit busy counts as limited by memory.
    busy_seconds[:, BOUNDS.index("memory")] += _TIE_BREAKING_SECONDS
    return [BOUNDS[unit] for unit in busy_seconds.argmax(axis=1)]


def _merged(rows: list[KernelEstimate]) -> KernelEstimate:
    return replace(
        rows[0],
        count=sum(row.count for row in rows),
        total_seconds=sum(row.total_seconds for row in rows),
        unknown=any(row.unknown for row in rows),
        module=_common_module(row.module for row in rows),
    )


def _common_module(modules: Iterable[str | None]) -> str | None:
    """Returns the innermost module that holds all of these. Unknown modules are ignored.

    >>> _common_module(["Net/Block/gate", "Net/Block/up", None])
    'Net/Block'
    """
    paths = [module.split("/") for module in set(modules) if module]
    common_path = []
    for names_at_depth in zip(*paths, strict=False):
        if len(set(names_at_depth)) > 1:
            break
        common_path.append(names_at_depth[0])
    return "/".join(common_path) or None


def _devices_taking_part(kernel: Kernel, workload: Workload) -> int:
    if kernel.hero.opcode == "collective-permute":
        return 2  # Each transfer has one sender and one receiver.
    if kernel.hero.opcode in COLLECTIVES:
        return group_size(kernel.hero, workload.cluster)
    return 1


def _padding_waste(work: Work) -> float:
    """Returns the share of the FLOPs or of the bytes that is padding, whichever is more."""
    waste = 0.0
    if work.padded_flops:
        waste = max(waste, 1 - work.flops / work.padded_flops)
    if work.padded_bytes:
        waste = max(waste, 1 - work.bytes / work.padded_bytes)
    return waste
