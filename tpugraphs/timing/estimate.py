"""From a program to its estimate."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpugraphs.base.errors import concerning, first_few, warn
from tpugraphs.base.files import StrPath
from tpugraphs.base.text import duration
from tpugraphs.compiler import dumps
from tpugraphs.compiler.planning import Plan, plan_of, without_garbage_collection
from tpugraphs.compiler.sources import source_of
from tpugraphs.data.finding import existing
from tpugraphs.data.profile_forms import refuse_profiles
from tpugraphs.hardware.hosts import Network, host_settings, network_of
from tpugraphs.hardware.machine import DeviceLike, named_or_local
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.summary import Summary, summary_of
from tpugraphs.timing.costs.counting import WorkCache
from tpugraphs.timing.costs.stated import Cost, state_costs, state_loops
from tpugraphs.timing.costs.work import UNKNOWN_COUNT
from tpugraphs.timing.model.device_model import DeviceModel, Prediction
from tpugraphs.timing.model.workload import Workload, workload_of
from tpugraphs.timing.reports.answer import Estimate
from tpugraphs.timing.reports.budget import NO_UNITS, Units, budget_of, units_of
from tpugraphs.timing.reports.diagnosis.evidence import Evidence
from tpugraphs.timing.reports.kernel_rows import BOUNDS, kernel_rows
from tpugraphs.timing.reports.scenario import Scenario
from tpugraphs.timing.time_model import TimeModel, as_time_model, device_model, warn_if_uncalibrated
from tpugraphs.xla.kernels import Kernel


def estimate(
    fn: Any,
    *args: Any,
    device: DeviceLike | None = None,
    slices: int = 1,
    model: TimeModel | StrPath | None = None,
    costs: Mapping[str, Cost] | None = None,
    loops: Mapping[str, float] | None = None,
    work: float | None = None,
    tokens: float | None = None,
    prices: Mapping[str, float] | None = None,
    memory_fraction: float | None = None,
    network: Network | None = None,
) -> Estimate:
    """Predicts the time and memory of one call, without running it.

    Args:
        fn: a JAX function, jitted or not; a lowered or compiled program; or the path of an HLO or
            StableHLO file, or of a dump folder.
        args: a function's arguments. A `jax.ShapeDtypeStruct` needs no memory, and its sharding
            may be over a `simulated_mesh`.
        device: as in "tpu-v5e", "tpu-v5e:4x4", "v5e-16" or "gpu-h100:64"; a TOML file that
            describes it; or a `jax.Device`. By default, this machine's.
        slices: how many of that slice. The mesh's first axis spans them.
        model: a `TimeModel` or its folder. By default, the pretrained one.
        costs: the seconds of one run of a kernel, or a custom call's `flops`, `transcendentals` and
            `bytes_accessed`. Each goes by a name or a "file.py:line" that `unknown` or `kernels`
            gives, by its Pallas function, or by the `jax.named_scope` right around it.
        loops: how often each loop runs, named likewise.
        work: of one call, such as its tokens. A `Transformer`'s function states its own.
        tokens: the work of the whole job, for `days` and `cost`.
        prices: the dollars of a chip-hour, by device, as in `{"tpu-v6e": 2.5}`. With a count or a
            topology, as in `{"gpu-h100:8": 24}`, they are those of all its chips together.
        memory_fraction: the share of a GPU's memory that JAX takes, if you have changed it from
            0.75 with `XLA_PYTHON_CLIENT_MEM_FRACTION`.
        network: the bytes a second that each chip can send to other hosts of GPUs, or to other
            slices of TPUs.
    """
    cluster = named_or_local(device, slices)
    cluster = host_settings(memory_fraction, network, [cluster]).applied_to(cluster)
    model = as_time_model(model)
    cluster = cluster.assuming(device_model(model, cluster.device).assumptions)
    units = units_of(fn, work, budget_of(tokens, prices, [cluster]))

    def of(program: Any) -> Estimate:
        source = source_of(program, args, cluster)
        with concerning(program if isinstance(program, Path) else "the program"):
            plan = plan_of(source, cluster)
            state_costs(plan.schedule, costs or {})
            state_loops(plan.schedule, loops or {})
            return estimate_plan(plan, device_model(model, cluster.device), units)

    found = _of_path(existing(fn), cluster, of) if isinstance(fn, str | Path) else of(fn)
    warn_if_uncalibrated(model, cluster.device)
    scenario = replace(
        found.scenario, stated_costs=dict(costs or {}), stated_loops=dict(loops or {})
    )
    if summary := summary_of(fn):
        scenario = _with_language_model(scenario, summary, cluster)
    return replace(found, scenario=scenario)


def _with_language_model(scenario: Scenario, summary: Summary, cluster: Slice) -> Scenario:
    length = summary.padded_length(cluster.device.platform)
    padded_length = length if length > summary.options["length"] else None
    return replace(
        scenario, options=summary.options, sizes=summary.sizes, padded_length=padded_length
    )


def _of_path(path: Path, cluster: Slice, of: Callable[[Path], Estimate]) -> Estimate:
    """Of a folder's programs, the one with most FLOPs in matmuls, or else the slowest."""
    with concerning(path):
        if not path.is_dir():
            refuse_profiles(path)
        programs = dumps.programs_in(path) if path.is_dir() else [[path]]
        files = [dumps.best_stage(stages, cluster) for stages in dumps.likeliest(programs)]
    found = {file: of(file) for file in files}
    chosen, *others = sorted(files, key=lambda file: _size(found[file]), reverse=True)
    if len(programs) > 1:
        listed = [f"{file.name}, at {duration(found[file].seconds)}" for file in others]
        warn(
            f"{path} holds {len(programs):,} programs, of which {found[chosen].name[:80]} does the "
            "most work, and is estimated. For another, give its file"
            + (f": {first_few(listed)}." if listed else ".")
        )
    return found[chosen]


def _size(found: Estimate) -> tuple[float, float]:
    return sum(kernel.flops * kernel.count for kernel in found.kernels), found.seconds


@without_garbage_collection()
def estimate_plan(plan: Plan, model: DeviceModel, units: Units = NO_UNITS) -> Estimate:
    plan = plan._replace(cluster=plan.cluster.assuming(model.assumptions))
    workload = workload_of(plan.schedule, WorkCache(plan.cluster))
    found = model.predict(workload)
    kernels = kernel_rows(workload, model.roofline, found)
    split = dict.fromkeys(BOUNDS, 0.0) | {"overhead": found.overhead}
    for kernel in kernels:
        split[kernel.bound] += kernel.total_seconds
    return Estimate(
        plan.name,
        plan.cluster.name,
        plan.route,
        model.programs > 0,
        found.total,
        found.interval,
        int(plan.peak_bytes),
        plan.cluster.device.memory_bytes,
        split,
        kernels,
        _unknown(workload, found),
        plan.cluster.slices,
        sum(each.seconds * each.count for each in kernels if each.bound == "network"),
        _scenario(plan, model, units),
        Evidence(plan, workload, model, found),
        units,
    )


def _scenario(plan: Plan, model: DeviceModel, units: Units) -> Scenario:
    device = plan.cluster.device
    fraction = round(device.memory_bytes / device.total_memory_bytes, 4)
    return Scenario(
        target=plan.name,
        mesh=plan.mesh,
        tokens=units.budget.tokens,
        prices={name: price for name, price in units.budget.prices.items() if name == device.name},
        memory_fraction=fraction if device.platform == "gpu" else None,
        network_bandwidth=network_of(plan.cluster),
        time_model=model.checksum[:12],
    )


def _unknown(workload: Workload, found: Prediction) -> list[dict[str, str | None]]:
    """Also in the branches that seem faster, since they may not be."""
    causes: dict[object, tuple[Kernel, str]] = {}
    for kernel, kind in workload.kinds.items():
        work = workload.works[kind]
        if work.unknown and workload.runs[kind] and not found.is_recalled[kind]:
            causes.setdefault((kernel.source or work, work.unknown), (kernel, work.unknown))
    loops = [(loop, UNKNOWN_COUNT) for loop in found.timeline.unknown_loops]
    return [
        {"name": kernel.op.name, "source": kernel.source, "cause": cause}
        for kernel, cause in [*causes.values(), *loops]
    ]
