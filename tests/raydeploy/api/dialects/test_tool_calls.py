"""Slips, odd histories and the chat settings, from the request's body to the reply's."""

import json

import pytest

from tests.raydeploy.api.dialects.scripted import call

ASKED = [{"role": "user", "content": "Save a note"}]
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": TEXT}}]


def chat(api, messages=ASKED, **fields):
    (choice,) = api.post("/v1/chat/completions", messages=messages, tools=TOOLS, **fields)["choices"]
    return choice


def arguments_of(choice):
    return [each["function"]["arguments"] for each in choice["message"]["tool_calls"]]


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>\n{"name": "save", "arguments": {"text": "a\nb"}}\n</tool_call>',
        '<tool_call>\n{"name": "save", "arguments": {"text": "a\\nb"',
        "<think>I will save it.\n" + call("save", text="a\nb"),
    ],
)
def test_a_call_with_a_slip_reaches_every_dialect_as_valid_json(api, reply):
    api.will_say(reply, reply, reply, reply)
    choice = chat(api)
    assert (arguments_of(choice), choice["finish_reason"]) == (['{"text": "a\\nb"}'], "tool_calls")

    chunks = api.openai.chat.completions.create(model="tiny", messages=ASKED, tools=TOOLS, stream=True)
    deltas = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(each.function.arguments for each in deltas) == '{"text": "a\\nb"}'

    response = api.post("/v1/responses", input="Save", tools=[{"type": "function", "name": "save", "parameters": TEXT}])
    assert json.loads(response["output"][-1]["arguments"]) == {"text": "a\nb"}
    message = api.post("/v1/messages", messages=ASKED, max_tokens=99, tools=[{"name": "save", "input_schema": TEXT}])
    assert message["content"][-1]["input"] == {"text": "a\nb"}


def test_our_own_call_that_was_cut_short_can_be_sent_back(api):
    api.will_say(call("save", text="The Tagus is the longest river of the Iberian Peninsula"))
    cut = chat(api, max_tokens=22)
    assert cut["finish_reason"] == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments_of(cut)[0])

    result = {"role": "tool", "tool_call_id": cut["message"]["tool_calls"][0]["id"], "content": "bad arguments"}
    assert chat(api, [*ASKED, cut["message"], result])["message"]["content"] == "Fine."
    assert '{"name": "save", "arguments": {}}' in api.prompt


def test_reasoning_under_vllms_name_reaches_the_template(api):
    messages = [*ASKED, {"role": "assistant", "content": None, "reasoning": "PLAN"}]
    tokens = api.post("/tokenize", messages=messages)["tokens"]
    assert "<think>PLAN</think>" in api.tokenizer.decode(tokens)


def test_a_stop_string_may_be_a_special_token(api):
    api.will_say("Saved.<|im_start|>user\nThanks")
    choice = chat(api, stop="<|im_start|>")
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Saved.", "stop")


def test_a_tool_that_is_not_strict_is_served_without_a_pattern_that_cannot_be_enforced(api):
    address = {"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}
    function = {"name": "send_mail", "parameters": {"type": "object", "properties": {"to": address}}}
    body = {"messages": ASKED, "tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
    api.post("/v1/chat/completions", **body)
    assert "send_mail" in api.request.params.grammar

    function["strict"] = True
    assert api.http.post("/v1/chat/completions", json=body).status_code == 400
