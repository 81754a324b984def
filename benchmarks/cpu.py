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

PROMPTS_PER_FILE = 4
MAX_TOKENS = 128


def compare(messages: list[str], dtype: str) -> None:
    llm = LLM(device="cpu", dtype=dtype)
    peer = AutoModelForCausalLM.from_pretrained(llm.config.model, dtype=getattr(torch, dtype))

    def ours(prompt: list[int]) -> int:
        return len(llm.generate([prompt], SamplingParams(temperature=0, max_tokens=MAX_TOKENS))[0].token_ids)

    def theirs(prompt: list[int]) -> int:
        text = torch.tensor([prompt])
        output = peer.generate(text, attention_mask=torch.ones_like(text), do_sample=False, max_new_tokens=MAX_TOKENS)
        return output.shape[1] - len(prompt)

    tokens = Counter[object]()
    seconds = dict.fromkeys((ours, theirs), 0.0)
    for number, message in enumerate(["Say hello.", *messages]):
        prompt = llm.tokenizer.encode_chat([{"role": "user", "content": message}])
        for engine in seconds:
            start = time.perf_counter()
            count = engine(prompt)
            if number:  # the first prompt is a warm-up
                seconds[engine] += time.perf_counter() - start
                tokens[engine] += count
    our_rate = tokens[ours] / seconds[ours]
    their_rate = tokens[theirs] / seconds[theirs]
    print(
        f"{dtype}, {torch.get_num_threads()} threads: {our_rate:.1f} tokens/s against {their_rate:.1f}, "
        f"{our_rate / their_rate:.2f} times"
    )


if __name__ == "__main__":
    for name in ("float32", "bfloat16"):
        compare([message for file in sys.argv[1:] for message in read_prompts(file)[:PROMPTS_PER_FILE]], name)
