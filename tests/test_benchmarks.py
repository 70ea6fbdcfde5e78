import ast
import re

import pytest

from benchmarks.goals import at_least, at_most, report
from benchmarks.resuming import code_checksum, load_or_compute
from benchmarks.speed import ours
from tests import generated
from tests.manual import ROOT


def test_figures_are_reused_only_for_the_same_code_and_never_silently(tmp_path, capsys):
    (source := tmp_path / "tpugraphs/model.py").parent.mkdir()
    sums = []
    for code, device in [("a", "cpu"), ("a", "cpu"), ("b", "cpu"), ("b", "gpu")]:
        source.write_text(code)
        sums.append(code_checksum(tmp_path, device))
    assert (sums[0] == sums[1], len(set(sums))) == (True, 3)
    assert [load_or_compute(tmp_path / "f.json", lambda n=n: {"n": n})["n"] for n in (1, 2)] == [
        1,
        1,
    ]
    assert capsys.readouterr().err.count("Reusing") == 1


@pytest.mark.parametrize(
    ("figure", "holds"),
    [
        (at_least("tau", 0.57, 0.59, "0.57"), True),  # The manual owns up to this miss.
        (at_least("tau", 0.50, 0.40, "0.57"), False),
        (at_most("error", 0.143, 0.12, "14%"), True),
        (at_most("error", 0.16, 0.12, "14%"), False),
        (at_most("seconds", 31, 30, "26 s", 2), False),  # No margin gives up a goal that was met.
        (at_most("seconds", 31, 30), False),
        (at_least("tau", float("nan"), 0.4, "0.57"), False),
    ],
)
def test_a_benchmark_fails_when_a_figure_is_worse_than_the_manual_states(figure, holds, capsys):
    if holds:
        report([figure])
    else:
        with pytest.raises(SystemExit, match=figure.name):
            report([figure])
    assert re.search(rf"{figure.name} .*[≥≤].*{figure.stated or '-'}", capsys.readouterr().out)


def test_the_benchmarks_quote_the_manual():
    quoted = {
        node.value
        for path in (ROOT / "benchmarks").rglob("*.py")
        if "report(" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if re.fullmatch(r"\d+\.\d+|\d[\d.]*(%| s| GiB)", node.value)
    }
    manual = (ROOT / "docs/results.md").read_text()
    assert len(quoted) > 25
    assert {
        text for text in quoted if not re.search(rf"(?<![\d.]){re.escape(text)}(?!\d)", manual)
    } == set()


def test_the_speed_comparison_counts_the_configs_that_training_ranked(tmp_path):
    generated.layout_record(0).save(path := tmp_path / "a.npz")
    overrides = {"steps": 2, "graphs_per_step": 1, "training.configs_per_graph": 4}
    assert ours.train([str(path)], overrides)["pairs"] == 2 * 4
