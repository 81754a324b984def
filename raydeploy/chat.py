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

_DIM = "\x1b[2m"
_GREEN = "\x1b[32m"
_PLAIN = "\x1b[0m"
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Control characters are removed from a model's text, so that it cannot send escape sequences to the terminal."""
_READ_TIMEOUT_S = 600


class _RefusedError(OutriderError):
    """The server gave an error for this message. The conversation can go on with another."""


def chat(config: ChatConfig) -> None:
    with _open(config, "models") as response:
        try:
            model = json.load(response)["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise OutriderError(f"{config.url} does not answer as an Outrider server does") from None
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing)
        _write(f"Chatting with {model}. /clear starts over, Ctrl-C cuts a reply short, Ctrl-D leaves.\n")
    opening = [] if config.system is None else [{"role": "system", "content": config.system}]
    messages = opening
    for line in _lines("\n> " if interactive else ""):
        if line == "/clear":
            messages = opening
            continue
        with_question = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*with_question, {"role": "assistant", "content": _reply(config, with_question)}]
        except _RefusedError as error:
            if not interactive:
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
    content = ""
    has_reasoning = False
    sent_at = time.perf_counter()
    first_event_at = 0.0
    try:
        for event in _events(config, body):
            first_event_at = first_event_at or time.perf_counter()
            for choice in event["choices"]:
                colour = _GREEN if choice.get("drafted") else ""
                if thought := choice["delta"].get("reasoning_content"):
                    has_reasoning = True
                    _write(thought, dim + colour)
                if text := choice["delta"].get("content"):
                    _write("\n\n" if has_reasoning and not content else "")
                    _write(text, colour)
                    content += text
            if usage := event.get("usage"):
                _write("\n")
                _write(_figures(usage, first_event_at - sent_at, time.perf_counter() - first_event_at), dim)
    except KeyboardInterrupt:
        # In a terminal, Ctrl-C ends only this reply.
        if not sys.stdin.isatty():
            raise
    finally:
        _write("\n" if first_event_at else "")
    return content


def _figures(usage: dict[str, Any], first_token_s: float, decode_s: float) -> str:
    """The first token comes from the prefill, so neither rate counts it."""
    tokens = usage["completion_tokens"]
    decoded = tokens - 1
    figures = ["1 token" if tokens == 1 else f"{tokens} tokens", f"first in {first_token_s * 1000:.0f} ms"]
    if decoded > 0:
        rounds = decoded - usage["completion_tokens_details"]["accepted_prediction_tokens"]
        figures.append(f"{decoded / max(decode_s, 1e-6):.1f} tokens/s")
        figures.append(f"{decoded / max(rounds, 1):.2f} tokens a round")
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
    """Ignores the environment's proxy settings, since the server is usually on this machine."""
    url = f"{config.url.rstrip('/').removesuffix('/v1')}/v1/{route}"
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    for name, value in bearer_header(config.api_key).items():
        request.add_unredirected_header(name, value)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=_READ_TIMEOUT_S) as response:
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
    encoding = sys.stdout.encoding
    text = _CONTROLS.sub("", text).encode(encoding, "replace").decode(encoding)
    print(f"{style}{text}{_PLAIN}" if style else text, end="", flush=True)
