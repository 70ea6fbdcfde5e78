"""Reads the training and decoding steps that other projects have measured and published.

Each row of `steps.csv` describes one step: its language model, its cluster, and how long it took or
that it ran out of memory. A `Step` rebuilds that program as a `Transformer`, so that the time model
can be judged on it or fitted to it.
"""

from dataclasses import dataclass, fields
from functools import cache
from math import prod
from typing import Any, Literal

import tpugraphs as tg
from benchmarks.published.modules import partitioned_module
from benchmarks.published.rows import PublishedStep
from benchmarks.published.tables import read_table
from tpugraphs.compiler.backend import Source
from tpugraphs.hardware.slices import Slice, slice_named

_LATENT_ATTENTION = {"kv_rank": 512, "rope_dim": 64}
_GEMMA = {"windows": (1024, 1024, 1024, 1024, 1024, 0), "qk_norm": True, "post_norms": True}
# These are the details of each architecture for which `steps.csv` has no column. They come from
# each model's public description.
_FURTHER_SIZES: dict[str, dict[str, Any]] = {
    "gemma3-12b": _GEMMA,
    "gemma4-31b": _GEMMA,
    "gemma4-26b": _GEMMA | {"shared_d_ff": 2112},
    "deepseek3-671b": _LATENT_ATTENTION
    | {"q_rank": 1536, "shared_d_ff": 2048, "dense_layers": 3, "dense_d_ff": 18432},
    "deepseek2-16b": _LATENT_ATTENTION
    | {"shared_d_ff": 2816, "dense_layers": 1, "dense_d_ff": 10944},
    "llama4-scout": {"shared_d_ff": 8192},
    "llama4-maverick": {"shared_d_ff": 8192, "experts_every": 2, "dense_d_ff": 16384},
    "gpt-oss-120b": {"windows": (128, 0)},
    "qwen3-8b": {"qk_norm": True},
}
_SMALL_CACHE_TOKENS = 32768  # Reading a cache of this size is a small part of a decoding step.


@dataclass(frozen=True)
class _Sizes:
    layers: int
    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    d_ff: int
    vocab: int
    gated_mlp: bool
    tied_embeddings: bool
    experts: int
    experts_per_token: int


@dataclass(frozen=True, kw_only=True)
class Step(_Sizes, PublishedStep):
    """One row of `steps.csv`."""

    kind: Literal["train", "decode"]
    slices: int
    mesh: str
    global_batch: int
    seq_len: int
    attention: str
    oom: bool
    family: str = "language model"
    topology: str = ""
    offload: str = ""
    peak_hbm_gib: float | None = None
    notes: str = ""

    @property
    def architecture(self) -> tuple[int, int]:
        """Its depth and width, which Llama 3 8B and Mistral 7B have in common."""
        return self.layers, self.d_model

    @property
    def is_timed(self) -> bool:
        """Whether its time counts: the step fitted in memory, and its compiler flags were tuned."""
        return not self.oom and "untuned" not in self.notes

    @property
    def is_plain(self) -> bool:
        """Whether the columns fully describe the architecture, as they do for Llama and GPT-3."""
        return "arch:" not in self.notes

    @property
    def teaches(self) -> bool:
        """Whether the step's time may be used as a label when a time model is fitted.

        Every timed training step may. A decoding step needs a small key-value cache and a plain
        architecture. The sources do not say how full the cache was, so with a large one the fit
        would count bytes that were never read, and learn too high a bandwidth. And the sources run
        a mixture of experts with decoding kernels that our program does not have.
        """
        has_small_cache = self.global_batch * self.seq_len <= _SMALL_CACHE_TOKENS
        return self.is_timed and (self.kind == "train" or (has_small_cache and self.is_plain))

    @property
    def transformer(self) -> tg.Transformer:
        sizes = {size.name: getattr(self, size.name) for size in fields(_Sizes)}
        return tg.Transformer(**sizes, **_FURTHER_SIZES.get(self.model, {}))

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis of its mesh."""
        pairs = (axis.split("=") for axis in self.mesh.split(";"))
        return {name: int(size) for name, size in pairs}

    @property
    def options(self) -> dict[str, Any]:
        """Its options for `Transformer.build`."""
        options = {
            "job": self.kind,
            "batch": self.global_batch,
            "length": self.seq_len,
            "remat": self.remat,
            "offload": self.offload,
            "attention": self.attention,
            "weights": self.weight_dtype,
            "matmuls": self.compute_dtype,
            "logits": "whole" if "whole logits" in self.notes else "tiled",
        }
        if "unrolled" in self.notes:
            options["loop"] = "unrolled"
        if self.kind == "decode":  # The sources quantise the cache as they do the weights.
            options["cache"] = self.weight_dtype
        return options

    def tpu_slices(self) -> Slice:
        name = f"{self.device}:{self.topology}" if self.topology else self.device
        return slice_named(name).replicated(self.slices)

    def module(self) -> Source:
        def program() -> tuple[Any, ...]:
            return self.transformer.build(tg.simulated_mesh(**self.axes), **self.options)

        description = repr((self.transformer, self.axes, self.options))
        return partitioned_module(description, program, prod(self.axes.values()), self.cluster)


@cache
def steps_on(platform: str) -> list[Step]:
    """Returns all the steps that ran on a platform, which is "tpu" or "gpu"."""
    return [step for step in read_table("steps", Step) if step.platform == platform]
