"""The real HTTP app over a scripted engine, so that a test chooses what the model says. It needs no Ray."""

import asyncio
import contextlib
import json
import shutil
import socket
import threading

import anthropic
import httpx
import openai
import uvicorn

from engine.checkpoints.hub import resolve
from engine.config import DEFAULT_MODEL, EngineConfig
from engine.errors import ContextLengthError
from engine.protocol import Logprobs, Output
from engine.text import Tokenizer
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.http.key import digest_of
from raydeploy.api.http.routes import Routes
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.settings import ServeConfig
from tests.raydeploy.processes import wait_for

KEY = "the-key"
CONTEXT_LENGTH = 2000
CACHED_TOKENS = 3
END_TOKEN = 2

TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall these in <tool_call> tags: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{% if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
"""It shows every part of a conversation, and lets the model think unless that is switched off."""


def call(name, /, **arguments):
    """A tool call, as the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngines:
    """Stands in for `EngineClient`. Each request gets the next reply of the script, two tokens a round."""

    def __init__(self, tokenizer):
        self.traffic = Traffic("scripted")
        self.script = []
        self.requests = []
        self.tokens_per_round = 2
        self.fails_over = False
        """Whether each request loses its engine for a moment after its first round."""
        self._tokenizer = tokenizer

    async def report(self):
        return None

    def replying(self, choices):
        return contextlib.nullcontext()

    def release(self, choice):
        pass

    def submit(self, choice):
        request = choice.request
        self.requests.append(request)
        if len(request.prompt) >= CONTEXT_LENGTH:
            choice.fail(ContextLengthError(len(request.prompt), CONTEXT_LENGTH))
            return
        text, error = self.script.pop(0) if self.script else ("Fine.", None)
        tokens = self._tokenizer.encode(text, add_special_tokens=False) + ([] if error else [END_TOKEN])
        room = min(request.params.max_tokens or CONTEXT_LENGTH, CONTEXT_LENGTH - len(request.prompt))
        finish = None if error else "length" if len(tokens) > room else "stop"
        self._send_rounds(choice, tokens[:room], finish, error)

    def _send_rounds(self, choice, tokens, finish, error):
        choice.queued = True
        offset = len(choice.received)
        part = tokens[offset : offset + self.tokens_per_round]
        last = offset + len(part) == len(tokens)
        if part:
            output = Output(choice.request.id, offset, part, finish if last else None, CACHED_TOKENS, 0, 0, 0)
            if offset == 0 and (top := choice.request.params.prompt_logprobs) is not None:
                likeliest = [(100 + rank, -1.0 - rank) for rank in range(top)]
                output.prompt_logprobs = [Logprobs(-50.0, likeliest)] * (len(choice.request.prompt) - 1)
            if choice.request.params.logprobs is not None:
                output.logprobs = [Logprobs(-1.0, [])] * len(part)
            choice.receive(output)
        loop = asyncio.get_running_loop()
        if not last and offset == 0 and self.fails_over:
            loop.call_later(0.01, self._lose_engine, choice, tokens, finish, error)
        elif not last:
            loop.call_soon(self._send_rounds, choice, tokens, finish, error)
        elif error:
            choice.fail(error)

    def _lose_engine(self, choice, *rest):
        choice.queued = False
        choice.changed.set()
        asyncio.get_running_loop().call_later(0.01, self._send_rounds, choice, *rest)


class ScriptedServer:
    def __init__(self, folder):
        for name in ("config.json", "tokenizer.json"):
            shutil.copy(resolve(DEFAULT_MODEL, weights=False) / name, folder)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        self.tokenizer = Tokenizer(folder)
        self.engines = ScriptedEngines(self.tokenizer)
        config = EngineConfig(model=str(folder))
        deployment = ServeConfig(served_model_name="tiny")
        self._planner = Planner(config, deployment)
        app = Routes(config, deployment, self._planner, self.engines, None).app(digest_of(KEY))
        self._server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        port = socket.create_server(("127.0.0.1", 0))
        port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._thread = threading.Thread(target=self._server.run, args=([port],))

        self.url = f"http://127.0.0.1:{port.getsockname()[1]}"
        self.http = httpx.Client(base_url=self.url, headers={"x-api-key": KEY}, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=self.url + "/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, timeout=60)

    def __enter__(self):
        self._thread.start()
        wait_for(lambda: self._server.started)
        return self

    def __exit__(self, *error):
        for client in (self.http, self.openai, self.anthropic):
            client.close()
        self._server.should_exit = True
        self._thread.join()

    def reset(self):
        self.engines.script.clear()
        self.engines.requests.clear()
        self.engines.tokens_per_round = 2
        self.engines.fails_over = False

    def will_say(self, *texts, then=None):
        """Script the next replies. With `then`, each fails with that error after its text."""
        self.engines.script += [(text, then) for text in texts]

    @property
    def request(self):
        """The last that reached the engine."""
        return self.engines.requests[-1]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt, skip_special_tokens=False)

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, route, **body):
        response = self.http.post(route, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        return read_named_events(response.text)


def read_named_events(text):
    """The data of a Responses or Messages stream, in which each event's name must repeat its type."""
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
