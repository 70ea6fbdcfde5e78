"""The time of any step of an engine, interpolated between the estimates of a few real ones.

Each part of a step grows with one size: the matmuls with the step's tokens, attention with the
tokens in the cache, and so on. So each part has a curve of its own. An engine's kernels are not
XLA's, and so each curve is multiplied by a factor that was fitted to measured servers.
"""

from typing import NamedTuple

import numpy as np

from tpugraphs.assumptions.engines import EngineAssumptions
from tpugraphs.programs.engine import step as engine
from tpugraphs.programs.engine.layout import Layout
from tpugraphs.programs.transformer.matmuls import is_narrow

# These parts of a step have curves too, beside those that the program names by its scopes.
STREAMING = "streaming"  # These are the matmuls that wait for their weights.
MULTIPLYING = "multiplying"  # These are the matmuls that the matrix unit limits.
NETWORK = "network"
SMALL = "small"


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
        tokens = sequences + chunk

        streaming = curves[STREAMING].at(tokens) + curves[engine.HEAD].at(max(1, sequences))
        multiplying = assumed.multiplying_factor * curves[MULTIPLYING].at(tokens)
        if is_narrow(layout.matmuls):
            multiplying *= assumed.narrow_multiplying_factor

        # Tokens favour the same experts, so they reach only as many as fewer random tokens would.
        experts = curves[engine.EXPERTS]
        independent_tokens = tokens if chunk else tokens**assumed.independent_tokens_power
        routing = assumed.routing_factor * curves[engine.ROUTING].at(tokens)

        read_tokens = cached_tokens * cache_share**assumed.narrow_cache_power
        to_cache = assumed.decoding_attention_factor * curves[engine.DECODING_ATTENTION].at(
            read_tokens
        )
        in_prompts = assumed.prompt_attention_factor * curves[engine.PROMPT_ATTENTION].at(scores)

        network = curves[NETWORK].at(tokens)
        latency = min(curves[NETWORK].seconds[0], network)
        parts = {
            "matmuls": assumed.streaming_factor * streaming + multiplying,
            "experts": assumed.experts_factor * experts.at(independent_tokens) + routing,
            "attention": to_cache + in_prompts,
            "network": assumed.latency_factor * latency
            + assumed.transfer_factor * (network - latency),
            "small kernels": assumed.small_kernels_factor * curves[SMALL].at(tokens),
            "host": assumed.step_seconds + assumed.sequence_seconds * mix.sequences,
        }
        return {name: assumed.engine_slowdown * seconds for name, seconds in parts.items()}
