"""Search signs are read only from configs that measurements have chosen."""

import shutil

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tpugraphs.ranking.features.search import come_from_a_search, find_decisions
from tpugraphs.ranking.models.model import pretrained_name_for


def mutations(record, seed, *, from_donors):
    """Changes up to three decisions of one config: evenly, or to those of another config."""
    rng = np.random.default_rng(seed)
    decisions = find_decisions(record.configs)
    base = record.configs.choices[np.nanargmax(record.runtimes)]
    choices = np.tile(base, (500, 1))
    for child in choices:
        donor = rng.integers(len(record.configs))
        for decision in rng.choice(len(decisions.outcomes), rng.integers(1, 4), replace=False):
            if not from_donors:
                _, examples = np.unique(decisions.outcomes[decision], return_index=True)
                donor = rng.choice(examples)
            columns = decisions.of_columns == decision
            child[columns] = record.configs.choices[donor, columns]
    return tg.Configs.from_choices(record.configs.options, choices)


@pytest.mark.parametrize("from_donors", [False, True])
@pytest.mark.parametrize("name", ["unet3d", "resnet50", "mask_rcnn"])
def test_mutations_of_one_config_have_no_signs_unless_they_are_marked(name, from_donors, real):
    configs = mutations(real(name), 0, from_donors=from_donors)
    assert not come_from_a_search(configs)
    assert not come_from_a_search(configs.marked_as_search(None))  # As from a file or an array.
    assert come_from_a_search(configs.marked_as_search())


def test_a_dataset_file_keeps_its_signs_wherever_it_lies(sample, tmp_path):
    paths = [x for x in sample.glob("npz/layout/*/*/*/*.npz") if x.stat().st_size < 3 << 20]
    assert len(paths) > 4
    for number, path in enumerate(paths):
        is_search = path.parents[1].name == "default"
        moved = tg.load(shutil.copy(path, tmp_path / f"{number}.npz"))
        assert come_from_a_search(moved.configs) == is_search, path
        assert come_from_a_search(tg.load(path).configs[::2]) == is_search, path
        assert pretrained_name_for(moved) == ("layout" if is_search else "layout-random")


@pytest.mark.parametrize("mark", [True, False, None])
def test_the_mark_survives_indexing_measuring_saving_and_the_cache(mark, tmp_path):
    plain = generated.layout_record(0)
    record = tg.Record("a", plain.graph, plain.configs.marked_as_search(mark), plain.runtimes)
    record = record.with_measurements(np.asarray(plain.configs[:2]), [5, 6])
    record.save(tmp_path / "a.npz")
    loaded = [tg.load(tmp_path / "a.npz").configs for _ in ("from the file", "from the cache")]
    for configs in (*loaded, record.configs[::2], record.configs[[3, 1]]):
        assert configs.from_search is mark


def test_unmarked_configs_score_as_if_the_model_had_no_signs():
    record = generated.layout_record(0, configs=400)  # Its options are uneven.
    own_making = tg.Configs.from_choices(record.configs.options, record.configs.choices)
    with_signs, without = (generated.random_model(search_signs=x) for x in (True, False))
    expected = without.predict(record.graph, own_making)
    generated.assert_same_scores(with_signs.predict(record.graph, own_making), expected)
    scorer = with_signs.scorer(record.graph, own_making)
    generated.assert_same_scores(scorer(own_making), expected)
    marked = with_signs.predict(record.graph, own_making.marked_as_search())
    assert np.abs(marked - expected).max() > 0.01 * expected.std()


def test_a_mark_that_is_no_truth_value_is_refused(tmp_path):
    path = generated.save(tmp_path / "a.npz", generated.layout_arrays(0) | {"from_search": [1, 0]})
    with pytest.raises(tg.InputError, match=r"a\.npz.*from_search must be True or False"):
        tg.load(path)
