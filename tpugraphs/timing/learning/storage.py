"""Writes and reads a time model's folder.

The folder holds numbers and the names of devices, and no text of any profile. `time-model.json` has
each platform's whole table of assumptions, and for each device its roofline and the assumptions in
which it departs from that table. Networks and neighbours are arrays, named after their device.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from tpugraphs.assumptions.entries import PLATFORMS
from tpugraphs.assumptions.table import Assumptions, default_assumptions
from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError, concerning
from tpugraphs.base.formats import migrate_time_arrays
from tpugraphs.base.settings import Settings
from tpugraphs.gnn import storage
from tpugraphs.gnn.weights import under, weights_of
from tpugraphs.hardware.roofline import COEFFICIENTS, TERMS, Roofline
from tpugraphs.timing.model.device_model import CallFactors, DeviceModel, Steps, TrainedNetwork
from tpugraphs.timing.model.features import FEATURE_VERSION, POINT_WIDTH
from tpugraphs.timing.model.neighbours import Coverage, Neighbours
from tpugraphs.timing.model.network import Architecture, abstract_network

# For each platform, this says what made its models: the "commit", the "data" and the "jax".
Provenance = Mapping[str, Mapping[str, str]]

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_ASSUMPTIONS = TypeAdapter(Assumptions)


class _StoredSteps(Settings):
    """The fields of `Steps`. `spreads` are its half-widths."""

    spreads: Annotated[list[_NonNegative], Field(min_length=2, max_length=2)] | None
    scale: _Positive
    corrections: int = Field(ge=0)
    sustained: _Positive = 1


class _StoredDevice(Settings):
    """The fields of a `DeviceModel` that are not arrays.

    Attributes:
        spread: its half-width.
        assumptions: those in which it departs from its platform's table.
        shares_network: whether its network is the one that is stored for its platform.
        terms: the names of the columns of its neighbours' terms, if they are not the roofline's.
    """

    programs: int = Field(ge=0)
    spread: _NonNegative | None
    roofline: dict[str, _Positive]
    assumptions: dict[str, Any] = Field(default_factory=dict)
    call: dict[str, _NonNegative]
    architecture: Architecture | None
    shares_network: bool = False
    steps: _StoredSteps | None = None
    terms: list[str] | None = None


class _Description(storage.Description):
    feature_version: Literal[1]
    devices: dict[str, _StoredDevice]
    assumptions: dict[str, dict[str, Any]] = Field(default_factory=dict)
    provenance: dict[str, dict[str, str]] = Field(default_factory=dict)


def write(
    folder: Path,
    models: Mapping[str, DeviceModel],
    overwrite: bool,
    provenance: Provenance | None = None,
) -> None:
    """Saves the models of these devices."""
    tables: dict[str, dict[str, Any]] = {}
    devices = {}
    arrays: dict[str, AnyArray] = {}
    for name, model in sorted(models.items()):
        table = tables.setdefault(model.platform, asdict(model.assumptions))
        shares_network = name != model.platform and _is_network_of(
            model, models.get(model.platform)
        )
        network = None if shares_network else model.network
        devices[name] = _description_of(model, table) | {
            "architecture": network.architecture.model_dump() if network else None,
            "shares_network": shares_network,
        }
        for key, array in _arrays_of(model.neighbours, network).items():
            arrays[f"{name}/{key}"] = np.ascontiguousarray(array, np.float32)
    description = {
        "feature_version": FEATURE_VERSION,
        "provenance": provenance or {},
        "assumptions": tables,
        "devices": devices,
    }
    storage.TIME.write(folder, description, arrays, overwrite)


def read(folder: Path) -> dict[str, DeviceModel]:
    """Returns the model of each device in the folder."""
    description, arrays = storage.TIME.read(folder, _Description)
    arrays = migrate_time_arrays(arrays)
    models = {}
    with concerning(folder / storage.TIME.file):
        for name, stored in description.devices.items():
            models[name] = _read_device(name, stored, under(arrays, name), description.assumptions)
        for name, stored in description.devices.items():
            if not stored.shares_network:
                continue
            of_platform = models.get(models[name].platform)
            if of_platform is None:
                raise InputError(f"lacks the network of {name}. {storage.RESTORE}")
            models[name] = replace(models[name], network=of_platform.network)
    return models


def read_provenance(folder: Path) -> Provenance:
    """Returns what made the folder's models. Only the shipped model records it."""
    description, _ = storage.TIME.read(folder, _Description)
    return description.provenance


def _is_network_of(model: DeviceModel, other: DeviceModel | None) -> bool:
    return bool(other and model.network and other.network is model.network)


def _description_of(model: DeviceModel, platform_table: Mapping[str, Any]) -> dict[str, Any]:
    departures = {
        name: value
        for name, value in asdict(model.assumptions).items()
        if value != platform_table[name]
    }
    steps = None
    if model.steps:
        steps = {
            "spreads": model.steps.half_widths,
            "scale": model.steps.scale,
            "corrections": model.steps.corrections,
            "sustained": model.steps.sustained,
        }
    return {
        "assumptions": departures,
        "programs": model.programs,
        "spread": model.half_width,
        "roofline": model.roofline.coefficients,
        "call": model.call._asdict(),
        "steps": steps,
    }


def _arrays_of(neighbours: Neighbours, network: TrainedNetwork | None) -> dict[str, np.ndarray]:
    arrays = {f"neighbours/{key}": array for key, array in neighbours.arrays.items()}
    if network:
        arrays |= {f"network/{key}": array for key, array in network.weights.items()}
        arrays["coverage"] = network.coverage.points
    return arrays


def _read_device(
    name: str,
    stored: _StoredDevice,
    arrays: dict[str, AnyArray],
    tables: Mapping[str, dict[str, Any]],
) -> DeviceModel:
    platform = name.partition("-")[0]
    if platform not in PLATFORMS:
        raise InputError(f"is for {name[:80]!r}, which is not known. Upgrade tpugraphs.")
    stored_terms = [term for term in stored.terms or stored.roofline if term in TERMS]
    is_whole = (
        set(stored.roofline) <= set(COEFFICIENTS)
        and set(stored.call) == set(CallFactors._fields)
        and _are_neighbours_whole(under(arrays, "neighbours"), len(stored_terms))
        and _is_network_whole(stored.architecture, arrays)
    )
    if not is_whole:
        raise InputError(f"does not agree with its weights on {name}. {storage.RESTORE}")

    network = None
    weights = under(arrays, "network")
    if weights and stored.architecture:
        network = TrainedNetwork(stored.architecture, weights, Coverage(arrays["coverage"]))
    # A coefficient that came after the model was stored has the centre of its prior.
    coefficients = Roofline.unfitted(platform).coefficients | stored.roofline
    return DeviceModel(
        platform=platform,
        roofline=Roofline.of(coefficients),
        assumptions=_read_assumptions(platform, tables.get(platform, {}) | stored.assumptions),
        network=network,
        neighbours=_read_neighbours(under(arrays, "neighbours"), stored_terms),
        call=CallFactors(**stored.call),
        programs=stored.programs,
        half_width=stored.spread,
        steps=_read_steps(stored.steps) if stored.steps else None,
    )


def _are_neighbours_whole(arrays: Mapping[str, AnyArray], term_count: int) -> bool:
    count = len(arrays.get("seconds", ()))
    empty = Neighbours.empty().arrays
    expected = {key: (count, *array.shape[1:]) for key, array in empty.items()}
    expected["terms"] = (count, term_count)
    return {key: array.shape for key, array in arrays.items()} == expected


def _is_network_whole(architecture: Architecture | None, arrays: dict[str, AnyArray]) -> bool:
    weights = under(arrays, "network")
    if not weights:
        return True
    if not architecture:
        return False
    expected = weights_of(abstract_network(architecture))
    has_all_weights = jax.tree.map(np.shape, weights) == jax.tree.map(np.shape, expected)
    return has_all_weights and np.shape(arrays.get("coverage", ()))[1:] == (POINT_WIDTH,)


def _read_neighbours(arrays: dict[str, AnyArray], stored_terms: list[str]) -> Neighbours:
    """A term that came after the model was stored is 0 for all of them."""
    terms = np.zeros((len(arrays["seconds"]), len(TERMS)), np.float32)
    terms[:, [TERMS.index(term) for term in stored_terms]] = arrays["terms"]
    return Neighbours(**arrays | {"terms": terms})


def _read_assumptions(platform: str, stored: dict[str, Any]) -> Assumptions:
    """One that came after the model was stored has its default, and one that is gone is ignored."""
    try:
        return _ASSUMPTIONS.validate_python(asdict(default_assumptions(platform)) | stored)
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise InputError(f"is damaged: it has a bad {name}. {storage.RESTORE}") from error


def _read_steps(stored: _StoredSteps) -> Steps:
    half_widths = (stored.spreads[0], stored.spreads[1]) if stored.spreads else None
    return Steps(half_widths, stored.scale, stored.corrections, stored.sustained)
