"""The plain roofline of a server, which is the simplest rule that could do a serving model's job.

A step takes as long as its FLOPs need at the peak rate, or as its weights and caches need at the
memory's bandwidth. There is no network and no host. Each prompt is read alone, and stalls the rest.
"""

import jax

from benchmarks.published import servers
from benchmarks.published.servers import Figures, Measurement, Run, SingleStep
from tpugraphs.programs.transformer.setup import TYPES
from tpugraphs.serving.server import Server


def roofline_figures(row: Measurement) -> Figures:
    """Returns the rule's prediction of each figure that the row may have."""
    server = row.server
    if isinstance(row, SingleStep):
        return {
            servers.PREFILL: _step_seconds(server, row.batch * row.length, 0),
            servers.DECODING: _step_seconds(server, row.batch, row.batch * row.length),
        }
    assert isinstance(row, Run)
    batch = min(row.clients, server.most_slots)
    prefill = _step_seconds(server, row.prompt, 0)
    decoding = _step_seconds(server, batch, batch * (row.prompt + row.answer / 2))
    request = batch * prefill + (row.answer - 1) * decoding
    per_token = decoding + (batch - 1) * prefill / row.answer
    return {
        servers.THROUGHPUT: batch * row.answer / request,
        servers.FIRST_TOKEN: prefill + (row.clients / batch - 1) * request,
        servers.PER_TOKEN: decoding if row.decoding_step_ms else per_token,
    }


def _step_seconds(server: Server, tokens: float, cached_tokens: float) -> float:
    model = server.job.model
    device = server.cluster.device
    cache_bits = jax.dtypes.itemsize_bits(TYPES[server.job.cache])
    cache_bytes = (
        cached_tokens * model.layers * 2 * model.kv_heads * model.head_dim * cache_bits / 8
    )
    devices = server.layout.devices
    reading = (server.layout.weight_bytes + cache_bytes / devices) / device.memory_bandwidth
    peak = device.other_flops["f8"] if server.layout.matmuls == "fp8" else device.matrix_flops
    return max(reading, 2 * model.active_parameters * tokens / devices / peak)
