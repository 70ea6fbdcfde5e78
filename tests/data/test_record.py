import copy
import dataclasses

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated


def test_a_record_cannot_be_changed_from_outside():
    arrays = generated.layout_arrays(0) | {"operands": [[1, 0]]}
    record = tg.Record.from_arrays(**arrays)
    assert list(copy.deepcopy(record).graph.extras) == ["operands"]
    arrays["node_feat"][:] = 7
    assert record.graph.node_feat[0, 0] == 0
    graph = [array for key, array in vars(record.graph).items() if key != "extras"]
    own = [*graph, *record.graph.extras.values(), record.runtimes, record.configs.choices]
    assert not any(array.flags.writeable for array in [*own, *record.configs.options])
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.id = "other"


def spoiled(array, value):
    array = array.astype(float)
    array.flat[-1] = value
    return array


@pytest.mark.parametrize(
    ("key", "spoil"),
    [
        ("node_feat", lambda a: a[:, :139]),
        ("node_feat", lambda a: spoiled(a, np.nan)),
        ("node_feat", lambda a: spoiled(a, 1e300)),
        ("node_feat", lambda a: a.astype(str)),
        ("node_opcode", lambda a: a[1:]),
        ("node_opcode", lambda a: spoiled(a, 121)),
        ("edge_index", lambda a: spoiled(a, 40)),
        ("edge_index", lambda a: spoiled(a, -1)),
        ("edge_index", lambda a: a.T),
        ("node_config_ids", lambda a: spoiled(a, a[0])),
        ("node_config_ids", lambda a: spoiled(a, 40)),
        ("node_config_feat", lambda a: a[:, 1:]),
        ("node_config_feat", lambda a: spoiled(a, 0.5)),
        ("node_config_feat", lambda a: spoiled(a, np.nan)),
        ("node_config_feat", lambda a: spoiled(a, 256)),
        ("config_runtime", lambda a: a[1:]),
        ("config_runtime", lambda a: spoiled(a, -5)),
        ("config_runtime", lambda a: spoiled(a, np.inf)),
    ],
)
def test_a_bad_array_is_named(key, spoil):
    arrays = generated.layout_arrays(0)
    with pytest.raises(tg.InputError, match=f"^{key} "):
        tg.Record.from_arrays(**arrays | {key: spoil(arrays[key])})


@pytest.mark.parametrize("runtimes", [None, np.zeros(60, int)])
def test_absent_or_zero_runtimes_are_no_labels(runtimes):
    record = tg.Record.from_arrays(**generated.layout_arrays(0) | {"config_runtime": runtimes})
    assert record.runtimes is None
    assert record.targets is None


def test_tile_targets_are_normalised():
    arrays = generated.tile_arrays(0)
    expected = arrays["config_runtime"] / arrays["config_runtime_normalizers"]
    np.testing.assert_array_equal(tg.Record.from_arrays(**arrays).targets, expected)


@pytest.mark.parametrize("make", [generated.layout_record, generated.tile_record])
def test_measurements_are_added_after_the_existing_ones(make):
    record, new = make(0), make(1).configs[:3]
    grown = record.with_measurements(new, [5.0, np.nan, 7.0])
    expected = np.concatenate([np.asarray(record.configs), np.asarray(new)])
    np.testing.assert_array_equal(np.asarray(grown.configs), expected)
    np.testing.assert_array_equal(grown.runtimes, [*record.runtimes, 5, np.nan, 7])
    assert grown.targets[-1] / grown.targets[-3] == pytest.approx(7 / 5)
    assert len(record.configs) == len(grown.configs) - 3


def test_an_unlabelled_record_keeps_its_candidates_when_measured():
    record = tg.Record.from_arrays(**generated.layout_arrays(0) | {"config_runtime": None})
    measured = record.with_measurements(np.asarray(record.configs[:2]), [3, 4])
    np.testing.assert_array_equal(measured.runtimes, [np.nan] * 60 + [3, 4])
