"""Tracing and lowering for devices that are not there.

A program is traced on stand-in CPU devices. Wherever JAX or Pallas asks what device is present, the
answer is the `Target` that the thread has set with `targeting`. In this file a *target* is always
that device, and never the program that is estimated.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
from jax._src import callback, debugging
from jax._src.interpreters import mlir
from jax.extend.core import ClosedJaxpr, Primitive
from jax.sharding import AbstractDevice, Mesh
from jaxlib import xla_client

from tpugraphs.xla.internals import cudnn
from tpugraphs.xla.internals.pallas import Call, call_of

# JAX takes a CPU device with an ID from this number up to belong to another process.
MOST_CPU_DEVICES = 2048
# These are JAX's names for the platforms, where it chooses the rules that lower a program.
LOWERING_PLATFORMS = {"tpu": "tpu", "gpu": "cuda", "cpu": "cpu"}

# A describer is called once, with a whole program's jaxpr. It returns a function that describes one
# Pallas call, in the text that becomes the backend config of that call's custom call.
Describer = Callable[[ClosedJaxpr], Callable[[Call], str]]


class Target(NamedTuple):
    """The absent device that a thread traces for.

    Attributes:
        platform: "tpu", "gpu" or "cpu".
        kind: what JAX calls its `device_kind`.
        cores: how many cores Pallas is told that it has.
        compute_capability: a GPU's, as in "9.0".
    """

    platform: str
    kind: str
    cores: int | None = None
    compute_capability: str = ""


# This holds each thread's target. Unlike a `threading.local`, it is part of the key of JAX's
# caches, so a trace for one target is never reused for another.
_TARGET = jax.make_user_context(None)
_NO_TARGET = Target("cpu", "cpu")


def _current_target() -> Target:
    return _TARGET.value or _NO_TARGET


class _TargetDevice(AbstractDevice):
    """What Pallas finds when it asks which device is present: always the current target."""

    device_kind = property(lambda _: _current_target().kind)
    num_cores = property(lambda _: _current_target().cores)
    platform = property(lambda _: _current_target().platform)

    def __init__(self) -> None:
        """Sets no fields, since the properties stand in for them."""

    def __hash__(self) -> int:
        return 0  # A hash must not change when the target does.


class _MemoryKind(str):
    """One of a stand-in device's memories, as the string that names its kind.

    JAX both reads a memory's `kind` and compares the memory itself with such a string.
    """

    @property
    def kind(self) -> str:
        return str(self)


class _AbsentDevice:
    """An imitation of a device, which is just enough to lower a program with.

    It is used where there would be too many real CPU devices, each of which costs a thread. It has
    an ID of its own, and takes all its other attributes from one real device.
    """

    def __init__(self, number: int, prototype: jax.Device) -> None:
        self.id = number
        self._prototype = prototype

    def addressable_memories(self) -> list[_MemoryKind]:
        return [_MemoryKind(memory.kind) for memory in self._prototype.addressable_memories()]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._prototype, name)


@cache
def simulated_devices(count: int) -> list[Any]:
    """Returns stand-in devices. They have a client of their own, so `jax.devices()` stays as is."""
    if count > MOST_CPU_DEVICES:
        (prototype,) = simulated_devices(1)
        return [_AbsentDevice(number, prototype) for number in range(count)]
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


def of_any_device(mesh: Mesh) -> Mesh:
    """Changes a mesh in place so that it reports the current target's device, and returns it.

    The same mesh can then be used to trace for any target.
    """
    vars(mesh)["abstract_mesh"] = mesh.abstract_mesh.update(abstract_device=_TargetDevice())
    return mesh


@contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Makes this thread, and no other, trace for the target."""
    mesh = jax.sharding.get_abstract_mesh()
    with ExitStack() as stack:
        stack.enter_context(_TARGET(target))
        if mesh.empty:  # A mesh that the caller has set must stay as it is.
            on_target = mesh.update(abstract_device=_TargetDevice())
            stack.enter_context(jax.sharding.use_abstract_mesh(on_target))
        if target.platform == "gpu":
            stack.enter_context(cudnn.answering_for(target.compute_capability))
        yield


def traced_platform() -> str:
    """Returns the platform that this thread traces for: its target's, or else this machine's."""
    return _TARGET.value.platform if _TARGET.value else jax.default_backend()


def is_for_absent_device() -> bool:
    """Says whether what this thread is tracing will only be estimated, and can never run."""
    return _TARGET.value is not None


def lowered(traced: jax.stages.Traced, describer: Describer) -> jax.stages.Lowered:
    """Lowers a program for this thread's target."""
    platform = traced_platform()
    arguments = _array_arguments(traced) if platform == "gpu" else []
    rules = rules_for(platform, traced.jaxpr, describer, arguments)
    parameters = mlir.LoweringParameters(override_lowering_rules=rules)
    platforms = (LOWERING_PLATFORMS[platform],)
    return traced.lower(lowering_platforms=platforms, _private_parameters=parameters)


def rules_for(
    platform: str, jaxpr: ClosedJaxpr, describer: Describer, arguments: list[cudnn.ArrayArgument]
) -> Any:
    """Returns the lowering rules that replace those which need a real device.

    A callback's rule needs the device's runtime, so a callback is lowered as for a CPU. A Pallas
    kernel becomes a custom call that holds a description of the kernel in place of its code.
    """
    rules: dict[Primitive, Any] = {
        callback.pure_callback_p: _as_for_cpu(callback.pure_callback_lowering),
        callback.io_callback_p: _as_for_cpu(callback.io_callback_lowering),
        debugging.debug_callback_p: _as_for_cpu(debugging.debug_callback_lowering),
        debugging.debug_print_p: _as_for_cpu(debugging.debug_print_lowering_rule),
    }
    pallas = sys.modules.get("jax._src.pallas.pallas_call")
    if pallas and platform != "cpu":  # A program can have a kernel only if Pallas was imported.
        rules[pallas.pallas_call_p] = partial(_lower_kernel, describer(jaxpr))
    if platform == "gpu":
        rules |= cudnn.lowering_rules(arguments)
    return tuple(rules.items())


def _as_for_cpu(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a lowering rule that applies `rule` as if the program were for a CPU."""

    def lower(context: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        cpu_module = context.module_context.replace(platforms=("cpu",), backend=None)
        cpu_context = context.replace(module_context=cpu_module)
        results = rule(cpu_context, *args, **params)
        context.tokens_out = cpu_context.tokens_out  # Ordered effects pass these along.
        return results

    return lower


def _array_arguments(traced: Any) -> list[cudnn.ArrayArgument]:
    """Returns each array argument, with the sharding that `jit` states for it, or else its own."""
    arguments = []
    in_shardings = traced._params["in_shardings"]
    for argument, stated in zip(traced._meta_tys_flat, in_shardings, strict=False):
        if hasattr(argument.aval, "shape"):
            sharding = stated if hasattr(stated, "mesh") else argument.sharding
            arguments.append(cudnn.ArrayArgument(argument.shape, sharding))
    return arguments


def _lower_kernel(
    describe: Callable[[Call], str],
    context: mlir.LoweringRuleContext,
    *operands: Any,
    **params: Any,
) -> Any:
    """Lowers a Pallas kernel to a custom call that holds a description in place of its code."""
    # Pallas numbers the inputs in `input_output_aliases` from 0. But `operands` starts with the
    # sizes of a dynamic grid, so the numbers are shifted past those.
    first_input = params["grid_mapping"].num_dynamic_grid_bounds
    aliases = {first_input + operand: result for operand, result in params["input_output_aliases"]}
    result_types = [
        mlir.aval_to_ir_type(context.module_context, aval) for aval in context.avals_out
    ]
    call = mlir.custom_call(
        "tpu_custom_call",
        result_types=result_types,
        operands=operands,
        backend_config=describe(call_of(params, context.avals_in, context.avals_out)),
        operand_output_aliases=aliases,
        has_side_effect=not context.avals_out,
    )
    return call.results
