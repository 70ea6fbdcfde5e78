"""The time model that users load, update and save."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Self

import pandas as pd

from tpugraphs.base.errors import InputError, warn
from tpugraphs.base.files import StrPath
from tpugraphs.data.profiles.loading import ProfileSource, load_profiles
from tpugraphs.gnn.run_folder import claimed
from tpugraphs.gnn.task import require_seed
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.machine import DeviceLike
from tpugraphs.timing.learning import storage
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.learning.training import Training, fitted, fitted_in
from tpugraphs.timing.model.choosing import model_for
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.reports import evaluation

PRETRAINED = Path(__file__).parents[1] / "pretrained" / "time"


class TimeModel:
    """Predicts how long kernels take, on each device that it has learned about.

    For a device that it has not learned about, it falls back on the pretrained model.
    `TimeModel.pretrained()` knows TPUs and GPUs, and `tpugraphs calibrate` makes a model that knows
    your own machine. Pass a model to `tg.estimate` or `tg.compare` as `model=`. Get one from
    `pretrained`, `load` or `train`, since the constructor's argument is opaque.

    Examples:
        >>> import tpugraphs as tg
        >>> model = tg.TimeModel.pretrained()
        >>> "tpu-v6e" in model.devices
        True
        >>> model.update("traces").save("my-model")  # doctest: +SKIP
    """

    def __init__(self, devices: Mapping[str, DeviceModel] | None = None) -> None:
        self._devices = dict(devices or {})

    @classmethod
    def load(cls, folder: StrPath) -> Self:
        """Reads a saved model.

        Args:
            folder: a folder that `save`, `tpugraphs calibrate` or `tpugraphs train` wrote.

        Returns:
            The model, with the assumptions that it was fitted with.
        """
        return cls(storage.read(Path(folder).expanduser()))

    @classmethod
    def pretrained(cls) -> Self:
        """Returns the model that comes with the package. `docs/model-card.md` gives its limits."""
        return cls(_pretrained())

    @classmethod
    def train(
        cls,
        profiles: ProfileSource,
        *,
        device: DeviceLike | None = None,
        steps: int | None = None,
        seed: int = 0,
        progress: bool = False,
        init: "TimeModel | None" = None,
        out: StrPath | None = None,
        overwrite: bool = False,
        resume: bool = False,
    ) -> Self:
        """Fits a model to these profiles, from scratch unless `init` is given.

        Args:
            profiles: files, folders or `Profile`s, as `load_profiles` takes them.
            device: the device of the profiles that do not name theirs, as in "tpu-v5p:2x2x1".
            steps: for how many steps the model's neural network is trained. By default, the more
                kernels the profiles have, the more steps it gets.
            seed: fixes all that is random.
            progress: whether to show a progress bar.
            init: a model to continue from. It is not changed.
            out: a folder for checkpoints, a log and the finished model.
            overwrite: whether to replace what is in `out`.
            resume: whether to continue a run that was stopped in `out`.

        Returns:
            The new model.
        """
        if steps is not None and steps < 1:
            raise InputError(f"steps is {steps}. Give 1 or more.")
        require_seed(seed)
        training = Training(steps, seed, progress)
        with claimed(out, resume, overwrite) as folder:
            workloads = workloads_of(load_profiles(profiles, progress=progress), device)
            start = None
            if init:
                devices = [workload.cluster.device for workload in workloads]
                start = init._devices | {x.name: device_model(init, x) for x in devices}
            if folder:
                return cls(fitted_in(folder, workloads, training, start))
            return cls(fitted(workloads, training, start))

    def update(
        self, profiles: ProfileSource, *, device: DeviceLike | None = None, progress: bool = False
    ) -> Self:
        """Learns from these profiles too, in place. One profile is enough.

        Args:
            profiles: files, folders or `Profile`s, as `load_profiles` takes them. A profile from
                `Estimate.measured` scales all times on its device.
            device: the device of the profiles that do not name theirs.
            progress: whether to show a progress bar.

        Returns:
            The model itself.
        """
        self._devices = self.train(profiles, device=device, progress=progress, init=self)._devices
        return self

    def evaluate(
        self, profiles: ProfileSource, *, device: DeviceLike | None = None
    ) -> pd.DataFrame:
        """Sets the model's predictions beside the times in these profiles.

        Args:
            profiles: files, folders or `Profile`s, as `load_profiles` takes them.
            device: the device of the profiles that do not name theirs.

        Returns:
            A table with a row for each timed kernel. Among its columns are the `program`, the
            predicted `seconds` and the `measured_seconds`.
        """
        rows = []
        for program in compared(self, profiles, device):
            rows += [{"program": program["name"], **kernel} for kernel in program["kernels"]]
        return pd.DataFrame(rows)

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Writes the model. It holds no name, path or other text of any profile.

        Args:
            folder: where to write it.
            overwrite: whether to replace a model that is there.
        """
        storage.write(Path(folder).expanduser(), self._devices, overwrite)

    @property
    def devices(self) -> dict[str, int]:
        """How many programs the model has learned from, by the name of their device."""
        return {name: model.programs for name, model in self._devices.items() if model.programs}

    def __repr__(self) -> str:
        return f"TimeModel({self.devices})"


def as_time_model(model: TimeModel | StrPath | None) -> TimeModel:
    """Returns the model that a user's `model=` means. None means the pretrained one."""
    if isinstance(model, str | Path):
        return TimeModel.load(model)
    if not isinstance(model, TimeModel | None):
        raise InputError(f"model is a {type(model).__name__}. Give a TimeModel, or its folder.")
    return model or TimeModel.pretrained()


def warn_if_uncalibrated(model: TimeModel, device: Device) -> None:
    """Warns if the device is a CPU or an unknown GPU, of which the model has no measurements."""
    if device.name in ("cpu", "gpu") and not device_model(model, device).programs:
        warn(
            f"The model knows no measurements of this {device.platform.upper()}, so the time is "
            "rough. `tpugraphs calibrate` on that machine makes a model that does."
        )


def device_model(model: TimeModel, device: Device) -> DeviceModel:
    """Returns the part of the model that answers for the device, or else the pretrained one's."""
    return model_for(device, model._devices, _pretrained())


def with_engine_slowdown(model: TimeModel, device: Device, slowdown: float) -> TimeModel:
    """Returns a copy in which a serving engine on this device is so many times slower."""
    of_device = device_model(model, device)
    assumptions = replace(of_device.assumptions, engine_slowdown=slowdown)
    return TimeModel(model._devices | {device.name: replace(of_device, assumptions=assumptions)})


def compared(
    model: TimeModel, profiles: ProfileSource, device: DeviceLike | None
) -> list[evaluation.Compared]:
    """Returns the predicted and the measured times of each profile."""
    return [
        evaluation.compared(device_model(model, workload.cluster.device), workload)
        for workload in workloads_of(load_profiles(profiles), device)
    ]


@cache
def _pretrained() -> dict[str, DeviceModel]:
    return storage.read(PRETRAINED)
