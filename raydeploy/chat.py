"""`outrider chat`: a conversation in the terminal, with each reply's speed."""

import contextlib
import http.client
import json
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from engine.errors import OutriderError
from raydeploy.settings import ChatConfig, bearer_header

_DIM, _GREEN, _PLAIN = "\x1b[2m", "\x1b[32m", "\x1b[0m"
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A model's text must not be able to give orders to the terminal."""
_SILENCE_S = 600


class _RefusedError(OutriderError):
    """The server would not or could not answer this message, and may answer another."""


def chat(config: ChatConfig) -> None:
    with _open(config, "models") as response:
        try:
            model = json.load(response)["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise OutriderError(f"{config.url} does not answer as an Outrider server does") from None
    typed = sys.stdin.isatty()
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing)
        _write(f"Chatting with {model}. /clear starts over, Ctrl-C cuts a reply short, Ctrl-D leaves.\n")
    opening = [] if config.system is None else [{"role": "system", "content": config.system}]
    messages = opening
    for line in _lines("\n> " if typed else ""):
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _reply(config, asked)}]
        except _RefusedError as error:
            if not typed:
                raise
            print(f"error: {error}", file=sys.stderr)


def _lines(prompt: str) -> Iterator[str]:
    try:
        while True:
            if line := input(prompt).strip():
                yield line
    except EOFError:
        _write("\n" if prompt else "")
    except UnicodeDecodeError:
        raise OutriderError(f"the input is not {sys.stdin.encoding} text") from None


def _reply(config: ChatConfig, messages: list[dict[str, str]]) -> str:
    """Print the reply as it comes, and return its content."""
    body = {
        "messages": messages,
        "temperature": config.temperature,
        "max_tokens": config.max_tokens,
        "speculate": config.speculate,
        "stream": True,
        "stream_options": {"include_usage": True, "mark_drafts": config.show_drafts},
    }
    dim = _DIM if sys.stdout.isatty() else ""
    content, reasoned, sent, first = "", False, time.perf_counter(), 0.0
    try:
        for event in _events(config, body):
            first = first or time.perf_counter()
            for choice in event["choices"]:
                colour = _GREEN if choice.get("drafted") else ""
                if thought := choice["delta"].get("reasoning_content"):
                    reasoned = True
                    _write(thought, dim + colour)
                if text := choice["delta"].get("content"):
                    _write("\n\n" if reasoned and not content else "")
                    _write(text, colour)
                    content += text
            if usage := event.get("usage"):
                _write("\n")
                _write(_figures(usage, first - sent, time.perf_counter() - first), dim)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        _write("\n" if first else "")
    return content


def _figures(usage: dict[str, Any], waited: float, streamed: float) -> str:
    """The first token comes from the prefill, so neither rate counts it."""
    later = usage["completion_tokens"] - 1
    figures = [f"{later + 1} token{'s' * (later != 0)}", f"first in {waited * 1000:.0f} ms"]
    if later > 0:
        rounds = later - usage["completion_tokens_details"]["accepted_prediction_tokens"]
        figures += [f"{later / max(streamed, 1e-6):.1f} tokens/s", f"{later / max(rounds, 1):.2f} tokens a round"]
    return f"[{', '.join(figures)}]"


def _events(config: ChatConfig, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with _open(config, "chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data:") and line.endswith(b"\n"):
                if "error" in (event := json.loads(line[5:])):
                    raise _RefusedError(event["error"]["message"])
                yield event
    raise OutriderError(f"{config.url} broke off its reply")


@contextlib.contextmanager
def _open(config: ChatConfig, route: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
    """Through no proxy, as the benchmark's client goes, since the server is most often on this machine."""
    url = f"{config.url.rstrip('/').removesuffix('/v1')}/v1/{route}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    for name, value in bearer_header(config.api_key).items():
        request.add_unredirected_header(name, value)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_SILENCE_S) as response:
            yield response
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise OutriderError(f"{config.url} needs its API key; give it with --api-key") from None
        try:
            reason = json.load(error)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            reason = f"{url} answered {error.code}"
        raise _RefusedError(reason) from None
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise OutriderError(f"no answer from {config.url} ({reason}); is `outrider serve` running?") from None


def _write(text: str, style: str = "") -> None:
    text = _CONTROLS.sub("", text).encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)
    print(f"{style}{text}{_PLAIN}" if style else text, end="", flush=True)
