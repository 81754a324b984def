"""Requests that several test modules make."""

import json
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

PROMPT = "Once upon a time"
MESSAGES = [{"role": "user", "content": "Hello there"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
ENDLESS = {"prompt": PROMPT, "max_tokens": 2500, "ignore_eos": True, "temperature": 1.5}


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def generate(server, **sampling):
    return post(server, "/generate", text=PROMPT, sampling_params={"temperature": 0, "ignore_eos": True} | sampling)


def read_events(text):
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n") if event]


def events_of(server, route, **body):
    text = server.http.post(route, json=body | {"stream": True}).raise_for_status().text
    assert text.endswith("data: [DONE]\n\n")
    return read_events(text.removesuffix("data: [DONE]\n\n"))


def accepted(*replies):
    return sum(each.usage.completion_tokens_details.accepted_prediction_tokens for each in replies)


def said(message):
    """A message of the official client, without the ids of its calls, which are random."""
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls


def scrape(http):
    """Each metric's values, by the values of their labels in the order of the labels' names."""
    metrics = defaultdict(dict)
    for family in text_string_to_metric_families(http.get("/metrics").raise_for_status().text):
        for sample in family.samples:
            assert "replica" in sample.labels
            labels = tuple(value for _, value in sorted(sample.labels.items()))
            metrics[sample.name.removeprefix("outrider_")][labels] = sample.value
    return metrics
