"""Estimates MaxText's own trainer, unchanged, on published runs and on the plans that we print.

    make estimate-maxtext  # Installs MaxText beside this package, and runs this in its environment.
    unshare -rn .venv-maxtext/bin/python -m benchmarks.maxtext_trainer [WORD ...]

With words, only the runs whose names have one of them are estimated. The words "plans" and "limits"
name the two other parts. Each run's recording is kept in `runs/maxtext`, so an interrupted
benchmark resumes. MaxText's own output goes to stderr.

The shipped time model has learned from these runs, as `Transformer` rebuilds them. So each is also
estimated by the model as it was before it saw any step, and by one that has learned nothing.
"""

import subprocess
import sys
import time
import warnings
from contextlib import suppress
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

import tpugraphs as tg
from benchmarks.goals import TIMED, Figure, at_least, at_most, report
from benchmarks.published.kernel_fit import read_kernel_fit
from benchmarks.published.steps import Step, steps_on
from tpugraphs.base.cache import key_of
from tpugraphs.base.files import write_atomically
from tpugraphs.cli.output import print_table
from tpugraphs.comparing.plans.maxtext import maxtext_settings
from tpugraphs.hardware.slices import Slice, slice_named
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.programs.transformer.model import presets
from tpugraphs.scripts.messages import Recording
from tpugraphs.scripts.running import record
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.model.choosing import model_for
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.reports.budget import NO_JOB_UNITS
from tpugraphs.timing.script import estimate_recorded
from tpugraphs.timing.time_model import device_model

Settings = dict[str, Any]

TRAINER = "maxtext.trainers.pre_train.train"
WITHOUT_DATA: Settings = {
    "run_name": "estimate",
    "base_output_directory": "runs/maxtext/output",
    "dataset_type": "synthetic",
    "enable_checkpointing": "false",
}
_FOLDER = Path("runs/maxtext")
_POLL_SECONDS = 0.2
_BLOCKS = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute")
_WHOLE_LOSS: Settings = {"num_vocab_tiling": 1}
_TOKAMAX: Settings = {"use_tokamax_splash": "true"}
_LLAMA_8B = {"model_name": "llama3.1-8b"} | {f"sa_block_{name}": 2048 for name in _BLOCKS}
_LLAMA_70B_ON_7X = {"model_name": "llama3.1-70b", "mu_dtype": "bfloat16"} | _TOKAMAX | _WHOLE_LOSS
# Each run takes the settings that we print for its row of `steps.csv`. These come on top of them:
# the model's name, and whatever else the row's notes state.
RUNS: dict[str, Settings] = {
    "rec-v6e-llama8b-8": _LLAMA_8B | _WHOLE_LOSS,
    "rec-v6e-llama8b-256": _LLAMA_8B | _WHOLE_LOSS,
    "rec-v6e-llama70b-256-b1024": {"model_name": "llama3.1-70b"} | _WHOLE_LOSS,
    "rec-7x-llama70b-64": _LLAMA_70B_ON_7X,
    "rec-7x-llama70b-64-fp8": _LLAMA_70B_ON_7X,
    "rec-v5p-llama405b-512": {"model_name": "llama3.1-405b", "num_vocab_tiling": 4},
    "rec-v6e-gemma12b-2x256": {"model_name": "gemma3-12b", "num_vocab_tiling": 16},
    "mt-v5e-16b-1x256": _WHOLE_LOSS,
    "mt-v5p-32b-1x64": {"ici_tensor_sequence_parallelism": 1, "ici_tensor_parallelism": 4}
    | _WHOLE_LOSS,
    "rec-v5p-scout-128": {"model_name": "llama4-17b-16e"} | _WHOLE_LOSS,
    "rec-7x-gptoss120b-64": {"model_name": "gpt-oss-120b"} | _TOKAMAX | _WHOLE_LOSS,
    "rec-7x-gemma31b-64": {"model_name": "gemma4-31b", "num_vocab_tiling": 8} | _TOKAMAX,
}
# `Transformer.from_config` refuses the architectures of these runs.
REFUSED = ("rec-v5p-scout-128", "rec-7x-gptoss120b-64", "rec-7x-gemma31b-64")
# These are MaxText's name for a model, our preset, the devices, and the options that are fixed.
PLANS = [
    ("llama3.1-8b", "llama-8b", "tpu-v6e:4x4", {"batch": [64], "length": [4096]}),
    ("llama3.1-70b", "llama-70b", "v5p-128", {"batch": [128], "length": [4096]}),
    ("llama3.1-8b", "llama-8b", "tpu-v5e:8x8", {"batch": [32], "length": [8192]}),
]


class Row(NamedTuple):
    """The seconds of one published run, as measured and by each method."""

    step: Step
    seconds: dict[str, float]
    peak_gib: float
    fits: bool

    def error(self, method: str) -> float:
        """Returns a method's signed error, as a share of the measured time."""
        return self.seconds[method] / self.step.step_seconds - 1


def script_for(settings: Settings) -> tg.Script:
    """Returns MaxText's trainer with these settings, and with made-up data."""
    words = [f"{name}={value}" for name, value in (WITHOUT_DATA | settings).items()]
    return tg.Script(TRAINER, words, module=True, timeout=900)


def cluster_of(step: Step) -> Slice:
    """Returns a run's devices. Its row may leave their topology to follow from their number."""
    return step.cluster.with_room_for(prod(step.axes.values()))


def settings_of(step: Step) -> Settings:
    """Returns MaxText's settings for a published run."""
    model = LanguageModel.of(step.transformer.build)
    assert model is not None
    settings = maxtext_settings(model.setup(step.options | {"mesh": step.axes}), cluster_of(step))
    return settings | (_sizes_of(step) if "model_name" not in RUNS[step.id] else {}) | RUNS[step.id]


def _sizes_of(step: Step) -> Settings:
    """Describes one of MaxText's early benchmark models, which have no name."""
    return {
        "base_num_decoder_layers": step.layers,
        "base_emb_dim": step.d_model,
        "base_num_query_heads": step.heads,
        "base_num_kv_heads": step.kv_heads,
        "head_dim": step.head_dim,
        "base_mlp_dim": step.d_ff,
        "vocab_size": step.vocab,
        "mlp_activations": "[relu]",
        "logits_via_embedding": "true",
    }


def estimate(script: tg.Script, cluster: Slice, model: DeviceModel) -> tg.ScriptEstimate:
    """Estimates a script. It is run only if no recording of it has been kept."""
    path = _FOLDER / f"{key_of(str(script), str(cluster))}.json"
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        write_atomically(path, record(script, cluster).model_dump_json().encode())
    recording = Recording.model_validate_json(path.read_bytes())
    return estimate_recorded(script, recording, cluster, model, NO_JOB_UNITS.budget)


def row_of(step: Step) -> Row:
    """Estimates a published run through MaxText's trainer, and through our `Transformer`."""
    cluster = cluster_of(step)
    device = cluster.device
    script = script_for(settings_of(step))
    shipped = device_model(tg.TimeModel.pretrained(), device)
    result = estimate(script, cluster, shipped)
    others = {
        "no step seen": model_for(device, read_kernel_fit("tpu").models),
        "untrained": DeviceModel.untrained("tpu"),
    }
    seconds = {"shipped": result.seconds}
    seconds |= {name: estimate(script, cluster, it).seconds for name, it in others.items()}
    seconds["half of the peak"] = 2 * result.utilisation * result.seconds
    seconds["Transformer"] = estimate_plan(step.plan(shipped.assumptions), shipped).seconds
    for part in result.unknown:
        print(f"{step.id} has an unknown part: {part}")
    return Row(step, seconds, result.peak_bytes / 2**30, result.fits)


def published_figures(rows: list[Row]) -> list[Figure]:
    """Prints each run's errors, and returns the figures over all runs."""
    methods = list(rows[0].seconds)
    table = []
    for row in rows:
        errors = [f"{row.error(method):+.0%}" for method in methods]
        peak = f"{row.peak_gib:.1f}{'' if row.fits else '!'}"
        table.append([row.step.id, f"{row.step.step_seconds:.1f}", *errors, peak])
    means = {method: fmean(abs(row.error(method)) for row in rows) for method in methods}
    table.append(["mean", "", *(f"{mean:.1%}" for mean in means.values()), ""])
    print_table(["run", "measured", *methods, "peak GiB"], table, last_apart=1)
    return [
        at_most("published runs: mean", means["shipped"], 0.12, "8.6%"),
        at_least("refused architectures", sum(row.step.id in REFUSED for row in rows), 3),
    ]


def plan_figure() -> Figure:
    """Prints how MaxText's trainer, with the settings of a plan, compares with that plan."""
    table = []
    errors = []
    for name, preset, device, options in PLANS:
        comparison = tg.compare(presets()[preset].build, options, device=device)
        assert comparison.maxtext is not None, comparison.maxtext_obstacle
        cluster = slice_named(device)
        script = script_for({"model_name": name} | comparison.maxtext)
        result = estimate(script, cluster, device_model(comparison.model, cluster.device))
        promised = comparison.candidates[0].seconds or 0
        errors.append(result.seconds / promised - 1)
        times = [f"{promised:.2f}", f"{result.seconds:.2f}", f"{errors[-1]:+.0%}"]
        table.append([f"{preset} on {device}", *times, "yes" if result.fits else "no"])
    print_table(["plan", "promised", "in MaxText", "difference", "fits"], table)
    return at_most("plans: largest difference", max(map(abs, errors)), 0.15, "8.9%")


def limit_figures(step: Step) -> list[Figure]:
    """Times a whole estimate, with MaxText's tracing, and takes off only MaxText's imports."""
    script = script_for(settings_of(step))
    importing = ["-c", f"import {TRAINER}"]
    estimating = ["-m", "tpugraphs", "estimate", "--module", TRAINER, "--device"]
    estimating += [str(cluster_of(step)), "--", *script.args]
    _seconds_and_gibibytes(importing)  # The first import also compiles Python's bytecode.
    import_seconds, _ = _seconds_and_gibibytes(importing)
    seconds, gibibytes = _seconds_and_gibibytes(estimating)
    print(f"{step.id} takes {seconds:.0f} s, and importing MaxText {import_seconds:.0f} s.")
    return [
        at_most("seconds beyond the imports", seconds - import_seconds, 20, "17 s", TIMED),
        at_most("GiB of all processes together", gibibytes, 2, "1.03 GiB", TIMED),
    ]


def _seconds_and_gibibytes(arguments: list[str]) -> tuple[float, float]:
    """Runs Python, and returns its time and the most that it and its descendants held at once."""
    started = time.monotonic()
    most_bytes = 0
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                most_bytes = max(most_bytes, sum(member.memory_info().rss for member in family))
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        sys.exit(f"Failed: python {' '.join(arguments)}")
    return time.monotonic() - started, most_bytes / 2**30


def main(*words: str) -> None:
    """Prints the tables and the verdict."""
    warnings.simplefilter("ignore")
    steps = {step.id: step for step in steps_on("tpu")}
    rows = []
    for name in RUNS:
        if not words or any(word in name for word in words):
            started = time.monotonic()
            rows.append(row_of(steps[name]))
            print(f"{name} took {time.monotonic() - started:.0f} s.", flush=True)
    figures = published_figures(rows) if rows else []
    if not words or "plans" in words:
        figures.append(plan_figure())
    if not words or "limits" in words:
        figures += limit_figures(steps["rec-v6e-llama70b-256-b1024"])
    report(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
