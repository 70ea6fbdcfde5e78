"""Trains a Hugging Face language model in PyTorch on JAX's devices, through torchax.

The model is built from its `config.json` alone, with random weights that are sharded over all
devices. It needs the packages that docs/guides/pytorch.md names:

    tpugraphs estimate examples/train_torchax.py --device tpu-v6e:2x4 -- path/to/config.json
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
import torch
import torchax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from torchax.interop import jax_view, torch_view
from transformers import AutoConfig, AutoModelForCausalLM

Arrays = dict[str, jax.Array]


def random_like(tensors: dict[str, torch.Tensor], mesh: jax.sharding.Mesh) -> Arrays:
    """Returns a random array for each tensor, split along its first axis that the mesh divides."""
    arrays = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        divisible = [axis for axis, size in enumerate(tensor.shape) if size % mesh.size == 0]
        spec = P(*[None] * divisible[0], "data") if divisible and tensor.ndim > 1 else P()
        normal = jax.jit(
            jax.random.normal, static_argnums=1, out_shardings=NamedSharding(mesh, spec)
        )
        arrays[name] = 0.02 * normal(jax.random.key(number), tuple(tensor.shape))
    return arrays


def main() -> None:
    """Trains on random tokens."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=1000)
    settings = parser.parse_args()

    # On PyTorch's meta device a model has shapes but no memory.
    config = AutoConfig.from_pretrained(settings.config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    by_sequence = NamedSharding(mesh, P("data"))
    weights = random_like(dict(model.named_parameters()), mesh)
    buffers = random_like(dict(model.named_buffers()), mesh)
    optimiser = optax.adamw(1e-4)
    moments = optimiser.init(weights)

    def keep_sequences_split(_: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden = jax.lax.with_sharding_constraint(jax_view(args[0]), by_sequence)
        return torch_view(hidden), *args[1:]

    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            module.register_forward_pre_hook(keep_sequences_split)

    def loss_of(weights: Arrays, tokens: jax.Array) -> jax.Array:
        narrow = {name: array.astype("bfloat16") for name, array in weights.items()}
        with torchax.default_env():
            tensors, inputs = torch_view((narrow | buffers, tokens[:, :-1]))
            output = torch.func.functional_call(model, tensors, inputs, {"use_cache": False})
        logits = jax_view(output.logits).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def train_step(weights: Arrays, moments: Any, tokens: jax.Array) -> tuple[Any, ...]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
        changes, moments = optimiser.update(gradients, moments, weights)
        return optax.apply_updates(weights, changes), moments, loss

    random = np.random.default_rng(0)
    for step in range(settings.steps):
        tokens = random.integers(config.vocab_size, size=(settings.batch, settings.length + 1))
        weights, moments, loss = train_step(weights, moments, jax.device_put(tokens, by_sequence))
        print(f"Step {step}: the loss is {loss:.3f}.")


if __name__ == "__main__":
    main()
