"""OpenAI's sampling options through the official client. The server has a draft, and `plain` has none."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engine.support import load_oracle
from tests.raydeploy.asking import GREEDY, MESSAGES, PROMPT, STREAMED, accepted, events_of, post
from tests.tiny import EOS


@pytest.fixture(scope="module")
def oracle(served_model):
    """transformers' log-probabilities after each token."""
    model = load_oracle(served_model)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)


def texts_of(chunks):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    return [texts[index] for index in range(len(texts))]


def test_four_seeded_choices_differ_and_repeat_streamed_or_not(client, plain):
    request = {"model": "tiny", "messages": MESSAGES, "n": 4, "seed": 5, "max_tokens": 40, "temperature": 1}
    request["extra_body"] = {"ignore_eos": True}
    first, second = (client.chat.completions.create(**request) for _ in range(2))
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [[choice.message.content for choice in each.choices] for each in (first, second, streamed)]
    assert texts[0] == texts[1] == texts[2]
    assert len(set(texts[0])) == 4
    assert texts[0][0] == plain(MESSAGES, seed=5, max_tokens=40).text
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (
        plain(MESSAGES, max_tokens=0).prompt_tokens,
        160,
    )
    assert accepted(first) > 0


def test_each_prompt_of_a_batch_gets_the_choices_that_it_gets_alone(client, tokenizer):
    prompts = ["One", "Two more", "3"]
    request = {"model": "tiny", "n": 2, "seed": 1, "max_tokens": 12}
    alone = [text for prompt in prompts for text in texts_of([client.completions.create(prompt=prompt, **request)])]
    assert len(set(alone)) == 6
    for batch in (prompts, [*map(tokenizer.encode, prompts)]):
        whole = client.completions.create(prompt=batch, **request)
        assert texts_of([whole]) == texts_of(client.completions.create(prompt=batch, **request, **STREAMED)) == alone
        assert whole.usage.prompt_tokens == 12


@pytest.mark.parametrize(
    "option",
    [
        {"frequency_penalty": 0.7},
        {"presence_penalty": 1.5},
        {"repetition_penalty": 1.2},
        {"logit_bias": dict.fromkeys(range(3, 259, 3), -100)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_penalty_counts_every_accepted_token(client, plain, option):
    fields = {"ignore_eos": True} | option
    reply = client.completions.create(model="tiny", prompt=PROMPT, max_tokens=120, temperature=0, extra_body=fields)
    assert reply.choices[0].text == plain(PROMPT, max_tokens=120, temperature=0, **option).text
    assert reply.choices[0].text != plain(PROMPT, max_tokens=120, temperature=0).text
    assert accepted(reply) > 0


def test_the_end_comes_right_after_min_tokens(client):
    request = {"model": "tiny", "prompt": PROMPT, "max_tokens": 60, "temperature": 0, "logit_bias": {EOS: 100}}
    replies = [client.completions.create(**request, extra_body={"min_tokens": least}) for least in range(17, 24)]
    assert [(each.usage.completion_tokens, each.choices[0].finish_reason) for each in replies] == [
        (least + 1, "stop") for least in range(17, 24)
    ]
    assert accepted(*replies) > 0


def test_a_stop_string_waits_for_min_tokens(client, plain):
    stop = plain(PROMPT, max_tokens=10, temperature=0).text.strip("\ufffd")[0]
    request = {"model": "tiny", "prompt": PROMPT, "max_tokens": 60, "temperature": 0, "stop": stop}
    reply = client.completions.create(**request, extra_body={"min_tokens": 20, "ignore_eos": True})
    assert reply.usage.completion_tokens > 20
    assert stop in reply.choices[0].text


def test_the_models_own_sampling_defaults_hold_unless_a_request_sets_them(server, plain):
    def text(**fields):
        body = {"prompt": PROMPT, "seed": 2, "max_tokens": 60, "ignore_eos": True}
        return post(server, "/v1/completions", **body, **fields)["choices"][0]["text"]

    assert server.http.get("/server_info").json()["sampling_defaults"] == {"temperature": 0.7}
    assert text() == text(temperature=None) == plain(PROMPT, seed=2, max_tokens=60, temperature=0.7).text
    assert text() != text(temperature=1) == plain(PROMPT, seed=2, max_tokens=60).text


def test_chat_logprobs_are_the_targets_for_every_token_in_a_mixed_batch(client, plain, tokenizer, oracle):
    def ask(fields, stream):
        request = {"messages": MESSAGES, "max_tokens": 50, **GREEDY, **fields}
        if not stream:
            return client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.until_done().current_completion_snapshot

    wanted = [{}, {"logprobs": True}, {"logprobs": True, "top_logprobs": 0}, {"logprobs": True, "top_logprobs": 5}] * 2
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, wanted, [False] * 4 + [True] * 4))
    prompt = tokenizer.encode_chat(MESSAGES)
    tokens = plain(MESSAGES, max_tokens=50, temperature=0).token_ids
    rows = oracle(prompt + tokens[:-1])[len(prompt) - 1 :]
    for fields, reply in zip(wanted, replies, strict=True):
        assert accepted(reply) > 0
        if not fields:
            assert reply.choices[0].logprobs is None
            continue
        for entry, token, row in zip(reply.choices[0].logprobs.content, tokens, rows, strict=True):
            values, ids = row.topk(fields.get("top_logprobs", 0))
            assert bytes(entry.bytes) == tokenizer.spelling(token)
            assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
            assert [bytes(each.bytes) for each in entry.top_logprobs] == [*map(tokenizer.spelling, ids.tolist())]
            assert [each.logprob for each in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)


@pytest.mark.parametrize("max_tokens", [0, 20])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt_as_transformers_does(client, plain, tokenizer, oracle, max_tokens, as_ids):
    text = "A café, " * 80  # longer than a prefill chunk
    ids = tokenizer.encode(text)
    expected = plain(text, max_tokens=max_tokens, temperature=0)
    request = {"prompt": ids if as_ids else text, "max_tokens": max_tokens, "echo": True, "logprobs": 2, **GREEDY}
    (choice,) = client.completions.create(**request).choices
    assert (choice.text, choice.finish_reason) == (text + expected.text, "length")
    tokens = ids + expected.token_ids
    scores = choice.logprobs
    rows = oracle(tokens[:-1])
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)
    for token, offset in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False):
        assert choice.text.startswith("é" if token.startswith("bytes:") else token, offset)

    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(each.text for each in chunks) == choice.text
    for name in ("tokens", "text_offset"):
        assert [x for each in chunks if each.logprobs for x in getattr(each.logprobs, name)] == getattr(scores, name)


def test_marked_chunks_hold_exactly_the_accepted_drafts(server):
    body = {"prompt": PROMPT, "max_tokens": 80, "temperature": 0, "regex": "[ -~]{100}"}  # a token is a character
    *events, last = events_of(
        server, "/v1/completions", **body, stream_options={"mark_drafts": True, "include_usage": True}
    )
    choices = [event["choices"][0] for event in events]
    assert "".join(each["text"] for each in choices) == post(server, "/v1/completions", **body)["choices"][0]["text"]
    drafted = sum(len(each["text"]) for each in choices if each.get("drafted"))
    assert drafted == last["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
