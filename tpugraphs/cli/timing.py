"""The commands for absolute times: `estimate` and `calibrate`."""

import os
import sys
from pathlib import Path
from typing import Any

from typer import Exit

from tpugraphs.base import quantities
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import require_replaceable
from tpugraphs.base.text import printable
from tpugraphs.cli import options, output
from tpugraphs.cli.options import argument, flag, option
from tpugraphs.cli.output import print_json, print_text
from tpugraphs.cli.profiles import print_errors, print_programs
from tpugraphs.cli.targets import Conditions, Target, estimate_target
from tpugraphs.cli.timing_flags import Costs, Gate, Hosts, Reporting, Scripting

_MOST_CALIBRATION_MINUTES = 24 * 60


def estimate(
    *,
    target: str | None = argument(
        "TARGET",
        "Name a training script, as in train.py, or else a program. "
        f"{options.TARGET_HELP} {options.TRANSFORMER_HELP} An HLO or StableHLO file, or a folder "
        "that XLA dumped to, works too.",
        None,
    ),
    device: str | None = options.SLICE,
    slices: int = options.SLICES,
    scripting: Scripting,
    timeout: float | None = option(
        "SECONDS", "Give up on a script that takes longer to reach its step. The default is 300."
    ),
    mesh: str | None = option(
        "AXIS=N,...",
        "Shard over a mesh with these axes, as in data=8,model=2. The target is called with it as "
        "mesh=, and its axes are of JAX's type Auto. By default, a built-in language model "
        "trains with FSDP, and serves with tensor parallelism.",
    ),
    option: list[str] | None = option(
        "NAME=VALUE",
        "Call the target with this keyword, as in batch=64. For a script, the value fills each "
        "{NAME} in its arguments. The flag may be repeated.",
    ),
    cost: list[str] | None = option(
        "NAME=SECONDS",
        "State how long one run of a kernel takes, such as one that the estimate lists as unknown. "
        "The flag may be repeated.",
    ),
    loop: list[str] | None = option(
        "NAME=N",
        "State how many times a loop runs, if the program does not say. The flag may be repeated.",
    ),
    model: str | None = options.TIME_MODEL,
    measured: str | None = option(
        "SECONDS", "State how long a call really took, to correct the model. It needs --save-model."
    ),
    save_model: Path | None = options.SAVE_CORRECTED_MODEL,
    args: str | None = options.ARGS,
    costs: Costs,
    hosts: Hosts,
    by: list[str] | None = option(
        "KEY,...", "List the time by phase, module or line, or several of them, and not by kernel."
    ),
    top: int = option("N", "List this many rows in the table of times.", 10, min=0),
    gate: Gate,
    plot: Path | None = option(
        "FILE", "Draw where the time and the memory go, in a .png, .svg or .pdf file."
    ),
    trace: Path | None = option(
        "FILE", "Write the predicted timeline to a .json or .json.gz file, which Perfetto opens."
    ),
    reporting: Reporting,
    overwrite: bool = flag("Replace what is already at --save-model, --plot, --trace or --report."),
    as_json: bool = options.JSON,
) -> None:
    """Predict a program's time and memory, without running it.

    A script runs only as far as its step, on made-up arrays, and can change none of your files.
    The answer says how long one call takes, whether it fits in memory, which kernels take the
    time, and what could be changed.
    """
    from tpugraphs.gnn.storage import require_unclaimed
    from tpugraphs.hardware.slices import slice_named

    # Tracing a large program is slow, so every flag is checked first.
    if device:
        slice_named(device).replicated(slices)
    breakdown_keys = _breakdown_keys(by)
    if (measured is None) != (save_model is None):
        raise InputError("--measured SECONDS and --save-model DIR go together.")
    measured_seconds = None if measured is None else quantities.seconds("--measured", measured)
    if save_model:
        require_unclaimed(save_model, overwrite=overwrite)
    script = scripting.script(target, timeout)
    target = str(script.path if script else target)
    _check_output_files(target, plot, trace, overwrite)
    reporting.prepare(overwrite)
    program = Target(
        text=target,
        script=script,
        arguments_name=args,
        mesh_axes=None if mesh is None else options.mesh_axes(mesh, sized=True),
        options=options.single_values("--option", option),
    )
    conditions = Conditions(
        device=device,
        slices=slices,
        model=options.time_model(model),
        costs=options.named_quantities("--cost", cost, quantities.seconds),
        loops=options.named_quantities("--loop", loop, quantities.count),
        **costs.keywords(),
        **hosts.keywords(),
    )

    prediction = estimate_target(program, conditions)

    if save_model and measured_seconds is not None:
        corrected = conditions.model.update(prediction.measured(measured_seconds))
        corrected.save(save_model, overwrite=overwrite)
        output.notice(f"Saved {save_model}. Give it as --model to other estimates.")
    if plot:
        output.save_picture(prediction.plot(), plot, overwrite)
    if trace:
        prediction.save_trace(trace, overwrite=overwrite)
        output.notice(f"Saved {trace}, which https://ui.perfetto.dev opens.")
    report = prediction.report(by=breakdown_keys, top=top)
    reporting.save(report, overwrite)
    faults = gate.faults(prediction)
    if as_json:
        print_json(prediction.as_json())
    else:
        output.print_sections([report.answer, *report.details])
    _exit_on(faults)


def _breakdown_keys(by: list[str] | None) -> list[str]:
    """Reads `--by`, whose keys may be parted by commas or given in several flags."""
    from tpugraphs.timing.reports.diagnosis.blame import require_breakdown_keys

    keys = [key.strip() for listed in by or () for key in listed.split(",")]
    if keys:
        require_breakdown_keys(keys)
    return keys


def _check_output_files(
    target: str, plot: Path | None, trace: Path | None, overwrite: bool
) -> None:
    for path in (plot, trace):
        if path and os.path.realpath(path) == os.path.realpath(Path(target).expanduser()):
            raise InputError(f"{path}: is the target itself. Name another file to write.")
    output.prepare_picture(plot, overwrite)
    if trace:
        if not trace.name.endswith((".json", ".json.gz")):
            raise InputError(f"--trace {trace}: name a file that ends in .json or .json.gz.")
        require_replaceable(trace, overwrite=overwrite)


def _exit_on(faults: list[str]) -> None:
    """Prints the gate's faults after the results, and exits with 1 if there are any."""
    sys.stdout.flush()
    for fault in faults:
        output.notice(fault)
    if faults:
        raise Exit(1)


def calibrate(
    out: Path = option("DIR", "Write the time model and its profiles to this folder.", ...),
    targets: list[str] | None = argument(
        "[TARGET]...", f"Measure and learn these programs too. {options.TARGET_HELP}", None
    ),
    args: str | None = options.ARGS,
    minutes: float = option(
        "M", "Take about this many minutes, counting those of earlier runs in --out.", 10
    ),
    seed: int = options.SEED,
    overwrite: bool = options.OVERWRITE,
    as_json: bool = options.JSON,
) -> None:
    """Fit a time model to this machine.

    It runs and profiles many small programs here, and reports its error on some that it left out.
    Give the folder as --model to estimate and compare. If it is interrupted, the same command
    resumes.
    """
    if not 0 < minutes <= _MOST_CALIBRATION_MINUTES or seed < 0:
        raise InputError("give --minutes above 0 and up to 1,440, and a --seed from 0 up.")
    from tpugraphs.measuring.runnable import runnable
    from tpugraphs.programs.targets import load_target, running_users_code, target_names
    from tpugraphs.timing.learning import calibration

    users_programs = []
    for target, name in target_names(targets or ()).items():
        with running_users_code(target):
            users_programs.append(runnable(name, *load_target(target, args)))
    report = calibration.calibrate(out, users_programs, minutes, seed, overwrite=overwrite)
    if as_json:
        print_json({"model": str(out), **report})
    else:
        _print_calibration(report, out)


def _print_calibration(report: dict[str, Any], out: Path) -> None:
    print(f"Profiled {report['programs']:,} programs, with {report['kernels']:,} kernels.")
    print_text(f"Measured on {report['machine']}.", "")
    print_errors(report["left_out"], "left out")
    if report["targets"]:
        print("\nYour programs, before the model learned them:\n")
        print_programs(report["targets"])
    print(f"\nUse it with: tpugraphs estimate TARGET --model {printable(str(out))}")
