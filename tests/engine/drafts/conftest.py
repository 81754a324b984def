import pytest

from tests.engine.drafts.makers.remote import maker
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """Deep enough for every method's default auxiliary layers to differ."""
    return save_tiny_model(tmp_path_factory.mktemp("deep-model"), num_hidden_layers=10)


@pytest.fixture(scope="module")
def dflash():
    with maker("dflash") as call:
        yield call


@pytest.fixture(scope="module")
def specforge():
    with maker("specforge") as call:
        yield call


@pytest.fixture(scope="module")
def speculators():
    with maker("speculators") as call:
        yield call
