"""The formulas of the schedule, beside a simulation of an engine that follows every request."""

from collections import deque
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import pytest

import tpugraphs as tg
from tests.serving.models import LLAMA
from tpugraphs.serving.schedule import Replica
from tpugraphs.serving.steps import Mix

pytestmark = pytest.mark.usefixtures("quick_steps")


@dataclass
class Request:
    sent: float
    unread: int
    unwritten: int
    first: float = 0
    last: float = 0


def simulated(replica, job, arrivals, clients=0):
    """Runs vLLM's schedule. With `clients`, an answered request brings about the next."""
    rng = np.random.default_rng(0)

    def request_at(time):  # The answers vary a little, which keeps the clients out of step.
        return Request(time, int(job.prompt), round(job.answer * rng.uniform(0.8, 1.2)))

    waiting = deque(map(request_at, arrivals))
    unsent = 9 * clients
    running = []
    answered = []
    now = 0
    while waiting or running:
        if not running:
            now = max(now, waiting[0].sent)
        while waiting and waiting[0].sent <= now and len(running) < replica.most_slots:
            running.append(waiting.popleft())
        decoding = sum(not request.unread for request in running)
        room = job.chunk - decoding
        for request in running:
            read = min(room, request.unread)
            request.unread -= read
            room -= read
        chunk = job.chunk - decoding - room
        now += replica.step_seconds(Mix(decoding, job.prompt + job.answer / 2, chunk, job.prompt))
        for request in [request for request in running if not request.unread]:
            request.first = request.first or now
            request.unwritten -= 1
            if not request.unwritten:
                request.last = now
                answered.append(request)
                running.remove(request)
                if unsent:
                    unsent -= 1
                    waiting.append(request_at(now))
    first_token = fmean(request.first - request.sent for request in answered)
    per_token = fmean(request.last - request.first for request in answered) / (job.answer - 1)
    return len(answered) / now, first_token, per_token


def ideal_replica(waited_steps, **settings):
    """The simulation has no network and no host that schedules ahead, so neither has this."""
    served = tg.estimate_serving(LLAMA, device="gpu-h100", answer=40, **settings)._deployment
    no_delays = {"request_seconds": 0, "lockstep_share": 0, "waited_steps": waited_steps}
    assumed = replace(served.assumed, prompts_ahead=0.5, **no_delays)
    return Replica(served.server, served.times, assumed), served.server.job


@pytest.mark.parametrize(
    ("clients", "settings"),
    [
        (1, {"prompt": 1000}),
        (16, {"prompt": 500}),
        (8, {"prompt": 6000, "chunk": 2048}),
        (32, {"prompt": 1000, "max_batch": 8}),
    ],
    ids=["alone", "whole prompts", "chunked prompts", "queueing"],
)
def test_clients_who_wait_for_their_answers(clients, settings):
    replica, job = ideal_replica(0, **settings)
    rate, first_token, per_token = simulated(replica, job, [0] * clients, clients)
    pace = replica.with_clients(clients, rounds=10)
    assert (pace.rate, pace.per_token) == pytest.approx((rate, per_token), rel=0.08)
    assert pace.first_token == pytest.approx(first_token, rel=0.25)


@pytest.mark.parametrize("load", [0.1, 0.6])
def test_requests_that_come_at_random(load):
    replica, job = ideal_replica(0.5, prompt=1000, max_batch=64)
    rate = load * replica.highest_rate
    arrivals = np.random.default_rng(0).exponential(1 / rate, 400).cumsum()
    _, first_token, per_token = simulated(replica, job, arrivals * 400 / rate / arrivals[-1])
    pace = replica.at_rate(rate)
    assert pace.per_token == pytest.approx(per_token, rel=0.15)
    assert pace.first_token == pytest.approx(first_token, rel=0.25)
    assert replica.at_rate(1.01 * replica.highest_rate) is None
