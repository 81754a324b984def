"""Requests in the shapes that coding agents send, partway through a task."""

COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}

CODEX = {
    "model": "tiny",
    "instructions": "You are a coding agent.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Sandbox: read-only"}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix the typo"}]},
        {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "Look first"}],
            "content": None,
            "encrypted_content": "gAAAAABo-from-another-provider",
        },
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "typo"}},
        {"type": "function_call", "name": "exec_command", "arguments": '{"cmd":"ls"}', "call_id": "call_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": "a.txt"},
        {
            "type": "message",
            "role": "assistant",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "Patching"}],
        },
        {
            "type": "custom_tool_call",
            "status": "completed",
            "name": "apply_patch",
            "input": "*** Begin",
            "call_id": "call_2",
        },
        {"type": "function_call", "namespace": "mcp__docs", "name": "view", "arguments": "{}", "call_id": "call_3"},
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": "Patched"},
        {
            "type": "function_call_output",
            "call_id": "call_3",
            "output": [{"type": "input_image", "image_url": "data:,"}],
        },
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late_tool"}]},
    ],
    "tools": [
        {"type": "function", "name": "exec_command", "description": "Run it", "strict": False, "parameters": COMMAND},
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edit files",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch hunk+"},
        },
        {
            "type": "namespace",
            "name": "mcp__docs",
            "description": "Docs",
            "tools": [{"type": "function", "name": "view"}],
        },
        {"type": "tool_search", "execution": "client", "description": "Find tools", "parameters": {}},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "0199-session",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "abc"},
}

CLAUDE_CODE_HEADERS = {"anthropic-version": "2023-06-01", "anthropic-beta": "interleaved-thinking-2025-05-14"}
CLAUDE_CODE = {
    "model": "tiny",
    "max_tokens": 32000,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.0; cch=1a2b3;"},
        {"type": "text", "text": "You are a coding agent."} | EPHEMERAL,
    ],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Fix the typo"} | EPHEMERAL]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look first", "signature": "from-another-provider"},
                {"type": "redacted_thinking", "data": "secret"},
                {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"cmd": "ls"}},
                {"type": "tool_use", "id": "toolu_2", "name": "Bash", "input": {"cmd": "view"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "toolu_1", "content": "denied", "is_error": True},
                {"type": "tool_result", "tool_use_id": "toolu_2", "content": [{"type": "image", "source": {}}]},
                {"type": "text", "text": "Go on"} | EPHEMERAL,
            ],
        },
        {"role": "system", "content": [{"type": "text", "text": "Plan mode is off"}]},
    ],
    "tools": [
        {
            "name": "Bash",
            "description": "Run it",
            "input_schema": COMMAND | {"$schema": "https://json-schema.org/draft/2020-12/schema"},
            "eager_input_streaming": True,
        }
        | EPHEMERAL,
        {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
    ],
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "metadata": {"user_id": "user_abc"},
    "stream": True,
}
