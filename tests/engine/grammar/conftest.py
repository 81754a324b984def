import pytest

from engine.text import Tokenizer
from engine.text.grammar import Grammars
from tests.engine.grammar.support import Checker


@pytest.fixture(scope="package")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture(scope="package")
def checker(tokenizer):
    return Checker(tokenizer)


@pytest.fixture(scope="module")
def grammars(tokenizer):
    grammars = Grammars(tokenizer)
    yield grammars
    grammars.close()
