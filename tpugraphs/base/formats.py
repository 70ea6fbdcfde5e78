"""The JSON files that users keep: the version of each, and the migrations from earlier ones."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from tpugraphs.base.errors import InputError, cause_of, reading
from tpugraphs.base.files import parse_json, write_atomically

Fields = dict[str, Any]

# What the first release did, before there was a setting to say so.
_UNSTATED = {
    "inputs.feature_version": 1,
    "inputs.terms": False,
    "inputs.pairs": False,
    "model.attended": 0,
    "training.failures": False,
}
# Version 2 of a time model had these names for the assumptions that steps had fitted.
_SHARES = {
    "ring_steps": "held_ring_steps",
    "weights": "weight_contention",
    "activations": "activation_contention",
    "host": "host_contention",
    "slices": "loss_per_doubling",
}
# Its TPUs' rooflines were fitted with these values, which it did not store.
_FIXED_IN_VERSION_2 = {
    "link_power": 0.72,
    "hop_power": 0.55,
    "second_pass_power": 0.2,
    "permute_hops": 0.25,
    "row_strip": 4096,
    "on_chip_gather_speedup": 6,
    "matmul_block": 1600,
    "ops_with_exponential": 2,
}


class Format(NamedTuple):
    """`migrate` brings the fields of any earlier version up to this one, in place."""

    version: int
    migrate: Callable[[Fields], object] = lambda fields: None
    unmarked: int | None = None  # The version of a file that states none.

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        return f"{json.dumps({'format_version': self.version, **fields}, indent=2)}\n".encode()

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        write_atomically(path, self.encode(fields))

    def read(self, path: Path, schema: Any, remedy: str) -> Any:
        """As the `schema` has it: a pydantic model, or a `TypedDict`."""
        try:
            with reading(path):
                fields = parse_json(path.read_bytes())
            if self.unmarked:
                fields.setdefault("format_version", self.unmarked)
            if (version := fields["format_version"]) <= self.version:
                self.migrate(fields)
                return TypeAdapter(schema).validate_python(fields)
        except InputError:
            raise
        except ValidationError as error:
            key, fault = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
            raise InputError(
                f"{path}: is damaged: it has a bad {key} ({fault}). {remedy}"
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is damaged ({cause_of(error)}). {remedy}") from error
        raise InputError(f"{path}: is of a later release, at version {version}. Upgrade tpugraphs.")


def pinned_settings(begun: Mapping[str, Any]) -> Fields:
    """What a run that was `begun` with these settings keeps, whatever a recipe says today."""
    kept = [key for key in _UNSTATED if key not in begun or key == "inputs.feature_version"]
    return {key: begun.get(key, _UNSTATED[key]) for key in kept}


def migrate_recipe(path: Path, values: Fields) -> Fields:
    """The recipe in the folder of a run is needed to resume it, so it counts as stored."""
    if path.with_name("run.json").exists() or path.with_name("crossval.json").exists():
        _rename(values, "model.family", "model.network")
        values.pop("inputs.feature_version", None)
    return values


def migrate_time_arrays(arrays: Mapping[str, Any]) -> Fields:
    """Version 1 had other names for them."""
    old = {"remembered": "neighbours", "places": "points", "territory": "coverage"}
    old["whole_scale"] = "kernel_scale"
    return {re.sub("|".join(old), lambda found: old[found[0]], key): x for key, x in arrays.items()}


def _ranking_model(fields: Fields) -> None:
    _rename(fields["model"], "family", "network")
    for key, value in _UNSTATED.items():
        section, name = key.split(".")
        fields.get(section, {}).setdefault(name, value)


def _time_model(fields: Fields) -> None:
    if fields["format_version"] == 1:
        fields["feature_version"] = 1
        for device in fields["devices"].values():
            device["architecture"] = {"width": 48, "rounds": 2, "head": 160}
            device["terms"] = [*device["roofline"]]
            device["roofline"]["half_matmul"] = device["roofline"]["matmul"]
        # Its rooflines took a TPU v3's core to multiply at 70 TFLOP/s, and not at 61.5.
        if v3 := fields["devices"].get("tpu-v3"):
            for term in ("matmul", "convolution", "custom"):
                v3["roofline"][term] *= 61.5 / 70
    if fields["format_version"] <= 2:
        for name, device in fields["devices"].items():
            shares = (device.get("steps") or {}).pop("shares", {})
            device["assumptions"] = {_SHARES[key]: value for key, value in shares.items()}
            if name.startswith("tpu"):
                device["assumptions"] |= _FIXED_IN_VERSION_2


def _settings(settings: Fields) -> None:
    _rename(settings, "model.family", "model.network")
    settings.setdefault("inputs.features", [])
    settings.setdefault("trainer", None)


def _rename(fields: Fields, old: str, new: str) -> None:
    if old in fields:
        fields[new] = fields.pop(old)


RANKING_MODEL = Format(2, _ranking_model)
TIME_MODEL = Format(3, _time_model)
RUN = Format(2, lambda fields: _settings(fields["asked"]["settings"]))  # And its checkpoints.
CROSSVAL = Format(2, lambda fields: _settings(fields["settings"]))
FOLD = Format(2)
CHOICE = Format(2, lambda fields: fields.setdefault("rewrites", {}))
CALIBRATION = Format(2, lambda fields: fields.setdefault("targets", {}))
# The JSON of an estimate, which a later one is checked against. At first it had no version.
# Version 2 added its buffers, and version 3 its scenario.
ESTIMATE = Format(3, lambda fields: fields.setdefault("buffers", []), unmarked=1)
