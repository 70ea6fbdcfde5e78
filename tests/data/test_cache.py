import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import tpugraphs as tg
from tests.generated import layout_arrays, save
from tpugraphs.data import cache, formats
from tpugraphs.data.record import record_arrays


@pytest.fixture(params=["read", "mapped"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TPUGRAPHS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SMALLEST_MAPPED_BYTES", 1 if request.param == "mapped" else 10**9)
    return save(tmp_path / "data/a.npz", layout_arrays(0))


@pytest.fixture
def reads(monkeypatch):
    def read_npz(path, real=formats.read_npz):
        paths.append(path)
        return real(path)

    paths = []
    monkeypatch.setattr(formats, "read_npz", read_npz)
    return paths


def assert_holds(record, seed):
    np.testing.assert_equal(record_arrays(record), layout_arrays(seed))


def test_a_second_load_reads_only_the_cache(source, reads):
    tg.load(source)
    record = tg.load(source)
    assert_holds(record, 0)
    assert reads == [source]
    assert not record.configs.choices.flags.writeable
    assert list(source.parent.iterdir()) == [source]


def test_a_changed_source_is_read_again_even_with_its_old_size_and_time(source):
    arrays = layout_arrays(0)
    np.savez(source, **arrays)
    old, status = tg.load(source) and tg.load(source), source.stat()
    np.savez(source, **arrays | {"config_runtime": arrays["config_runtime"] + 1})
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source.stat().st_size == status.st_size
    np.testing.assert_array_equal(tg.load(source).runtimes, old.runtimes + 1)


def test_another_version_ignores_the_entry(source, reads, monkeypatch):
    tg.load(source)
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    tg.load(source)
    assert len(reads) == 2


def test_a_damaged_entry_is_rebuilt(source, reads):
    tg.load(source)
    path, rng = cache.Entry([source]).path, np.random.default_rng(0)
    whole = path.read_bytes()
    for at in [0, len(whole) - 1, len(whole) - 9, *rng.integers(len(whole), size=27)]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            cache._verified.clear()  # As in a new process.
            assert_holds(tg.load(source), 0)
            assert path.read_bytes() == whole
    assert len(reads) == 61


def test_loading_works_without_a_cache_folder(source, monkeypatch):
    monkeypatch.setenv("TPUGRAPHS_CACHE", str(source / "a file is no folder"))
    assert_holds(tg.load(source), 0)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_while_writing_leaves_no_entry_and_its_draft_is_swept(source):
    code = (
        "import os, pathlib, sys, tpugraphs as tg;"
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9); tg.load(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, source]).returncode == -signal.SIGKILL
    entry = cache.Entry([source]).path
    (draft,) = entry.parent.iterdir()
    assert draft != entry
    os.utime(draft, (0, 0))
    assert_holds(tg.load(source), 0)
    assert list(entry.parent.iterdir()) == [entry]


def test_two_processes_can_rebuild_one_entry_at_once(source):
    code = """if True:
        import sys, pathlib, tpugraphs as tg
        from tpugraphs.data.cache import Entry
        entry = Entry([pathlib.Path(sys.argv[1])])
        for _ in range(150):
            entry.write(record := tg.load(sys.argv[1]))
            assert (entry.read().runtimes == record.runtimes).all()
    """
    processes = [subprocess.Popen([sys.executable, "-c", code, source]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]


@pytest.mark.parametrize(
    ("npz", "pb"), [("npz", "pb"), ("npz_all/npz", "pb/pb"), ("mine", "mine")], ids=str
)
def test_a_twin_gives_its_extras_and_nothing_else(sample, tmp_path, npz, pb):
    official = sample / "npz/layout/xla/default/valid/unet_3d.4x4.bf16.npz"
    module = sample / "pb/module_tuning_data_layout.pb"
    path, protobuf = (tmp_path / tree / "layout/xla/default/valid/u" for tree in (npz, pb))
    for folder in (path.parent, protobuf.parent):
        folder.mkdir(parents=True, exist_ok=True)
    alone = tg.load(shutil.copyfile(official, path := path.with_suffix(".npz")))
    assert not alone.graph.extras
    dataset_arrays = record_arrays(alone, extras=False)

    shutil.copyfile(module, protobuf := protobuf.with_suffix(".pb"))
    for _ in ("joined", "cached"):
        (record,) = tg.load_all(tmp_path)
        np.testing.assert_equal(dict(record.graph.extras), dict(tg.load(module).graph.extras))
        np.testing.assert_equal(record_arrays(record, extras=False), dataset_arrays)
        assert record.configs.from_search

    shutil.copyfile(sample / "pb/op_tuning_data.pb", protobuf)
    with pytest.warns(UserWarning, match="does not hold the same graph"):
        assert not tg.load(path).graph.extras
