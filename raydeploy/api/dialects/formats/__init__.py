"""How a reply is written: as one JSON body or as server-sent events, in OpenAI's forms and in SGLang's."""

from raydeploy.api.dialects.formats.base import DONE, Format, event
from raydeploy.api.dialects.formats.generate import GenerateFormat
from raydeploy.api.dialects.formats.openai import ChatFormat, CompletionFormat

__all__ = ["DONE", "ChatFormat", "CompletionFormat", "Format", "GenerateFormat", "event"]
