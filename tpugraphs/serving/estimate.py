"""The entry to an estimate of one server."""

from collections.abc import Mapping
from typing import Any

from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.hardware.machine import DeviceLike
from tpugraphs.programs.transformer.model import Transformer
from tpugraphs.serving.answer import ServingEstimate, estimate_of
from tpugraphs.serving.deployment import Demand, Deployment
from tpugraphs.serving.machines import machine_named, smallest_server
from tpugraphs.serving.server import server_on
from tpugraphs.serving.settings import (
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_PROMPT_TOKENS,
    count_of,
    job_of,
)
from tpugraphs.timing.reports.budget import budget_of
from tpugraphs.timing.time_model import TimeModel, as_time_model


def estimate_serving(
    model: Transformer | StrPath,
    *,
    device: DeviceLike | None = None,
    mesh: Any = None,
    prompt: float = DEFAULT_PROMPT_TOKENS,
    answer: float = DEFAULT_ANSWER_TOKENS,
    concurrency: float | None = None,
    weights: str | None = None,
    matmuls: str | None = None,
    cache: str | None = None,
    chunk: int | None = None,
    max_batch: int | None = None,
    memory_share: float | None = None,
    requests: float | None = None,
    prices: Mapping[str, float] | None = None,
    time_model: TimeModel | StrPath | None = None,
) -> ServingEstimate:
    """Predicts the latency and the throughput of a server of a language model.

    The engine is taken to be a well-tuned one that schedules as vLLM does: it has a paged cache,
    and reads prompts in chunks beside the requests that decode. The devices need not be present.

    Args:
        model: a `Transformer`, the path of a `config.json`, or a preset such as "llama-70b".
        device: a device or a slice, such as "tpu-v6e:2x4" or "gpu-h100:8". A name such as
            "tpu-v6e:any" takes the smallest size whose cache holds the `concurrency`. By default,
            this machine's.
        mesh: the size of each axis, as in `{"replica": 2, "model": 4}`, or a `jax.sharding.Mesh`.
            "model" is tensor parallelism, "expert" shares out the experts, "data" shares out the
            sequences and the experts, and "replica" counts copies of the model. By default, a
            replica has up to eight devices, or more if the model needs them.
        prompt: the mean tokens of a prompt.
        answer: the mean tokens of an answer.
        concurrency: how many clients each send a request as soon as their last is answered. By
            default, there are as many as the server can hold.
        weights: the type of the weights: "bfloat16", "fp8", "int8" or "int4". By default, that of
            the checkpoint which a config describes, and otherwise bfloat16.
        matmuls: the type in which the weights are multiplied. By default, fp8 weights are
            multiplied in fp8 if the device can, and others in bfloat16 unless the config says so.
        cache: the type of the cache. The default is "bfloat16".
        chunk: the most tokens in one step, which is vLLM's `--max-num-batched-tokens`. The default
            is 8,192.
        max_batch: the most requests in one step, which is vLLM's `--max-num-seqs`. The default is
            1,024.
        memory_share: the share of a device's memory that the engine takes. The default is 0.9.
        requests: how many requests all clients send together, in a benchmark. The clients start at
            once, so their first requests wait longest. By default, each sends ten.
        prices: the dollars of a chip-hour, by device, as for `estimate`.
        time_model: a `TimeModel` or its folder, such as one from
            `ServingEstimate.corrected_model`. By default, the pretrained one.

    Returns:
        A `ServingEstimate`.

    Raises:
        InputError: if the cache cannot hold even one request.

    Examples:
        >>> import tpugraphs as tg
        >>> estimate = tg.estimate_serving(
        ...     "llama-70b", device="gpu-h100:8", prompt=2000, answer=300, concurrency=64
        ... )  # doctest: +SKIP
        >>> estimate.batch, estimate.limit  # doctest: +SKIP
        (64, 'demand')
    """
    job = job_of(
        model,
        prompt=prompt,
        answer=answer,
        weights=weights,
        matmuls=matmuls,
        cache=cache,
        chunk=chunk,
        max_batch=max_batch,
        memory_share=memory_share,
    )
    clients = None if concurrency is None else count_of("concurrency", concurrency)
    requests = None if requests is None else count_of("requests", requests)
    machine = machine_named(device)
    if machine.is_any_size and mesh is None:
        server = smallest_server(job, machine.cluster.device, clients or 1)
    else:
        server = server_on(job, machine.cluster, mesh)
    if server.shortage:
        raise InputError(f"{server.shortage} {server.remedy}")

    budget = budget_of(None, prices, [server.cluster])
    deployment = Deployment.of(server, as_time_model(time_model), budget)
    clients = clients or deployment.replicas * server.most_slots
    return estimate_of(deployment, Demand(min(clients, requests or clients), requests))
