"""The options of `LLM.generate` that act on text."""

import json
import re

import jsonschema
import pytest

from engine import SamplingParams
from engine.errors import RequestError
from tests.engine.support import greedy, make_llm
from tests.engine.text.samples import END_OF_THOUGHT, PERSON, save_thinker

SAMPLED = SamplingParams(seed=1, max_tokens=400)


def test_a_stop_string_waits_for_min_tokens_and_cuts_the_logprobs(plain):
    stop = plain.generate("Once", greedy(10))[0].text.strip("\ufffd")[0]
    early, late = plain.generate(["Once"] * 2, [greedy(40, stop=stop, min_tokens=n, logprobs=0) for n in (0, 20)])
    assert len(early.logprobs) == len(early.token_ids) <= 10
    assert len(late.logprobs) == len(late.token_ids) > 20


def test_a_schema_a_regex_and_choices_shape_the_text(plain):
    jsonschema.validate(json.loads(plain.generate("Once", SAMPLED, json_schema=PERSON)[0].text), PERSON)
    assert re.fullmatch("[a-c]{5}", plain.generate("Once", SAMPLED, regex="[a-c]{5}")[0].text)
    assert plain.generate("Once", SAMPLED, choices=("yes", "no"))[0].text in ("yes", "no")


def test_the_shape_applies_after_a_chats_reasoning(tiny_model, tmp_path):
    template = save_thinker(tiny_model, tmp_path) / "chat_template.jinja"
    template.write_text("{% set enable_thinking = true %}" + template.read_text())
    params = SamplingParams(seed=1, logit_bias={END_OF_THOUGHT: 100})
    chat, text = make_llm(tmp_path).generate([[{"role": "user", "content": "Hi"}], "Hi"], params, regex="yes")
    assert re.fullmatch("</think>\n*yes", chat.text)
    assert text.text == "yes"


@pytest.mark.parametrize(
    ("params", "shape", "message"),
    [
        ({}, {"regex": "("}, "regex cannot be enforced"),
        ({}, {"choices": "yes"}, "choices is not valid"),
        ({}, {"choices": []}, "choices is not valid"),
        ({}, {"json_schema": {}, "regex": "a"}, "json_schema and regex cannot be used together"),
        ({"grammar": 'start: "a"'}, {"regex": "a"}, "regex and a grammar"),
        ({"ignore_eos": True}, {"regex": "a"}, "ignore_eos"),
    ],
)
def test_a_bad_shape_is_refused_before_anything_runs(plain, params, shape, message):
    with pytest.raises(RequestError, match=message):
        plain.generate("Once", SamplingParams(**params), **shape)
