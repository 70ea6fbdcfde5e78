"""`tpugraphs evaluate`."""

from typing import Any

import tpugraphs as tg
from tpugraphs.cli import options
from tpugraphs.cli.output import metric_cells, metric_titles, print_json, print_table


def evaluate(paths: options.Paths, model: options.Model, as_json: options.Json = False) -> None:
    """Compare a model's ranking with measured runtimes."""
    records = tg.load_all(paths)
    cost_model = tg.CostModel.load(model)

    from tpugraphs.evaluation import report

    table = tg.evaluate(cost_model, records, progress=True)
    metrics = report.metric_columns(table)
    result: dict[str, Any] = {
        "graphs": [report.as_json(row) for _, row in table.iterrows()],
        "mean": report.as_json(table[metrics].mean()),
    }
    means = [["mean", "", *metric_cells(result["mean"])]]
    if cost_model.kind == "tile":
        programs = table.groupby("program")[metrics].mean()
        result["programs"] = [report.as_json(row) for _, row in programs.reset_index().iterrows()]
        result["program_mean"] = report.as_json(programs.mean())
        means.append(["mean of programs", "", *metric_cells(result["program_mean"])])

    if as_json:
        print_json(result)
        return
    rows = [[row["id"], f"{row['configs']:,}", *metric_cells(row)] for row in result["graphs"]]
    print_table(["graph", "configs", *metric_titles(result["mean"])], rows + means, len(means))
