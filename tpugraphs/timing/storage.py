"""A time model's folder. It holds numbers and the names of devices, and no text of a profile."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from tpugraphs.data.arrays import AnyArray
from tpugraphs.errors import InputError, concerning
from tpugraphs.models import storage
from tpugraphs.settings import Settings
from tpugraphs.timing.calls import Call
from tpugraphs.timing.device_model import DeviceModel, Network
from tpugraphs.timing.devices import known_devices
from tpugraphs.timing.features import PLACE_WIDTH
from tpugraphs.timing.neighbours import Remembered, Territory
from tpugraphs.timing.network import weight_shapes
from tpugraphs.timing.roofline import NAMES, Roofline

FORMAT_VERSION = 1

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Factor = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Device(Settings):
    programs: int = Field(ge=0)
    spread: _Factor | None
    roofline: dict[str, _Positive]
    call: dict[str, _Factor]


class _Description(Settings):
    format_version: int
    weights: storage.WeightsName
    devices: dict[str, _Device]


def write(folder: Path, models: Mapping[str, DeviceModel], *, overwrite: bool) -> None:
    devices, arrays = {}, dict[str, AnyArray]()
    for name, model in sorted(models.items()):
        devices[name] = {
            "programs": model.programs,
            "spread": model.spread,
            "roofline": model.roofline.coefficients,
            "call": model.call._asdict(),
        }
        own = {f"remembered/{key}": array for key, array in model.remembered.arrays.items()}
        if model.network:
            own |= {f"network/{key}": array for key, array in model.network.weights.items()}
            own["territory"] = model.network.territory.places
        arrays |= {f"{name}/{key}": np.ascontiguousarray(x, np.float32) for key, x in own.items()}
    path = folder / storage.TIME_MODEL
    storage.write_folder(path, FORMAT_VERSION, {"devices": devices}, arrays, overwrite=overwrite)


def read(folder: Path) -> dict[str, DeviceModel]:
    path = folder / storage.TIME_MODEL
    storage.require_model(path, "Give a folder that calibrate wrote, or train on profiles.")
    with storage.reading_folder():
        with concerning(path), storage.validating():
            fields = storage.read_description(path, FORMAT_VERSION)
            description = _Description.model_validate(fields)
        with concerning(weights := folder / description.weights):
            arrays = storage.read_weights(weights)
    with concerning(path):
        return {
            name: _model(name, device, _under(arrays, name))
            for name, device in description.devices.items()
        }


def _model(name: str, device: _Device, arrays: dict[str, AnyArray]) -> DeviceModel:
    if name not in (*known_devices(), "tpu"):
        raise InputError(f"is for {name[:80]!r}, which is not known. Upgrade tpugraphs.")
    weights, remembered = _under(arrays, "network"), _under(arrays, "remembered")
    count = len(remembered.get("seconds", ()))
    shapes = {key: (count, *x.shape[1:]) for key, x in Remembered.nothing().arrays.items()}
    is_whole = (
        {*device.roofline} == {*NAMES}
        and {*device.call} == {*Call._fields}
        and {key: x.shape for key, x in remembered.items()} == shapes
        and {key: x.shape for key, x in weights.items()} in ({}, weight_shapes() if weights else {})
        and (not weights or np.shape(arrays.get("territory", ()))[1:] == (PLACE_WIDTH,))
    )
    if not is_whole:
        raise InputError(f"does not agree with its weights on {name}. {storage.RESTORE}")
    return DeviceModel(
        name.partition("-")[0],
        Roofline.of(device.roofline),
        Network(weights, Territory(arrays["territory"])) if weights else None,
        Remembered(**remembered),
        Call(**device.call),
        device.programs,
        device.spread,
    )


def _under(arrays: Mapping[str, AnyArray], name: str) -> dict[str, AnyArray]:
    prefix = f"{name}/"
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
