"""Conversations as agents send them back. Each word in capitals that starts with MARK must reach the prompt."""

import json
import re

from tests.engine.text.replies import WRITE

OFFERED = [
    {"type": "function", "function": {"name": "write", "description": "MARKTOOL", "parameters": WRITE}},
    {"type": "function", "function": {"name": "wait"}},
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, arguments, name="write"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*paths, content=None, **fields):
    calls = [call(f"call_{path.lower()}", json.dumps({"path": path})) for path in paths]
    return say("assistant", content, tool_calls=calls, **fields)


def result(path):
    return say("tool", f"{path}DONE", tool_call_id=f"call_{path.lower()}")


_MARK = re.compile("MARK(?:(?!MARK)[A-Z])+")

ASK = say("user", "MARKASK")
AGAIN = say("user", "MARKAGAIN")
ANSWER = say("assistant", "MARKANSWER")

HISTORIES = {
    "two system messages": [say("system", "MARKONE"), say("developer", "MARKTWO"), ASK],
    "a later system message": [say("system", "MARKONE"), ASK, ANSWER, say("system", "MARKTWO"), AGAIN],
    "a system message last": [ASK, calling("MARKA"), result("MARKA"), say("system", "MARKTWO")],
    "only a system message": [say("system", "MARKONE")],
    "the assistant first": [say("system", "MARKONE"), ANSWER, ASK],
    "repeated roles": [ASK, AGAIN, ANSWER, say("assistant", "MARKMORE"), say("user", "MARKLAST")],
    "empty messages": [say("system", ""), say("user", ""), say("assistant", None), ASK, say("assistant", ""), AGAIN],
    "text parts": [say("user", [{"type": "text", "text": "MARKONE"}, {"type": "text", "text": "MARKTWO"}])],
    "two rounds of calls": [ASK, calling("MARKA"), result("MARKA"), calling("MARKB"), result("MARKB"), ANSWER, AGAIN],
    "parallel calls": [ASK, calling("MARKA", "MARKB"), result("MARKB"), result("MARKA")],
    "a reminder among results": [ASK, calling("MARKA", "MARKB"), result("MARKA"), AGAIN, result("MARKB")],
    "content and reasoning with a call": [ASK, calling("MARKA", content="On it.", reasoning="So."), result("MARKA")],
    "an unanswered call": [ASK, calling("MARKA", "MARKB"), result("MARKB"), AGAIN, calling("MARKC"), AGAIN],
    "a result whose call was trimmed": [
        say("system", "MARKONE"),
        result("MARKA"),
        ANSWER,
        ASK,
        ANSWER,
        result("MARKB"),
    ],
    "no user message": [say("system", "MARKONE"), calling("MARKA"), result("MARKA")],
    "an empty result and no ids": [ASK, say("assistant", None, tool_calls=[call(None, "", "wait")]), say("tool", "")],
    "broken arguments": [
        ASK,
        say(
            "assistant", None, tool_calls=[call(f"c{n}", each) for n, each in enumerate(['{"path": "mi', "null", "[]"])]
        ),
        *(say("tool", f"MARKRESULT{letter}", tool_call_id=f"c{n}") for n, letter in enumerate("ABC")),
    ],
}


def missing_marks(messages, tools, prompt):
    marks = set(_MARK.findall(json.dumps([messages, tools])))
    return marks - set(_MARK.findall(prompt))
