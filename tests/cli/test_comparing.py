import pytest

import tpugraphs as tg
from tests.comparing import builds
from tests.comparing.conftest import in_this_process  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_this_process")
BLOCKS, PRODUCT = (f"{builds.__file__}:{name}" for name in ("blocks", "product"))
FIELDS = {"choice", "seconds", "interval", "peak_bytes", "fits", "measured_seconds", "tier"}


def test_every_candidate_is_listed_with_its_mesh(run, tmp_path):
    line = "compare --option split=data,fsdp,none --mesh x,y --device tpu-v5e:2x2"
    found = run(f"{line} --json --plot", tmp_path / "new/plot.png", BLOCKS)
    assert found["best"] == found["candidates"][0]["choice"]
    assert found["best"]["mesh"] == {"x": 4, "y": 1}
    assert len(found["candidates"]) == 9
    assert all({*each} >= {*FIELDS, "failure"} for each in found["candidates"])
    assert [bool(each["failure"]) for each in found["candidates"]] == [False] * 6 + [True] * 3
    assert (tmp_path / "new/plot.png").read_bytes().startswith(b"\x89PNG")
    printed = run(line, BLOCKS).out
    assert "Best on tpu-v5e:2x2: split=" in printed
    assert "Failed: split=none, x=4, y=1: KeyError at builds.py" in printed


def test_a_language_models_own_mesh_keeps_every_column_however_many_axes_it_has(run):
    line = "compare llama-1b --mesh replica=1,data=4,model=1 --device v6e-4 --bounds-only"
    titles = run(line).out.splitlines()[0].split()
    assert {"replica", "data", "model", "predicted", "80%", "memory", "bound"} <= {*titles}


def test_the_model_that_measurements_updated_is_saved_but_replaces_none(run, tmp_path):
    line = "compare --option way=left,right --measure 1 --save-model"
    assert "in a measured" in run(line, tmp_path / "model", PRODUCT).out
    assert tg.TimeModel.load(tmp_path / "model").devices["cpu"] == 1
    assert "--overwrite" in run(line, tmp_path / "model", PRODUCT, status=2).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "nothing to compare"),
        ("--option way", "give each name once"),
        ("--option way=left --option way=right", "give each name once"),
        ("--option wya=left", "build is called with wya, but cannot be"),
        ("--option way=left --mesh x,x", "name each axis once"),
        ("--option way=left --mesh x --device tpu-v4", "Give tpu-v4 a topology"),
        ("--option way=left --mesh x=3,y --device tpu-v5e:4x4", "cannot make up the 16 devices"),
        ("--option way=left --mesh a,b,c,d,e,f,g,h,i --device tpu-v5e:16x16", "limit is 4,096"),
        ("--option way=left --measure 1 --device tpu-v4", "this machine has no tpu-v4"),
        ("--option way=left --device tpu-v9", "tpu-v9"),
        ("--option way=left --save-model x", "Add --measure"),
        ("--option way=left --timeout nan", "Give seconds above 0"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(run, flags, cause):
    assert cause in run(f"compare {flags}", PRODUCT, status=2).err
