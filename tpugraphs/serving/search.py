"""Finds how many machines each layout needs to meet some targets, and which layouts to try."""

from bisect import bisect_left
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from tpugraphs.base.errors import InputError
from tpugraphs.hardware.slices import MOST_DEVICES
from tpugraphs.serving.deployment import Demand, Deployment
from tpugraphs.serving.machines import Machine, servers_by_size
from tpugraphs.serving.schedule import Pace
from tpugraphs.serving.settings import Job
from tpugraphs.timing.reports.budget import Budget
from tpugraphs.timing.time_model import TimeModel

LONE_REQUEST = Demand(concurrency=1)
_LOAD_STEPS = 1000  # The highest load that meets the targets is found to one part in so many.
_MOST_SIZES = 5  # Each size takes seconds to estimate, and sixteen times the smallest is plenty.


class Targets(NamedTuple):
    """The longest mean times, in seconds, that the user accepts."""

    first_token: float | None = None
    per_token: float | None = None

    def excess(self, pace: Pace) -> dict[str, float]:
        """Returns the share by which the pace is slower than each target that it misses."""
        ratios = {name: getattr(pace, name) / most for name, most in self._asdict().items() if most}
        return {name: ratio - 1 for name, ratio in ratios.items() if ratio > 1}


class Trial(NamedTuple):
    """A layout on as many machines as it needs, or on one with a lone request if none would do."""

    deployment: Deployment
    demand: Demand
    pace: Pace
    meets_targets: bool

    @property
    def cost(self) -> float:
        """The dollars an hour, or else the chips, for each request a second or each client."""
        served = self.demand.concurrency or self.pace.rate
        return (self.deployment.hourly_cost or self.deployment.chips) / served

    def standing(self, targets: Targets) -> tuple[float, ...]:
        """Returns a key that sorts by cost, and then those that miss a target by how far."""
        if self.meets_targets:
            return 0, self.cost, self.pace.per_token
        return 1, max(targets.excess(self.pace).values(), default=0)


class Search(NamedTuple):
    """A search for the cheapest way to meet a demand, or without one for the cheapest token."""

    job: Job
    demand: Demand | None
    targets: Targets
    time_model: TimeModel
    budget: Budget

    def trials_on(self, machine: Machine) -> Iterator[Trial]:
        """Tries replicas from the smallest that fits upwards, until a larger one is no better.

        Raises:
            InputError: if no size has room for a request.
        """
        sizes = list(servers_by_size(self.job, machine))
        fitting = [[server for server in servers if server.cache_batch] for servers in sizes]
        if not any(fitting):
            roomiest = max(sizes[-1], key=lambda server: server.cache_bytes)
            raise InputError(f"{roomiest.shortage} {roomiest.remedy}")

        best: tuple[float, ...] = (inf,)
        for servers in list(filter(None, fitting))[:_MOST_SIZES]:
            trials = [
                self._trial(Deployment.of(it, self.time_model, self.budget)) for it in servers
            ]
            yield from trials
            standing = min(trial.standing(self.targets) for trial in trials)
            if standing >= best:
                return
            best = standing

    def _trial(self, deployment: Deployment) -> Trial:
        if self.demand is None:
            enough = (deployment, self._highest_demand(deployment))
        else:
            enough = (self._with_enough_machines(deployment, self.demand), self.demand)
        pace = self._acceptable_pace(*enough)
        if pace:
            return Trial(*enough, pace, meets_targets=True)
        lone_pace = deployment.pace(LONE_REQUEST)
        assert lone_pace is not None
        return Trial(deployment, LONE_REQUEST, lone_pace, meets_targets=False)

    def _with_enough_machines(self, deployment: Deployment, demand: Demand) -> Deployment:
        """Returns the deployment on the fewest machines that will do, or else on the most."""
        counts = range(1, max(1, MOST_DEVICES // deployment.server.cluster.size) + 1)

        def is_enough(machines: int) -> bool:
            return self._acceptable_pace(deployment.on(machines), demand) is not None

        return deployment.on(counts[bisect_left(counts[:-1], True, key=is_enough)])

    def _highest_demand(self, deployment: Deployment) -> Demand:
        """Returns the highest rate that will do, or else a very low one."""
        highest = deployment.replicas * deployment.replica.highest_rate
        demands = [Demand(rate=highest * step / _LOAD_STEPS) for step in range(_LOAD_STEPS, 0, -1)]

        def will_do(demand: Demand) -> bool:
            return self._acceptable_pace(deployment, demand) is not None

        return demands[bisect_left(demands[:-1], True, key=will_do)]

    def _acceptable_pace(self, deployment: Deployment, demand: Demand) -> Pace | None:
        """Returns the pace if it meets the targets, with no queue and with room for bursts."""
        if demand.concurrency is None:
            highest = deployment.replicas * deployment.replica.highest_rate
            is_overloaded = (demand.rate or 0) > deployment.assumed.most_load * highest
        else:
            is_overloaded = demand.concurrency > deployment.replicas * deployment.server.most_slots
        pace = None if is_overloaded else deployment.pace(demand)
        return pace if pace and not self.targets.excess(pace) else None
