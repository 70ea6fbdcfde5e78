"""A time model's folder. It holds numbers and the names of devices, and no text of a profile."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from tpugraphs.assumptions.table import Assumptions, default_assumptions
from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError, concerning
from tpugraphs.base.formats import migrate_time_arrays
from tpugraphs.base.settings import Settings
from tpugraphs.gnn import storage
from tpugraphs.gnn.weights import under, weights_of
from tpugraphs.hardware.roofline import NAMES, TERMS, Roofline
from tpugraphs.timing.model.device_model import CallFactors, DeviceModel, Steps, TrainedNetwork
from tpugraphs.timing.model.features import FEATURE_VERSION, POINT_WIDTH
from tpugraphs.timing.model.neighbours import Coverage, Neighbours
from tpugraphs.timing.model.network import Architecture, abstract_network

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Factor = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_ASSUMPTIONS = TypeAdapter(Assumptions)


class _Steps(Settings):
    spreads: Annotated[list[_Factor], Field(min_length=2, max_length=2)] | None
    scale: _Positive
    corrections: int = Field(ge=0)
    sustained: _Positive = 1


class _Device(Settings):
    programs: int = Field(ge=0)
    spread: _Factor | None
    roofline: dict[str, _Positive]
    # These are the ones in which it departs from its platform's table.
    assumptions: dict[str, Any] = Field(default_factory=dict)
    call: dict[str, _Factor]
    architecture: Architecture | None
    shares_network: bool = False  # With its platform.
    steps: _Steps | None = None
    terms: list[str] | None = None  # Those of its neighbours, if not the roofline's.


class _Description(storage.Description):
    feature_version: Literal[1]
    devices: dict[str, _Device]
    assumptions: dict[str, dict[str, Any]] = Field(default_factory=dict)  # By platform.
    provenance: dict[str, dict[str, str]] = Field(default_factory=dict)


def write(
    folder: Path,
    models: Mapping[str, DeviceModel],
    overwrite: bool,
    provenance: Mapping[str, Mapping[str, str]] | None = None,
) -> None:
    """Saves the models. `provenance` says, for each platform, what code and data made them."""
    tables: dict[str, dict[str, Any]] = {}
    devices, arrays = {}, dict[str, AnyArray]()
    for name, model in sorted(models.items()):
        shared = models.get(model.platform) if name != model.platform else None
        is_shared = bool(shared and model.network and shared.network is model.network)
        network = None if is_shared else model.network
        assumptions = asdict(model.assumptions)
        table = tables.setdefault(model.platform, assumptions)
        devices[name] = {
            "assumptions": {key: x for key, x in assumptions.items() if x != table[key]},
            "programs": model.programs,
            "spread": model.spread,
            "roofline": model.roofline.coefficients,
            "call": model.call._asdict(),
            "architecture": network and network.architecture.model_dump(),
            "shares_network": is_shared,
            "steps": model.steps and model.steps._asdict(),
        }
        own = {f"neighbours/{key}": array for key, array in model.neighbours.arrays.items()}
        if network:
            own |= {f"network/{key}": array for key, array in network.weights.items()}
            own["coverage"] = network.coverage.points
        arrays |= {f"{name}/{key}": np.ascontiguousarray(x, np.float32) for key, x in own.items()}
    fields: dict[str, Any] = {"feature_version": FEATURE_VERSION, "provenance": provenance or {}}
    fields |= {"assumptions": tables, "devices": devices}
    storage.TIME.write(folder, fields, arrays, overwrite)


def read(folder: Path) -> dict[str, DeviceModel]:
    description, arrays = storage.TIME.read(folder, _Description)
    arrays = migrate_time_arrays(arrays)
    with concerning(folder / storage.TIME.file):
        devices = description.devices.items()
        models = {
            name: _model(name, own, under(arrays, name), description) for name, own in devices
        }
        for name in (name for name, own in devices if own.shares_network):
            if (shared := models.get(models[name].platform)) is None:
                raise InputError(f"lacks the network of {name}. {storage.RESTORE}")
            models[name] = replace(models[name], network=shared.network)
        return models


def _model(
    name: str, device: _Device, arrays: dict[str, AnyArray], description: _Description
) -> DeviceModel:
    if name.partition("-")[0] not in ("tpu", "gpu", "cpu"):
        raise InputError(f"is for {name[:80]!r}, which is not known. Upgrade tpugraphs.")
    weights, neighbours = under(arrays, "network"), under(arrays, "neighbours")
    own = device.architecture if weights else None
    expected = weights_of(abstract_network(own)) if own else {}
    count = len(neighbours.get("seconds", ()))
    stored_terms = [term for term in device.terms or device.roofline if term in TERMS]
    shapes = {key: (count, *x.shape[1:]) for key, x in Neighbours.nothing().arrays.items()}
    shapes["terms"] = count, len(stored_terms)
    is_whole = (
        {*device.roofline} <= {*NAMES}
        and {*device.call} == {*CallFactors._fields}
        and {key: x.shape for key, x in neighbours.items()} == shapes
        and jax.tree.map(np.shape, weights) == jax.tree.map(np.shape, expected)
        and (not weights or np.shape(arrays.get("coverage", ()))[1:] == (POINT_WIDTH,))
    )
    if not is_whole:
        raise InputError(f"does not agree with its weights on {name}. {storage.RESTORE}")
    # A term that came after it was stored has its expected coefficient.
    platform, terms = name.partition("-")[0], np.zeros((count, len(TERMS)), np.float32)
    terms[:, [*map(TERMS.index, stored_terms)]] = neighbours["terms"]
    return DeviceModel(
        platform,
        Roofline.of(Roofline.expected(platform).coefficients | device.roofline),
        _assumptions(platform, description.assumptions.get(platform, {}) | device.assumptions),
        TrainedNetwork(own, weights, Coverage(arrays["coverage"])) if own else None,
        Neighbours(**neighbours | {"terms": terms}),
        CallFactors(**device.call),
        device.programs,
        device.spread,
        _steps(device.steps) if device.steps else None,
    )


def _assumptions(platform: str, stored: dict[str, Any]) -> Assumptions:
    """One that came after the model was stored has its default, and one that is gone is ignored."""
    try:
        return _ASSUMPTIONS.validate_python(asdict(default_assumptions(platform)) | stored)
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise InputError(f"is damaged: it has a bad {name}. {storage.RESTORE}") from error


def _steps(stored: _Steps) -> Steps:
    spreads = (stored.spreads[0], stored.spreads[1]) if stored.spreads else None
    return Steps(spreads, stored.scale, stored.corrections, stored.sustained)
