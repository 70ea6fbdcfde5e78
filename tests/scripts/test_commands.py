"""Everything that `estimate` and `compare` offer works on a script."""

import json
from pathlib import Path

import pytest

SIZED = """
    print("What the script prints is no part of the result.")
    train(batch=int(sys.argv[sys.argv.index("--batch") + 1]))
"""


def test_the_flags_of_estimate_work_on_a_module(script, run):
    script(SIZED)
    command = "estimate --module train --device v5e --json --work 2k*2"
    extras = "--plot a.png --trace a.json --measured 2ms --save-model model"
    result = run(f"{command} {extras} -- --batch 2048 --device cpu --device again")
    assert result["run"]["arguments"][:3] == ["--batch", "2048", "--device"]
    assert result["work_per_second"] == pytest.approx(4000 / result["seconds"])
    assert Path(result["kernels"][0]["source"]).name.startswith("train.py:")
    assert [finding["kind"] for finding in result["findings"]] == ["donation"]
    assert all(Path(name).exists() for name in ("a.png", "a.json", "model"))

    Path("before.json").write_text(json.dumps(result))
    gate = "--baseline before.json --by phase --option batch=8192"
    printed = run(f"estimate --module train --device v5e {gate} -- --batch {{batch}}", status=1)
    assert "Slower" in printed.err
    assert "The step is step, on a batch of float32[8192,4096]." in printed.out


def test_compare_fills_in_each_option_on_each_device(script, run):
    path = script(SIZED)
    devices = "--device v5e --device v6e --price v5e=1 --price v6e=100"
    options = "--option batch=4096,x --work {batch}"
    assert "the work is 'x'" in run(f"compare {path} {options} -- {{batch}}", status=2).err
    options = "--option batch=4096,0.5 --work {batch}"
    result = run(f"compare {path} {devices} {options} --json -- --batch {{batch}}")
    assert result["best"] == {"device": "v5e", "batch": 4096}
    cheap, fast, *failed = result["candidates"]
    assert (cheap["work"], fast["seconds"] < cheap["seconds"]) == (4096, True)
    assert ["ValueError" in candidate["failure"] for candidate in failed] == [True, True]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("estimate", "name a TARGET"),
        ("estimate mlp-small -- --batch 8", "is no script"),
        ("estimate train.py --mesh data=4", "makes its own mesh"),
        ("compare train.py --measure 1", "only estimated"),
        ("compare train.py --option batch=1,2 -- --batch 8", "Write {batch} where"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(line, cause, script, run):
    script("")
    assert cause in run(line, status=2).err
