"""Tokens per round on replies that copy their prompt: the default model makes a small edit to a piece of Python.

    python -m benchmarks.copying [METHOD ...]

The pieces are functions of Python's standard library, so they can differ between its versions. Decoding is greedy, at a
fixed draft length. A small model does not always do as it is asked, so each line also has the figure for only those
replies that did copy.
"""

import calendar
import colorsys
import difflib
import fnmatch
import gc
import inspect
import shlex
import statistics
import string
import sys
import textwrap
from typing import Any

from engine import LLM, Completion, SamplingParams

METHODS: dict[str, dict[str, Any]] = {
    "suffix": {"speculative_algorithm": "suffix"},
    "ngram": {"speculative_algorithm": "ngram"},
    "ngram-15": {"speculative_algorithm": "ngram", "speculative_num_steps": 15},
    "eagle3": {"speculative_algorithm": "eagle3"},
    "dflash": {"speculative_algorithm": "dflash"},
    "dflash-suffix": {"speculative_algorithm": "dflash", "speculative_suffix_min_match": 8},
}
# Each piece, a name in it, and the name to give it.
EDITS: list[tuple[Any, str, str]] = [
    (calendar.timegm, "days", "num_days"),
    (colorsys.rgb_to_hsv, "maxc", "largest"),
    (colorsys.hsv_to_rgb, "i", "sector"),
    (fnmatch.filter, "result", "kept"),
    (shlex.quote, "s", "word"),
    (statistics.median, "data", "values"),
    (string.capwords, "s", "text"),
    (textwrap.indent, "prefix", "margin"),
]
_COPIED_SHARE = 0.5  # of a reply's characters, that are in runs of the prompt, for it to count as a copy
_MIN_RUN = 20  # characters


def make_prompt(piece: Any, old: str, new: str) -> str:
    return (
        f"```python\n{inspect.getsource(piece)}```\n\n"
        f"Rename `{old}` to `{new}` in this code. Change nothing else, and reply with the whole code."
    )


def is_copy(prompt: str, reply: str) -> bool:
    runs = difflib.SequenceMatcher(None, prompt, reply, autojunk=False).get_matching_blocks()
    return sum(run.size for run in runs if run.size >= _MIN_RUN) > _COPIED_SHARE * len(reply)


def tokens_per_round(completions: list[Completion]) -> float:
    return 1 + sum(each.accepted_drafts for each in completions) / max(sum(each.rounds for each in completions), 1)


def main(methods: list[str]) -> None:
    prompts = [make_prompt(*edit) for edit in EDITS]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    for method in methods or METHODS:
        llm = LLM(speculative_adaptive=False, max_total_tokens=8192, chunked_prefill_size=4096, **METHODS[method])
        completions = llm.generate(chats, SamplingParams(temperature=0, max_tokens=256))
        copies = [each for prompt, each in zip(prompts, completions, strict=True) if is_copy(prompt, each.text)]
        print(
            f"{method}, {llm.shard.report.draft_length} drafts: {tokens_per_round(completions):.2f} on all "
            f"{len(completions)} replies, {tokens_per_round(copies):.2f} on the {len(copies)} that copy",
            flush=True,
        )
        del llm
        gc.collect()


if __name__ == "__main__":
    main(sys.argv[1:])
