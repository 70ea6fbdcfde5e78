"""Low-rank adapters (LoRA): two thin matrices whose product is added to a frozen one."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec as P

from tpugraphs.programs.transformer.dimensions import LayerKind, Weight, layer_weights
from tpugraphs.programs.transformer.matmuls import Adapted, Weights, dequantised
from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.programs.transformer.sharding import gathered


def adapters_of(setup: Setup, layer_kind: LayerKind) -> dict[str, tuple[Weight, Weight]]:
    """Returns the matrix that narrows and the one that widens, for each of a layer's targets."""
    adapters = {}
    for name, weight in layer_weights(setup.model, layer_kind).items():
        if name.removeprefix("expert_") not in setup.adapted:
            continue
        experts = int(name.startswith("expert_"))
        cut = experts + (2 if name == "out" else 1)  # The inputs' axes end here.
        narrowing = Weight((*weight.shape[:cut], setup.lora_rank), (*weight.axes[:cut], None))
        widening = Weight(
            (*weight.shape[:experts], setup.lora_rank, *weight.shape[cut:]),
            (*weight.axes[:experts], None, *weight.axes[cut:]),
        )
        adapters[name] = (narrowing, widening)
    return adapters


def abstract_adapters(setup: Setup) -> dict[str, Any]:
    """Returns all adapters in float32, stacked under "layers" as the weights are."""

    def stacked(layers: int, weight: Weight) -> ShapeDtypeStruct:
        sharding = NamedSharding(setup.mesh, P(None, *setup.stored(weight)))
        return ShapeDtypeStruct((layers, *weight.shape), jnp.float32, sharding=sharding)

    stacks = [
        {
            name: [stacked(n, part) for part in pair]
            for name, pair in adapters_of(setup, kind).items()
        }
        for kind, n in setup.stacks
    ]
    return {"layers": stacks}


def with_adapters(frozen: Weights, adapters: Weights) -> Weights:
    """Returns the whole model, with each stack's adapters under its key "adapters"."""
    pairs = zip(frozen["layers"], adapters["layers"], strict=True)
    return {**frozen, "layers": [stack | {"adapters": adapted} for stack, adapted in pairs]}


def adapted(setup: Setup, layer_kind: LayerKind, weights: Weights, stored: Weights) -> Weights:
    """Returns a layer's gathered weights, with the `stored` adapters gathered and attached.

    An expert's adapter is merged into its matrix, since a grouped matmul takes only one.
    """
    attached = dict(weights)
    for name, pair in adapters_of(setup, layer_kind).items():
        parts: list[Array] = [
            gathered(setup, array, weight, setup.used(weight))
            for array, weight in zip(stored[name], pair, strict=True)
        ]
        if name.startswith("expert_"):
            change = jnp.einsum("eir,ero->eio", *parts)
            attached[name] = dequantised(weights[name], setup.dtype) + change
        else:
            attached[name] = Adapted(weights[name], *parts)
    return attached
