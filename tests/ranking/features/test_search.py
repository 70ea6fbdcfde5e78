import numpy as np
import pytest

import tpugraphs as tg
from tests.generated import ORDERS
from tpugraphs.data.configs import merge_repeats
from tpugraphs.data.hlo.layouts import sample_configs
from tpugraphs.ranking.features.search import come_from_a_search, read_signs

OPTIONS = np.hstack([ORDERS, np.full((6, 12), -1)])


def configs_of(choices):
    configs = tg.Configs.from_choices([OPTIONS] * np.shape(choices)[1], choices)
    return merge_repeats(configs.marked_as_search())[0]


def by_definition(choices):
    """`[3, columns, options]`, from sets of configs."""
    splits = [frozenset(frozenset(np.flatnonzero(c == o)) for o in set(c)) for c in choices.T]
    total = len(choices)
    unusual = {
        s: np.array([1 - len(g) / total for i in range(total) for g in s if i in g]) for s in splits
    }
    oddness = sum(unusual.values())
    signs = np.zeros((3, choices.shape[1], len(OPTIONS)))
    for column, split in enumerate(splits):
        others = oddness - unusual[split]
        for option in range(len(OPTIONS)):
            takers = choices[:, column] == option
            signs[:, column, option] = [
                np.log((total / len(split) + 2) / (takers.sum() + 2)) * takers.any(),
                (others - others.mean())[takers].sum()
                / (takers.sum() + 4)
                / max(oddness.std(), 1e-3),
                1 / splits.count(split),
            ]
    return signs


@pytest.mark.parametrize("seed", range(20))
def test_signs_follow_their_definitions_with_tied_and_renamed_columns(seed):
    rng = np.random.default_rng(seed)
    free = rng.choice(4, (rng.integers(1, 60), 4), p=[0.6, 0.25, 0.1, 0.05])
    tied = [rng.permutation(6)[free[:, column]] for column in rng.integers(4, size=5)]
    configs = configs_of(np.column_stack([free, free[:, 0], *tied, 0 * free[:, 0]]))
    found = np.reshape(read_signs(configs, feature_version=1), (3, -1, 6))
    np.testing.assert_allclose(found, by_definition(configs.choices), atol=1e-5)


@pytest.mark.parametrize("count", [2, 8, 64, 256, 5000])
@pytest.mark.parametrize("columns", [1, 3, 40])
def test_random_candidates_show_no_signs_even_if_they_favour_the_compilers_choice(count, columns):
    options = [np.vstack([np.full(18, -1), OPTIONS])] * columns
    for seed in range(5):
        uniform = configs_of(np.random.default_rng(seed).integers(6, size=(count, columns)))
        for configs in (uniform, sample_configs(options, count, seed)):
            assert not np.any(read_signs(configs.marked_as_search())[:2])


def test_the_datasets_genetic_searches_are_told_from_its_random_ones(sample):
    for record in tg.load_all(sample, collection="layout"):
        assert come_from_a_search(record.configs) == (":default:" in record.id)


def test_the_dataset_s_tuner_ties_a_thousand_nodes_into_a_few_decisions(real):
    distinct, _ = merge_repeats(real("efficientnet").configs)
    weights = read_signs(distinct).weight
    starts = np.cumsum([0, *map(len, distinct.options)])[:-1]
    assert (len(starts), round(weights[starts].sum())) == (1158, 15)


def test_an_option_that_is_listed_twice_has_the_same_signs_in_both_rows():
    choices = np.random.default_rng(0).choice(7, (200, 3), p=[0.7] + [0.05] * 6)
    twice = tg.Configs.from_choices([np.vstack([OPTIONS, OPTIONS[1]])] * 3, choices)
    signs = np.reshape(read_signs(merge_repeats(twice.marked_as_search())[0]), (3, 3, 7))
    assert signs[..., 1].all()
    np.testing.assert_array_equal(signs[..., 6], signs[..., 1])
