"""The commands that train: `train`, alone or as one of several processes, and `crossval`."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tpugraphs as tg
from tpugraphs.cli import options, profiles
from tpugraphs.cli.compilation import use_compilation_cache
from tpugraphs.cli.output import (
    metric_cells,
    metric_titles,
    named_rows,
    notice,
    print_json,
    print_table,
    print_text,
    report_failure,
)
from tpugraphs.errors import InputError

Distributed = Annotated[
    bool, Option("--distributed", help="Join the other hosts of a TPU, Slurm or MPI job.")
]
Address = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Of process 0, where JAX cannot detect the job.")
]
Count = Annotated[int | None, Option(metavar="N", min=1, help="Processes in the job.")]
Index = Annotated[int | None, Option(metavar="K", min=0, help="This one's number, from 0.")]
DeviceIds = Annotated[
    str | None,
    Option(metavar="I,J", help="This process's GPUs. Under Slurm or MPI, by default just one."),
]
Detection = Annotated[
    str | None, Option(metavar="NAME", help="JAX's way to detect the job, or deactivate.")
]

# JAX aborts the others when process 0 leaves, so they get this long to give their own message.
_GRACE_SECONDS = 2


@contextmanager
def joined(distributed: bool, **arguments: Any) -> Iterator[None]:
    """Passes `arguments` to `jax.distributed.initialize`, unless there is no reason to call it."""
    if not distributed and all(value is None for value in arguments.values()):
        yield
        return
    import jax

    address = arguments["coordinator_address"]
    if address is not None and not address.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator-address {address}: write HOST:PORT, such as node1:8476.")
    if (ids := arguments["local_device_ids"]) is not None:
        if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", ids):
            raise InputError(f"--local-device-ids {ids}: write numbers and commas, such as 0,1.")
        arguments["local_device_ids"] = list(map(int, ids.split(",")))
    try:
        jax.distributed.initialize(**arguments)
    except ValueError as error:
        raise InputError(
            f"cannot join the other processes ({error}). Outside a TPU, Slurm or MPI job, give "
            "--coordinator-address, --num-processes and --process-id."
        ) from error
    # Gloo reports its connections on standard output, which is for results.
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        notice(
            f"Process {jax.process_index()} of {jax.process_count()} has "
            f"{jax.local_device_count()} of the job's {jax.device_count()} devices."
        )
        yield
    except Exception as error:
        # An orderly exit would wait five minutes for processes that may never come.
        status = report_failure(error)
        time.sleep(_GRACE_SECONDS * (jax.process_index() == 0))
        os._exit(status)
    finally:
        os.dup2(results, 1)
        os.close(results)


def train(
    out: Annotated[Path, Option(metavar="DIR", help="Where the model is written.")],
    paths: options.PathsOrProfiles = None,
    collection: options.Collection = None,
    split: options.Split = None,
    skip_bad: options.SkipBad = False,
    valid: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Held-out records. The weights that rank them best are kept."),
    ] = None,
    recipe: options.RecipeName = None,
    network: options.Network = None,
    loss: options.Loss = None,
    features: options.Features = None,
    assignments: options.Assignments = None,
    steps: options.Steps = None,
    seed: options.Seed = 0,
    init: Annotated[
        str | None, Option(metavar="DIR|NAME", help="A model to continue from.")
    ] = None,
    overwrite: options.Overwrite = False,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last checkpoint in --out, if there is one.")
    ] = False,
    distributed: Distributed = False,
    coordinator_address: Address = None,
    num_processes: Count = None,
    process_id: Index = None,
    local_device_ids: DeviceIds = None,
    cluster_detection_method: Detection = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train a ranking model on records, or a time model on profiles."""
    if profiles.are_profiles(paths, device, init):
        profiles.refuse(collection=collection, split=split, valid=valid, resume=resume)
        profiles.refuse(
            recipe=recipe, network=network, loss=loss, feature=features, set=assignments
        )
        profiles.refuse(distributed=distributed, coordinator_address=coordinator_address)
        profiles.train(paths, device, skip_bad, init, steps, seed, out, overwrite, as_json)
        return
    records = options.records(paths, collection, split)
    held_out = tg.load_all(valid) if valid else None

    with joined(
        distributed,
        coordinator_address=coordinator_address,
        num_processes=num_processes,
        process_id=process_id,
        local_device_ids=local_device_ids,
        cluster_detection_method=cluster_detection_method,
    ):
        from tpugraphs.training import devices
        from tpugraphs.training.recipe import parse_overrides

        use_compilation_cache()
        model = tg.train(
            records,
            recipe,
            network=network,
            loss=loss,
            features=features or (),
            seed=seed,
            steps=steps,
            overrides=parse_overrides(assignments or []),
            valid=held_out,
            init=options.model(init, network, features) if init else None,
            out=out,
            overwrite=overwrite,
            resume=resume,
            skip_bad=skip_bad,
        )
    if devices.is_first():
        _report(model, out, as_json)


def _report(model: "tg.CostModel", out: Path, as_json: bool) -> None:
    from tpugraphs.training.log import read_log

    kept = model.spec.provenance["step"]
    log = read_log(out.expanduser())
    figures = next(line for line in log if line["step"] == kept)
    if as_json:
        print_json(
            {"model": str(out), "kind": model.kind, "steps": log[-1]["step"], "kept": figures}
        )
        return
    tau = figures.get("valid_kendall_tau")
    print_text(
        f"Saved a {model.kind} model to {out}, after {log[-1]['seconds']:.0f} s: "
        f"the weights of step {kept} of {log[-1]['step']}, with loss {figures['loss']:.3f}"
        + ("." if tau is None else f" and validation tau {tau:.3f}.")
    )


def crossval(
    paths: options.PathsOrProfiles = None,
    collection: options.Collection = None,
    split: options.Split = None,
    skip_bad: options.SkipBad = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep finished runs here, so that the command resumes."),
    ] = None,
    folds: Annotated[
        int | None,
        Option(metavar="K", help="Groups of programs. By default, one program is left out."),
    ] = None,
    seeds: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=1000,
            help="Train with seeds 0 to N-1. By default 3, or 1 for profiles.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="PROGRAM", help="Run only this program's fold.")
    ] = None,
    recipe: options.RecipeName = None,
    network: options.Network = None,
    loss: options.Loss = None,
    features: options.Features = None,
    assignments: options.Assignments = None,
    steps: options.Steps = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Judge a recipe, or a time model, on programs left out."""
    if profiles.are_profiles(paths, device):
        profiles.refuse(collection=collection, split=split)
        profiles.refuse(
            recipe=recipe, network=network, loss=loss, feature=features, set=assignments
        )
        profiles.crossval(
            paths, device, skip_bad, folds, only or (), steps, seeds or 1, out, as_json
        )
        return
    seeds = seeds or 3
    files = options.records(paths, collection, split)

    from tpugraphs.evaluation.crossval import summarise
    from tpugraphs.training.recipe import parse_overrides

    use_compilation_cache()
    table = tg.crossval(
        files,
        recipe,
        seeds=seeds,
        steps=steps,
        overrides=parse_overrides(assignments or []),
        network=network,
        loss=loss,
        features=features or (),
        folds=folds,
        only=only or (),
        out=out,
        skip_bad=skip_bad,
    )
    summary = summarise(table)
    if as_json:
        print_json(summary)
        return
    first, names = named_rows("left-out graph", [graph["id"] for graph in summary["graphs"]])
    rows = [
        _row(name, graph, graph["std"])
        for name, graph in zip(names, summary["graphs"], strict=True)
    ]
    rows.append(_row("mean", summary["mean"], summary["std"]))
    print_table([first, *metric_titles(summary["mean"])], rows, 1)
    if seeds > 1:
        print(f"Means over {seeds} seeds, with tau's standard deviation.")


def _row(name: str, means: dict[str, Any], spreads: dict[str, Any]) -> list[str]:
    (tau, *others), spread = metric_cells(means), metric_cells(spreads)[0]
    return [name, tau if spread == "-" else f"{tau} ± {spread}", *others]
