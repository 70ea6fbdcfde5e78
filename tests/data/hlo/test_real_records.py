"""The readers against the dataset's own conversion of the same module."""

import dataclasses

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tests.manual import ROOT
from tpugraphs.data.hlo.layouts import legal_options
from tpugraphs.data.hlo.module import Module
from tpugraphs.data.npz import convert
from tpugraphs.data.record import name_of, program_of
from tpugraphs.ranking.features.nodes import with_padded_axes
from tpugraphs.xla import messages, protos

LAYOUT, TILE = "pb/module_tuning_data_layout.pb", "pb/op_tuning_data.pb"
OFFICIAL = "npz/layout/xla/default/valid/unet_3d.4x4.bf16.npz"


def test_conversion_reproduces_the_official_file(sample, tmp_path):
    ((_, path),) = convert(tg.load_all(sample / LAYOUT), tmp_path, extras=False, overwrite=False)
    ours, official = dict(np.load(path)), dict(np.load(sample / OFFICIAL))
    assert {key: a.dtype for key, a in ours.items()} == {k: a.dtype for k, a in official.items()}
    for key in ("node_feat", "node_opcode", "edge_index", "node_config_ids", "node_splits"):
        np.testing.assert_array_equal(ours[key], official[key], strict=True)

    def runs(arrays):
        return [*zip(map(bytes, arrays["node_config_feat"]), arrays["config_runtime"], strict=True)]

    assert len(runs(ours)) == 112
    assert set(runs(ours)) <= set(runs(official))


def test_the_tile_file_gives_its_kernels_and_a_model_learns_them(sample):
    kernels = list(tg.load_all(sample / TILE))
    assert len({kernel.id for kernel in kernels}) == 15
    assert {(kernel.kind, program_of(kernel)) for kernel in kernels} == {("tile", "op_tuning_data")}
    assert sum(len(kernel.configs) for kernel in kernels) == 752
    assert all(np.isfinite(kernel.targets).all() and 1 in kernel.targets for kernel in kernels)
    rich = [kernel for kernel in kernels if len(kernel.configs) >= 10]
    overrides = {"learning_rate": 3e-3, "free_cost": True, "prior": 0}  # The prior would hold it.
    model = tg.train(rich, "pretrained-tile", steps=60, overrides=overrides)
    generated.assert_learned(model, rich, 0.8, gain=0.01)  # On its training data.
    assert len({name_of(kernel) for kernel in kernels}) == 15
    with pytest.raises(tg.InputError, match="15 kernels"):
        tg.load(sample / TILE)


@pytest.mark.parametrize(("file", "name"), [(LAYOUT, "ModuleTuningData"), (TILE, "TuningData")])
def test_records_without_runs_keep_their_graphs(sample, tmp_path, file, name):
    data = messages.parse(getattr(protos, name), (sample / file).read_bytes())
    for module in getattr(data, "modules", [data]):
        module.ClearField("runs")
    (tmp_path / "bare.pb").write_bytes(data.SerializeToString())
    for bare, full in zip(tg.load_all(tmp_path), tg.load_all(sample / file), strict=True):
        assert (bare.kind, len(bare.configs), bare.runtimes) == (full.kind, 0, None)
        np.testing.assert_array_equal(bare.graph.node_feat, full.graph.node_feat)
    assert len(generated.random_model(bare.kind).rank(bare.graph, bare.configs)) == 0


def test_inferred_padding_is_nearly_always_the_true_one(sample):
    graph = tg.load(sample / LAYOUT).graph
    nodes = np.arange(len(graph.node_feat))
    true = with_padded_axes(graph, nodes, graph.extras["axis_counts"])
    assert (with_padded_axes(graph, nodes) == true).all(axis=1).mean() > 0.99


def test_our_convolution_options_include_the_datasets(sample):
    module = Module(messages.parse(protos.ModuleTuningData, (sample / LAYOUT).read_bytes()).module)
    ours, record = legal_options(module), tg.load(sample / OFFICIAL)
    convolutions = 0
    for node, theirs in zip(record.graph.node_config_ids, record.configs.options, strict=True):
        if module.instructions[node].opcode == b"convolution":
            assert set(map(bytes, theirs)) <= set(map(bytes, ours[node]))
            convolutions += 1
    assert convolutions == 53


@pytest.mark.parametrize("name", ["op_tuning_data.pb", "module_tuning_data_layout.pb"])
def test_a_saved_record_keeps_all_its_fields_and_so_its_marked_default(sample, tmp_path, name):
    record = max(tg.load_all(sample / "pb" / name), key=lambda each: len(each.configs))
    record = dataclasses.replace(record, marked_default=record.configs[[3]])
    record.save(path := tmp_path / "saved.npz")
    for again in (tg.load(path), tg.load(path)):  # The second comes from the cache.
        assert again.default_config == record.default_config != 0
        for field in {each.name for each in dataclasses.fields(record)} - {"id", "path", "graph"}:
            np.testing.assert_array_equal(getattr(again, field), getattr(record, field))


def test_a_stored_marked_default_still_opens():
    assert tg.load(ROOT / "tests/stored/marked-1.npz").default_config == 3
