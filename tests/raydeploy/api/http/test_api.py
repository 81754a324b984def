"""The HTTP API of a running server, on a tiny model with a draft."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from raydeploy.api.dialects.registry import DIALECTS
from tests.raydeploy.asking import ENDLESS, GREEDY, MESSAGES, PROMPT, STREAMED, generate
from tests.raydeploy.processes import send_without_reading, wait_for


def test_a_completion_equals_the_engine_without_a_draft(client, plain):
    reply = client.completions.create(prompt=PROMPT, max_tokens=80, **GREEDY)
    assert reply.choices[0].text == plain(PROMPT, max_tokens=80, temperature=0).text
    assert (reply.model, reply.object, reply.choices[0].finish_reason) == ("tiny", "text_completion", "length")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (16, 80, 96)
    assert usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert usage.completion_tokens_details.rejected_prediction_tokens > 0


def test_a_streamed_chat_joins_to_the_whole_one(client, plain, tokenizer):
    whole = client.chat.completions.create(messages=MESSAGES, max_completion_tokens=60, **GREEDY)
    *chunks, last = client.chat.completions.create(messages=MESSAGES, max_tokens=60, **GREEDY, **STREAMED)
    expected = plain(tokenizer.encode_chat(MESSAGES), max_tokens=60, temperature=0).text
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


def test_other_spellings_of_a_request_mean_the_same(server, client, tokenizer):
    def text(**fields):
        return client.completions.create(**GREEDY, **fields).choices[0].text

    def chat(messages):
        return client.chat.completions.create(messages=messages, max_tokens=20, **GREEDY)

    ids = tokenizer.encode(PROMPT)
    assert text(prompt=ids) == text(prompt=[ids]) == text(prompt=[PROMPT]) == text(prompt=PROMPT, max_tokens=16)
    assert text(prompt=PROMPT, n=1, stop=None, logprobs=None, presence_penalty=0.0, user="me") == text(prompt=PROMPT)
    system, developer = (chat([{"role": role, "content": "Hi"}, *MESSAGES]) for role in ("system", "developer"))
    assert (system.choices, system.usage.prompt_tokens) == (developer.choices, developer.usage.prompt_tokens)
    parts = chat([{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}])
    whole = chat(MESSAGES)
    assert (parts.choices, parts.usage.prompt_tokens) == (whole.choices, whole.usage.prompt_tokens)


def test_a_stop_string_anywhere_in_an_accepted_run_cuts_the_text_there(server, client, tokenizer):
    full = generate(server, max_new_tokens=60)
    text = full["text"]
    ids = full["output_ids"]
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
    assert server.wait_until_idle()["steps"] - before < ENDLESS["max_tokens"] / 5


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


def test_each_route_answers_its_openapi_example_as_described(server):
    assert "openapi.json" in server.http.get("/docs").text
    spec = server.http.get("/openapi.json").json()
    assert {*DIALECTS, "/v1/messages/count_tokens", "/tokenize", "/health"} <= set(spec["paths"])
    operations = [(path, *each) for path, entries in spec["paths"].items() for each in entries.items()]
    for path, method, entry in operations:
        server.wait_until_idle()  # or /flush_cache may find an earlier example's request
        sent = entry.get("requestBody", {}).get("content", {}).get("application/json")
        response = server.http.request(method, path.format(name="default"), json=sent and sent["example"])
        # This server has no key, so only the admin routes are guarded, and they are off.
        assert response.status_code == (403 if "security" in entry else 200), response.text
        described = entry["responses"]["4XX" if "security" in entry else "200"]["content"]
        if sent:
            jsonschema.validate(sent["example"], sent["schema"] | {"components": spec["components"]})
        if (kind := response.headers["content-type"].partition(";")[0]) == "application/json":
            jsonschema.validate(response.json(), described[kind]["schema"] | {"components": spec["components"]})
        assert kind in described
