"""Measuring, failures, executors and resuming."""

import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil
import pytest

import tpugraphs as tg
from tests.comparing import builds
from tests.manual import ROOT
from tpugraphs.comparing.results import Outcome

pytestmark = pytest.mark.filterwarnings("ignore:The model knows no measurements")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUGRAPHS_CACHE", str(tmp_path / "cache"))


def failures(found):
    return {each.choice["way"]: each.failure for each in found.candidates}


@pytest.mark.usefixtures("in_this_process")
def test_the_best_are_measured_and_checked_and_teach_the_model():
    model, options = tg.TimeModel(), {"way": ["left", "right", "wrong", "raises"], "side": [640]}
    found = tg.compare(builds.product, options, measure=2, model=model)
    right, left, *_ = found.candidates
    assert [each.choice["way"] for each in (right, left)] == ["right", "left"]
    assert (right.tier, left.tier) == (3, 3)
    assert right.measured_seconds < left.measured_seconds
    assert failures(found)["wrong"].startswith("its results are not those of way=left")
    assert failures(found)["raises"].startswith("ValueError at builds.py:")
    assert found.model is model
    assert model.devices["cpu"] == 2

    again = tg.compare(builds.product, options, measure=2)
    assert again.candidates[0].measured_seconds == right.measured_seconds
    assert not failures(tg.compare(builds.product, options, measure=1, check=False))["wrong"]


def test_one_that_hangs_or_crashes_does_not_stop_the_rest():
    before = {*psutil.Process().children(recursive=True)}
    ways = ["hangs", "crashes", "exits", "right"]
    found = tg.compare(builds.product, {"way": ways}, device="tpu-v4", timeout=8)
    assert found.best == {"way": "right"}
    assert {way: (cause or "").partition(".")[0] for way, cause in failures(found).items()} == {
        "right": "",
        "hangs": "timed out after 8 s",
        "crashes": "crashed (Segmentation fault)",
        "exits": "crashed (exit status 3)",
    }
    assert {*psutil.Process().children(recursive=True)} <= before


@pytest.mark.usefixtures("compiled_once")
def test_a_dask_cluster_estimates_and_measures():
    from distributed import Client, get_task_stream

    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        Client(n_workers=1, threads_per_worker=1, **loopback) as client,
        get_task_stream() as tasks,
    ):
        options = {"way": ["left", "right"], "side": [640]}
        found = tg.compare(builds.product, options, measure=1, executor=client.get_executor())
    assert found.best == {"way": "right", "side": 640}
    assert found.candidates[0].measured_seconds > 0
    assert len(tasks.data) == 2 + 2 + 2 + 1  # Traced, compiled, checked, and timed.


def test_a_broken_executor_is_named_in_each_failure():
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=sys.exit) as broken:
        found = tg.compare(builds.product, {"way": ["left"]}, executor=broken)
    assert found.reason.startswith("Every candidate failed. The first (way=left): the executor")


@pytest.mark.slow
def test_a_killed_run_resumes_with_no_finished_job_done_again(tmp_path):
    log, widths = tmp_path / "log", [512, 520, 528]
    command = [sys.executable, "-m", "tpugraphs", "compare", f"{builds.__file__}:logged", "--json"]
    command += ["--device=tpu-v4", f"--option=log={log}", "--option=width=512,520,528"]
    # A candidate is built once to be traced, and once to be estimated. The last never is.
    (hold := tmp_path / "log.hold").write_text("528 2")
    with subprocess.Popen(command) as first:
        while builds.calls_in(log).count(528) < 2 and first.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(first.pid).children(recursive=True)
        first.kill()
    assert not [each for each in psutil.wait_procs(workers, 20)[1] if each.status() != "zombie"]
    assert sorted(builds.calls_in(log)) == sorted(widths * 2)
    hold.unlink()
    log.unlink()
    found = json.loads(subprocess.check_output(command))
    assert builds.calls_in(log) == [528]
    assert [each["tier"] for each in found["candidates"]] == [2, 2, 2]


@pytest.mark.usefixtures("in_this_process")
def test_a_changed_program_is_never_answered_from_the_cache():
    def seconds(side):
        found = tg.compare(
            lambda way: builds.product(way, side), {"way": ["left"]}, device="tpu-v4"
        )
        return found.candidates[0].seconds

    assert seconds(4096) > 4 * seconds(2048)


def test_a_build_that_cannot_be_sent_runs_here_and_says_so(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.warns(UserWarning, match="cannot be sent"):
        found = tg.compare(
            lambda way: log and builds.product(way), {"way": ["left"]}, device="tpu-v4"
        )
    assert found.best == {"way": "left"}


def test_every_format_version_of_an_outcome_still_opens():
    lines = (ROOT / "tests/stored/outcomes-1.jsonl").read_text().splitlines()
    outcomes = [*map(Outcome.model_validate_json, lines)]
    assert [json.loads(each.model_dump_json()) for each in outcomes] == [*map(json.loads, lines)]
    kinds = {type(each.result).__name__ for each in outcomes}
    assert kinds == {"Traced", "Compiled", "Checked", "Timings", "NoneType"}
