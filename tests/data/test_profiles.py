import gzip
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import tpugraphs as tg
from benchmarks import recordings
from tests.damage import assert_read_or_refused
from tests.manual import ROOT

STORED = ROOT / "tests/stored/calibration-1/profiles"
WRITERS = {"a.xplane.pb": recordings.write_xplane, "a.trace.json": recordings.write_trace}


def times_of(profile):
    return {kernel.op.name: tuple(timing) for kernel, timing in profile.timings.items()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_tpu_recording_gives_the_times_that_were_written(tmp_path, name):
    WRITERS[name](tmp_path / name, 5)
    (profile,) = tg.load_profiles(tmp_path)
    assert (profile.name, profile.seconds) == ("jit_step", pytest.approx(recordings.RUN_PS / 1e12))
    expected = [(1, picoseconds / 1e12) for _, picoseconds in recordings.OPS]
    np.testing.assert_allclose([*profile.timings.values()], expected, rtol=1e-6)


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_or_idle_recording_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name, 2)
    content = path.read_bytes()
    for length in np.random.default_rng(0).integers(1, len(content), 20):
        path.write_bytes(content[:length])
        with pytest.raises(tg.InputError, match=f"{name}: .*truncated"):
            tg.load_profiles(path)
    WRITERS[name](path, 0)
    with pytest.raises(tg.InputError, match=f"{name}: holds no device events"):
        tg.load_profiles(path)


def test_a_recording_of_this_machine_has_its_kernels_and_their_counts(tmp_path):
    @jax.jit
    def step(x):
        return jnp.sort(jax.lax.scan(lambda x, _: (jnp.tanh(x @ x), None), x, length=6)[0])

    x = jax.block_until_ready(step(np.ones((256, 256), np.float32)))
    with jax.profiler.trace(tmp_path / "busy"):
        for _ in range(3):
            jax.block_until_ready(step(x))
    (profile,) = tg.load_profiles(tmp_path / "busy")
    runs = {kernel.hero.opcode: timing.runs for kernel, timing in profile.timings.items()}
    assert (profile.name, runs["dot"], runs["sort"]) == ("jit_step", 6, 1)
    with jax.profiler.trace(tmp_path / "idle"):
        pass
    with pytest.raises(tg.InputError, match="no device events"):
        tg.load_profiles(tmp_path / "idle")


def test_the_two_tables_of_a_real_step_agree(timings):
    stats, tree = (
        max(tg.load_profiles(path), key=lambda profile: profile.seconds)
        for path in sorted(timings.glob("tpu-v5p/*.gz"))
    )
    assert len(times_of(stats).keys() & times_of(tree)) > 330
    assert tree.seconds == pytest.approx(stats.seconds, rel=0.03)  # It lists fewer ops.
    assert any(len(kernel.body) > 5 for kernel in tree.timings)


def test_real_profiles_of_matmuls_agree_with_their_sources_table(timings):
    table = pd.read_csv(timings / "tpu-v4/programs.csv").query("op == 'matmul'")
    stated = dict(zip(table["shape"], table.program_us, strict=True))
    found = {
        "x".join(map(str, [*op.shape.dims, op.operands[0].shape.dims[1]])): timing.seconds * 1e6
        for profile in tg.load_profiles(timings / "tpu-v4/profiles")
        for kernel, timing in profile.timings.items()
        for op in kernel.body
        if op.opcode == "convolution"
    }
    (shared,) = found.keys() & stated
    assert found[shared] == pytest.approx(stated[shared], rel=0.02)
    rates = [2e6 * np.prod([*map(int, shape.split("x"))]) / us for shape, us in found.items()]
    assert 275e12 / 3 < max(rates) < 275e12  # The published peak.


@pytest.mark.parametrize("folder", ["gpu", "tpu-v6e", "tpu7x"])
def test_the_other_real_profiles_are_read(timings, folder):
    profiles = tg.load_profiles(timings / folder)
    assert all(profile.kernel_seconds > 0 for profile in profiles)
    assert sum(len(profile.timings) for profile in profiles) >= 17


@pytest.fixture
def table(tmp_path):
    source = min(STORED.glob("*.times.csv"))
    shutil.copy(
        source.with_name(source.name.replace(".times.csv", ".hlo.pb")), tmp_path / "a.hlo.pb"
    )
    return shutil.copy(source, tmp_path / "a.times.csv")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").encode(),
        lambda text: (text.replace(",", ", ") + "\n,,,\n").encode(),
    ],
)
def test_a_table_of_times_reads_alike_however_it_was_saved(table, save):
    (clean,) = tg.load_profiles(table)
    table.write_bytes(save(table.read_text()))
    assert times_of(tg.load_profiles(table)[0]) == times_of(clean)


def test_a_damaged_table_is_read_or_refused(table):
    assert_read_or_refused(tg.load_profiles, table, table.read_text(), count=150)
    table.write_text("hlo_op,runs_per_step,median_us\nother,1,2\n")
    with pytest.raises(tg.InputError, match="none of the timed ops"):
        tg.load_profiles(table)
    table.with_name("a.hlo.pb").unlink()
    with pytest.raises(tg.InputError, match="no module beside it"):
        tg.load_profiles(table)


def test_a_bad_file_may_be_skipped(tmp_path):
    recordings.write_xplane(tmp_path / "a.xplane.pb", 1)
    (tmp_path / "b.trace.json.gz").write_bytes(gzip.compress(b'{"traceEvents": [')[:-4])
    with pytest.warns(UserWarning, match="Skipped .*b.trace.json.gz"):
        assert len(tg.load_profiles(tmp_path, skip_bad=True)) == 1
