import json
import textwrap
from pathlib import Path

import jax
import pytest

from tests.cli.conftest import run  # noqa: F401

# Every script that a test writes starts with this, and may end by calling `train`.
PREAMBLE = """
import json, os, sys
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

def tell(**facts):
    print("FACTS", json.dumps(facts))

def loss(weights, x):
    return jnp.tanh(x @ weights).sum()

@jax.jit
def step(weights, x):
    return weights - 0.1 * jax.grad(loss)(weights, x)

def train(weights=None, batch=2048):
    weights = jnp.ones((4096, 4096)) if weights is None else weights
    while True:
        weights = step(weights, np.zeros((batch, 4096), np.float32))
"""


@pytest.fixture(autouse=True)
def usual_precision():
    """Undoes the precision that the tests set, of which a script's process knows nothing."""
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes train.py into the working folder, which is an empty one of the test's own."""
    monkeypatch.chdir(tmp_path)

    def write(code):
        Path("train.py").write_text(PREAMBLE + textwrap.dedent(code))
        return "train.py"

    return write


@pytest.fixture
def told(capfd):
    """Returns all that scripts have passed to `tell`."""

    def facts():
        printed = capfd.readouterr()
        assert "FACTS" not in printed.out
        lines = [line for line in printed.err.splitlines() if line.startswith("FACTS")]
        return {name: fact for line in lines for name, fact in json.loads(line[5:]).items()}

    return facts
