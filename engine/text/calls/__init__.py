"""The forms in which models write tool calls. Each is read from a reply, and can be enforced by a grammar."""

from engine.text.calls.base import CallForm, Tool, ToolUse
from engine.text.calls.json_forms import Hermes, Llama3
from engine.text.calls.xml_form import QwenXml

__all__ = ["FORMS", "CallForm", "Hermes", "Tool", "ToolUse"]

FORMS: tuple[CallForm, ...] = (QwenXml(), Hermes(), Llama3())
"""The first that recognises a chat template is its form."""
