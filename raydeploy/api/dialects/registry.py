"""Every route that generates text."""

from raydeploy.api.dialects.anthropic import MESSAGES
from raydeploy.api.dialects.base import Dialect
from raydeploy.api.dialects.openai.chat import CHAT
from raydeploy.api.dialects.openai.completions import COMPLETIONS
from raydeploy.api.dialects.responses import RESPONSES
from raydeploy.api.dialects.sglang import GENERATE

DIALECTS: dict[str, Dialect] = {dialect.path: dialect for dialect in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, GENERATE)}


def dialect_for(path: str) -> Dialect:
    """The dialect whose error body a path uses: that of the route at or above it, or else OpenAI's."""
    for dialect in DIALECTS.values():
        if path == dialect.path or path.startswith(dialect.path + "/"):
            return dialect
    return CHAT
