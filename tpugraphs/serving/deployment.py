"""Machines that all run the same server, with the pace of their replicas under some demand."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.serving.sampling import step_times
from tpugraphs.serving.schedule import Pace, Replica
from tpugraphs.serving.server import Server
from tpugraphs.serving.steps import StepTimes
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.reports.budget import Budget
from tpugraphs.timing.time_model import TimeModel, device_model

# The steps take seconds to estimate, and do not depend on the requests.
_remembered_step_times = lru_cache(maxsize=64)(step_times)


class Demand(NamedTuple):
    """How requests come: from clients who wait for their answers, or else at random.

    Attributes:
        concurrency: the number of clients, each of whom has one request under way at all times.
        requests: how many requests the clients send in all, if that is known.
        rate: the requests that come in a second, if there are no such clients.
    """

    concurrency: float | None = None
    requests: float | None = None
    rate: float | None = None


@dataclass(frozen=True)
class Deployment:
    """Some machines, each of which is the cluster of one server.

    Attributes:
        server: what one machine runs.
        time_model: the user's time model.
        device_model: its part for these devices, which estimates the steps.
        budget: has the prices.
        machines: how many there are.
    """

    server: Server
    time_model: TimeModel
    device_model: DeviceModel
    budget: Budget
    machines: int = 1

    @classmethod
    def of(cls, server: Server, time_model: TimeModel, budget: Budget) -> Self:
        """Returns the server on one machine."""
        return cls(server, time_model, device_model(time_model, server.cluster.device), budget)

    @property
    def replicas(self) -> int:
        """The copies of the model on all machines."""
        return self.machines * self.server.replicas

    @property
    def chips(self) -> int:
        """The chips of all machines."""
        return self.machines * self.server.cluster.chips

    @property
    def hourly_cost(self) -> float | None:
        """The dollars of an hour of all machines, or None if they have no price."""
        of_one = self.budget.hourly_cost(self.server.cluster)
        return of_one and self.machines * of_one

    @property
    def assumed(self) -> Assumptions:
        """The assumptions of the time model, which include the engine's."""
        return self.device_model.assumptions

    @property
    def times(self) -> StepTimes:
        """The curves of a replica's steps."""
        server = self.server
        return _remembered_step_times(server.layout, server.replica_cluster, self.device_model)

    @cached_property
    def replica(self) -> Replica:
        """Any one of the replicas."""
        return Replica(self.server, self.times, self.assumed)

    def on(self, machines: int) -> Self:
        """Returns the same servers on so many machines."""
        return replace(self, machines=machines)

    def pace(self, demand: Demand, replica: Replica | None = None) -> Pace | None:
        """Returns the pace of all replicas together, or None if they cannot keep up with a rate.

        Args:
            demand: it is shared out evenly over the replicas.
            replica: stands in for this deployment's, to try other assumptions.
        """
        replica = replica or self.replica
        if demand.concurrency is None:
            assert demand.rate is not None
            busy_replicas: float = self.replicas
            pace = replica.at_rate(demand.rate / busy_replicas)
        else:
            busy_replicas = min(self.replicas, demand.concurrency)
            rounds: float = self.assumed.benchmark_rounds
            if demand.requests:
                rounds = demand.requests / demand.concurrency
            pace = replica.with_clients(demand.concurrency / busy_replicas, rounds)
        if pace is None:
            return None
        return pace._replace(rate=busy_replicas * pace.rate, slots=busy_replicas * pace.slots)
