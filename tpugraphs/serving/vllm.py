"""Writes the flags with which vLLM starts one replica of a server."""

from math import ceil, log2

from tpugraphs.serving.server import Server

Flags = dict[str, int | float | str | bool]


def flags_of(server: Server) -> Flags:
    """Returns the value of each flag of `vllm serve`. One that takes no value has True."""
    job = server.job
    layout = server.layout
    flags: Flags = {"tensor-parallel-size": layout.head_ways}
    if layout.sequence_ways > 1:
        flags["data-parallel-size"] = layout.sequence_ways
    if layout.expert_ways > 1:
        flags["enable-expert-parallel"] = True
    flags["max-model-len"] = _longest_request(server)
    # A request that starts when the cache is full would only push another out of it.
    flags["max-num-seqs"] = server.most_slots // layout.sequence_ways
    flags["max-num-batched-tokens"] = job.chunk
    flags["gpu-memory-utilization"] = job.memory_share
    if job.weights == "fp8" and job.model.serving_weights != "fp8":
        flags["quantization"] = "fp8"
    if job.cache == "fp8":
        flags["kv-cache-dtype"] = "fp8"
    return flags


def command_of(flags: Flags) -> str:
    """Returns the command, with a word in place of the checkpoint.

    >>> command_of({"tensor-parallel-size": 4, "enable-expert-parallel": True})
    'vllm serve MODEL --tensor-parallel-size 4 --enable-expert-parallel'
    """
    words = [f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items()]
    return " ".join(["vllm serve MODEL", *words])


def caveats_of(server: Server) -> list[str]:
    """Returns a sentence for each of the server's settings that the flags do not bring about."""
    job = server.job
    caveats = []
    if job.weights not in (job.model.serving_weights, "fp8"):
        caveats.append(f"MODEL must be a checkpoint whose weights are {job.weights}.")
    if job.cache not in ("bfloat16", "fp8"):
        caveats.append(f"These flags do not give a cache in {job.cache}, as was assumed.")
    if server.layout.expert_ways > 1 and server.layout.tensor > 1:
        caveats.append("vLLM shares the experts out over all devices, and splits none of them.")
    return caveats


def _longest_request(server: Server) -> int:
    """Returns a power of two of tokens with room for a request, if the cache can hold so many."""
    tokens = ceil(server.job.prompt + server.job.answer)
    caches_of_a_group = server.cache_batch // server.layout.sequence_ways
    return min(2 ** ceil(log2(tokens)), caches_of_a_group * tokens)
