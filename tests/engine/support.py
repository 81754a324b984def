"""Helpers for tests of the whole engine. They run on a GPU if there is one, in float32 at a pinned depth."""

import random
import re

import pytest
import torch

from engine import LLM, SamplingParams
from engine.errors import ConfigError
from engine.protocol import Request
from engine.scheduler.tuner import Choice
from tests.tiny import VOCAB
from tests.tiny import load_oracle as load_oracle

PINNED = {
    "dtype": "float32",
    "max_total_tokens": 16384,
    "max_running_requests": 24,
    "speculative_adaptive": False,
    "swa_full_tokens_ratio": 0.25,  # models with a window free their pages, which is the harder path
}


def make_llm(model, draft=None, **fields):
    return LLM(model=str(model), speculative_draft_model_path=draft and str(draft), **PINNED | fields)


def greedy(max_tokens, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | fields)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, VOCAB) for _ in range(length)] for length in lengths]


def tokens_of(completions):
    return [each.token_ids for each in completions]


def accepted(completions):
    return sum(each.accepted_drafts for each in completions)


def rounds_of(llm, prompt, params):
    """The tokens of one request, grouped by the step that gave them."""
    return [output.tokens for output in llm.run(iter([Request("rounds", prompt, params)]))]


def choose_lengths(llm, next_length):
    """Each step proposes `next_length()` drafts for each request, and verifies all of them."""

    def choose(load):
        length = next_length() if load.num_requests else 0
        return Choice(length, length * load.num_requests)

    llm.scheduler.tuner.choose = choose


def choose_at_random(llm, seed=0):
    """Each step takes any draft length that the engine has, and any budget. Returns the choices as they are made."""
    rng = random.Random(seed)
    choices = []

    def choose(load):
        length = rng.choice(llm.scheduler.report.draft_lengths) if load.num_requests else 0
        choices.append(Choice(length, rng.randint(0, length * load.num_requests)))
        return choices[-1]

    llm.scheduler.tuner.choose = choose
    return choices


def assert_pool_is_whole(llm):
    stats = llm.scheduler.stats()
    assert (stats.running, stats.waiting, stats.active_pages, stats.active_window_pages) == (0, 0, 0, 0)
    assert stats.free_pages + stats.cached_pages == llm.shard.report.pages * llm.config.groups


@torch.no_grad()
def aux_hidden_in(oracle, tokens, aux_layers):
    """Those layers' inputs, [1, tokens, n * hidden_size]. transformers' own last state has passed the final norm."""
    last = []
    with oracle.model.norm.register_forward_pre_hook(lambda norm, inputs: last.extend(inputs)):
        states = [*oracle(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1], *last]
    return torch.cat([states[layer] for layer in aux_layers], dim=-1)


@torch.no_grad()
def assert_greedy_in_transformers(oracle, prompts, completions):
    """Each token is the oracle's argmax given those before it, which is what its greedy decoding would give."""
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = oracle(torch.tensor([prompt + completion.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert completion.token_ids == logits.argmax(-1).tolist()


def refusal(*words):
    """Expects a `ConfigError` whose message holds these words in this order."""
    return pytest.raises(ConfigError, match=".*".join(map(re.escape, words)))


@torch.no_grad()
def assert_nearly_greedy(oracle, prompts, completions, margin):
    """Each token's logit in the oracle, given those before it, is within `margin` of the best."""
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = oracle(torch.tensor([prompt + completion.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        chosen = logits[range(len(logits)), completion.token_ids]
        assert (logits.amax(-1) - chosen).max() <= margin
