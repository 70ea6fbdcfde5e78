import pytest

from tests.cli.conftest import run
from tests.serving.models import roofline_times
from tpugraphs.serving import deployment

__all__ = ["run"]


@pytest.fixture
def quick_steps(monkeypatch):
    monkeypatch.setattr(deployment, "_remembered_step_times", roofline_times)
