"""The slips that models make in calls whose arguments are JSON."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.text.calls.loose_json import repair
from engine.text.reply import Parts
from tests.engine.text.replies import decoded, parse
from tests.engine.text.samples import DEEPSEEK_V3, DEEPSEEK_V31, GEMMA, HERMES, LLAMA, MISTRAL

STRINGS = st.text("a \n\"'\\{}[](),:/é😀", max_size=8)
VALUES = st.recursive(
    STRINGS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(VALUES, st.sampled_from([None, 2]), st.booleans())
def test_valid_json_is_unchanged_and_pythons_spelling_becomes_json(value, indent, ascii_only):
    text = json.dumps([value], indent=indent, ensure_ascii=ascii_only)
    assert repair(text) == text
    assert json.loads(repair(repr([value]))) == [value]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"text": "a\nb\tc"}', {"text": "a\nb\tc"}),
        (r'{"text": "\d+ isn\'t C:\users"}', {"text": r"\d+ isn't C:\users"}),
        ('{"text": "say "hi" now", "count": 1}', {"text": 'say "hi" now', "count": 1}),
        ('{"text": "print("a", d["b"])"}', {"text": 'print("a", d["b"])'}),
        ("{'text': 'it's', 'force': True, 'note': None}", {"text": "it's", "force": True, "note": None}),
        ('{path: "a", tags: ("x", "y")}', {"path": "a", "tags": ["x", "y"]}),
        ('{"tags": ["a", "b",], "count": 1,}', {"tags": ["a", "b"], "count": 1}),
        ('{"path": "a"\n"count": 1}', {"path": "a", "count": 1}),
        ('{"path": "a", // the file\n"count": 1}', {"path": "a", "count": 1}),
        ('{"path": a.txt, "ratio": NaN}', {"path": "a.txt", "ratio": "NaN"}),
        ('{{"path": "a"}}', {"path": "a"}),
        ('{"path": "a"}}}', {"path": "a"}),
        (r'"{\"path\": \"a\"}"', {"path": "a"}),
        ("null", {}),
        ('""', {}),
    ],
)
@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL, DEEPSEEK_V3, DEEPSEEK_V31], ids=lambda form: form.names[0])
def test_broken_arguments_are_mended(form, written, expected):
    parts = parse(form.write([("write", {"here": 0})]).replace('{"here": 0}', written), form)
    assert (decoded(parts), parts.content) == ([("write", expected)], "")


CALL = '{"name": "write", "arguments": {"path": "a"}}'


@pytest.mark.parametrize(
    ("form", "text", "count"),
    [
        (HERMES, f"<tool_call>{CALL}", 1),
        (HERMES, f"<tool_call>{CALL}\n</tool_", 1),
        (HERMES, f"{CALL}\n</tool_call>", 1),
        (HERMES, f"<tool_call>\n{CALL}\n<tool_call>\n{CALL}\n</tool_call>", 2),
        (HERMES, f"<tool_call>\n{CALL}\n{CALL}\n</tool_call>", 2),
        (HERMES, f"<tool_call>[{CALL}, {CALL}]</tool_call>", 2),
        (HERMES, f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>", 1),
        (HERMES, f"<tool_call>{{{CALL}}}</tool_call>", 1),
        (HERMES, f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>', 1),
        (HERMES, f"<tool_call>{CALL[:-1]}</tool_call>", 1),
        (HERMES, f"<tool_call>{CALL[:-2]}\n</tool_call>", 1),
        (HERMES, f"<tool_call>{CALL[:-2]}", 1),
        (HERMES, '<tool_call>{"name": "write", "arguments": {"path": "a}}\n</tool_call>', 1),
        (HERMES, '<tool_call>{"arguments": {"path": "a"}, "name": "write"}</tool_call>', 1),
        (HERMES, "<tool_call>{'name': 'functions.write', 'parameters': {'path': 'a'}}</tool_call>", 1),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "write", "parameters": {"path": "a"}}', 1),
        (MISTRAL, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {CALL}]', 2),
        (MISTRAL, '[TOOL_CALLS]write[CALL_ID]abcdefghi[ARGS]{"path": "a"[TOOL_CALLS]write{"path": "a"}', 2),
        (DEEPSEEK_V31, DEEPSEEK_V3.write([("write", {"path": "a"})]).removeprefix(DEEPSEEK_V3.section_open), 1),
        (GEMMA, '<|tool_call>call:write{"path": "a"<tool_call|>', 1),
    ],
)
def test_a_call_with_a_broken_wrapper_is_still_a_call(form, text, count):
    parts = parse(text, form)
    assert (decoded(parts), parts.content) == ([("write", {"path": "a"})] * count, "")


def test_a_call_without_arguments_has_an_empty_object():
    assert decoded(parse('<tool_call>{"name": "wait"}</tool_call>', HERMES)) == [("wait", {})]


@pytest.mark.parametrize(
    "text", ["Use the \n<tool_call> tag. \n", '<tool_call>\n{"name": "wri', f"A call looks like {CALL}, you see."]
)
def test_what_is_not_a_call_stays_content(text):
    assert parse(text, HERMES) == Parts(content=text)
