"""Well-typed requests get past the first checks, which is where a fuzzer that works from the OpenAPI page stops."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.raydeploy.asking import read_events

WORDS = st.sampled_from(["a", "é😀", "\0", "\n", '"', "\\", "/", ">", "</think>", "<tool_call>", "<|im_end|>", "%s{{"])
TOKENS = st.integers(0, 258)
KEYWORDS = ["type", "enum", "const", "required", "items", "anyOf", "$ref", "pattern", "format", "minimum", "maxLength"]
VALUES = st.sampled_from(["string", "object", "array", "number", "#", "date", 0, 2, -1.5, 2**70, True, None]) | WORDS
SCHEMAS = st.recursive(
    st.dictionaries(st.sampled_from(KEYWORDS), VALUES | st.lists(VALUES, max_size=2), max_size=2),
    lambda inner: st.fixed_dictionaries({"properties": st.dictionaries(WORDS, inner | VALUES, max_size=2)}),
    max_leaves=3,
)
SAMPLING = {
    "n": st.integers(1, 3),
    "temperature": st.sampled_from([0, 5e-324, 1e-38, 1, 1e308]),
    "top_p": st.sampled_from([0, 1e-300, 0.5]),
    "top_k": st.sampled_from([-1, 1, 260, 2**31 - 1]),
    "min_p": st.sampled_from([1e-300, 1]),
    "seed": st.sampled_from([-(2**63), 0, 2**64 - 1]),
    "min_tokens": st.sampled_from([0, 12]),
    "frequency_penalty": st.sampled_from([-2, 2]),
    "repetition_penalty": st.sampled_from([0.01, 100]),
    "logit_bias": st.dictionaries(TOKENS.map(str), st.sampled_from([-100, 100]), max_size=3),
    "stop": st.lists(WORDS, max_size=2),
    "stop_token_ids": st.lists(TOKENS, max_size=3) | st.just([*range(259)]),
    "stream": st.booleans(),
    "stream_options": st.just({"include_usage": True, "mark_drafts": True}),
    "structured_outputs": st.one_of(
        st.fixed_dictionaries({"json": SCHEMAS}),
        st.fixed_dictionaries({"regex": WORDS | st.just("")}),
        st.fixed_dictionaries({"choice": st.lists(WORDS | st.just(""), min_size=1, max_size=2)}),
    ),
}
FUNCTIONS = st.fixed_dictionaries({"name": st.just("f"), "parameters": SCHEMAS, "strict": st.booleans()})
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": WORDS})
CHATS = st.fixed_dictionaries(
    {"messages": st.lists(MESSAGES, min_size=1, max_size=3), "max_tokens": st.sampled_from([12, 0, 1])},
    optional=SAMPLING
    | {
        "logprobs": st.just(True),
        "tools": st.tuples(st.fixed_dictionaries({"type": st.just("function"), "function": FUNCTIONS})),
        "tool_choice": st.sampled_from(["auto", "required"]),
        "parallel_tool_calls": st.just(False),
        "chat_template_kwargs": st.fixed_dictionaries({"enable_thinking": VALUES}),
    },
)
COMPLETIONS = st.fixed_dictionaries(
    {
        "prompt": WORDS | st.lists(WORDS | st.lists(TOKENS, min_size=1, max_size=4), min_size=1, max_size=2),
        "max_tokens": st.sampled_from([12, 0, 1]),
    },
    optional=SAMPLING | {"echo": st.just(True), "logprobs": st.sampled_from([0, 20])},
)


@pytest.mark.slow
def test_any_mix_of_extreme_values_is_served_or_refused(server):
    statuses = []

    @settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
    @given(CHATS | COMPLETIONS)
    def send(body):
        response = server.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
        statuses.append(response.status_code)
        assert response.status_code in (200, 400), response.text
        if response.status_code == 400:
            assert response.json()["error"]["param"], response.text
        elif body.get("stream"):
            assert not any("error" in each for each in read_events(response.text.removesuffix("data: [DONE]\n\n")))

    send()
    assert statuses.count(200) > len(statuses) / 3
    assert server.wait_until_idle()["active_pages"] == 0
