"""Ranking across clusters, and the search for a language model's settings."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import tpugraphs as tg
from tests.timing.programs import array, dense
from tpugraphs.cli import main
from tpugraphs.comparing.plans import search, settings
from tpugraphs.comparing.plans.space import plans_for
from tpugraphs.hardware.slices import slice_named
from tpugraphs.programs.transformer.builder import LanguageModel

pytestmark = pytest.mark.usefixtures("in_this_process")
LLAMA = tg.Transformer(32, 4096, 32, 8, 128, 14336, 128_256)
CHIPS = ["tpu-v5e", "tpu-v6e"]


def layer(rows=8192):
    return dense, (array(rows, 8192), array(8192, 8192)), rows


def test_devices_are_ranked_by_throughput_or_by_cost_and_each_gets_an_estimate():
    options = {"rows": [64, 8192]}
    fastest = tg.compare(layer, options, device=CHIPS)
    assert (fastest.best, fastest.device) == ({"device": "tpu-v6e", "rows": 8192}, "tpu-v6e")
    assert {each.device for each in fastest.candidates if each.tier == 2} == {*CHIPS}

    prices = {"v5e": 1, "v6e": 10}
    cheapest = tg.compare(layer, options, device=CHIPS, prices=prices, tokens=1e12)
    alone = tg.estimate(dense, *layer()[1], device="v5e", work=8192, prices=prices, tokens=1e12)
    assert str(cheapest).startswith("Cheapest on tpu-v5e: rows=8192, in a predicted")
    assert "On tpu-v6e the same work costs" in cheapest.reason
    for name in ("cost", "days", "work_per_second", "utilisation", "memory_bytes"):
        assert getattr(cheapest.candidates[0], name) == pytest.approx(getattr(alone, name))
    assert cheapest.plot().axes[0].get_ylabel() == "cost of the job"


def test_an_array_that_is_closed_over_leaves_each_argument_its_own_sharding():
    def build(mesh):
        table, rows = np.arange(4096, dtype="float32"), array(65536, 4096, mesh=mesh, spec=["data"])
        return lambda x, w: dense(x, w) * table, (rows, array(4096, 4096, mesh=mesh))

    (found,) = tg.compare(build, mesh="data", device="v5e-4", bounds_only=True).candidates
    assert found.peak_bytes == (128 + 32 + 256) * 2**20


def test_devices_alone_are_enough_to_compare():
    assert tg.compare(layer, device=CHIPS).best == {"device": "tpu-v6e"}
    assert (
        "The lowest bound on tpu-v5e is" in tg.compare(layer, device=CHIPS, bounds_only=True).reason
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device": ["v6e-8", "tpu-v6e:2x4"]}, "the same"),
        ({"device": CHIPS, "prices": {"v5e": 1}}, "tpu-v6e has no price"),
        ({"device": CHIPS, "measure": 1}, "measuring is on one device"),
        ({"device": "tpu-v5e"}, "nothing to compare"),
    ],
)
def test_what_cannot_be_compared_is_refused(keywords, message):
    with pytest.raises(tg.InputError, match=message):
        tg.compare(layer, **keywords)


@pytest.mark.slow
def test_one_command_names_the_cheaper_cluster_with_settings_that_fit(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(search, "_FIRST_WAVE_SIZE", 1)
    monkeypatch.setattr(search, "_USUAL_WAVES", 1)
    sizes = {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192}
    config = {"model_type": "llama", "num_attention_heads": 16, "vocab_size": 32768, **sizes}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    line = f"compare {path} --device v5e-4 --device gpu-h100:4 --price v5e=1 --price h100=20"
    for more in (["--json"], ["--plot", str(tmp_path / "frontier.png")]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*line.split(), *more])
    first, text = capsys.readouterr().out.split("\n", 1)
    found = json.loads(first)
    choice = dict(found["best"])
    assert choice.pop("device") == "v5e-4"
    assert "Cheapest on tpu-v5e:2x2" in text
    assert f"remat_policy={found['maxtext']['remat_policy']}" in text

    mesh = tg.simulated_mesh(**choice.pop("mesh"))
    step, args, _ = tg.Transformer.from_config(path).build(mesh, **choice)
    again = tg.estimate(step, *args, device="v5e-4")
    assert again.fits
    assert again.seconds == pytest.approx(found["candidates"][0]["seconds"])


def test_decoding_trades_latency_for_throughput():
    model = tg.Transformer(4, 2048, 16, 4, 128, 8192, 32768)
    found = tg.compare(partial(model.build, job="decode"), device="tpu-v6e")
    latencies, rates = zip(*((x.seconds, x.work_per_second) for x in found.frontier), strict=True)
    assert len(rates) > 2
    assert ([*latencies], [*rates]) == (sorted(latencies), sorted(rates))
    assert found.frontier[-1].choice == found.best
    assert found.plot().axes[0].get_xlabel() == "latency of a token"


class Oracle:
    """Stands in for the estimates: each is its sketch, with so many times the memory."""

    def __init__(self, device, factor, **given):
        self.model, self.slice = LanguageModel.of(LLAMA.build), slice_named(device)
        self.choices, self.factor = plans_for(self.model, given, self.slice, [self.slice]), factor
        self.candidates = [tg.Candidate(each) for each in self.choices]
        search.search(self, self, [len(self.choices)], self.model)

    def cluster(self, number):
        return self.slice

    def truth(self, choice):
        seconds, size = search.training_sketch(self.model.setup(choice), self.slice)
        fits = size * self.factor <= self.slice.device.memory_bytes
        peak = round(size * self.factor)
        return tg.Candidate(choice, 2, seconds, None, peak, fits, peak_interval=(peak, peak))

    def attempt(self, numbers):
        for number in numbers:
            self.candidates[number] = self.truth(self.choices[number])


@pytest.mark.parametrize("factor", [0.5, 1, 1.8])
def test_the_search_finds_the_best_that_fits_though_its_sketch_misjudges_memory(factor):
    oracle = Oracle("tpu-v6e:4x8", factor)
    tried = [each for each in oracle.candidates if each.tier == 2]
    best = min(each.seconds for each in map(oracle.truth, oracle.choices) if each.fits)
    assert len(tried) <= 10 < len(oracle.choices) / 20
    assert min(each.seconds for each in tried if each.fits) == best


def test_the_search_gives_up_soon_where_nothing_can_fit():
    assert sum(each.tier == 2 for each in Oracle("tpu-v5e:2x2", 1).candidates) <= 4


def test_what_is_given_is_kept_and_what_no_mesh_suits_is_said():
    plans = Oracle("tpu-v6e:4x8", 1, remat="full", batch=8, length=65536).choices
    assert {(each["remat"], each["batch"]) for each in plans} == {("full", 8)}
    assert any(each["mesh"]["context"] > 1 for each in plans)
    with pytest.raises(tg.InputError, match=r"no mesh of tpu-v6e:4x8 .* remat is 'some'"):
        Oracle("tpu-v6e:4x8", 1, remat="some")


CHOICE = {"batch": 256, "microbatches": 2, "remat": "qkv", "offload": "input"}
MESH = {"replica": 2, "data": 16, "model": 2}


def test_the_partition_specs_are_those_of_the_program_that_was_estimated(monkeypatch):
    def make_mesh(sizes, names, types):
        return tg.simulated_mesh(**dict(zip(names, sizes, strict=True)))

    monkeypatch.setattr(jax, "make_mesh", make_mesh)
    names = {"jax": jax, "P": P}
    setup = LanguageModel.of(LLAMA.build).setup(CHOICE | {"mesh": MESH})
    exec(settings.partition_specs(setup), names)
    _, (weights, _, tokens, _), _ = LLAMA.build(names["mesh"], **CHOICE)
    assert tokens.sharding.spec == names["tokens"]
    for name in ("query", "key", "out", "up", "down"):
        assert P(*weights["layers"][0][name].sharding.spec[1:]) == names[name]
