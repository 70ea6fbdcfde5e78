"""The page that each of the three commands writes, and that a notebook shows."""

import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import jax
import pytest

import tpugraphs as tg
from tests.comparing.conftest import in_this_process
from tests.timing.configs import CONFIGS

__all__ = ["in_this_process"]
pytestmark = pytest.mark.usefixtures("quick_steps", "in_this_process")
HOSTILE = '<img src=x onerror="alert(1)">&$x$'
PROGRAM = """
import jax
def build(name):
    x = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    return (lambda x: jax.nn.softmax(x @ x)), (x,)
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def require_inert(page):
    """Checks that the page loads and runs nothing, and that its plots are whole pictures."""
    for tag, attributes in page.elements:
        assert tag not in ("script", "iframe", "object", "a")
        assert not [name for name in attributes if name.startswith("on")]
        assert attributes.get("src", attributes.get("href", "data:")).startswith("data:")
    assert not re.search(r"url\(|@import", page.text)
    plots = [attributes["src"] for tag, attributes in page.elements if tag == "img"]
    assert plots
    for plot in plots:
        assert ElementTree.fromstring(base64.b64decode(plot.partition(",")[2])).tag.endswith("svg")


@pytest.mark.parametrize("command", ["estimate", "compare", "serving", "serving --rate 5"])
def test_a_page_stands_alone_and_has_what_the_terminal_shows(command, run, tmp_path):
    if command.startswith("serving"):
        target = [tmp_path / f"{HOSTILE}.json"]
        target[0].write_text(json.dumps(CONFIGS["mistral"][0]))
    else:
        (tmp_path / "program.py").write_text(PROGRAM)
        target = [f"{tmp_path}/program.py:build", "--option", f"name={HOSTILE}"]
    file = tmp_path / "report.html"
    printed = run(f"{command} --device tpu-v6e --price v6e=2.7", *target, "--report", file)
    page = Page(file.read_text())
    require_inert(page)
    sentences = [line for line in printed.out.splitlines() if line.endswith(".")]
    assert len(sentences) > 2
    for text in [*sentences, HOSTILE, "80%: ", "$2.70", f"tpugraphs {command} --device tpu-v6e"]:
        assert text in page.text


def test_a_notebook_shows_the_same_and_only_a_page_of_ours_is_replaced(tmp_path):
    estimate = tg.estimate(jax.numpy.tanh, jax.numpy.ones(1024), device="tpu-v5e")
    file = tmp_path / "page.html"
    file.write_text("<p>Mine</p>")
    with pytest.raises(tg.InputError, match=r"page\.html"):
        estimate.report().save(file)
    assert file.read_text() == "<p>Mine</p>"
    estimate.report().save(file, overwrite=True)

    secrets = "run hf_access_token=hush --wandb-key hush 'password=hush hush' --max-per-token 40ms"
    estimate.report().save(file, command=secrets)
    saved = Page(file.read_text()).text
    assert "hush" not in saved
    assert "--max-per-token 40ms" in saved
    shown = Page(estimate._repr_html_())
    assert shown.text.partition("Made by")[0].strip() in saved
    assert not {"html", "body", "meta"} & {tag for tag, _ in shown.elements}
