import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import tpugraphs as tg

NOTEBOOK = Path(__file__).parents[1] / "notebooks/evaluation.ipynb"
LARGE = ("efficientnet", "mask_rcnn")


@pytest.mark.slow
def test_it_runs_on_the_sample_and_names_stay_text(sample, tmp_path, monkeypatch, compiled_once):
    paths = [
        path for path in sorted(sample.glob("npz/**/*.npz")) if not path.stem.startswith(LARGE)
    ]
    for number, path in enumerate(paths):
        link = tmp_path / "data" / path.relative_to(sample)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.with_stem(f"{path.stem[0]}{number}$x^$<script>[bold]").symlink_to(path)
    monkeypatch.setenv("TPUGRAPHS_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "training set" not in printed  # As `evaluate` would warn.
    difference, parts = re.search(r"differ by (\S+)\.\n.* add up to (\S+)\. ", printed).groups()
    assert abs(float(difference) - float(parts)) < 0.002
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    tables = [
        output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})
    ]
    assert "&lt;script&gt;" in tables[0]
    assert all("<script>" not in table and "tex2jax_ignore" in table for table in tables)
    (submission,) = tmp_path.glob("tpugraphs-*/contest/submission.csv")
    assert len(tg.score(submission, tmp_path / "data")) == 6


@pytest.mark.slow
def test_a_profile_changes_the_estimates_of_the_other(tmp_path, monkeypatch, compiled_once):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK.with_stem("estimate"), 4)
    notebook.cells.append(nbformat.v4.new_code_cell("assert not {*before} & {*after}"))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "on tpu-v6e takes" in outputs[0].text
    assert "image/png" in outputs[1].data


@pytest.mark.parametrize("name", ["evaluation", "estimate"])
def test_each_uses_only_the_public_interface_and_holds_no_outputs(name):
    path = NOTEBOOK.with_stem(name)
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    code = "\n".join(cell.source for cell in cells)
    assert set(re.findall(r"\btg\.(\w+)", code)) <= set(tg.__all__)
    assert not re.search(r"from tpugraphs|import tpugraphs\.|\._\w", code)
    assert not any(cell.outputs for cell in cells)
