"""/metrics and the log, against what clients saw."""

import re
from collections import Counter

import pytest

from tests.raydeploy.asking import ENDLESS, post, scrape
from tests.raydeploy.processes import ROOT, send_without_reading, wait_for


@pytest.fixture
def growth(server):
    """Of a metric since the test began, over the series that have all the given label values."""
    server.wait_until_idle()
    before = scrape(server.http)

    def of(name, *labels):
        now = scrape(server.http)[name]
        return sum(value - before[name].get(key, 0) for key, value in now.items() if set(labels) <= set(key))

    return of


def test_the_counts_are_those_of_the_replies(server, growth):
    body = {"prompt": "Counted words. " * 5, "max_tokens": 40, "ignore_eos": True, "temperature": 0}
    usages = [post(server, "/v1/completions", **body)["usage"] for _ in range(2)]
    used = Counter()
    for usage in usages:
        used.update(usage["prompt_tokens_details"] | usage["completion_tokens_details"])
    assert growth("prompt_tokens_total") == 2 * usages[0]["prompt_tokens"]
    assert growth("cached_tokens_total") == used["cached_tokens"] > 0
    assert (growth("output_tokens_total"), growth("inter_token_seconds_count")) == (80, 78)
    for name in ("first_token_seconds_count", "request_seconds_count", "queue_seconds_count", "finished_total"):
        assert growth(name) == 2, name
    assert growth("finished_total", "length") == growth("http_responses_total", "/v1/completions", "200") == 2
    assert growth("request_seconds_bucket", "+Inf") == 2
    waited = growth("first_token_seconds_sum") + growth("inter_token_seconds_sum")
    assert 0 < growth("queue_seconds_sum") < growth("first_token_seconds_sum") < waited < growth("request_seconds_sum")

    # The engine also counts a round that was under way when its request ended.
    rounds = growth("rounds_total", "4")
    accepted = growth("drafts_accepted_total")
    assert rounds == growth("round_seconds_count") == growth("drafts_verified_total", "1")
    assert accepted >= used["accepted_prediction_tokens"] > 0
    assert growth("round_tokens_total") == growth("round_requests_total") + accepted


def test_a_client_that_leaves_is_an_abort(server, growth):
    with send_without_reading(server.port, ENDLESS | {"stream": True}):
        wait_for(lambda: growth("output_tokens_total"))
        assert growth("requests_open") == 1
    wait_for(lambda: growth("finished_total", "abort") == 1)
    assert growth("requests_open") == 0


def test_no_label_holds_a_clients_text_and_the_log_has_ids_but_no_prompts(server, growth):
    for path in ("/secret", "/v1/models/secret"):
        assert server.http.get(path).status_code == 404
    assert server.http.post("/v1/completions", json={"prompt": "secret", "model": "secret"}).status_code == 404
    reply = post(server, "/v1/completions", prompt="secret words")
    post(server, "/generate", text="secret words", rid="one\nERROR forged", sampling_params={"max_new_tokens": 1})
    for route in ("other", "/v1/models/{name}", "/v1/completions"):
        assert growth("http_responses_total", route, "404") == 1
    assert "secret" not in server.http.get("/metrics").text
    wait_for(lambda: r"request 'one\nERROR forged': length" in server.logs())
    assert reply["id"] in server.logs()
    assert "secret words" not in server.logs()


def test_the_manual_lists_exactly_the_metrics(server):
    served = set(re.findall(r"# TYPE (\w+)", server.http.get("/metrics").text))
    assert served == set(re.findall(r"`(outrider_\w+)", (ROOT / "docs" / "monitoring.md").read_text()))
