"""Finds the shardings that XLA would give a program's results, without compiling the program.

XLA leaves that choice to Shardy, whose passes jaxlib can run on a lowered module by themselves.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src import named_sharding, sharding_impls
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy
from jaxlib.mlir.passmanager import PassManager

_PROPAGATION = "builtin.module(sdy-propagation-pipeline)"


def result_shardings(lowering: Any, meshes: Sequence[Mesh]) -> list[Any]:
    """Returns the sharding of each result of a `MeshComputation`.

    Args:
        lowering: the lowered program.
        meshes: the script's own meshes that the program uses. Results lie on one where they can.
    """
    stated = lowering.compile_args["out_shardings"]
    avals = lowering.compile_args["global_out_avals"]
    is_open = [_is_left_to_xla(sharding) for sharding in stated]
    if not any(is_open):
        return list(stated)
    everywhere = replicated(lowering, meshes)
    if everywhere.num_devices == 1:
        return [everywhere if is_left else it for it, is_left in zip(stated, is_open, strict=True)]

    devices = tuple(lowering._device_list)
    module = lowering.stablehlo()
    with module.context:
        propagated = module.operation.clone()
        PassManager.parse(_PROPAGATION).run(propagated)
        symbols = ir.SymbolTable(propagated)
        attributes = _result_attributes(symbols["main"], len(stated))
        shardings = []
        for sharding, aval, attribute in zip(stated, avals, attributes, strict=True):
            if _is_left_to_xla(sharding):
                sharding = _named(attribute, aval.ndim, symbols, devices, meshes) or everywhere
            shardings.append(sharding)
    return shardings


def replicated(lowering: Any, meshes: Sequence[Mesh]) -> Any:
    """Returns the sharding of an array that is whole on each of a program's devices."""
    devices = tuple(lowering._device_list)
    if meshes:
        return NamedSharding(meshes[0], P())
    if len(devices) == 1:
        return sharding_impls.SingleDeviceSharding(devices[0])
    return sharding_impls.GSPMDSharding.get_replicated(devices)


def _is_left_to_xla(sharding: Any) -> bool:
    if isinstance(sharding, NamedSharding):
        return any(axes is P.UNCONSTRAINED for axes in sharding.spec)
    return isinstance(sharding, named_sharding.UnspecifiedValue)


def _result_attributes(function: Any, count: int) -> list[Any]:
    """Returns the Shardy attribute of each of a function's last results, or None if it has none."""
    if "res_attrs" not in function.attributes:
        return [None] * count
    dictionaries = list(function.attributes["res_attrs"])[-count:]  # Effects' tokens come first.
    return [{it.name: it.attr for it in named}.get("sdy.sharding") for named in dictionaries]


def _named(
    attribute: Any, rank: int, symbols: Any, devices: tuple[Any, ...], meshes: Sequence[Mesh]
) -> NamedSharding | None:
    """Converts a Shardy attribute to JAX's form. It returns None if no axis is split."""
    if attribute is None:
        return None
    sharding = sdy.TensorShardingAttr(attribute)
    spec = []
    for dimension in list(sharding.dimension_shardings)[:rank]:
        axes = [sdy.AxisRefAttr(axis).name for axis in sdy.DimensionShardingAttr(dimension).axes]
        spec.append(tuple(axes) or None)
    while spec and spec[-1] is None:
        spec.pop()
    if not spec:
        return None

    description = sharding.mesh_or_ref
    if isinstance(description, ir.FlatSymbolRefAttr):
        description = symbols[description.value].attributes["mesh"]
    mesh_axes = [sdy.MeshAxisAttr(axis) for axis in sdy.MeshAttr(description).axes]
    sizes = {axis.name: axis.size for axis in mesh_axes}
    for mesh in meshes:
        if mesh.shape_tuple == tuple(sizes.items()):
            return NamedSharding(mesh, P(*spec))
    mesh = Mesh(np.array(devices).reshape(*sizes.values()), tuple(sizes))
    return NamedSharding(mesh, P(*spec))
