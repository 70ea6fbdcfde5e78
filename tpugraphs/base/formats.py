"""Defines the JSON files that users keep: the version of each, and how earlier ones are migrated.

The numbers here record what earlier releases did. They must stay as they are when today's defaults
or assumptions change.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from tpugraphs.base.errors import InputError, cause_of, reading
from tpugraphs.base.files import parse_json, write_atomically

Fields = dict[str, Any]
_Schema = TypeVar("_Schema")
_Array = TypeVar("_Array")

# The first release behaved as these settings say, before there were settings to say so.
_FIRST_RELEASE_SETTINGS = {
    "inputs.feature_version": 1,
    "inputs.terms": False,
    "inputs.pairs": False,
    "model.attended": 0,
    "training.failures": False,
    "training.prior": 0.0,
}
# Version 1 of a time model had the words on the left in the names of its arrays.
_RENAMED_SINCE_VERSION_1 = {
    "remembered": "neighbours",
    "places": "points",
    "territory": "coverage",
    "whole_scale": "kernel_scale",
}
# Version 1 was fitted with the first of these rates for a TPU v3's core. The second is right.
_V3_TFLOPS_IN_VERSION_1 = 70
_V3_TFLOPS = 61.5
# Version 2 had the names on the left for the assumptions that are fitted to whole steps.
_RENAMED_SINCE_VERSION_2 = {
    "ring_steps": "held_ring_steps",
    "weights": "weight_contention",
    "activations": "activation_contention",
    "host": "host_contention",
    "slices": "loss_per_doubling",
}
# Up to version 2, the TPUs' rooflines were fitted with these assumptions, which were not stored.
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
    """One sort of JSON file, which states its version under the key "format_version".

    Attributes:
        version: the version that this release writes.
        migrate: brings the fields of any earlier version up to this one, in place. It is applied
            to every file that is read, so it must do no harm to one of this version.
        unmarked_version: the version of a file that states none. If this is None, such a file is
            damaged.
    """

    version: int
    migrate: Callable[[Fields], None] | None = None
    unmarked_version: int | None = None

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        """Returns the content of a file with these fields, marked with the format's version."""
        text = json.dumps({"format_version": self.version, **fields}, indent=2)
        return f"{text}\n".encode()

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        """Writes a file with these fields, so that no reader ever sees only a part of it."""
        write_atomically(path, self.encode(fields))

    def read(self, path: Path, schema: type[_Schema], remedy: str) -> _Schema:
        """Reads a file of this version or an earlier one, and checks its fields.

        Args:
            path: the file.
            schema: the type to return, which is a pydantic model or a `TypedDict`.
            remedy: a sentence that tells the user what to do if the file is damaged.

        Raises:
            InputError: if the file cannot be read, is damaged, or is from a later release.
        """
        try:
            fields = self._migrated_fields(path)
            return TypeAdapter(schema).validate_python(fields)
        except InputError:  # This is a `ValueError` too, but has its message already.
            raise
        except ValidationError as error:
            first_fault = error.errors()[0]
            key = ".".join(map(str, first_fault["loc"]))
            raise InputError(
                f"{path}: is damaged: it has a bad {key} ({first_fault['msg']}). {remedy}"
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is damaged ({cause_of(error)}). {remedy}") from error

    def _migrated_fields(self, path: Path) -> Fields:
        with reading(path):
            fields = parse_json(path.read_bytes())
        if self.unmarked_version:
            fields.setdefault("format_version", self.unmarked_version)
        version = fields["format_version"]
        is_readable = version <= self.version
        if not is_readable:
            raise InputError(
                f"{path}: is of a later release, at version {version}. Upgrade tpugraphs."
            )
        if self.migrate:
            self.migrate(fields)
        return fields


def pinned_settings(begun: Mapping[str, Any]) -> Fields:
    """Returns the settings that a resumed run must keep, whatever a recipe says today.

    These are the version of its features, and any setting that did not exist when it began.

    Args:
        begun: the settings that the run was begun with, by `section.key`.
    """
    pinned: Fields = {}
    for key, first_release_value in _FIRST_RELEASE_SETTINGS.items():
        if key not in begun:
            pinned[key] = first_release_value
        elif key == "inputs.feature_version":
            pinned[key] = begun[key]
    return pinned


def migrate_recipe(path: Path, values: Fields) -> Fields:
    """Updates in place the values of a recipe that lies in a run's folder, and returns them.

    Such a recipe is needed to resume the run, so it counts as a stored file. Any other recipe is
    the user's own, and stays as it is.
    """
    if path.with_name("run.json").exists() or path.with_name("crossval.json").exists():
        _rename(values, "model.family", "model.network")
        values.pop("inputs.feature_version", None)
    return values


def migrate_time_arrays(arrays: Mapping[str, _Array]) -> dict[str, _Array]:
    """Returns a time model's arrays under today's names, where version 1 had others."""
    old_words = re.compile("|".join(_RENAMED_SINCE_VERSION_1))

    def new_word(match: re.Match[str]) -> str:
        return _RENAMED_SINCE_VERSION_1[match[0]]

    return {old_words.sub(new_word, name): array for name, array in arrays.items()}


def _migrate_ranking_model(fields: Fields) -> None:
    _rename(fields["model"], "family", "network")
    for key, value in _FIRST_RELEASE_SETTINGS.items():
        section, name = key.split(".")
        if section in fields:
            fields[section].setdefault(name, value)


def _migrate_time_model(fields: Fields) -> None:
    if fields["format_version"] == 1:
        _time_model_to_version_2(fields)
    if fields["format_version"] <= 2:
        _time_model_to_version_3(fields)


def _time_model_to_version_2(fields: Fields) -> None:
    """States what version 1 took for granted, and corrects its rate for the TPU v3."""
    fields["feature_version"] = 1
    for device in fields["devices"].values():
        device["architecture"] = {"width": 48, "rounds": 2, "head": 160}
        device["terms"] = list(device["roofline"])
        device["roofline"]["half_matmul"] = device["roofline"]["matmul"]
    tpu_v3 = fields["devices"].get("tpu-v3")
    if tpu_v3:
        for term in ("matmul", "convolution", "custom"):
            tpu_v3["roofline"][term] *= _V3_TFLOPS / _V3_TFLOPS_IN_VERSION_1


def _time_model_to_version_3(fields: Fields) -> None:
    """Gives each device a table of the assumptions that it was fitted with."""
    for name, device in fields["devices"].items():
        steps = device.get("steps") or {}
        shares = steps.pop("shares", {})
        assumptions = {_RENAMED_SINCE_VERSION_2[key]: value for key, value in shares.items()}
        if name.startswith("tpu"):
            assumptions |= _FIXED_IN_VERSION_2
        device["assumptions"] = assumptions


def _migrate_run(fields: Fields) -> None:
    _migrate_settings(fields["asked"]["settings"])


def _migrate_crossval(fields: Fields) -> None:
    _migrate_settings(fields["settings"])


def _migrate_settings(settings: Fields) -> None:
    _rename(settings, "model.family", "model.network")
    settings.setdefault("inputs.features", [])
    settings.setdefault("trainer", None)


def _migrate_choice(fields: Fields) -> None:
    fields.setdefault("rewrites", {})


def _migrate_calibration(fields: Fields) -> None:
    fields.setdefault("targets", {})


def _migrate_estimate(fields: Fields) -> None:
    """Adds the buffers that version 1 lacks. The scenario, which came in version 3, is optional."""
    fields.setdefault("buffers", [])


def _rename(fields: Fields, old: str, new: str) -> None:
    if old in fields:
        fields[new] = fields.pop(old)


RANKING_MODEL = Format(2, _migrate_ranking_model)
TIME_MODEL = Format(3, _migrate_time_model)
RUN = Format(2, _migrate_run)  # Its version also covers the training run's checkpoints.
CROSSVAL = Format(2, _migrate_crossval)
FOLD = Format(2)
CONTEST = Format(1)
CHOICE = Format(2, _migrate_choice)
CALIBRATION = Format(2, _migrate_calibration)
# This is the JSON of an estimate, which a later estimate is checked against.
ESTIMATE = Format(3, _migrate_estimate, unmarked_version=1)
