import pytest
import torch

from tests.engine.learn.learning import hurry


@pytest.fixture(autouse=True)
def frequent_trials(monkeypatch):
    torch.manual_seed(0)
    hurry(monkeypatch.setattr)
