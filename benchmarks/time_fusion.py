"""Measures how often our fusion pass makes as many kernels as the TPU's compiler did.

    python -m benchmarks.time_fusion

It reads the published measurements in `TPUGRAPHS_TIMINGS`, and the sample in `TPUGRAPHS_DATA`.

For a TPU v4 program that was timed whole, our pass starts from its JAX source. For a profile, each
real fusion is taken apart and its ops are given to our pass, which should make one kernel of them.
Fusions that carry a collective are left out, since we keep a collective as a kernel that runs
beside the others. The baseline is no fusion at all.
"""

from collections.abc import Sequence

import numpy as np

from benchmarks.tpu_programs import recorded, v4_programs, v4_rows
from tpugraphs.assumptions.table import default_assumptions
from tpugraphs.cli.output import print_table
from tpugraphs.compiler.fusion import fuse
from tpugraphs.xla.kernels import COLLECTIVES, FREE, Kernel
from tpugraphs.xla.program import Body, Op

HEADER = [
    "",
    "count",
    "same kernel count",
    "with no fusion",
    "real kernels",
    "ours",
    "with no fusion",
]


def count_after_fusing_again(kernel: Kernel) -> int:
    """Returns the number of kernels into which our pass puts the ops of a real one."""
    copies = {op: Op(op.name, "parameter", op.shapes, [], op.proto) for op in kernel.reads}
    for op in kernel.body:
        copies[op] = op.with_operands([copies[operand] for operand in op.operands])
        if op.opcode == "bitcast":  # It was a reshape before the compiler chose layouts.
            copies[op].opcode = "reshape"
    results = [copies[op] for op in kernel.outputs]
    root = Op("results", "tuple", kernel.op.shapes, results, kernel.op.proto)
    body = Body("kernel", [*copies.values(), root], root)
    return len(fuse(body, default_assumptions("tpu")).kernels)


def count_computing_ops(kernels: Sequence[Kernel]) -> int:
    """Returns the number of ops that do work, which is the number of kernels without fusion."""
    return len({op for kernel in kernels for op in kernel.body if op.opcode not in FREE})


def is_judged(kernel: Kernel) -> bool:
    """Returns whether a kernel is a fusion of several computing ops, and has no collective."""
    if kernel.op.opcode != "fusion" or count_computing_ops([kernel]) <= 1:
        return False
    return not any(op.opcode in COLLECTIVES for op in kernel.body)


def table_row(name: str, real: list[int], ours: list[int], unfused: list[int]) -> list[str]:
    """Returns a row that compares three counts of the kernels of each program or fusion."""
    return [
        name,
        f"{len(real):,}",
        f"{np.mean(np.equal(real, ours)):.0%}",
        f"{np.mean(np.equal(real, unfused)):.0%}",
        f"{sum(real):,}",
        f"{sum(ours):,}",
        f"{sum(unfused):,}",
    ]


def v4_programs_row() -> list[str]:
    """Returns the row of the whole programs. The compiler's copies and slices do not count."""
    real = []
    ours = []
    unfused = []
    for measurement, profile in zip(v4_rows(), v4_programs(), strict=True):
        names = [cell.partition("=")[0] for cell in measurement["kernels_us"].split()]
        real.append(sum(not name.startswith(("copy-", "slice-")) for name in names))
        kernels = profile.schedule.kernels if profile.schedule else []
        ours.append(len(kernels))
        unfused.append(count_computing_ops(kernels))
    return table_row("v4 programs", real, ours, unfused)


def main() -> None:
    """Prints a row for the whole programs, and one for each source of real fusions."""
    rows = [v4_programs_row()]
    for source, profiles in recorded():
        kernels = [kernel for profile in profiles for kernel in profile.timings]
        fusions = [kernel for kernel in kernels if is_judged(kernel)]
        if fusions:
            real = [1] * len(fusions)
            unfused = [count_computing_ops([fusion]) for fusion in fusions]
            ours = [count_after_fusing_again(fusion) for fusion in fusions]
            rows.append(table_row(f"{source}: fusions", real, ours, unfused))
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
