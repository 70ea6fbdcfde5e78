"""Works out the latency and the throughput of one replica, from the steps that its requests cause.

The engine schedules as vLLM does. Every step gives one token to each request that is decoding, and
fills the rest of its chunk with prompts. A request holds a *slot* from its first step to its last.
Only means are followed: how many requests start in a step, and how many steps have a prompt.
"""

from functools import cached_property
from math import ceil, inf
from typing import NamedTuple

import jax
from scipy import optimize

from tpugraphs.assumptions.engines import EngineAssumptions
from tpugraphs.programs.transformer.setup import TYPES
from tpugraphs.serving.server import Server
from tpugraphs.serving.steps import Mix, StepTimes


class Pace(NamedTuple):
    """How one replica serves its requests. Times are means, in seconds.

    Attributes:
        rate: the requests that it finishes in a second.
        first_token: the time from sending a request to its first token.
        per_token: the time of each further token, with the pauses for other requests' prompts.
        decoding_step: the time of a step that has no prompt.
        slots: how many requests it works on at once.
        split: the share of its time that each part of a step takes.
        is_full_of_prompts: whether the size of a chunk keeps more requests from starting.
    """

    rate: float
    first_token: float
    per_token: float
    decoding_step: float
    slots: float
    split: dict[str, float]
    is_full_of_prompts: bool


class _Flow(NamedTuple):
    """The steady state of a replica that always has a request for each of some slots.

    Attributes:
        pace: its `first_token` is only the time of the steps that read the request's own prompt.
        met_step: the mean seconds of the step that is running when a request comes. A long step is
            met more often than a short one.
    """

    pace: Pace
    met_step: float

    @property
    def slot_seconds(self) -> float:
        """How long a request holds its slot, by Little's law."""
        return self.pace.slots / self.pace.rate


class Replica:
    """One of a server's replicas.

    Attributes:
        most_slots: how many requests its cache and its engine's limit allow at once.
    """

    def __init__(self, server: Server, times: StepTimes, assumed: EngineAssumptions) -> None:
        self._job = server.job
        self._times = times
        self._assumed = assumed
        self._cache_share = jax.dtypes.itemsize_bits(TYPES[server.job.cache]) / 16
        self.most_slots = server.most_slots

    def step_seconds(self, mix: Mix) -> float:
        """Returns the time of one step."""
        return sum(self._parts(mix).values())

    @cached_property
    def highest_rate(self) -> float:
        """The requests a second that it finishes when it is never short of them."""
        return self._flow(self.most_slots).pace.rate

    def with_clients(self, clients: float, rounds: float) -> Pace:
        """Returns the pace if each client sends a request as soon as its last one is answered.

        Args:
            clients: how many there are. All of them start at once.
            rounds: how many requests each sends.
        """
        flow = self._flow(min(clients, self.most_slots))
        waiting = self._waiting_seconds(flow, clients)
        # A client that waits for its slot leaves that slot empty.
        flow = self._flow(min(max(1, clients - flow.pace.rate * waiting), self.most_slots))
        rate = min(flow.pace.rate, clients / (flow.slot_seconds + waiting))
        decoding_seconds = flow.slot_seconds - flow.pace.first_token
        steady_first_token = clients / rate - decoding_seconds

        # The first requests all come together. Those that get a slot are read one after another.
        admitted = min(clients, self.most_slots)
        first_of_admitted = self._assumed.request_seconds + self._mean_reading_seconds(admitted)
        queued = clients - admitted
        queueing = queued / clients * (flow.slot_seconds + queued / 2 / rate)
        first_share = 1 / max(1, rounds)
        first_token = first_share * (first_of_admitted + queueing)
        first_token += (1 - first_share) * steady_first_token

        # The prompts that a request waits for before its first token do not delay its others.
        crowd_seconds = max(0, first_of_admitted - waiting - flow.pace.first_token)
        in_lockstep = 0.0
        if not queued and self._job.answer > 1:
            in_lockstep = (1 - first_share) * min(1, self._assumed.lockstep_share)
        first_token += in_lockstep * crowd_seconds
        decoding_seconds -= (first_share * admitted / clients + in_lockstep) * crowd_seconds
        per_token = flow.pace.per_token
        if self._job.answer > 1:
            per_token = max(flow.pace.decoding_step, decoding_seconds / (self._job.answer - 1))
        return flow.pace._replace(rate=rate, first_token=first_token, per_token=per_token)

    def at_rate(self, rate: float) -> Pace | None:
        """Returns the pace if requests come at random, or None if the replica cannot keep up."""
        if rate >= self.highest_rate:
            return None

        # A request meets the others that are in their slots, as in mean value analysis.
        def excess(slots: float) -> float:
            return slots - 1 - rate * self._flow(slots).slot_seconds

        slots = float(self.most_slots)
        if excess(slots) > 0:
            slots = optimize.brentq(excess, 1, slots, rtol=1e-3)
        flow = self._flow(slots)

        # Prompts queue for the engine, and requests for a slot, as in M/D/1 and M/D/c queues.
        prompt_load = min(rate * self._prompt_seconds, rate / self.highest_rate)
        waiting = self._assumed.request_seconds + self._prompt_seconds * _queue(prompt_load, 1)
        waiting += flow.slot_seconds * _queue(rate / self.highest_rate, self.most_slots)
        busy_share = min(1, rate * flow.slot_seconds)
        waiting += busy_share * self._assumed.waited_steps * flow.met_step
        return flow.pace._replace(rate=rate, first_token=waiting + flow.pace.first_token)

    def _parts(self, mix: Mix) -> dict[str, float]:
        return self._times.parts(mix, self._assumed, self._cache_share)

    @property
    def _chunk(self) -> int:
        """The tokens of a step. Each group that holds a part of the sequences has a whole chunk."""
        return self._job.chunk * self._times.layout.sequence_ways

    @cached_property
    def _prompt_seconds(self) -> float:
        """The time that one prompt takes among many."""
        prompt = self._job.prompt
        return self.step_seconds(Mix(0, 0, self._chunk, prompt)) * prompt / self._chunk

    def _mean_reading_seconds(self, prompts: float) -> float:
        """Returns the mean time until each of some prompts that came together has been read."""
        prompt = self._job.prompt
        tokens = prompts * prompt
        step_tokens = min(tokens, self._chunk)
        step = self.step_seconds(Mix(0, 0, step_tokens, prompt))
        first_done = step * max(1, prompt / step_tokens)
        last_done = step * tokens / step_tokens
        return (first_done + last_done) / 2

    def _waiting_seconds(self, flow: _Flow, clients: float) -> float:
        """Returns how long a client's request waits for its first step, even with a slot free."""
        assumed = self._assumed
        others = assumed.waited_steps * flow.met_step + assumed.prompts_ahead * self._prompt_seconds
        return assumed.request_seconds + (1 - 1 / clients) * others

    def _flow(self, slots: float) -> _Flow:
        prompt = self._job.prompt
        further_tokens = self._job.answer - 1  # The step that ends a prompt gives the first token.
        fill = prompt + self._job.answer / 2
        most_starts = self._chunk / (prompt + further_tokens)  # More would not fit in a chunk.
        most_decoding = min(slots - 1, most_starts * further_tokens)
        prompt_steps = ceil(prompt / (self._chunk - most_decoding))

        starts = min(slots / (prompt_steps + further_tokens), most_starts)
        slots = starts * (prompt_steps + further_tokens)
        mixed_share = min(1, starts * prompt_steps)
        reading = starts * prompt_steps / mixed_share
        mixed = self._parts(Mix(slots - reading, fill, starts * prompt / mixed_share, prompt))
        decoding = self._parts(Mix(max(1, slots if mixed_share < 1 else slots - reading), fill))
        parts = {
            name: mixed_share * mixed[name] + (1 - mixed_share) * decoding[name] for name in mixed
        }

        mean_step = sum(parts.values())
        decoding_step = sum(decoding.values())
        mixed_step = sum(mixed.values())
        mean_square = mixed_share * mixed_step**2 + (1 - mixed_share) * decoding_step**2
        own_prompt = prompt_steps * mixed_step
        per_token = decoding_step
        if further_tokens:
            per_token = (slots / starts * mean_step - own_prompt) / further_tokens
        split = {name: seconds / mean_step for name, seconds in parts.items()}
        rate = starts / mean_step
        pace = Pace(rate, own_prompt, per_token, decoding_step, slots, split, starts == most_starts)
        return _Flow(pace, mean_square / mean_step)


def _queue(load: float, servers: int) -> float:
    """Returns the mean wait in an M/D/c queue, in service times, by Sakasegawa's approximation."""
    if load >= 1:
        return inf
    return load ** ((2 * (servers + 1)) ** 0.5 - 1) / (2 * servers * (1 - load))
