"""Fits the time model that ships, for both platforms or for the one that is named.

    python -m benchmarks.pretrain_time [tpu|gpu] [--steps-only | --servers-only]

It needs `TPUGRAPHS_DATA` and `TPUGRAPHS_TIMINGS`. Commit your changes first, since the model
records the commit that made it, with the checksum of its data and the version of JAX.

`--steps-only` keeps the shipped networks and what else the kernels have taught. That is enough
after a change that leaves the costs of the timed kernels as they were. `--servers-only` keeps
what the steps have taught too, and fits only the serving engine's parameters.
"""

import argparse
import os
import subprocess
from pathlib import Path

import jax

from benchmarks import gpu_kernels, tpu_programs
from benchmarks.published.kernel_fit import read_kernel_fit, write_kernel_fit
from benchmarks.published.servers import measurements_on
from benchmarks.published.tables import FOLDER
from benchmarks.server_fit import ServerFit, with_engine
from benchmarks.step_folds import Folds, all_steps_on
from benchmarks.timings_folder import data_checksum, timings
from tpugraphs.timing.learning import storage
from tpugraphs.timing.learning.measurements import by_device
from tpugraphs.timing.learning.steps import KernelFit
from tpugraphs.timing.learning.task import Models
from tpugraphs.timing.learning.training import Training, from_kernels
from tpugraphs.timing.model.choosing import model_for
from tpugraphs.timing.time_model import PRETRAINED


def fit_kernels(platform: str) -> KernelFit:
    """Fits a platform's rooflines and networks to its timed kernels."""
    if platform == "tpu":
        return from_kernels(by_device(tpu_programs.kernels()), Training(progress=True))
    training = gpu_kernels.TRAINING._replace(progress=True)
    return from_kernels(by_device(gpu_kernels.kernels()), training)


def with_servers(models: Models, platform: str) -> Models:
    """Returns the models, with the engine's parameters of one platform fitted to its servers."""
    fit = ServerFit(measurements_on(platform), lambda device: model_for(device, models))
    values = fit.shipped_values()
    return {
        name: with_engine(model, values) if model.platform == platform else model
        for name, model in models.items()
    }


def _data_of(platform: str) -> list[Path]:
    """Returns the files and folders that a platform's models learn from."""
    measurements = [*sorted(FOLDER.glob("serving/*.csv")), *sorted(timings().glob(f"{platform}*"))]
    if platform == "gpu":
        return [FOLDER / "models.csv", FOLDER / "steps.csv", *measurements]
    tile_kernels = Path(os.environ["TPUGRAPHS_DATA"]) / "pb/op_tuning_data.pb"
    return [*sorted(FOLDER.glob("*.csv")), *measurements, tile_kernels]


def _commit() -> str:
    """Returns the checked-out commit, with "-dirty" after it if files have changed since."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.check_output(command, cwd=FOLDER, text=True).strip()


def main() -> None:
    """Replaces the shipped models of the chosen platforms, and keeps the others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", nargs="?", choices=["tpu", "gpu"])
    stages = parser.add_mutually_exclusive_group()
    stages.add_argument("--steps-only", action="store_true")
    stages.add_argument("--servers-only", action="store_true")
    arguments = parser.parse_args()
    platforms = [arguments.platform] if arguments.platform else ["tpu", "gpu"]
    commit = _commit()
    for platform in platforms:
        keeps_kernels = arguments.steps_only or arguments.servers_only
        kernel_fit = read_kernel_fit(platform) if keeps_kernels else fit_kernels(platform)
        models = storage.read(PRETRAINED)
        if not arguments.servers_only:
            models |= kernel_fit.models | Folds(all_steps_on(platform), kernel_fit).taught_by_all()
        models = with_servers(models, platform)
        made_by = {
            "commit": commit,
            "data": data_checksum(_data_of(platform)),
            "jax": jax.__version__,
        }
        provenance = {**storage.read_provenance(PRETRAINED), platform: made_by}
        storage.write(PRETRAINED, models, overwrite=True, provenance=provenance)
        write_kernel_fit(kernel_fit)


if __name__ == "__main__":
    main()
