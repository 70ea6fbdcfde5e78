import shutil

import pytest

import tpugraphs as tg
from tests import generated


def test_the_samples_test_files_give_a_submission_that_is_accepted(
    run, sample, tile_model, tmp_path
):
    tile_model.save(tmp_path / "tile=1")
    out = tmp_path / "s.csv"
    written = run("submit --json --out", out, sample, "--model", tmp_path / "tile=1")
    assert (written["rows"], written["filled"]) == (6, [])
    checked = run("score --json", out, "--data", sample)
    assert checked["collections"]["tile:xla"] == {"rows": 3, "scored": 0, "score": None}
    assert (checked["rows"], checked["total"]) == (6, None)
    assert "is valid in form" in run("score", out).out

    followed = ["--overwrite", "--sample", sample / "kaggle/sample_submission.csv", sample]
    assert "888 of the sample's rows" in run("submit --out", out, *followed, status=2).err
    filled = run("submit --json --fill-missing --out", out, *followed)["filled"]
    assert (len(filled), run("score --json --form-only", out)["rows"]) == (888, 894)


def test_the_total_is_the_mean_of_the_collections(run, layout_model, tmp_path):
    for seed, search in enumerate(["default", "default", "random"]):
        path = tmp_path / f"npz/layout/xla/{search}/valid/[bold]{seed}.npz"
        generated.save(path, generated.layout_arrays(seed + 10))
    layout_model.save(tmp_path / "m")
    run(f"submit {tmp_path} --split valid --out {tmp_path}/s.csv --model layout:xla={tmp_path}/m")
    result = run(f"score --json {tmp_path}/s.csv --data {tmp_path}")
    first, second, third = (graph["score"] for graph in result["graphs"])
    assert result["total"] == pytest.approx(((first + second) / 2 + third) / 2)
    assert "over 2 of 5 collections" in run(f"score {tmp_path}/s.csv --data {tmp_path}").out

    (tmp_path / "s.csv").write_text("ID,TopConfigs\ntile:xla:[bold]$x$<script>\x1b[2J,1;1")
    assert r"[bold]$x$<script>\x1b[2J) repeats" in run(f"score {tmp_path}/s.csv", status=2).err
    assert "no such file" in run(f"score {tmp_path}/none.csv", status=2).err


def test_explain_lists_parts_that_add_up(run, tmp_path):
    path = generated.save(tmp_path / "[bold].npz", generated.layout_arrays(0))
    (ranked,) = run("rank --json", path)
    result = run("explain --json --top 3 --against 5", path)
    assert (result["config"], result["against"], len(result["nodes"])) == (ranked["order"][0], 5, 3)
    parts = sum(row["difference"] for row in [*result["nodes"], result["others"]])
    assert parts == pytest.approx(min(ranked["scores"]) - ranked["scores"][5], rel=1e-4)
    assert run("explain", path).out.startswith("[bold]: config")
    assert "no config 60" in run("explain --config 60", path, status=2).err

    shutil.copy(path, tmp_path / "other.npz")
    assert "--id: [bold]; other" in run("explain", tmp_path, status=2).err
    assert run("explain --json --id other", tmp_path)["id"] == "other"


def test_explain_compares_with_the_slowest_config_by_default(run, tmp_path):
    arrays = generated.layout_arrays(0)
    path = generated.save(tmp_path / "a.npz", arrays)
    scores = run("rank --json", path)[0]["scores"]
    slowest = scores.index(max(scores))
    for chosen in ("", "--config 7", f"--config {slowest}"):
        assert run(f"explain --json {chosen}", path)["against"] == slowest

    arrays["node_config_feat"][:] = arrays["node_config_feat"][0]
    among_equals = run("explain --json", generated.save(tmp_path / "equal.npz", arrays))
    assert (among_equals["config"], among_equals["against"]) == (0, 1)


def test_evaluate_saves_the_plots_that_apply(run, tmp_path):
    path = generated.save(tmp_path / "$x^$.npz", generated.layout_arrays(0))
    cutting = generated.SMALL | {"segments.when": "always", "segments.nodes": 8}
    tg.train(generated.layout_record(1), steps=2, overrides=cutting, out=tmp_path / "m")
    for model, more in [("layout", []), (tmp_path / "m", ["learning", "segments"])]:
        saved = run(
            "evaluate --json --references", path, "--model", model, "--plots", tmp_path / "p"
        )
        names = ["ranks", "slowdowns", "taus", *more]
        assert saved["plots"] == [str(tmp_path / f"p/{name}.png") for name in names]
        assert len(list((tmp_path / "p").iterdir())) == len(names)
