"""`tpugraphs inspect`."""

import warnings
from collections import Counter
from typing import Any

from tpugraphs.cli import options
from tpugraphs.cli.output import figure, print_json, print_table, printable
from tpugraphs.progress import tracked

_COLUMNS = {
    "nodes": ("nodes", ","),
    "edges": ("edges", ","),
    "configurable": ("configurable", ","),
    "kept_share": ("kept", ".0%"),
    "configs": ("configs", ","),
    "distinct": ("distinct", ","),
    "repeat_noise": ("noise", ".2%"),
    "spread": ("spread", ".2f"),
}


def inspect(
    paths: options.Paths = None,
    collection: options.Collection = None,
    split: options.Split = None,
    skip_bad: options.SkipBad = False,
    as_json: options.Json = False,
) -> None:
    """Describe records, and warn of labels that cannot be trusted."""
    from tpugraphs.data.loading import each_record
    from tpugraphs.evaluation.audit import audit

    records = options.records(paths, collection, split)
    warnings.filterwarnings("ignore", ".* runtimes are zero")  # The report says so itself.
    walk = tracked(each_record(records, skip_bad=skip_bad), "Inspecting", total=len(records))
    graphs = [audit(record) for record, _ in walk]
    print_json(graphs) if as_json else _print(graphs)


def _print(graphs: list[dict[str, Any]]) -> None:
    print_table(
        ["graph", *(title for title, _ in _COLUMNS.values())],
        (
            [graph["id"], *(figure(graph[key], style) for key, (_, style) in _COLUMNS.items())]
            for graph in graphs
        ),
    )
    opcodes: Counter[str] = sum((Counter(graph["opcodes"]) for graph in graphs), Counter())
    shares = [f"{name} {count / opcodes.total():.0%}" for name, count in opcodes.most_common(6)]
    print(
        "\nkept: nodes left by pruning. noise: deviation between runs of one config. "
        "spread: slowest / fastest."
        f"\nCommonest of {len(opcodes)} opcodes: {', '.join(shares)}."
    )
    if unlabelled := sum(not graph["labelled"] for graph in graphs):
        print(f"Unlabelled: {unlabelled} of {len(graphs)}. They can be ranked, but not trained on.")
    for graph in graphs:
        for doubt in graph["warnings"]:
            print(printable(f"Warning: {graph['id']}: {doubt}."))
