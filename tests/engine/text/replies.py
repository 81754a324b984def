"""Parses replies in pieces, and makes up the calls that property tests send through a format."""

import itertools
import json
import random

from engine.text.calls import Tool, ToolUse
from engine.text.reply import Parts, ReplyParser
from tests.engine.text.samples import NEVER, XML

WRITE = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "text": {"type": "string", "minLength": 0},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "mode": {"$ref": "#/$defs/Mode"},
        "count": {"type": "integer"},
        "ratio": {"type": ["number", "null"]},
        "force": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "extra": {"type": "object"},
    },
    "required": ["path"],
    "$defs": {"Mode": {"type": "string", "enum": ["1", "true", "None", "append"]}},
}
FREE_TOOLS = {"write": Tool("write", WRITE), "wait": Tool("wait", {"type": "object", "properties": {}})}
"""None is strict, so no grammar stands between the model and its slips."""

_PLAIN_PIECES = [
    "a",
    "word",
    " ",
    "\n",
    "\n\n",
    "\t",
    "é",
    "😀",
    "7",
    "true",
    "\\n",
    "\\u12",
    "//",
    "```",
    *"\"'\\{}[](),:<>",
]


def parse(text, form=None, thinking=NEVER, tools=FREE_TOOLS, stopped=True, seed=0):
    """The reply's parts, which are asserted to be the same whole, a character at a time, and cut at random."""
    use = form and ToolUse(form, tools)
    rng = random.Random(seed)
    whole = parse_in_pieces(text, thinking, use, stopped, [len(text)])
    for sizes in ([1], [rng.randint(1, 16) for _ in range(7)]):
        assert parse_in_pieces(text, thinking, use, stopped, sizes) == whole, (text, sizes)
    return whole


def parse_in_pieces(text, thinking, use, stopped, sizes):
    parser = ReplyParser(thinking, use)
    parts = Parts()
    start = 0
    size = itertools.cycle(sizes)
    while (end := start + next(size)) < len(text):
        parts.add(parser.push(text[start:end], final=False))
        start = end
    return parts.add(parser.push(text[start:], final=True, stopped=stopped))


def decoded(parts):
    return [(call.name, json.loads(call.arguments)) for call in parts.calls]


def random_calls(rng, markup=(), most=3):
    """Calls to `FREE_TOOLS`, whose strings are made of awkward characters and of the pieces of `markup`."""

    def text():
        pieces = [
            rng.choice(markup if markup and rng.random() < 0.3 else _PLAIN_PIECES) for _ in range(rng.randint(0, 6))
        ]
        return "".join(pieces)

    def arguments():
        values = {
            "text": text(),
            "note": rng.choice([None, text()]),
            "mode": rng.choice(WRITE["$defs"]["Mode"]["enum"]),
            "count": rng.choice([0, -3, 10**15]),
            "ratio": rng.choice([None, 0.5, -1e-07, 2]),
            "force": rng.random() < 0.5,
            "tags": [text() for _ in range(rng.randint(0, 2))],
            "extra": {"on": True, "inner": {"list": [None, 1.5, text()]}},
        }
        chosen = [("path", text()), *rng.sample(list(values.items()), rng.randint(0, 4))]
        rng.shuffle(chosen)
        return dict(chosen)

    return [("wait", {}) if rng.random() < 0.15 else ("write", arguments()) for _ in range(rng.randint(1, most))]


def markup_of(form):
    """Pieces of a format's own markup. Gemma's quote is left out: that format has no way to write it in a string."""
    extra = ["<parameter=x>", "<function=write>", "\n</parameter>\n", "\n</function>\n</tool_call>"] * (form is XML)
    return [*(each for each in form.markers if each != '<|"|>'), *extra, "<think>", "</think>"]
