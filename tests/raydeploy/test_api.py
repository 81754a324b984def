"""The HTTP API of a running server, on a tiny model with a draft."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine import LLM, SamplingParams
from engine.text import Tokenizer
from tests.raydeploy.processes import send_without_reading, wait_for

PROMPT = "Once upon a time"
MESSAGES = [{"role": "user", "content": "Hello there"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
ENDLESS = {"prompt": PROMPT, "max_tokens": 2500, "ignore_eos": True, "temperature": 1.5}


@pytest.fixture(scope="module")
def plain(tiny_model):
    """The same model in this process, without a draft."""
    llm = LLM(model=str(tiny_model), device="cpu", max_total_tokens=8192)
    return lambda prompt, **params: llm.generate([prompt], SamplingParams(ignore_eos=True, **params))[0]


def generate(server, **sampling):
    body = {"text": PROMPT, "sampling_params": {"temperature": 0, "ignore_eos": True} | sampling}
    return server.http.post("/generate", json=body).raise_for_status().json()


def test_a_completion_equals_the_engine_without_a_draft(client, plain):
    reply = client.completions.create(prompt=PROMPT, max_tokens=80, **GREEDY)
    assert reply.choices[0].text == plain(PROMPT, max_tokens=80, temperature=0).text
    assert (reply.model, reply.object, reply.choices[0].finish_reason) == ("tiny", "text_completion", "length")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (16, 80, 96)
    assert usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert usage.completion_tokens_details.rejected_prediction_tokens > 0


def test_a_streamed_chat_joins_to_the_whole_one(client, plain, tiny_model):
    whole = client.chat.completions.create(messages=MESSAGES, max_completion_tokens=60, **GREEDY)
    *chunks, last = client.chat.completions.create(messages=MESSAGES, max_tokens=60, **GREEDY, **STREAMED)
    expected = plain(Tokenizer(tiny_model).encode_chat(MESSAGES), max_tokens=60, temperature=0).text
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 60)
    assert last.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("sampling", [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_sampling_fields_reach_the_engine(client, plain, sampling):
    reply = client.completions.create(
        model="default", prompt=PROMPT, max_tokens=40, temperature=2, seed=7, extra_body=sampling | {"ignore_eos": True}
    )
    assert reply.choices[0].text == plain(PROMPT, max_tokens=40, temperature=2, seed=7, **sampling).text


def test_other_spellings_of_a_request_mean_the_same(server, client, tiny_model):
    def text(**fields):
        return client.completions.create(**GREEDY, **fields).choices[0].text

    def chat(messages):
        return client.chat.completions.create(messages=messages, max_tokens=20, **GREEDY)

    ids = Tokenizer(tiny_model).encode(PROMPT)
    assert text(prompt=ids) == text(prompt=[ids]) == text(prompt=[PROMPT]) == text(prompt=PROMPT, max_tokens=16)
    assert text(prompt=PROMPT, n=1, stop=None, logprobs=None, presence_penalty=0.0, user="me") == text(prompt=PROMPT)
    parts, whole = chat([{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]), chat(MESSAGES)
    assert (parts.choices, parts.usage.prompt_tokens) == (whole.choices, whole.usage.prompt_tokens)


def test_a_stop_string_anywhere_in_an_accepted_run_cuts_the_text_there(server, client, tiny_model):
    full, tokenizer = generate(server, max_new_tokens=60), Tokenizer(tiny_model)
    text, ids = full["text"], full["output_ids"]
    assert full["meta_info"]["spec_num_correct_drafts"] > 10
    stops = {text[start : start + size] for start in range(len(text) - 8) for size in (1, 7)}
    # Only the end of a text shows whether its last bytes are a broken character.
    stops = [stop for stop in stops if not stop.endswith("\ufffd")]
    assert len(stops) > 15
    for stop in stops:
        tokens = next(count for count in range(1, 61) if stop in tokenizer.decode(ids[:count]))
        request = {"prompt": PROMPT, "max_tokens": 60, "stop": ["never said", stop], **GREEDY}
        whole = client.completions.create(**request)
        *chunks, last = client.completions.create(**request, **STREAMED)
        assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
        assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
        assert whole.usage.completion_tokens == last.usage.completion_tokens == tokens


def test_a_stop_string_ends_the_request_in_the_engine(server):
    stop = generate(server, max_new_tokens=10)["text"].strip("\ufffd")[0]
    before = server.wait_until_idle()["steps"]
    assert generate(server, max_new_tokens=2500, stop=stop)["meta_info"]["finish_reason"]["matched"] == stop
    assert server.wait_until_idle()["steps"] - before < 2500 / 5


def test_generate_reports_ids_a_stop_token_and_speculation(server):
    full = generate(server, max_new_tokens=50)
    ids, meta = full["output_ids"], full["meta_info"]
    assert meta["finish_reason"] == {"type": "length", "length": 50}
    assert 1 + meta["spec_verify_ct"] + meta["spec_num_correct_drafts"] == meta["completion_tokens"] == len(ids)
    assert meta["spec_accept_length"] > 1
    cut = generate(server, max_new_tokens=50, stop_token_ids=[ids[20]])
    assert cut["output_ids"] == ids[: ids.index(ids[20]) + 1]
    assert cut["meta_info"]["finish_reason"] == {"type": "stop", "matched": ids[20]}


def test_a_streamed_generate_ends_with_the_whole_reply(server):
    body = {"text": PROMPT, "stream": True, "sampling_params": {"temperature": 0, "ignore_eos": True}}
    *events, done = server.http.post("/generate", json=body).text.removesuffix("\n\n").split("\n\n")
    texts = [json.loads(event.removeprefix("data: "))["text"] for event in events]
    assert done == "data: [DONE]"
    assert texts[-1] == generate(server)["text"]
    assert all(texts[-1].startswith(text) for text in texts)


def test_concurrent_streams_each_get_their_own_text(client, plain):
    def stream(number):
        chunks = client.completions.create(prompt=f"Story {number}", max_tokens=24, stream=True, **GREEDY)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(32) as pool:
        texts = list(pool.map(stream, range(32)))
    assert texts == [plain(f"Story {number}", max_tokens=24, temperature=0).text for number in range(32)]


def test_64_streams_share_a_round_and_a_full_queue_answers_429(server, client):
    server.wait_until_idle()
    with contextlib.ExitStack() as clients:
        for _ in range(64):
            clients.enter_context(send_without_reading(server.port, ENDLESS | {"stream": True}))
        wait_for(lambda: server.stats()["largest_round"] == 64)
        with contextlib.ExitStack() as queued:
            for number in range(4):
                queued.enter_context(send_without_reading(server.port, ENDLESS | {"stream": number % 2 == 0}))
            wait_for(lambda: server.stats()["waiting"] == 4)
            for stream in (False, True):
                with pytest.raises(openai.RateLimitError, match="full") as refusal:
                    client.completions.create(model="tiny", prompt=PROMPT, stream=stream)
                assert refusal.value.response.headers["retry-after"]
            assert server.http.get("/health").status_code == 200
        # Those who left the queue are gone while all the others still run.
        wait_for(lambda: server.stats()["waiting"] == 0)
        assert server.stats()["running"] == 64
    assert server.wait_until_idle()["active_pages"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_request_and_its_pages_return(server, stream):
    before = server.wait_until_idle()["steps"]
    with send_without_reading(server.port, ENDLESS | {"stream": stream}):
        wait_for(lambda: server.stats()["active_pages"])
    stats = server.wait_until_idle()
    assert stats["steps"] - before < ENDLESS["max_tokens"] / 5
    assert stats["free_pages"] + stats["cached_pages"] == server.engine()["report"]["pages"]


def test_clients_that_leave_before_an_engine_has_their_requests_leave_none_running(server):
    before = server.wait_until_idle()["steps"]
    for number in range(200):
        with send_without_reading(server.port, ENDLESS | {"stream": number % 2 == 0}):
            time.sleep(number % 10 / 1000)  # so that they leave at each stage of the way there
    assert server.wait_until_idle()["active_pages"] == 0
    # A request that had been forgotten would have been given to the engine by now, and would run to its end.
    generate(server, max_new_tokens=10)
    stats = server.stats()
    assert stats["running"] + stats["waiting"] == 0
    assert stats["steps"] - before < ENDLESS["max_tokens"] / 5


def chat_with(**fields):
    return "/v1/chat/completions", {"messages": MESSAGES} | fields


def completion_with(**fields):
    return "/v1/completions", {"prompt": PROMPT} | fields


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/v1/completions", b"", "JSON"),
        ("/v1/completions", b'{"prompt": "a"', "JSON"),
        ("/v1/completions", b'{"prompt": "\xff"}', "JSON"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', "JSON"),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', "JSON"),
        ("/v1/completions", b'{"prompt": "a", "temperature": 1e999}', "JSON"),
        pytest.param("/v1/completions", b"[" * 100_000, "JSON", id="deep nesting"),
        ("/v1/completions", [], "object"),
        ("/v1/completions", {}, "prompt"),
        (*completion_with(prompt=None), "prompt"),
        (*completion_with(prompt=""), "prompt"),
        (*completion_with(prompt=[]), "prompt"),
        (*completion_with(prompt=7), "prompt"),
        (*completion_with(prompt=["a", "b"]), "2 prompts"),
        (*completion_with(prompt=[3, -1]), "-1"),
        (*completion_with(prompt=[3, "a"]), "token id"),
        (*completion_with(prompt=[2**70]), "token id"),
        (*completion_with(prompt=[259], stream=True), "259"),
        (*completion_with(prompt="a" * 3000, stream=True), "3000 tokens"),
        (*completion_with(max_tokens=0), "max_tokens"),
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
        (*completion_with(n=2), "n is not supported"),
        (*completion_with(logprobs=0), "logprobs"),
        (*completion_with(echo=True), "echo"),
        (*completion_with(max_token=5), "did you mean max_tokens"),
        (*chat_with(messages=[]), "messages"),
        (*chat_with(messages="Hello"), "messages"),
        (*chat_with(messages=[{"content": "Hello"}]), "role"),
        (*chat_with(messages=[{"role": "wizard", "content": "Hello"}]), "wizard"),
        (*chat_with(messages=[{"role": "user"}]), "content"),
        (*chat_with(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
        (*chat_with(max_completion_tokens=-1), "max_completion_tokens"),
        (*chat_with(frequency_penalty=0.5), "frequency_penalty"),
        (*chat_with(tools=[{"type": "function"}]), "tools"),
        (*chat_with(response_format={"type": "json_object"}), "response_format"),
        ("/generate", {}, "text or input_ids"),
        ("/generate", {"text": "a", "input_ids": [3]}, "text or input_ids"),
        ("/generate", {"input_ids": []}, "empty"),
        ("/generate", {"text": "a", "return_logprob": True}, "return_logprob"),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 0}}, "max_new_tokens"),
        ("/generate", {"text": "a", "sampling_params": {"regex": "a+"}}, "regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_a_400_that_names_the_fault(server, route, body, named):
    response = server.http.post(route, content=body if isinstance(body, bytes) else json.dumps(body))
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


def test_the_server_describes_itself(server, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("default").id] == ["tiny"]
    server.wait_until_idle()
    info = server.http.get("/server_info").json()
    assert info["settings"]["max_running_requests"] == 64
    (engine,) = info["engines"]
    (shard,) = engine["shards"]
    assert shard["rank"] == 0
    assert len({shard["pid"], engine["pid"], engine["orchestrator_pid"]} & {p.pid for p in server.processes()}) == 3
    metrics = {each.name: each.samples for each in text_string_to_metric_families(server.http.get("/metrics").text)}
    for name in ("outrider_requests_running", "outrider_requests_waiting"):
        assert [(each.labels, each.value) for each in metrics[name]] == [({"replica": engine["replica"]}, 0)]
    pages = {each.labels["state"]: each.value for each in metrics["outrider_kv_pages"]}
    assert (pages["free"] + pages["cached"], pages["active"]) == (engine["report"]["pages"], 0)
