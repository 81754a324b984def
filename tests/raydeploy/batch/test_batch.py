"""`outrider batch` on a tiny model."""

import fcntl
import json
import signal
from collections import Counter

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from raydeploy import cli
from raydeploy.api.dialects.openai.chat import ChatFormat
from raydeploy.batch.lines import read_lines
from raydeploy.local_engine import InProcess
from tests.engine.text.samples import PERSON
from tests.raydeploy.processes import Command, wait_for


def completion(custom_id, **body):
    body = {"prompt": f"Line {custom_id}", "max_tokens": 6, "temperature": 0, "ignore_eos": True} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def chat(custom_id, **body):
    body = {"messages": [{"role": "user", "content": "Héllo\u2028"}], "max_tokens": 200, "seed": 1} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def as_text(*lines):
    return "".join((line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)) + "\n" for line in lines)


def text_of(result):
    return result["response"]["body"]["choices"][0]["text"]


class Batch:
    def __init__(self, folder, model):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.command = ["batch", model, "-i", self.input, "--output", self.output, "--device", "cpu"]
        self.command += ["--max-total-tokens", 8192, "--max-running-requests", 4, "--max-queued-requests", 0]

    def write(self, *lines):
        self.input.write_text(as_text(*lines))

    def run(self, *flags):
        return cli.main([str(word) for word in (*self.command, *flags)])

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def by_id(self):
        results = {result["custom_id"]: result for result in self.results()}
        assert len(results) == len(self.results())
        return results


@pytest.fixture
def batch(tmp_path, served_model):
    return Batch(tmp_path, served_model)


def test_each_kind_of_request_gets_the_servers_reply(batch, plain, capsys):
    whole = plain("Line stop", temperature=0, max_tokens=30).text
    stop = next(character for character in whole[3:] if character.isascii())
    tool = {"type": "function", "function": {"name": "add", "parameters": PERSON, "strict": True}}
    batch.write(
        *(completion(f"c{number}") for number in range(12)),
        completion("stop", stop=stop, max_tokens=30),
        completion("many", n=3, temperature=1),
        chat("json", response_format={"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}}),
        chat("tool", tools=[tool], tool_choice="required", parallel_tool_calls=False),
    )
    assert batch.run() == 0
    assert "16 succeeded and 0 failed" in capsys.readouterr().out

    results = batch.by_id()
    for number in range(12):
        assert text_of(results[f"c{number}"]) == plain(f"Line c{number}", temperature=0, max_tokens=6).text
    assert text_of(results["stop"]) == whole.partition(stop)[0]
    assert results["many"]["response"]["body"]["usage"]["completion_tokens"] == 18
    (structured,) = ChatCompletion.model_validate(results["json"]["response"]["body"]).choices
    jsonschema.validate(json.loads(structured.message.content), PERSON)
    (calling,) = ChatCompletion.model_validate(results["tool"]["response"]["body"]).choices
    assert calling.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(calling.message.tool_calls[0].function.arguments), PERSON)


BAD_LINES = [
    ('{"custom_id": "cut', None, "not valid JSON"),
    ('{"custom_id": "cut', None, "not valid JSON"),
    ("[1]", None, "must be a JSON object"),
    ("[" * 100_000, None, "not valid JSON"),
    ({"url": "/v1/completions"}, None, "needs a custom_id"),
    (completion("good"), None, "already used on line 1"),
    (completion("a") | {"url": "/v1/embeddings"}, None, "url must be one of /v1/chat/completions"),
    (completion("b") | {"method": "GET"}, None, "must be POST"),
    (completion("c") | {"body": "text"}, None, "body must be a JSON object"),
    (completion("d", temperature=-1), 400, "temperature"),
    (completion("e", model="other"), 404, "is not served here"),
    (completion("f", stream=True), 400, "cannot be streamed"),
    (completion("g", prompt="long " * 600), 400, "context"),
    (completion("h", prompt=[99999]), 400, "token id"),
    (completion("i", priority=5, n=2), 400, "--enable-priority-scheduling"),
    (chat("j", regex="("), 400, "regex"),
]


def test_a_bad_line_gets_one_error_line_and_stops_nothing(batch):
    text = as_text(completion("good"), *(line for line, _, _ in BAD_LINES))
    batch.input.write_bytes(text.encode() + b'{"custom_id": "caf\xe9"}\n' + as_text(completion("last")).encode())
    assert batch.run() == 0
    results = batch.results()
    assert sorted(each["custom_id"] for each in results if each["error"] is None) == ["good", "last"]
    failures = [each for each in results if each["error"]]
    for number, (_, status, message) in enumerate([*BAD_LINES, (None, None, "not UTF-8")], 2):
        (failure,) = [each for each in failures if each["error"]["message"].startswith(f"line {number}: ")]
        assert message in failure["error"]["message"]
        assert (failure["response"] and failure["response"]["status_code"]) == status

    before = batch.output.read_bytes()
    assert batch.run() == 0
    assert batch.output.read_bytes() == before


def test_a_run_resumes_wherever_its_output_was_cut(batch):
    batch.write(*(completion(f"c{number}", prompt="Same", temperature=1) for number in range(4)))
    assert batch.run("--seed", 3) == 0
    complete = batch.output.read_bytes()
    texts = {custom_id: text_of(result) for custom_id, result in batch.by_id().items()}
    assert len(set(texts.values())) == 4
    first_end = complete.index(b"\n")
    for cut in (3, first_end, first_end + 1, first_end + 90):
        batch.output.write_bytes(complete[:cut])
        assert batch.run("--seed", 3) == 0
        assert {custom_id: text_of(result) for custom_id, result in batch.by_id().items()} == texts
        assert batch.output.read_bytes().startswith(complete[: min(cut, first_end)])


def test_a_line_that_kills_the_engine_ends_with_an_error_and_the_others_with_answers(batch, monkeypatch):
    submit = InProcess.submit

    def submit_or_break(engine, requests):
        if requests[0].params.max_tokens == 13:
            engine._llm.step = lambda: 1 / 0
        submit(engine, requests)

    monkeypatch.setattr(InProcess, "submit", submit_or_break)
    harmless = [completion(f"c{number}") for number in range(12)]
    batch.write(harmless[0], completion("deadly", max_tokens=13, n=2, temperature=1), *harmless[1:])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            batch.run()
    assert batch.run() == 0
    results = batch.by_id()
    assert results.pop("deadly")["error"]["code"] == "request_fails_engines"
    assert [result["error"] for result in results.values()] == [None] * 12


def test_a_reply_that_cannot_be_written_stops_nothing(batch, monkeypatch):
    monkeypatch.setattr(ChatFormat, "whole", lambda _: 1 / 0)
    batch.write(chat("broken", max_tokens=1), completion("good"))
    assert batch.run() == 0
    assert {name: each["response"]["status_code"] for name, each in batch.by_id().items()} == {
        "broken": 500,
        "good": 200,
    }


def test_a_finished_batch_loads_no_model(batch, monkeypatch, capsys):
    batch.write(completion("a"))
    assert batch.run() == 0
    monkeypatch.setattr(InProcess, "__init__", lambda *_: pytest.fail("the model was loaded"))
    assert batch.run() == 0
    assert "1 succeeded and 0 failed (1 from an earlier run)" in capsys.readouterr().out


def test_corrected_added_and_retried_lines_are_answered_once(batch):
    batch.write(completion("kept"), completion("typo", temprature=1), completion("named", model="other"))
    assert batch.run("--served-model-name", "m") == 0
    kept = batch.by_id()["kept"]

    batch.write(completion("new"), completion("named", model="other"), completion("typo"), completion("kept"))
    assert batch.run("--served-model-name", "m", "other") == 0
    assert [name for name, result in batch.by_id().items() if result["error"]] == ["named"]
    assert batch.run("--served-model-name", "m", "other", "--retry-failed") == 0
    assert [result["error"] for result in batch.by_id().values()] == [None] * 4
    assert batch.by_id()["kept"] == kept


def test_an_output_file_that_belongs_to_something_else_is_left_alone(batch, capsys):
    def assert_refused(message, *flags):
        before = batch.output.read_bytes()
        assert batch.run(*flags) == 1
        assert message in capsys.readouterr().err
        assert batch.output.read_bytes() == before

    batch.write(completion("a"))
    assert batch.run() == 0
    assert_refused("is from the model", "--served-model-name", "another")
    with batch.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused("another run is writing")
    batch.write(completion("a", max_tokens=3))
    assert_refused("has changed or is no longer in the input")
    for content in (b"my notes", batch.input.read_bytes()):
        batch.output.write_bytes(content)
        assert_refused("is not a batch result")


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    requests = [chat("a"), completion("b")]
    text = as_text(*requests)
    variants = [
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        text.replace("\n", "\r").encode(),
        ("\n" + text.replace("\n", " \n\n")).encode(),
        text.rstrip().encode(),
        b"".join(as_text(each).encode("utf-8-sig") for each in requests),
        as_text(*(json.dumps(each, sort_keys=True, separators=(",", ":")) for each in requests)).encode(),
    ]
    readings = []
    for content in variants:
        (tmp_path / "in.jsonl").write_bytes(content)
        lines = read_lines(tmp_path / "in.jsonl")
        assert [(json.loads(line.text), line.problem) for line in lines] == [(each, None) for each in requests]
        readings.append([line.id for line in lines])
    assert readings == [readings[0]] * len(variants)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n", "holds no requests"),
        (json.dumps([completion("a")]).encode(), "jq -c '.[]'"),
        (json.dumps(completion("a"), indent=2).encode(), "one request on each line"),
        (as_text(completion("a")).encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_a_file_that_is_not_json_lines_is_refused_whole(batch, capsys, content, message):
    batch.input.write_bytes(content)
    assert batch.run() == 1
    assert message in capsys.readouterr().err
    assert not batch.output.exists()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_batch_that_is_killed_and_run_again_answers_each_line_once(batch, plain, ranks):
    requests = [completion(f"c{number}", max_tokens=40) for number in range(80)]
    batch.write("not JSON", completion("refused", priority=1), *requests)
    command = [*batch.command, "--tp", ranks, "--dtype", "float32"]
    environment = {"OMP_NUM_THREADS": "1,1"}
    with Command(*command, env=environment) as first:
        wait_for(lambda: batch.output.exists() and batch.output.read_bytes().count(b"\n") >= 10, 200)
        first.process.send_signal(signal.SIGKILL)
        assert first.wait() == -signal.SIGKILL
    answered = batch.output.read_bytes().rpartition(b"\n")[0]
    assert answered.count(b"\n") < 70

    with Command(*command, env=environment) as second:
        assert second.wait() == 0
        assert "80 succeeded and 2 failed" in second.output
        second.assert_left_nothing()
    assert batch.output.read_bytes().startswith(answered)
    expected = Counter([None, "refused", *(request["custom_id"] for request in requests)])
    assert Counter(result["custom_id"] for result in batch.results()) == expected
    assert text_of(batch.by_id()["c79"]) == plain("Line c79", temperature=0, max_tokens=40).text
