"""A model's perplexity on files of text, under any engine settings.

python -m benchmarks.perplexity FILE ... --model MODEL [--quantization fp8] [--kv-cache-dtype fp8_e4m3]

A small --chunked-prefill-size scores the text with the kernels that decode rounds use.
"""

import argparse
import math
import statistics

from engine import LLM, EngineConfig, SamplingParams
from engine.text import read_prompts
from raydeploy.launch import add_flags
from raydeploy.settings import pick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="One text a line, as for `outrider bench serve --prompts`.")
    add_flags(parser, EngineConfig, "model and engine")
    args = parser.parse_args()
    llm = LLM(pick(EngineConfig, vars(args)), speculative_algorithm="none")
    texts = [text for file in args.files for text in read_prompts(file)]
    completions = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = [each.chosen for completion in completions for each in completion.prompt_logprobs or ()]
    print(f"perplexity {math.exp(-statistics.fmean(logprobs)):.4f} over {len(logprobs):,} tokens")


if __name__ == "__main__":
    main()
