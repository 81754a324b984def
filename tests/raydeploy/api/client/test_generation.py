"""An API replica's side of one request, fed by hand."""

from engine.errors import RequestError
from engine.protocol import Output
from engine.sampling_params import SamplingParams
from raydeploy.api.client.generation import Generation


def read_after(generation, tokenizer, *rounds):
    for offset, text in rounds:
        generation.receive(Output(generation.request.id, offset, tokenizer.encode(text), None, 0, 0, 0, 0))
    return generation.read()


def test_rounds_are_merged_only_when_the_reader_is_behind(tokenizer):
    generation = Generation(tokenizer, [5], SamplingParams())
    assert read_after(generation, tokenizer, (0, "a")) == "a"
    assert read_after(generation, tokenizer, (1, "bc"), (3, "d")) == "bcd"


def test_another_attempt_has_a_new_id_and_the_same_seed_and_goes_on_from_the_tokens_received(tokenizer):
    generation = Generation(tokenizer, [5], SamplingParams())
    first = generation.request
    read_after(generation, tokenizer, (0, "a"), (1, "bc"))
    generation.renew(on_trial=False)
    assert generation.request.id != first.id
    assert generation.request.params.seed == first.params.seed is not None
    assert generation.request.earlier.tokens == tokenizer.encode("abc")


def test_a_grammar_that_fails_midway_is_the_requests_own_error(tokenizer):
    generation = Generation(tokenizer, [5], SamplingParams())
    assert read_after(generation, tokenizer, (0, "a")) == "a"
    generation.receive(Output(generation.request.id, 1, [], "error", 0, 0, 0, 0, error="the grammar failed"))
    assert (type(generation.error), str(generation.error)) == (RequestError, "the grammar failed")
