import json

import pytest

from tpugraphs.cli import main


@pytest.fixture
def run(capsys, monkeypatch):
    # Several commands read the dataset that this names, and no test may depend on the shell.
    monkeypatch.delenv("TPUGRAPHS_DATA", raising=False)

    def command(line, *more, status=0):
        with pytest.raises(SystemExit) as exit:
            main([*line.split(), *map(str, more)])
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.err
        return json.loads(printed.out) if "--json" in line else printed

    return command
