"""One stream on a CPU: the default model with its draft, against `transformers.generate` in the same dtype.

    python -m benchmarks.cpu PROMPT_FILE ...

Both answer the first prompts of each file in turn, greedy, with at most 128 tokens. The time includes the prefill.
"""

import sys
import time
from collections import Counter

import torch
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams
from engine.text import read_prompts

PROMPTS_A_FILE = 4
TOKENS = 128


def compare(messages: list[str], dtype: str) -> None:
    llm = LLM(device="cpu", dtype=dtype)
    peer = AutoModelForCausalLM.from_pretrained(llm.config.model, dtype=getattr(torch, dtype))

    def ours(prompt: list[int]) -> int:
        return len(llm.generate([prompt], SamplingParams(temperature=0, max_tokens=TOKENS))[0].token_ids)

    def theirs(prompt: list[int]) -> int:
        text = torch.tensor([prompt])
        whole = peer.generate(text, attention_mask=torch.ones_like(text), do_sample=False, max_new_tokens=TOKENS)
        return whole.shape[1] - len(prompt)

    tokens, seconds = Counter[object](), dict.fromkeys((ours, theirs), 0.0)
    for number, message in enumerate(["Say hello.", *messages]):
        prompt = llm.tokenizer.encode_chat([{"role": "user", "content": message}])
        for engine in seconds:
            start, count = time.perf_counter(), engine(prompt)
            if number:  # the first warms up
                seconds[engine] += time.perf_counter() - start
                tokens[engine] += count
    own, other = (tokens[engine] / seconds[engine] for engine in seconds)
    print(
        f"{dtype}, {torch.get_num_threads()} threads: {own:.1f} tokens/s against {other:.1f}, {own / other:.2f} times"
    )


if __name__ == "__main__":
    for name in ("float32", "bfloat16"):
        compare([message for file in sys.argv[1:] for message in read_prompts(file)[:PROMPTS_A_FILE]], name)
