"""An estimate of a server and a plan, as users get them."""

import json
from dataclasses import replace
from functools import cache
from itertools import islice, product

import pytest

import tpugraphs as tg
from tests.serving.models import LATENT, LLAMA, MIXTURE, roofline_times
from tpugraphs.serving import deployment
from tpugraphs.serving.deployment import Demand
from tpugraphs.serving.machines import machine_named, servers_by_size

pytestmark = pytest.mark.usefixtures("quick_steps")
PRICES = {"tpu-v6e": 2.7, "gpu-h100": 3}
DEVICES = ["tpu-v6e:any", "gpu-h100:8"]


def served(model=LLAMA, **settings):
    return tg.estimate_serving(model, **{"device": "gpu-h100", "prompt": 2000} | settings)


def test_the_cache_holds_what_arithmetic_says_and_then_clients_queue():
    room = 0.9 * 80 * 2**30 - 2 * LLAMA.parameters
    request_bytes = (2000 + 256) * 32 * 8 * 128 * 2 * 2
    full = served()
    crowded = served(concurrency=2 * full.batch)
    assert 0.92 < full.batch / (room / request_bytes) <= 1
    assert (crowded.batch, crowded.limit) == (full.batch, "cache")
    assert crowded.tokens_per_second == pytest.approx(full.tokens_per_second, rel=0.03)
    assert crowded.time_to_first_token > 5 * full.time_to_first_token
    assert served(cache="fp8").batch == pytest.approx(2 * full.batch, abs=1)


@pytest.mark.parametrize(
    ("settings", "batch", "limit"),
    [
        ({"concurrency": 4}, 4, "demand"),
        ({"concurrency": 64, "max_batch": 16}, 16, "max_batch"),
        ({"concurrency": 64, "chunk": 256, "answer": 16}, 64, "chunk"),
    ],
)
def test_what_limits_the_batch(settings, batch, limit):
    estimate = served(**settings)
    assert (estimate.batch, estimate.limit) == (batch, limit)


def test_any_lengths_and_clients_obey_littles_law():
    for prompt, answer, clients in product([1, 700.5, 30_000], [1, 2, 300], [1, 3, 5000]):
        estimate = served(prompt=prompt, answer=answer, concurrency=clients, requests=1e9)
        seconds = estimate.time_to_first_token + (answer - 1) * estimate.time_per_token
        assert estimate.rate * seconds == pytest.approx(clients, rel=0.1), (prompt, answer)
        for name, (low, high) in estimate.intervals.items():
            assert 0 < low < getattr(estimate, name) < high
        json.dumps(estimate.as_json(), allow_nan=False)


def test_replicas_share_the_clients_and_the_price_counts_the_prompts():
    one = served(concurrency=16, prices=PRICES)
    four = served(device="gpu-h100:4", mesh={"replica": 4}, concurrency=64, prices=PRICES)
    assert four.tokens_per_second == pytest.approx(4 * one.tokens_per_second)
    assert four.cost_per_million_tokens == pytest.approx(3e6 / 3600 / one.tokens_per_second)
    short = served(concurrency=16, prices=PRICES, prompt=10)
    assert one.cost_per_million_tokens > 1.2 * short.cost_per_million_tokens


@pytest.mark.parametrize(
    ("device", "rented_chips"),
    # These are the smallest machines that Google Cloud rents for replicas of 1, 2, 4 and 8 devices.
    {
        "tpu-v2": [4, 4, 4, 4],
        "tpu-v3": [4, 4, 4, 4],
        "tpu-v4": [4, 4, 4, 8],
        "tpu-v5e": [1, 4, 4, 8],
        "tpu-v5p": [4, 4, 4, 8],
        "tpu-v6e": [1, 4, 4, 8],
        "tpu-7x": [1, 1, 4, 4],
        "gpu-h100": [1, 2, 4, 8],
    }.items(),
)
def test_a_replica_of_any_size_is_priced_on_a_machine_that_is_sold(device, rented_chips):
    job = served()._deployment.server.job
    sizes = servers_by_size(job, machine_named(f"{device}:any"))
    assert [servers[0].cluster.chips for servers in islice(sizes, 4)] == rented_chips


def test_the_smallest_that_fits_is_a_machine_and_not_a_replicas_part_of_it(run):
    assert "smallest that fits is tpu-v5e:2x2." in run("serving llama-8b --device v5e:any").out


def test_any_size_is_the_smallest_that_holds_the_clients():
    assert served(device="tpu-v5e:any", concurrency=1).device == "tpu-v5e:2x2"
    roomy = served(device="tpu-v5e:any", concurrency=100)
    assert roomy.batch == 100 > served(device=f"tpu-v5e:{roomy.chips // 2}").batch


@pytest.mark.parametrize(
    ("model", "mesh", "flags"),
    [
        (LLAMA, {"replica": 2, "model": 4}, (4, None, None)),
        (MIXTURE, {"data": 2, "expert": 4}, (4, 2, True)),
        (LATENT, {"expert": 8}, (1, 8, True)),
    ],
)
def test_the_flags_of_vllm_give_the_layout(model, mesh, flags):
    vllm = served(model, device="gpu-h100:8", mesh=mesh, weights="fp8", cache="fp8").vllm
    names = ("tensor-parallel-size", "data-parallel-size", "enable-expert-parallel")
    assert tuple(map(vllm.get, names)) == flags
    assert (vllm["quantization"], vllm["kv-cache-dtype"], vllm["max-model-len"]) == (
        "fp8",
        "fp8",
        4096,
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompt": 1e7}, "no cache can hold a request of 10,000,000"),
        ({"prompt": 1e9, "device": "tpu-v6e:any"}, "no cache can hold"),
        ({"device": "tpu-v5e"}, "weights leave no room"),
        ({"prompt": "long"}, "prompt is 'long'"),
        ({"answer": 0}, "answer is '0'"),
        ({"concurrency": float("nan")}, "concurrency is 'nan'"),
        ({"memory_share": 90}, "at most 1"),
        ({"cache": "int3"}, "cache is 'int3'"),
        ({"mesh": {"context": 2}}, "an axis 'context'"),
        ({"mesh": {"model": 3}}, "32 heads cannot be split"),
        ({"device": "gpu-h100:8", "mesh": {"model": 4}}, "the mesh has 4 devices"),
        ({"model": "llama-80b"}, "no such file.*llama-70b"),
        ({"device": "cpu"}, "on TPUs and GPUs"),
    ],
)
def test_bad_input_is_named(settings, cause):
    with pytest.raises(tg.InputError, match=cause):
        served(**settings)


def test_one_measured_run_corrects_serving_on_its_device_and_is_stored(tmp_path):
    estimate = served(concurrency=16)
    estimate.corrected_model(estimate.tokens_per_second / 1.8).save(tmp_path / "model")
    corrected = served(concurrency=16, time_model=tmp_path / "model")
    assert corrected.tokens_per_second == pytest.approx(estimate.tokens_per_second / 1.8)
    ratio = served(time_model=tmp_path / "model").time_per_token / served().time_per_token
    assert ratio == pytest.approx(1.8, rel=0.02)
    elsewhere = [served(device="tpu-v6e", time_model=it).rate for it in (tmp_path / "model", None)]
    assert elsewhere[0] == elsewhere[1]
    with pytest.raises(tg.InputError, match="too far from the estimate"):
        estimate.corrected_model(9 * estimate.tokens_per_second)


def planned(**goals):
    return tg.plan_serving(LLAMA, device=DEVICES, prices=PRICES, prompt=2000, **goals)


def test_a_plan_meets_its_targets_with_no_machine_to_spare_and_the_cheapest_leads():
    plan = planned(rate=300, max_first_token=0.3, max_per_token=0.012)
    meeting = [candidate for candidate in plan.candidates if candidate.concurrency is None]
    assert {candidate.device[:3] for candidate in meeting} == {"tpu", "gpu"}
    assert plan.best.hourly_cost == min(candidate.hourly_cost for candidate in meeting)
    assert plan.smallest.chips == plan.smallest.replicas
    for candidate in meeting:
        assert candidate.rate == pytest.approx(300)
        assert candidate.time_to_first_token <= 0.3
        assert candidate.time_per_token <= 0.012
        fewer = replace(candidate._deployment, machines=candidate.machines - 1)
        pace = fewer.pace(Demand(rate=300))
        is_overloaded = 0.9 * fewer.replicas * fewer.replica.highest_rate < 300
        assert is_overloaded or pace.first_token > 0.3 or pace.per_token > 0.012


@pytest.mark.parametrize("device", ["gpu-h100", "gpu-h200"], ids=["measured", "unmeasured"])
def test_a_plan_estimates_the_steps_of_each_layout_once(device, monkeypatch):
    remembered = cache(roofline_times)
    monkeypatch.setattr(deployment, "_remembered_step_times", remembered)
    plan = tg.plan_serving(MIXTURE, device=device, rate=1000)
    plan.report().draw()
    assert remembered.cache_info().misses == len(plan.candidates)


def test_a_plan_for_clients_and_one_for_the_cheapest_token():
    best = planned(concurrency=1000, max_per_token=0.02).best
    assert (best.batch, best.time_per_token <= 0.02) == (1000, True)
    costs = [planned(max_per_token=most).best.cost_per_million_tokens for most in (None, 0.01)]
    assert costs[0] < costs[1]


def test_a_missed_target_is_named_with_its_size(run):
    plan = planned(rate=1, max_first_token=10, max_per_token=0.001)
    least = min(candidate.time_per_token for candidate in plan.candidates)
    assert (plan.best, plan.missed) == (None, {"time_per_token": pytest.approx(least / 0.001 - 1)})
    assert f"{least / 0.001 - 1:.0%} more than the target of 1.00 ms" in str(plan)
    printed = run("serving llama-8b --device gpu-h100 --rate 1 --max-per-token 1ms", status=1)
    assert "vllm serve" not in printed.out


def test_a_device_that_holds_no_request_leaves_the_others_in_the_plan():
    plan = tg.plan_serving(LLAMA, device=["tpu-v5e:1x1", "gpu-h100:1"], rate=1)
    assert plan.best.device == "gpu-h100:1"
    assert plan.shortages[0].startswith("On tpu-v5e:1x1,")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-per-token fast", "--max-per-token is 'fast'"),
        ("--max-first-token nan", "--max-first-token is 'nan'"),
        ("--max-first-token 0", "above 0"),
        ("--rate 1 --prompt 100M", "no cache can hold"),
        ("--rate 1 --concurrency 2", "either a rate or a concurrency"),
        ("--rate 1 --mesh model=8", "a plan chooses the mesh"),
        ("--measured 100", "needs the --concurrency"),
        ("--price v6e=1", "gpu-h100 has no price"),
    ],
)
def test_the_command_refuses(run, flags, cause):
    assert cause in run(f"serving llama-8b --device gpu-h100:8 {flags}", status=2).err


def test_the_command_gives_what_python_does(run, tmp_path):
    line = "serving llama-8b --device gpu-h100 --prompt 2k --concurrency 8 --json"
    printed = run(line, "--measured", 300, "--save-model", tmp_path / "model")
    assert printed == served("llama-8b", concurrency=8).as_json()
    assert run(line, "--model", tmp_path / "model")["tokens_per_second"] == pytest.approx(300)
    plan = run("serving llama-8b --device v5e:any --json --plot", tmp_path / "plan.svg")
    assert plan["smallest"]["device"] == "tpu-v5e:2x2"
    assert "time to the first token" in (tmp_path / "plan.svg").read_text()
