"""The formats in which models write their reasoning. To add one, write a `ReasoningForm` and list it here."""

from engine.text.reasoning.base import ReasoningForm, Thinking
from engine.text.reasoning.think import ThinkTags

__all__ = ["FORMS", "ReasoningForm", "Thinking"]

FORMS: tuple[ReasoningForm, ...] = (ThinkTags(),)
"""A model's format is the first of these that recognises its chat template."""
