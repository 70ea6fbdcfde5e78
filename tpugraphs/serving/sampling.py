"""Estimates a few real steps of an engine, from which the curves of all others are drawn."""

from collections import defaultdict

from tpugraphs.compiler.planning import plan_of
from tpugraphs.compiler.sources import source_of
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.engine import step as engine
from tpugraphs.programs.engine.layout import Layout
from tpugraphs.serving.steps import MULTIPLYING, NETWORK, SMALL, STREAMING, Curve, StepTimes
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
    by_tokens = (STREAMING, MULTIPLYING, SMALL, NETWORK, engine.EXPERTS, engine.ROUTING)
    sizes: dict[str, float] = dict.fromkeys(by_tokens, batch.sequences + batch.chunk)
    sizes[engine.HEAD] = batch.sequences
    sizes[engine.DECODING_ATTENTION] = batch.sequences * layout.cached_tokens(batch.fill)
    sizes[engine.PROMPT_ATTENTION] = layout.scores(batch.chunk) if batch.chunk else 0
    return sizes


def _part_of(kernel: KernelEstimate) -> str:
    scopes = (kernel.module or "").split("/")
    if engine.EXPERTS in scopes and kernel.bound == "matrix":
        return MULTIPLYING
    for scope in _SCOPES:
        if scope in scopes:
            return scope
    if kernel.devices > 1:
        return NETWORK
    if kernel.opcode in _MATMULS and kernel.flops:
        return MULTIPLYING if kernel.bound == "matrix" else STREAMING
    return SMALL
