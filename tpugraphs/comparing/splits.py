"""How a mesh's axes, once they split some arrays, carry on to those computed from them."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from tpugraphs.xla.internals.flat_program import (
    CARRY,
    STACK,
    TO_GLOBAL,
    TO_LOCAL,
    UNSTACK,
    Node,
    Value,
)

Split = dict[str, int]  # For each mesh axis that splits an array, the dimension that it splits.

# These only relabel or repeat the entries of their one operand.
VIEWS = {
    *("convert_element_type", "transpose", "reshape", "broadcast_in_dim", "squeeze", "copy"),
    *("sharding_constraint", "reshard", "stop_gradient", "name", UNSTACK),
}
_OPAQUE = {"while", "cond", "pallas_call", TO_LOCAL}


class Product(NamedTuple):
    """A dot or a convolution. Each field but `flops` has an entry for either operand.

    Attributes:
        summed: its contracted dimensions, in matching order.
        kept: where its other dimensions go in the result. Those of a batch go to the same place.
    """

    summed: tuple[tuple[int, ...], ...]
    kept: tuple[dict[int, int], ...]
    flops: float


def product_of(node: Node) -> Product | None:
    if node.primitive == "dot_general":
        summed, batches = node.params["dimension_numbers"]
        kept, first = [], len(batches[0])
        for operand, own, batch in zip(node.inputs, summed, batches, strict=True):
            free = [dim for dim in range(len(operand.shape)) if dim not in (*own, *batch)]
            kept.append({dim: place for place, dim in enumerate(batch)})
            kept[-1] |= {dim: first + place for place, dim in enumerate(free)}
            first += len(free)
        depth = prod(node.inputs[0].shape[dim] for dim in summed[0])
        return Product(summed, tuple(kept), 2 * depth * prod(node.outputs[0].shape))
    if node.primitive == "conv_general_dilated":
        image, kernel, output = node.params["dimension_numbers"]
        (given, taps), made = (each.shape for each in node.inputs), node.outputs[0].shape
        # Padding and dilation may leave out any number of taps, but for those that are sure.
        sides = zip(image[2:], kernel[2:], output[2:], strict=True)
        pairs = prod(prod(sorted((given[i], taps[k], made[o]))[:2]) * 0.75 for i, k, o in sides)
        flops = 2 * pairs * made[output[0]] * made[output[1]] * taps[kernel[1]]
        kept_axes = {image[0]: output[0]}, {kernel[0]: output[1]}
        return Product(((image[1],), (kernel[1],)), kept_axes, flops)
    return None


def split_by(spec: Any) -> Split:
    """
    >>> split_by([None, ("data", "model")])
    {'data': 1, 'model': 1}
    """
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return {axis: dim for dim, axes in enumerate(entries) for axis in axes if isinstance(axis, str)}


def propagate(node: Node, splits: dict[Value, Split], mesh: Mapping[str, int]) -> None:
    """Adds the splits of its outputs. Where operands disagree, the larger has its way."""
    if node.primitive in ("sharding_constraint", "reshard", TO_GLOBAL):
        stated = node.params.get("sharding") or node.params.get("dst_sharding")
        splits[node.outputs[0]] = split_by(getattr(stated, "spec", node.params.get("spec", ())))
        return
    places = [place for place, value in enumerate(node.inputs) if splits.get(value)]
    places.sort(key=lambda place: -prod(node.inputs[place].shape))
    for output in () if node.primitive in _OPAQUE else node.outputs:
        own = splits[output] = {}
        for place in places:
            taken = {*own.values()}
            for axis, dim in splits[node.inputs[place]].items():
                for new in destinations(node, place, dim, output):
                    ways = prod(mesh.get(other, 1) for other in own if own[other] == new)
                    if new not in taken and output.shape[new] % (ways * mesh.get(axis, 1)) == 0:
                        own.setdefault(axis, new)


def destinations(node: Node, place: int, dim: int, output: Value) -> list[int]:
    """The dimensions of an output that a dimension of this operand becomes."""
    name, params, shape = node.primitive, node.params, node.inputs[place].shape
    if product := product_of(node):
        return [product.kept[place][dim]] if dim in product.kept[place] else []
    if name == "reshape":  # Only the outermost part of a dimension keeps its split.
        before, sizes = prod(shape[:dim]), enumerate(output.shape)
        return [new for new, size in sizes if size > 1 and prod(output.shape[:new]) == before]
    if name == "transpose":
        return [params["permutation"].index(dim)]
    if name == "broadcast_in_dim":
        return [params["broadcast_dimensions"][dim]] if place == 0 else []
    if name == "gather":
        return _gathered(params["dimension_numbers"], place, dim, len(shape), len(output.shape))
    if name == STACK:
        return [dim + 1]
    if len(shape) == len(output.shape):  # Most, like a sum or a slice, leave each where it is.
        return [dim] if name == CARRY or shape[dim] > 1 else []
    dropped = (0,) if name == UNSTACK else params.get("axes") or params.get("dimensions") or ()
    kept = [each for each in range(len(shape)) if each not in dropped]
    return [kept.index(dim)] if dim in kept and len(kept) == len(output.shape) else []


def _gathered(numbers: Any, place: int, dim: int, rank: int, output_rank: int) -> list[int]:
    if place == 1:  # The indices, whose last dimension holds each index.
        return [new for new in range(output_rank) if new not in numbers.offset_dims][dim : dim + 1]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [each for each in range(rank) if each not in dropped]
    return [numbers.offset_dims[kept.index(dim)]] if dim in kept else []


def viewed(value: Value) -> list[Value]:
    """It, and each value that it is a view of in turn."""
    chain = [value]
    while (maker := chain[-1].maker) and maker.primitive in VIEWS:
        chain.append(maker.inputs[0])
    return chain
