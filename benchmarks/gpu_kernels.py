"""Loads the published times of kernels on GPUs, as workloads that a time model can learn from.

There are two sources. Four tables hold the times of single library kernels by their sizes. Each of
their rows becomes the HLO op that XLA would run for it, so that it passes through the same cost
code as a user's program. Two recorded training steps supply the fusions, which the tables lack.
"""

import json
import zlib
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import pandas as pd

from benchmarks.timings_folder import timings
from tpugraphs.data.profiles.loading import load_profiles
from tpugraphs.data.profiles.profile import KernelTime, Profile
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.learning.training import Training
from tpugraphs.timing.model.workload import Workload
from tpugraphs.xla import messages, protos
from tpugraphs.xla.internals.compilers import from_hlo_text
from tpugraphs.xla.kernels import Kernel, compiled_schedule
from tpugraphs.xla.program import read_program

TRAINING = Training(steps=30_000)
TABLES = ("matmul", "attention_prefill", "attention_decode", "collectives")
# The devices and the seconds of each recorded step. Its source states them, but its files do not.
PROFILES = {"h100_maxtext": ("gpu-h100:4", 0.1254), "a100_pax": ("gpu-a100:4", 0.1275)}

_FOLDS = 5
_GPUS_PER_HOST = 8  # The tables' collectives ran within one host.
_BF16_BYTES = 2
_MICROSECONDS_PER_SECOND = 1e6
# One row in this many is a program of its own. An interval is measured only on whole programs.
_ROWS_PER_LONE_PROGRAM = 50
# The collectives that reduce call this HLO computation.
_SUM_HLO = "sum { a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }"

_Row = Any  # `DataFrame.itertuples` makes a named tuple of whichever columns a table has.


class Part(NamedTuple):
    """The rows of one table that were measured on one card and fall in one fold."""

    table: str
    card: str
    fold: int


class _Instruction(NamedTuple):
    """The pieces of one HLO instruction's text. All of its arrays are bfloat16.

    Attributes:
        opcode: the instruction's opcode.
        operand_shapes: the sizes of each operand, as in "128,64".
        result_shape: the sizes of the result.
        attributes: the text that follows the operands.
    """

    opcode: str
    operand_shapes: list[str]
    result_shape: str
    attributes: str


@cache
def kernels() -> list[Workload]:
    """Returns all that a model of GPUs learns of kernels: the tables and the steps' fusions."""
    return table_workloads() + [fusions_of(step) for step in recorded()]


def table_workloads() -> list[Workload]:
    """Returns the workloads of all parts of all tables."""
    return [workload for workloads in tables().values() for workload in workloads]


@cache
def tables() -> dict[Part, list[Workload]]:
    """Returns the workloads of each part of the tables.

    A part's first workload holds most of its rows. Each of the others is a single row, as a program
    whose whole time is known.
    """
    workloads = {}
    for table in TABLES:
        for _, part_rows in rows(table).groupby(["device", "fold"]):
            part = Part(table, part_rows.device.iloc[0], int(part_rows.fold.iloc[0]))
            workloads[part] = _part_workloads(part, part_rows)
    return workloads


@cache
def rows(table: str) -> pd.DataFrame:
    """Returns a table with one row for each card and shape.

    Besides the card in `device` and the sizes, a row has these columns:

    - `us`: the median of the microseconds that were measured for it.
    - `fold`: a number from 0 to 4, which is the same for one shape on every card.
    - `op`: its `Kernel`.
    """
    published = pd.read_csv(timings() / f"gpu-kernels/{table}.csv.gz")
    size_columns = [name for name in published.columns if name not in ("device", "kernel", "us")]
    medians = published.groupby(["device", *size_columns], as_index=False)[["us"]].median()
    shapes = medians[size_columns].astype(str).agg(" ".join, axis=1)
    medians["fold"] = [zlib.crc32(shape.encode()) % _FOLDS for shape in shapes]
    instructions = [_instruction_for(table, row) for row in medians.itertuples()]
    return medians.assign(op=pd.Series(_kernels_of(table, instructions), medians.index))


@cache
def recorded() -> list[Workload]:
    """Returns the two recorded training steps, with their whole times."""
    profiles = []
    for name, (device, seconds) in PROFILES.items():
        profile = load_profiles(timings() / f"gpu/{name}.times.csv")[0]
        profiles.append(replace(profile, device=device, seconds=seconds))
    return workloads_of(profiles)


def fusions_of(step: Workload) -> Workload:
    """Returns those kernels of a recorded step whose times follow from their own work.

    That leaves out its collectives, whose times are mostly waiting, and its kernels of unknown
    cost, whose times depend on its data.
    """
    assert step.profile
    kept_timings = {}
    for kernel, timing in step.profile.timings.items():
        if kernel not in step.rows:
            continue
        work = step.works[step.rows[kernel]]
        if not kernel.is_async and not work.unknown:
            kept_timings[kernel] = timing
    profile = replace(step.profile, seconds=None, timings=kept_timings, schedule=None)
    return workloads_of([profile])[0]


def _part_workloads(part: Part, part_rows: pd.DataFrame) -> list[Workload]:
    """Returns one workload of most of a part's rows, and then one for each of the other rows."""
    name = f"{part.table} {part.card} {part.fold}"
    device = f"{part.card}:{_GPUS_PER_HOST}"
    lone_rows = part_rows[::_ROWS_PER_LONE_PROGRAM]
    pooled_rows = part_rows.drop(lone_rows.index)

    # Each pooled kernel runs for one second in all, so that all have the same weight in a fit.
    pooled_timings = {}
    for kernel, microseconds in zip(pooled_rows.op, pooled_rows.us, strict=True):
        runs = _MICROSECONDS_PER_SECOND / microseconds
        pooled_timings[kernel] = KernelTime(runs, microseconds / _MICROSECONDS_PER_SECOND)
    profiles = [Profile(name, device, None, pooled_timings)]

    for index, kernel, microseconds in zip(
        lone_rows.index, lone_rows.op, lone_rows.us, strict=True
    ):
        seconds = microseconds / _MICROSECONDS_PER_SECOND
        lone_timings = {kernel: KernelTime(1, seconds)}
        profiles.append(Profile(f"{name} {index}", device, seconds, lone_timings))
    return [workloads_of([profile])[0] for profile in profiles]


def _kernels_of(module_name: str, instructions: list[_Instruction]) -> list[Kernel]:
    """Has XLA parse the instructions as one module, and returns the kernel of each."""
    hlo = from_hlo_text(_module_text(module_name, instructions).encode())
    program = read_program(messages.parse_trusted(protos.HloModuleProto, hlo))
    by_name = {kernel.op.name: kernel for kernel in compiled_schedule(program.entry).kernels}
    return [by_name[f"k{number}"] for number in range(len(instructions))]


def _module_text(module_name: str, instructions: list[_Instruction]) -> str:
    """Returns the text of an HLO module in which these instructions are named k0, k1 and so on.

    Instructions share a parameter if they take the same shape at the same position. The position
    counts so that no instruction takes one array twice, which would be read only once.
    """
    parameter_numbers: dict[tuple[int, str], int] = {}
    instruction_lines = []
    for number, instruction in enumerate(instructions):
        operands = []
        for position, shape in enumerate(instruction.operand_shapes):
            parameter = parameter_numbers.setdefault((position, shape), len(parameter_numbers))
            operands.append(f"p{parameter}")
        instruction_lines.append(
            f"k{number} = bf16[{instruction.result_shape}] "
            f"{instruction.opcode}({', '.join(operands)}), {instruction.attributes}"
        )
    parameter_lines = [
        f"p{parameter} = bf16[{shape}] parameter({parameter})"
        for (_, shape), parameter in parameter_numbers.items()
    ]
    entry_lines = ["ENTRY main {", *parameter_lines, *instruction_lines, "}"]
    return "\n".join([f"HloModule {module_name}", _SUM_HLO, *entry_lines])


def _instruction_for(table: str, row: _Row) -> _Instruction:
    if table == "matmul":
        return _matmul_instruction(row)
    if table == "collectives":
        return _collective_instruction(row)
    return _attention_instruction(row)


def _matmul_instruction(row: _Row) -> _Instruction:
    return _Instruction(
        opcode="dot",
        operand_shapes=[f"{row.m},{row.k}", f"{row.n},{row.k}"],
        result_shape=f"{row.m},{row.n}",
        attributes="lhs_contracting_dims={1}, rhs_contracting_dims={1}",
    )


def _attention_instruction(row: _Row) -> _Instruction:
    """Returns a call of cuDNN's causal attention."""
    query_shape = f"{row.batch},{row.queries},{row.heads},{row.head_dim}"
    key_value_shape = f"{row.batch},{row.keys},{row.kv_heads},{row.head_dim}"
    settings = {
        "intermediate_tensor_shape": {"dimensions": [row.batch, row.heads, row.queries, row.keys]},
        "mask_type": "CAUSAL",
        "sliding_window_length": row.window,
    }
    config = json.dumps({"cudnn_fmha_backend_config": settings})
    return _Instruction(
        opcode="custom-call",
        operand_shapes=[query_shape, key_value_shape, key_value_shape],
        result_shape=query_shape,
        attributes=f'custom_call_target="__cudnn$fmhaSoftmax", backend_config={config}',
    )


def _collective_instruction(row: _Row) -> _Instruction:
    """Returns a collective among groups of `row.gpus`, whose whole array has `row.bytes`."""
    whole = row.bytes // _BF16_BYTES
    shard = whole // row.gpus
    by_published_name = {
        "all_gather": ("all-gather", shard, whole, "dimensions={0}"),
        "all_reduce": ("all-reduce", whole, whole, "to_apply=sum"),
        "alltoall": ("all-to-all", whole, whole, "dimensions={0}"),
        "reduce_scatter": ("reduce-scatter", whole, shard, "dimensions={0}, to_apply=sum"),
    }
    opcode, operand_elements, result_elements, attributes = by_published_name[row.op]
    groups = f"[{_GPUS_PER_HOST // row.gpus},{row.gpus}]<=[{_GPUS_PER_HOST}]"
    return _Instruction(
        opcode=opcode,
        operand_shapes=[str(operand_elements)],
        result_shape=str(result_elements),
        attributes=f"replica_groups={groups}, {attributes}",
    )
