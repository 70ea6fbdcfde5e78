"""Teaching a time model this machine: profile programs for a while, then fit to them.

The folder gets `calibration.json`, the measurements in `profiles/`, and last the model.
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
from tpugraphs.timing.reports.evaluation import compared, summary

STATE = "calibration.json"

_PROFILING_SHARE = 0.8  # The rest of the time is for the fit.
_MOST_AT_ONCE = 90  # Their turns alternate, so that a slow spell of the machine hits all alike.
_OWN = "own-"

_log = logging.getLogger(__name__)


class _State(BaseModel):
    machine: str
    seed: int
    seconds: float = 0
    generated: int = 0
    report: dict[str, Any] | None = None
    targets: dict[str, str] = {}  # The checksum of each of the user's programs, by name.

    def save(self, out: Path) -> None:
        formats.CALIBRATION.write(out / STATE, self.model_dump())


def calibrate(
    out: Path, own: Sequence[Runnable], minutes: float, seed: int, *, overwrite: bool
) -> dict[str, Any]:
    """Returns the report. Goes on from what `out` holds, and does no finished work again."""
    with locked(out):
        state = _state(out, seed, overwrite)
        make_folder(out / "profiles")
        started = time.monotonic()
        for program in own:
            _profile_target(out, state, program)
        state.seconds += time.monotonic() - started
        _profile_generated(out, state, minutes * 60 * _PROFILING_SHARE)
        is_fitted = (state.report or {}).get("device") == local_slice().device.name
        if not (is_fitted and (out / TIME.file).exists()):
            state.report = _fit(out, seed)
            state.save(out)
    return {"machine": state.machine, **(state.report or {})}


def _state(out: Path, seed: int, overwrite: bool) -> _State:
    machine, remedy = describe_device(jax.devices()[0]), "Start again with --overwrite."
    if (out / STATE).exists() and not overwrite:
        state = formats.CALIBRATION.read(out / STATE, _State, remedy)
        if (state.machine, state.seed) != (machine, seed):
            raise InputError(
                f"{out}: was calibrated with seed {state.seed} on {state.machine}, and "
                f"this is seed {seed} on {machine}. Choose another folder, or add --overwrite."
            )
        _log.info("Going on from %d generated programs.", state.generated)
        return state
    require_unclaimed(out, overwrite=overwrite)
    if (out / STATE).exists():
        for path in [*out.glob(f"profiles/*{TIMES_SUFFIX}"), *out.glob("profiles/*.hlo.pb")]:
            path.unlink()
    elif any(out.glob("profiles/*")):
        raise InputError(f"{out}: holds profiles that are not a calibration's. Choose another.")
    state = _State(machine=machine, seed=seed)
    state.save(out)
    return state


def _profile_target(out: Path, state: _State, program: Runnable) -> None:
    """Unless it has been, and has not been edited since."""
    times, checksum = out / "profiles" / f"{_OWN}{program.name}{TIMES_SUFFIX}", program.checksum()
    if times.exists() and state.targets.get(program.name) == checksum:
        return
    state.report = None
    state.save(out)
    times.unlink(missing_ok=True)  # Or a kill could leave the old times beside the new module.
    _profile([program], out / "profiles", _OWN)
    state.targets[program.name] = checksum
    state.save(out)


def _profile_generated(out: Path, state: _State, budget: float) -> None:
    """Stops when another batch would overrun the budget, and has at least one of each family."""
    platform = local_slice().device.platform
    with progress_bar() as bar:
        task = bar.add_task("Profiling (seconds)", total=round(budget))
        while True:
            bar.update(task, completed=round(state.seconds))
            first, started = state.generated, time.monotonic()
            affordable = first * (budget / state.seconds - 1) if first else len(FAMILIES)
            if (count := int(min(affordable, _MOST_AT_ONCE))) < len(FAMILIES):
                return
            programs = (generated(n, state.seed, platform) for n in range(first, first + count))
            _profile([runnable(*program) for program in programs], out / "profiles")
            state.seconds += time.monotonic() - started
            state.generated, state.report = first + count, None
            state.save(out)
            if bar.disable:
                _log.info(f"Profiled {state.generated} programs in {state.seconds:.0f} s.")


def _profile(programs: Sequence[Runnable], folder: Path, prefix: str = "") -> None:
    for module, profile in measured(programs):
        write_timed_module(folder / f"{prefix}{profile.name}", timed_module(module, profile))


def _fit(out: Path, seed: int) -> dict[str, Any]:
    """The user's own programs are judged unseen, and then learned."""
    device, training = local_slice().device.name, Training(seed=seed, progress=True)
    workloads = workloads_of(load_profiles(out / "profiles", progress=True), device)
    own = [each for each in workloads if each.name.startswith(_OWN)]
    others = [each for each in workloads if not each.name.startswith(_OWN)]
    _log.info("Fitting to %d programs.", len(workloads))
    kept, left_out = fitting.split(others, fewest=2)
    model = training.run(fitting.from_scratch({device: (kept, left_out)})[1])[device]
    targets = [{**compared(model, each), "name": each.name.removeprefix(_OWN)} for each in own]
    report: dict[str, Any] = {
        "device": device,
        "programs": len(workloads),
        "kernels": sum(len(each.profile.timings) for each in workloads if each.profile),
        "left_out": summary([compared(model, each) for each in left_out]),
        "targets": [{key: row[key] for key in row if key != "kernels"} for row in targets],
    }
    # The interval was set by these very programs, so its coverage of them says nothing.
    del report["left_out"]["programs"]["coverage"]
    storage.write(out, fitted(own, training, {device: model}), overwrite=True)
    return report
