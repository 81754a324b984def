"""Decides which of the words after a flag are its values, and which are positional."""

import json
from collections.abc import Sequence
from typing import Any

from raydeploy.launch.rules import Arity
from raydeploy.launch.words import Given, UsageError

_BOOLEANS = {"true": True, "false": False}


class Arguments:
    """Hands out each flag's values, and collects the words that are left over."""

    def __init__(self, leading: Sequence[str]) -> None:
        self.positional = list(leading)
        self.may_hide_model: str | None = None
        """A flag that took more words than it surely needed. The last of them may have been meant as the model."""

    def take_switch(self, given: Given) -> bool:
        """Whether the switch is on. A config file may say `false`."""
        self._keep_positional(given, given.following)
        if given.attached is None:
            return True
        is_on = _BOOLEANS.get(str(given.attached).lower())
        if is_on is None:
            raise UsageError(f"{given.name} is a switch; give it no value, or true or false in a config file")
        return is_on

    def take_value(self, given: Given) -> Any:
        """One value, which from a config file or a JSON object need not be text."""
        if given.attached is not None:
            self._keep_positional(given, given.following)
            return given.attached
        if not given.following:
            raise UsageError(f"{given.name} needs a value")
        self._keep_positional(given, given.following[1:])
        return given.following[0]

    def take_words(self, given: Given, arity: Arity) -> list[str]:
        if arity is Arity.ONE:
            value = self.take_value(given)
            return [value if isinstance(value, str) else json.dumps(value)]
        if given.attached is not None:
            value = self.take_value(given)
            return [str(each) for each in value] if isinstance(value, list) else [str(value)]
        if arity is Arity.MANY and not given.following:
            raise UsageError(f"{given.name} needs a value")
        surely_needed = 1 if arity is Arity.MANY else 0
        if len(given.following) > surely_needed:
            self.may_hide_model = given.name
        return list(given.following)

    def _keep_positional(self, given: Given, words: Sequence[str]) -> None:
        words = [word for word in words if word != "--"]
        if words and words[0].lower() in _BOOLEANS:
            raise UsageError(f"{given.name} cannot be followed by {words[0]}; give a switch alone, or leave it out")
        # The words are not shown, since they may be further API keys.
        if len(self.positional) + len(words) > 1 and words:
            raise UsageError(f"there are too many words after {given.name}; quote a value that has spaces")
        self.positional += words


def json_object(value: Any, spelling: str) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{spelling} is not valid JSON ({error}); put the object in single quotes") from None
    if not isinstance(value, dict):
        raise UsageError(f'{spelling} must be a JSON object, such as \'{{"key": "value"}}\'')
    return value


def string_list(words: list[str], spelling: str) -> list[str]:
    """vLLM gives some lists as JSON: `--allowed-origins '["*"]'`."""
    if len(words) != 1 or not words[0].startswith("["):
        return words
    try:
        return json.loads(words[0])
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{spelling} is not a valid JSON list ({error}); give the values as separate words") from None
