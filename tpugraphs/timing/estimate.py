"""Estimates a program's time and memory.

The program is first divided into kernels, either by a compiler or by our prediction of what the
compiler would do. The result is a `Plan`. A time model then predicts the seconds of its kernels.
"""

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
from tpugraphs.timing.reports.budget import NO_JOB_UNITS, JobUnits, budget_of, job_units_of
from tpugraphs.timing.reports.diagnosis.evidence import Evidence
from tpugraphs.timing.reports.kernel_rows import BOUNDS, KernelEstimate, kernel_rows
from tpugraphs.timing.reports.scenario import Scenario
from tpugraphs.timing.time_model import TimeModel, as_time_model, device_model, warn_if_uncalibrated
from tpugraphs.xla.kernels import Kernel

_CHECKSUM_CHARACTERS = 12  # A scenario shows this much of its time model's checksum.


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
    """Predicts the time and the memory of one call of a JAX program, without running it.

    You do not need the device. The program is traced on this machine and divided into the kernels
    that the device would run, and a model that has learned from measurements times each of them.

    Args:
        fn: the program. It may be a JAX function, jitted or not; a traced, lowered or compiled
            program; or the path of an HLO or StableHLO file, or of a folder from `--xla_dump_to`.
            Of several programs in a folder, the one that does the most work is estimated.
        *args: the function's arguments. A `jax.ShapeDtypeStruct` can stand for an array, and needs
            no memory. To estimate for several devices, shard it over a `simulated_mesh`.
        device: what to estimate for. It may be a name such as "tpu-v5e", "tpu-v5e:4x4", "v5e-16" or
            "gpu-h100:64", the path of a TOML file that describes a device, or a `jax.Device`. The
            default is this machine's device.
        slices: how many slices run the program together. `device` describes one of them. The first
            axis of the program's mesh spans them.
        model: the `TimeModel` to predict with, or its folder. The default is the pretrained one.
        costs: the costs of kernels that you know better than the model does, by name. A cost is
            either the seconds of one run or, for a custom call, a dict with any of `flops`,
            `transcendentals` and `bytes_accessed`. A key may be the name or the "file.py:line" that
            an earlier result lists for the kernel in `unknown` or `kernels`. It may also be the
            name of the kernel's Pallas function, or of the innermost `jax.named_scope` around it.
        loops: how many rounds a loop runs, where the program does not say. Loops are named in the
            same way as kernels.
        work: how much one call gets done, in a unit such as tokens. It gives the result its
            `work_per_second`. A function that a `Transformer` has built already knows its tokens,
            and does not need this.
        tokens: how much the whole job has to get done, in the unit of `work`, even if that is not
            tokens. It gives the result its `days`, and makes its `cost` that of the whole job.
        prices: the dollars that a chip costs for an hour, by device, as in `{"tpu-v6e": 2.5}`. With
            a count or a topology, as in `{"gpu-h100:8": 24}`, the price is that of all those chips
            together.
        memory_fraction: the share of a GPU's memory that JAX takes, if you have changed it from
            0.75 with `XLA_PYTHON_CLIENT_MEM_FRACTION`.
        network: the bytes a second that each chip can send to other hosts of GPUs, or to other
            slices of TPUs.

    Returns:
        An `Estimate`, with the `seconds` of one call and an `interval` around them, the
        `peak_bytes` of one device and whether the program `fits`, and a row for each of its
        `kernels`. Print it for a summary.

    Raises:
        InputError: if the program, the device or a setting cannot be used.

    Examples:
        Estimate a layer on a TPU v5e, from the shapes of its arguments alone.

        >>> import jax
        >>> import tpugraphs as tg
        >>> def layer(inputs, weights):
        ...     return jax.nn.relu(inputs @ weights)
        >>> matrix = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
        >>> result = tg.estimate(layer, matrix, matrix, device="tpu-v5e")
        >>> print(f"{result.seconds:.2f} s, {result.peak_bytes / 2**20:.0f} MiB")
        0.01 s, 384 MiB
        >>> result.fits
        True
        >>> result.kernels[0].bound  # The matrix unit limits the slowest kernel, and not memory.
        'matrix'

        Ask whether a newer TPU would be faster.

        >>> tg.estimate(layer, matrix, matrix, device="tpu-v6e").seconds < result.seconds
        True
    """
    cluster = named_or_local(device, slices)
    cluster = host_settings(memory_fraction, network, [cluster]).applied_to(cluster)
    time_model = as_time_model(model)
    cluster = cluster.assuming(device_model(time_model, cluster.device).assumptions)
    units = job_units_of(fn, work, budget_of(tokens, prices, [cluster]))
    stated_costs = dict(costs or {})
    stated_loops = dict(loops or {})

    def estimate_program(program: object) -> Estimate:
        source = source_of(program, args, cluster)
        with concerning(program if isinstance(program, Path) else "the program"):
            plan = plan_of(source, cluster)
            state_costs([plan.schedule], stated_costs)
            state_loops([plan.schedule], stated_loops)
            return estimate_plan(plan, device_model(time_model, cluster.device), units)

    if isinstance(fn, str | Path):
        result = _estimate_path(existing(fn), cluster, estimate_program)
    else:
        result = estimate_program(fn)
    warn_if_uncalibrated(time_model, cluster.device)

    scenario = replace(result.scenario, stated_costs=stated_costs, stated_loops=stated_loops)
    summary = summary_of(fn)
    if summary:
        scenario = _with_language_model(scenario, summary, cluster)
    return replace(result, scenario=scenario)


@without_garbage_collection()
def estimate_plan(plan: Plan, model: DeviceModel, units: JobUnits = NO_JOB_UNITS) -> Estimate:
    """Returns the estimate for a program whose kernels have been planned.

    Args:
        plan: the program's kernels, and the slice that they run on.
        model: the time model of that slice's device. The kernels' costs are counted under its
            assumptions.
        units: what `estimate` was told in `work`, `tokens` and `prices`, if anything.
    """
    plan = plan._replace(cluster=plan.cluster.assuming(model.assumptions))
    workload = workload_of(plan.schedule, WorkCache(plan.cluster))
    prediction = model.predict(workload)
    kernels = kernel_rows(workload, model.roofline, prediction)
    has_learned_from_device = model.programs > 0
    network_seconds = sum(
        kernel.seconds * kernel.count for kernel in kernels if kernel.bound == "network"
    )
    return Estimate(
        plan.name,
        plan.cluster.name,
        plan.route,
        has_learned_from_device,
        prediction.total,
        prediction.interval,
        plan.peak_bytes,
        plan.peak_interval,
        plan.cluster.device.memory_bytes,
        _seconds_by_limit(kernels, prediction),
        kernels,
        _unknown_costs(workload, prediction),
        plan.cluster.slices,
        network_seconds,
        _scenario_of(plan, model, units),
        Evidence(plan, workload, model, prediction),
        units,
    )


def _estimate_path(
    path: Path, cluster: Slice, estimate_file: Callable[[Path], Estimate]
) -> Estimate:
    """Returns the estimate of a file, or of the program in a folder that does the most work."""
    with concerning(path):
        if path.is_dir():
            programs = dumps.programs_in(path)
        else:
            refuse_profiles(path)
            programs = [[path]]
        files = [dumps.best_stage(stages, cluster) for stages in dumps.likeliest(programs)]
    estimates = {file: estimate_file(file) for file in files}
    chosen, *others = sorted(files, key=lambda file: _amount_of_work(estimates[file]), reverse=True)
    if len(programs) > 1:
        alternatives = [f"{file.name}, at {duration(estimates[file].seconds)}" for file in others]
        ending = f": {first_few(alternatives)}." if alternatives else "."
        warn(
            f"{path} holds {len(programs):,} programs, of which {estimates[chosen].name[:80]} does "
            f"the most work, and is estimated. For another, give its file{ending}"
        )
    return estimates[chosen]


def _amount_of_work(result: Estimate) -> tuple[float, float]:
    """Returns a key that orders programs by the FLOPs of their matmuls, and then by their time."""
    flops = sum(kernel.flops * kernel.count for kernel in result.kernels)
    return flops, result.seconds


def _seconds_by_limit(kernels: list[KernelEstimate], prediction: Prediction) -> dict[str, float]:
    """Returns the kernels' seconds by the resource that limits them, and the call's overhead."""
    seconds = dict.fromkeys(BOUNDS, 0.0)
    seconds["overhead"] = prediction.overhead
    for kernel in kernels:
        seconds[kernel.bound] += kernel.total_seconds
    return seconds


def _unknown_costs(workload: Workload, prediction: Prediction) -> list[dict[str, str | None]]:
    """Returns the name, the source and the cause for each kernel or loop of unknown cost.

    A conditional is usually timed by its slowest branch, but kernels in the others are listed too.
    A branch with an unknown cost may only seem to be faster. Kernels that share a line of source
    and a cause are listed once.
    """
    distinct_kernels: dict[object, tuple[Kernel, str]] = {}
    for kernel, work_index in workload.rows.items():
        work = workload.works[work_index]
        if work.unknown and workload.runs[work_index] and not prediction.is_recalled[work_index]:
            key = (kernel.source or work, work.unknown)
            distinct_kernels.setdefault(key, (kernel, work.unknown))
    loops = [(loop, UNKNOWN_COUNT) for loop in prediction.timeline.unknown_loops]
    return [
        {"name": kernel.op.name, "source": kernel.source, "cause": cause}
        for kernel, cause in [*distinct_kernels.values(), *loops]
    ]


def _scenario_of(plan: Plan, model: DeviceModel, units: JobUnits) -> Scenario:
    """Returns the settings that an estimate rests on, as far as its plan and units tell them."""
    device = plan.cluster.device
    memory_fraction = round(device.memory_bytes / device.total_memory_bytes, 4)
    return Scenario(
        target=plan.name,
        mesh=plan.mesh,
        tokens=units.budget.tokens,
        prices={name: price for name, price in units.budget.prices.items() if name == device.name},
        memory_fraction=memory_fraction if device.platform == "gpu" else None,
        network_bandwidth=network_of(plan.cluster),
        time_model=model.checksum[:_CHECKSUM_CHARACTERS],
    )


def _with_language_model(scenario: Scenario, summary: Summary, cluster: Slice) -> Scenario:
    """Returns the scenario with the options and the sizes of the `Transformer` that it is for."""
    padded_length = summary.padded_length(cluster.device.platform)
    is_padded = padded_length > summary.options["length"]
    return replace(
        scenario,
        options=summary.options,
        sizes=summary.sizes,
        padded_length=padded_length if is_padded else None,
    )
