"""Roots, collections and splits, and the commands that report on them."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kendalltau

import tpugraphs as tg
from tests.generated import SMALL, layout_arrays, save, tile_arrays

QUICK = "--out new --steps 2 " + " ".join(f"--set {key}={value}" for key, value in SMALL.items())
XLA = "root/npz_all/npz/layout/xla"


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch, layout_model):
    monkeypatch.chdir(tmp_path)
    layout_model.save("model")
    # Even the test files have labels here, so that training on them would go unnoticed.
    for seed, split in enumerate(["train", "valid", "test"]):
        save(Path(f"{XLA}/default/{split}/{split}.npz"), layout_arrays(seed))
        save(Path(f"{XLA}/random/{split}/{split}.npz"), layout_arrays(seed + 3))
        save(Path(f"root/npz_all/npz/tile/xla/{split}/{split}.npz"), tile_arrays(seed))


def trained_on():
    return json.loads(Path("new/model.json").read_text())["provenance"]["trained_on"]


@pytest.mark.parametrize(
    "where",
    [
        "root --collection layout:xla:default",
        "root/npz_all/npz --collection layout:xla:default",
        "--collection layout:xla:default",
        f"{XLA}/default",
        "linked",
    ],
)
def test_a_collection_trains_on_train_and_validates_on_valid(run, monkeypatch, where):
    monkeypatch.setenv("TPUGRAPHS_DATA", "root")
    Path("linked/layout/xla").mkdir(parents=True)
    Path("linked/layout/xla/default").symlink_to(Path(f"{XLA}/default").resolve())
    Path("linked/loop").symlink_to(Path("linked").resolve())
    result = run(f"train {where} {QUICK} --json")
    assert trained_on() == ["layout:xla:default:train"]
    (graph,) = run(f"evaluate {where} --model new --json")["graphs"]
    assert graph["id"] == "layout:xla:default:valid"
    assert result["kept"]["valid_kendall_tau"] == pytest.approx(graph["kendall_tau"], abs=0.03)


def test_a_root_needs_to_be_told_the_kind(run):
    assert "--collection: layout:xla:default," in run(f"train root {QUICK}", status=2).err
    run(f"train root --recipe layout {QUICK}")
    assert trained_on() == ["layout:xla:default:train", "layout:xla:random:train"]
    assert len(run("rank root --split test --model new --json")) == 2
    assert "TPUGRAPHS_DATA" in run("rank --model new", status=2).err
    assert "holds no layout:nlp" in run("inspect root --collection layout:nlp", status=2).err


def test_held_out_files_are_trained_on_only_when_named(run):
    model = tg.train(tg.load_all(XLA), steps=1, overrides=SMALL)
    assert {name[-5:] for name in model.spec.provenance["trained_on"]} == {"train"}
    Path(f"{XLA}/default/train/train.npz").unlink()
    assert "only valid/ and test/" in run(f"train {XLA}/default {QUICK}", status=2).err
    assert "Training on validation files" in run(f"train {XLA}/default/valid {QUICK}").err


def test_one_bad_file_stops_a_run_unless_it_is_skipped(run):
    Path(f"{XLA}/default/train/z.npz").write_text("junk")
    Path(f"{XLA}/default/train/z2.pb").write_text("junk")
    for command in (f"train {QUICK}", "rank --model model", "evaluate --model model", "inspect"):
        assert "--skip-bad" in run(f"{command} {XLA}/default/train", status=2).err
    assert not Path("new").exists()
    for command in (f"train {QUICK}", "rank --model model", "evaluate --model model", "inspect"):
        assert run(f"{command} {XLA}/default/train --skip-bad").err.count("Skipped") == 2


def test_evaluate_gives_a_mean_per_collection(run):
    save(Path(f"{XLA}/random/valid/more.npz"), layout_arrays(9))
    result = run("evaluate root --model model --json")
    default, *random = (graph["opa"] for graph in result["graphs"])
    means = {name: mean["opa"] for name, mean in result["collections"].items()}
    assert means == pytest.approx(
        {"layout:xla:default": default, "layout:xla:random": np.mean(random)}
    )
    assert "mean of layout:xla:random" in run("evaluate root --model model").out


def test_indices_choose_the_configs_of_their_own_collection(run, layout_model):
    Path("indices").mkdir()
    rows = [5, 1, 1, 30, 44, 7]
    Path("indices/xla_default.json").write_text(json.dumps({"valid": rows}))
    (graph,) = run("evaluate root --model model --indices indices --json")["graphs"]
    record = tg.load(f"{XLA}/default/valid/valid.npz")
    scores = layout_model.predict(record.graph, record.configs[rows])
    assert graph["kendall_tau"] == pytest.approx(
        kendalltau(scores, record.runtimes[rows]).statistic
    )
    for content, cause in [('{"valid": [60]}', "has only 60"), ("[1]", "must be JSON")]:
        Path("bad.json").write_text(content)
        assert cause in run("evaluate root --model model --indices bad.json", status=2).err


def test_the_papers_indices_apply_to_the_sample(run, sample):
    result = run("evaluate --model model --json --indices", sample / "eval_indices", sample)
    assert {graph["id"]: graph["configs"] for graph in result["graphs"]} == {
        f"layout:xla:{search}:unet_3d.4x4.bf16": 1000 for search in ("default", "random")
    }


@pytest.mark.parametrize(
    ("runtimes", "warning"),
    [
        ([100, 101, 200, 202, 300, 303], None),
        ([5] * 6, "all runtimes are equal"),
        ([1000, 1000, 1005, 1005, 1010, 1010], "only 1.0% behind"),
        ([100, 120, 119, 102, 103, 121], "almost as much"),
        ([100, 100, 2000, 4000, 9000, 9000], "2.0-fold"),
        ([1, 1, 2000, 2000, 3000, 3000], "did it fail"),
        ([100, 0, 200, 200, 300, 300], "1 runs failed"),
    ],
)
def test_inspect_doubts_suspicious_labels(run, runtimes, warning):
    arrays = layout_arrays(0, configs=3)
    arrays["node_config_feat"] = arrays["node_config_feat"].repeat(2, axis=0)
    save(Path("one.npz"), arrays | {"config_runtime": runtimes})
    (graph,) = run("inspect one.npz --json")
    assert (graph["configs"], graph["distinct"], sum(graph["opcodes"].values())) == (6, 3, 40)
    assert [warning in text for text in graph["warnings"]] == [True] * bool(warning)
    if warning is None:
        assert graph["spread"] == pytest.approx(3.03)
        assert graph["repeat_noise"] == pytest.approx(np.std(np.log([1, 1.01]), ddof=1))
    else:
        assert warning in run("inspect one.npz").out


def test_inspect_knows_the_samples_oddities(run, sample):
    graphs = {graph["id"].partition(":")[2]: graph for graph in run("inspect --json", sample)}
    alexnet = graphs["xla:default:alexnet_train_batch_32"]
    assert (alexnet["distinct"], round(alexnet["spread"], 2)) == (29_905, 5.39)
    assert "one distinct config" in graphs["xla:random:openai_v0_rnn_optimized"]["warnings"][0]
    assert graphs["xla:default:unet_3d.4x4.bf16"]["warnings"]
    assert not graphs["xla:default:resnet50.8x8.fp16"]["warnings"]
