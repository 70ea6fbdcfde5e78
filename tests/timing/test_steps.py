"""Whole steps: what overlaps, several slices, and learning from a step's time alone."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P

import tpugraphs as tg
from tests.timing.programs import array, dense

WIDTH = 4096


def layers(mesh, rows, count=16):
    """Each gathers its weights, which lie in parts."""

    def forward(x, stacked):
        def one(x, w):
            return dense(x, jax.lax.with_sharding_constraint(w, NamedSharding(mesh, P()))), None

        return jax.lax.scan(one, x, stacked)[0]

    x = array(rows * mesh.size, WIDTH, mesh=mesh, spec=["data"])
    return forward, x, array(count, WIDTH, WIDTH, mesh=mesh, spec=[None, "data"])


@cache
def gathering(rows, count=16):
    return tg.estimate(*layers(tg.simulated_mesh(data=16), rows, count), device="tpu-v5e")


def test_the_next_layers_gather_hides_behind_this_one_as_far_as_its_link_allows():
    busy, idle = gathering(16384), gathering(128)
    assert busy.network_seconds == pytest.approx(idle.network_seconds)
    assert busy.split["network"] < busy.network_seconds / 2
    assert idle.seconds == pytest.approx(idle.network_seconds, rel=0.15)


def test_a_collective_matmul_hides_only_a_part_of_its_transfer():
    mesh = tg.simulated_mesh(model=4)

    def block(x, up, down):
        y = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P())) @ up @ down
        return jax.lax.with_sharding_constraint(y, NamedSharding(mesh, P("model")))

    weights = array(8192, 32768, mesh=mesh, spec=[None, "model"])
    x, down = (array(n, 8192, mesh=mesh, spec=["model"]) for n in (16384, 32768))
    found = tg.estimate(block, x, weights, down, device="tpu-v5p")
    assert 0.1 < found.split["network"] / found.network_seconds < 0.8


def summed(slices, copies):
    mesh = tg.simulated_mesh(replica=copies, data=16)
    x = array(copies * 16 * WIDTH, WIDTH, mesh=mesh, spec=[("replica", "data")])
    return tg.estimate(lambda x: x.T @ x, x, device="tpu-v5e", slices=slices)


def test_a_sum_between_slices_is_slower_than_within_one_and_does_not_grow_with_their_number():
    within, two, many = summed(1, 2), summed(2, 2), summed(64, 64)
    assert (two.device, two.slices) == ("tpu-v5e:4x4", 2)
    assert within.network_seconds < two.network_seconds < many.network_seconds
    # In a ring of n, each sends (n - 1) / n of the bytes. Latency adds a little to that.
    assert many.network_seconds / two.network_seconds == pytest.approx(63 / 32, rel=0.05)
    assert many.peak_bytes == two.peak_bytes
    with pytest.raises(tg.InputError, match="2 slices cannot divide a size of 3"):
        summed(2, 3)


def test_a_users_steps_correct_their_device_alone_and_are_stored(tmp_path):
    first, args = gathering(16384), layers(tg.simulated_mesh(data=16), 8192)
    model = tg.TimeModel.pretrained()
    for name, factor in (("once", 2), ("twice", 8)):
        model.update(first.measured(factor * first.seconds)).save(tmp_path / name)
    for device, factors in (("tpu-v5e", [2, 4]), ("tpu-v6e", [1, 1])):
        models = None, tmp_path / "once", tmp_path / "twice"
        plain, *others = (tg.estimate(*args, device=device, model=m).seconds for m in models)
        assert np.divide(others, plain) == pytest.approx(factors, rel=0.01)


def test_steps_of_many_groups_teach_a_device_its_rate_and_the_interval():
    """Generated times: each step takes a quarter longer than expected, give or take 3%."""
    shipped, rng = tg.TimeModel({}), np.random.default_rng(0)

    def chain(rows):
        args = array(rows, WIDTH), array(128, WIDTH, WIDTH)
        return lambda x, stacked: jax.lax.scan(lambda x, w: (x @ w, None), x, stacked)[0], *args

    steps = [tg.estimate(*chain(4096 * n), device="tpu-v5p", model=shipped) for n in range(1, 10)]
    times = [each.seconds * 1.25 * rng.normal(1, 0.03) for each in steps]
    labels = [replace(s.measured(t), name=f"{t}") for s, t in zip(steps, times, strict=True)]
    found = tg.estimate(*chain(4096 * 9), device="tpu-v5p", model=tg.TimeModel.train(labels[:-1]))
    assert found.seconds == pytest.approx(times[-1], rel=0.08)
    assert 1.01 < found.interval[1] / found.seconds < 1.12


@pytest.mark.parametrize(("mib", "v6e", "v5p"), [(32, 54.5, 32.9), (128, 198.6, 109.4)])
def test_a_gather_of_rows_takes_what_was_published(mib, v6e, v5p):
    args = array(mib * 2048, 128, dtype="float32"), array(16384, dtype="int32")
    for device, microseconds in (("tpu-v6e", v6e), ("tpu-v5p", v5p)):
        found = tg.estimate(lambda table, rows: table[rows], *args, device=device)
        assert found.seconds * 1e6 == pytest.approx(microseconds, rel=0.2)


@pytest.mark.parametrize("batch", [32, 256])
def test_a_vmapped_update_of_a_cache_is_slower_than_the_unrolled_one(batch):
    def update(cache, entry, place):
        return jax.lax.dynamic_update_slice(cache, entry, (place, 0, 0))

    def unrolled(caches, entries, places):
        for row in range(batch):
            caches = jax.lax.dynamic_update_slice(
                caches, entries[row, None], (row, places[row], 0, 0)
            )
        return caches

    args = array(batch, 1024, 16, 128), array(batch, 1, 16, 128), array(batch, dtype="int32")
    slow, fast = (
        tg.estimate(jax.jit(each, donate_argnums=0), *args, device="tpu-v4").seconds
        for each in (jax.vmap(update), unrolled)
    )
    assert 1.5 < slow / fast < 5  # A v4 was measured at 2.4, on shapes that are not known.


def test_a_convolution_of_few_channels_packs_its_taps_into_the_matrix_unit():
    def seconds(channels):
        args = array(128, channels, 128, 128), array(128, channels, 3, 3)
        function = lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID").mean((2, 3))  # noqa: E731
        return tg.estimate(function, *args, device="tpu-v6e").seconds

    assert seconds(8) < seconds(256) / 4


@pytest.mark.parametrize("between", [jax.nn.softmax, jax.nn.relu, jnp.tanh])
def test_what_only_passes_between_two_matmuls_stays_on_the_chip(between):
    def chained(query, key, value):
        return between(query @ key.T) @ value

    def also_returned(query, key, value):
        middle = between(query @ key.T)
        return middle @ value, middle

    args = [array(8192, 128)] * 3
    on_chip = tg.estimate(chained, *args, device="tpu-v6e")
    stored = tg.estimate(also_returned, *args, device="tpu-v6e")
    assert on_chip.split["memory"] < stored.split["memory"] / 2
