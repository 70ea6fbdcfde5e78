"""Makes JAX take a client of CPU devices for the devices of a slice, in this whole process.

This cannot be undone, so it is only for the process in which a user's script runs. The devices stay
real CPU devices, which hold arrays and run small programs. Only what they say of themselves
changes. The script still finds a true CPU as `jax.devices("cpu")`.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
from jax._src import distributed, xla_bridge
from jaxlib import xla_client

from tpugraphs.xla.internals import cudnn
from tpugraphs.xla.internals.absent import Target

# A script may set these. They would change the devices, or the form in which programs are lowered.
_FIXED_SETTINGS = ("jax_num_cpu_devices", "jax_use_shardy_partitioner")
_BACKEND_NAMES = {"tpu": ("tpu",), "gpu": ("cuda", "gpu"), "cpu": ("cpu",)}


class Place(NamedTuple):
    """Where a device lies in a cluster. The fields have the names that JAX's devices give them."""

    slice_index: int
    coords: tuple[int, ...]
    core_on_chip: int


def disguise(target: Target, places: Sequence[Place], memory_bytes: int) -> None:
    """Gives JAX a default backend with one device of the target's kind at each place."""
    # XLA reads its flags once, and aborts on any that only a TPU's or a GPU's build knows.
    with patch.dict(os.environ, XLA_FLAGS=""):
        host = xla_client.make_cpu_client(num_devices=1)
        client = xla_client.make_cpu_client(num_devices=len(places))
        xla_client.CompileOptions()
    _describe_devices(client, target, places, memory_bytes)
    _install_backends(client, host, target.platform)
    _ignore_other_hosts()
    _ignore_fixed_settings()
    if target.platform == "gpu":
        cudnn.answer_always_for(target.compute_capability)


def _describe_devices(
    client: Any, target: Target, places: Sequence[Place], memory_bytes: int
) -> None:
    statistics = {"bytes_limit": memory_bytes, "bytes_in_use": 0, "peak_bytes_in_use": 0}
    answers: dict[str, Callable[[Any], object]] = {
        "platform": lambda _: target.platform,
        "device_kind": lambda _: target.kind,
        "slice_index": lambda device: places[device.id].slice_index,
        "memory_stats": lambda _: statistics.copy,
    }
    if target.platform == "tpu":
        answers["coords"] = lambda device: list(places[device.id].coords)
        answers["core_on_chip"] = lambda device: places[device.id].core_on_chip
        answers["num_cores"] = lambda _: target.cores
    elif target.platform == "gpu":
        answers["compute_capability"] = lambda _: target.compute_capability
        answers["core_count"] = lambda _: target.cores
    answers["__repr__"] = lambda device: lambda: f"{target.platform.title()}Device(id={device.id})"
    answers["__str__"] = lambda device: lambda: f"{target.platform}:{device.id}"

    def is_disguised(device: Any) -> bool:
        return device.client is client

    for name, answer in answers.items():
        _override(xla_client.Device, name, answer, is_disguised)
    _override(xla_client.Client, "platform", lambda _: target.platform, lambda it: it is client)


def _override(
    owner: type, name: str, answer: Callable[[Any], object], applies: Callable[[Any], bool]
) -> None:
    """Gives some instances of one of jaxlib's classes another value of an attribute."""
    original = vars(owner).get(name)

    def value_of(instance: Any) -> object:
        if applies(instance):
            return answer(instance)
        if original is None:
            raise AttributeError(name)
        return original.__get__(instance)

    setattr(owner, name, property(value_of))


def _install_backends(client: Any, host: Any, platform: str) -> None:
    names = _BACKEND_NAMES[platform]
    backends = {"cpu": host, names[0]: client}

    def backend_named(name: Any = None) -> Any:
        if name is None or name in names:
            return client
        if not isinstance(name, str):  # It is a client already.
            return name
        if name not in backends:
            raise RuntimeError(f"Unknown backend {name}. Available backends are {list(backends)}")
        return backends[name]

    vars(xla_bridge).update(backends=lambda: backends, _get_backend_uncached=backend_named)


def _ignore_other_hosts() -> None:
    """Makes `jax.distributed.initialize` do nothing, since this process stands for all hosts."""
    for module in (distributed, jax.distributed):
        vars(module).update(initialize=lambda *_, **__: None, shutdown=lambda: None)


def _ignore_fixed_settings() -> None:
    update = jax.config.update
    update("jax_use_shardy_partitioner", True)

    def update_unless_fixed(name: str, value: object) -> None:
        if name not in _FIXED_SETTINGS:
            update(name, value)

    vars(jax.config)["update"] = update_unless_fixed
