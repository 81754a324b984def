"""The format of Llama 3.1 to 3.3, in which calls open the reply and have no tags:

{"name": "NAME", "parameters": {"KEY": "VALUE"}}
"""

from engine.text.calls.base import CallForm, Calls, ToolUse, dump
from engine.text.calls.json_call import call_object_rule, read_call_objects
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader


class Llama3(CallForm):
    names = ("llama3", "llama3_json")
    tagged = False

    def recognises(self, template: str) -> bool:
        return "ipython" in template and '"parameters"' in template

    def read(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[None]:
        start = reader.position
        if use.needs_grammar:
            may_call = bool((yield from reader.take_after_space("{")))
            reader.seek(start)
        else:
            may_call = True
            yield from reader.take("<|python_tag|>")  # it has text only if the request keeps special tokens
        if not (may_call and (yield from read_call_objects(reader, sink, use, ()))):
            reader.seek(start)
        yield from reader.rest(sink.content)

    def write(self, calls: Calls) -> str:
        return "; ".join(dump({"name": name, "parameters": arguments}) for name, arguments in calls)

    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        call = lark.one_of(call_object_rule(lark, tool, "parameters") for tool in use.tools.values())
        calls = f'{call} ("; " {call})*' if use.parallel else call
        return lark.one_of([calls, lark.regex(r"[^{\s](?s:.*)")]) if with_text else calls
