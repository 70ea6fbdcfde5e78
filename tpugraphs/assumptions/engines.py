"""How a well-tuned serving engine differs from the same step as XLA would run it.

An engine such as vLLM has kernels of its own, and a host that schedules every step. The parameters
here are fitted to measured servers, after all other parts of the time model.
"""

from dataclasses import dataclass
from typing import Any

from tpugraphs.assumptions.entries import by_platform, guess, parameter

_SOURCE = "Our judgement, with the published runs of servers in view."


def _fitted(centre: Any, unit: str, meaning: str, width: float) -> Any:
    widths = by_platform(tpu=width, gpu=width, cpu=0)
    return parameter(centre, unit, meaning, width=widths, labels="servers", source=_SOURCE)


def _factor(part: str, width: float, centre: Any = 1.0) -> Any:
    return _fitted(centre, "ratio", f"An engine takes this times our estimate for {part}.", width)


@dataclass(frozen=True)
class EngineAssumptions:
    """What an estimate of serving takes for granted."""

    # The kernels.
    streaming_factor: float = _factor("the matmuls that wait for their weights", 0.1)
    multiplying_factor: float = _factor("the matmuls that the matrix unit limits", 0.1)
    experts_factor: float = _factor("the experts' matmuls", 0.3)
    routing_factor: float = _factor("sending tokens to their experts and back", 0.5)
    decoding_attention_factor: float = _factor("attention to the cache", 0.5)
    prompt_attention_factor: float = _factor("attention within prompts", 0.5)
    small_kernels_factor: float = _factor("norms and other small kernels, which it fuses", 0.5)
    latency_factor: float = _factor("the latency of collectives", 0.5)
    transfer_factor: float = _factor("the bytes of collectives", 0.3)
    narrow_cache_power: float = _fitted(
        0.7,
        "exponent",
        "Attention to the cache takes a time that grows as this power of its type's width. It is "
        "below 1, since narrow values must be widened.",
        0.3,
    )

    # The host.
    step_seconds: float = _fitted(
        5e-4, "s", "The host holds each step up for this long, to schedule it and to sample.", 0.7
    )
    sequence_seconds: float = _fitted(
        1e-5, "s", "The host holds a step up for this long for each sequence that decodes.", 1.0
    )
    request_seconds: float = _fitted(
        0.01,
        "s",
        "A request takes this long to reach the engine, and its first token to return.",
        1.0,
    )

    # The queue.
    waited_steps: float = _fitted(
        1.0,
        "steps",
        "A new request waits for this many steps that were scheduled before it came.",
        0.5,
    )
    prompts_ahead: float = _fitted(
        0.5,
        "prompts",
        "When many clients each send a request as soon as their last is answered, their requests "
        "bunch, and each waits for this many other prompts.",
        0.7,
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
        1.0,
    )
    first_token_half_width: float = _fitted(
        0.6,
        "",
        "The 80% interval of the time to the first token has this logarithmic half-width. It comes "
        "from the errors on sources that were left out.",
        1.0,
    )
