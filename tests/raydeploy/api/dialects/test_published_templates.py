"""The agent APIs under every published chat template."""

import pytest

from raydeploy.api.dialects.conversation import messages_for_template, tools_for_template
from raydeploy.api.dialects.fields import convert_body
from raydeploy.api.dialects.registry import DIALECTS
from tests.engine.text.test_published_templates import templates  # noqa: F401  (a fixture)
from tests.raydeploy.api.dialects.agent_bodies import CLAUDE_CODE, CODEX
from tests.raydeploy.api.dialects.conversations import CONVERSATION

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def prompt_of(template, route, body):
    dialect = DIALECTS[route]
    chat = dialect.convert(convert_body(body, dialect.body), {}).source
    messages = messages_for_template(chat.messages)
    tools = tools_for_template(chat.tools)
    tokens, _ = template.encode(messages, tools, chat.template_variables, reasoning_effort=chat.reasoning_effort)
    return template.tokenizer.decode(tokens, skip_special_tokens=False)


def test_each_template_renders_the_agents_bodies_and_one_prompt_for_all_dialects(templates):  # noqa: F811
    lost = {}
    for name, template in templates.items():
        assert len({prompt_of(template, route, body) for route, body in CONVERSATION.items()}) == 1, name
        for route, body, marks in (
            ("/v1/responses", CODEX, ("coding agent", "read-only", "Fix the typo", "a.txt", "Patched", "late_tool")),
            ("/v1/messages", CLAUDE_CODE, ("coding agent", "Fix the typo", "denied", "Go on", "Plan mode is off")),
        ):
            prompt = prompt_of(template, route, body)
            if missing := [mark for mark in marks if mark not in prompt]:
                lost[name, route] = missing
    # By design, Mistral's second format drops the calls and results that come before the last user message.
    assert lost == {("generated_v2", "/v1/messages"): ["denied"]}
