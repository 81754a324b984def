"""However tokens are grouped into rounds, a stream joins to the whole reply. The official client does the joining."""

import itertools
import json
import shutil

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from engine.checkpoints.hub import resolve
from engine.config import DEFAULT_MODEL, EngineConfig
from engine.protocol import Logprobs, Output
from engine.text import Tokenizer
from raydeploy.api.dialects.fields import read_body
from raydeploy.api.dialects.openai.chat import CHAT
from raydeploy.api.dialects.openai.completions import COMPLETIONS
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.dialects.sglang import GENERATE
from raydeploy.settings import ServeConfig
from tests.engine.text.samples import HERMES, LLAMA, THINKING_TEMPLATE, TOOLS, XML, write_calls
from tests.raydeploy.asking import MESSAGES, read_events, said

TEMPLATES = {
    HERMES: THINKING_TEMPLATE,
    XML: "{# <function= <parameter= #}" + THINKING_TEMPLATE,
    LLAMA: '{# ipython "parameters" #}' + THINKING_TEMPLATE.replace("<tool_call>", ""),
}
OFFERED = [
    {"type": "function", "function": {"name": name, "parameters": each.parameters}} for name, each in TOOLS.items()
]
CALLS = [("weather", {"city": 'São "P" 😀', "days": 2, "hours": [3, 4]}), ("wait", {})]
WORDS = st.lists(st.sampled_from([*' \n"{}<é語😀', "the", "END", "</think>", "<tool_call>", "</"]), max_size=12).map(
    "".join
)
SIZES = st.lists(st.integers(1, 16), min_size=1, max_size=6)
STOPS = st.lists(st.sampled_from(["END", "\n\n", "é語", "days", "😀"]), max_size=2)
END = 2


class Replayer:
    """A real vocabulary, whose tokens straddle tags and split characters, under a template of the given form."""

    def __init__(self, folder, form):
        for name in ("config.json", "tokenizer.json"):
            shutil.copy(resolve(DEFAULT_MODEL, weights=False) / name, folder)
        (folder / "chat_template.jinja").write_text(TEMPLATES[form])
        self.form = form
        self.encode = Tokenizer(folder).encode
        self.planner = Planner(EngineConfig(model=str(folder)), ServeConfig())

    def whole(self, kind, body, tokens):
        form, choice = self._start(kind, body)
        for output in self._rounds(choice, tokens, [len(tokens)]):
            choice.receive(output)
        choice.read()
        return msgspec.to_builtins(form.whole())

    def stream(self, kind, body, tokens, sizes):
        form, choice = self._start(kind, body | {"stream": True})
        events = form.opening()
        for output in self._rounds(choice, tokens, sizes):
            choice.receive(output)
            while choice.unread and not choice.finished:
                events += form.events(choice, *(choice.read_run() if form.marks_drafts else (choice.read(),)))
        return read_events((events + form.closing()).decode().removesuffix("data: [DONE]\n\n"))

    def _start(self, kind, body):
        form = self.planner.prepare(kind, read_body(json.dumps(body).encode(), kind.body))
        return form, form.choices[0]

    def _rounds(self, choice, tokens, sizes):
        """All but the last token of each round count as accepted drafts."""
        offset = 0
        for rounds, size in enumerate(itertools.cycle(sizes), 1):
            part = tokens[offset : offset + size]
            end = min(offset + size, len(tokens))
            reason = None if end < len(tokens) else "stop" if tokens[-1] == END else "length"
            scores = [Logprobs(-token / 7, [(token, -token / 7)]) for token in part]
            before = None if offset else [Logprobs(-1.0, [])] * (len(choice.request.prompt) - 1)
            yield Output(choice.request.id, offset, part, reason, 0, rounds, 16 * rounds, end - rounds, scores, before)
            if (offset := end) == len(tokens):
                return


@pytest.fixture(scope="module")
def replayers(tmp_path_factory):
    return {form: Replayer(tmp_path_factory.mktemp("form"), form) for form in TEMPLATES}


def join_chat(events):
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    return state.current_completion_snapshot


def chat_body(thinking, **fields):
    options = {"chat_template_kwargs": {"enable_thinking": thinking}, "stream_options": {"include_usage": True}}
    return {"messages": MESSAGES} | options | fields


each_form = pytest.mark.parametrize("form", TEMPLATES, ids=lambda form: type(form).__name__)


@each_form
def test_reasoning_and_two_calls_survive_rounds_of_every_size(replayers, form):
    replayer = replayers[form]
    body = chat_body(True, tools=OFFERED)
    tokens = [*replayer.encode(f"Two calls.\n</think>\n\n{write_calls(form, CALLS)}"), END]
    for size in range(1, 17):
        (choice,) = join_chat(replayer.stream(CHAT, body, tokens, [size])).choices
        reasoning, content, calls = said(choice.message)
        assert (reasoning, content, choice.finish_reason) == ("Two calls.", "", "tool_calls")
        assert [(name, json.loads(arguments)) for name, arguments in calls] == CALLS


@each_form
@settings(deadline=None, max_examples=60)
@given(WORDS, WORDS, st.sampled_from([True, None, False]), STOPS, SIZES, st.data())
def test_a_chat_stream_joins_to_the_whole_reply(replayers, form, thought, words, thinking, stop, sizes, data):
    replayer = replayers[form]
    tools, logprobs, marks, cut = (data.draw(st.booleans()) for _ in range(4))
    body = chat_body(thinking, tools=OFFERED * tools, stop=stop, logprobs=logprobs)
    body["stream_options"]["mark_drafts"] = marks
    tokens = [*replayer.encode(f"<think>{thought}</think>{words}{write_calls(form, CALLS)}"), END]
    tokens = tokens[: data.draw(st.integers(1, len(tokens)))] if cut else tokens
    whole = ChatCompletion.model_validate(replayer.whole(CHAT, body, tokens))
    joined = join_chat(replayer.stream(CHAT, body, tokens, sizes))
    (expected,) = whole.choices
    (found,) = joined.choices
    assert (said(found.message), found.finish_reason) == (said(expected.message), expected.finish_reason)
    assert (found.logprobs and found.logprobs.content) == (expected.logprobs and expected.logprobs.content)
    assert joined.usage.completion_tokens == whole.usage.completion_tokens


@settings(deadline=None)
@given(WORDS, STOPS, SIZES, st.booleans(), st.sampled_from([None, 1]))
def test_a_completion_stream_joins_to_the_whole_reply(replayers, words, stop, sizes, echo, logprobs):
    replayer = replayers[HERMES]
    body = {"prompt": "Un café", "stop": stop, "echo": echo, "logprobs": logprobs}
    tokens = [*replayer.encode(words), END]
    (whole,) = replayer.whole(COMPLETIONS, body, tokens)["choices"]
    pieces = [event["choices"][0] for event in replayer.stream(COMPLETIONS, body, tokens, sizes)]
    assert "".join(each["text"] for each in pieces) == whole["text"]
    assert [each["finish_reason"] for each in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]
    for name, values in (whole["logprobs"] or {}).items():
        assert [value for each in pieces if each["logprobs"] for value in each["logprobs"][name]] == values


@settings(deadline=None)
@given(WORDS, STOPS, SIZES)
def test_a_generate_stream_grows_into_the_whole_reply(replayers, words, stop, sizes):
    replayer = replayers[HERMES]
    body = {"text": "Hi", "sampling_params": {"stop": stop}, "return_logprob": True}
    tokens = [*replayer.encode(words), END]
    whole = replayer.whole(GENERATE, body, tokens)
    events = replayer.stream(GENERATE, body, tokens, sizes)
    assert all(whole["text"].startswith(each["text"]) for each in events)
    assert (events[-1]["text"], events[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
    for name in ("finish_reason", "output_token_logprobs"):
        assert json.dumps(events[-1]["meta_info"][name]) == json.dumps(whole["meta_info"][name])
