"""The GPU memory that an engine takes, beside what `outrider plan` says that it will.

python -m benchmarks.memory --model FOLDER --load-format dummy [FLAGS OF THE ENGINE]

It serves as many requests as the engine runs at once, with prompts that together fill most of the KV pool.
"""

import argparse
import gc
import logging
import random

import torch

from engine import LLM, EngineConfig, SamplingParams
from engine.budget import describe_setup, plan_budget
from engine.protocol import Request
from engine.shard.startup import load_models
from raydeploy.launch import add_flags
from raydeploy.settings import pick

_GIB = 1 << 30
_MAX_PROMPT_TOKENS = 4096


def measure_weights(config: EngineConfig) -> int:
    models = load_models(describe_setup(config), torch.device("cuda"))
    held = torch.cuda.memory_allocated()
    del models
    gc.collect()
    torch.cuda.empty_cache()
    return held


def serve_full_batch(llm: LLM) -> str:
    report = llm.shard.report
    count = llm.shard.config.max_running_requests
    length = min(report.pages * llm.config.page_size // count - 256, _MAX_PROMPT_TOKENS)
    params = SamplingParams(max_tokens=128, ignore_eos=True, logprobs=1, frequency_penalty=0.1)
    prompts = (random.choices(range(report.vocab_size), k=length) for _ in range(count))
    outputs = llm.run(Request(str(index), prompt, params) for index, prompt in enumerate(prompts))
    finished = sum(output.finish_reason == "length" for output in outputs)
    return f"{finished} of {count} prompts of {length} tokens served, {llm.scheduler.stats().largest_round} at once"


def main() -> None:
    logging.basicConfig()
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, EngineConfig, "model and engine")
    config = pick(EngineConfig, vars(parser.parse_args()))
    budget = plan_budget(describe_setup(config), torch.cuda.mem_get_info()[1])
    weights = measure_weights(config)
    print(f"weights: {weights / _GIB:.2f} GiB, planned {budget.chosen.weight_bytes / _GIB:.2f}", flush=True)

    llm = LLM(config)
    torch.cuda.reset_peak_memory_stats()
    print(serve_full_batch(llm))
    peak = torch.cuda.max_memory_reserved()
    pool_tokens = llm.shard.report.pages * config.page_size
    window_tokens = llm.shard.report.window_pages * config.page_size
    pool_bytes = pool_tokens * budget.plan.bytes_per_token + window_tokens * budget.plan.window_bytes_per_token
    working = peak - weights - budget.plan.state_bytes - pool_bytes
    print(f"working space: {working / _GIB:.2f} GiB, planned {budget.plan.working_bytes / _GIB:.2f}")
    print(f"KV pool: {pool_tokens:,} tokens, planned {budget.pool_tokens:,}; peak {peak / _GIB:.2f} GiB")


if __name__ == "__main__":
    main()
