import pytest

from tests.engine.learn.learning import hurry


@pytest.fixture(autouse=True)
def frequent_trials(monkeypatch):
    hurry(monkeypatch.setattr)
