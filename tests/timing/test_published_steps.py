"""The shipped model against real steps, and the folds in which it is judged on them."""

import json
from dataclasses import replace

import pytest

import tpugraphs as tg
from benchmarks.published import modules
from benchmarks.published.attention import attention_kernels
from benchmarks.published.collectives import collectives
from benchmarks.published.kernel_fit import read_kernel_fit
from benchmarks.published.model_steps import model_steps_on
from benchmarks.published.programs import small_programs, v6e_programs
from benchmarks.published.steps import steps_on
from benchmarks.step_folds import all_steps_on, other_families, other_sources
from tests.manual import ROOT
from tpugraphs.timing.time_model import PRETRAINED

STEPS = {step.id: step for platform in ("tpu", "gpu") for step in steps_on(platform)}
MODELS = {step.id: step for platform in ("tpu", "gpu") for step in model_steps_on(platform)}
# These span the devices, the axes and the jobs. They were chosen among the steps that the shipped
# model gets right, so that a change which spoils one of them shows.
DOZEN = [
    "mt-v4-22b-2x64",
    "mt-v5e-16b-1x256",
    "ex-v5e-llama70b-tp16-b16-c2048",
    "mt-v5p-32b-1x64",
    "ax-v5p-7b-256",
    "rec-v6e-llama8b-8",
    "rec-v5p-scout-128",
    "wiki-qwen8b-full-b8-s8192",
    "rec-7x-llama70b-64-fp8",
    "pax-a100-gpt5b-te",
    "ax-h100-7b-256",
    "gr-b200-llama70b-256",
]


@pytest.mark.parametrize("name", DOZEN)
def test_the_shipped_model_holds_a_published_step_to_its_time(name):
    """The model has learned from these steps, so this checks the code, and not its accuracy."""
    step = STEPS[name]
    function, args, _ = step.transformer.build(tg.simulated_mesh(**step.axes), **step.options)
    if step.platform == "gpu":
        hardware = {"device": f"{step.device}:{step.chips}", "memory_fraction": 1}
    else:
        hardware = {"device": f"{step.device}:{step.topology}".rstrip(":"), "slices": step.slices}
    estimate = tg.estimate(function, *args, **hardware)
    assert estimate.seconds == pytest.approx(step.step_seconds, rel=0.15)
    assert estimate.fits
    assert not estimate.unknown


@pytest.mark.parametrize(
    "name", ["flax-rn50-v3-4", "maxdiff-wan14b-infer-7x-4-flash", "toolbox-vitb16-pre-a100"]
)
def test_the_shipped_model_holds_another_models_step_to_its_time(name):
    """These are written with `pmap`, with a scan over split sequences, and with dropout."""
    step = MODELS[name]
    function, args = step.program()
    estimate = tg.estimate(function, *args, device=step.cluster.name)
    assert estimate.seconds == pytest.approx(step.step_seconds, rel=0.2)
    assert estimate.fits


@pytest.mark.parametrize("name", ["keras-bert-fit", "keras-lora-gemma7b", "toolbox-t5small-a100-8"])
def test_a_rebuilt_model_has_the_flops_that_its_row_states(name):
    function, args = MODELS[name].forward_pass().program()
    kernels = tg.estimate(function, *args, device="tpu-v5e").kernels
    flops = sum(kernel.flops * kernel.count for kernel in kernels)
    assert flops == pytest.approx(MODELS[name].stated_forward_flops, rel=0.02)


def test_a_fold_of_another_model_knows_nothing_of_its_family_or_of_any_round_of_mlperf():
    judged = MODELS["mlperf0.7-rn50-v3-16"]
    steps = all_steps_on("tpu")
    assert "resnet" not in {step.family for step in steps if other_families(judged, step)}
    taught = [step for step in steps if other_sources(judged, step)]
    assert not [step for step in taught if "mlperf" in step.id or "rn50" in step.id]
    assert "language model" in {step.family for step in taught}


def test_every_row_has_a_source_and_a_model():
    assert len(STEPS) == len(steps_on("tpu")) + len(steps_on("gpu"))
    for step in STEPS.values():
        assert step.repository.count("/") == 1
        assert step.transformer.parameters > 1e8
        assert step.oom or step.step_seconds > 0


def test_a_fold_knows_nothing_of_the_source_nor_of_the_same_model_on_the_same_chip():
    judged = STEPS["rec-v6e-llama8b-8"]
    taught = [step for step in steps_on("tpu") if other_sources(judged, step)]
    assert "AI-Hypercomputer/tpu-recipes" not in {step.repository for step in taught}
    assert {step.model for step in taught if step.device == "tpu-v6e"} == {"qwen3-8b"}
    assert other_sources(judged, replace(STEPS["wiki-llama8b-full-b32"], device="tpu-v5p"))


def test_the_cache_of_modules_depends_on_all_code_that_makes_one():
    files = {str(path.relative_to(ROOT)) for path in modules.files_that_make_a_module()}
    for name in (
        "assumptions/language_models.py",
        "compiler/predicted.py",
        "hardware/devices.toml",
        "programs/transformer/attention.py",
        "xla/internals/pallas.py",
    ):
        assert f"tpugraphs/{name}" in files
    assert "benchmarks/models/unets.py" in files
    assert not [name for name in files if name.startswith("tpugraphs/ranking")]


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_the_shipped_model_says_what_made_it_and_has_its_fit_to_kernels(platform):
    description = json.loads((PRETRAINED / "time-model.json").read_text())
    made_by = description["provenance"][platform]
    assert (len(made_by["commit"]), len(made_by["data"])) == (40, 64)
    assert made_by["jax"].startswith("0.")
    devices = {name for name in description["devices"] if name.startswith(platform)}
    with_steps = {step.device for step in all_steps_on(platform)}
    assert set(read_kernel_fit(platform).models) | with_steps == devices


@pytest.mark.slow
def test_every_published_kernel_has_its_program():
    tables = v6e_programs(), small_programs(), attention_kernels(), collectives()
    assert [len(profiles) for profiles in tables] == [12, 7, 38, 33]
