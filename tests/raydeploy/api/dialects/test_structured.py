"""Structured output, tools and reasoning through the official client. A random model obeys only what is enforced."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.engine.text.samples import END_OF_THOUGHT, PERSON
from tests.raydeploy.asking import MESSAGES, PROMPT, accepted, generate, said

CHAT = {"model": "tiny", "messages": MESSAGES, "max_tokens": 1500, "seed": 1}
THINK = {"chat_template_kwargs": {"enable_thinking": True}}
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON, "strict": True}}
Word = Annotated[str, pydantic.Field(pattern="^[a-z]{3,12}$")]


class Pet(pydantic.BaseModel):
    name: Word
    kind: Literal["cat", "dog"]


class Owner(pydantic.BaseModel):
    age: Annotated[int, pydantic.Field(ge=0, le=120)]
    pets: Annotated[list[Pet], pydantic.Field(min_length=1, max_length=2)]
    nickname: Word | None


TOOLS = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Owner)]
NAMED = {"type": "function", "function": {"name": "Pet"}}


def streamed(client, **request):
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        return [*stream], stream.get_final_completion()


def whole_and_streamed(client, **request):
    """Side by side, since a round of two requests takes hardly longer than a round of one."""
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(client.chat.completions.parse, **request)
        events, final = streamed(client, **request)
    return whole.result(), events, final


def test_parse_and_the_stream_helper_give_the_same_pydantic_object(client):
    whole, events, final = whole_and_streamed(client, **CHAT, response_format=Owner)
    assert isinstance(whole.choices[0].message.parsed, Owner)
    assert whole.choices[0].message.parsed == final.choices[0].message.parsed
    assert "".join(each.delta for each in events if each.type == "content.delta") == whole.choices[0].message.content
    assert accepted(whole) > 0


def test_json_object_gives_an_object(client, tokenizer):
    closing = {tokenizer.encode(each)[0]: 6 for each in '"}]'}
    reply = client.chat.completions.create(**CHAT, n=4, response_format={"type": "json_object"}, logit_bias=closing)
    assert [type(json.loads(choice.message.content)) for choice in reply.choices] == [dict] * 4


def test_each_spelling_of_a_shape_is_enforced_on_each_route(server, client):
    def texts(**fields):
        with ThreadPoolExecutor(2) as pool:
            chat = pool.submit(client.chat.completions.create, **CHAT, extra_body=fields)
            plain = pool.submit(generate, server, max_new_tokens=900, ignore_eos=False, **fields)
            completion = client.completions.create(model="tiny", prompt=PROMPT, max_tokens=900, extra_body=fields)
        return chat.result().choices[0].message.content, completion.choices[0].text, plain.result()["text"]

    for fields in ({"json_schema": json.dumps(PERSON)}, {"structured_outputs": {"json": PERSON}}):
        for text in texts(**fields):
            jsonschema.validate(json.loads(text), PERSON)
    for fields in ({"regex": r"\d{3}-[a-f]{9}"}, {"structured_outputs": {"regex": r"\d{3}-[a-f]{9}"}}):
        assert all(re.fullmatch(r"\d{3}-[a-f]{9}", text) for text in texts(**fields))
    assert set(texts(structured_outputs={"choice": ["oui", "não"]})) <= {"oui", "não"}


@pytest.mark.slow
def test_a_schema_holds_wherever_in_a_round_the_reasoning_ends(client):
    def ask(seed, **fields):
        request = CHAT | {"seed": seed, "logit_bias": {END_OF_THOUGHT: 4}, "response_format": AS_PERSON}
        return client.chat.completions.create(**request, extra_body=THINK | fields)

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(24)))
        undrafted = list(pool.map(lambda seed: ask(seed, speculate=False), range(24)))
    alone = [ask(seed) for seed in range(24)]
    parts = [[said(each.choices[0].message) for each in replies] for replies in (together, alone, undrafted)]
    assert parts[0] == parts[1] == parts[2]
    for _, content, _ in parts[0]:
        jsonschema.validate(json.loads(content), PERSON)
    assert len({len(reasoning) for reasoning, _, _ in parts[0]}) > 5
    assert (accepted(*together) > 24, accepted(*undrafted)) == (True, 0)


def test_reasoning_and_parallel_calls_stream_to_the_whole_reply(client):
    request = CHAT | {"tools": TOOLS, "tool_choice": "required", "extra_body": THINK | {"min_tokens": 300}}
    request["logit_bias"] = {END_OF_THOUGHT: 3, 2: 100}
    whole, events, final = whole_and_streamed(client, **request)
    reasoning, content, calls = said(whole.choices[0].message)
    assert said(final.choices[0].message) == (reasoning, content, calls)
    assert (bool(reasoning), whole.choices[0].message.content, len(calls) > 1) == (True, None, True)
    for choice in (whole.choices[0], final.choices[0]):
        assert choice.finish_reason == "tool_calls"
        assert len({call.id for call in choice.message.tool_calls}) == len(calls)
        assert all(
            type(each.function.parsed_arguments).__name__ == each.function.name for each in choice.message.tool_calls
        )
    assert sum(each.type == "tool_calls.function.arguments.delta" for each in events) > 2 * len(calls)
    assert accepted(final) > 0


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": NAMED}, {"Pet"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"Pet", "Owner"}),
    ],
    ids=["named", "not parallel"],
)
def test_one_call_is_all_that_some_choices_allow(client, fields, names):
    reply = client.chat.completions.parse(**CHAT, n=12, temperature=5, tools=TOOLS, logit_bias={2: -100}, **fields)
    assert [len(choice.message.tool_calls) for choice in reply.choices] == [1] * 12
    assert {choice.message.tool_calls[0].function.name for choice in reply.choices} == names


def test_optional_tools_are_shown_to_the_model_and_leave_it_free_to_answer(client):
    request = CHAT | {"max_tokens": 20}
    bare = client.chat.completions.create(**request)
    none, auto = (client.chat.completions.create(**request, tools=TOOLS, tool_choice=each) for each in ("none", "auto"))
    assert (none.choices, none.usage.prompt_tokens) == (bare.choices, bare.usage.prompt_tokens)
    assert auto.usage.prompt_tokens > bare.usage.prompt_tokens
    assert (bool(auto.choices[0].message.content), auto.choices[0].message.tool_calls) == (True, None)


def test_the_clients_own_message_goes_back_with_a_result(server, client):
    message = client.chat.completions.parse(**CHAT, tools=TOOLS, tool_choice=NAMED).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Fed."} for call in message.tool_calls]
    reply = client.chat.completions.create(model="tiny", messages=[*MESSAGES, message, *results], max_tokens=1)
    tokens = server.http.post("/tokenize", json={"messages": [*MESSAGES, message.model_dump(), *results]}).json()[
        "tokens"
    ]
    text = server.http.post("/detokenize", json={"tokens": tokens}).json()["text"]
    assert reply.usage.prompt_tokens == len(tokens)
    assert f'"name": "{message.tool_calls[0].function.parsed_arguments.name}"' in text
    assert "tool\nFed." in text
