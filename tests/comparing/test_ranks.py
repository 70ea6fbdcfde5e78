"""Ranks that can be worked out by hand. A v5e has 16 GiB, 197 TFLOP/s, and links of 45 GB/s."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import tpugraphs as tg
from tests.comparing.builds import blocks
from tpugraphs.comparing.reasons import why_it_wins
from tpugraphs.comparing.standing import ranked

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
    assert "needs at least 20.1 GiB, and a device has 15.8 GiB" in none.reason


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


def estimated(seconds, resource="compute", width=1.6, **more):
    interval = seconds / width, seconds * width
    more |= {"split": {resource: seconds}}
    return tg.Candidate({"s": seconds}, 2, seconds, interval, 1, True, **more)


def test_ranks_count_up_by_one_and_ties_share_one():
    given = [
        estimated(2, failure="crashed"),
        tg.Candidate({"s": 1}, 1, 1, peak_bytes=9, fits=False),
        tg.Candidate({"s": 30}, 1, 30),
        *map(estimated, (14, 13, 10.5, 10)),
    ]
    found = [(each.choice["s"], each.rank) for each in ranked(given)]
    assert found == [(10, 1), (10.5, 1), (13, 2), (14, 2), (30, 3), (1, None), (2, None)]


@pytest.mark.parametrize(
    ("rival", "is_tied"),
    [
        (estimated(13), False),
        (estimated(13, "network"), True),
        (estimated(13, device="another"), True),
        (estimated(20, "network"), False),
    ],
    ids=["shares its error", "waits for something else", "on another device", "twice as slow"],
)
def test_a_tie_is_judged_by_the_error_of_the_difference(rival, is_tied):
    assert (ranked([estimated(10), rival])[1].rank == 1) == is_tied


def iteration(way):
    def body(x):
        return jnp.tanh(x @ x)

    ways = {
        "counted": lambda x: jax.lax.fori_loop(0, 50, lambda _, x: body(x), x),
        "open": lambda x: jax.lax.while_loop(lambda x: abs(x).max() > 1e-3, body, x),
    }
    return ways[way], [jax.ShapeDtypeStruct((4096, 4096), "bfloat16")]


def test_a_lower_bound_never_beats_an_estimate_and_has_no_interval():
    found = tg.compare(iteration, {"way": ["open", "counted"]}, device="tpu-v6e")
    counted, bound = found.candidates
    assert (found.best, counted.rank, bound.rank) == ({"way": "counted"}, 1, 2)
    assert (bound.seconds < counted.seconds, bound.interval) == (True, None)
    assert "may be faster" in found.reason
    alone = str(tg.compare(iteration, {"way": ["open"]}, device="tpu-v6e"))
    assert alone.startswith("Lowest bound on tpu-v6e: way=open, in at least")


def batches(batch, dtype="bfloat16"):
    shapes = (batch, 8192), (8192, 8192)
    return jnp.matmul, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def test_candidates_are_ranked_by_time_for_the_work_that_they_state():
    options = {"batch": [8, 16, 32, 16384]}
    found = tg.compare(lambda batch: (*batches(batch), batch), options, device="tpu-v6e")
    assert [each.work for each in found.candidates] == [16384, 32, 16, 8]
    assert (found.best, found.candidates[0].tier) == ({"batch": 16384}, 2)
    assert found.candidates[0].seconds > 10 * found.candidates[-1].seconds
    assert found.plot().axes[0].get_ylabel() == "time for a work of 16,384"


def test_no_winner_is_named_across_sizes_unless_their_work_is_stated():
    found = tg.compare(batches, {"batch": [8, 512]}, device="tpu-v6e")
    assert (found.best, [each.rank for each in found.candidates]) == (None, [None, None])
    assert "(function, args, work)" in str(found)
    found = tg.compare(batches, {"batch": [8, 16384], "dtype": ["float32", "int8"]}, device="v6e")
    firsts = [(*each.choice.values(), each.tier) for each in found.candidates if each.rank == 1]
    assert (found.best, firsts) == (None, [(8, "int8", 2), (16384, "int8", 2)])


@pytest.mark.parametrize("work", [0, -1, "many", float("nan"), True])
def test_work_must_be_a_number_above_zero(work):
    found = tg.compare(lambda batch: (*batches(batch), work), {"batch": [8]}, device="tpu-v6e")
    assert "Give a number above 0" in found.candidates[0].failure


@pytest.mark.filterwarnings("ignore:The model knows no measurements")
@pytest.mark.parametrize(
    ("device", "dtype", "peak", "width"),
    [
        ("gpu-h100", "bfloat16", 989e12, 2),
        ("gpu-a100", "int8", 624e12, 1),
        ("tpu-v4", "int8", 275e12, 1),
        ("tpu-v6e", "int4", 3672e12, 0.5),
    ],
)
def test_the_bound_is_the_time_at_the_published_peak_of_the_type(device, dtype, peak, width):
    options = {"batch": [8192], "dtype": [dtype]}
    (only,) = tg.compare(batches, options, device=device, bounds_only=True).candidates
    assert only.split["compute"] == pytest.approx(2 * 8192**3 / peak, rel=0.1)
    assert only.peak_bytes == 3 * 8192**2 * width


@pytest.mark.parametrize(("seconds", "winner"), [(1.01, "roomy"), (2, "tight")])
def test_a_tie_goes_to_the_candidate_that_has_memory_to_spare(seconds, winner):
    def candidate(name, seconds, peak_bytes):
        memory = {"peak_bytes": peak_bytes, "memory_bytes": 100, "fits": True}
        interval = (seconds / 1.2, seconds * 1.2)
        return tg.Candidate({"name": name}, 2, seconds, interval, split={"compute": 1}, **memory)

    ordered = ranked([candidate("tight", 1, 95), candidate("roomy", seconds, 60)])
    assert ordered[0].choice == {"name": winner}
    assert ("its memory is tight" in why_it_wins(ordered, {})) == (winner == "roomy")
