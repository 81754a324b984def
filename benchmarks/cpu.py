"""One stream on a CPU: the default model with its draft, against `transformers.generate` in the same dtype.

    python -m benchmarks.cpu PROMPT_FILE ... [--dtype bfloat16] [--url URL]

All answer the first prompts of each file in turn, greedy, with at most 128 tokens. The time includes the prefill.
"""

import argparse
import json
import time
from collections import Counter
from functools import partial
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams
from engine.text import read_prompts

MAX_TOKENS = 128
PEER = "transformers"


def over_http(url: str, prompt: list[int]) -> int:
    body = {"prompt": prompt, "temperature": 0, "max_tokens": MAX_TOKENS}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    request = Request(f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as stream:
        events = [line for line in stream if line.startswith(b"data: {")]
    return json.loads(events[-1].removeprefix(b"data: "))["usage"]["completion_tokens"]


def compare(messages: list[str], dtype: str, url: str | None) -> None:
    llm = LLM(device="cpu", dtype=dtype)
    peer = AutoModelForCausalLM.from_pretrained(llm.config.model, dtype=getattr(torch, dtype))

    def ours(prompt: list[int]) -> int:
        return len(llm.generate([prompt], SamplingParams(temperature=0, max_tokens=MAX_TOKENS))[0].token_ids)

    def theirs(prompt: list[int]) -> int:
        text = torch.tensor([prompt])
        output = peer.generate(text, attention_mask=torch.ones_like(text), do_sample=False, max_new_tokens=MAX_TOKENS)
        return output.shape[1] - len(prompt)

    engines = {PEER: theirs, "in process": ours}
    if url is not None:
        engines["over HTTP"] = partial(over_http, url)
    tokens = Counter[str]()
    seconds = dict.fromkeys(engines, 0.0)
    for number, message in enumerate(["Say hello.", *messages]):
        prompt = llm.tokenizer.encode_chat([{"role": "user", "content": message}])
        for name, engine in engines.items():
            start = time.perf_counter()
            count = engine(prompt)
            if number:  # the first prompt is a warm-up
                seconds[name] += time.perf_counter() - start
                tokens[name] += count
    rates = {name: tokens[name] / seconds[name] for name in engines}
    for name, rate in rates.items():
        print(
            f"{dtype}, {torch.get_num_threads()} threads, {name}: {rate:.1f} tokens/s, {rate / rates[PEER]:.2f} times"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--prompts-per-file", type=int, default=4)
    parser.add_argument("--url", help="Also time the `outrider serve` at this URL. Start it with the same --dtype.")
    flags = parser.parse_args()
    messages = [message for file in flags.files for message in read_prompts(file)[: flags.prompts_per_file]]
    compare(messages, flags.dtype, flags.url)


if __name__ == "__main__":
    main()
