"""Calibrates a time model to this machine: profiles programs for a while, then fits to them.

The programs are generated ones, and any that the user names, which are called targets. The folder
gets `calibration.json` first, then the measurements in `profiles/`, and last the model. The state
is saved after each piece of work, so that a calibration that was interrupted can go on.
"""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from pydantic import BaseModel

from tpugraphs.base import formats
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import locked, make_folder
from tpugraphs.base.progress import progress_bar
from tpugraphs.data.profile_forms import TIMES_SUFFIX
from tpugraphs.data.profiles.loading import load_profiles
from tpugraphs.data.profiles.timed_modules import timed_module, write_timed_module
from tpugraphs.gnn.storage import TIME, require_unclaimed
from tpugraphs.hardware.machine import describe_device, local_slice
from tpugraphs.measuring.profiling import measured
from tpugraphs.measuring.runnable import Runnable, runnable
from tpugraphs.programs.families import FAMILIES, generated
from tpugraphs.timing.learning import fitting, storage
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.learning.training import Training, fitted
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.model.workload import Workload
from tpugraphs.timing.reports.evaluation import compared, summary

_STATE_FILE = "calibration.json"
_PROFILES_FOLDER = "profiles"
_TARGET_PREFIX = "own-"  # The name of a target's profile begins with this.

_PROFILING_SHARE = 0.8  # The rest of the user's minutes are for the fit.
# The programs of a batch take turns to run, so that a slow spell of the machine hits all alike.
_MOST_PROGRAMS_IN_A_BATCH = 90
_FEWEST_PROGRAMS_TO_SPLIT = 2  # Even a short calibration leaves programs out, to report its error.

Report = dict[str, Any]  # This is JSON, which `calibration.json` stores and the command prints.

_log = logging.getLogger(__name__)


class _State(BaseModel):
    """The contents of `calibration.json`.

    Attributes:
        machine: a description of the device that is calibrated.
        seed: fixes the generated programs and the training.
        seconds: the time spent on profiling so far.
        generated: the number of generated programs that have been profiled.
        report: the result of the fit, or None if the present profiles have not been fitted.
        targets: the checksum of each target that has been profiled, by name.
    """

    machine: str
    seed: int
    seconds: float = 0
    generated: int = 0
    report: Report | None = None
    targets: dict[str, str] = {}

    def save(self, out: Path) -> None:
        """Writes the state into the calibration's folder."""
        formats.CALIBRATION.write(out / _STATE_FILE, self.model_dump())


def calibrate(
    out: Path, targets: Sequence[Runnable], minutes: float, seed: int, *, overwrite: bool
) -> Report:
    """Profiles and fits. It goes on from what `out` holds, and repeats no finished work.

    Args:
        out: the folder for the state, the profiles and the model.
        targets: the user's programs, which are profiled before any generated one.
        minutes: about how long the calibration may take, counting earlier runs in this folder.
        seed: fixes the generated programs and the training.
        overwrite: whether to start again, in place of going on.

    Returns:
        The report of the fit, with a description of the machine.
    """
    with locked(out):
        state = _load_or_start(out, seed, overwrite=overwrite)
        make_folder(out / _PROFILES_FOLDER)

        started = time.monotonic()
        for target in targets:
            _profile_target(out, state, target)
        state.seconds += time.monotonic() - started
        _profile_generated(out, state, budget_seconds=minutes * 60 * _PROFILING_SHARE)

        report = state.report or {}
        is_fitted = report.get("device") == local_slice().device.name and (out / TIME.file).exists()
        if not is_fitted:
            report = _fit(out, seed)
            state.report = report
            state.save(out)
    return {"machine": state.machine, **report}


def _load_or_start(out: Path, seed: int, *, overwrite: bool) -> _State:
    """Returns the state of the calibration that is in the folder, or else starts a new one."""
    machine = describe_device(jax.devices()[0])
    has_state = (out / _STATE_FILE).exists()
    if has_state and not overwrite:
        return _load_state(out, machine, seed)

    require_unclaimed(out, overwrite=overwrite)
    if has_state:
        _delete_profiles(out / _PROFILES_FOLDER)
    elif any(out.glob(f"{_PROFILES_FOLDER}/*")):
        raise InputError(f"{out}: holds profiles that are not a calibration's. Choose another.")
    state = _State(machine=machine, seed=seed)
    state.save(out)
    return state


def _load_state(out: Path, machine: str, seed: int) -> _State:
    """Returns the folder's state. Raises an `InputError` if it is of another machine or seed."""
    state = formats.CALIBRATION.read(out / _STATE_FILE, _State, "Start again with --overwrite.")
    if state.machine != machine or state.seed != seed:
        raise InputError(
            f"{out}: was calibrated with seed {state.seed} on {state.machine}, and "
            f"this is seed {seed} on {machine}. Choose another folder, or add --overwrite."
        )
    _log.info("Going on from %d generated programs.", state.generated)
    return state


def _delete_profiles(folder: Path) -> None:
    """Deletes the times and modules that a calibration writes, and leaves any other file."""
    for path in [*folder.glob(f"*{TIMES_SUFFIX}"), *folder.glob("*.hlo.pb")]:
        path.unlink()


def _profile_target(out: Path, state: _State, target: Runnable) -> None:
    """Profiles one of the user's programs, unless it has a profile and is unchanged since."""
    times_file = out / _PROFILES_FOLDER / f"{_TARGET_PREFIX}{target.name}{TIMES_SUFFIX}"
    checksum = target.checksum()
    if times_file.exists() and state.targets.get(target.name) == checksum:
        return
    state.report = None
    state.save(out)
    # The old times go first, or a killed process could leave them beside the new module.
    times_file.unlink(missing_ok=True)
    _profile([target], out / _PROFILES_FOLDER, _TARGET_PREFIX)
    state.targets[target.name] = checksum
    state.save(out)


def _profile_generated(out: Path, state: _State, budget_seconds: float) -> None:
    """Profiles batches of generated programs, until another batch would overrun the budget.

    The first batch has one program of each family, and no later batch is smaller than that.
    """
    platform = local_slice().device.platform
    with progress_bar() as bar:
        bar_id = bar.add_task("Profiling (seconds)", total=round(budget_seconds))
        while True:
            bar.update(bar_id, completed=round(state.seconds))
            batch_size = _next_batch_size(state, budget_seconds)
            if batch_size < len(FAMILIES):
                return

            started = time.monotonic()
            numbers = range(state.generated, state.generated + batch_size)
            programs = [runnable(*generated(number, state.seed, platform)) for number in numbers]
            _profile(programs, out / _PROFILES_FOLDER)
            state.seconds += time.monotonic() - started
            state.generated += batch_size
            state.report = None
            state.save(out)
            if bar.disable:
                _log.info(f"Profiled {state.generated} programs in {state.seconds:.0f} s.")


def _next_batch_size(state: _State, budget_seconds: float) -> int:
    """Returns how many programs to profile next, from the pace so far and the time that is left.

    The first batch is profiled however small the budget is.
    """
    affordable: float = len(FAMILIES)
    if state.generated:
        affordable = state.generated * (budget_seconds / state.seconds - 1)
    return int(min(affordable, _MOST_PROGRAMS_IN_A_BATCH))


def _profile(programs: Sequence[Runnable], folder: Path, prefix: str = "") -> None:
    """Runs the programs under the profiler, and writes the module and the times of each."""
    for module, profile in measured(programs):
        write_timed_module(folder / f"{prefix}{profile.name}", timed_module(module, profile))


def _fit(out: Path, seed: int) -> Report:
    """Fits a model to the folder's profiles, writes it there, and returns the report.

    The model learns from the generated programs first, and is judged on the targets before it has
    seen them. Only then does it learn the targets too.
    """
    device = local_slice().device.name
    workloads = workloads_of(load_profiles(out / _PROFILES_FOLDER, progress=True), device)
    targets = [workload for workload in workloads if workload.name.startswith(_TARGET_PREFIX)]
    others = [workload for workload in workloads if not workload.name.startswith(_TARGET_PREFIX)]
    _log.info("Fitting to %d programs.", len(workloads))

    training = Training(seed=seed, progress=True)
    kept, left_out = fitting.split(others, fewest=_FEWEST_PROGRAMS_TO_SPLIT)
    _, fits = fitting.from_scratch({device: (kept, left_out)})
    model = training.run(fits)[device]

    profiles = [workload.profile for workload in workloads if workload.profile]
    report = {
        "device": device,
        "programs": len(workloads),
        "kernels": sum(len(profile.timings) for profile in profiles),
        "left_out": _left_out_report(model, left_out),
        "targets": [_target_report(model, target) for target in targets],
    }
    storage.write(out, fitted(targets, training, {device: model}), overwrite=True)
    return report


def _left_out_report(model: DeviceModel, left_out: Sequence[Workload]) -> Report:
    """Returns a summary of the model's errors on the programs that it has not learned from."""
    report = summary([compared(model, workload) for workload in left_out])
    # These very programs set the interval, so how many of them it covers says nothing.
    del report["programs"]["coverage"]
    return report


def _target_report(model: DeviceModel, target: Workload) -> Report:
    """Returns a target's predicted and measured times as a whole, without those of its kernels."""
    report: Report = dict(compared(model, target))
    report["name"] = target.name.removeprefix(_TARGET_PREFIX)
    del report["kernels"]
    return report
