"""Turns the flags of a launch command into our settings, by way of the table of the peers' flags."""

import argparse
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from engine.config import Settings, flag
from engine.errors import ConfigError
from raydeploy.launch import table
from raydeploy.launch.flags import add_flags, arity_of, spellings_of, takes_json
from raydeploy.launch.layout import convert_layout
from raydeploy.launch.rules import Alias, Arity, Expand, Ignore, Refuse, Rule, SameAs
from raydeploy.launch.values import Arguments, json_object, string_list
from raydeploy.launch.words import Given, UsageError, read_config_file, split_command_line
from raydeploy.settings import base_type, pick, suggest

_EXACT_RULES = {rule.name: rule for rule in table.TABLE if rule.arity is not Arity.ANY}
_PATTERN_RULES = [rule for rule in table.TABLE if rule.arity is Arity.ANY]
_SUFFIXED_NUMBER = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])")
_MULTIPLIERS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_MAX_PROBLEMS_SHOWN = 20


@dataclass(frozen=True)
class Launch:
    settings: list[Any]
    """One object for each of the settings classes that were asked for."""
    notices: list[str]


def read_launch(words: Sequence[str], kinds: Sequence[type[Settings]]) -> Launch:
    """Read the words after the command's name. Flags on the command line win over those in a `--config` file."""
    leading, flags = split_command_line(words)
    reader = _Reader(kinds, Arguments(leading))
    for given in flags:
        if given.name == "--config":
            reader.read_file(given)
    reader.file_model = reader.values.pop("model", None)
    for given in flags:
        if given.name != "--config":
            reader.read(given)
    return reader.finish()


@dataclass
class _Reader:
    kinds: Sequence[type[Settings]]
    arguments: Arguments
    values: dict[str, Any] = field(default_factory=dict)
    """By the name of the setting."""
    spellings: dict[str, str] = field(default_factory=dict)
    """The flag that gave each value, spelled in full."""
    file_model: str | None = None
    written_for_vllm: bool = False
    repeats: list[tuple[str, str, SameAs]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._parser = argparse.ArgumentParser(exit_on_error=False)
        self._own: dict[str, Field[Any]] = {}
        for kind in self.kinds:
            add_flags(self._parser, kind, kind.__name__)
            for setting in fields(kind):
                self._own |= dict.fromkeys(spellings_of(setting), setting)

    def read_file(self, given: Given) -> None:
        (path,) = self.arguments.take_words(given, Arity.ONE)
        entries = read_config_file(path)
        if any(entry.name == "--applications" for entry in entries):
            raise UsageError(f"{path} is a Ray Serve config; start it with `serve run {path}`")
        for entry in entries:
            self.read(entry)

    def read(self, given: Given) -> None:
        """Apply one flag. A problem is recorded, so that the user learns of all of them in one run."""
        try:
            name = self._expand_prefix(given.name)
            self._apply(replace(given, name=name), name)
        except UsageError as error:
            self.problems.append(f"{given.place}{error}")

    def finish(self) -> Launch:
        self._choose_model()
        for spelling, value, rule in self.repeats:
            if value == self.values.get(rule.setting):
                self.ignored.append(spelling)
            else:
                self.problems.append(f"{spelling} is not supported: {rule.advice}")
        if self.problems:
            raise UsageError("\n".join(self.problems[:_MAX_PROBLEMS_SHOWN]))
        self._drop_placeholder_draft()

        notices = []
        if self.ignored:
            notices.append(f"ignoring {', '.join(dict.fromkeys(self.ignored))}: no effect on the replies here")
        greedy_flag = self.arguments.may_hide_model
        if greedy_flag and "model" not in self.values:
            notices.append(f"the words after {greedy_flag} are its values; to name a model, put it first")
        with self._naming_peer_flags():
            notices += convert_layout(self.values, self.spellings, self.written_for_vllm)
            return Launch([pick(kind, self.values) for kind in self.kinds], notices)

    # Finding a flag

    def _expand_prefix(self, name: str) -> str:
        """Both peers accept any unambiguous prefix of a flag, such as `--mem-frac`."""
        if name in self._own or name in _EXACT_RULES or not name.startswith("--"):
            return name
        matches = sorted(known for known in {*self._own, *_EXACT_RULES} if known.startswith(name))
        if not matches:
            return name
        if not all(match.startswith(matches[0]) for match in matches):
            raise UsageError(f"{name} is ambiguous; write one of {', '.join(matches[:6])} in full")
        return matches[0]

    def _apply(self, given: Given, spelling: str) -> None:
        """`given.name` changes as aliases are followed, while `spelling` stays what the user wrote."""
        name = given.name
        stem, _, keys = name.partition(".")
        opposite = _opposite(name)
        if name in self._own:
            self._set_own(given, spelling)
        elif name in _EXACT_RULES:
            self._follow(_EXACT_RULES[name], given, spelling)
        elif keys and stem in self._own:
            self._set_json_key(self._own[stem], keys, given, spelling)
        elif keys and stem in _EXACT_RULES and not isinstance(_EXACT_RULES[stem].treatment, Expand):
            self._follow(_EXACT_RULES[stem], given, spelling, keys)
        elif self._is_switch(opposite):
            is_on = self.arguments.take_switch(given)
            self._apply(Given(opposite, attached=not is_on), spelling)
        elif rule := _find_pattern(name.replace("--no-", "--", 1)):
            self._follow(rule, given, spelling)
        else:
            known = [*self._own, *_EXACT_RULES]
            hint = suggest(name, known) or "; if it is a flag of SGLang or vLLM, see docs/migrating.md, or drop it"
            raise UsageError(f"unknown argument {spelling:.100}{hint}")

    def _is_switch(self, name: str) -> bool:
        if name in self._own:
            return arity_of(self._own[name]) is Arity.SWITCH
        return name in _EXACT_RULES and _EXACT_RULES[name].arity is Arity.SWITCH

    # The peers' flags

    def _follow(self, rule: Rule, given: Given, spelling: str, keys: str = "") -> None:
        """`keys` is what follows the dot, if the rule is for a JSON flag and only one of its keys is given."""
        self.written_for_vllm |= rule.vllm_only
        if rule.arity is Arity.SWITCH:
            self._follow_switch(rule, self.arguments.take_switch(given), spelling)
            return
        match rule.treatment:
            case Alias(target, values, also):
                value = self.arguments.take_value(given)
                if isinstance(value, str) and value in values:
                    for each in (target, *also):
                        self._apply_mapped(each, values[value], spelling)
                else:
                    self._apply(Given(f"{target}.{keys}" if keys else target, value), spelling)
            case Expand():
                for key, value in json_object(self.arguments.take_value(given), spelling).items():
                    if value is not None:
                        self.read(Given(f"{rule.name}.{key}", _as_attached(value), place=given.place))
            case SameAs() as same_as:
                self.repeats.append((spelling, self.arguments.take_words(given, Arity.ONE)[0], same_as))
            case Refuse(advice, unless):
                words = self.arguments.take_words(given, rule.arity)
                is_off = given.attached is False or given.name.startswith("--no-")
                if not is_off and " ".join(words).lower() not in unless:
                    raise UsageError(f"{spelling} is not supported: {advice}")
                self.ignored.append(spelling)
            case Ignore():
                self.arguments.take_words(given, rule.arity)
                self.ignored.append(spelling)

    def _follow_switch(self, rule: Rule, is_on: bool, spelling: str) -> None:
        # vLLM's `--enable-x` and `--no-enable-x` may both have rows, and then each undoes the other.
        rows = [(rule, is_on)]
        if opposite := _EXACT_RULES.get(_opposite(rule.name)):
            rows.append((opposite, not is_on))
        acting = next((row for row, row_is_on in rows if row_is_on), None)
        for row, row_is_on in rows:
            if isinstance(row.treatment, Alias) and row_is_on:
                self._apply_mapped(row.treatment.target, row.treatment.values.get("", ""), row.name)
            elif isinstance(row.treatment, Alias):
                self._undo(row.treatment.target, row.treatment.values.get(""))
        if acting is not None and isinstance(acting.treatment, Refuse):
            raise UsageError(f"{spelling} is not supported: {acting.treatment.advice}")
        if not isinstance((acting or rule).treatment, Alias):
            self.ignored.append(spelling)

    def _apply_mapped(self, target: str, value: str | None, spelling: str) -> None:
        if value is None:
            self._undo(target)
        else:
            self._apply(Given(target, value or True), spelling)

    def _undo(self, target: str, only_value: str | None = None) -> None:
        """Return one of our settings to its default."""
        setting = self._own.get(target)
        if setting is not None and only_value in (None, str(self.values.get(setting.name))):
            self.values.pop(setting.name, None)
            self.spellings.pop(setting.name, None)

    # Our own flags

    def _set_own(self, given: Given, spelling: str) -> None:
        setting = self._own[given.name]
        arity = arity_of(setting)
        if arity is Arity.SWITCH:
            self._store(setting, self.arguments.take_switch(given), spelling)
            return
        if takes_json(setting):
            self._store_json(setting, json_object(self.arguments.take_value(given), spelling), spelling)
            return
        if isinstance(given.attached, list) and base_type(setting.type) == tuple[int, ...]:
            given = replace(given, attached=",".join(map(str, given.attached)))  # such as `speculative-taps: [2, 15]`
        words = self.arguments.take_words(replace(given, name=spelling), arity)
        if arity is Arity.MANY:
            self._store(setting, string_list(words, spelling), spelling)
        else:
            self._set_word(setting, words[0], spelling)

    def _set_word(self, setting: Field[Any], word: str, spelling: str) -> None:
        own_flag = flag(setting.name)
        for pattern, ours in table.VALUE_ALIASES.get(own_flag, {}).items():
            if fnmatchcase(word.lower(), pattern):
                if ours is None:
                    self._undo(own_flag)
                    return
                word = ours
        if own_flag in table.IGNORE_OTHER_VALUES and word.lower() not in setting.metadata["choices"]:
            self._undo(own_flag)
            self.ignored.append(f"{spelling} {word}")
            return
        if base_type(setting.type) is int and (number := _SUFFIXED_NUMBER.fullmatch(word)):
            word = str(int(Decimal(number[1]) * _MULTIPLIERS[number[2]]))
        try:
            parsed = self._parser.parse_args([f"{own_flag}={word}"])
        except argparse.ArgumentError as error:
            raise UsageError(f"argument {spelling}: {error.message}") from None
        self._store(setting, getattr(parsed, setting.name), spelling)

    def _set_json_key(self, setting: Field[Any], keys: str, given: Given, spelling: str) -> None:
        """vLLM's `--hf-overrides.rope_parameters.factor 4`."""
        if not takes_json(setting):
            raise UsageError(f"{spelling}: {flag(setting.name)} takes no JSON object, so it has no keys")
        value = self.arguments.take_value(given)
        if isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):  # Text that is not JSON is a string.
                value = json.loads(value)
        for key in reversed(keys.split(".")):
            value = {key: value}
        self._store_json(setting, value, spelling)

    def _store_json(self, setting: Field[Any], value: dict[str, Any], spelling: str) -> None:
        self._store(setting, _merge(self.values.get(setting.name, {}), value), spelling)

    def _store(self, setting: Field[Any], value: Any, spelling: str) -> None:
        self.values[setting.name] = value
        self.spellings[setting.name] = spelling

    # Putting the flags together

    def _choose_model(self) -> None:
        named = list(self.arguments.positional)
        if "model" in self.values:
            named.append(self.values["model"])
        if len(set(named)) > 1:
            self.problems.append("more than one model is named; give one, either first or after --model")
        elif named:
            self.values["model"] = named[0]
        elif self.file_model is not None:
            self.values["model"] = self.file_model

    def _drop_placeholder_draft(self) -> None:
        """For the methods that have no draft model, vLLM lets `model` name the method or repeat the target."""
        draft = self.values.get("speculative_draft_model_path")
        if draft is None or self.spellings["speculative_draft_model_path"] in self._own:
            return
        if draft in ("ngram", "[ngram]"):
            self.values.setdefault("speculative_algorithm", "ngram")
        elif draft == self.values.get("model"):
            self.values.setdefault("speculative_algorithm", "mtp")
        else:
            return
        del self.values["speculative_draft_model_path"]

    @contextlib.contextmanager
    def _naming_peer_flags(self) -> Iterator[None]:
        """The settings' errors name our flags, so add which of the user's flags each one stands for."""
        try:
            yield
        except ConfigError as error:
            mentioned = re.findall(r"--[\w-]+", str(error))
            origins = [
                f"{flag(name)} is your {spelling}"
                for name, spelling in self.spellings.items()
                if flag(name) in mentioned and spelling not in self._own
            ]
            if not origins:
                raise
            raise type(error)(f"{error} ({'; '.join(origins)})") from None


def _opposite(name: str) -> str:
    if name.startswith("--no-"):
        return "--" + name.removeprefix("--no-")
    return "--no-" + name.removeprefix("--")


def _find_pattern(name: str) -> Rule | None:
    return next((rule for rule in _PATTERN_RULES if fnmatchcase(name, rule.name)), None)


def _as_attached(value: Any) -> Any:
    """Numbers become text, as on a command line."""
    return value if isinstance(value, str | bool | list | dict) else json.dumps(value)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_objects = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_objects else value
    return merged
