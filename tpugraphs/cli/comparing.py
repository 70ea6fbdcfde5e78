"""The command `compare`, which chooses among the variants of a program."""

import sys
from pathlib import Path

from typer import Exit

import tpugraphs as tg
from tpugraphs.base.errors import InputError
from tpugraphs.cli import options, output
from tpugraphs.cli.compilation import use_compilation_cache
from tpugraphs.cli.options import argument, flag, option
from tpugraphs.cli.output import print_json
from tpugraphs.cli.timing_flags import Costs, Hosts, Reporting, Scripting


def compare(
    *,
    target: str | None = argument(
        "TARGET",
        "Name a script, in whose arguments each {NAME} takes the values of that option. Or name "
        "the function that makes each variant, as file.py:build. It takes a value of each "
        "option, and the mesh if there is one, and returns (function, args). If it returns "
        "(function, args, work), variants are ranked by time per work. "
        f"{options.TRANSFORMER_HELP}",
        None,
    ),
    option: list[str] | None = option(
        "NAME=A,B",
        "Try each of these values of an option, as in block=128,256. Repeat the flag for more "
        "options, and every combination is tried.",
    ),
    mesh: str | None = option(
        "AXIS,AXIS",
        "Try every way to divide the devices among these mesh axes, as in data,model. An axis that "
        "is written AXIS=N keeps that size. Without this flag, a search chooses a language model's "
        "mesh, rematerialisation, offloading and microbatches.",
    ),
    device: list[str] | None = options.SLICES_TO_COMPARE,
    slices: int = options.SLICES,
    scripting: Scripting,
    costs: Costs,
    hosts: Hosts,
    measure: int = option(
        "K", "Run and time the best K variants. The device must be in this machine.", 0, min=0
    ),
    propose: bool = flag(
        "Try data-parallel, FSDP and tensor-parallel shardings of a program that has none."
    ),
    bounds_only: bool = flag(
        "Give only lower bounds on time and memory, which is quick since nothing is compiled."
    ),
    check: bool = flag(
        "Fail a measured variant if its results differ from those of the first one listed.", True
    ),
    model: str | None = options.TIME_MODEL,
    save_model: Path | None = option(
        "DIR", "Write the time model to this folder, once it has learned from --measure."
    ),
    overwrite: bool = flag("Replace what is already at --save-model, --plot or --report."),
    plot: Path | None = option(
        "FILE",
        "Draw each variant's time against its memory, or its throughput against its latency when "
        "decoding, in a .png, .svg or .pdf file.",
    ),
    reporting: Reporting,
    top: int | None = option("N", "List only the best N variants for each device.", min=1),
    timeout: float | None = option(
        "SECONDS",
        "Give up on a variant if one step of its work takes longer than this. The default is 120 "
        "to trace it, 900 to compile it, and 300 for a script to reach its step.",
    ),
    fresh: bool = flag("Do all the work again, and use no cached result."),
    as_json: bool = options.JSON,
) -> None:
    """Rank a program's shardings and other variants.

    Every variant gets a lower bound on its time and memory, and those that could still win get an
    estimate. Nothing is run unless you add --measure. If it is interrupted, the same command
    resumes.
    """
    from tpugraphs.gnn.storage import require_unclaimed
    from tpugraphs.programs.targets import build_of

    values_by_option = options.named_values("--option", option)
    axes = None if mesh is None else options.mesh_axes(mesh, sized=False)
    output.prepare_picture(plot, overwrite)
    reporting.prepare(overwrite)
    if save_model:
        if not measure:
            raise InputError("--save-model writes what was measured. Add --measure K.")
        require_unclaimed(save_model, overwrite=overwrite)
    script = scripting.script(target, timeout)
    build = script or build_of(str(target))
    if measure:  # A candidate that is measured is compiled several times.
        use_compilation_cache()

    comparison = tg.compare(
        build,
        values_by_option,
        device=device,
        slices=slices,
        mesh=axes,
        measure=measure,
        model=options.time_model(model),
        propose=propose,
        bounds_only=bounds_only,
        check=check,
        timeout=timeout,
        fresh=fresh,
        progress=True,
        **costs.keywords(),
        **hosts.keywords(),
    )

    report = comparison.report(top=top)
    if as_json:
        print_json(comparison.as_json())
    else:
        output.print_sections([*report.details, report.answer, *report.instructions])
    sys.stdout.flush()
    if plot:
        output.save_picture(comparison.plot(), plot, overwrite)
    reporting.save(report, overwrite)
    if save_model:
        comparison.model.save(save_model, overwrite=overwrite)
        output.notice(f"Saved {save_model}.")
    if all(candidate.failure for candidate in comparison.candidates):
        raise Exit(1)
