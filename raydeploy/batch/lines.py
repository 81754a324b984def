"""Reads the input file. A line that is not a valid request is kept, with the reason, so that it gets an error line."""

import codecs
import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from engine.errors import ConfigError, RequestError
from raydeploy.api.dialects.fields import read_json

ID_PREFIX = "batch_req_"
# `str.splitlines` would also split at U+2028 and other characters that a JSON string may hold.
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Line:
    number: int
    id: str
    """A digest of the request. It stays the same if the file is saved differently, or other lines are added."""
    custom_id: str | int | None
    text: str
    problem: str | None
    """Why the line cannot be run, if that shows without looking at its body."""


def read_lines(path: Path) -> list[Line]:
    text = _read_text(path)
    _check_is_json_lines(text, path)
    lines = []
    first_uses: dict[str | int, int] = {}
    repeats: Counter[object] = Counter()
    for number, raw in enumerate(_LINE_END.split(text), 1):
        # Files that were joined end to end each bring their own byte order mark.
        stripped = raw.lstrip("\ufeff").strip()
        if not stripped:
            continue
        custom_id: str | int | None
        try:
            custom_id, content = _identify(stripped)
            problem = None
        except RequestError as error:
            custom_id = None
            content = json.dumps(stripped)
            problem = str(error)
        if custom_id is not None and first_uses.setdefault(custom_id, number) != number:
            problem = f"its custom_id is already used on line {first_uses[custom_id]}; give each line its own"
        # Counting the repeats gives equal lines different ids.
        identity = (custom_id, content if custom_id is None else None)
        repeats[identity] += 1
        digest = hashlib.sha256(f"{repeats[identity]} {content}".encode()).hexdigest()
        lines.append(Line(number, ID_PREFIX + digest[:32], custom_id, stripped, problem))
    if not lines:
        raise ConfigError(f"{path} holds no requests")
    return lines


def _read_text(path: Path) -> str:
    """Bytes that are not UTF-8 become lone surrogates, so that they spoil only their own line."""
    try:
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16", "surrogatepass")
    except OSError as error:
        raise ConfigError(f"cannot read --input-file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} ends in the middle of a UTF-16 character; save it again, as UTF-8") from None
    text = data.decode("utf-8-sig", "surrogateescape")
    if text.count("\0") > len(text) // 4:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def _check_is_json_lines(text: str, path: Path) -> None:
    """A JSON array, or an indented object, would otherwise give an error for every line."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return
    if isinstance(document, list) or _LINE_END.search(text.strip()):
        selector = ".[]" if isinstance(document, list) else "."
        raise ConfigError(f"{path} must have one request on each line; convert it with `jq -c '{selector}'`")


def _identify(text: str) -> tuple[str | int, str]:
    """The line's custom_id, and its JSON in a form that does not depend on spacing or on the order of keys."""
    try:
        record = read_json(text.encode(), "it")
        content = json.dumps(record, sort_keys=True)
    except UnicodeEncodeError:
        raise RequestError("it is not UTF-8 text; save the file as UTF-8") from None
    except RecursionError:
        raise RequestError("it is nested too deeply") from None
    if not isinstance(record, dict):
        raise RequestError("it must be a JSON object with custom_id, url and body")
    if type(record.get("custom_id")) not in (str, int):
        raise RequestError("it needs a custom_id, which is a string that identifies its result")
    return record["custom_id"], content
