"""How a well-tuned serving engine differs from the same step as XLA would run it.

An engine such as vLLM has kernels of its own, and a host that schedules every step. The parameters
here are fitted to measured servers, after all other parts of the time model. Few sources have
published servers on TPUs, and wider priors there would let one engine's habits move the fit.
"""

from dataclasses import dataclass
from typing import Any

from tpugraphs.assumptions.entries import by_platform, guess, parameter

_SOURCE = "Our judgement, with the published runs of servers in view."


def _fitted(centre: Any, unit: str, meaning: str, *, tpu: float, gpu: float) -> Any:
    """Declares a parameter, with the width of its prior on each platform."""
    widths = by_platform(tpu=tpu, gpu=gpu, cpu=0)
    return parameter(centre, unit, meaning, width=widths, labels="servers", source=_SOURCE)


def _factor(part: str, *, tpu: float, gpu: float, on_gpus: float = 1.0) -> Any:
    centre = by_platform(tpu=1.0, gpu=on_gpus, cpu=1.0)
    meaning = f"An engine takes this times our estimate for {part}."
    return _fitted(centre, "ratio", meaning, tpu=tpu, gpu=gpu)


@dataclass(frozen=True)
class EngineAssumptions:
    """What an estimate of serving takes for granted."""

    # The kernels. On GPUs, the time model has learned its matmuls, its attention and its large
    # collectives from the kernels that vLLM itself calls, so their priors are narrow. But engines
    # there fuse the small kernels by hand, and have all-reduces of their own for small messages.
    streaming_factor: float = _factor("the matmuls that wait for their weights", tpu=0.05, gpu=0.05)
    multiplying_factor: float = _factor(
        "the matmuls that the matrix unit limits", tpu=0.05, gpu=0.1
    )
    narrow_multiplying_factor: float = _factor(
        "those in 8 bits, on top of that", tpu=0.075, gpu=0.15, on_gpus=1.1
    )
    experts_factor: float = _factor("reading the experts' weights", tpu=0.1, gpu=0.2)
    routing_factor: float = _factor(
        "sending tokens to their experts and back", tpu=0.25, gpu=0.5, on_gpus=0.5
    )
    decoding_attention_factor: float = _factor("attention to the cache", tpu=0.25, gpu=0.15)
    prompt_attention_factor: float = _factor("attention within prompts", tpu=0.25, gpu=0.15)
    small_kernels_factor: float = _factor("norms and such", tpu=0.25, gpu=0.2, on_gpus=0.5)
    latency_factor: float = _factor("the latency of collectives", tpu=0.25, gpu=0.2, on_gpus=0.5)
    transfer_factor: float = _factor("the bytes of collectives", tpu=0.15, gpu=0.05)
    independent_tokens_power: float = _fitted(
        0.6,
        "exponent",
        "The tokens of a decoding step reach as many experts as this power of their number would, "
        "if each picked its experts at random.",
        tpu=0.1,
        gpu=0.2,
    )
    narrow_cache_power: float = _fitted(
        0.7,
        "exponent",
        "Attention to the cache takes a time that grows as this power of its type's width. It is "
        "below 1, since narrow values must be widened.",
        tpu=0.15,
        gpu=0.3,
    )

    # The host.
    step_seconds: float = _fitted(
        by_platform(tpu=5e-4, gpu=3e-4, cpu=5e-4),
        "s",
        "The host holds each step up for this long, to schedule it and to sample.",
        tpu=0.7,
        gpu=0.4,
    )
    sequence_seconds: float = _fitted(
        1e-5,
        "s",
        "The host holds a step up for this long for each sequence that decodes.",
        tpu=0.5,
        gpu=1,
    )
    request_seconds: float = _fitted(
        by_platform(tpu=0.015, gpu=0.03, cpu=0.03),
        "s",
        "A request takes this long to reach the engine, and its first token to return.",
        tpu=0.5,
        gpu=1,
    )

    # The queue.
    waited_steps: float = _fitted(
        1.5,
        "steps",
        "A new request waits for this many steps: half of the one that is running, and the next, "
        "which the host has scheduled already.",
        tpu=0.25,
        gpu=0.5,
    )
    prompts_ahead: float = _fitted(
        0.5,
        "prompts",
        "When many clients each send a request as soon as their last is answered, their requests "
        "bunch, and each waits for this many other prompts.",
        tpu=0.35,
        gpu=0.7,
    )
    lockstep_share: float = _fitted(
        by_platform(tpu=0.15, gpu=0.03, cpu=0.03),
        "share",
        "Requests that start together tend to end together. So this share of a client's later "
        "requests meets the same crowd as its first.",
        tpu=0.35,
        gpu=0.7,
    )
    benchmark_rounds: int = guess(
        10,
        "requests",
        "Unless told otherwise, each client sends this many requests, and all start at once.",
        source="The scripts of InferenceMAX.",
    )
    most_load: float = guess(
        0.9,
        "share",
        "A plan loads a replica to at most this share of its highest rate, since requests that "
        "arrive at random would otherwise queue without end.",
    )

    # The memory.
    activation_widths: float = guess(
        8,
        "ratio",
        "An engine sets memory aside for this many arrays of a chunk's tokens by the model's "
        "width, and for the MLP's hidden layer and the logits.",
    )

    # The answer.
    engine_slowdown: float = guess(
        1.0,
        "ratio",
        "The engine takes this times as long as a well-tuned one.",
        source="The user's.",
    )
    pace_half_width: float = _fitted(
        0.3,
        "",
        "The 80% intervals of the throughput and of the time per token have this logarithmic "
        "half-width. It comes from the errors on sources that were left out.",
        tpu=1,
        gpu=1,
    )
    first_token_half_width: float = _fitted(
        0.6,
        "",
        "The 80% interval of the time to the first token has this logarithmic half-width. It comes "
        "from the errors on sources that were left out.",
        tpu=1,
        gpu=1,
    )
