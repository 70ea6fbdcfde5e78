import gc
import os
import signal
from functools import cache
from pathlib import Path

import jax
import pytest

import tpugraphs as tg
from tests import generated
from tpugraphs.cli.compilation import use_compilation_cache

# Tests compare to float32 rounding, which an accelerator's default precision would not reach.
jax.config.update("jax_default_matmul_precision", "highest")
# JAX's caches hold millions of objects, which the collector would search over and over.
gc.set_threshold(100_000)

# With a core each, parallel workers lose no time to XLA's threads, which spin as they wait.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: count] or cores)


def pytest_collection_modifyitems(items):
    """The slow tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Parallel workers each have a folder below the run's own, and share compiled code there.
        base = tmp_path_factory.getbasetemp()
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("TPUGRAPHS_CACHE", str(shared / "cache"))
        use_compilation_cache()
        yield


@pytest.fixture
def compiled_once(monkeypatch):
    """A process that uses the library, and not a command, shares the tests' compiled code."""
    for name in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"):
        monkeypatch.setenv(name.upper(), str(jax.config.values[name]))


def shared_folder(variable, holding):
    folder = os.environ.get(variable)
    if folder and (Path(folder) / holding).is_dir():
        return Path(folder).resolve()
    reason = f"needs real files: set {variable} to the folder that holds {holding}/"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


@pytest.fixture(scope="session")
def sample():
    """The folder of real TpuGraphs files."""
    return shared_folder("TPUGRAPHS_DATA", "npz")


@pytest.fixture(scope="session")
def timings():
    """The folder of real profiles."""
    return shared_folder("TPUGRAPHS_TIMINGS", "tpu-v5p")


@pytest.fixture
def interruptible():
    """A background job inherits an ignored SIGINT, and would hand that on to its children."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture(scope="session")
def real(sample):
    """Loads the first sample file whose name starts so."""
    return cache(lambda start: tg.load(min(sample.glob(f"npz/**/{start}*.npz"))))


@pytest.fixture(scope="session")
def layout_model():
    records = [generated.layout_record(seed) for seed in range(6)]
    return tg.train(records, steps=150, overrides=generated.SMALL | {"learning_rate": 5e-3})


@pytest.fixture(scope="session")
def tile_model():
    records = [generated.tile_record(seed) for seed in range(4)]
    return tg.train(records, steps=5, overrides=generated.SMALL | {"graphs_per_step": 2})
