"""Running the manual's examples as they are written, on generated files and with short budgets."""

import os
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from typer.main import get_command

import tpugraphs as tg
from tests import generated
from tests.serving.models import roofline_times
from tpugraphs import cli
from tpugraphs.comparing.plans import search
from tpugraphs.ranking.evaluation import crossval
from tpugraphs.ranking.training import run
from tpugraphs.serving import deployment
from tpugraphs.timing.costs import registry
from tpugraphs.tuning import collection, space, tuner

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
# These need the network, other packages, a cluster or minutes, so here they are only parsed.
_PARSED_ONLY = re.compile(
    r"^tpugraphs (download|demo|calibrate|contest)|maxtext|torchax"
    r"|--distributed|--coordinator-address"
)
_EXTRAS = {"tfgnn": "graph_tensor", "tpu": "tpu-v3"}


def run_examples(page, folder, monkeypatch, extra=None):
    """Runs the blocks that need no extra, or those that need this one, and counts them."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(registry, "_BY_TARGET", dict(registry._BY_TARGET))
    _write_files(folder)
    _shorten(monkeypatch)
    names, count = {"tg": tg, "record": tg.load("resnet50.npz")}, 0
    for name, content in re.findall(r"`(\S+\.json)`:\n\n```json\n([^`]*)", page.read_text()):
        Path(name).parent.mkdir()
        Path(name).write_text(content)
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        file = re.match(r"# (\w+\.py)\n", code)
        needs = next((name for name, sign in _EXTRAS.items() if sign in code), None)
        if language not in ("python", "sh") or (needs != extra and not file):
            continue
        if file:
            Path(file[1]).write_text(code)
        if language == "python":
            exec(compile(code, f"{page.name}: {code[:40]!r}", "exec"), names)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                _run_line(line)
        count += needs == extra
    return count


def _run_line(line):
    words = shlex.split(line, comments=True)
    if words[0] == "tpugraphs" and _PARSED_ONLY.search(line):
        get_command(cli.app).commands[words[1]].make_context(words[1], words[2:])
    elif words[-2:-1] == [">"]:
        with Path(words[-1]).open("w") as file, redirect_stdout(file):
            _run_line(shlex.join(words[:-2]))
    elif words[0] == "tpugraphs":
        if "examples/train_gpt.py" in words:
            words += ["--layers", "1"]
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(words[1:])
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[0] == "python" and words[1].startswith("examples/"):
        assert (ROOT / words[1]).exists()
    elif words[:2] == ["python", "-m"]:
        assert (ROOT / words[2].replace(".", "/")).with_suffix(".py").exists()
    else:
        assert words[0] in ("export", "pip", "jupyter"), f"nothing checks: {line}"


def _write_files(folder):
    os.environ["TPUGRAPHS_DATA"] = str(folder / "npz")
    (folder / "examples").symlink_to(ROOT / "examples")
    generated.save(folder / "resnet50.npz", generated.layout_arrays(0))
    for seed, split in enumerate(["train", "train", "valid", "test"]):
        generated.save(
            folder / f"npz/layout/xla/default/{split}/{seed}.npz", generated.layout_arrays(seed)
        )
        generated.save(folder / f"npz/tile/xla/{split}/{seed}.npz", generated.tile_arrays(seed))


def _shorten(monkeypatch):
    settled, sample, budget = run.settled, space.sample_configs, tuner.SearchBudget

    def small(recipe, *others):
        """In the sizes that other tests have compiled."""
        lists = 1 if recipe.kind == "layout" else 2
        recipe = recipe.changed("training", steps=2, configs_per_graph=32, graphs_per_step=lists)
        return settled(recipe.changed("model", width=16), *others)

    monkeypatch.setattr(deployment, "_remembered_step_times", roofline_times)
    monkeypatch.setattr(search, "_FIRST_WAVE_SIZE", 1)
    monkeypatch.setattr(search, "_USUAL_WAVES", 1)
    monkeypatch.setattr(run, "settled", small)
    monkeypatch.setattr(crossval, "settled", small)
    for module in (space, collection):
        monkeypatch.setattr(module, "sample_configs", lambda x, n, seed: sample(x, min(n, 3), seed))
    monkeypatch.setattr(tuner, "SearchBudget", lambda *_: budget(2))
