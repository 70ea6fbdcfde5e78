import pytest

from tpugraphs.comparing import dispatch


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves the seconds that a new process takes to import JAX."""
    monkeypatch.setattr(dispatch, "serialised", lambda study: None)
