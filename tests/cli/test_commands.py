import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tests.generated import layout_arrays, save

SMALL = " ".join(f"--set {key}={value}" for key, value in generated.SMALL.items())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, layout_model):
    monkeypatch.chdir(tmp_path)
    layout_model.save("model")
    for seed in range(3):
        save(tmp_path / f"labelled/p{seed}.npz", layout_arrays(seed))
    save(tmp_path / "blank/b.npz", layout_arrays(0) | {"config_runtime": np.zeros(60)})
    save(tmp_path / "tile.npz", generated.tile_arrays(0))
    save(tmp_path / "other.npz", {"x": np.zeros(3)})
    (tmp_path / "cut.npz").write_bytes((tmp_path / "labelled/p0.npz").read_bytes()[:1000])
    (tmp_path / "text.npz").write_text("1,2,3")
    (tmp_path / "zero.npz").touch()
    (tmp_path / "empty").mkdir()


def test_train_writes_a_model_and_its_log(run, tmp_path):
    result = run(f"train labelled --out new --steps 4 --seed 3 {SMALL} --json")
    assert result["kept"] == json.loads((tmp_path / "new/metrics.jsonl").read_text())
    record = tg.load("blank/b.npz")
    expected = tg.train("labelled", steps=4, seed=3, overrides=generated.SMALL)
    (ranked,) = run("rank blank --model new --json")
    assert ranked["scores"] == expected.predict(record.graph, record.configs).tolist()
    again = f"train labelled --valid labelled/p0.npz --init model --out new --steps 2 {SMALL}"
    assert "validation tau" in run(f"{again} --overwrite").out


def test_an_empty_init_is_no_init(run):
    assert run(f"train labelled --out new --steps 4 --init= {SMALL} --json")["steps"] == 4


def test_rank_gives_indices_into_the_file(run):
    everything, top = (run(f"rank labelled --model model --json {k}") for k in ("", "--top 3"))
    assert [entry["id"] for entry in top] == ["p0", "p1", "p2"]
    assert everything[0]["order"] == np.argsort(everything[0]["scores"], kind="stable").tolist()
    assert top[0] == everything[0] | {"order": everything[0]["order"][:3]}
    lines = run("rank labelled/p0.npz --model model --top 3").out.splitlines()
    assert [int(line.split()[1]) for line in lines[3:6]] == top[0]["order"]


def test_rank_tells_of_the_default_and_of_spreads(run):
    (ranked,) = run("rank tile.npz --spread --json")
    record = tg.load("tile.npz")
    spreads = tg.CostModel.pretrained("tile").spread(record.graph, record.configs)
    assert (ranked["model"], ranked["default"], ranked["spreads"]) == ("tile", 0, spreads.tolist())
    shown = run("rank tile.npz --spread").out
    assert f"{spreads[ranked['order'][0]]:.4f}" in shown
    assert "default is config 0" in shown


def test_evaluate_gives_null_for_constant_runtimes(run, tmp_path, layout_model):
    save(tmp_path / "flat.npz", layout_arrays(0) | {"config_runtime": np.ones(60)})
    result = run("evaluate labelled flat.npz blank --model model --json")
    expected = tg.evaluate(layout_model, "labelled")
    assert [graph["kendall_tau"] for graph in result["graphs"]] == [*expected.kendall_tau, None]
    assert result["mean"]["opa"] == pytest.approx(expected.opa.mean())
    assert list(result["mean"]["slowdown"]) == ["1", "10", "100"]
    assert f"{expected.kendall_tau.mean():.3f}" in run("evaluate labelled --model model").out


def test_the_pretrained_model_is_the_default_unless_a_folder_has_its_name(run, layout_model):
    def scores(flags=""):
        return run(f"rank blank --json {flags}")[0]["scores"]

    default = scores()
    assert scores("--model layout") == default
    layout_model.save("layout")
    assert scores("--model layout") == scores("--model model") != default
    assert scores() == default


def test_each_record_gets_the_pretrained_model_that_suits_its_candidates(run, tmp_path):
    arrays = layout_arrays(0)
    options = tg.Record.from_arrays(**arrays).configs.options
    choices = np.random.default_rng(0).integers([*map(len, options)], size=(60, len(options)))
    drawn = arrays | {"node_config_feat": np.asarray(tg.Configs.from_choices(options, choices))}
    for name, own in {"a": arrays, "b": drawn, "layout/xla/default/c": drawn}.items():
        save(tmp_path / f"mixed/{name}.npz", own)
    expected = ["layout", "layout-random", "layout"]
    ranked = run("rank mixed --json")
    assert [entry["model"] for entry in ranked] == expected
    assert ranked[1] == run("rank mixed/b.npz --model layout-random --json")[0]
    assert [graph["model"] for graph in run("evaluate mixed --json")["graphs"]] == expected
    for command in ("rank", "evaluate", "explain"):
        assert "the model layout-random" in run(command, "mixed/b.npz").out


def test_evaluate_sets_references_beside_the_model(run):
    references = run("evaluate labelled --references --json")["references"]
    assert list(references) == ["random", "default", "popular options", "analytic"]
    assert references["random"]["kendall_tau"] == 0
    result = run("evaluate labelled --references --model model --json")
    assert result["untrained"]["kendall_tau"] < result["mean"]["kendall_tau"] - 0.3
    assert "reference: analytic" in run("evaluate labelled --references").out


def test_evaluate_averages_kernels_by_program_too(run, tmp_path, tile_model):
    tile_model.save("tiles")
    for seed, name in enumerate(["a_1", "a_2", "b_1"]):
        save(tmp_path / f"kernels/{name}.npz", generated.tile_arrays(seed))
    result = run("evaluate kernels --model tiles --json")
    a1, a2, b1 = (graph["opa"] for graph in result["graphs"])
    assert result["program_mean"]["opa"] == pytest.approx(((a1 + a2) / 2 + b1) / 2)
    assert list(result["mean"]["slowdown"]) == ["1", "5", "10"]


def test_crossval_reports_and_resumes(run):
    line = f"crossval labelled --out runs --seeds 2 --steps 2 {SMALL}"
    result, resumed = run(f"{line} --json"), run(line)
    assert [graph["id"] for graph in result["graphs"]] == ["p0", "p1", "p2"]
    assert (
        f"{result['mean']['kendall_tau']:.3f} ± {result['std']['kendall_tau']:.3f}" in resumed.out
    )
    assert resumed.err.count("done before") == 6


@pytest.mark.parametrize(
    "command", ["rank --model model", "evaluate --model model", "train --out new", "crossval"]
)
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing.npz", "no such file"),
        ("cut.npz", "truncated"),
        ("zero.npz", "is empty"),
        ("text.npz", "not an .npz archive"),
        ("other.npz", "not a TpuGraphs record"),
        ("empty", "holds no .npz file"),
    ],
)
def test_a_bad_file_exits_2(run, tmp_path, command, path, cause):
    printed = run(command, path, status=2)
    assert printed.err.startswith(f"Error: {path}: ")
    assert cause in printed.err
    assert printed.out == ""
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rank tile.npz --model model", "tile.npz: this is a tile graph, but the model ranks"),
        ("evaluate tile.npz --model model", "tile.npz: this is a tile graph"),
        ("train tile.npz --recipe layout --out new", "tile.npz: is a tile record"),
        ("train blank --out new", "blank: no labelled graph to train on"),
        ("train labelled --valid blank --out new", "blank: no labelled graph to validate on"),
        ("evaluate blank --model model", "blank: no labelled graph"),
        ("crossval blank", "blank: no labelled graph"),
        ("rank labelled --model nowhere", "nowhere: no such model folder"),
        ("train labelled --out model", "model: already holds a model"),
        ("train labelled --out tile.npz", "tile.npz: is a file"),
        ("train labelled --out new --set widht=3", "Did you mean model.width?"),
        ("train labelled --out new --seed -1", "the seed must be"),
    ],
)
def test_a_bad_request_exits_2(run, line, message):
    assert message in run(line, status=2).err


@pytest.mark.parametrize("command", ["score", "explain", "tune", "train", "submit", "convert"])
def test_a_missing_argument_is_named(run, command):
    assert "Missing" in run(command, status=2).err


def test_divergence_exits_1_and_saves_a_usable_model(run):
    printed = run(f"train labelled --out new {SMALL} --set learning_rate=1e30", status=1)
    assert "stopped being finite" in printed.err
    assert np.isfinite(run("rank blank --model new --json")[0]["scores"]).all()


def test_names_stay_text_in_the_terminal(run, tmp_path):
    path = save(tmp_path / "[bold]:smile:\x1b[2J.npz", layout_arrays(0))
    for command in ("rank", "evaluate"):
        assert r"[bold]:smile:\x1b[2J" in run(f"{command} --model model", path).out
    assert "[/red]" in run("rank --model model [/red]", status=2).err


def test_every_sample_file_ranks(run, sample, tile_model):
    tile_model.save("tiles")
    for kind, model in [("layout", "model"), ("tile", "tiles")]:
        files = sorted(sample.glob(f"npz/{kind}/**/*.npz"))
        ranked = run(f"rank --json --model {model}", sample / "npz" / kind)
        assert len(ranked) == len(files) > 0
        for entry, file in zip(ranked, files, strict=True):
            with np.load(file) as raw:
                assert sorted(entry["order"]) == list(range(len(raw["config_runtime"])))


def test_a_second_process_compiles_nothing_and_a_torn_entry_heals(tmp_path):
    command = [sys.executable, "-m", "tpugraphs", "rank", "blank", "--model", "model"]
    environment = os.environ | {"TPUGRAPHS_CACHE": str(tmp_path / "cache")}
    # A fast machine compiles so small a model too quickly for it to be cached by default.
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    first = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    environment["JAX_LOG_COMPILES"] = "1"
    second = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert first.stderr == ""
    assert second.stdout == first.stdout
    assert second.stderr.count("compilation cache hit") == second.stderr.count("Compiling ") > 0

    (entry, *_) = (tmp_path / "cache/compiled").glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    third, fourth = (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "Error reading" not in third.stderr
    assert fourth.stderr.count("compilation cache hit") == fourth.stderr.count("Compiling ")


@pytest.mark.parametrize(("chosen", "expected"), [(None, 0.1), ("5", 5)])
def test_short_compilations_are_cached_unless_the_user_sets_a_limit(monkeypatch, chosen, expected):
    if chosen:
        monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", chosen)
    code = (
        "import jax; from tpugraphs.cli.compilation import use_compilation_cache;"
        "use_compilation_cache(); print(jax.config.jax_persistent_cache_min_compile_time_secs)"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code])) == expected
