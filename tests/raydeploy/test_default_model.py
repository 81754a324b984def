"""`outrider serve` with its default model, its bundled draft and a key, as a new user meets it."""

import io
import re
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from engine.config import DEFAULT_MODEL
from raydeploy.cli import main
from raydeploy.settings import API_KEY_VARIABLE
from tests.raydeploy.asking import accepted
from tests.raydeploy.processes import Server

KEY = "open-sesame-4471"


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris", "Madrid"]
    in_europe: bool


@pytest.fixture(scope="module")
def server():
    """Its end is checked too: Ctrl-C stops it quietly and leaves nothing."""
    with Server("--no-speculative-adaptive", "--api-key", KEY) as running:
        yield running.ready()
        running.press_ctrl_c()
        assert running.wait() == 0
        assert "Traceback" not in running.output
        running.assert_left_nothing()


@pytest.fixture
def client(server):
    with server.openai(KEY) as official:
        yield official


def asking(question, **fields):
    return {"model": "default", "messages": [{"role": "user", "content": question}], "temperature": 0} | fields


def test_a_chat_streams_with_the_bundled_draft(client):
    def ask(question, **fields):
        with client.chat.completions.stream(**asking(question, **fields)) as stream:
            return stream.get_final_completion().choices[0]

    assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]
    answer = ask("What is the capital of France? Answer in one sentence.", max_tokens=200)
    assert "Paris" in answer.message.content
    assert "<|" not in answer.message.content
    assert answer.finish_reason == "stop"

    question = "Explain how a bicycle works."
    whole = client.chat.completions.create(**asking(question, max_tokens=48, model=DEFAULT_MODEL))
    assert accepted(whole) > 0
    text = whole.choices[0].message.content
    phrase = " ".join(text.split(" ")[8:11])
    assert ask(question, max_tokens=48, stop=phrase).message.content == text[: text.index(phrase)]


def test_a_schema_and_a_tool_work_with_a_template_that_knows_neither(client):
    request = asking("What is the capital of France?", max_tokens=100)
    assert client.chat.completions.parse(**request, response_format=Capital).choices[0].message.parsed.city == "Paris"
    request |= {"tools": [openai.pydantic_function_tool(Capital)], "parallel_tool_calls": False}
    (call,) = client.chat.completions.parse(**request, tool_choice="required").choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_the_key_guards_everything_but_health_and_metrics(server):
    paths = server.http.get("/openapi.json", headers={"Authorization": f"bearer {KEY}"}).json()["paths"]
    routes = [
        (method, path, "security" in entry) for path, entries in paths.items() for method, entry in entries.items()
    ]
    assert {path for _, path, guarded in routes if not guarded} == {"/health", "/metrics"}
    routes += [("get", path, True) for path in ("/docs", "/openapi.json", "/absent", "/health/more")]
    admin_routes = ("/pause_generation", "/continue_generation", "/update_weights_from_disk", "/update_draft_from_disk")
    for wrong in (None, "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", KEY, b"Bearer \xff"):
        for method, path, guarded in routes:
            response = server.http.request(method, path, headers={"Authorization": wrong} if wrong else {})
            status = 403 if path in admin_routes else 401  # this server has no admin key
            assert response.status_code == (status if guarded else 200), (path, wrong)
    with server.openai("wrong") as client, pytest.raises(openai.AuthenticationError) as refusal:
        client.models.list()
    assert refusal.value.code == "invalid_api_key"


def test_the_key_is_in_no_output_log_or_setting(server):
    info = httpx.get(f"{server.url}/server_info", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)
    logs = [path for path in server.temp.glob("ray/session_latest/logs/**/*") if path.is_file()]
    assert logs
    assert [path.name for path in logs if KEY.encode() in path.read_bytes()] == []
    assert KEY not in server.output + info.raise_for_status().text


@pytest.mark.slow
def test_the_terminal_chat_remembers_colours_drafts_and_gives_the_speed(server, client, monkeypatch, capsys):
    def chat(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        code = main(["chat", "--url", server.url, "--temperature", "0", "--max-tokens", "24", *flags])
        return code, *capsys.readouterr()

    code, _, error = chat("Hello\n")
    assert (code, "--api-key" in error) == (1, True)
    monkeypatch.setenv(API_KEY_VARIABLE, KEY)
    request = asking("My name is Ada.", max_tokens=24)
    first = client.chat.completions.create(**request).choices[0].message.content
    request["messages"] += [{"role": "assistant", "content": first}, {"role": "user", "content": "Who am I?"}]
    second = client.chat.completions.create(**request).choices[0].message.content

    code, output, _ = chat("My name is Ada.\nWho am I?\n/clear\nMy name is Ada.\n", "--show-drafts")
    figures = r"\n\[\d+ tokens, first in \d+ ms, [\d.]+ tokens/s, ([\d.]+) tokens a round\]\n"
    pieces = re.split(figures, re.sub(r"\x1b\[\d+m", "", output))
    assert (code, pieces[::2]) == (0, [first, second, first, ""])
    assert "\x1b[32m" in output
    assert max(map(float, pieces[1::2])) > 1
    assert re.split(figures, chat("My name is Ada.\n", "--no-speculate")[1]) == [first, "1.00", ""]
