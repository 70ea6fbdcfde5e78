"""The language model that users describe, and the programs that it builds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpugraphs.base.errors import reading
from tpugraphs.base.files import StrPath
from tpugraphs.programs.meshes import simulated_mesh
from tpugraphs.programs.transformer import serving, training
from tpugraphs.programs.transformer.adapters import abstract_adapters
from tpugraphs.programs.transformer.arguments import (
    abstract_caches,
    abstract_tokens,
    abstract_weights,
)
from tpugraphs.programs.transformer.builder import BuilderMethod
from tpugraphs.programs.transformer.configs import read_config
from tpugraphs.programs.transformer.dimensions import Dimensions
from tpugraphs.programs.transformer.optimisers import abstract_state
from tpugraphs.programs.transformer.setup import Setup
from tpugraphs.programs.transformer.summary import Summary

_Step = tuple[jax.stages.Wrapped, tuple[Any, ...]]  # A jitted function, and its arguments' shapes.

# These options bear on each job, besides the job itself, its batch and its length.
_OPTIONS_OF_JOB = {
    "train": ("weights", "matmuls", "attention", "remat", "offload", "microbatches"),
    "prefill": ("weights", "matmuls", "cache", "attention"),
    "decode": ("weights", "matmuls", "cache"),
}


@dataclass(frozen=True)
class Transformer(Dimensions):
    """A decoder-only language model, which builds a JAX program for `estimate` and `compare`.

    It holds only sizes and no weights, so a model of any size takes no memory. State the sizes, or
    read them from a Hugging Face model with `from_config`.

    The constructor takes the attributes below, in their order. The first seven are required, and
    those from `windows` on must be given by name. The last two are computed, and cannot be given.

    Attributes:
        layers: the number of layers.
        d_model: the model's width, which is the size of a token's embedding.
        heads: the number of query heads in attention.
        kv_heads: the number of key-value heads, which must divide `heads`.
        head_dim: the size of each head's queries and keys.
        d_ff: the hidden width of a layer's MLP, or of one expert in a model with experts.
        vocab: the number of tokens in the vocabulary.
        gated_mlp: whether an MLP has a gate, as in SwiGLU, and so three matrices in place of two.
            The default is True.
        tied_embeddings: whether the output head shares the embedding's weights. The default is
            False.
        experts: the number of experts in a layer. The default of 0 makes a dense model.
        experts_per_token: the number of experts to which each token is sent, if there are any.
        windows: how many tokens each layer attends to, as a pattern that repeats over the layers.
            0 stands for all earlier tokens, so `(4096, 0)` gives every other layer a sliding
            window. By default no layer has one.
        shared_d_ff: the hidden width of an MLP that every token passes, beside its experts. By
            default there is none.
        dense_d_ff: the hidden width of the MLP in the layers without experts. By default it is
            `d_ff`.
        dense_layers: how many of the first layers have no experts. The default is 0.
        experts_every: if this is n, only every nth layer has experts. The default is 1.
        q_rank: the width to which multi-head latent attention, as in DeepSeek's models, compresses
            the input of its queries. By default they are not compressed.
        kv_rank: the width to which latent attention compresses its keys and values, and which it
            caches. The default of 0 gives ordinary attention.
        rope_dim: the size of the rotary part that latent attention's queries and keys have beyond
            `head_dim`. The default is 0.
        qk_norm: whether the queries and keys are normalised. The default is False.
        post_norms: whether the results of attention and of the MLP are normalised, as well as their
            inputs. The default is False.
        positions: the number of learned position embeddings, as in GPT-2. With the default of 0,
            the model has rotary embeddings instead.
        value_dim: the size of each head's values. By default it is `head_dim`.
        serving_weights: the type of the weights in prefill and decoding, unless `build` is given
            another. The default is "bfloat16".
        serving_matmuls: the type in which weights of that type are multiplied, unless `build` is
            given another. The default is "bfloat16".
        parameters: the number of weights in the model. Biases are left out.
        active_parameters: the number of weights that one token meets, which leaves out the experts
            to which it is not sent.

    Examples:
        This is Llama 3.1 8B:

        >>> import tpugraphs as tg
        >>> model = tg.Transformer(
        ...     layers=32, d_model=4096, heads=32, kv_heads=8, head_dim=128, d_ff=14336,
        ...     vocab=128256,
        ... )
        >>> f"{model.parameters:,}"
        '8,030,261,248'
    """

    @classmethod
    def from_config(cls, path: StrPath) -> Self:
        """Reads a model's sizes from its Hugging Face `config.json`.

        The file's `dtype` and `quantization_config` set `serving_weights` and `serving_matmuls`. Of
        a model that also takes images or sound, only the text model is read, with a warning.

        Args:
            path: the file, or the folder that holds it.

        Returns:
            The model that the file describes.

        Raises:
            InputError: if the file cannot be read, or its architecture is not covered. The message
                then lists those that are.

        Examples:
            >>> import tpugraphs as tg
            >>> model = tg.Transformer.from_config("Llama-3.1-8B/config.json")  # doctest: +SKIP
            >>> model.layers  # doctest: +SKIP
            32
        """
        path = Path(path).expanduser()
        if path.is_dir():
            path = path / "config.json"
        with reading(path):
            return cls(**read_config(path))

    @BuilderMethod
    def build(
        self,
        mesh: Mesh | None = None,
        job: str = "train",
        *,
        batch: int | None = None,
        length: int = 2048,
        remat: str = "full",
        offload: str | None = None,
        attention: str = "flash",
        weights: str | None = None,
        matmuls: str | None = None,
        microbatches: int = 1,
        cache: str = "bfloat16",
        logits: str = "tiled",
        loop: str = "scan",
        lora_rank: int | None = None,
        lora_targets: str | None = None,
        optimiser: str = "adamw",
    ) -> tuple[Callable[..., Any], tuple[Any, ...], int]:
        """Builds one step of training or serving, as a JAX function. No weights are allocated.

        Give the function and its arguments to `estimate`. Or give `model.build` itself to
        `compare`, which then searches for the best mesh and options. To keep an option out of that
        search, fix it with `functools.partial`.

        Args:
            mesh: the devices, as from `simulated_mesh`. By default there is one. The mesh may have
                any of these axes: `replica` splits the batch and keeps whole copies of the weights,
                `data` splits the batch and the weights (FSDP), `expert` splits the experts,
                `context` splits each sequence, and `model` splits each matmul (tensor parallelism).
            job: "train" for a step of training, "prefill" to read prompts and fill the cache of
                keys and values, or "decode" to give each sequence one more token.
            batch: the number of sequences on all devices together. By default it is 32, or the next
                number that the mesh and the microbatches divide.
            length: the number of tokens in each sequence, or in its cache when decoding. It is
                padded where the mesh or a kernel needs that.
            remat: which activations training keeps for the backward pass, besides each layer's
                input. The others are computed again. "full" keeps none, and "none" keeps all. Or
                join any of these with "+": "qkv" (the queries, keys and values), "attn_out"
                (attention's result), "out_proj" (its projection), "mlp_in" (the MLP's hidden
                layer) and "mlp_out" (its result). "matmuls" keeps all of these but "attn_out".
            offload: what is kept in the host's memory. Join any of those five names, "input" for
                each layer's input, or "optimiser" for its state, with "+". By default nothing is.
            attention: "flash" for a fused kernel, which is splash attention on a TPU and cuDNN's on
                a GPU, or "dot" for plain matmuls. Decoding always uses plain matmuls.
            weights: the type of the weights, and of the optimiser's state. To train, it is
                "float32" unless you give "bfloat16". To serve, or to stay frozen under adapters, it
                is `serving_weights` unless you give "float32", "bfloat16", "int8", "fp8" or "int4".
                The embedding and the output head are never quantised.
            matmuls: the type in which the layers multiply: "float32", "bfloat16", "int8" or "fp8".
                By default it is "bfloat16", or `serving_matmuls` if the model is served with its
                `serving_weights`.
            microbatches: the number of parts into which a training batch is cut. They run one after
                another, and their gradients are accumulated.
            cache: the type of the cached keys and values, which may be any that `matmuls` takes.
            logits: "tiled" if training computes its loss for some tokens at a time, or "whole" if
                it holds the logits of all tokens, as most simple training loops do.
            loop: "scan" if training runs its layers in one `jax.lax.scan`, or "unrolled" if in a
                Python loop, which takes longer to estimate.
            lora_rank: the rank of low-rank adapters (LoRA). With it, only the adapters are trained,
                in float32, and the model's own weights are frozen.
            lora_targets: which matrices of a layer get adapters, joined by "+": "query", "key",
                "value", "out", "gate", "up" and "down", and in latent attention also "query_down"
                and "kv_down". By default all do.
            optimiser: "adamw", "adafactor", "sgd" (without momentum) or "muon". Muon trains the
                layers' matrices, and leaves the other weights to AdamW.

        Returns:
            A tuple of the jitted function, its arguments as shapes with shardings, and the number
            of tokens that one call processes.

        Raises:
            InputError: if an option has an unknown value, or the mesh does not divide the batch or
                the model evenly.

        Examples:
            >>> import tpugraphs as tg
            >>> model = tg.Transformer(2, 256, 4, 2, 64, 1024, 8000)
            >>> step, args, tokens = model.build(job="prefill", batch=8, length=512)
            >>> tokens
            4096
            >>> estimate = tg.estimate(step, *args, device="tpu-v5e")  # doctest: +SKIP
        """
        if mesh is None:
            mesh = simulated_mesh(data=1)
        options = {
            "job": job,
            "batch": batch,
            "length": length,
            "remat": remat,
            "offload": offload,
            "attention": attention,
            "weights": weights,
            "matmuls": matmuls,
            "microbatches": microbatches,
            "cache": cache,
            "logits": logits,
            "loop": loop,
            "lora_rank": lora_rank,
            "lora_targets": lora_targets,
            "optimiser": optimiser,
        }
        setup = Setup.of(self, mesh, options)
        step, args = _BUILD_STEP[job](setup)
        step.summary = _summary(setup)  # type: ignore[attr-defined]  # `summary_of` reads it.
        return step, args, setup.tokens.per_call


def presets() -> dict[str, Transformer]:
    """Returns Llama 3.2 1B and the three sizes of Llama 3.1, by their names on the command line."""
    return {
        "llama-1b": Transformer(16, 2048, 32, 8, 64, 8192, 128_256, tied_embeddings=True),
        "llama-8b": Transformer(32, 4096, 32, 8, 128, 14336, 128_256),
        "llama-70b": Transformer(80, 8192, 64, 8, 128, 28672, 128_256),
        "llama-405b": Transformer(126, 16384, 128, 8, 128, 53248, 128_256),
    }


def _summary(setup: Setup) -> Summary:
    options = {"job": setup.job, "batch": setup.batch, "length": setup.asked_length}
    for name in _OPTIONS_OF_JOB[setup.job]:
        options[name] = getattr(setup, name) or "none"  # An empty `offload` is shown as "none".
    if setup.job == "train" and setup.logits == "whole":
        options["logits"] = setup.logits
    if setup.is_unrolled:
        options["loop"] = setup.loop
    if setup.lora_rank:
        options["lora_rank"] = setup.lora_rank
        options["lora_targets"] = "+".join(sorted(setup.adapted))
    if setup.job == "train" and setup.optimiser != "adamw":
        options["optimiser"] = setup.optimiser
    return Summary(setup.model, options, setup.tokens, setup.length)


def _build_train(setup: Setup) -> _Step:
    """Returns a step that updates the weights and the optimiser's moments in place."""
    weights = abstract_adapters(setup) if setup.lora_rank else abstract_weights(setup)
    frozen = (abstract_weights(setup),) if setup.lora_rank else ()
    moments = abstract_state(setup, weights)
    tokens = abstract_tokens(setup)
    targets = tokens
    step = jax.jit(
        partial(training.train_step, setup),
        donate_argnums=(0, 1),
        out_shardings=(_shardings_of(weights), _shardings_of(moments), None),
    )
    return step, (weights, moments, tokens, targets, *frozen)


def _build_prefill(setup: Setup) -> _Step:
    step = jax.jit(partial(serving.prefill_step, setup))
    return step, (abstract_weights(setup), abstract_tokens(setup))


def _build_decode(setup: Setup) -> _Step:
    """Returns a step that updates the caches in place."""
    setup = setup.with_heads_for_each_device()
    caches = abstract_caches(setup)
    tokens = abstract_tokens(setup)
    position = jax.ShapeDtypeStruct((), jnp.int32)
    step = jax.jit(
        partial(serving.decode_step, setup),
        donate_argnums=1,
        out_shardings=_shardings_of((tokens, caches)),
    )
    return step, (abstract_weights(setup), caches, tokens, position)


_BUILD_STEP = {"train": _build_train, "prefill": _build_prefill, "decode": _build_decode}


def _shardings_of(arrays: Any) -> Any:
    """Returns a pytree of arrays, with each array replaced by its sharding."""
    return jax.tree.map(lambda array: array.sharding, arrays)
