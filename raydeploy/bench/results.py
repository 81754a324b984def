"""A benchmark's results, as a table and as JSON."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.errors import ConfigError


def table(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> str:
    """Right-aligned columns. `columns` maps each key of the rows to a heading and a format. `None` prints as a dash."""
    lines = [[heading for heading, _ in columns.values()]]
    for row in rows:
        lines.append(["-" if row[key] is None else format(row[key], spec) for key, (_, spec) in columns.items()])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def write_json(path: str | None, results: Mapping[str, Any]) -> None:
    if path is not None:
        try:
            Path(path).write_text(json.dumps(results, indent=2) + "\n")
        except OSError as error:
            raise ConfigError(f"cannot write --json {path}: {error.strerror}") from None
