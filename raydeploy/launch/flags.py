"""Makes an argparse flag of each field of a settings class."""

import argparse
import json
import typing
from collections.abc import Mapping
from dataclasses import Field, fields
from typing import Any

from engine.config import Settings, flag
from raydeploy.launch.rules import Arity
from raydeploy.settings import base_type


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings], title: str) -> None:
    """A flag that is not given stays out of the parsed namespace, so that the field's own default applies."""
    group = parser.add_argument_group(title)
    for setting in fields(kind):
        help_text = _help_text(setting).replace("%", "%%")
        options = _parsing_options(setting)
        group.add_argument(
            *spellings_of(setting), dest=setting.name, default=argparse.SUPPRESS, help=help_text, **options
        )


def spellings_of(setting: Field[Any]) -> list[str]:
    return [flag(name) for name in (setting.name, *setting.metadata["aliases"])]


def arity_of(setting: Field[Any]) -> Arity:
    kind = base_type(setting.type)
    if kind is bool:
        return Arity.SWITCH
    return Arity.MANY if kind == tuple[str, ...] else Arity.ONE


def takes_json(setting: Field[Any]) -> bool:
    return typing.get_origin(base_type(setting.type)) is Mapping


def _parsing_options(setting: Field[Any]) -> dict[str, Any]:
    kind = base_type(setting.type)
    last_word = setting.name.rpartition("_")[2].upper()
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction if setting.default else "store_true"}
    if choices := setting.metadata["choices"]:
        # `Settings` checks the choice, since it must do so for YAML and Python too.
        return {"metavar": "{" + ",".join(choices) + "}"}
    if takes_json(setting):
        return {"type": json.loads, "metavar": "JSON"}
    if kind == tuple[int, ...]:
        return {"type": _integers, "metavar": "N,N"}
    if kind == tuple[str, ...]:
        return {"nargs": "+", "action": "extend", "metavar": last_word}
    return {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, last_word)}


def _help_text(setting: Field[Any]) -> str:
    """Ends with the default, unless the text already describes it."""
    text = setting.metadata["help"]
    default = setting.default
    if isinstance(default, bool) or default in (None, ()) or "Default" in text:
        return text
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    return f"{text} Default: {shown}."


def _integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(each) for each in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers such as 1,8,32") from None
