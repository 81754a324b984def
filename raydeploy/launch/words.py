"""Splits a command line, or a `--config` file, into flags and their values. Knows nothing of what they mean."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from engine.errors import ConfigError

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?==|\Z)")
_NULL_TAG = "tag:yaml.org,2002:null"
_BOOL_TAG = "tag:yaml.org,2002:bool"


class UsageError(ConfigError):
    """The command cannot be understood. The message has one line for each problem."""


@dataclass(frozen=True)
class Given:
    """One flag as the user gave it."""

    name: str
    attached: Any = None
    """The value after an `=`, in a config file or in a JSON object: text, a bool, a list or a dict."""
    following: tuple[str, ...] = ()
    """The words up to the next flag. Those that the flag does not take are positional."""
    place: str = ""
    """The file and line, ready to go before an error message."""


def normalise(name: str) -> str:
    """As in vLLM, underscores count as hyphens up to the first dot, after which come JSON keys."""
    flag, dot, keys = name.partition(".")
    return flag.replace("_", "-") + dot + keys


def split_command_line(words: Sequence[str]) -> tuple[list[str], list[Given]]:
    """The words before the first flag, and the flags."""
    leading: list[str] = []
    groups: list[tuple[re.Match[str], list[str]]] = []
    for word in words:
        if match := _FLAG.match(word):
            groups.append((match, []))
        elif groups:
            groups[-1][1].append(word)
        elif word != "--":
            leading.append(word)
    flags = []
    for match, following in groups:
        _, equals, value = match.string.partition("=")
        flags.append(Given(normalise(match[0]), value if equals else None, tuple(following)))
    return leading, flags


def read_config_file(path: str) -> list[Given]:
    """The keys of a YAML file, as flags."""
    try:
        loader = yaml.SafeLoader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is None:
            raise UsageError(f"--config {path} is empty; put flags in it, such as `tp-size: 2`, or leave it out")
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must hold one flag on each line, such as `tp-size: 2`")
        loader.flatten_mapping(root)  # applies `<<` merge keys
        return [
            Given(_flag_of(key), _value_of(value, loader), place=f"{path}, line {key.start_mark.line + 1}: ")
            for key, value in root.value
            if value.tag != _NULL_TAG
        ]
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold an API key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text in UTF-8; save it as UTF-8") from None
    except UsageError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} holds a value that JSON cannot express: {error}") from None


def _flag_of(key: yaml.Node) -> str:
    return normalise("--" + str(key.value).strip().lstrip("-"))


def _value_of(node: yaml.Node, loader: yaml.SafeLoader) -> Any:
    """A scalar stays as it was typed, since YAML would turn the revision `0123` or the name `3.10` into a number."""
    if isinstance(node, yaml.ScalarNode):
        return loader.construct_object(node) if node.tag == _BOOL_TAG else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    return json.loads(json.dumps(loader.construct_object(node, deep=True)))
