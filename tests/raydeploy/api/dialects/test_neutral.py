"""What must hold in every dialect, while a script plays the model."""

import copy
import random
import re

import pytest

from raydeploy.api.dialects.registry import DIALECTS
from tests.raydeploy.api.dialects.agent_bodies import CLAUDE_CODE, CODEX
from tests.raydeploy.api.dialects.conversations import CONVERSATION
from tests.raydeploy.api.dialects.scripted import CONTEXT_LENGTH
from tests.raydeploy.asking import MESSAGES, read_events

CHAT = "/v1/chat/completions"
LONG = " word" * CONTEXT_LENGTH
LONG_CHAT = {"messages": [{"role": "user", "content": LONG}], "max_tokens": 5}

every_route = pytest.mark.parametrize("route", DIALECTS)


def test_one_conversation_gives_the_same_prompt_in_all_three_chat_dialects(api):
    for route, body in CONVERSATION.items():
        api.post(route, **body, seed=1, temperature=0.5)
    first, *others = api.engines.requests
    assert [(each.prompt, each.params) for each in others] == [(first.prompt, first.params)] * 2
    for shown in ("Be brief.", "Ask twice.", "Checking.", "Oslo", "Rome", "rain", "sun", "Thanks", "The sky"):
        assert shown in api.prompt


@every_route
def test_the_cache_salt_and_the_priority_reach_the_engine(api, route):
    api.post(route, **DIALECTS[route].example, cache_salt="tenant a", priority=3)
    assert (api.request.cache_salt, api.request.priority) == ("tenant a", 3)
    api.post(route, **DIALECTS[route].example)
    assert (api.request.cache_salt, api.request.priority) == (None, 0)


@every_route
@pytest.mark.parametrize("fields", [{"cache_salt": ""}, {"cache_salt": "a" * 1025}, {"priority": 2**63}])
def test_a_bad_salt_or_priority_is_refused(api, route, fields):
    response = api.http.post(route, json=DIALECTS[route].example | fields)
    assert response.status_code == 400
    assert f"{next(iter(fields))} is not valid" in response.json()["error"]["message"]


@every_route
def test_only_the_agent_apis_ignore_unknown_fields(api, route):
    response = api.http.post(route, json=DIALECTS[route].example | {"brand_new": {"a": 1}})
    assert response.status_code == (200 if route in ("/v1/responses", "/v1/messages") else 400)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, LONG_CHAT | {"stream": True}),
        ("/v1/completions", {"prompt": LONG}),
        ("/generate", {"text": LONG}),
        ("/v1/responses", {"input": LONG}),
    ],
)
def test_a_full_context_has_the_code_and_the_words_that_langchain_and_litellm_look_for(api, route, body):
    response = api.http.post(route, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "prompt is too long" in error["message"]
    assert f"this model's maximum context length is {CONTEXT_LENGTH} tokens" in error["message"].lower()


def test_a_full_context_fails_a_responses_stream_as_codex_expects(api):
    events = api.events("/v1/responses", input=LONG)
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_a_full_context_gives_claude_code_the_two_numbers_that_it_compacts_by(api):
    response = api.http.post("/v1/messages", json=LONG_CHAT | {"stream": True})
    numbers = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", response.json()["error"]["message"])
    assert response.status_code == 400
    assert numbers.groups() == (str(len(api.request.prompt)), str(CONTEXT_LENGTH - 1))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "one two "),
        ({"no_stop_trim": True}, "one two END"),
        ({"include_stop_str_in_output": True}, "one two END"),
        ({"skip_special_tokens": False, "spaces_between_special_tokens": False}, "one<|im_start|> two "),
    ],
)
def test_the_detokenizing_fields_work_on_every_route(api, fields, text):
    api.will_say(*["one<|im_start|> two END three"] * 5)
    fields = fields | {"stop": "END"}
    assert api.post(CHAT, messages=MESSAGES, **fields)["choices"][0]["message"]["content"] == text
    assert api.post("/v1/completions", prompt="Hi", **fields)["choices"][0]["text"] == text
    assert api.post("/generate", text="Hi", sampling_params=fields)["text"] == text
    assert api.post("/v1/responses", input="Hi", **fields)["output"][0]["content"][0]["text"] == text
    assert api.post("/v1/messages", messages=MESSAGES, max_tokens=9, **fields)["content"][0]["text"] == text


def test_text_offsets_count_the_special_tokens_that_are_shown(api):
    api.will_say("one<|im_start|> two")
    (choice,) = api.post("/v1/completions", prompt="Hi", logprobs=0, skip_special_tokens=False)["choices"]
    assert choice["logprobs"]["text_offset"][2] == choice["text"].index(" two")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"continue_final_message": True}, "assistant\nSo far"),
        ({"add_generation_prompt": False}, "So far<|im_end|>\n"),
        ({"reasoning_effort": "low"}, "[effort low]<|im_start|>assistant\n"),
        ({"reasoning_effort": "none"}, "</think>\n\n"),
    ],
)
def test_the_template_fields_shape_the_prompt_of_chat_and_of_tokenize(api, fields, ending):
    messages = [*MESSAGES, {"role": "assistant", "content": "So far"}]
    api.post(CHAT, messages=messages, **fields)
    assert api.prompt.endswith(ending)
    assert api.post("/tokenize", messages=messages, **fields)["tokens"] == api.request.prompt


def test_prompt_logprobs_come_in_the_form_of_vllm_whole_or_streamed(api):
    body = {"prompt": [7, 100, 8], "prompt_logprobs": 2}
    whole = api.post("/v1/completions", **body)["choices"][0]["prompt_logprobs"]
    ranks = [each and {token: entry["rank"] for token, entry in each.items()} for each in whole]
    assert ranks == [None, {"100": 1, "101": 2}, {"8": None, "100": 1, "101": 2}]
    assert whole[2]["8"]["logprob"] == -50

    text = api.http.post("/v1/completions", json=body | {"stream": True}).text
    chunks = [event["choices"][0] for event in read_events(text.removesuffix("data: [DONE]\n\n"))]
    assert [chunk["prompt_logprobs"] for chunk in chunks if "prompt_logprobs" in chunk] == [whole]
    assert len(api.post(CHAT, messages=MESSAGES, prompt_logprobs=0)["prompt_logprobs"]) == len(api.request.prompt)


def test_echo_and_prompt_logprobs_each_list_as_many_tokens_as_they_ask_for(api):
    (choice,) = api.post("/v1/completions", prompt=[7, 8], echo=True, logprobs=1, prompt_logprobs=3)["choices"]
    assert (len(choice["logprobs"]["top_logprobs"][1]), len(choice["prompt_logprobs"][1])) == (1 + 1, 1 + 3)


def places_in(value):
    """Every (container, key) at any depth."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize(("route", "body"), [("/v1/responses", CODEX), ("/v1/messages", CLAUDE_CODE)])
def test_a_wrong_value_anywhere_in_an_agents_body_is_served_or_refused_but_never_a_500(api, route, body):
    choose = random.Random(0).choice
    statuses = set()
    for number in range(len(list(places_in(body)))):
        damaged = copy.deepcopy(body)
        container, key = list(places_in(damaged))[number]
        container[key] = choose([None, 7, True, "", "text", [], [None], [{}], {}, {"type": {}}])
        statuses.add(api.http.post(route, json=damaged).status_code)
    assert {200, 400} <= statuses <= {200, 400, 404}


@pytest.mark.parametrize(
    "fields",
    [
        '"reasoning": NESTED',
        '"content": [{"type": "text", "text": "a", "thinking": NESTED}]',
        '"tool_calls": [{"function": {"name": "f", "arguments": NESTED}}]',
    ],
)
def test_a_message_is_refused_at_every_depth_near_the_limit_of_the_stack(api, fields):
    for depth in range(900, 1000, 2):
        message = fields.replace("NESTED", '{"a":' * depth + "1" + "}" * depth)
        response = api.http.post(CHAT, content=f'{{"messages": [{{"role": "assistant", {message}}}]}}')
        assert response.status_code == 400
