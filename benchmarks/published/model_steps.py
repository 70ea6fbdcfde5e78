"""Reads the published steps of models that are not plain language models, and rebuilds them.

Each row of `models.csv` becomes a program of `benchmarks.models`.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, Self

import jax.numpy as jnp

import tpugraphs as tg
from benchmarks.models.base import Settings
from benchmarks.models.described import Dims, model_of, pipeline_sizes
from benchmarks.models.pipeline import pipeline_step
from benchmarks.models.steps import OPTIMISERS, Program, Training, jitted_step, pmapped_step
from benchmarks.published.modules import partitioned_module
from benchmarks.published.rows import PublishedStep
from benchmarks.published.tables import read_table
from tpugraphs.compiler.backend import Source
from tpugraphs.hardware.slices import Slice, slice_named

Style = Literal["usual", "jit", "pmap", "scanned"]


@dataclass(frozen=True, kw_only=True)
class ModelStep(PublishedStep):
    """One row of `models.csv`. Its `style` is no column, but says how its program is written."""

    framework: str
    dims: str
    job: Literal["train", "infer"]
    batch: int
    input: str
    sharding: str
    mfu: float
    forward_gflop: float
    optimiser: str = ""
    dropout: float = 0
    flash_from: int | None = None
    style: Style = "usual"

    @property
    def architecture(self) -> str:
        return self.model.partition(" ")[0]

    @property
    def sizes(self) -> Dims:
        return Dims(pair.split("=") for pair in f"{self.dims} input={self.input}".split())

    @property
    def devices(self) -> int:
        """The number of devices as JAX shows them."""
        return self.cluster.size if self.sharding != "single" else 1

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis of its mesh."""
        stated = re.findall(r"(\w+)=(\d+)", self.sharding)
        return {name: int(size) for name, size in stated} or {"data": self.devices}

    @property
    def stated_forward_flops(self) -> float:
        """The FLOPs of one example's forward pass, as the row states them."""
        return self.forward_gflop * 1e9

    def forward_pass(self) -> Self:
        """Returns the step that `stated_forward_flops` describes: one example on one device."""
        dims = re.sub(r" (passes|frozen_\w+|microbatches)=\S+", "", self.dims)
        alone: dict[str, Any] = {"chips": 1, "sharding": "single", "remat": "none", "optimiser": ""}
        return replace(self, dims=dims, job="infer", batch=1, **alone)

    def tpu_slices(self) -> Slice:
        chip = slice_named(self.device)
        return chip.with_room_for(self.chips * chip.device.devices_per_chip)

    def module(self) -> Source:
        return partitioned_module(repr(self), self.program, self.devices, self.cluster)

    def program(self) -> Program:
        """Returns the step's function, and the shapes of its arguments."""
        if self.family == "pipeline":
            return self._pipeline()
        batch = self.batch * self.sizes.number("passes", 1)
        settings = self._settings()
        training = self._training() if self.job == "train" else None
        if self.devices == 1:
            return jitted_step(model_of(self.family, self.sizes, settings), batch, training)

        mesh = tg.simulated_mesh(**self.axes)
        if training and self._style == "pmap":
            return pmapped_step(model_of(self.family, self.sizes, settings), batch, training, mesh)

        length_axis = "fsdp" if "splits the sequence" in self.sharding else None
        if "context" in self.axes:
            length_axis = "context"
        batch_axes = tuple(x for x in self.axes if x in ("data", "fsdp") and x != length_axis)
        settings = replace(settings, mesh=mesh, batch_axes=batch_axes, length_axis=length_axis)
        return jitted_step(model_of(self.family, self.sizes, settings), batch, training)

    @property
    def _style(self) -> Style:
        """The `style`, which is usually that of the source's own code."""
        if self.style != "usual":
            return self.style
        # TensorFlow's steps are written for one replica, and so are those of the sources' ResNets.
        if self.framework == "tf-xla" or self.family == "resnet":
            return "pmap"
        is_scanned = self.family == "dit" and (self.job == "infer" or self.remat != "none")
        return "scanned" if is_scanned else "jit"

    def _settings(self) -> Settings:
        return Settings(
            dtype=jnp.float32 if self.compute_dtype == "float32" else jnp.bfloat16,
            weight_dtype=jnp.dtype(self.weight_dtype),
            is_training=self.job == "train",
            dropout=self.dropout,
            multiplies_in_fp8=self.compute_dtype == "fp8",
            flash_from=self.flash_from,
            remat=self.remat,
            is_scanned=self._style == "scanned",
        )

    def _training(self) -> Training:
        # TensorFlow takes its random bits from XLA's own generator, which JAX calls "rbg".
        generator = "rbg" if self.framework == "tf-xla" else "threefry2x32"
        microbatches = self.sizes.number("microbatches", 1)
        return Training(OPTIMISERS[self.optimiser], microbatches, generator)

    def _pipeline(self) -> Program:
        axes = self.axes if self.devices > 1 else {"pipeline": 1, "expert": 1}
        microbatches = self.sizes.number("microbatches", 1)
        return pipeline_step(
            pipeline_sizes(self.sizes, axes["pipeline"]),
            tg.simulated_mesh(**axes),
            (microbatches, self.batch // microbatches, self.sizes.number("input")),
            OPTIMISERS.get(self.optimiser),
        )


@cache
def model_steps_on(platform: str) -> list[ModelStep]:
    """Returns all the steps that ran on a platform, which is "tpu" or "gpu"."""
    return [step for step in read_table("models", ModelStep) if step.platform == platform]
