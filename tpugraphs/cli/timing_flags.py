"""The groups of flags that only `estimate`, `compare` and `serving` take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typer import Context

import tpugraphs as tg
from tpugraphs.base import quantities
from tpugraphs.base.errors import InputError, concerning
from tpugraphs.base.files import require_replaceable
from tpugraphs.base.text import size
from tpugraphs.cli.options import PRICE, argument, flag, named_quantities, option
from tpugraphs.cli.output import notice

_DEFAULT_SLOWDOWN_PERCENT = 5


@dataclass
class Costs:
    """The flags that turn a call's time into days and dollars."""

    tokens: str | None = option(
        "N",
        "Give the tokens or other work of the whole job, as in 15T, to see how many days it takes.",
    )
    price: list[str] | None = PRICE

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments for `estimate` and `compare`."""
        tokens = None if self.tokens is None else quantities.count("--tokens", self.tokens)
        prices = named_quantities("--price", self.price, quantities.dollars)
        return {"tokens": tokens, "prices": prices}


@dataclass
class Hosts:
    """The flags for what depends on who runs the devices."""

    memory_fraction: str | None = option(
        "SHARE",
        "Give the share of a GPU's memory that JAX takes, if you have changed it from 0.75 with "
        "XLA_PYTHON_CLIENT_MEM_FRACTION.",
    )
    network: list[str] | None = option(
        "[DEVICE=]RATE",
        "Give the rate at which one chip can send to other hosts or slices, as in 200Gbps or "
        "25GB/s. To give each device its own, repeat the flag with DEVICE=RATE.",
    )

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments for `estimate` and `compare`."""
        keywords: dict[str, Any] = {}
        if self.memory_fraction is not None:
            fraction = quantities.fraction("--memory-fraction", self.memory_fraction)
            keywords["memory_fraction"] = fraction
        rates = self.network or []
        if len(rates) == 1 and "=" not in rates[0]:
            keywords["network"] = quantities.bytes_per_second("--network", rates[0])
        elif rates:
            keywords["network"] = named_quantities("--network", rates, quantities.bytes_per_second)
        return keywords


@dataclass
class Scripting:
    """The flags for a target that is a script."""

    script_arguments: list[str] | None = argument(
        "[-- ARGUMENT...]", "Give the script its own arguments, after two hyphens.", None
    )
    module: str | None = option(
        "NAME", "Run this module as the script, as python -m would. It takes the place of TARGET."
    )
    step: str | None = option(
        "NAME,...",
        "Take the script's jitted function of this name as its step, or add up several. The "
        "default is the first program with a gradient, or else the one that repeats.",
    )
    work: str | None = option(
        "N",
        "Give the tokens or other work of one step of the script, as in 256*2048, to see its "
        "throughput.",
    )
    unguarded: bool = flag(
        "Run the script even if this system cannot keep native code from changing your files."
    )

    def script(self, target: str | None, timeout: float | None) -> "tg.Script | None":
        """Returns the script that the command line names, or None if the target is no script."""
        from tpugraphs.scripts.script import DEFAULT_TIMEOUT_SECONDS

        arguments = self.script_arguments or []
        if self.module and target is not None:  # The first of its arguments stands in that place.
            arguments = [target, *arguments]
        path = self.module or target
        if path is None:
            raise InputError("name a TARGET, or give --module.")
        if not self.module and not path.endswith(".py"):
            if arguments or self.step or self.work or self.unguarded:
                raise InputError(
                    f"{path}: is no script, so it takes no further arguments, --step, --work or "
                    "--unguarded."
                )
            return None
        return tg.Script(
            path,
            arguments,
            module=bool(self.module),
            step=self.step,
            work=self.work,
            timeout=DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout,
            unguarded=self.unguarded,
        )


@dataclass
class Reporting:
    """The flag that writes the answer as a web page."""

    context: Context
    report: Path | None = option(
        "FILE",
        "Write the answer, its plots and its assumptions to an .html file that stands alone.",
    )

    def prepare(self, overwrite: bool) -> None:
        """Raises if the page could not be written, so that this is known before the work."""
        if not self.report:
            return
        if self.report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--report {self.report}: name a file that ends in .html.")
        require_replaceable(self.report, overwrite=overwrite)

    def save(self, report: "tg.Report", overwrite: bool) -> None:
        """Writes the page if one was asked for, with the command line that is running."""
        if self.report:
            report.save(self.report, command=self.context.obj, overwrite=overwrite)
            notice(f"Saved {self.report}.")


@dataclass
class Gate:
    """The flags that make `estimate` exit with 1, so that it can guard a program in CI."""

    baseline: Path | None = option(
        "FILE",
        "Exit with status 1 if the time or the memory is worse than in this file, which holds the "
        "output of an earlier run with --json.",
    )
    max_slowdown: str | None = option(
        "PERCENT",
        "Allow the time to exceed that of --baseline by this much. The default is "
        f"{_DEFAULT_SLOWDOWN_PERCENT}.",
    )
    max_growth: str | None = option(
        "PERCENT",
        "Allow the peak of memory to exceed that of --baseline by this much. The default is the "
        "value of --max-slowdown.",
    )
    must_fit: bool = flag("Exit with status 1 if the program does not fit in a device's memory.")

    def __post_init__(self) -> None:
        from tpugraphs.timing.reports.baseline import read_baseline

        if not self.baseline and (self.max_slowdown, self.max_growth) != (None, None):
            raise InputError("--max-slowdown and --max-growth need --baseline.")
        self._slowdown_percent: float = _DEFAULT_SLOWDOWN_PERCENT
        if self.max_slowdown is not None:
            self._slowdown_percent = quantities.percent("--max-slowdown", self.max_slowdown)
        self._growth_percent = self._slowdown_percent
        if self.max_growth is not None:
            self._growth_percent = quantities.percent("--max-growth", self.max_growth)
        self._earlier = read_baseline(self.baseline) if self.baseline else None

    def faults(self, estimate: "tg.Estimate") -> list[str]:
        """Returns the lines that say why the estimate fails, or none if it passes."""
        from tpugraphs.timing.reports.baseline import regressions

        faults: list[str] = []
        if self._earlier:
            with concerning(self.baseline):
                faults += regressions(
                    self._earlier, estimate, self._slowdown_percent, self._growth_percent
                )
        if self.must_fit and not estimate.fits:
            excess = size(estimate.excess_bytes)
            faults.append(f"Too large: it needs up to {excess} more than JAX has of a device.")
            if estimate.memory_advice:
                faults.append(estimate.memory_advice)
        can_start = not isinstance(estimate, tg.ScriptEstimate) or estimate.initialisation_fits
        if self.must_fit and not can_start:
            faults.append("Too large: its initialisation does not fit in a device.")
        return faults
