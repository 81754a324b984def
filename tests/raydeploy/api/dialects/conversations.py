"""One conversation, as the body of each chat dialect."""

import json

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": "weather", "description": "The sky over a city"}
_CALLS = [("call_1", {"city": "Oslo"}, "rain"), ("call_2", {"city": "Rome"}, "sun")]
_ASK = {"role": "user", "content": "Weather in two cities?"}
MAX_TOKENS = 40

CONVERSATION = {
    "/v1/chat/completions": {
        "max_tokens": MAX_TOKENS,
        "tools": [{"type": "function", "function": _FUNCTION | {"parameters": _SCHEMA}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            _ASK,
            {
                "role": "assistant",
                "reasoning_content": "Ask twice.",
                "content": "Checking.",
                "tool_calls": [
                    {"id": id, "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
                    for id, arguments, _ in _CALLS
                ],
            },
            *({"role": "tool", "tool_call_id": id, "content": result} for id, _, result in _CALLS),
            {"role": "user", "content": "Thanks"},
        ],
    },
    "/v1/responses": {
        "max_output_tokens": MAX_TOKENS,
        "instructions": "Be brief.",
        "tools": [{"type": "function", "parameters": _SCHEMA} | _FUNCTION],
        "input": [
            _ASK,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask twice."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
            *(
                {"type": "function_call", "call_id": id, "name": "weather", "arguments": json.dumps(arguments)}
                for id, arguments, _ in _CALLS
            ),
            *({"type": "function_call_output", "call_id": id, "output": result} for id, _, result in _CALLS),
            {"role": "user", "content": [{"type": "input_text", "text": "Thanks"}]},
        ],
    },
    "/v1/messages": {
        "max_tokens": MAX_TOKENS,
        "system": "Be brief.",
        "tools": [_FUNCTION | {"input_schema": _SCHEMA}],
        "messages": [
            _ASK,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Ask twice.", "signature": "any"},
                    {"type": "text", "text": "Checking."},
                    *({"type": "tool_use", "id": id, "name": "weather", "input": input} for id, input, _ in _CALLS),
                ],
            },
            {
                "role": "user",
                "content": [
                    *({"type": "tool_result", "tool_use_id": id, "content": result} for id, _, result in _CALLS),
                    {"type": "text", "text": "Thanks"},
                ],
            },
        ],
    },
}
