"""Shardings for a program that has none, read off the way it uses its arguments.

The first argument holds the parameters. An array that is shaped like one of them, as an optimiser's
moments are, is split like it. Of the other arrays, those that begin like the largest are the batch.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from math import prod
from typing import Any

import jax
from jax.sharding import PartitionSpec

from tpugraphs.base.errors import InputError
from tpugraphs.comparing.splits import Product, Split, destinations, product_of, propagate, viewed
from tpugraphs.xla.internals.flat_program import (
    UNSTACK,
    FlatProgram,
    Node,
    Value,
    feeding,
    flat_program,
)

DATA, MODEL = AXES = ("data", "model")
OPTION = "sharding"
# Whether the parameters are split over the data axis, and over the model axis.
STRATEGIES = {
    "data": (False, False),
    "fsdp": (True, False),
    "tensor": (False, True),
    "fsdp+tensor": (True, True),
}

_CODE = """\
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

mesh = jax.make_mesh({sizes}, {axes}, (AxisType.Auto,) * 2)
specs = {{  # By the end of an array's path.
{specs}
}}


def sharded(path, array):
    name = "args/" + jax.tree_util.keystr(path, simple=True, separator="/")
    ends = [end for end in specs if name.endswith(end)]
    return jax.device_put(array, NamedSharding(mesh, specs[ends[0]])) if ends else array


args = jax.tree.map_with_path(sharded, args)"""

Path = tuple[Any, ...]


def suits(strategy: str, mesh: Mapping[str, int]) -> bool:
    """Whether it makes use of this mesh, in a way that no simpler strategy does."""
    over_data, over_model = STRATEGIES[strategy]
    return over_model == (mesh[MODEL] > 1) and (mesh[DATA] > 1 or not over_data)


def proposed(
    jaxpr: Any, paths: Sequence[Path], strategy: str, mesh: Mapping[str, int]
) -> list[PartitionSpec]:
    """A spec for each of the jaxpr's arguments, whose `paths` are within the tuple of all."""
    flow, (over_data, over_model) = flat_program(jaxpr), STRATEGIES[strategy]
    path_of = dict(zip(flow.arguments, paths, strict=True))
    products = [*filter(product_of, flow.nodes)]
    multiplied = feeding([value for node in products for value in node.inputs])
    first = [value for value, path in path_of.items() if path[0].idx == 0]
    parameters = [value for value in first if value in multiplied]
    if not parameters:
        raise InputError("its first argument holds no parameter of a matmul or a convolution.")
    splits = _tensor_parallel(flow, parameters, mesh) if over_model else {}
    if over_data:
        _spread_over_data(flow, parameters, splits, mesh)
    others = [value for value in flow.arguments if value not in {*parameters} and value.shape]
    for value in others:
        if original := _original(value, parameters, path_of, value in multiplied):
            splits[value] = splits.get(original, {})
    batch = [value for value in others if value not in splits and path_of[value][0].idx]
    size = max(batch, key=lambda value: prod(value.shape)).shape[0] if batch else mesh[DATA]
    if size % mesh[DATA]:
        raise InputError(f"a batch of {size:,} cannot be divided among {mesh[DATA]:,} devices.")
    splits |= {value: {DATA: 0} for value in batch if value.shape[0] == size and mesh[DATA] > 1}
    return [_spec(splits.get(value, {})) for value in flow.arguments]


def code_for(paths: Sequence[Path], specs: Sequence[PartitionSpec], mesh: Mapping[str, int]) -> str:
    """Python that shards `args` so. Each spec goes by the shortest ending that settles it."""
    names = ["args/" + jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    by_ending: dict[str, set[PartitionSpec]] = {}
    for name, spec in zip(names, specs, strict=True):
        for ending in _endings(name):
            by_ending.setdefault(ending, set()).add(spec)
    lines = {}
    for name, spec in zip(names, specs, strict=True):
        ending = next((each for each in _endings(name) if len(by_ending[each]) == 1), name)
        lines[ending] = f"    {ending!r}: P({', '.join(map(repr, spec))}),"
    return _CODE.format(sizes=(*mesh.values(),), axes=(*mesh,), specs="\n".join(lines.values()))


def _endings(name: str) -> list[str]:
    """Shortest first. A number alone tells a reader nothing."""
    endings = [name[place:] for place in reversed(range(len(name))) if name[place] == "/"]
    return [*(each for each in endings if any(map(str.isalpha, each))), name]


def _tensor_parallel(
    flow: FlatProgram, parameters: list[Value], mesh: Mapping[str, int]
) -> dict[Value, Split]:
    """As in Megatron-LM: a matrix is split by columns, unless its input is, and then by rows."""
    chosen: dict[Value, Split] = {}
    splits: dict[Value, Split] = {}
    matrices = {value for value in parameters if len(value.shape) > 1}
    for node in flow.nodes:
        product = product_of(node)
        for side, operand in enumerate(node.inputs if product else ()):
            if product and (matrix := viewed(operand)[-1]) in matrices:
                origins = _origins(operand, mesh[MODEL])
                if matrix not in chosen:
                    dims = [d for d in _preferred(node, product, side, splits) if d in origins]
                    chosen[matrix] = {MODEL: origins[dims[0]]} if dims else {}
                own = chosen[matrix].get(MODEL)
                dims = [dim for dim in origins if origins[dim] == own]
                splits[operand] = {MODEL: dims[0]} if dims else {}
        propagate(node, splits, mesh)
    tables = {viewed(node.inputs[0])[-1] for node in flow.nodes if node.primitive == "gather"}
    divisible = (table for table in tables & matrices if table.shape[-2] % mesh[MODEL] == 0)
    return {table: {MODEL: len(table.shape) - 2} for table in divisible} | chosen


def _preferred(node: Node, product: Product, side: int, splits: dict[Value, Split]) -> list[int]:
    """The dimensions by which this operand may be split, given how the other one is."""
    other, kept = 1 - side, product.kept[side]
    dim = splits.get(node.inputs[other], {}).get(MODEL)
    if dim is None:  # A batch of matrices, as of experts, comes before their columns.
        return [*kept]
    if dim in product.summed[other]:
        return [product.summed[side][product.summed[other].index(dim)]]
    return [own for own in kept if kept[own] == product.kept[other].get(dim)]


def _origins(view: Value, ways: int) -> dict[int, int]:
    """For each dimension of a view that can be split so many ways, that of the array behind it."""
    array, *views = reversed(viewed(view))
    origins = {dim: dim for dim, size in enumerate(array.shape) if size % ways == 0}
    for each in views:
        origins = {
            new: origin
            for dim, origin in origins.items()
            if each.maker
            for new in destinations(each.maker, 0, dim, each)
            if each.shape[new] % ways == 0
        }
    return origins


def _spread_over_data(
    flow: FlatProgram, parameters: list[Value], splits: dict[Value, Split], mesh: Mapping[str, int]
) -> None:
    """Along each matrix's largest free dimension. A scan takes its layers one by one, and whole."""
    stacked = {viewed(node.inputs[0])[-1] for node in flow.nodes if node.primitive == UNSTACK}
    for value in parameters:
        own = splits.setdefault(value, {})
        dims = range(1 if value in stacked else 0, len(value.shape))
        free = [d for d in dims if d not in own.values() and value.shape[d] % mesh[DATA] == 0]
        if len(dims) > 1 and free:
            own[DATA] = max(free, key=lambda dim: value.shape[dim])


def _original(
    value: Value, parameters: list[Value], path_of: Mapping[Value, Path], is_multiplied: bool
) -> Value | None:
    """The parameter that it mirrors. One that reaches a matmul may be data, unless named alike."""

    def shared(other: Value) -> list[Any]:
        pairs = zip(path_of[value][:0:-1], path_of[other][:0:-1], strict=False)
        return [key for key, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    alike = [other for other in parameters if other.shape == value.shape]
    best = max(alike, key=lambda other: len(shared(other)), default=None)
    is_named_alike = best is not None and any(hasattr(key, "key") for key in shared(best))
    return best if is_named_alike or not is_multiplied else None


def _spec(split: Split) -> PartitionSpec:
    axes = {dim: axis for axis, dim in split.items()}
    return PartitionSpec(*(axes.get(dim) for dim in range(max(axes, default=-1) + 1)))
