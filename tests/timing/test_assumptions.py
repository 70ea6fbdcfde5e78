"""The tables of assumptions: their entries, their fit, and their place in a stored model."""

import json
import re
from dataclasses import asdict, replace

import jax.numpy as jnp
import pytest

import tpugraphs as tg
from benchmarks import assumptions as listing
from benchmarks.published.collectives import collectives
from tests.manual import ROOT
from tests.timing.programs import array
from tpugraphs.assumptions.cards import CardAssumptions
from tpugraphs.assumptions.coefficients import Coefficients
from tpugraphs.assumptions.entries import PLATFORMS, entries_of
from tpugraphs.assumptions.fits import FitAssumptions
from tpugraphs.assumptions.language_models import LanguageModelAssumptions
from tpugraphs.assumptions.passes import PassAssumptions
from tpugraphs.assumptions.table import Assumptions, default_assumptions, fitted_parameters
from tpugraphs.timing.learning import fitting, storage
from tpugraphs.timing.learning.measurements import by_device
from tpugraphs.timing.learning.profiled import workloads_of
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.time_model import PRETRAINED

TABLES = Assumptions, FitAssumptions, LanguageModelAssumptions, CardAssumptions
ENTRIES = {name: entry for table in TABLES for name, entry in entries_of(table).items()}


def test_every_entry_has_a_meaning_and_a_source_and_is_used():
    files = [path for path in (ROOT / "tpugraphs").rglob("*.py") if "assumptions" not in path.parts]
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in files)))
    for name, entry in (ENTRIES | entries_of(Coefficients)).items():
        assert entry.meaning.endswith("."), name
        assert entry.source, name
    # The costs of elementwise ops and of factorisations are looked up by the stem of their name.
    assert [name for name in ENTRIES if not {name, name.removesuffix("_cost")} & words] == []


def test_the_listings_show_every_entry(capsys):
    for platform in PLATFORMS:
        listing.print_assumptions(platform)
    assert set(ENTRIES) <= set(re.findall(r"^(\w+) = ", capsys.readouterr().out, re.MULTILINE))


def test_a_stored_model_keeps_the_assumptions_that_it_was_saved_with(tmp_path):
    def seconds(model):
        return tg.estimate(jnp.sin, array(8192, 8192), device="tpu-v5e", model=model).seconds

    plain = DeviceModel.untrained("tpu")
    slow = replace(plain, assumptions=replace(plain.assumptions, trigonometric_cost=(400, 1)))
    for name, model in (("plain", plain), ("slow", slow)):
        storage.write(tmp_path / name, {"tpu-v5e": model}, overwrite=False)
    assert seconds(tmp_path / "slow") > 5 * seconds(tmp_path / "plain")
    stored = json.loads((tmp_path / "plain/time-model.json").read_text())
    assert set(stored["assumptions"]["tpu"]) == set(entries_of(Assumptions))


def test_the_third_format_opens_with_every_value_that_it_stored():
    folder = ROOT / "tests/stored/time-model-3"
    stored = json.loads((folder / "time-model.json").read_text())
    models = storage.read(folder)
    assert stored["format_version"] == 3
    for name, device in stored["devices"].items():
        table = json.loads(json.dumps(asdict(models[name].assumptions)))
        expected = stored["assumptions"]["tpu"] | device["assumptions"]
        assert all(table[key] == value for key, value in expected.items() if key in table)
        for key, value in device["roofline"].items():
            assert models[name].roofline.coefficients[key] == pytest.approx(value)
    assert (models["tpu"].assumptions.link_power, models["tpu-v5e"].assumptions.link_power) == (
        0.9,
        0.6,
    )
    assert models["tpu-v5e"].steps == ((0.05, 0.2), 1.5, 1, 1)
    assert storage.read_provenance(folder)["tpu"]["jax"] == "0.10.2"


def test_a_fit_finds_the_parameter_that_generated_the_times():
    """These times are generated, by a model whose bandwidth grows faster with the links."""
    profiles = [profile for profile in collectives() if not profile.name.startswith("permute")]
    untrained = DeviceModel.untrained("tpu")
    truth = replace(untrained, assumptions=replace(untrained.assumptions, link_power=1.0))
    generated = [
        replace(workload.profile, seconds=truth.predict(workload).total)
        for workload in workloads_of(profiles)
    ]
    splits = {name: (kept, []) for name, kept in by_device(workloads_of(generated)).items()}
    fitted = fitting.from_scratch(splits)[0]["tpu"].assumptions
    prior = default_assumptions("tpu")
    assert prior.link_power + 0.1 < fitted.link_power < 1  # The prior holds it back a little.
    assert fitted.row_strip == prior.row_strip  # No label says anything of gathers.


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_no_fit_nudges_a_threshold_of_a_pass(platform):
    """A table of a quarter of the chip's memory would fall off it, if 0.25 became 0.2499."""
    shipped = storage.read(PRETRAINED)[platform].assumptions
    thresholds = fitted_parameters(platform, "steps").keys() & entries_of(PassAssumptions).keys()
    assert thresholds
    for name in thresholds:
        entry = ENTRIES[name]
        deviations = (getattr(shipped, name) - entry.values[platform]) / entry.widths[platform]
        assert deviations == pytest.approx(round(deviations), abs=1e-9), name
