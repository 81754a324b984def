"""Tokens a second at one stream, with each way to draft and with none.

    python -m benchmarks.speedup PROMPT_FILE ... [--model MODEL --draft DRAFT] [--prompts-per-file 4]

Replies are greedy, of at most 256 tokens, and the time includes their prefills. The draft length tunes itself. Without
`--draft`, the default model's bundled drafts are compared. On a CPU the time is the process's CPU time.
"""

import argparse
import gc
import time
from typing import Any

from benchmarks.acceptance import BLOCK_TREE, SUFFIX_MATCHES
from engine import LLM, SamplingParams
from engine.config import DEFAULT_MODEL
from engine.text import read_prompts


def methods(draft: str | None) -> dict[str, dict[str, Any]]:
    block = {"speculative_draft_model_path": draft} if draft else {"speculative_algorithm": "dflash"}
    return {
        "none": {"speculative_algorithm": "none"},
        **({} if draft else {"eagle3": {"speculative_algorithm": "eagle3"}}),
        "chain": block,
        "tree of 16 rows": block | BLOCK_TREE | {"speculative_num_draft_tokens": 16},
        "tree": block | BLOCK_TREE,
        "tree, suffix matches": block | BLOCK_TREE | SUFFIX_MATCHES,
    }


def start(model: str, fields: dict[str, Any]) -> LLM:
    llm = LLM(model=model, max_running_requests=1, max_total_tokens=4096, **fields)
    llm.chat([{"role": "user", "content": "Say hello."}], SamplingParams(temperature=0, max_tokens=16))
    return llm


def tokens_per_second(llm: LLM, messages: list[str], max_tokens: int = 256) -> float:
    prompts = [llm.tokenizer.encode_chat([{"role": "user", "content": message}]) for message in messages]
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    clock = time.process_time if llm.shard.device.type == "cpu" else time.perf_counter
    began = clock()
    num_tokens = sum(len(llm.generate([prompt], params, use_tqdm=False)[0].token_ids) for prompt in prompts)
    return num_tokens / (clock() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", help="Folder of a block draft for the model.")
    parser.add_argument("--prompts-per-file", type=int, default=4)
    args = parser.parse_args()
    messages = [message for file in args.files for message in read_prompts(file)[: args.prompts_per_file]]
    rates = {}
    for method, fields in methods(args.draft).items():
        rates[method] = tokens_per_second(start(args.model, fields), messages)
        print(f"{method}: {rates[method]:.1f} tokens/s, {rates[method] / rates['none']:.2f} times plain", flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
