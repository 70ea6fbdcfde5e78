"""The commands that apply a model to records: `rank`, `evaluate` and `explain`."""

from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import tpugraphs as tg
from tpugraphs.base.errors import InputError, concerning, first_few, warn
from tpugraphs.cli import options, output, profiles
from tpugraphs.cli.groups import Ranker, Records, RecordsOrProfiles
from tpugraphs.cli.options import argument, flag, option
from tpugraphs.cli.output import print_json, print_table, print_text

_ROWS_SHOWN = 10


def rank(
    given: Records,
    choose: Ranker,
    top: int | None = option(
        "K", f"How many configs to list. By default {_ROWS_SHOWN}, or all with --json.", min=1
    ),
    spread: bool = flag("Also give how unsure each score is. Scores' gaps tell as much."),
    as_json: bool = options.JSON,
) -> None:
    """List each record's configs, fastest first. A config is an index into its file."""
    records = given.each("Ranking", choose.kind)
    rankings = [_ranking(record, *choose(record), top, spread) for record in records]
    if as_json:
        print_json(rankings)
        return
    for number, ranking in enumerate(rankings):
        print(end="\n" if number else "")
        _print_ranking(ranking, top or _ROWS_SHOWN)


def _ranking(
    record: "tg.Record", used: str, predictor: "tg.Predictor", top: int | None, spread: bool
) -> dict[str, Any]:
    from tpugraphs.ranking.models.predictor import checked_scores

    with concerning(record.path):
        scores = checked_scores(predictor, record.graph, record.configs)
    if len(scores) == 0:
        warn(f"{record.path} holds a graph but no configs, so there is nothing to rank.")
    ranking = {
        "id": record.id,
        "order": scores.argsort(kind="stable")[:top].tolist(),
        "scores": scores.tolist(),
        "model": used,
        "default": record.default_config,
    }
    if spread:
        if not isinstance(predictor, tg.CostModel):
            raise InputError(f"{used} has no spread. Give a folder that train wrote.")
        ranking["spreads"] = predictor.spread(record.graph, record.configs).tolist()
    return ranking


def _print_ranking(ranking: dict[str, Any], rows: int) -> None:
    scores, shown, default = ranking["scores"], ranking["order"][:rows], ranking["default"]
    title = f"{len(shown)} of {len(scores):,} configs, by the model {ranking['model']}"
    print_text(f"{ranking['id']}: {title}")
    columns = {key[:-1]: ranking[key] for key in ("scores", "spreads") if key in ranking}
    cells = [
        [str(place), str(config), *(f"{values[config]:.4f}" for values in columns.values())]
        for place, config in enumerate(shown, start=1)
    ]
    print_table(["rank", "config", *columns], cells)
    if default is not None:
        ahead = sum(score < scores[default] for score in scores)
        print(f"The compiler's default is config {default}, at rank {ahead + 1:,}.")


def evaluate(
    given: RecordsOrProfiles,
    choose: Ranker,
    indices: list[Path] | None = option(
        "PATH", "The paper's eval_indices: a file, or their folder."
    ),
    references: bool = flag("Also rank by simple rules, and untrained."),
    plots: Path | None = option("DIR", "Save pictures of the results here."),
    overwrite: bool = flag("Let --plots replace files of another kind."),
    as_json: bool = options.JSON,
) -> None:
    """Compare a model's ranks or times with what was measured."""
    model, skip_bad = choose.model, given.skip_bad
    refused = {"network": choose.network, "feature": choose.feature, "indices": indices}
    if measured := given.profiles(model, **refused):
        profiles.evaluate(measured, given.device, model, plots, overwrite, as_json)
        return
    import pandas as pd

    from tpugraphs.data.loading import evaluation_split, of_kind
    from tpugraphs.ranking.evaluation import report

    # Chosen here, so that the references see the same records as the model.
    records = evaluation_split(of_kind(given.found(), choose.kind))
    used, untrained = [], []

    def score(record: "tg.Record") -> "report.Scored":
        name, predictor = choose(record)
        used.append(name)
        if references and isinstance(predictor, tg.CostModel):
            untrained.append(report.metrics_table([report.scored(predictor.untrained(), record)]))
        return report.scored(predictor, record)

    chosen = report.labelled(records, choose.kind, indices, skip_bad, progress=True)
    scored: Iterable[report.Scored] = map(score, chosen)
    if plots:
        from tpugraphs.cli.plots import Plots

        pictures = Plots(plots, overwrite=overwrite)
        scored = pictures.watching(scored)
    table, rules = report.metrics_table(scored).assign(model=used), None
    metrics = report.metric_columns(table)
    result: dict[str, Any] = {
        "graphs": [report.as_json(row) for _, row in table.iterrows()],
        "mean": report.as_json(table[metrics].mean()),
    }
    collections = table.groupby("collection")[metrics].mean()
    result["collections"] = {name: report.as_json(row) for name, row in collections.iterrows()}
    means = {f"mean of {name}": mean for name, mean in result["collections"].items()}
    means = (means if table.collection.nunique(dropna=False) > 1 else {}) | {"mean": result["mean"]}
    if choose.kind == "tile" or (not model and {*used} == {"tile"}):
        programs = table.groupby("program")[metrics].mean()
        result["programs"] = [report.as_json(row) for _, row in programs.reset_index().iterrows()]
        result["program_mean"] = means["mean of programs"] = report.as_json(programs.mean())
    if untrained:
        result["untrained"] = report.as_json(pd.concat(untrained)[metrics].mean())
        means["the same model, untrained"] = result["untrained"]
    if references:
        rules = tg.evaluate_references(records, indices=indices, skip_bad=skip_bad, progress=True)
        result["references"] = {}
        for name, own in rules.groupby("reference", sort=False):
            result["references"][name] = mean = {
                "graphs": len(own),
                **report.as_json(own[metrics].mean()),
            }
            of_some = f", mean of {len(own)}" if len(own) != len(table) else ""
            means[f"reference: {name}{of_some}"] = mean
    if plots:
        run = Path(model).expanduser() if model else None
        result["plots"] = pictures.save(table, rules, run)
        output.notice(f"Saved {', '.join(result['plots'])}.")

    if as_json:
        print_json(result)
        return
    first, names = output.named_rows("graph", [row["id"] for row in result["graphs"]])
    rows = [
        [name, f"{row['configs']:,}", *output.metric_cells(row)]
        for name, row in zip(names, result["graphs"], strict=True)
    ]
    rows += [[name, "", *output.metric_cells(mean)] for name, mean in means.items()]
    print_table([first, "configs", *output.metric_titles(result["mean"])], rows, len(means))
    counts = [f"{name} ({count:,} of {len(used):,})" for name, count in Counter(used).items()]
    print_text(f"Ranked by the model {' or '.join(counts)}.")


def explain(
    choose: Ranker,
    path: Path = argument("PATH", "A record's file."),
    config: int | None = option("I", "By default, the one predicted fastest."),
    against: int | None = option("J", "By default, the one predicted slowest."),
    id: str | None = option("ID", "Which record, if PATH holds several."),
    top: int | None = option(
        "N", f"How many nodes to list. By default {_ROWS_SHOWN}, or all with --json.", min=1
    ),
    as_json: bool = options.JSON,
) -> None:
    """Show which nodes make one config look faster than another."""
    from tpugraphs.ranking.evaluation import report

    record = _one_record(path, id)
    used, predictor = choose(record)
    if not isinstance(predictor, tg.CostModel):
        raise InputError(f"{used} has no costs by node to show. Give a folder that train wrote.")
    with concerning(path):
        scores = predictor.predict(record.graph, record.configs)
        if len(scores) < 2:
            raise InputError("has fewer than two configs, so there is nothing to compare.")
        slowest = int(scores.argmax())
        if config is None:
            config = int(scores.argmin())
            slowest = 1 if slowest == config else slowest  # If all are equal, any other will do.
        against = slowest if against is None else against
        table = tg.explain(predictor, record.graph, record.configs, config, against)
    shown = top or (len(table) if as_json else _ROWS_SHOWN)
    result = {
        "id": record.id,
        "model": used,
        "config": config,
        "against": against,
        "score": scores[config],
        "against_score": scores[against],
        "difference": table.difference.sum(),
        "nodes": [report.as_json(row) for _, row in table[:shown].iterrows()],
        "others": {"nodes": len(table[shown:]), "difference": table.difference[shown:].sum()},
    }
    print_json(result) if as_json else _print_explanation(result, record.kind)


def _one_record(path: Path, name: str | None) -> "tg.Record":
    from tpugraphs.data.loading import ids_of

    records = tg.load_all(path)
    ids = ids_of(records)
    matches = [index for index, each in enumerate(ids) if name in (None, each)]
    if len(matches) != 1:
        raise InputError(f"{path}: name one of its records with --id: {first_few(ids, 20)}.")
    return records[matches[0]]


def _choice(layout: str | None, paddings: tuple[float | None, ...] | None) -> str:
    tensors = zip_longest((layout or "-").split(), paddings or ())
    return " ".join(
        f"{axes}{f'x{ratio:.3g}' if ratio and ratio > 1 else ''}" for axes, ratio in tensors
    )


def _print_explanation(result: dict[str, Any], kind: str) -> None:
    config, against = result["config"], result["against"]
    print_text(
        f"{result['id']}: config {config} scores {result['score']:.4f}, and config {against} "
        f"scores {result['against_score']:.4f}, by the model {result['model']}. Lower is faster.",
        "",
    )
    if not result["nodes"]:
        print("No node tells them apart.")
        return

    rows = []
    for row in result["nodes"]:
        first, second = (_choice(row[f"{x}layout"], row[f"{x}padding"]) for x in ("", "against_"))
        label = f"{row['node']} {row['name'] or row['opcode']}"
        rows += [[label, str(config), first, f"{row['difference']:+.4f}"]]
        rows += [[f"  {row['shape']}", str(against), second]]
    others = result["others"]
    sums = [(f"{others['nodes']:,} others", others["difference"])] if others["nodes"] else []
    sums.append(("total", result["difference"]))
    rows += [[name, "", "", f"{part:+.4f}"] for name, part in sums]
    print_table(["node and shape", "config", "its choice", "difference"], rows, len(sums))
    if kind == "tile":
        print("\nEach config shows its kernel, output and input bounds.")
    else:
        print("\nIn braces, the minor axes of the output and operands. x2 is padding to double.")
