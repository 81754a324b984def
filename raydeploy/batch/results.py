"""The output file. It is also the only record of progress: a line counts as answered once its result is in it."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from engine.errors import ConfigError
from raydeploy.batch.lines import ID_PREFIX

ENGINE_FAILED = "engine_failed"
"""The code of a line that was open when the engine failed. It is no answer: the next run tries the line again."""

_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class Response(Struct):
    status_code: int
    request_id: str
    body: Any


class LineError(Struct):
    code: str
    message: str


class Result(Struct):
    id: str
    custom_id: str | int | None
    response: Response | None
    error: LineError | None


class ResultFile:
    """Opens the file for one run, keeping other runs out until it is closed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.answered: set[str] = set()
        """The ids of the lines that have a result."""
        self.failed = 0
        """How many of those results are errors."""
        self.suspects: set[str] = set()
        """The ids of the lines that were open when an earlier run's engine failed."""
        if path.exists() and not path.is_file():
            raise ConfigError(f"--output-file {path} must be a regular file, so that a run can resume from it")
        with self._explaining_errors():
            self._file: BinaryIO = path.open("a+b", buffering=0)
        self._lock(self._file)

    def resume(self, line_ids: Collection[str], model: str, retry_failed: bool) -> None:
        """Read the results of earlier runs, and remove those that no longer count. Good answers are never removed."""
        kept = []
        with self._explaining_errors():
            self._file.seek(0)
            content = self._file.read()
        raw_lines = content.split(b"\n")
        for number, raw in enumerate(raw_lines, 1):
            result = self._decode(raw, number, is_last=number == len(raw_lines))
            if result is None:
                continue
            if result.error is None:
                self._check_belongs(result, number, line_ids, model)
            elif result.error.code == ENGINE_FAILED:
                self.suspects.add(result.id)
                continue
            elif retry_failed or result.id not in line_ids:  # The user has corrected or removed that line.
                continue
            self._count(result)
            kept.append(raw + b"\n")
        if (cleaned := b"".join(kept)) != content:
            self._replace(cleaned)

    def write(self, result: Result) -> None:
        remaining = memoryview(msgspec.json.encode(result) + b"\n")
        with self._explaining_errors():
            while remaining:  # Only a full disk or a signal makes a write stop short.
                remaining = remaining[self._file.write(remaining) :]
        self._count(result)

    def close(self) -> None:
        with self._file, self._explaining_errors():
            os.fsync(self._file.fileno())

    def _count(self, result: Result) -> None:
        if result.error is not None and result.error.code == ENGINE_FAILED:
            return
        self.answered.add(result.id)
        self.failed += result.error is not None

    def _decode(self, raw: bytes, number: int, is_last: bool) -> Result | None:
        """`None` for a blank line, and for the unfinished last line that a kill or a power cut leaves."""
        text = raw.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\0")
        if not text:
            return None
        try:
            return msgspec.json.decode(text, type=Result)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if is_last and text[: len(_LINE_START)] == _LINE_START[: len(text)]:
                return None
        raise ConfigError(
            f"line {number} of {self._path} is not a batch result; delete that line, or use a new --output-file"
        )

    def _check_belongs(self, result: Result, number: int, line_ids: Collection[str], model: str) -> None:
        place = f"line {number} of {self._path}"
        if result.id not in line_ids:
            raise ConfigError(
                f"{place} answers a request (custom_id {result.custom_id!r:.80}) that has changed or is no longer "
                "in the input; delete that line, or use a new --output-file"
            )
        body = result.response.body if result.response else None
        if isinstance(body, dict) and body.get("model", model) != model:
            raise ConfigError(
                f"{place} is from the model {body['model']!r:.200}, not {model!r}; use a new --output-file"
            )

    def _replace(self, content: bytes) -> None:
        """Replace the file in one step, so that a kill now loses nothing."""
        target = self._path.resolve()
        with self._explaining_errors():
            descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
            try:
                with open(descriptor, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(descriptor)
                os.chmod(temporary, target.stat().st_mode)
                replacement = open(temporary, "ab", buffering=0)  # noqa: SIM115  (`close` closes it)
                self._lock(replacement)
                os.replace(temporary, target)
            finally:
                Path(temporary).unlink(missing_ok=True)
        self._file.close()
        self._file = replacement

    def _lock(self, file: BinaryIO) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ConfigError(f"another run is writing {self._path}; wait for it, or use a new --output-file") from None
        except OSError:
            pass  # Some network file systems have no locks.

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write --output-file {self._path}: {error.strerror}") from None
