import numpy as np
import pytest

from tpugraphs.cli.output import print_table


@pytest.mark.parametrize("seed", range(20))
def test_a_terminal_of_any_width_loses_no_figure(seed, monkeypatch, capsys):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(rng.integers(20, 90)))
    figures = [str(rng.integers(10**power)) for power in rng.integers(3, 18, rng.integers(2, 9))]
    print_table(["name", *["a long title"] * len(figures)], [["x" * rng.integers(60), *figures]])
    assert set(figures) <= set(capsys.readouterr().out.split())
