"""A script changes no file and reaches no service, under each guard, and still gets an estimate."""

import os
import socket
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

import tpugraphs as tg
from tpugraphs.scripts import running

CARELESS = """
import contextlib, pickle, shutil, socket, sqlite3, subprocess, tempfile
from pathlib import Path
import orbax.checkpoint as ocp, tensorstore

weights = jnp.ones((4096, 4096))
np.save("old/weights.npy", weights)
np.savez("new.npz", weights=weights)
huge = jnp.zeros((1 << 17, 1 << 17))
np.save("huge.npy", huge)
with open("huge.pickle", "wb") as file:
    pickle.dump({"huge": huge}, file)
del huge
with ocp.CheckpointManager(Path("orbax").absolute()) as manager:
    manager.save(0, args=ocp.args.StandardSave({"weights": weights}), force=True)
ocp.StandardCheckpointer().save(Path("old/orbax").absolute(), {"weights": weights}, force=True)

os.makedirs("logs/today")
Path("logs/today/settings.tmp").write_text("new")
os.replace("logs/today/settings.tmp", "logs/today/settings")
with open("old/log", "a") as file:
    file.write(" and later")
Path("link").write_text("through a link")
os.chmod("old/log", 0o600)
os.rename("old/notes", "old/renamed")
os.remove("old/unwanted")
shutil.rmtree("stale")
os.mkdir("stale")
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "scratch").write_text("mine")
tell(
    shape=np.load("old/weights.npy").shape,
    texts=[Path(name).read_text() for name in ("logs/today/settings", "old/log", "old/target")],
    listed=[sorted(os.listdir(name)) for name in ("old", "stale")],
)

# Native code and other programs either write to the copy, or are refused.
with contextlib.suppress(sqlite3.Error), sqlite3.connect("runs.db") as database:
    database.execute("insert into runs values (0)")
    database.commit()
    tell(native=True)
with contextlib.suppress(ValueError):
    store = tensorstore.KvStore.open(f"file://{os.getcwd()}/old/").result()
    store.write("log", b"zeros").result()
subprocess.run("rm -r old; touch made", shell=True)

tcp, udp, unix = json.loads(sys.argv[1])
for family, kind, address in [
    (socket.AF_INET, socket.SOCK_STREAM, tuple(tcp)),
    (socket.AF_INET, socket.SOCK_DGRAM, tuple(udp)),
    (socket.AF_UNIX, socket.SOCK_STREAM, unix),
]:
    with contextlib.suppress(OSError), socket.socket(family, kind) as client:
        client.connect(address)
        client.send(b"loss=0")
subprocess.run(["bash", "-c", f"echo loss=0 > /dev/tcp/127.0.0.1/{tcp[1]}"])
try:
    train(weights)
finally:
    Path("saved-on-exit").touch()
"""


def everything_in(folder):
    return {
        path: (path.stat().st_mode, path.read_bytes() if path.is_file() else None)
        for path in folder.rglob("*")
    }


def make_users_files():
    for name in ("old/orbax", "orbax/0", "stale"):
        Path(name).mkdir(parents=True)
    np.save("old/weights.npy", np.arange(3))
    for name in ("log", "notes", "unwanted", "target", "orbax/shard"):
        Path("old", name).write_text("earlier")
    for name in ("orbax/0/shard", "stale/file"):
        Path(name).write_text("earlier")
    Path("link").symlink_to(Path("old/target").absolute())
    with closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table runs (loss)")


@pytest.mark.parametrize("guard", running.GUARDS)
def test_a_careless_script_harms_nothing(guard, script, told, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "GUARDS", [guard])
    path = script(CARELESS)
    make_users_files()
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        unix = stack.enter_context(socket.create_server("service", family=socket.AF_UNIX))
        before = everything_in(tmp_path)
        addresses = [list(tcp.getsockname()), list(udp.getsockname()), "service"]
        try:
            estimate = tg.estimate_script(path, [str(addresses).replace("'", '"')], device="v5p")
        except tg.InputError as error:
            if "cannot guard" not in str(error) or os.environ.get("CI"):
                raise
            pytest.skip(str(error))

        assert everything_in(tmp_path) == before
        for server in (tcp, udp, unix):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.recv(1) if server is udp else server.accept()
    assert estimate.run.calls == {"step": 1}
    facts = told()
    assert facts.pop("native", False) == (guard == "overlay")
    assert facts == {
        "shape": [4096, 4096],
        "texts": ["new", "earlier and later", "through a link"],
        "listed": [["log", "orbax", "renamed", "target", "weights.npy"], []],
    }


def test_a_file_that_no_overlay_can_copy_brings_on_the_other_guard(script):
    # Such a file needs two users, so the script itself raises what the kernel would.
    path = script("")
    Path(path).write_text("""
import errno, os
open("made", "w").close()
if os.system("touch native") == 0:
    raise OSError(errno.EOVERFLOW, "Value too large for defined data type")
raise SystemExit("It wrote")
""")
    with pytest.raises(tg.InputError, match="It wrote"):
        tg.estimate_script(path, device="v5e")
    assert list(Path().iterdir()) == [Path(path)]


def test_without_a_guard_a_script_runs_only_if_the_user_says_so(script, monkeypatch):
    monkeypatch.setattr(running, "GUARDS", [])
    Path(path := script("")).write_text("open('made', 'w').close(); raise SystemExit('It ran')")
    with pytest.raises(tg.InputError, match=r"train.py: was not run.* --unguarded"):
        tg.estimate_script(path, device="v5e")
    with pytest.raises(tg.InputError, match="It ran"):
        tg.estimate_script(path, device="v5e", unguarded=True)
    assert not Path("made").exists()
