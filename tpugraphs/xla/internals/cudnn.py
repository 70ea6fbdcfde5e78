"""Tracing and lowering cuDNN's attention, which `jax.nn.dot_product_attention` calls.

JAX may rename any of what this reaches for. So each name is looked up only when a program is traced
for a GPU, and one that is missing harms only the programs that call cuDNN.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from math import prod
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
from jax._src.interpreters import mlir
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec as P

_MODULE = "jax._src.cudnn.fused_attention_stablehlo"
_PRIMITIVES = ("_dot_product_attention_fwd_p_wrapper", "_dot_product_attention_bwd_p_wrapper")
_CUDNN_VERSION = 91_000  # An absent GPU claims to have cuDNN 9.10.
_BIAS_POSITION = 3  # The bias, and its gradient, come after the query, the key and the value.
_PATCH_LOCK = threading.RLock()


class ArrayArgument(NamedTuple):
    """One of a program's arguments, with its sharding, which may be unspecified."""

    shape: tuple[int, ...]
    sharding: Any


def is_forward(primitive: Primitive) -> bool:
    """Says whether this primitive is the forward pass of cuDNN's attention."""
    return primitive.name.startswith("dot_product_attention_fwd")


@contextmanager
def answering_for(capability: str) -> Iterator[None]:
    """Answers JAX's questions about the GPU as one of this compute capability would.

    JAX asks them as it traces. Other threads still get the true answers.
    """
    module = _attention_module()
    with _PATCH_LOCK, ExitStack() as patches:
        for name, answer in _answers(capability).items():
            if hasattr(module, name):
                replacement = _in_this_thread(answer, elsewhere=getattr(module, name))
                patches.enter_context(patch.object(module, name, replacement))
        yield


def answer_always_for(capability: str) -> None:
    """Answers as `answering_for` does, but in every thread and from now on."""
    vars(_attention_module()).update(_answers(capability))


def lowering_rules(arguments: list[ArrayArgument]) -> dict[Primitive, Callable[..., Any]]:
    """Returns rules that lower cuDNN's attention with its partitioning already done.

    JAX partitions it by a callback into this process, which a compiler's child cannot reach. So it
    is split in the way that the program's `arguments` suggest: its batch as theirs is, and its
    heads over the mesh's other axes.
    """
    module = _attention_module()
    primitives = [getattr(module, name) for name in _PRIMITIVES if hasattr(module, name)]
    sharded = [argument for argument in arguments if isinstance(argument.sharding, NamedSharding)]
    return {primitive: partial(_lower, primitive.impl, sharded) for primitive in primitives}


def _answers(capability: str) -> dict[str, Callable[..., Any]]:
    return {
        "check_cudnn_version": lambda: _CUDNN_VERSION,
        "check_compute_capability": lambda least: float(capability) >= float(least),
        "is_cuda_compute_capability_equal": lambda _: False,
    }


def _attention_module() -> Any:
    """Returns JAX's module for cuDNN's attention, or None if it has moved."""
    try:
        return import_module(_MODULE)
    except ImportError:
        return None


def _in_this_thread(
    function: Callable[..., Any], elsewhere: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a function that is `function` in the present thread, and `elsewhere` in others."""
    thread = threading.get_ident()

    def dispatch(*args: Any) -> Any:
        if threading.get_ident() == thread:
            return function(*args)
        return elsewhere(*args)

    return dispatch


def _lower(
    implementation: Callable[..., Any],
    arguments: list[ArrayArgument],
    context: mlir.LoweringRuleContext,
    *operands: Any,
    **params: Any,
) -> Any:
    attention: Callable[..., Any] = partial(implementation, **params)
    is_in_shard_map = getattr(context.module_context.axis_context, "manual_axes", None)
    if arguments and not is_in_shard_map and arguments[0].sharding.mesh.size > 1:
        attention = _partitioned(attention, arguments, context, params["layout"])
    return mlir.lower_fun(attention, multiple_results=True)(context, *operands)


def _partitioned(
    attention: Callable[..., Any], arguments: list[ArrayArgument], context: Any, layout: int
) -> Callable[..., Any]:
    """Returns the attention inside a `shard_map` that splits its batch and its heads."""
    mesh = arguments[0].sharding.mesh
    has_heads_first = layout == _attention_module().AttentionLayout.BNTH.value
    heads_axis = 1 if has_heads_first else 2
    query, key = context.avals_in[:2]
    batch = query.shape[0]
    kv_heads = key.shape[heads_axis]

    over_batch = _batch_mesh_axes(arguments, batch)
    over_heads = [name for name in mesh.axis_names if name not in over_batch]
    while kv_heads % prod(mesh.shape[name] for name in over_heads):
        over_heads.pop(0)

    def spec_of(aval: Any, position: int) -> P:
        if aval.ndim < 3:
            return P(over_batch) if aval.shape[:1] == (batch,) else P()
        # Queries, keys, values and their gradients have the layout. In others, heads come second.
        has_layout = aval.ndim != 3 and position != _BIAS_POSITION
        mesh_axes = {0: over_batch, (heads_axis if has_layout else 1): tuple(over_heads)}
        entries = [
            mesh_axes.get(axis) if size > 1 else None for axis, size in enumerate(aval.shape)
        ]
        return P(*entries)

    in_specs = tuple(spec_of(aval, position) for position, aval in enumerate(context.avals_in))
    out_specs = tuple(spec_of(aval, position) for position, aval in enumerate(context.avals_out))
    return jax.shard_map(
        lambda *arrays: tuple(attention(*arrays)),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        check_vma=False,
    )


def _batch_mesh_axes(arguments: list[ArrayArgument], batch: int) -> tuple[str, ...]:
    """Returns the mesh axes that split the batch.

    They are those of the last argument with `batch` split rows, since a step takes its weights
    first. Without such an argument, they are as many of the mesh's first axes as divide the batch.
    """
    for argument in reversed(arguments):
        if argument.shape[:1] != (batch,):
            continue
        row_axes = next(iter(argument.sharding.spec), None)
        if row_axes:
            return (row_axes,) if isinstance(row_axes, str) else tuple(row_axes)
    mesh = arguments[0].sharding.mesh
    names = list(mesh.axis_names)
    while batch % prod(mesh.shape[name] for name in names):
        names.pop()
    return tuple(names)
