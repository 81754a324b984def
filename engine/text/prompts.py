"""Reads files of prompts, for the benchmark and the draft trainer."""

import codecs
import json
import re
from pathlib import Path

from engine.errors import ConfigError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
# Not `str.splitlines`, which also breaks at U+2028 and others that a JSON string may hold unescaped.
_LINE_END = re.compile(r"\r\n|\r|\n")
_FORM = 'each line must be one JSON object, such as {"prompt": "Hello"}'


def read_prompts(path: str | Path) -> list[str]:
    """One prompt a line: JSON objects with a "prompt" key, or plain text. Blank lines are skipped."""
    path = Path(path)
    text = read_text(path, "prompt file")
    lines = [(number, line) for number, line in enumerate(_LINE_END.split(text), 1) if line.strip()]
    if not lines:
        raise ConfigError(f"{path} holds no prompts")
    if path.suffix.lower() in _JSON_SUFFIXES or _OPENS_JSON.match(text):
        return [_prompt_of(line, f"{path}, line {number}") for number, line in lines]
    return [line.strip() for _, line in lines]


def read_text(path: Path, what: str) -> str:
    """A text file in UTF-8 or UTF-16, without byte order marks. Errors call it `what`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not {encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}, line {line}: holds a NUL byte, so it is not UTF-8 text; save the file as UTF-8")
    # Files that were joined end to end each bring their own byte order mark.
    return re.sub("(?m)^\ufeff", "", text)


def _prompt_of(line: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where}: not JSON ({getattr(error, 'msg', error)}); {_FORM}") from None
    if not isinstance(record, dict) or "prompt" not in record:
        raise ConfigError(f'{where}: no "prompt" key; {_FORM}')
    prompt = record["prompt"]
    if not isinstance(prompt, str) or not prompt.strip():
        raise ConfigError(f'{where}: "prompt" must be some text, not {prompt!r:.60}')
    if re.search("[\ud800-\udfff]", prompt):
        raise ConfigError(f'{where}: "prompt" holds a lone surrogate, which is not a character')
    return prompt
