"""`/v1/responses`, read by the official client and the Agents SDK, while a script plays the model."""

import asyncio
import itertools
import json

import agents
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from engine.errors import DeadlineError
from raydeploy.api.dialects.responses.custom_input import CustomInput
from tests.raydeploy.api.dialects.agent_bodies import CODEX
from tests.raydeploy.api.dialects.scripted import CACHED_TOKENS, KEY, call

ROUTE = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {"type": "custom", "name": "patch"}
ASKS_FOR_WEATHER = f"<think>\nI need the tool.\n</think>\n\nOne moment.\n{call('weather', city='São Paulo')}"

streamed_or_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def create(api, streamed, **fields):
    if not streamed:
        return api.openai.responses.create(model="tiny", **fields)
    with api.openai.responses.stream(model="tiny", **fields) as stream:
        return stream.get_final_response()


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


@streamed_or_not
def test_the_official_client_completes_a_tool_loop(api, streamed):
    api.will_say(ASKS_FOR_WEATHER, "It is sunny.")
    history = [{"role": "user", "content": "Weather?"}]
    first = create(api, streamed, input=history, tools=[WEATHER])
    reasoning, message, asked = first.output
    assert (reasoning.content[0].text, message.content[0].text) == ("I need the tool.", "One moment.")
    assert (asked.name, json.loads(asked.arguments)) == ("weather", {"city": "São Paulo"})

    history += [*first.output, {"type": "function_call_output", "call_id": asked.call_id, "output": "sunny"}]
    second = create(api, streamed, input=history, tools=[WEATHER])
    assert (second.status, second.output_text) == ("completed", "It is sunny.")
    # The three items went back as one assistant turn.
    assert "assistant\n<think>I need the tool.</think>One moment.<tool_call>" in api.prompt
    assert "</tool_call><|im_end|>\n<|im_start|>tool\nsunny" in api.prompt


@streamed_or_not
def test_the_agents_sdk_completes_a_tool_loop(api, streamed):
    class Forecast(pydantic.BaseModel):
        sky: str

    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        cities.append(city)
        return "sunny"

    async def run():
        async with openai.AsyncOpenAI(base_url=api.url + "/v1", api_key=KEY, max_retries=0) as client:
            model = agents.OpenAIResponsesModel("tiny", client)
            agent = agents.Agent(
                "forecaster", instructions="Be brief.", model=model, tools=[weather], output_type=Forecast
            )
            config = agents.RunConfig(tracing_disabled=True)
            if not streamed:
                return await agents.Runner.run(agent, "Weather?", run_config=config)
            result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    api.will_say(f"<think>I need the tool.</think>{call('weather', city='Oslo')}", '{"sky": "sunny"}')
    assert asyncio.run(run()).final_output == Forecast(sky="sunny")
    assert cities == ["Oslo"]
    assert "tool\nsunny" in api.prompt
    assert '"sky"' in api.request.params.grammar


def test_events_come_in_the_documented_order_and_fit_the_official_types(api):
    api.will_say(f"{ASKS_FOR_WEATHER}\n{call('patch', input='a')}")
    events = api.events(ROUTE, input="Hi", tools=[WEATHER, PATCH])
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for event in events:
        adapter.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(*body):
        return ["output_item.added", *body, "output_item.done"]

    def text_item(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert [kind.removeprefix("response.") for kind, _ in itertools.groupby(event["type"] for event in events)] == [
        "created",
        "in_progress",
        *text_item("reasoning_text"),
        *text_item("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]


@pytest.mark.parametrize("tokens_per_round", [1, 3, 1000])
@pytest.mark.parametrize("max_output_tokens", [None, 5, 30])
def test_a_stream_joins_to_the_whole_reply(api, tokens_per_round, max_output_tokens):
    text = f"{ASKS_FOR_WEATHER}\n{call('patch', input='+ 😀' + chr(10))}"
    api.will_say(text, text)
    api.engines.tokens_per_round = tokens_per_round
    body = {"input": "Hi", "tools": [WEATHER, PATCH], "max_output_tokens": max_output_tokens}
    whole = api.post(ROUTE, **body)
    events = api.events(ROUTE, **body)
    Response.model_validate(whole)

    last = events[-1]["response"]
    assert (without_ids(last["output"]), last["usage"]) == (without_ids(whole["output"]), whole["usage"])
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    for item in last["output"]:
        joined = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        assert joined == (item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input")))
    status = "completed" if max_output_tokens is None else "incomplete"
    assert (events[-1]["type"], whole["status"], whole["output"][-1]["status"]) == (
        f"response.{status}",
        status,
        status,
    )
    assert whole["incomplete_details"] == (max_output_tokens and {"reason": "max_output_tokens"})


def test_structured_output_is_enforced_parsed_and_repeated(api):
    class Capital(pydantic.BaseModel):
        city: str

    api.will_say('{"city": "Oslo"}')
    reply = api.openai.responses.parse(model="tiny", input="Hi", text_format=Capital)
    assert (reply.output_parsed, reply.text.format.name) == (Capital(city="Oslo"), "Capital")
    assert '"city"' in api.request.params.grammar


def test_usage_counts_cached_and_reasoning_tokens(api):
    api.will_say("<think>\none two three\n</think>\n\nFour")
    usage = api.openai.responses.create(model="tiny", input="Hi").usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(api.request.prompt), CACHED_TOKENS)
    assert usage.output_tokens_details.reasoning_tokens == len(api.tokenizer.encode("<think>\none two three"))
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_body_like_those_of_codex_is_served(api):
    api.will_say(f"{call('apply_patch', input='*** End')}\n{call('mcp__docs__view')}")
    patch, view = without_ids(api.events(ROUTE, **CODEX)[-1]["response"]["output"])
    assert patch == {"type": "custom_tool_call", "status": "completed", "name": "apply_patch", "input": "*** End"}
    assert (view["type"], view["namespace"], view["name"]) == ("function_call", "mcp__docs", "view")
    for shown in (
        "You are a coding agent.",
        "Sandbox: read-only",
        "<think>Look first</think><tool_call>",
        '{"input": "*** Begin"}',
        "start: begin_patch hunk+",
        "[image omitted",
        "late_tool",
        "[effort medium]",
    ):
        assert shown in api.prompt
    assert "_search" not in api.prompt


def test_reasoning_survives_a_client_that_returns_only_its_encrypted_content(api):
    api.will_say("<think>é, so yes</think>Yes")
    reasoning, message = api.post(ROUTE, input="Hi", include=["reasoning.encrypted_content"])["output"]
    del reasoning["content"]
    user = {"role": "user", "content": "Hi"}
    api.post(ROUTE, input=[user, reasoning, message, user])
    assert "<think>é, so yes</think>Yes" in api.prompt


@pytest.mark.parametrize(
    ("choice", "shown", "forced"),
    [
        ("none", [], False),
        ("required", ["weather", "patch"], True),
        ({"type": "custom", "name": "patch"}, ["weather", "patch"], True),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
            ["weather"],
            False,
        ),
    ],
)
def test_tool_choice_decides_what_is_shown_and_enforced(api, choice, shown, forced):
    reply = api.post(ROUTE, input="Hi", tools=[WEATHER, PATCH], tool_choice=choice)
    assert reply["tool_choice"] == choice
    assert [name for name in ("weather", "patch") if name in api.prompt] == shown
    assert (api.request.params.grammar is not None) == forced


def test_a_failure_after_the_first_token_ends_the_stream_with_response_failed(api):
    api.will_say("Half a", then=DeadlineError("the running timeout passed"))
    last = api.events(ROUTE, input="Hi")[-1]
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert last["response"]["error"] == {"code": "server_error", "message": "the running timeout passed"}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole history"),
        ({"conversation": "conv_1"}, "conversation", "stores no responses"),
        ({"background": True}, "background", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "length >= 1"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "send the item itself"),
        ({"input": [{"type": "compaction"}]}, "input[0].type", "compaction"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "not valid"),
        ({"input": [{"role": "wizard", "content": "Hi"}]}, "input[0].role", "wizard"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "only text"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        (
            {"tools": [PATCH | {"parameters": json.loads('{"a":' * 65 + "1" + "}" * 65)}]},
            "tools[0].parameters",
            "deeply",
        ),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "outrider.é"}]},
            "input[0].encrypted_content",
            "damaged",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name", "required"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "two functions named weather"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "hosted"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not among"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "needs a schema"),
        ({"max_output_tokens": -1}, "max_output_tokens", "0 or more"),
        ({"n": 2}, "n", "not valid"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(api, fields, param, named):
    response = api.http.post(ROUTE, json={"input": "Hi", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert named in error["message"]
    assert api.engines.requests == []


@settings(deadline=None, derandomize=True)
@given(st.text(st.sampled_from('a"\\\nu/é😀 }'), max_size=12), st.booleans(), st.integers(1, 9), st.booleans())
def test_a_custom_tool_gets_its_text_however_the_arguments_are_cut(text, escaped, size, misnamed):
    arguments = json.dumps({"patch" if misnamed else "input": text}, ensure_ascii=escaped)
    custom = CustomInput()
    streamed = "".join(custom.push(arguments[start : start + size]) for start in range(0, len(arguments), size))
    assert (streamed, custom.finish()) == (("", text) if misnamed else (text, ""))
    assert custom.text == text
