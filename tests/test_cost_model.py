import numpy as np
import pytest

import tpugraphs as tg
from tests import generated


def test_rank_orders_the_scores(layout_model):
    record = generated.layout_record(9)
    order = layout_model.rank(record.graph, record.configs)
    assert sorted(order) == list(range(60))
    assert (np.diff(layout_model.predict(record.graph, record.configs)[order]) >= 0).all()
    assert layout_model.rank(record.graph, record.configs, top_k=5).tolist() == order[:5].tolist()
    assert len(layout_model.rank(record.graph, record.configs, top_k=1000)) == 60


@pytest.mark.parametrize(
    "sizes", [{"configs": 0}, {"configs": 1}, {"configurable": 0}, {"edges_per_node": 0}], ids=str
)
def test_degenerate_records_are_scored(layout_model, sizes):
    record = generated.layout_record(0, **sizes)
    scores = layout_model.predict(record.graph, record.configs)
    assert scores.shape == (len(record.configs),)
    assert np.isfinite(scores).all()


def test_mismatched_inputs_are_refused(layout_model):
    record, kernel = generated.layout_record(0), generated.tile_record(0)
    other = generated.layout_record(0, configurable=5)
    for graph, configs, cause in [
        (kernel.graph, kernel.configs, "model ranks layout configs"),
        (record.graph, kernel.configs, "these are tile configs"),
        (record.graph, other.configs, "another graph"),
        (record.graph, np.asarray(other.configs), r"shape \[configs, 8, 18\]"),
    ]:
        with pytest.raises(tg.InputError, match=cause):
            layout_model.predict(graph, configs)
    with pytest.raises(tg.InputError, match="context is empty"):
        layout_model.scorer(record.graph, record.configs[:0])
    with pytest.raises(tg.InputError, match="top_k"):
        layout_model.rank(record.graph, record.configs, top_k=-1)
