import functools

import pytest

from tests.support.simulation import Simulation


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    return functools.partial(Simulation, tmp_path / "store", monkeypatch)
