import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import tpugraphs as tg
from tpugraphs.tuning.space import RewriteSpace

STORED = Path(__file__).parents[1] / "stored"
X, W = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)


def block(x, w, scale=0.5, axis=0, activation=jax.nn.relu):
    return jax.jit(lambda x: activation(x @ w) * scale)(x).cumsum(axis) @ w


def tuned(measured_by="cpu", kind=tg.LayoutSpace, choices=(6, 3)):
    space = kind(block, X, W)
    config = tg.Configs.from_choices(space.options, [choices])
    record = tg.Record("block", space.graph, config, measured_by=measured_by)
    return tg.Tuned(1.5, pd.DataFrame(), record, space, config)


def layouts(function):
    return re.findall(r"major_to_minor=\(.*?\)", str(jax.make_jaxpr(function)(X, W)))


@pytest.fixture
def saved(tmp_path):
    tuned().save(tmp_path / "new/choice.json")
    return tmp_path / "new/choice.json"


@pytest.mark.filterwarnings("ignore:.*choice-1.json was chosen with JAX")
def test_a_saved_choice_applies_the_same_layouts_in_every_version(saved):
    saved.write_bytes(saved.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    for path in [saved, STORED / "choice-1.json"]:
        function = tg.load_tuned(
            path, lambda x, w: block(x, w), jax.ShapeDtypeStruct((8, 8), "f4"), W
        )
        assert layouts(function) == layouts(tuned().fn)
        assert len(layouts(function)) == 6
        np.testing.assert_allclose(function(X, W), block(X, W), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (block, (X[:4], W)),
        (block, (X.astype(jnp.bfloat16), W)),
        (lambda x, w: block(w, x), (X, W)),
        (lambda x, w: block(x, w, scale=0.25), (X, W)),
        (lambda x, w: block(x, w, axis=1), (X, W)),
        (lambda x, w: block(x, w, activation=jnp.tanh), (X, W)),
    ],
)
def test_a_changed_program_is_refused(saved, function, args):
    with pytest.raises(tg.InputError, match=r"choice\.json: was chosen for another program"):
        tg.load_tuned(saved, function, *args)


def test_under_another_jax_only_the_shapes_are_compared(saved):
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"jax": "0.9", "program": "other"}))
    with pytest.warns(UserWarning, match="chosen with JAX 0.9"):
        assert layouts(tg.load_tuned(saved, block, X, W)) == layouts(tuned().fn)
    for function, x in [(block, X[:4]), (block, X.astype("f2")), (lambda x, w: block(x, w) @ w, X)]:
        with pytest.raises(tg.InputError, match="another program"):
            tg.load_tuned(saved, function, x, W)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "later release"),
        ({"program": None}, "damaged"),
        ({"layouts": {"0": [[0, 0], [], []]}}, "damaged"),
        ({"layouts": {"0": [[0, 1]]}}, "damaged"),
        ({"layouts": {"7": [[], [], []]}}, "damaged"),
        ({"layouts": {"0": "text"}}, "damaged"),
        ({"rewrites": {"0": "channels last"}}, "damaged"),
        ({"rewrites": {"-1": "operands swapped"}}, "damaged"),
    ],
)
def test_a_bad_file_is_named(saved, change, cause):
    saved.write_text(json.dumps(json.loads(saved.read_text()) | change))
    with pytest.raises(tg.InputError, match=f"choice.json: .*{cause}"):
        tg.load_tuned(saved, block, X, W)


def test_any_config_can_be_saved_without_tuning(tmp_path):
    space = tg.LayoutSpace(block, X, W)
    config = space.sample(4)[3]
    space.save(config, tmp_path / "choice.json")
    loaded = tg.load_tuned(tmp_path / "choice.json", block, X, W)
    assert layouts(loaded) == layouts(space.apply(config)) != []
    with pytest.raises(tg.InputError, match="already exists"):
        space.save(config, tmp_path / "choice.json")


def test_a_choice_is_replaced_only_when_asked_and_an_estimate_says_so(saved):
    with pytest.raises(tg.InputError, match="already exists"):
        tuned().save(saved)
    tuned("estimates: of a compiler").save(saved, overwrite=True)
    with pytest.warns(UserWarning, match="neither measured nor checked"):
        tg.load_tuned(saved, block, X, W)


@pytest.mark.filterwarnings("ignore:.*choice-2.json was chosen with JAX")
def test_a_saved_choice_applies_the_same_rewrites(tmp_path):
    chosen = tuned(kind=RewriteSpace, choices=(6, 9))
    chosen.save(tmp_path / "choice.json")
    for path in [tmp_path / "choice.json", STORED / "choice-2.json"]:
        function = tg.load_tuned(path, block, X, W)
        assert function.lower(X, W).as_text() == chosen.fn.lower(X, W).as_text()
        assert "transpose" in function.lower(X, W).as_text()
        assert len(layouts(function)) == 3
