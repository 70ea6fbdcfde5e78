"""The published times of kernels on GPUs, each row as the HLO op that XLA would run for it."""

import json
import zlib
from dataclasses import replace
from functools import cache
from typing import Any

import pandas as pd

from benchmarks.timings_folder import timings
from tpugraphs.data.profiles.loading import load_profiles
from tpugraphs.data.profiles.profile import KernelTime, Profile
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.learning.training import Training
from tpugraphs.timing.model.workload import Workload
from tpugraphs.xla import messages, protos
from tpugraphs.xla.internals.compilers import from_hlo_text
from tpugraphs.xla.kernels import compiled_schedule
from tpugraphs.xla.program import read_program

TRAINING = Training(30_000)
TABLES = ("matmul", "attention_prefill", "attention_decode", "collectives")
# The files do not hold these, which their source states.
PROFILES = {"h100_maxtext": ("gpu-h100:4", 0.1254), "a100_pax": ("gpu-a100:4", 0.1275)}
_SUM = "sum { a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }"
_ALONE = 50  # One row in so many is a program of its own, from which the interval is measured.


def _matmul(row: Any) -> tuple[list[str], str]:
    axes = "lhs_contracting_dims={1}, rhs_contracting_dims={1}"
    return [f"{row.m},{row.k}", f"{row.n},{row.k}"], f"bf16[{row.m},{row.n}] dot(@), {axes}"


def _attention(row: Any) -> tuple[list[str], str]:
    query = f"{row.batch},{row.queries},{row.heads},{row.head_dim}"
    cached = f"{row.batch},{row.keys},{row.kv_heads},{row.head_dim}"
    settings = {
        "intermediate_tensor_shape": {"dimensions": [row.batch, row.heads, row.queries, row.keys]},
        "mask_type": "CAUSAL",
        "sliding_window_length": row.window,
    }
    config = json.dumps({"cudnn_fmha_backend_config": settings})
    call = f'custom-call(@), custom_call_target="__cudnn$fmhaSoftmax", backend_config={config}'
    return [query, cached, cached], f"bf16[{query}] {call}"


def _collective(row: Any) -> tuple[list[str], str]:
    whole, part = row.bytes // 2, row.bytes // 2 // row.gpus
    opcode, given, result, settings = {
        "all_gather": ("all-gather", part, whole, "dimensions={0}"),
        "all_reduce": ("all-reduce", whole, whole, "to_apply=sum"),
        "alltoall": ("all-to-all", whole, whole, "dimensions={0}"),
        "reduce_scatter": ("reduce-scatter", whole, part, "dimensions={0}, to_apply=sum"),
    }[row.op]
    groups = f"replica_groups=[{8 // row.gpus},{row.gpus}]<=[8]"
    return [str(given)], f"bf16[{result}] {opcode}(@), {groups}, {settings}"


@cache
def rows(table: str) -> Any:
    """`fold` is from 0 to 4, and the same for one shape on every card."""
    found: Any = pd.read_csv(timings() / f"gpu-kernels/{table}.csv.gz")
    sizes = [name for name in found if name not in ("device", "kernel", "us")]
    found = found.groupby(["device", *sizes], as_index=False).us.median()
    shapes = found[sizes].astype(str).agg(" ".join, axis=1)
    found["fold"] = [zlib.crc32(shape.encode()) % 5 for shape in shapes]
    write = {"matmul": _matmul, "collectives": _collective}.get(table, _attention)
    lines, parameters = [], dict[tuple[int, str], str]()
    for row in found.itertuples():
        operands, op = write(row)
        names = [parameters.setdefault(each, f"p{len(parameters)}") for each in enumerate(operands)]
        lines.append(f"k{row.Index} = {op.replace('@', ', '.join(names))}")
    declared = (f"{x} = bf16[{shape}] parameter({x[1:]})" for (_, shape), x in parameters.items())
    text = "\n".join([f"HloModule {table}", _SUM, "ENTRY main {", *declared, *lines, "}"])
    module = messages.parse_trusted(protos.HloModuleProto, from_hlo_text(text.encode()))
    kernels = {each.op.name: each for each in compiled_schedule(read_program(module).entry).kernels}
    return found.assign(op=[kernels[f"k{number}"] for number in found.index])


def workload_of(name: str, chosen: Any, seconds: float | None = None) -> Workload:
    """Of rows of one card. Each runs for a second in all, so that they weigh the same."""
    runs = [1] * len(chosen) if seconds else 1e6 / chosen.us
    times = dict(zip(chosen.op, map(KernelTime, runs, chosen.us / 1e6), strict=True))
    return workloads_of([Profile(name, f"{chosen.device.iloc[0]}:8", seconds, times)])[0]


@cache
def tables() -> dict[tuple[str, str, int], list[Workload]]:
    """By table, card and fold. The first workload has most of the rows."""
    found = {}
    for table in TABLES:
        for (card, fold), own in rows(table).groupby(["device", "fold"]):
            alone, name = own[::_ALONE], f"{table} {card} {fold}"
            found[table, card, fold] = [
                workload_of(name, own.drop(alone.index)),
                *(workload_of(f"{name} {n}", own.loc[[n]], own.us[n] / 1e6) for n in alone.index),
            ]
    return found


@cache
def recorded() -> list[Workload]:
    """The two real steps, with their whole times."""
    found = {name: load_profiles(timings() / f"gpu/{name}.times.csv")[0] for name in PROFILES}
    return workloads_of(
        replace(found[name], device=device, seconds=seconds)
        for name, (device, seconds) in PROFILES.items()
    )


def fusions_of(step: Workload) -> Workload:
    """Its collectives' times are mostly waiting, and its unknown kernels' depend on its data."""
    assert step.profile
    times = {
        kernel: timing
        for kernel, timing in step.profile.timings.items()
        if kernel in step.kinds and not (kernel.is_async or step.works[step.kinds[kernel]].unknown)
    }
    return workloads_of([replace(step.profile, seconds=None, timings=times, schedule=None)])[0]


@cache
def kernels() -> list[Workload]:
    return [*(each for own in tables().values() for each in own), *map(fusions_of, recorded())]
