"""Estimates the step of a user's script, which is run unchanged as far as that step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tpugraphs.base import quantities
from tpugraphs.base.errors import concerning, warn
from tpugraphs.base.files import StrPath
from tpugraphs.base.text import size
from tpugraphs.compiler.planning import Plan, plan_of
from tpugraphs.compiler.sources import source_of_lowered_module
from tpugraphs.hardware.hosts import (
    MEMORY_VARIABLE,
    Network,
    host_settings,
    may_span_hosts,
)
from tpugraphs.hardware.machine import DeviceLike, named_or_local
from tpugraphs.hardware.slices import Slice
from tpugraphs.scripts.messages import RecordedProgram, Recording
from tpugraphs.scripts.running import record
from tpugraphs.scripts.script import DEFAULT_TIMEOUT_SECONDS, Script, name_of, work_of
from tpugraphs.timing.costs.stated import Cost, state_costs, state_loops
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.reports.budget import Budget, budget_of, job_units_of
from tpugraphs.timing.reports.script_answer import Part, ScriptEstimate, ScriptRun, added_up
from tpugraphs.timing.time_model import TimeModel, as_time_model, device_model, warn_if_uncalibrated


def estimate_script(
    path: StrPath,
    args: Sequence[str] = (),
    *,
    device: DeviceLike | None = None,
    slices: int = 1,
    module: bool = False,
    step: str | Sequence[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    unguarded: bool = False,
    model: TimeModel | StrPath | None = None,
    costs: Mapping[str, Cost] | None = None,
    loops: Mapping[str, float] | None = None,
    work: float | str | None = None,
    tokens: float | None = None,
    prices: Mapping[str, float] | None = None,
    memory_fraction: float | None = None,
    network: Network | None = None,
) -> ScriptEstimate:
    """Predicts the time and the memory of one step of a training script, as the script stands.

    The script runs in another process, where JAX shows it the devices that you name. Its large
    arrays hold made-up zeros and take no memory, and it is stopped at its step. It can change no
    file and reach no service, and what it prints goes to the standard error.
    [Estimating a script](scripts.md) has the details.

    Args:
        path: the script's file.
        args: the script's own command line, as a list.
        device: what to estimate for, as for `estimate`. The script finds all devices of the slice.
        slices: how many copies of that slice the script finds.
        module: whether `path` is a module's name, to be run as `python -m` would.
        step: the name of the jitted function that is the step, or the names of several that make up
            one step together. By default it is the first program that takes a gradient, with all
            that leads from there to new weights. Without a gradient it is the program that repeats.
        timeout: the seconds that the script may take to reach its step.
        unguarded: whether to run the script even on a system that cannot stop native code from
            writing files.
        model: as for `estimate`.
        costs: as for `estimate`.
        loops: as for `estimate`.
        work: how much one step gets done, in a unit such as tokens.
        tokens: as for `estimate`.
        prices: as for `estimate`.
        memory_fraction: as for `estimate`. The default is what the script itself asks for.
        network: as for `estimate`.

    Returns:
        A `ScriptEstimate`, which is an `Estimate` of one step that also says what the script did.

    Raises:
        InputError: if the script raises, reaches no step in time, or cannot be guarded.

    Examples:
        >>> import tpugraphs as tg
        >>> estimate = tg.estimate_script(  # doctest: +SKIP
        ...     "examples/train_gpt.py", ["--batch", "256"], device="tpu-v6e:2x4"
        ... )
        >>> estimate.fits, estimate.run.calls  # doctest: +SKIP
        (True, {'train_step': 1})
    """
    script = Script(
        path, args, module=module, step=step, work=work, timeout=timeout, unguarded=unguarded
    )
    cluster = named_or_local(device, slices)
    cluster = host_settings(memory_fraction, network, [cluster]).applied_to(cluster)
    time_model = as_time_model(model)
    budget = budget_of(tokens, prices, [cluster])
    budget.calls(work_of(script))  # This raises early if the job has a size but no work.
    with concerning(path):
        recording = record(script, cluster)
        if memory_fraction is None:
            cluster = with_scripts_memory_fraction(cluster, recording)
        step_model = device_model(time_model, cluster.device)
        result = estimate_recorded(
            script, recording, cluster, step_model, budget, costs=costs, loops=loops
        )
    warn_if_uncalibrated(time_model, cluster.device)
    return result


def estimate_recorded(
    script: Script,
    recording: Recording,
    cluster: Slice,
    step_model: DeviceModel,
    budget: Budget,
    *,
    costs: Mapping[str, Cost] | None = None,
    loops: Mapping[str, float] | None = None,
) -> ScriptEstimate:
    """Returns the estimate of the step that was recorded when a script ran on this cluster."""
    units = job_units_of(None, work_of(script), budget)
    stated_costs = dict(costs or {})
    stated_loops = dict(loops or {})
    cluster = cluster.assuming(step_model.assumptions)
    plans = [_plan(program, cluster) for program in recording.programs]
    state_costs([plan.schedule for plan in plans], stated_costs)
    state_loops([plan.schedule for plan in plans], stated_loops)
    parts = [
        Part(program.name, program.calls, estimate_plan(plan, step_model, units))
        for program, plan in zip(recording.programs, plans, strict=True)
    ]

    run = ScriptRun(
        arguments=list(script.args),
        calls=_calls_by_name(recording),
        argument_elements=recording.argument_elements,
        batch=recording.batch,
        is_on_several_hosts=may_span_hosts(cluster),
        initialisation_bytes=recording.initialisation_bytes,
        warnings=list(_warnings(script, recording, cluster)),
    )
    for warning in run.warnings:
        warn(warning)
    result = added_up(name_of(script), parts, run)
    scenario = replace(
        result.scenario,
        target=str(script.path),
        stated_costs=stated_costs,
        stated_loops=stated_loops,
    )
    return replace(result, scenario=scenario)


def with_scripts_memory_fraction(cluster: Slice, recording: Recording) -> Slice:
    """Returns the cluster with the share of a GPU's memory that a script has asked JAX for."""
    if cluster.device.platform != "gpu" or not recording.memory_fraction:
        return cluster
    fraction = quantities.fraction(MEMORY_VARIABLE, recording.memory_fraction)
    return host_settings(fraction, None, [cluster]).applied_to(cluster)


def _plan(program: RecordedProgram, cluster: Slice) -> Plan:
    if 1 < program.devices < cluster.size:  # The script leaves some of the devices idle.
        warn(f"{program.name} uses {program.devices:,} of the {cluster.size:,} devices.")
        cluster = Slice(cluster.device)
    source = source_of_lowered_module(program.module, program.header, program.devices, cluster)
    # Frameworks name many axes of size 1, and one of those may come before the one across slices.
    axes = zip(source.axis_names, source.mesh, strict=True)
    source = source.on_mesh({name: length for name, length in axes if length > 1})
    return plan_of(source, cluster, kept_bytes=program.kept_bytes)


def _calls_by_name(recording: Recording) -> dict[str, int]:
    calls: dict[str, int] = {}
    for program in recording.programs:
        calls[program.name] = calls.get(program.name, 0) + program.calls
    return calls


def _warnings(script: Script, recording: Recording, cluster: Slice) -> Iterator[str]:
    """Yields a few sentences on each reason for which a real run may differ, or may fail."""
    if recording.initialisation_bytes > cluster.device.memory_bytes:
        yield (
            f"Initialisation would not fit: it puts {size(recording.initialisation_bytes)} on one "
            f"device, which has {size(cluster.device.memory_bytes)}. Make the arrays sharded from "
            "the start, in a `jax.jit` with `out_shardings`."
        )
    if recording.per_host_use and may_span_hosts(cluster):
        batch = f" of {recording.batch}" if recording.batch else ""
        yield (
            f"The script uses {recording.per_host_use}, and one process stood for all hosts. Check "
            f"that the batch{batch} is your global batch. If the script loads that much on each "
            "host, give it the global batch here."
        )
    if not recording.has_gradient and not script.step:
        yield (
            f"No program took a gradient, so the step is {recording.programs[0].name}, which "
            "repeats. To choose another, give --step NAME (in Python, step=)."
        )
    yield from recording.made_up_reads
