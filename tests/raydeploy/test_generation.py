"""An API replica's side of one request, fed by hand."""

import asyncio

import pytest

from engine.protocol import Output, SamplingParams
from engine.text import Tokenizer
from raydeploy.api.client import Generation
from raydeploy.cluster.supervisor import EngineDownError


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


def read_after(generation, tokenizer, *rounds):
    for offset, text in rounds:
        generation.receive(Output(generation.request.id, offset, tokenizer.encode(text), None, 0, 0, 0, 0))
    return asyncio.run(asyncio.wait_for(generation.read(), 10))


def test_rounds_are_merged_only_when_the_reader_is_behind(tokenizer):
    generation = Generation(tokenizer, [5], SamplingParams())
    assert read_after(generation, tokenizer, (0, "a")) == "a"
    assert read_after(generation, tokenizer, (1, "bc"), (3, "d")) == "bcd"


def test_a_gap_in_the_tokens_is_an_error_after_the_text_before_it(tokenizer):
    generation = Generation(tokenizer, [5], SamplingParams())
    assert read_after(generation, tokenizer, (0, "a"), (2, "c"), (1, "b")) == "a"
    with pytest.raises(EngineDownError, match="lost"):
        read_after(generation, tokenizer)
