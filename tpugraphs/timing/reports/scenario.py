"""Records what an estimate is of, and what it has taken for granted."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from tpugraphs.base.text import amount, dollars

_DTYPE_OPTIONS = ("weights", "matmuls", "cache")  # A language model's options list these first.
_JOB_OPTIONS = ("job", "batch", "length")  # These are told in words, by the phrases below.
_JOB_PHRASES = {
    "train": "a training step of {batch} of {length:,} tokens",
    "prefill": "the prefill of {batch} of {length:,} tokens",
    "decode": "one more token for {batch}, each with a cache of {length:,}",
}


@dataclass(frozen=True)
class Scenario:
    """What an estimate is of, and what it has taken for granted, as `Estimate.scenario` holds it.

    Printing a scenario states its main assumptions in a sentence or two.

    Attributes:
        target: the program, as the command line named it. In Python, it is the function's name.
        options: the keyword arguments that the target was built with. For a language model, they
            include the defaults.
        mesh: the size of each axis of the device mesh that has more than one device.
        sizes: the arguments of the `Transformer`, or None if the program is not one.
        padded_length: the length to which a language model's sequences were padded, or None if
            they needed no padding.
        stated_costs: the `costs` that `estimate` was given.
        stated_loops: the `loops` that `estimate` was given.
        tokens: the work of the whole job, if it was given.
        prices: the dollars that one chip costs for an hour, by the device's name.
        memory_fraction: the share of a GPU's memory that JAX takes. It is None on other devices.
        network_bandwidth: the bytes a second that each chip can send to other hosts or slices, or
            None if there are no others.
        time_model: a checksum of what the time model knows of this device.
        release: the version of tpugraphs that made the estimate.

    Examples:
        >>> import tpugraphs as tg
        >>> # `estimate(...).scenario` is a scenario such as this one.
        >>> scenario = tg.Scenario("train_step", options={"batch": 64}, mesh={"data": 4})
        >>> print(scenario)
        It assumes the mesh data=4, and batch=64.
    """

    target: str
    options: dict[str, Any] = field(default_factory=dict)
    mesh: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, Any] | None = None
    padded_length: int | None = None
    stated_costs: dict[str, Any] = field(default_factory=dict)
    stated_loops: dict[str, float] = field(default_factory=dict)
    tokens: float | None = None
    prices: dict[str, float] = field(default_factory=dict)
    memory_fraction: float | None = None
    network_bandwidth: float | None = None
    time_model: str = ""
    release: str = field(default_factory=lambda: version("tpugraphs"))

    def as_json(self) -> dict[str, Any]:
        """Converts the scenario to plain values.

        Returns:
            The attributes by name. A value that JSON has no form for becomes its text.
        """
        text = json.dumps(vars(self), default=_as_json_value)
        return json.loads(text, parse_constant=str)  # NaN and infinity are not valid JSON.

    def as_text(self) -> dict[str, str]:
        """Lists what was taken for granted, for people to read.

        Returns:
            The text of each option, and of each other attribute that has a value, by its name.
        """
        stated = {
            "mesh": as_assignments(self.mesh),
            "the model's sizes": as_assignments(self.sizes or {}),
            "stated seconds of kernels": as_assignments(self.stated_costs),
            "stated rounds of loops": as_assignments(self.stated_loops),
            "work of the whole job": self.tokens and amount(self.tokens),
            "JAX's share of the memory": self.memory_fraction,
            "time model": self.time_model,
        }
        settings = self.options | {name: value for name, value in stated.items() if value}
        return {name: str(value) for name, value in settings.items()} | prices_as_text(self.prices)

    def __str__(self) -> str:
        return " ".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        devices = f"the mesh {as_assignments(self.mesh)}" if self.mesh else "one device"
        if self.sizes:
            yield _language_model_sentence(self.options, devices)
        elif self.mesh and self.options:
            yield f"It assumes {devices}, and {as_assignments(self.options)}."
        elif self.mesh:
            yield f"It assumes {devices}."
        elif self.options:
            yield f"It assumes {as_assignments(self.options)}."
        if self.padded_length:
            yield f"The length is padded to {self.padded_length:,}, for attention to divide it."
        for device, price in self.prices.items():
            yield f"One chip of {device} costs {dollars(price)} an hour."


def as_assignments(values: Mapping[str, object]) -> str:
    """Returns named values as a user would type them.

    >>> as_assignments({"data": 4, "model": 2})
    'data=4, model=2'
    """
    return ", ".join(f"{name}={value}" for name, value in values.items())


def prices_as_text(prices: Mapping[str, float]) -> dict[str, str]:
    """Returns the lines of a report that state the prices of chips."""
    return {f"an hour of one {device}": dollars(price) for device, price in prices.items()}


def _language_model_sentence(options: Mapping[str, Any], devices: str) -> str:
    noun = "sequence" if options["batch"] == 1 else "sequences"
    batch = f"{options['batch']:,} {noun}"
    job = _JOB_PHRASES[options["job"]].format(batch=batch, length=options["length"])
    dtypes = {name: options[name] for name in _DTYPE_OPTIONS if name in options}
    settings = {name: value for name, value in options.items() if name not in _JOB_OPTIONS}
    return f"It assumes {job}, on {devices}, with {as_assignments(dtypes | settings)}."


def _as_json_value(value: Any) -> object:
    """Returns the number in a scalar array, and the text of anything else."""
    is_scalar_array = getattr(value, "shape", None) == ()
    return value.item() if is_scalar_array else str(value)
