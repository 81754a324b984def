import pytest

from tests.engine.support import make_llm


@pytest.fixture(scope="session")
def plain(tiny_model):
    return make_llm(tiny_model)


@pytest.fixture(scope="session")
def drafted(tiny_model, tiny_draft):
    return make_llm(tiny_model, tiny_draft)
