"""The agent APIs and the official clients, against a real engine. Grammars make its random weights call tools."""

import asyncio
import json
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import agents
import anthropic
import openai
import pytest

from tests.raydeploy.api.dialects.agent_bodies import CLAUDE_CODE, CODEX
from tests.raydeploy.api.dialects.conversations import CONVERSATION, MAX_TOKENS
from tests.raydeploy.api.dialects.scripted import read_named_events
from tests.raydeploy.asking import MESSAGES, post, scrape
from tests.raydeploy.processes import Server, wait_for

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
ANTHROPIC = "/v1/messages"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
ANSWER = {"structured_outputs": {"choice": ["It is sunny."]}}

streamed_or_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def text_of(route, reply):
    if route == CHAT:
        return reply["choices"][0]["message"]["content"]
    return reply["output"][0]["content"][0]["text"] if route == RESPONSES else reply["content"][0]["text"]


def token_counts(usage):
    """The prompt's tokens, those of them that were cached, and the output's."""
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
    if "input_tokens_details" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached, usage["output_tokens"]


@streamed_or_not
def test_the_openai_package_completes_a_tool_loop(client, streamed):
    def create(**fields):
        fields |= {
            "model": "tiny",
            "temperature": 0,
            "tools": [{"type": "function", "name": "sky", "parameters": CITY}],
        }
        if not streamed:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    (asked,) = create(input=MESSAGES, tool_choice={"type": "function", "name": "sky"}).output
    assert json.loads(asked.arguments)["city"] in ("Oslo", "Rome")
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "sunny"}
    assert create(input=[*MESSAGES, asked, result], tool_choice="none", extra_body=ANSWER).output_text == "It is sunny."


@streamed_or_not
def test_the_anthropic_package_completes_a_tool_loop(server, streamed):
    def create(**fields):
        fields |= {"model": "tiny", "max_tokens": 500, "tools": [{"name": "sky", "input_schema": CITY}]}
        with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
            if not streamed:
                return client.messages.create(**fields)
            with client.messages.stream(**fields) as stream:
                return stream.get_final_message()

    first = create(messages=MESSAGES, tool_choice={"type": "tool", "name": "sky"}, extra_body={"temperature": 0})
    (asked,) = first.content
    assert (first.stop_reason, asked.input["city"] in ("Oslo", "Rome")) == ("tool_use", True)
    result = {"type": "tool_result", "tool_use_id": asked.id, "content": "sunny"}
    history = [*MESSAGES, {"role": "assistant", "content": [asked]}, {"role": "user", "content": [result]}]
    second = create(messages=history, tool_choice={"type": "none"}, extra_body=ANSWER)
    assert (second.content[0].text, second.stop_reason) == ("It is sunny.", "end_turn")


@streamed_or_not
def test_the_agents_sdk_completes_a_tool_loop(server, streamed):
    cities = []

    @agents.function_tool
    def sky(city: Literal["Oslo", "Rome"]) -> str:
        cities.append(city)
        agent.model_settings = agents.ModelSettings(extra_body=ANSWER | {"tool_choice": "none"})
        return "sunny"

    settings = agents.ModelSettings(tool_choice="sky", temperature=0)
    agent = agents.Agent("forecaster", tools=[sky], model_settings=settings)

    async def run():
        async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as client:
            config = agents.RunConfig(model=agents.OpenAIResponsesModel("tiny", client), tracing_disabled=True)
            if not streamed:
                return await agents.Runner.run(agent, "Weather?", run_config=config)
            result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == "It is sunny."
    assert cities in (["Oslo"], ["Rome"])


@pytest.mark.parametrize(
    ("route", "body", "last"), [(RESPONSES, CODEX, "response.completed"), (ANTHROPIC, CLAUDE_CODE, "message_stop")]
)
def test_the_bodies_of_coding_agents_are_served(server, route, body, last):
    """Claude Code's `max_tokens` is far beyond this model's context."""
    end_at_once = {"logit_bias": {"5": 100}, "stop_token_ids": [5], "min_tokens": 8}
    response = server.http.post(route, json=body | end_at_once)
    assert read_named_events(response.raise_for_status().text)[-1]["type"] == last


def test_one_conversation_gives_the_same_tokens_in_all_three_dialects_with_speculation(server):
    def accepted_drafts():
        return sum(scrape(server.http)["drafts_accepted_total"].values())

    results = []
    for route, body in CONVERSATION.items():
        before = accepted_drafts()
        reply = post(server, route, **body, seed=5, temperature=1, ignore_eos=True)
        prompt, _, output = token_counts(reply["usage"])
        results.append((text_of(route, reply), prompt, output))
        wait_for(lambda before=before: accepted_drafts() > before)
    assert results == [results[0]] * 3
    assert results[0][2] == MAX_TOKENS
    counted = {labels[1:] for labels in scrape(server.http)["http_responses_total"]}
    assert {(route, "200") for route in CONVERSATION} <= counted


@pytest.mark.parametrize("route", CONVERSATION)
def test_a_cache_salt_keeps_prefix_caches_apart(server, route):
    def cached(salt):
        reply = post(server, route, **CONVERSATION[route], cache_salt=salt, stop_token_ids=[5], logit_bias={"5": 100})
        return token_counts(reply["usage"])[1]

    salt = uuid.uuid4().hex
    assert (cached(salt), cached(salt) > 0, cached(salt + "other")) == (0, True, 0)


def test_the_engines_refusals_reach_the_client_in_its_dialect(server):
    too_long = {"messages": [{"role": "user", "content": "a" * 3000}], "max_tokens": 1}
    assert server.http.post(CHAT, json=too_long).json()["error"]["code"] == "context_length_exceeded"
    assert "tokens > 2559 maximum" in server.http.post(ANTHROPIC, json=too_long).json()["error"]["message"]
    error = server.http.post(RESPONSES, json={"input": "Hi", "priority": 1}).json()["error"]
    assert (error["param"], "--enable-priority-scheduling" in error["message"]) == ("priority", True)


def test_prompt_logprobs_equal_those_of_an_echoed_prompt(server):
    body = {"prompt": [40, 41, 42, 43], "max_tokens": 1}
    echoed = post(server, "/v1/completions", **body, echo=True, logprobs=0)["choices"][0]["logprobs"]
    _, *scored = post(server, "/v1/completions", **body, prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    own = [each[str(token)]["logprob"] for each, token in zip(scored, body["prompt"][1:], strict=True)]
    assert own == pytest.approx(echoed["token_logprobs"][1:4])


def test_ebnf_constrains_every_route(server):
    grammar = {"ebnf": 'root ::= "yes" | "no"'}
    assert post(server, "/generate", text="Hi", sampling_params=grammar)["text"] in ("yes", "no")
    for route, body in CONVERSATION.items():
        assert text_of(
            route,
            post(server, route, **body, **grammar, tool_choice={"type": "none"} if route == ANTHROPIC else "none"),
        ) in ("yes", "no")


def streamed_text(lines):
    """The text of a stream in any of the three dialects, and its token count."""
    text = ""
    for event in (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")):
        if event.get("choices"):
            text += event["choices"][0]["delta"].get("content", "")
        elif event.get("type") == "response.output_text.delta":
            text += event["delta"]
        elif event.get("type") == "content_block_delta":
            text += event["delta"]["text"]
        if found := event.get("response", event).get("usage"):
            usage = found
    return text, token_counts(usage)[2]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_stream_of_each_dialect_survives_a_killed_shard(served_model, tiny_draft):
    tokens = 300
    options = {"seed": 5, "ignore_eos": True, "max_tokens": tokens, "max_output_tokens": tokens}
    bodies = {route: body | options for route, body in CONVERSATION.items()}
    del bodies[CHAT]["max_output_tokens"]
    lines = {route: [] for route in bodies}

    def read(route):
        body = bodies[route] | {"stream": True, "stream_options": {"include_usage": True}}
        with server.http.stream("POST", route, json=body) as stream:
            for line in stream.iter_lines():
                lines[route].append(line)

    flags = ("--model", served_model, "--speculative-draft-model-path", tiny_draft, "--dtype", "float32")
    with Server(*flags, "--device", "cpu", "--max-total-tokens", 8192) as server, ThreadPoolExecutor(3) as pool:
        expected = text_of(CHAT, post(server.ready(), CHAT, **bodies[CHAT]))
        shard = server.engine()["shards"][0]["pid"]
        readers = [pool.submit(read, route) for route in bodies]
        wait_for(lambda: all(lines.values()))
        os.kill(shard, signal.SIGKILL)
        for reader in readers:
            reader.result()
        assert [streamed_text(each) for each in lines.values()] == [(expected, tokens)] * 3
        assert sum(scrape(server.http)["failovers_total"].values()) == 3
