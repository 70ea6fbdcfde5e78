"""Ranks that can be worked out by hand. A v5e has 16 GiB, 197 TFLOP/s, and links of 45 GB/s."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import tpugraphs as tg
from tests.comparing.builds import blocks
from tpugraphs.comparing.comparison import ranked

pytestmark = pytest.mark.usefixtures("in_this_process")
on_16_chips = partial(tg.compare, device="tpu-v5e:4x4", mesh=["x"])


def by(option, found):
    return {each.choice[option]: each for each in found.candidates}


def test_unsplit_weights_that_cannot_fit_are_ruled_out_by_the_first_tier():
    found = on_16_chips(partial(blocks, width=32768, layers=5), {"split": ["data", "fsdp"]})
    whole, split = by("split", found)["data"], by("split", found)["fsdp"]
    weights, batch = 10 * 2 * 32768**2, 2 * 16384 * 32768
    assert (whole.tier, whole.fits, whole.rank) == (1, False, None)
    assert whole.peak_bytes == weights + batch // 16 > 16 * 2**30
    assert found.best == {"split": "fsdp", "mesh": {"x": 16}}
    assert (split.tier, split.fits) == (2, True)
    assert weights / 16 < split.peak_bytes < 16 * 2**30

    none = on_16_chips(partial(blocks, width=32768, layers=5), {"split": ["data"]})
    assert none.best is None
    assert "needs at least 20.1 GiB, and a device has 16.0 GiB" in none.reason


def test_tensor_parallelism_loses_on_a_small_model():
    # Data parallelism sums 2 MiB of gradients. Tensor parallelism sums activations of 64 MiB.
    small = partial(blocks, width=512, batch=65536)
    found = on_16_chips(small, {"split": ["tensor", "data"]})
    data, tensor = found.candidates
    assert (data.choice["split"], data.rank, tensor.rank) == ("data", 1, 2)
    assert tensor.split["network"] > 5 * data.seconds


def test_fsdp_becomes_bound_by_the_network_as_the_batch_shrinks():
    # For each 2-byte weight that it receives, a chip does 2 FLOPs a row. The two take equally long
    # at 197e12 / (2 * 45e9), about 2,200 rows a chip.
    found = {
        rows: on_16_chips(blocks, {"split": ["fsdp"], "batch": [16 * rows]}).candidates[0]
        for rows in (512, 32768)
    }
    shares = {rows: each.split["network"] / each.seconds for rows, each in found.items()}
    assert shares[32768] < 0.25 < 0.6 < shares[512]
    assert found[32768].seconds < 64 / 3 * found[512].seconds


def test_the_bound_counts_the_flops_of_a_step():
    found = on_16_chips(blocks, {"split": ["data", "fsdp", "tensor"]}, bounds_only=True)
    # Three products for each of four matrices, less the gradient of the input.
    at_peak = 11 * 2 * 16384 * 4096**2 / 16 / 197e12
    for each in found.candidates:
        assert (each.tier, each.interval, each.fits) == (1, None, None)
        assert 0.9 * at_peak < each.split["compute"] <= 1.001 * at_peak


def test_the_bound_leaves_out_what_a_compiler_would_drop_and_counts_loops():
    def looped(x, step):
        return jax.lax.scan(lambda y, _: (step(y), None), x, length=10)[0]

    ways = {
        "once": lambda x: x @ x,
        "repeated": lambda x: x @ x + jax.jit(jnp.matmul)(x, x),
        "dead": lambda x: (x @ x, x.T @ x)[0],
        "invariant": lambda x: looped(x, lambda y: y + x @ x),
        "loop": lambda x: looped(x, lambda y: y @ x),
    }
    x = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    found = tg.compare(lambda way: (ways[way], [x]), {"way": [*ways]}, device="tpu-v5e")
    bounds = tg.compare(
        lambda way: (ways[way], [x]), {"way": [*ways]}, device="tpu-v5e", bounds_only=True
    )
    compute = {way: each.split["compute"] for way, each in by("way", bounds).items()}
    assert [compute[way] / compute["once"] for way in ways] == pytest.approx([1, 1, 1, 1, 10])
    assert {way for way, each in by("way", found).items() if each.tier == 1} == {"loop"}


def test_those_whose_intervals_overlap_the_leaders_are_tied():
    def estimated(seconds, **more):
        return tg.Candidate({"s": seconds}, 2, seconds, (seconds - 1, seconds + 1), 1, True, **more)

    given = [
        estimated(2, failure="crashed"),
        tg.Candidate({"s": 1}, 1, 1, peak_bytes=9, fits=False),
        tg.Candidate({"s": 30}, 1, 30),
        *map(estimated, (14, 13, 11.5, 10)),
    ]
    found = [(each.choice["s"], each.rank) for each in ranked(given)]
    assert found == [(10, 1), (11.5, 1), (13, 3), (14, 3), (30, 5), (1, None), (2, None)]
