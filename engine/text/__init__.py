"""Between text and tokens: chat templates, incremental detokenising, stop strings, tool calls and grammars."""

from engine.text.prompts import read_prompts
from engine.text.stream import TextStream
from engine.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "read_prompts"]
