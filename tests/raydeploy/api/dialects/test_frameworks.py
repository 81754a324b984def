"""LangChain and LiteLLM, unchanged and in environments of their own, recognise a full context."""

import os
import subprocess

import pytest

from tests.environments import python_with
from tests.raydeploy.api.dialects.scripted import CONTEXT_LENGTH, KEY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LANGCHAIN = """
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError as Overflow
from langchain_openai import ChatOpenAI

models = [
    ChatOpenAI(model="tiny", base_url=url + "/v1", api_key=key),
    ChatOpenAI(model="tiny", base_url=url + "/v1", api_key=key, use_responses_api=True),
    ChatAnthropic(model="tiny", base_url=url, api_key=key, max_tokens=9),
]
askers = [lambda text, model=model: model.invoke(text).text for model in models]
"""
LITELLM = """
import litellm
from litellm import ContextWindowExceededError as Overflow

def asker(model, base):
    def ask(text):
        messages = [{"role": "user", "content": text}]
        return litellm.completion(model, messages, api_base=base, api_key=key).choices[0].message.content
    return ask

askers = [asker("openai/tiny", url + "/v1"), asker("hosted_vllm/tiny", url + "/v1"), asker("anthropic/tiny", url)]
"""
ASK = """
for ask in askers:
    print("result:", ask("Hello"))
    try:
        ask(" word" * context_length)
    except Overflow:
        print("result: overflow")
"""


@pytest.mark.parametrize(
    ("name", "requirements", "script"),
    [("langchain", ["langchain-openai", "langchain-anthropic"], LANGCHAIN), ("litellm", ["litellm"], LITELLM)],
    ids=["langchain", "litellm"],
)
def test_a_framework_is_served_and_raises_its_own_overflow_error(api, name, requirements, script):
    settings = f"url = {api.url!r}; key = {KEY!r}; context_length = {CONTEXT_LENGTH}"
    # Otherwise these fetch tables from the internet, or send traces.
    offline = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
        "LITELLM_LOCAL_BLOG_POSTS": "True",
        "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
        "LANGSMITH_TRACING": "false",
    }
    command = [python_with(name, *requirements), "-c", settings + script + ASK]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    results = [line for line in done.stdout.splitlines() if line.startswith("result: ")]
    assert results == ["result: Fine.", "result: overflow"] * 3
