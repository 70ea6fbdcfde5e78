"""Scripts that raise, hang or are killed, and functions that would train if they were called."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tpugraphs as tg
from tpugraphs.cli import main
from tpugraphs.programs.targets import build_of, load_target


def test_a_script_that_raises_shows_its_traceback_and_its_branch_on_a_made_up_value(script, capfd):
    path = script("""
        def check(weights):
            if not weights.std() > 0:
                raise RuntimeError("the weights have collapsed")
        check(jax.random.normal(jax.random.key(0), (4096, 4096)))
    """)
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["estimate", path, "--device", "v5e", "--json"])
    printed = capfd.readouterr()
    traceback, _, error = printed.err.partition("Error: train.py: ")
    assert printed.out == ""
    assert "in check" in traceback
    assert "runpy" not in traceback
    assert error.startswith("raised RuntimeError at train.py:")
    assert "(`if not weights.std() > 0:`) branches on a made-up value" in error


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            "import queue\nbatch = queue.Queue().get()",
            r"no step in 1 s. It stood at a.py:2 \(`batch",
        ),
        (
            "import re\nre.match('(a+)+$', 'a' * 99 + 'b')",
            "It stood at a.py:2",
        ),  # It keeps the GIL.
        ("import argparse; argparse.ArgumentParser().parse_args(['-x'])", "exited .* with 2"),
        ("import os; os.abort()", r"ended before it reached a step \(Abort"),
        ("print('Hello')", "without importing JAX"),
        ("input()", "raised EOFError"),
        ("def (", "raised SyntaxError"),
    ],
)
def test_a_script_without_a_step_is_told_why(code, cause, tmp_path):
    (path := tmp_path / "a.py").write_text(code)
    timeout = 1 if "stood" in cause else 60
    with pytest.raises(tg.InputError, match=f"a.py: .*{cause}"):
        tg.estimate_script(path, device="v5e", timeout=timeout)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"path": "missing.py"}, "missing.py: no such file"),
        ({"path": "no.such.module", "module": True}, "No module named"),
        ({"path": __file__, "args": "--batch 8"}, "as a list"),
        ({"path": __file__, "timeout": -1}, "timeout"),
        ({"path": __file__, "work": "64*many"}, "the work is 'many'"),
        ({"path": __file__, "slices": 16}, "at most 2,048 devices"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(tg.InputError, match=cause):
        tg.estimate_script(device="v5e-256", **settings)


def test_no_process_outlives_a_kill(tmp_path):
    (path := tmp_path / "daemon.py").write_text("""
import os, time
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    for _ in range(40):  # The script ends while these are still being killed.
        if not os.fork():
            time.sleep(100)
            os._exit(0)
    time.sleep(0.2)
    print("A daemon has started.")
time.sleep(1000)
""")
    command = [sys.executable, "-m", "tpugraphs", "estimate", str(path), "--device", "v5e"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("daemon has started" in line for line in process.stderr)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(descendants) >= 3

    def survivors():
        return [it for it in descendants if it.is_running() and it.status() != "zombie"]

    deadline = time.monotonic() + 20
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert survivors() == []


@pytest.mark.parametrize(
    ("name", "body", "ending"),
    [
        ("main", "pass", ""),
        ("train", "def inner():\n        return 1, 2", ""),
        ("main", "return 1, 2", "if __name__ == '__main__':\n    raise_if(main())"),
        ("train", "return state", "if __name__ == '__main__':\n    train()"),
    ],
)
def test_a_function_that_trains_is_not_called(name, body, ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(f"open('trained', 'w')\ndef {name}():\n    {body}\n{ending}")
    for load in (build_of, lambda target: load_target(target, None)):
        with pytest.raises(tg.InputError, match=r"was not called.* give job.py alone"):
            load(f"job.py:{name}")
    assert not Path("trained").exists()
