"""How a reply is written: as one JSON body or as server-sent events, in OpenAI's forms and in SGLang's."""

from raydeploy.api.formats.base import DONE, Format, event
from raydeploy.api.formats.generate import GenerateFormat
from raydeploy.api.formats.openai import ChatFormat, CompletionFormat

__all__ = ["DONE", "ChatFormat", "CompletionFormat", "Format", "GenerateFormat", "event"]
