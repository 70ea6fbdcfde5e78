"""The time of any step of an engine, interpolated between the estimates of a few real ones.

Each part of a step grows with one size: the matmuls with the step's tokens, attention with the
tokens in the cache, and so on. So each part has a curve of its own. An engine's kernels are not
XLA's, and so each curve is multiplied by a factor that was fitted to measured servers.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tpugraphs.assumptions.engines import EngineAssumptions
from tpugraphs.compiler.planning import plan_of
from tpugraphs.compiler.sources import source_of
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.engine import step as engine
from tpugraphs.programs.engine.layout import Layout
from tpugraphs.timing.estimate import estimate_plan
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.reports.kernel_rows import KernelEstimate

_FILL_TOKENS = 2048
# The steps lie closest together where matmuls stop waiting for their weights, and start computing.
_DECODING = [engine.Batch(count, _FILL_TOKENS, 0) for count in (1, 4, 16, 64, 256)]
_MIXED = [engine.Batch(256, _FILL_TOKENS, chunk) for chunk in (256, 1024, 4096)]
_SCOPES = (
    engine.DECODING_ATTENTION,
    engine.PROMPT_ATTENTION,
    engine.HEAD,
    engine.EXPERTS,
    engine.ROUTING,
)
_MATMULS = ("dot", "custom-call", "convolution")


class Mix(NamedTuple):
    """What a replica is given in one step. The numbers are means, and so need not be whole.

    Attributes:
        sequences: how many sequences get one more token.
        fill: how many tokens each of them has in the cache.
        chunk: how many tokens of prompts are read.
        prompt: the whole length of each of those prompts.
    """

    sequences: float
    fill: float
    chunk: float = 0
    prompt: float = 1


class Curve(NamedTuple):
    """The seconds that one part of a step takes at some sizes, in rising order of size."""

    sizes: list[float]
    seconds: list[float]

    def at(self, size: float) -> float:
        """Interpolates. Beyond the largest size, the time grows at the last slope."""
        if size <= 0:
            return 0
        if size <= self.sizes[-1]:
            return float(np.interp(size, self.sizes, self.seconds))
        slope = (self.seconds[-1] - self.seconds[-2]) / (self.sizes[-1] - self.sizes[-2])
        return self.seconds[-1] + max(0, slope) * (size - self.sizes[-1])


class StepTimes(NamedTuple):
    """The curves of one replica's steps.

    Attributes:
        layout: the replica.
        curves: by the name of the part.
        unknown: a sentence for each kernel whose cost is not known.
    """

    layout: Layout
    curves: dict[str, Curve]
    unknown: list[str]

    def parts(self, mix: Mix, assumed: EngineAssumptions, cache_share: float) -> dict[str, float]:
        """Returns the seconds of each part of a step.

        Args:
            mix: what the step is given.
            assumed: the engine's factors.
            cache_share: the size of the cache's type, as a share of bfloat16's.
        """
        layout = self.layout
        # A group that has no sequence of its own still waits for the one that has.
        sequences = max(min(1, mix.sequences), mix.sequences / layout.sequence_ways)
        chunk = mix.chunk / layout.sequence_ways
        cached_tokens = sequences * layout.cached_tokens(mix.fill)
        scores = chunk / mix.prompt * layout.scores(mix.prompt)
        curves = self.curves
        of_tokens = {name: curve.at(sequences + chunk) for name, curve in curves.items()}

        latency = min(curves["network"].seconds[0], of_tokens["network"])
        read_tokens = cached_tokens * cache_share**assumed.narrow_cache_power
        parts = {
            "matmuls": assumed.streaming_factor * of_tokens["streaming"]
            + assumed.multiplying_factor * of_tokens["multiplying"]
            + assumed.streaming_factor * curves[engine.HEAD].at(max(1, sequences)),
            "experts": assumed.experts_factor * of_tokens[engine.EXPERTS]
            + assumed.routing_factor * of_tokens[engine.ROUTING],
            "attention": assumed.decoding_attention_factor
            * curves[engine.DECODING_ATTENTION].at(read_tokens)
            + assumed.prompt_attention_factor * curves[engine.PROMPT_ATTENTION].at(scores),
            "network": assumed.latency_factor * latency
            + assumed.transfer_factor * (of_tokens["network"] - latency),
            "small kernels": assumed.small_kernels_factor * of_tokens["small"],
            "host": assumed.step_seconds + assumed.sequence_seconds * mix.sequences,
        }
        return {name: assumed.engine_slowdown * seconds for name, seconds in parts.items()}


def step_times(layout: Layout, cluster: Slice, model: DeviceModel) -> StepTimes:
    """Estimates a few steps of a replica, on a slice that has just its devices."""
    cluster = cluster.assuming(model.assumptions)
    points: dict[str, dict[float, float]] = defaultdict(dict)
    unknown: dict[str, None] = {}
    for batch in _DECODING + _MIXED:
        step, args = engine.build_step(layout, batch, cluster.device.platform)
        source = source_of(step, args, cluster, is_served=True)
        estimate = estimate_plan(plan_of(source, cluster), model)
        unknown |= dict.fromkeys(str(part["cause"]) for part in estimate.unknown)

        seconds: dict[str, float] = defaultdict(float)
        for kernel in estimate.kernels:
            # An engine's collectives stand between its matmuls, and hide behind nothing.
            seconds[_part_of(kernel)] += kernel.seconds * kernel.count
        for part, size in _sizes(layout, batch).items():
            if size:
                points[part].setdefault(size, seconds[part])
    curves = {part: Curve(list(at), list(at.values())) for part, at in points.items()}
    return StepTimes(layout, curves, list(unknown))


def _sizes(layout: Layout, batch: engine.Batch) -> dict[str, float]:
    """Returns the size with which each part of a step grows."""
    by_tokens = ("streaming", "multiplying", "small", "network", engine.EXPERTS, engine.ROUTING)
    sizes: dict[str, float] = dict.fromkeys(by_tokens, batch.sequences + batch.chunk)
    sizes[engine.HEAD] = batch.sequences
    sizes[engine.DECODING_ATTENTION] = batch.sequences * layout.cached_tokens(batch.fill)
    sizes[engine.PROMPT_ATTENTION] = layout.scores(batch.chunk) if batch.chunk else 0
    return sizes


def _part_of(kernel: KernelEstimate) -> str:
    scopes = (kernel.module or "").split("/")
    for scope in _SCOPES:
        if scope in scopes:
            return scope
    if kernel.devices > 1:
        return "network"
    if kernel.opcode in _MATMULS and kernel.flops:
        return "multiplying" if kernel.bound == "matrix" else "streaming"
    return "small"
