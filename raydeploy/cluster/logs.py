"""The log lines of an engine's actors: how they are written, and how their warnings are found again."""

import contextlib
import logging
import re
from pathlib import Path

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_WARNING = re.compile(rb"^[\d-]+ [\d:,]+ WARNING engine[\w.]*: (.+)\n", re.MULTILINE)


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    logger = logging.getLogger("engine")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


class Warnings:
    """Follows a Ray log folder. Asking the actors instead would interrupt their loops, and count as load in Serve."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._seen: set[str] = set()

    def take(self) -> list[str]:
        """Each text once, however many engines and restarts repeat it."""
        fresh = []
        for path in sorted(self._folder.glob("worker-*.err")):
            with contextlib.suppress(FileNotFoundError):  # in mid-rotation
                for found in _WARNING.findall(self._new_lines(path)):
                    if (text := found.decode(errors="replace")) not in self._seen:
                        self._seen.add(text)
                        fresh.append(text)
        return fresh

    def _new_lines(self, path: Path) -> bytes:
        offset = self._offsets.get(path, 0)
        if path.stat().st_size < offset:  # rotated
            offset = 0
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._offsets[path] = offset + len(whole)
        return whole
