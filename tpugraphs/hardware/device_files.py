"""A device that a user describes, in a TOML file with one table like those of `devices.toml`."""

import json
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from tpugraphs.base.errors import InputError, reading
from tpugraphs.base.files import read_toml
from tpugraphs.hardware.devices import Device, checked_device

_OF_ANY = ("matrix_flops", "memory_bandwidth", "memory_gib")
_USUAL = {"matrix_size": 64, "vector_ops": 1e13, "link_bandwidth": 3.2e10, "host_bandwidth": 3.2e10}
_NEEDED = {"gpu": (*_OF_ANY, "cores", "compute_capability"), "tpu": (*_OF_ANY, *_USUAL)}
_LANES, _USUAL_CLOCK = 128, 1.8e9  # Of a GPU's core.


def read_device(path: Path) -> Device:
    """It is a GPU if it has a `compute_capability`, or is named like one. Otherwise it is a TPU."""
    with reading(path):
        name, table = path.stem, read_toml(path)
        if len(table) == 1 and isinstance(inner := next(iter(table.values())), dict):
            name, table = next(iter(table)), inner
        elif table and all(isinstance(each, dict) for each in table.values()):
            raise InputError(f"has {len(table)} tables. Give one device.")
        platform = "gpu" if "compute_capability" in table or name.startswith("gpu") else "tpu"
        if missing := [key for key in _NEEDED[platform] if key not in table]:
            raise InputError(
                f"lacks {', '.join(missing)}. A GPU needs {', '.join(_NEEDED['gpu'])}, and "
                f"another device {', '.join(_NEEDED['tpu'])}."
            )
        if unknown := sorted({*table} - {each.name for each in fields(Device)[1:]}):
            raise InputError(f"has the key {unknown[0][:80]}, which no device has.")
        own = name.removeprefix("gpu-").removeprefix("tpu-")[:60]
        return _device(f"{platform}-{own}", json.dumps(table, default=str))


@cache
def _device(name: str, described: str) -> Device:
    """The same object for the same description, since much is cached by its device."""
    given = checked_device(name, _USUAL | (table := json.loads(described)))
    derived = _of_a_gpu(given) if given.platform == "gpu" else _of_a_tpu(given)
    return replace(given, **{key: x for key, x in derived.items() if key not in table})


def _of_a_gpu(given: Device) -> dict[str, Any]:
    """As is usual for a card of its generation, on PCIe."""
    vector_ops, peak = given.cores * _LANES * _USUAL_CLOCK, given.matrix_flops
    rates = {"s8": 2 * peak, "tf32": peak / 2, "f32": 2 * vector_ops, "f64": vector_ops / 32}
    rates |= {"f8": 2 * peak} if float(given.compute_capability) >= 8.9 else {}
    hosts = {"per_host": 8, "dcn_bandwidth": 2.5e10}
    return {"vector_ops": vector_ops, "other_flops": rates, "on_chip_mib": 50.0, **hosts}


def _of_a_tpu(given: Device) -> dict[str, Any]:
    topologies = given.topologies or ("x".join("1" * max(2, given.axes)),)
    if len(axes := {text.count("x") + 1 for text in topologies}) > 1:
        raise InputError("has topologies of both two and three axes.")
    return {"topologies": topologies, "axes": axes.pop(), "kinds": ("TPU v5 lite",)}
