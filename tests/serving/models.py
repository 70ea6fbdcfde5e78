"""Small models, and engines whose steps take known times."""

from dataclasses import replace

import tpugraphs as tg
from tpugraphs.programs.engine import step
from tpugraphs.serving import steps

LLAMA = tg.Transformer(32, 4096, 32, 8, 128, 14336, 128_256)
MIXTURE = tg.Transformer(4, 1024, 8, 4, 128, 2048, 8192, experts=8, experts_per_token=2)
LATENT = replace(MIXTURE, kv_heads=8, kv_rank=256, q_rank=384, rope_dim=64)


def roofline_times(layout, cluster, _):
    """Stands in for the estimated steps, which take seconds to make."""
    device = cluster.device
    reading = layout.weight_bytes / device.memory_bandwidth
    per_token = 2 * layout.model.active_parameters / layout.devices / device.matrix_flops
    per_entry = 2 * layout.cached_heads * layout.cached_depth / device.memory_bandwidth
    latency = 2e-4 * (layout.devices - 1)
    lines = {
        steps.STREAMING: (reading, 0),
        steps.MULTIPLYING: (0, per_token),
        steps.NETWORK: (latency, latency / 1000),
        step.DECODING_ATTENTION: (0, per_entry),
    }
    for part in (steps.SMALL, step.HEAD, step.EXPERTS, step.ROUTING, step.PROMPT_ATTENTION):
        lines[part] = (0, 0)
    curves = {
        part: steps.Curve([1, 2], [start + slope, start + 2 * slope])
        for part, (start, slope) in lines.items()
    }
    return steps.StepTimes(layout, curves, [])
