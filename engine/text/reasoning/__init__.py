"""The formats in which models write reasoning. To add one, write a `ReasoningForm` in its own file and list it here."""

from engine.text.reasoning.base import ReasoningForm, Thinking
from engine.text.reasoning.gemma4 import Gemma4Thought
from engine.text.reasoning.harmony import HarmonyAnalysis
from engine.text.reasoning.mistral import MistralThink
from engine.text.reasoning.think import ThinkTags

__all__ = ["FORMS", "ReasoningForm", "Thinking"]

FORMS: tuple[ReasoningForm, ...] = (HarmonyAnalysis(), Gemma4Thought(), MistralThink(), ThinkTags())
"""A model's format is the first of these that recognises its chat template."""
