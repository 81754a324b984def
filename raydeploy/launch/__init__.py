"""Reads a launch command, whether it was written for Outrider, SGLang or vLLM. Imports no Ray."""

from raydeploy.launch.flags import add_flags, spellings_of
from raydeploy.launch.layout import describe_layout
from raydeploy.launch.reader import Launch, read_launch
from raydeploy.launch.words import UsageError

__all__ = ["Launch", "UsageError", "add_flags", "describe_layout", "read_launch", "spellings_of"]
