"""Reasoning between `[THINK]` and `[/THINK]`, as Mistral's models write it."""

from engine.text.reasoning.think import ThinkTags


class MistralThink(ThinkTags):
    names = ("mistral",)
    opening = "[THINK]"
    closing = "[/THINK]"
    markers = (opening, closing)
