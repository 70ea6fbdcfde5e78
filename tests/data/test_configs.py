import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tpugraphs.data.configs import concatenate, configs_for, merge_repeats

A, B, C = ([first, *[-1] * 17] for first in range(3))


@pytest.mark.parametrize(
    "index", [slice(3, 9, 2), [5, 5, 0], np.array([-1]), np.arange(60) % 2 == 0, [], slice(0)]
)
def test_indexing_matches_numpy(index):
    arrays = generated.layout_arrays(0)
    configs = tg.Record.from_arrays(**arrays).configs
    np.testing.assert_array_equal(np.asarray(configs[index]), arrays["node_config_feat"][index])


def test_an_integer_gives_one_config_and_iteration_ends():
    configs = generated.layout_record(0).configs
    assert len(configs[3]) == 1
    assert len(list(configs)) == len(configs)


@pytest.mark.parametrize("make", [generated.layout_record, generated.tile_record])
def test_options_and_choices_rebuild_the_configs(make):
    configs = make(0).configs
    rebuilt = tg.Configs.from_choices(configs.options, configs.choices)
    assert rebuilt.kind == configs.kind
    np.testing.assert_array_equal(np.asarray(rebuilt), np.asarray(configs))


@pytest.mark.parametrize("largest_axis", [5, 9, 10, 63])
@pytest.mark.parametrize("count", [127, 128, 129, 300])
def test_many_options_and_high_axes_survive(largest_axis, count):
    layouts = np.random.default_rng(0).integers(-1, largest_axis + 1, (count, 8, 18))
    configs = configs_for(generated.layout_record(0).graph, layouts)
    np.testing.assert_array_equal(np.asarray(configs), layouts)


def test_repeats_merge_even_under_different_option_numbers():
    configs = tg.Configs.from_choices([[A, B, A], [A]], [[0, 0], [1, 0], [2, 0], [1, 0]])
    distinct, inverse = merge_repeats(configs)
    assert len(distinct) == 2
    np.testing.assert_array_equal(np.asarray(distinct[inverse]), np.asarray(configs))


def test_concatenation_keeps_old_option_numbers():
    first = tg.Configs.from_choices([[B, A]], [[1], [0]])
    second = tg.Configs.from_choices([[C, A]], [[0], [1]])
    both = concatenate(first, second)
    assert both.options[0].tolist() == [B, A, C]
    assert both.choices.tolist() == [[1], [0], [2], [1]]


@pytest.mark.parametrize(
    ("options", "choices", "cause"),
    [
        ([[A, B]], [[2]], r"options\[0\] has only 2"),
        ([[A, B]], [[-1]], "whole numbers from 0"),
        ([[A, B]], [[0.5]], "whole numbers"),
        ([[A, B]], [[0, 0]], r"shape \[configs, 1\]"),
        ([[A[:6]]], [[0]], r"options\[0\] must have shape"),
        ([[A, A[:6]]], [[0]], "rectangular"),
    ],
)
def test_bad_choices_are_refused(options, choices, cause):
    with pytest.raises(tg.InputError, match=cause):
        tg.Configs.from_choices(options, choices)
