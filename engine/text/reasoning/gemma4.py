"""Gemma 4's reasoning, which lies between `<|channel>thought` and `<channel|>`."""

from engine.text.lark import Lark
from engine.text.reasoning.think import ThinkTags

_CHANNEL = "<|channel>"


class Gemma4Thought(ThinkTags):
    names = ("gemma4",)
    opening = f"{_CHANNEL}thought"
    closing = "<channel|>"
    markers = (_CHANNEL, closing)

    def opening_rule(self, lark: Lark) -> str:
        return f'{lark.marker(_CHANNEL)} "thought"'
