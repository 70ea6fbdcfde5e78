"""The commands for data: `download`, `inspect` and `convert`."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tpugraphs.cli import options, profiles
from tpugraphs.cli.output import (
    figure,
    named_rows,
    notice,
    print_json,
    print_table,
    print_text,
    printable,
)
from tpugraphs.progress import tracked

_COLUMNS = {
    "nodes": ("nodes", ","),
    "configurable": ("config nodes", ","),
    "kept_share": ("kept", ".0%"),
    "configs": ("configs", ","),
    "distinct": ("distinct", ","),
    "repeat_noise": ("noise", ".2%"),
    "spread": ("spread", ".2f"),
}


def download(
    out: Annotated[
        Path, Option(metavar="DIR", envvar="TPUGRAPHS_DATA", help="Where npz/ is unpacked.")
    ],
    collections: Annotated[
        list[str] | None,
        Option("--collection", metavar="NAME", help="Such as layout:xla:default. By default, all."),
    ] = None,
    splits: Annotated[
        list[str] | None,
        Option("--split", metavar="NAME", help="train, valid or test. By default, all."),
    ] = None,
    url: Annotated[
        str | None,
        Option(
            "--url",
            "--base-url",
            metavar="URL",
            envvar="TPUGRAPHS_URL",
            help="Where the archives are. By default, Google's server.",
        ),
    ] = None,
    retries: Annotated[
        int, Option(metavar="N", min=0, help="Tries in a row that may gain nothing.")
    ] = 5,
    as_json: options.Json = False,
) -> None:
    """Download the TpuGraphs dataset, or part of it. The same command resumes."""
    from tpugraphs.data.download import OFFICIAL_URL, download_archives

    archives = []
    for archive in download_archives(
        out.expanduser(), collections or [], splits or [], url or OFFICIAL_URL, retries
    ):
        state = "unpacked" if archive["downloaded"] else "already there"
        notice(f"{archive['archive']}: {archive['files']:,} files {state}")
        archives.append(archive)
    if as_json:
        print_json({"folder": str(out), "archives": archives})
    else:
        print(f"{sum(each['files'] for each in archives):,} files are in {printable(str(out))}.")


def inspect(
    paths: options.PathsOrProfiles = None,
    collection: options.Collection = None,
    split: options.Split = None,
    skip_bad: options.SkipBad = False,
    as_json: options.Json = False,
) -> None:
    """Describe records or profiles, and warn of doubtful labels."""
    if profiles.are_profiles(paths, None):
        profiles.refuse(collection=collection, split=split)
        profiles.inspect(paths, skip_bad, as_json)
        return
    from tpugraphs.data.loading import each_record
    from tpugraphs.evaluation.audit import audit

    records = options.records(paths, collection, split)
    warnings.filterwarnings("ignore", ".* runtimes are zero")  # The report says so itself.
    walk = tracked(each_record(records, skip_bad=skip_bad), "Inspecting", total=len(records))
    graphs = [audit(record) for record, _ in walk]
    print_json(graphs) if as_json else _print(graphs)


def _print(graphs: list[dict[str, Any]]) -> None:
    first, names = named_rows("graph", [graph["id"] for graph in graphs])
    print_table(
        [first, *(title for title, _ in _COLUMNS.values())],
        (
            [name, *(figure(graph[key], style) for key, (_, style) in _COLUMNS.items())]
            for name, graph in zip(names, graphs, strict=True)
        ),
    )
    opcodes: Counter[str] = sum((Counter(graph["opcodes"]) for graph in graphs), Counter())
    shares = [f"{name} {count / opcodes.total():.0%}" for name, count in opcodes.most_common(3)]
    print(
        "\nconfig nodes: those that a config lays out. kept: nodes left by pruning."
        "\nnoise: deviation between runs of one config. spread: slowest / fastest."
        f"\nCommonest of {len(opcodes)} opcodes: {', '.join(shares)}."
    )
    if unlabelled := sum(not graph["labelled"] for graph in graphs):
        print(f"Unlabelled: {unlabelled} of {len(graphs)}. They can be ranked, but not trained on.")
    for graph in graphs:
        for doubt in graph["warnings"]:
            print_text(f"Warning: {graph['id']}: {doubt}.")


def convert(
    out: Annotated[Path, Option(metavar="DIR", help="Where the .npz files are written.")],
    paths: options.Paths = None,
    collection: options.Collection = None,
    split: options.Split = None,
    skip_bad: options.SkipBad = False,
    extras: Annotated[
        bool, Option(help="Also store what the HLO says beyond the official keys.")
    ] = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write protobuf records or HLO in the dataset's .npz format."""
    from tpugraphs.data import npz
    from tpugraphs.data.loading import each_record

    given = options.records(paths, collection, split)
    walk = tracked(each_record(given, skip_bad=skip_bad), "Converting", total=len(given))
    records = (record for record, _ in walk)
    written = [
        {
            "id": record.id,
            "path": str(path),
            "kind": record.kind,
            "nodes": len(record.graph.node_feat),
            "configs": len(record.configs),
        }
        for record, path in npz.convert(
            records, out.expanduser(), extras=extras, overwrite=overwrite
        )
    ]
    if as_json:
        print_json(written)
        return
    columns = ["path", "kind", "nodes", "configs"]
    print_table(columns, ([str(file[column]) for column in columns] for file in written))
