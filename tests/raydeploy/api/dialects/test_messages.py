"""`/v1/messages`, read by the official client, while a script plays the model."""

import itertools

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from engine.errors import DeadlineError, QueueFullError
from tests.raydeploy.api.dialects.agent_bodies import CLAUDE_CODE, CLAUDE_CODE_HEADERS
from tests.raydeploy.api.dialects.scripted import CACHED_TOKENS, CONTEXT_LENGTH, KEY, call, read_named_events

ROUTE = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
ASKS_FOR_WEATHER = f"<think>\nI need the tool.\n</think>\n\nOne moment.\n{call('weather', city='São Paulo')}"

streamed_or_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def create(api, streamed=False, **fields):
    fields = {"model": "tiny", "max_tokens": 100, "messages": HELLO} | fields
    if not streamed:
        return api.anthropic.messages.create(**fields)
    with api.anthropic.messages.stream(**fields) as stream:
        return stream.get_final_message()


@streamed_or_not
def test_the_official_client_completes_a_tool_loop(api, streamed):
    api.will_say(ASKS_FOR_WEATHER, "It is sunny.")
    first = create(api, streamed, tools=[WEATHER])
    thinking, text, asked = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("I need the tool.", "One moment.", "tool_use")
    assert thinking.signature
    assert (asked.name, asked.input) == ("weather", {"city": "São Paulo"})

    result = {"type": "tool_result", "tool_use_id": asked.id, "content": "sunny"}
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(api, streamed, messages=history, tools=[WEATHER])
    assert ([block.text for block in second.content], second.stop_reason) == (["It is sunny."], "end_turn")
    assert "assistant\n<think>I need the tool.</think>One moment.<tool_call>" in api.prompt
    assert api.prompt.endswith("<|im_start|>tool\nsunny<|im_end|>\n<|im_start|>assistant\n")
    assert second.usage.cache_read_input_tokens == CACHED_TOKENS
    assert second.usage.input_tokens == len(api.request.prompt) - CACHED_TOKENS
    assert second.usage.output_tokens == len(api.tokenizer.encode("It is sunny.")) + 1


def test_events_come_in_the_documented_order_and_fit_the_official_types(api):
    api.will_say(ASKS_FOR_WEATHER, ASKS_FOR_WEATHER)
    body = {"messages": HELLO, "max_tokens": 100, "tools": [WEATHER]}
    Message.model_validate(api.post(ROUTE, **body))
    events = api.events(ROUTE, **body)
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    for event in events:
        adapter.validate_python(event)

    def block(index, *deltas):
        return [(kind, index) for kind in ("content_block_start", *deltas, "content_block_stop")]

    steps = [(event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events]
    assert [step for step, _ in itertools.groupby(steps)] == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] == CACHED_TOKENS


@streamed_or_not
@pytest.mark.parametrize(
    ("said", "fields", "text", "reason", "sequence"),
    [
        ("", {}, "", "end_turn", None),
        ("one two END three", {"stop_sequences": ["END"]}, "one two ", "stop_sequence", "END"),
        ("one two three", {"max_tokens": 2}, "one two", "max_tokens", None),
    ],
)
def test_the_stop_reason_says_why_the_reply_ended(api, streamed, said, fields, text, reason, sequence):
    api.will_say(said)
    reply = create(api, streamed, **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


def test_max_tokens_beyond_the_context_is_served_until_the_context_is_full(api):
    api.will_say(" word" * CONTEXT_LENGTH)
    reply = create(api, max_tokens=32000)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert len(api.request.prompt) + reply.usage.output_tokens == CONTEXT_LENGTH


def test_a_call_that_is_cut_short_has_no_input(api):
    api.will_say(call("weather", city="a very long name " * 20))
    reply = create(api, tools=[WEATHER], max_tokens=30)
    assert (reply.content[0].input, reply.stop_reason) == ({}, "max_tokens")


def test_a_body_like_those_of_claude_code_is_served_and_counted(api):
    response = api.http.post(ROUTE + "?beta=true", json=CLAUDE_CODE, headers=CLAUDE_CODE_HEADERS)
    assert read_named_events(response.text)[-1]["type"] == "message_stop"
    position = 0
    for shown in ("You are a coding agent.", "<think>Look first</think>", "Error: denied", "[image omitted", "Go on"):
        position = api.prompt.index(shown, position)
    assert "Plan mode is off" in api.prompt
    assert "[effort high]" in api.prompt
    assert [hidden for hidden in ("billing", "secret", "web_search", "ephemeral") if hidden in api.prompt] == []

    fields = {name: CLAUDE_CODE[name] for name in ("model", "system", "messages", "tools", "thinking", "output_config")}
    assert api.anthropic.messages.count_tokens(**fields).input_tokens == len(api.request.prompt)


def test_a_final_assistant_message_is_continued(api):
    create(api, messages=[*HELLO, {"role": "assistant", "content": "The answer is"}])
    assert api.prompt.endswith("assistant\nThe answer is")


def test_thinking_can_be_switched_off(api):
    create(api, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert api.prompt.endswith("</think>\n\n")
    create(api, thinking={"type": "enabled", "budget_tokens": 1024})
    assert api.prompt.endswith("assistant\n")


@pytest.mark.parametrize(
    ("choice", "shown", "enforced"),
    [
        ({"type": "auto"}, True, False),
        ({"type": "auto", "disable_parallel_tool_use": True}, True, True),
        ({"type": "any"}, True, True),
        ({"type": "tool", "name": "weather"}, True, True),
        ({"type": "none"}, False, False),
    ],
)
def test_tool_choice_decides_what_is_shown_and_enforced(api, choice, shown, enforced):
    create(api, tools=[WEATHER], tool_choice=choice)
    assert ("weather" in api.prompt, api.request.params.grammar is not None) == (shown, enforced)


def test_structured_output_is_enforced_and_parsed(api):
    class Capital(pydantic.BaseModel):
        city: str

    api.will_say('{"city": "Oslo"}')
    reply = api.anthropic.messages.parse(model="tiny", max_tokens=50, messages=HELLO, output_format=Capital)
    assert reply.parsed_output == Capital(city="Oslo")
    assert '"city"' in api.request.params.grammar


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": "placeholder", "authorization": f"Bearer {KEY}"}, 200),
        ({"x-api-key": KEY, "authorization": "Bearer placeholder"}, 200),
        ({"x-api-key": "", "authorization": f"Basic {KEY}"}, 401),
        ({"x-api-key": KEY[:-1]}, 401),
    ],
)
def test_the_key_may_be_in_either_header(api, headers, status):
    assert api.http.post(ROUTE + "/count_tokens", json={"messages": HELLO}, headers=headers).status_code == status


def test_errors_have_the_bodies_and_types_of_anthropic(api):
    def error_type(expected, client=api.anthropic, model="tiny"):
        with pytest.raises(expected) as raised:
            client.messages.create(model=model, max_tokens=5, messages=HELLO)
        assert (raised.value.body["type"], set(raised.value.body["error"])) == ("error", {"type", "message"})
        return raised.value.body["error"]["type"]

    assert error_type(anthropic.AuthenticationError, api.anthropic.with_options(api_key="no")) == "authentication_error"
    assert error_type(anthropic.NotFoundError, model="other") == "not_found_error"
    api.will_say("", then=QueueFullError("full"))
    assert error_type(anthropic.RateLimitError) == "rate_limit_error"
    assert api.http.get(ROUTE).json()["type"] == "error"


def test_a_failure_after_the_first_token_is_an_error_event(api):
    api.will_say("Half a", then=DeadlineError("the running timeout passed"))
    with pytest.raises(anthropic.APIStatusError, match="running timeout") as raised:
        create(api, streamed=True)
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (200, "timeout_error")


def test_a_stream_that_waits_for_another_engine_is_sent_pings(api):
    api.engines.fails_over = True
    api.will_say("one two three four")
    events = api.events(ROUTE, messages=HELLO, max_tokens=9)
    assert {"type": "ping"} in events
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == "one two three four"


def user_says(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages is not valid"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        (user_says({"type": "image", "source": {}}), "messages[0].content[0] has the type 'image'"),
        (user_says({"type": "document", "source": {"type": "base64"}}), "send only text"),
        (user_says({"text": "Hi"}), "messages[0].content[0].type is required"),
        (user_says({"type": "tool_result"}), "messages[0].content[0].tool_use_id is required"),
        ({"system": [{"type": "text", "text": 3}]}, "system[0].text is not valid"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "needs the tool's name"),
        ({"stop_sequences": [""]}, "stop_sequences must be"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences has 65 strings"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(api, fields, named):
    response = api.http.post(ROUTE, json={"messages": HELLO, "max_tokens": 5, "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]
    assert api.engines.requests == []
