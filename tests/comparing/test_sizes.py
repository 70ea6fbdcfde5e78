"""The search among the sizes in which a device is sold."""

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P

import tpugraphs as tg
from tpugraphs.cli import main
from tpugraphs.comparing.sizes import search_sizes
from tpugraphs.hardware.slices import slice_named

pytestmark = pytest.mark.usefixtures("in_this_process")


def wide_layer(mesh):
    """Its 32 GiB of weights need four chips of 16 GiB, and further chips only add transfers."""
    weights = jax.ShapeDtypeStruct((2**17, 2**17), "bfloat16", sharding=NamedSharding(mesh, P("x")))
    inputs = jax.ShapeDtypeStruct((4096, 2**17), "bfloat16", sharding=NamedSharding(mesh, P()))
    return (lambda weights, inputs: (inputs @ weights) ** 2), (weights, inputs)


def test_it_finds_the_smallest_that_fits_and_stops_when_chips_stop_paying():
    comparison = tg.compare(wide_layer, device="v5e:any", mesh="x")
    assert comparison.smallest.device == comparison.device == "tpu-v5e:2x2"
    assert comparison.best == {"device": "v5e:2x2", "mesh": {"x": 4}}
    assert sorted(candidate.chips for candidate in comparison.candidates) == [1, 4, 8]
    assert str(comparison).startswith("Cheapest on tpu-v5e:2x2")
    assert "more chip-hours" in comparison.reason
    assert comparison.reason.endswith("The smallest that fits is tpu-v5e:2x2.")


def sizes_tried(seconds_on, could_fit=lambda _: True):
    def candidates_on(named):
        (cluster,) = named.values()
        seconds = seconds_on(cluster.chips)
        failure = None if seconds else "it raised"
        return [tg.Candidate({}, 2, seconds, (1, 2), failure=failure, device=str(cluster))]

    _, clusters = search_sizes({"v6e:any": slice_named("v6e")}, 1, candidates_on, could_fit)
    return [cluster.chips for cluster in clusters]


def test_it_goes_on_while_the_work_gets_cheaper_and_gives_up_on_a_broken_program():
    cheapest_at_32 = sizes_tried(lambda chips: 1 + 1000 / chips**2, lambda it: it.chips >= 8)
    assert cheapest_at_32 == [8, 16, 32, 64]
    assert len(sizes_tried(lambda _: None)) == 3
    assert sizes_tried(lambda _: 1, lambda _: False) == [256]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tg.compare(wide_layer, {"a": [1]}, device="v5e:any"), "without a mesh"),
        (lambda: tg.compare(wide_layer, {"a": [1]}, device="v5e:any", mesh="x"), "cannot be"),
        (lambda: tg.estimate(abs, 1.0, device="v5e:any"), "only compare and serving"),
    ],
)
def test_what_cannot_be_searched_is_refused(call, cause):
    with pytest.raises(tg.InputError, match=cause):
        call()


def test_decoding_alone_is_given_no_price(capsys):
    line = "compare llama-1b --device v6e:1x1 --mesh data --option job=decode --price v6e=2.7"
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*line.split(), "--tokens", "1M"])
    printed = capsys.readouterr().out
    assert "$" not in printed
    assert "tpugraphs serving" in printed
