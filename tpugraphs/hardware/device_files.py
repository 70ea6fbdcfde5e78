"""Reads a device that a user describes, in a TOML file with one table as in `devices.toml`.

Most of this module catches figures in the wrong unit, which would otherwise give estimates that
look plausible and are a thousand times off. What a GPU's file leaves out is filled in from
`assumptions/cards.py`.
"""

import json
import re
import reprlib
from collections.abc import Collection
from dataclasses import fields, replace
from functools import cache
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from tpugraphs.assumptions.cards import USUAL_CARD
from tpugraphs.base.errors import InputError, reading
from tpugraphs.base.files import read_toml
from tpugraphs.hardware.devices import Device, checked_device

_COMMON_KEYS = ("matrix_flops", "memory_bandwidth", "memory_gib")
_REQUIRED_KEYS = {
    "gpu": (*_COMMON_KEYS, "cores", "compute_capability"),
    "tpu": (*_COMMON_KEYS, "matrix_size", "vector_ops", "link_bandwidth", "host_bandwidth"),
}
# A `Device` cannot be made without these fields, but a GPU's file may leave them out.
_GPU_DEFAULTS = {
    "matrix_size": USUAL_CARD.card_matrix_size,
    "vector_ops": 1e13,  # This is a placeholder, which `_completed_gpu` replaces.
    "link_bandwidth": USUAL_CARD.card_slot_bandwidth,
    "host_bandwidth": USUAL_CARD.card_slot_bandwidth,
}
# From here up, a whole number is a compute capability without its point, as in "sm_86".
_LEAST_CAPABILITY_WITHOUT_POINT = 30
_LONGEST_NAME = 60  # Characters. A device's name is printed in tables and messages.


class _Unit(NamedTuple):
    """A key's unit, and its range over the accelerators that exist or are rumoured."""

    name: str
    least: float
    most: float


_FLOPS = "FLOP/s (500 TFLOP/s is 5e14)"
_BANDWIDTH = "bytes a second (900 GB/s is 9e11)"
_UNITS = {
    "matrix_flops": _Unit(_FLOPS, 1e10, 1e18),
    "vector_ops": _Unit("operations a second (30 TOP/s is 3e13)", 1e9, 1e17),
    "memory_bandwidth": _Unit(_BANDWIDTH, 1e9, 1e17),
    "link_bandwidth": _Unit(_BANDWIDTH, 1e9, 1e14),
    "host_bandwidth": _Unit(_BANDWIDTH, 1e9, 1e13),
    "dcn_bandwidth": _Unit("bytes a second (400 Gbit/s is 5e10)", 1e8, 2e12),
    "memory_gib": _Unit("GiB (81,920 MiB is 80)", 0.1, 16_000),
    "on_chip_mib": _Unit("MiB (51,200 KiB is 50)", 0.1, 2000),
    "clock_hz": _Unit("hertz (940 MHz is 9.4e8)", 1e8, 2e10),
    "cores": _Unit("whole cores (a GPU's are streaming multiprocessors, not CUDA cores)", 1, 2000),
}


class _Ratio(NamedTuple):
    """The range of one key's value over another's.

    Devices differ more than a thousandfold in size, but far less in their proportions. So a ratio
    catches a wrong unit that the range of a single key cannot.
    """

    key: str
    other_key: str
    least: float
    most: float


_RATIOS = (
    # A chip whose memory is all SRAM has about 2, an old card 20, and a TPU v1 2,700.
    _Ratio("matrix_flops", "memory_bandwidth", 1, 1e4),
    # A card without a matrix unit has 2, and a TPU 7x 128.
    _Ratio("matrix_flops", "vector_ops", 0.5, 1000),
    # Most devices read their whole memory 10 to 50 times a second, and the slowest about once.
    _Ratio("memory_bandwidth", "memory_gib", 2e8, inf),
    # A link that is far faster than memory could not be fed.
    _Ratio("link_bandwidth", "memory_bandwidth", 0, 4),
)
_GPU_RATIOS = (
    # No card reads its whole memory more than about a thousand times a second.
    _Ratio("memory_bandwidth", "memory_gib", 0, 1e12),
    # A lower rate for each core means that CUDA cores were counted.
    _Ratio("matrix_flops", "cores", 2e10, inf),
)


class _MatmulType(NamedTuple):
    """A pattern of a type's spellings, and the range of its rate over `matrix_flops`."""

    spellings: str
    least: float
    most: float


_MATMUL_TYPES = {
    "f4": _MatmulType(r"(nv|mx)?(f|fp|float)4(_?e2m1\w*)?", 0.02, 64),
    "s4": _MatmulType(r"(s|u|i|int|uint)4", 0.02, 64),
    "f8": _MatmulType(r"(mx)?(f|fp|float)8(_?e\dm\d\w*)?", 0.02, 64),
    "s8": _MatmulType(r"(s|u|i|int|uint)8", 0.02, 64),
    "bf16": _MatmulType(r"(bf|bfloat|f|fp|float)16|half", 1, 1),
    "tf32": _MatmulType(r"(tf|tensorfloat)32", 0.003, 2),
    "f32": _MatmulType(r"(f|fp|float)32|single", 0.003, 2),
    "f64": _MatmulType(r"(f|fp|float)64|double", 1e-4, 2),
}


def read_device(path: Path) -> Device:
    """Returns the device that a TOML file describes.

    The device is a GPU if it has a `compute_capability` or its name begins with "gpu". Any other
    device is treated as a TPU.
    """
    with reading(path):
        name, table = _only_table(read_toml(path), path.stem)
        is_gpu = "compute_capability" in table or name.startswith("gpu")
        platform = "gpu" if is_gpu else "tpu"
        _check_keys(table, platform)
        _check_units(table)
        _check_ratios(table, platform)
        table["other_flops"] = _other_flops(table, platform)
        if is_gpu:
            table["compute_capability"] = _compute_capability(table["compute_capability"])
        short_name = name.removeprefix("gpu-").removeprefix("tpu-")[:_LONGEST_NAME]
        return _cached_device(f"{platform}-{short_name}", json.dumps(table, default=str))


def _only_table(content: dict[str, Any], file_stem: str) -> tuple[str, dict[str, Any]]:
    """Returns the device's name and keys. Without a header, the file's name is the device's."""
    if not content:
        raise InputError("is empty. Give a device's rates and sizes.")
    if not all(isinstance(value, dict) for value in content.values()):
        return file_stem, content
    if len(content) > 1:
        raise InputError(
            f"has {len(content)} tables. Give one device, with any `other_flops` inside its table."
        )
    return next(iter(content.items()))


def _check_keys(table: dict[str, Any], platform: str) -> None:
    """Refuses a table that lacks a required key, or has an unknown one."""
    missing = [key for key in _REQUIRED_KEYS[platform] if key not in table]
    if missing:
        raise InputError(
            f"lacks {', '.join(missing)}. A GPU needs {', '.join(_REQUIRED_KEYS['gpu'])}, and "
            f"another device {', '.join(_REQUIRED_KEYS['tpu'])}."
        )
    known_keys = {field.name for field in fields(Device)} - {"name", "model_assumptions"}
    unknown = sorted(set(table) - known_keys)
    if unknown:
        raise InputError(f"has the key {unknown[0][:80]}, which no device has.")


def _check_units(table: dict[str, Any]) -> None:
    """Refuses a value that lies outside its key's range. Only `on_chip_mib` may also be 0."""
    for key, value in table.items():
        unit = _UNITS.get(key)
        if unit is None or (key == "on_chip_mib" and value == 0):
            continue
        if not _is_number_within(value, unit.least, unit.most):
            raise InputError(
                f"{key} is {_shown(value)}. Give it in {unit.name}, as a number from "
                f"{unit.least:g} to {unit.most:g}, without quotes."
            )


def _check_ratios(table: dict[str, Any], platform: str) -> None:
    """Refuses two values whose proportion no device has."""
    ratios = _RATIOS + _GPU_RATIOS if platform == "gpu" else _RATIOS
    for key, other_key, least, most in ratios:
        if key not in table or other_key not in table:
            continue
        if not least <= table[key] / table[other_key] <= most:
            raise InputError(
                f"{key} is {table[key]:g} and {other_key} is {table[other_key]:g}, which no device "
                f"has together. Give {key} in {_UNITS[key].name}, and {other_key} in "
                f"{_UNITS[other_key].name}."
            )


def _other_flops(table: dict[str, Any], platform: str) -> dict[str, float]:
    """Returns the rates that the table gives, by the names that `Device.flops_in` knows."""
    stated = table.get("other_flops", {})
    if not isinstance(stated, dict):
        raise InputError(f"other_flops is {_shown(stated)}. Give a table, as in {{ fp8 = 1e15 }}.")
    rates: dict[str, float] = {}
    for spelling, rate in stated.items():
        key = f"other_flops.{spelling[:80]}"
        matmul_type = _matmul_type(spelling)
        if platform == "tpu" and matmul_type in ("tf32", "f32", "f64"):
            raise InputError(
                f"has {key}, but a TPU multiplies that type in several passes of bfloat16, so its "
                "rate follows from matrix_flops. Leave it out."
            )
        _check_rate(key, rate, matmul_type, table["matrix_flops"])
        earlier_rate = rates.setdefault(matmul_type, rate)
        if earlier_rate != rate:
            raise InputError(f"{key} gives {matmul_type} a second rate. Give only one.")
    rates.pop("bf16", None)  # This rate only repeats `matrix_flops`.
    return rates


def _matmul_type(spelling: str) -> str:
    """Returns our name for a type that a user has spelled, such as "f8" for "fp8_e4m3"."""
    for name, matmul_type in _MATMUL_TYPES.items():
        if re.fullmatch(matmul_type.spellings, spelling.lower()):
            return name
    raise InputError(
        f"other_flops has the type {spelling[:80]}, which is not known. The types are fp4, int4, "
        "fp8, int8, bf16, tf32, fp32 and fp64."
    )


def _check_rate(key: str, rate: object, matmul_type: str, matrix_flops: float) -> None:
    """Refuses a rate of `other_flops` that is out of proportion to `matrix_flops`."""
    least = _MATMUL_TYPES[matmul_type].least * matrix_flops
    most = _MATMUL_TYPES[matmul_type].most * matrix_flops
    if _is_number_within(rate, least, most):
        return
    if matmul_type == "bf16":
        raise InputError(
            f"{key} is {_shown(rate)}, but all 16-bit matmuls run at matrix_flops, which is "
            f"{matrix_flops:g}. Give that rate once, as matrix_flops, in {_FLOPS}."
        )
    raise InputError(
        f"{key} is {_shown(rate)}. Give it in {_FLOPS}. With this matrix_flops, that is a number "
        f"from {least:g} to {most:g}, without quotes."
    )


def _compute_capability(value: object) -> str:
    """Returns a compute capability as NVIDIA's tables write it.

    >>> [_compute_capability(value) for value in (9, 8.6, "12", 89, "sm_100a")]
    ['9.0', '8.6', '12.0', '8.9', '10.0']
    """
    match = re.fullmatch(r"(?:sm_?)?([1-9]\d{0,2})(?:\.(\d))?[af]?", str(value).strip().lower())
    if match:
        digits, decimal = match.groups()
        if int(digits) < _LEAST_CAPABILITY_WITHOUT_POINT:
            return f"{digits}.{decimal or 0}"
        if not decimal:
            return f"{digits[:-1]}.{digits[-1]}"
    raise InputError(f"compute_capability is {_shown(value)}. Give a version, such as 8.6 or 9.0.")


def _is_number_within(value: object, least: float, most: float) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return least <= value <= most


def _shown(value: object) -> str:
    """Returns a value from the file as a message shows it, shortened if it is long."""
    return f"{value:g}" if isinstance(value, float) else reprlib.repr(value)


@cache
def _cached_device(name: str, table_json: str) -> Device:
    """Returns the same object for the same table, since much is cached by its device."""
    table = json.loads(table_json)
    device = checked_device(name, _GPU_DEFAULTS | table)  # A TPU's table overrides all defaults.
    if device.platform == "gpu":
        return _completed_gpu(device, stated_keys=table)
    return _completed_tpu(device)


def _completed_gpu(gpu: Device, stated_keys: Collection[str]) -> Device:
    """Fills in what the file leaves out, as is usual for a card of its generation on PCIe."""
    if "vector_ops" not in stated_keys:
        vector_ops = gpu.cores * USUAL_CARD.card_lanes_per_core * USUAL_CARD.card_clock_hz
        gpu = replace(gpu, vector_ops=vector_ops)
    if "on_chip_mib" not in stated_keys:
        gpu = replace(gpu, on_chip_mib=USUAL_CARD.card_l2_mib)
    return replace(
        gpu,
        other_flops={**_usual_other_flops(gpu), **gpu.other_flops},
        per_host=gpu.per_host or USUAL_CARD.cards_per_host,
        dcn_bandwidth=gpu.dcn_bandwidth or USUAL_CARD.card_network_bandwidth,
    )


def _usual_other_flops(gpu: Device) -> dict[str, float]:
    """Returns the rate of each matmul type, in the usual proportions of the card's generation."""
    capability = float(gpu.compute_capability)
    # float32 is multiplied on the vector unit, where one operation is a multiply-add.
    float32_flops = gpu.other_flops.get("f32", min(2 * gpu.vector_ops, gpu.matrix_flops))
    eight_bit_flops = USUAL_CARD.card_eight_bit_speedup * gpu.matrix_flops
    rates = {
        "s8": eight_bit_flops,
        "tf32": float32_flops,
        "f32": float32_flops,
        "f64": float32_flops / USUAL_CARD.card_float64_slowdown,
    }
    if capability >= USUAL_CARD.first_tf32_capability:
        rates["tf32"] = gpu.matrix_flops / USUAL_CARD.card_tf32_slowdown
    if capability >= USUAL_CARD.first_float8_capability:
        rates["f8"] = eight_bit_flops
    return rates


def _completed_tpu(tpu: Device) -> Device:
    """Fills in a TPU's topologies, and the chip that JAX takes it for when it places a mesh."""
    single_chip = "1x1x1" if tpu.axes == 3 else "1x1"
    topologies = tpu.topologies or (single_chip,)
    axis_counts = {topology.count("x") + 1 for topology in topologies}
    if len(axis_counts) > 1:
        raise InputError("has topologies of both two and three axes.")
    similar_chip = "TPU7x" if tpu.devices_per_chip > 1 else "TPU v5 lite"
    kinds = tpu.kinds or (similar_chip,)
    return replace(tpu, topologies=topologies, axes=axis_counts.pop(), kinds=kinds)
