"""Bad input and input past a limit: each is refused by name, and harms nobody else."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from engine.grammar.limits import MAX_REFERENCE_LEVELS, MAX_REGEX_CHARACTERS, MAX_SCHEMA_PARTS
from engine.sampling_params import MAX_BIASES
from raydeploy.api.http import limits
from tests.raydeploy.asking import MESSAGES, PROMPT, generate, post, read_events


def chat_with(**fields):
    return "/v1/chat/completions", {"messages": MESSAGES} | fields


def completion_with(**fields):
    return "/v1/completions", {"prompt": PROMPT} | fields


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


def send(server, route, body):
    return server.http.post(route, content=body if isinstance(body, bytes) else json.dumps(body))


IMPOSSIBLE = {"type": "integer", "minimum": 3, "maximum": 2}
MALFORMED = [
    ("/v1/completions", b"", "JSON"),
    ("/v1/completions", b'{"prompt": "a"', "JSON"),
    ("/v1/completions", b'{"prompt": "\xff"}', "JSON"),
    ("/v1/completions", b'{"prompt": "\\ud800"}', "lone surrogate"),
    (*chat_with(messages=[{"role": "user", "content": "a\udc00 and more"}]), "surrogate"),
    ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', "JSON"),
    ("/v1/completions", b'{"prompt": "a", "temperature": 1e999}', "JSON"),
    ("/v1/completions", b"[" * 100_000, "JSON"),
    ("/v1/completions", [], "object"),
    ("/v1/completions", {}, "prompt"),
    (*completion_with(prompt=None), "prompt"),
    (*completion_with(prompt=""), "prompt"),
    (*completion_with(prompt=[]), "prompt"),
    (*completion_with(prompt=7), "prompt"),
    (*completion_with(prompt=["a", ""]), "empty prompt"),
    (*completion_with(prompt=["a", 3]), "mixes"),
    (*completion_with(prompt=[[3], [259]]), "259"),
    (*completion_with(prompt=["a"] * (limits.PROMPTS + 1)), f"the limit is {limits.PROMPTS}"),
    (*completion_with(prompt=[3, -1]), "-1"),
    (*completion_with(prompt=[3, "a"]), "token id"),
    (*completion_with(prompt=[2**70]), "token id"),
    (*completion_with(prompt=[259], stream=True), "259"),
    (
        *completion_with(prompt="a" * 3000, stream=True),
        "3000 tokens, which leaves no room for output in the context length of 2560",
    ),
    (*completion_with(max_tokens=-1), "max_tokens"),
    (*completion_with(min_tokens=17), "min_tokens"),
    (*completion_with(max_tokens=1.5), "max_tokens"),
    (*completion_with(max_tokens=2**70), "max_tokens"),
    (*completion_with(temperature=-1), "temperature"),
    (*completion_with(temperature="hot"), "temperature"),
    (*completion_with(temperature=10**400), "temperature"),
    (*completion_with(top_p=2), "top_p"),
    (*completion_with(seed=2**64), "seed"),
    (*completion_with(stop=[""]), "stop"),
    (*completion_with(stop=[1]), "stop"),
    (*completion_with(stop_token_ids=[259]), "stop_token_ids"),
    (*completion_with(stream="yes"), "stream"),
    (*completion_with(n=0), "n is not valid"),
    (*completion_with(n=limits.N + 1), f"<= {limits.N}"),
    (*completion_with(best_of=2), "best_of is not supported"),
    (*completion_with(suffix="end"), "suffix is not supported"),
    (*completion_with(repetition_penalty=0), "repetition_penalty"),
    (*completion_with(logit_bias={"-1": 1}), "logit_bias"),
    (*completion_with(logit_bias={"259": 1}), "259"),
    (*completion_with(logit_bias={"5": 101}), "logit_bias"),
    (*completion_with(logit_bias=dict.fromkeys(range(MAX_BIASES + 1), 1)), f"the limit is {MAX_BIASES}"),
    (*completion_with(regex="("), "regex cannot be enforced"),
    (*completion_with(regex="a", ignore_eos=True), "ignore_eos"),
    (*completion_with(regex="a", json_schema={}), "cannot be used together"),
    (*completion_with(json_schema="{"), "json_schema is not valid JSON"),
    (*completion_with(json_schema={"type": "array", "uniqueItems": True}), "uniqueItems"),
    (*completion_with(structured_outputs={"choice": []}), "structured_outputs.choice"),
    (*completion_with(structured_outputs={"grammar": "a"}), "structured_outputs.grammar cannot be enforced"),
    (*completion_with(logprobs=21), "logprobs"),
    (*completion_with(echo=1), "echo"),
    (*completion_with(max_token=5), "did you mean max_tokens"),
    (*chat_with(messages=[]), "messages"),
    (*chat_with(messages="Hello"), "messages"),
    (*chat_with(messages=[{"content": "Hello"}]), "role"),
    (*chat_with(messages=[{"role": "wizard", "content": "Hello"}]), "wizard"),
    (*chat_with(messages=[{"role": "user"}]), "content"),
    (*chat_with(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
    (*chat_with(max_completion_tokens=-1), "max_completion_tokens"),
    (*chat_with(frequency_penalty=2.5), "frequency_penalty"),
    (*chat_with(tools=[{"type": "function"}]), "tools"),
    (*chat_with(tools=[tool(), tool()]), "two functions named f"),
    (*chat_with(tools=[tool(name="a b")]), "tools[0].function.name"),
    (*chat_with(tools=[tool(parameters={"type": "string"})]), "type object"),
    (*chat_with(tools=[tool(parameters={"properties": 3}, strict=True)]), "tools cannot be enforced"),
    (*chat_with(tools=[tool()], tool_choice=tool(name="g")), "not among the tools"),
    (*chat_with(tool_choice="required"), "no tools"),
    (*chat_with(top_logprobs=2), "needs logprobs"),
    (*chat_with(reasoning_effort="some"), "reasoning_effort is not valid"),
    (*chat_with(chat_template_kwargs={"chat_template": "x"}), "cannot set chat_template"),
    (*chat_with(response_format={"type": "json_schema"}), "response_format"),
    (
        *chat_with(response_format={"type": "json_schema", "json_schema": {"schema": IMPOSSIBLE}}, stream=True),
        "minimum",
    ),
    ("/generate", {}, "text or input_ids"),
    ("/generate", {"text": "a", "input_ids": [3]}, "text or input_ids"),
    ("/generate", {"input_ids": []}, "empty"),
    ("/generate", {"text": "a", "return_hidden_states": True}, "return_hidden_states"),
    ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": -1}}, "max_new_tokens"),
    ("/generate", {"text": "a", "sampling_params": {"ebnf": "a"}}, "ebnf cannot be enforced"),
    ("/abort_request", {}, "rid"),
    ("/tokenize", {}, "prompt or messages"),
    ("/detokenize", {"tokens": [-1]}, "-1"),
    ("/detokenize", {"tokens": [259]}, "259"),
]


@pytest.mark.parametrize(("route", "body", "named"), MALFORMED, ids=[named[:30] for _, _, named in MALFORMED])
def test_a_malformed_request_is_a_400_that_names_the_fault(server, route, body, named):
    response = send(server, route, body)
    assert response.status_code == 400
    error = response.json()["error"]
    assert (set(error), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
    assert named in error["message"]


def test_unknown_models_routes_and_methods_get_errors_in_the_same_shape(server, client):
    with pytest.raises(openai.NotFoundError, match="use 'tiny'") as error:
        client.chat.completions.create(model="other", messages=MESSAGES)
    assert error.value.code == "model_not_found"
    for route, status in (("/v1/embeddings", 404), ("/v1/models/other", 404), ("/v1/completions", 405)):
        response = server.http.get(route)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def nested(levels):
    return {"items": nested(levels - 1)} if levels > 1 else {}


def many_tools(count):
    return [tool(name=f"f{index}") for index in range(count)]


def references(count):
    """Each lies at a depth of four, but for the first."""
    links = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(count - 1)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count - 1): {}}}


LIMITS = {
    "stop strings": (limits.STOP_STRINGS, lambda count: completion_with(stop=["x"] * count)),
    "stop length": (limits.STOP_CHARACTERS, lambda count: completion_with(stop="x" * count)),
    "stop tokens": (limits.STOP_TOKENS, lambda count: completion_with(stop_token_ids=[5] * count)),
    "tools": (limits.TOOLS, lambda count: ("/tokenize", {"messages": MESSAGES, "tools": many_tools(count)})),
    "schema depth": (limits.SCHEMA_DEPTH, lambda count: completion_with(json_schema=nested(count))),
    "schema bytes": (limits.GRAMMAR_BYTES, lambda count: completion_with(json_schema={"title": "x" * (count - 12)})),
    "schema parts": (MAX_SCHEMA_PARTS, lambda count: completion_with(json_schema={"examples": [{}] * (count - 1)})),
    "references": (MAX_REFERENCE_LEVELS, lambda count: completion_with(json_schema=references(-(-count // 4)))),
    "regex": (MAX_REGEX_CHARACTERS, lambda count: completion_with(regex="x" * count)),
    "rid": (limits.RID_CHARACTERS, lambda count: ("/generate", {"text": "a", "rid": "x" * count})),
    "choices": (68, lambda count: completion_with(n=count, max_tokens=1)),  # all that this server's engine holds
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_at_a_limit_is_served_and_one_past_it_is_told_the_limit(server, name):
    most, request = LIMITS[name]
    server.wait_until_idle()
    route, body = request(most)
    post(server, route, **body)
    route, body = request(most + 1)
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    assert (f"<= {most}" if name == "rid" else f"the limit is {most}") in response.json()["error"]["message"]


@pytest.mark.parametrize("declared", [True, False], ids=["with its length", "chunked"])
def test_a_body_past_the_limit_is_a_413(server, declared):
    def send(size):
        body = b'{"prompt": "a"}'.ljust(size)
        return server.http.post("/v1/completions", content=body if declared else iter([body]))

    assert send(limits.BODY_BYTES).status_code == 200
    response = send(limits.BODY_BYTES + 1)
    assert response.status_code == 413
    assert str(limits.BODY_BYTES) in response.json()["error"]["message"]


def test_null_means_absent_in_every_field(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]

    def nulls(name):
        return dict.fromkeys(schemas[name]["properties"])

    for kind, (route, body) in (("ChatBody", chat_with()), ("CompletionBody", completion_with())):
        body |= {"seed": 1, "max_tokens": 9}
        padded = nulls(kind) | body | {"stream_options": nulls("StreamOptions")}
        assert post(server, route, **padded)["choices"] == post(server, route, **body)["choices"]
    padded = nulls("GenerateBody") | {"text": PROMPT}
    padded["sampling_params"] = nulls("GenerateSampling") | {"temperature": 0, "ignore_eos": True}
    assert post(server, "/generate", **padded)["text"] == generate(server)["text"]


def test_no_prompt_of_a_batch_runs_if_one_is_refused(server):
    before = server.wait_until_idle()["steps"]
    assert server.http.post("/v1/completions", json={"prompt": ["a", "b" * 3000]}).status_code == 400
    assert server.wait_until_idle()["steps"] == before


def test_a_stream_is_unharmed_by_every_bad_request_sent_beside_it(server, plain):
    body = {"prompt": PROMPT, "max_tokens": 400, "temperature": 0, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as stream, ThreadPoolExecutor(8) as pool:
        assert {response.status_code for response in pool.map(lambda case: send(server, *case[:2]), MALFORMED)} == {400}
        events = read_events(stream.read().decode().removesuffix("data: [DONE]\n\n"))
    assert "".join(each["choices"][0]["text"] for each in events) == plain(PROMPT, max_tokens=400, temperature=0).text


def test_others_are_served_while_a_huge_prompt_is_tokenised(server):
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(server.http.post, "/v1/completions", json={"prompt": "word " * 600_000})
        served = 0
        while not huge.done():
            served += len(generate(server, max_new_tokens=1)["output_ids"])
    assert "has 3000000 tokens" in huge.result().json()["error"]["message"]
    # On a blocked loop, only those sent before the body had arrived would be.
    assert served > 20
