"""What keeps an accelerator busy: few shapes, ready inputs, no waiting, and its whole memory."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tpugraphs as tg
from tests import generated
from tpugraphs.gnn.trainer import Trainer
from tpugraphs.ranking.sharing.batch import Sizes, bucket_sizes
from tpugraphs.ranking.training import memory, task
from tpugraphs.ranking.training.recipe import read_recipe
from tpugraphs.ranking.training.shapes import Shapes, flattened


def varied_sizes(rng, count):
    for nodes in np.exp(rng.uniform(np.log(50), np.log(20_000), count)).astype(int).tolist():
        states = (nodes * np.cumprod(rng.uniform(1, 5, 3))).astype(int).tolist()
        yield Sizes(nodes, tuple(states), tuple(int(x * rng.uniform(1.5, 3.5)) for x in states[1:]))


@pytest.mark.parametrize("seed", range(5))
def test_a_collection_needs_a_dozen_shapes_at_most_and_each_holds_its_batch(seed):
    rng = np.random.default_rng(seed)
    first_pass = list(varied_sizes(rng, 61))
    shapes = Shapes(first_pass, cost=lambda shape: sum(flattened(shape)))
    later = [
        Sizes(x.nodes, *(tuple(int(n * growth) for n in part) for part in x[1:]))
        for x in first_pass
        for growth in rng.uniform(0.7, 1.5, 5)
    ]
    chosen = [shapes.holding(sizes) for sizes in later]
    assert len(set(chosen)) <= 12 < len(set(map(bucket_sizes, later)))
    for shape, sizes in zip(chosen, later, strict=True):
        assert np.greater_equal(flattened(shape), flattened(sizes)).all()


def test_the_main_thread_neither_pads_nor_waits_for_the_step_that_it_has_just_begun(monkeypatch):
    padding_threads = set()
    running = []
    pad_lists = task.pad_lists
    finish_steps = Trainer._finish_steps

    def noting_thread(*args):
        padding_threads.add(threading.current_thread())
        return pad_lists(*args)

    def noting_steps(trainer, but=0):
        finish_steps(trainer, but)
        running.append(len(trainer._running))

    monkeypatch.setattr(task, "pad_lists", noting_thread)
    monkeypatch.setattr(Trainer, "_finish_steps", noting_steps)
    monkeypatch.setattr(task.hosts, "local_rows", lambda _: pytest.fail("it fetched an output"))
    tg.train(generated.layout_record(0), steps=40, overrides=generated.SMALL)
    assert padding_threads
    assert threading.main_thread() not in padding_threads
    assert running.count(0) == 3  # There are two lines of the log, and the end.


def test_auto_takes_its_share_of_an_accelerator_and_a_resumed_run_keeps_it(monkeypatch):
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 60 * 2**30})
    monkeypatch.setattr(memory.jax, "local_devices", lambda: [card])
    recipe = read_recipe("full-layout", {"graphs_per_step": 2}, "layout")
    begun = memory.with_memory_settled(recipe)
    assert begun.training.memory_mib == 15 * 1024
    assert begun.training.records_mib > 0

    card.memory_stats = lambda: {"bytes_limit": 10 * 2**30}
    resumed = memory.with_memory_settled(recipe.continuing(begun.outcome_settings()))
    assert resumed.outcome_settings() == begun.outcome_settings()
