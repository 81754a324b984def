"""The request that every dialect converts its body to, and the plan that the planner makes from it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from engine.sampling_params import SamplingParams
from engine.text import Tokenizer
from engine.text.calls import ToolUse
from engine.text.grammar import Constraint
from engine.text.reasoning import Thinking
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.conversation import Message, OfferedTool, ToolChoice

Prompt = str | list[int]


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, in the terms of OpenAI's chat API, which are also those of chat templates."""

    messages: list[Message]
    tools: list[OfferedTool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    """`None` adds it unless the final message is continued."""
    continue_final_message: bool = False


@dataclass(frozen=True, kw_only=True)
class NeutralRequest:
    """What a client asks for, whichever dialect it spoke."""

    model: str
    source: Chat | Sequence[Prompt]
    params: SamplingParams
    constraint: Constraint | None = None
    n: int = 1
    """Choices for each prompt."""
    cache_salt: str | None = None
    priority: int = 0


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A tokenized request: the generations to run, and what is needed to parse their text."""

    request: NeutralRequest
    model: str
    """The name to reply with."""
    choices: list[Generation]
    """`n` for each prompt, in order."""
    tokenizer: Tokenizer
    thinking: Thinking = Thinking.NEVER
    tool_use: ToolUse | None = None

    @property
    def needs_grammar(self) -> bool:
        """If so, build one from the constraint, `tool_use` and `thinking`, and set it before any choice runs."""
        return self.request.constraint is not None or (self.tool_use is not None and self.tool_use.needs_grammar)

    def draw_seeds(self, source: random.Random) -> None:
        """Give each choice a seed from `source`, unless the request has its own."""
        if self.request.params.seed is None:
            for choice in self.choices:
                params = replace(choice.request.params, seed=source.getrandbits(64))
                choice.request = replace(choice.request, params=params)

    def set_grammar(self, grammar: str | None) -> None:
        for choice in self.choices:
            params = replace(choice.request.params, grammar=grammar)
            choice.request = replace(choice.request, params=params)
