"""Converts a call's time to the user's units: work a second, days and dollars."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tpugraphs.base.arrays import amount_of
from tpugraphs.base.errors import InputError
from tpugraphs.hardware.machine import named_or_local
from tpugraphs.hardware.slices import Slice
from tpugraphs.programs.transformer.summary import summary_of

_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400


class Budget(NamedTuple):
    """The size of a user's job, and the prices of the devices.

    In the methods, `seconds` is the time of one call, and `work` is the work of one call.

    Attributes:
        tokens: the work of the whole job, if the user has stated it.
        prices: the dollars that one chip costs for an hour, by the device's name.
    """

    tokens: float | None
    prices: Mapping[str, float]

    def days(self, seconds: float, work: float | None) -> float | None:
        """Returns how many days the whole job takes, or None if its size is not stated."""
        if not self.tokens:
            return None
        return self.calls(work) * seconds / _SECONDS_PER_DAY

    def cost(self, cluster: Slice, seconds: float, work: float | None) -> float | None:
        """Returns the dollars of the whole job, or else of one call, or None without a price."""
        hourly_cost = self.hourly_cost(cluster)
        if hourly_cost is None:
            return None
        return hourly_cost * seconds / _SECONDS_PER_HOUR * self.calls(work)

    def hourly_cost(self, cluster: Slice) -> float | None:
        """Returns the dollars of an hour of the whole slice, or None if it has no price."""
        chip_price = self.prices.get(cluster.device.name)
        if chip_price is None:
            return None
        return chip_price * cluster.chips

    def calls(self, work: float | None) -> float:
        """Returns how many calls the job takes, or 1 if its size is not stated."""
        if not self.tokens:
            return 1
        if not work:
            raise InputError(
                "the days need the work of one call. Return (function, args, work) from what "
                "builds it, or give work= in Python."
            )
        return self.tokens / work


class JobUnits(NamedTuple):
    """All that is needed to tell one program's time in the user's units.

    Attributes:
        budget: the size of the job, and the prices.
        work: the work of one call, if it is known.
        model_flops: the model FLOPs of one call, if the program is a language model.
    """

    budget: Budget
    work: float | None = None
    model_flops: float | None = None


NO_JOB_UNITS = JobUnits(Budget(None, {}))


def job_units_of(function: object, work: float | None, budget: Budget) -> JobUnits:
    """Returns a program's units. A stated `work` takes the place of a language model's tokens."""
    units = JobUnits(budget)
    language_model = summary_of(function)
    if language_model:
        tokens = language_model.tokens
        units = JobUnits(budget, float(tokens.per_call), tokens.model_flops)
    if work is not None:
        units = units._replace(work=amount_of("the work of a call", work))
    budget.calls(units.work)  # This raises early if the job has a size but a call has no work.
    return units


def budget_of(
    tokens: float | None, prices: Mapping[str, float] | None, slices: list[Slice]
) -> Budget:
    """Checks a user's `tokens` and `prices`. If any price is given, each slice must have one."""
    if prices is None:
        prices = {}
    if not isinstance(prices, Mapping):
        raise InputError("prices must map each device to its dollars, as in {'tpu-v6e': 2.5}.")
    chip_prices = dict(_chip_price(name, price, slices) for name, price in prices.items())
    if len(chip_prices) < len(prices):
        raise InputError("a device has two prices. Give one for a chip-hour of each kind.")
    unpriced = {cluster.device.name for cluster in slices} - set(chip_prices)
    if chip_prices and unpriced:
        name = min(unpriced)
        raise InputError(f"{name} has no price. Add --price {name}=DOLLARS (in Python, prices=).")
    if tokens is not None:
        tokens = amount_of("tokens", tokens)
    return Budget(tokens, chip_prices)


def _chip_price(name: str, price: object, slices: list[Slice]) -> tuple[str, float]:
    """Returns a device's name and the price of one chip. "gpu-h100:8" prices eight together."""
    dollars = amount_of(f"the price of {name}", price)
    # A device that a file describes has a name which only the slices at hand know.
    slices_by_name = {cluster.device.name: Slice(cluster.device) for cluster in slices}
    slices_by_name |= {cluster.name: replace(cluster, slices=1) for cluster in slices}
    priced_slice = slices_by_name.get(name) or named_or_local(name)
    chips = priced_slice.chips if priced_slice.topology else 1
    return priced_slice.device.name, dollars / chips
