"""`LLM.chat`, the progress bar and the engine's seed."""

import json

import jsonschema
import pytest

from engine import SamplingParams
from engine.errors import RequestError
from tests.engine.support import greedy, make_llm, tokens_of
from tests.engine.text.samples import END_OF_THOUGHT, PERSON, save_thinker

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PERSON, "strict": True}}]
SAMPLED = SamplingParams(seed=1, max_tokens=400)


@pytest.fixture(scope="module")
def llm(tiny_model, tmp_path_factory):
    return make_llm(save_thinker(tiny_model, tmp_path_factory.mktemp("thinker")))


def test_chat_takes_one_conversation_or_several_and_gives_the_tokens_of_generate(llm):
    conversations = [HELLO, [{"role": "user", "content": "Goodbye"}]]
    replies = llm.chat(conversations, greedy(12))
    assert tokens_of(replies) == tokens_of(llm.generate(conversations, greedy(12)))
    (single,) = llm.chat(HELLO, greedy(12))
    assert single.message == {"role": "assistant", "content": replies[0].text}


def test_a_tool_call_is_parsed_and_can_be_sent_back(llm):
    (reply,) = llm.chat(HELLO, SAMPLED, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    (call,) = reply.message["tool_calls"]
    assert (call["function"]["name"], reply.message["content"]) == ("add", None)
    arguments = json.loads(call["function"]["arguments"])
    jsonschema.validate(arguments, PERSON)

    history = [*HELLO, reply.message, {"role": "tool", "tool_call_id": call["id"], "content": "Added"}]
    (second,) = llm.chat(history, greedy(1), tools=[{"type": "function", "function": {"name": "add"}}])
    (hidden,) = llm.chat(history, greedy(1), tools=TOOLS, tool_choice="none")
    (no_call,) = llm.chat([*HELLO, {"role": "assistant", "content": ""}, history[-1]], greedy(1))
    assert second.prompt_tokens > hidden.prompt_tokens > no_call.prompt_tokens + len(arguments["name"])


def test_structured_output_follows_the_reasoning(llm):
    params = SamplingParams(seed=1, max_tokens=900, temperature=20, logit_bias={END_OF_THOUGHT: 60})
    (reply,) = llm.chat(HELLO, params, json_schema=PERSON, chat_template_kwargs={"enable_thinking": True})
    jsonschema.validate(json.loads(reply.message["content"]), PERSON)
    assert reply.message["reasoning_content"] == reply.text.partition("</think>")[0].strip("\n")


@pytest.mark.parametrize(
    ("messages", "arguments", "message"),
    [
        ("Hello", {}, "messages must be a list"),
        ([HELLO, "Hello"], {}, "messages must be a list"),
        (HELLO, {"tools": [{"name": "add"}]}, "tools is not valid"),
        (HELLO, {"tool_choice": "required"}, "there are no tools"),
        ([HELLO] * 2, {"params": [SAMPLED]}, "2 prompts but 1 SamplingParams"),
    ],
)
def test_a_bad_chat_is_refused(llm, messages, arguments, message):
    with pytest.raises(RequestError, match=message):
        llm.chat(messages, **arguments)


def test_the_progress_bar_counts_prompts_and_stays_out_of_logs(llm, capsys):
    llm.generate(["a", "b", "c"], greedy(2))
    assert capsys.readouterr().err == ""
    llm.chat([HELLO] * 3, greedy(2), use_tqdm=True)
    assert "3/3" in capsys.readouterr().err


def test_the_engines_seed_repeats_a_run_without_making_its_samples_equal(tiny_model):
    def sample(seed):
        unseeded = SamplingParams(temperature=3, max_tokens=12, ignore_eos=True)
        own_seed = SamplingParams(temperature=3, max_tokens=12, ignore_eos=True, seed=5)
        return tokens_of(make_llm(tiny_model, seed=seed).generate(["Same"] * 3, [unseeded, unseeded, own_seed]))

    first = sample(1)
    other = sample(2)
    assert sample(1) == first
    assert first[0] != first[1]
    assert first[0] != other[0]
    assert first[2] == other[2]
