"""The formats in which models write tool calls. To add one, write a `CallForm` in its own file and list it here."""

from engine.text.calls.base import CallForm, Tool, ToolUse
from engine.text.calls.deepseek import DeepSeekV3, DeepSeekV31
from engine.text.calls.dsml import Dsml
from engine.text.calls.gemma4 import Gemma4
from engine.text.calls.glm import Glm
from engine.text.calls.harmony import Harmony
from engine.text.calls.hermes import Hermes
from engine.text.calls.kimi_k2 import KimiK2
from engine.text.calls.llama3 import Llama3
from engine.text.calls.minimax_m2 import MiniMaxM2
from engine.text.calls.mistral import Mistral
from engine.text.calls.qwen_xml import QwenXml

__all__ = ["FORMS", "CallForm", "Hermes", "Tool", "ToolUse"]

FORMS: tuple[CallForm, ...] = (
    QwenXml(),
    Glm(),
    Hermes(),
    Llama3(),
    Mistral(),
    DeepSeekV3(),
    DeepSeekV31(),
    Dsml(),
    KimiK2(),
    MiniMaxM2(),
    Gemma4(),
    Harmony(),
)
"""A model's format is the first of these that recognises its chat template."""
