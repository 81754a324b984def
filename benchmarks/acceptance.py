"""Tokens per round for each draft method on the default model.

    python -m benchmarks.acceptance PROMPT_FILE ...

Each prompt is one user turn, answered with at most 256 tokens at a fixed draft length.
"""

import gc
import statistics
import sys
from pathlib import Path
from typing import Any

from engine import LLM, SamplingParams
from engine.text import read_prompts

BLOCK_TREE = {"speculative_eagle_topk": 8, "speculative_num_draft_tokens": 32}
SUFFIX_MATCHES = {"speculative_suffix_min_match": 8}
METHODS: dict[str, dict[str, Any]] = {
    "eagle3, chain of 4": {"speculative_algorithm": "eagle3"},
    "eagle3, tree of 4 levels, 16 rows": {"speculative_algorithm": "eagle3", "speculative_eagle_topk": 4},
    "dflash, chain": {"speculative_algorithm": "dflash"},
    "dflash, chain, suffix matches": {"speculative_algorithm": "dflash"} | SUFFIX_MATCHES,
    "dflash, tree of 32 rows": {"speculative_algorithm": "dflash"} | BLOCK_TREE,
    "dflash, tree of 32 rows, suffix matches": {"speculative_algorithm": "dflash"} | BLOCK_TREE | SUFFIX_MATCHES,
    "ngram, 7 drafts": {"speculative_algorithm": "ngram"},
    "suffix, 15 drafts": {"speculative_algorithm": "suffix"},
}


def tokens_per_round(llm: LLM, prompts: list[str], temperature: float) -> float:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    params = [SamplingParams(temperature=temperature, max_tokens=256, seed=seed) for seed in range(len(chats))]
    completions = llm.generate(chats, params)
    return 1 + sum(each.accepted_drafts for each in completions) / sum(each.rounds for each in completions)


def main(files: list[str]) -> None:
    prompt_sets = {Path(file).stem: read_prompts(file) for file in files}
    for method, fields in METHODS.items():
        llm = LLM(speculative_adaptive=False, max_running_requests=48, max_total_tokens=32768, **fields)
        for temperature in (0, 1):
            results = {name: tokens_per_round(llm, prompts, temperature) for name, prompts in prompt_sets.items()}
            results["mean"] = statistics.mean(results.values())
            figures = ", ".join(f"{name} {result:.2f}" for name, result in results.items())
            print(f"{method}, temperature {temperature}: {figures}", flush=True)
        del llm
        gc.collect()


if __name__ == "__main__":
    main(sys.argv[1:])
