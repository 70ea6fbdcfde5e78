"""Compares the variants of a script. Each is run as far as its step, and is estimated there."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tpugraphs.base.errors import InputError
from tpugraphs.base.progress import tracked
from tpugraphs.comparing.choices import DEVICE, Choice, choices_of
from tpugraphs.comparing.standing import ESTIMATED, Candidate, estimated, with_totals
from tpugraphs.hardware.hosts import HostSettings
from tpugraphs.hardware.slices import Slice
from tpugraphs.scripts.running import record
from tpugraphs.scripts.script import Script, filled, work_of
from tpugraphs.timing.reports.budget import Budget
from tpugraphs.timing.script import estimate_recorded, with_scripts_memory_fraction
from tpugraphs.timing.time_model import TimeModel, device_model


def script_candidates(
    script: Script,
    options: Mapping[str, Iterable[Any]],
    clusters_by_name: Mapping[str | None, Slice],
    model: TimeModel,
    budget: Budget,
    hosts: HostSettings,
    *,
    progress: bool,
) -> list[Candidate]:
    """Returns an estimated or a failed candidate for each combination of options on each device.

    The scripts run one at a time, since each may load as much data as a real run does.
    """
    choices = choices_of(options, meshes=[])
    has_several_devices = len(clusters_by_name) > 1
    if has_several_devices and DEVICE in options:
        raise InputError("with several devices, an option cannot be called 'device'.")
    variants = [filled(script, choice) for choice in choices]
    for variant in variants:
        budget.calls(work_of(variant))  # This raises early if the job has a size but no work.

    def candidate_of(name: str | None, choice: Choice, variant: Script) -> Candidate:
        cluster = clusters_by_name[name]
        candidate = Candidate(
            {DEVICE: name} | choice if has_several_devices else choice,
            tier=ESTIMATED,
            work=work_of(variant),
            device=str(cluster),
            memory_bytes=cluster.device.memory_bytes,
        )
        try:
            recording = record(variant, cluster)
            if hosts.memory_fraction is None:
                cluster = with_scripts_memory_fraction(cluster, recording)
            step_model = device_model(model, cluster.device)
            estimate = estimate_recorded(variant, recording, cluster, step_model, budget)
        except InputError as error:
            return replace(candidate, failure=str(error))
        candidate = replace(
            estimated(candidate, estimate),
            fits=estimate.fits and estimate.initialisation_fits,
            memory_bytes=estimate.memory_bytes,
            argument_elements=estimate.run.argument_elements,
        )
        return with_totals(candidate, cluster, budget)

    runs = [
        (name, choice, variant)
        for name in clusters_by_name
        for choice, variant in zip(choices, variants, strict=True)
    ]
    return [candidate_of(*run) for run in tracked(runs, "Running the script", progress)]
