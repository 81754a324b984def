"""The routes that are not OpenAI's: /generate, /abort_request, /tokenize and /detokenize."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.raydeploy.asking import ENDLESS, MESSAGES, PROMPT, events_of, generate, post
from tests.raydeploy.processes import wait_for


def test_generate_reports_ids_a_stop_token_and_speculation(server):
    full = generate(server, max_new_tokens=50)
    ids = full["output_ids"]
    meta = full["meta_info"]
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


def test_sglangs_names_reach_the_engine(server, plain):
    stops = [*range(5, 259, 5)]
    reply = generate(server, temperature=1.5, sampling_seed=3, min_new_tokens=30, stop_token_ids=stops)
    expected = plain(PROMPT, temperature=1.5, seed=3, min_tokens=30, stop_token_ids=stops, max_tokens=128)
    assert reply["output_ids"] == expected.token_ids
    assert len(expected.token_ids) > 30


def test_a_request_may_do_without_the_draft(server):
    drafted = generate(server, max_new_tokens=40)
    alone = generate(server, max_new_tokens=40, speculate=False)
    assert drafted["output_ids"] == alone["output_ids"]
    assert ("spec_verify_ct" in drafted["meta_info"], "spec_verify_ct" in alone["meta_info"]) == (True, False)


def test_a_batch_gives_a_list_in_order(server, plain, tokenizer):
    texts = ["One", "Two"]
    sampling = {"temperature": 0, "max_new_tokens": 9, "ignore_eos": True, "n": 2}
    expected = [plain(text, temperature=0, max_tokens=9).token_ids for text in texts for _ in range(2)]
    for source in ({"text": texts}, {"input_ids": [*map(tokenizer.encode, texts)]}):
        replies = post(server, "/generate", sampling_params=sampling, **source)
        assert [(each["index"], each["output_ids"]) for each in replies] == [*enumerate(expected)]


def test_logprobs_come_in_sglangs_form_streamed_or_not(server, plain, tokenizer):
    body = {"text": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 30, "ignore_eos": True}}
    body |= {"return_logprob": True, "logprob_start_len": 3, "top_logprobs_num": 2, "return_text_in_logprobs": True}
    expected = plain(PROMPT, temperature=0, max_tokens=30, logprobs=2, prompt_logprobs=2)
    for reply in (post(server, "/generate", **body), events_of(server, "/generate", **body)[-1]):
        meta = reply["meta_info"]
        for side, tokens, scores in (
            ("input", tokenizer.encode(PROMPT)[3:], expected.prompt_logprobs[2:]),
            ("output", expected.token_ids, expected.logprobs),
        ):
            values, ids, _ = zip(*meta[f"{side}_token_logprobs"], strict=True)
            assert (list(ids), values) == (tokens, pytest.approx([each.chosen for each in scores], abs=1e-3))
            tops = [[token for _, token, _ in top] for top in meta[f"{side}_top_logprobs"]]
            assert tops == [[token for token, _ in each.top] for each in scores]
        assert "".join(text for _, _, text in meta["input_token_logprobs"]) == PROMPT[3:]


def test_an_abort_ends_the_named_reply_with_what_it_had_and_spares_others(server):
    sampling = {"max_new_tokens": 2500, "ignore_eos": True, "n": 2}
    server.wait_until_idle()
    with ThreadPoolExecutor() as pool:
        named = pool.submit(post, server, "/generate", text=PROMPT, sampling_params=sampling, rid="mine")
        other = pool.submit(post, server, "/v1/completions", **ENDLESS)
        wait_for(lambda: server.stats()["running"] == 3)
        assert post(server, "/abort_request", rid="nobody's") == {"aborted": 0}
        assert post(server, "/abort_request", rid="mine") == {"aborted": 2}
        for meta in (each["meta_info"] for each in named.result()):
            assert (meta["id"], meta["finish_reason"]) == ("mine", {"type": "abort"})
        wait_for(lambda: server.stats()["running"] == 1)
        assert post(server, "/abort_request", abort_all=True) == {"aborted": 1}
        assert other.result()["choices"][0]["finish_reason"] == "abort"
    assert server.wait_until_idle()["active_pages"] == 0


def test_a_chat_stream_is_aborted_by_its_id(server, client):
    chunks = client.chat.completions.create(model="tiny", messages=MESSAGES, stream=True, logit_bias={"2": -100})
    assert post(server, "/abort_request", rid=next(chunks).id) == {"aborted": 1}
    assert [*chunks][-1].choices[0].finish_reason == "abort"


def test_tokenize_gives_the_prompt_that_a_chat_runs_and_detokenize_undoes_it(server):
    body = {"messages": MESSAGES, "tools": [{"type": "function", "function": {"name": "wait"}}]}
    body["chat_template_kwargs"] = {"enable_thinking": True}
    counted = post(server, "/tokenize", **body)
    assert counted["count"] == post(server, "/v1/chat/completions", **body, max_tokens=1)["usage"]["prompt_tokens"]
    text = post(server, "/detokenize", tokens=counted["tokens"])["text"]
    assert '"wait"' in text
    assert text.endswith("Hello there<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert post(server, "/tokenize", prompt=text) == counted
    assert "<|" not in post(server, "/detokenize", tokens=counted["tokens"], skip_special_tokens=True)["text"]
