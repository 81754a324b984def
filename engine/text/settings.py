"""The chat settings: `--chat-template`, `--tool-call-parser` and `--reasoning-parser`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import jinja2

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.text import calls, reasoning
from engine.text.prompts import read_text

Form = TypeVar("Form", calls.CallForm, reasoning.ReasoningForm)

_JINJA_TAG = re.compile(r"\{[{%]")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
"""A tag that transformers adds to Jinja. It marks text and renders nothing."""


def check_chat_settings(config: EngineConfig) -> EngineConfig:
    """Raise `ConfigError` for a bad setting. The result holds the template's text, so other nodes need no file."""
    call_form(config.tool_call_parser)
    reasoning_form(config.reasoning_parser)
    if config.chat_template is None:
        return config
    return replace(config, chat_template=read_chat_template(config.chat_template))


def call_form(name: str | None) -> calls.CallForm | None:
    return _find_form(name, calls.FORMS, "--tool-call-parser")


def reasoning_form(name: str | None) -> reasoning.ReasoningForm | None:
    return _find_form(name, reasoning.FORMS, "--reasoning-parser")


def read_chat_template(given: str) -> str:
    """The Jinja source that `--chat-template` gives, directly or as the path of a file."""
    if _JINJA_TAG.search(given):
        source = given
    elif _is_file(given):
        source = read_text(Path(given).expanduser(), "chat template")
        if not _JINJA_TAG.search(source):
            raise ConfigError(f"--chat-template {given} is not a Jinja template: it has no {{{{ or {{% tag")
    else:
        raise ConfigError(
            f"--chat-template {given!r:.200} is not a file; give the path of a Jinja file, or the template's text. "
            "There are no built-in templates: leave the flag out to use the model's own"
        )
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"--chat-template is not valid Jinja: line {error.lineno}: {error.message}") from None
    return source


def _is_file(path: str) -> bool:
    try:
        return Path(path).expanduser().is_file()
    except (OSError, RuntimeError):  # too long for a path, or it starts with an unknown ~user
        return False


def _find_form(name: str | None, forms: Sequence[Form], flag: str) -> Form | None:
    """`None` leaves the choice to the chat template. SGLang and vLLM differ in their use of `-` and `_`."""
    if name is None or name.lower() == "auto":
        return None
    by_name = {each: form for form in forms for each in form.names}
    for each, form in by_name.items():
        if each.replace("-", "_") == name.lower().replace("-", "_"):
            return form
    raise ConfigError(
        f"{flag} {name!r:.80} is not a format that Outrider reads; use one of {', '.join(sorted(by_name))}, "
        "or leave the flag out to choose from the chat template"
    )
