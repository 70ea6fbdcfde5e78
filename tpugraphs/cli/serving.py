"""The command `serving`, which estimates a server of a language model or plans one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typer import Exit

import tpugraphs as tg
from tpugraphs.base import quantities
from tpugraphs.base.errors import InputError
from tpugraphs.cli import options, output
from tpugraphs.cli.options import argument, flag, option
from tpugraphs.cli.timing_flags import Reporting


@dataclass
class Requests:
    """The flags that describe the requests."""

    prompt: str | None = option("N", "Give the mean tokens of a prompt. The default is 1,024.")
    answer: str | None = option("N", "Give the mean tokens of an answer. The default is 256.")
    concurrency: str | None = option(
        "N",
        "Give how many clients each send a request as soon as their last is answered. The default "
        "is as many as the server holds.",
    )

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments for `estimate_serving` and `plan_serving`."""
        return _read(quantities.count, **vars(self))


@dataclass
class Goals:
    """The flags that ask for a plan."""

    rate: str | None = option("N", "Plan for this many requests a second, which come at random.")
    max_first_token: str | None = option(
        "SECONDS", "Plan for a mean time to the first token of at most this, as in 500ms."
    )
    max_per_token: str | None = option(
        "SECONDS", "Plan for a mean time of each further token of at most this, as in 40ms."
    )

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments for `plan_serving`."""
        targets = {"max_first_token": self.max_first_token, "max_per_token": self.max_per_token}
        return _read(quantities.rate, rate=self.rate) | _read(quantities.seconds, **targets)


@dataclass
class Engine:
    """The flags for the engine's settings."""

    weights: str | None = option(
        "TYPE", "Store the weights as bfloat16, fp8, int8 or int4. The default is the checkpoint's."
    )
    matmuls: str | None = option(
        "TYPE", "Multiply in bfloat16, fp8 or int8. The default follows from the weights."
    )
    cache: str | None = option("TYPE", "Store the cache as bfloat16, the default, or fp8 or int8.")
    chunk: str | None = option("N", "Put at most this many tokens in a step. The default is 8,192.")
    max_batch: str | None = option(
        "N", "Put at most this many requests in a step. The default is 1,024."
    )
    memory_share: str | None = option(
        "SHARE", "Let the engine take this share of a device's memory. The default is 0.9."
    )

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments for `estimate_serving` and `plan_serving`."""
        keywords = {"weights": self.weights, "matmuls": self.matmuls, "cache": self.cache}
        counts = _read(quantities.count, chunk=self.chunk, max_batch=self.max_batch)
        return keywords | counts | _read(quantities.fraction, memory_share=self.memory_share)


def serving(
    *,
    target: str = argument("MODEL", options.TRANSFORMER_HELP),
    device: list[str] | None = option(
        "NAME[:TOPOLOGY]",
        "Serve on these devices, as in tpu-v6e:2x4 or gpu-h100:8. Write tpu-v6e:any to search the "
        "sizes that are sold, and repeat the flag to choose among several.",
    ),
    mesh: str | None = option(
        "AXIS=N,...",
        "Divide the devices among the axes replica, data, expert and model, as in "
        "replica=2,model=4. By default a replica has up to eight, or more if it needs them.",
    ),
    load: Requests,
    goals: Goals,
    price: list[str] | None = options.PRICE,
    engine: Engine,
    requests: str | None = option(
        "N",
        "Give how many requests a benchmark sends in all, to compare with it. The default is ten "
        "for each client.",
    ),
    model: str | None = options.TIME_MODEL,
    measured: str | None = option(
        "N",
        "State the tokens of answers a second that this server really gave, to correct for your "
        "engine. It needs --concurrency and --save-model.",
    ),
    save_model: Path | None = options.SAVE_CORRECTED_MODEL,
    plot: Path | None = option(
        "FILE", "Draw latency against throughput, in a .png, .svg or .pdf file."
    ),
    reporting: Reporting,
    overwrite: bool = flag("Replace what is already at --save-model, --plot or --report."),
    as_json: bool = options.JSON,
) -> None:
    """Predict a language model's server, or plan the cheapest.

    For one --device, it says how long the first token and each further one take, how many tokens
    come in a second, and at what price. With --rate, a target, several devices or NAME:any, it
    finds the cheapest layout and number of replicas, and exits with 1 if none meets the targets.
    """
    from tpugraphs.gnn.storage import require_unclaimed
    from tpugraphs.hardware.slices import without_any

    devices = device or []
    keywords = load.keywords() | engine.keywords()
    keywords["prices"] = options.named_quantities("--price", price, quantities.dollars)
    is_plan = bool(goals.keywords() or len(devices) > 1 or any(map(without_any, devices)))
    if is_plan and (mesh or requests or measured):
        raise InputError(
            "a plan chooses the mesh itself, and tries many servers. With --mesh, --requests or "
            "--measured, name one size of device, and give no --rate or target."
        )
    if (measured is None) != (save_model is None) or (measured and not load.concurrency):
        raise InputError("--measured N needs the --concurrency that you ran, and --save-model DIR.")
    measured_tokens = None if measured is None else quantities.rate("--measured", measured)
    if save_model:
        require_unclaimed(save_model, overwrite=overwrite)
    output.prepare_picture(plot, overwrite)
    reporting.prepare(overwrite)
    keywords["time_model"] = options.time_model(model)

    result: tg.ServingPlan | tg.ServingEstimate
    if is_plan:
        result = tg.plan_serving(
            target, device=[*devices], progress=True, **goals.keywords(), **keywords
        )
    else:
        axes = None if mesh is None else options.mesh_axes(mesh, sized=True)
        keywords |= _read(quantities.count, requests=requests)
        result = tg.estimate_serving(
            target, device=next(iter(devices), None), mesh=axes, **keywords
        )
        if save_model and measured_tokens is not None:
            result.corrected_model(measured_tokens).save(save_model, overwrite=overwrite)
            output.notice(f"Saved {save_model}. Give it as --model to other estimates.")

    report = result.report()
    if as_json:
        output.print_json(result.as_json())
    else:
        output.print_sections([report.answer, *report.details, *report.instructions])
    sys.stdout.flush()
    if plot:
        output.save_picture(result.plot(), plot, overwrite)
    reporting.save(report, overwrite)
    if isinstance(result, tg.ServingPlan) and result.best is None:
        raise Exit(1)


def _read(reader: Callable[[str, str], float], **typed: str | None) -> dict[str, float]:
    """Reads the flags that were given, each of which is named after its keyword."""
    return {
        name: reader(f"--{name.replace('_', '-')}", text)
        for name, text in typed.items()
        if text is not None
    }
