"""A costly grammar, sent to a real server, costs only its own request."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.grammar.support import CRASHES_THE_COMPILER, EXPLODES_IN_A_MASK, compiles_for_minutes
from tests.raydeploy.asking import MESSAGES, PROMPT, events_of, post, scrape
from tests.raydeploy.processes import send_without_reading, wait_for

BYSTANDER = {"prompt": PROMPT, "max_tokens": 60, "temperature": 0, "ignore_eos": True}
PASSES_THE_MASK_BUDGET = {"type": "string", "pattern": "^xy[cd]" + "a?" * 1000 + "$"}


def count(server, outcome):
    return sum(value for labels, value in scrape(server.http)["grammars_total"].items() if outcome in labels)


def processes(server):
    """What a restart would change."""
    metrics = scrape(server.http)
    return metrics["engine_restarts_total"], metrics["requests_open"].keys()


@pytest.mark.parametrize(
    "schemas",
    [
        pytest.param([CRASHES_THE_COMPILER, EXPLODES_IN_A_MASK, PASSES_THE_MASK_BUDGET], id="crash and masks"),
        pytest.param([compiles_for_minutes(each) for each in "abcdef"], id="six slow", marks=pytest.mark.slow),
    ],
)
def test_a_costly_schema_is_refused_while_a_bystander_keeps_its_text(server, plain, schemas, record_property):
    def send(schema):
        start = time.monotonic()
        response = server.http.post("/v1/completions", json={"prompt": PROMPT, "json_schema": schema})
        record_property("seconds", time.monotonic() - start)
        return response

    expected = plain(PROMPT, max_tokens=60, temperature=0).text
    before = processes(server)
    with ThreadPoolExecutor(len(schemas)) as threads:
        replies = [threads.submit(send, schema) for schema in schemas]
        while True:
            events = events_of(server, "/v1/completions", **BYSTANDER)
            assert "".join(event["choices"][0]["text"] for event in events) == expected
            assert post(server, "/v1/completions", prompt=PROMPT, regex="ok")["choices"][0]["text"] == "ok"
            if all(reply.done() for reply in replies):
                break
    for reply in replies:
        assert reply.result().status_code == 400
        assert "the limit is" in reply.result().json()["error"]["message"]
    assert processes(server) == before


def test_a_client_that_leaves_ends_its_compile(server):
    before = count(server, "cancelled")
    with send_without_reading(server.port, {"prompt": PROMPT, "json_schema": compiles_for_minutes("left")}):
        time.sleep(0.5)  # less than the limit, and long enough for the body to be read
    wait_for(lambda: count(server, "cancelled") == before + 1)


def test_constraints_are_not_bent(server):
    def reply(**fields):
        return server.http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 40} | fields)

    assert reply(json_schema={"const": 1234567890123456789}).status_code == 400
    assert reply(regex="a\\").status_code == 400
    assert reply(structured_outputs={"choice": ["<|im_end|>"]}).json()["choices"][0]["text"] == "<|im_end|>"
    assert reply(ebnf='root ::= "a" [b]{2}').json()["choices"][0]["text"] == "abb"


@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 400)])
def test_a_lookahead_is_refused_only_in_a_strict_tool(server, strict, status):
    address = {"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}
    parameters = {"type": "object", "properties": {"to": address}, "required": ["to"]}
    tool = {"type": "function", "function": {"name": "send_mail", "parameters": parameters, "strict": strict}}
    body = {"messages": MESSAGES, "max_tokens": 4, "tools": [tool], "parallel_tool_calls": False}
    assert server.http.post("/v1/chat/completions", json=body).status_code == status
