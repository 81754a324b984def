"""The conversations of one training run."""

import random
import time
from dataclasses import dataclass, field
from itertools import chain

import torch
from tqdm import tqdm

from engine.llm import LLM
from engine.train.conversations import Conversation, Writer
from engine.train.store import Store

SAVE_EVERY = 120  # seconds
_FEWEST = 8
_MOST_HELD_OUT = 128


@dataclass
class Corpus:
    conversations: list[Conversation] = field(default_factory=list)
    seconds: float = 0.0

    @classmethod
    def load(cls, store: Store) -> "Corpus":
        if (saved := store.load("conversations")) is None:
            return cls()
        texts = saved["tokens"].split(saved["lengths"])
        pairs = zip(texts, saved["prompt_lengths"], strict=True)
        return cls([Conversation(text.tolist(), length) for text, length in pairs], saved["seconds"])

    def save(self, store: Store) -> None:
        tokens = list(chain.from_iterable(each.tokens for each in self.conversations))
        content = {
            "tokens": torch.tensor(tokens, dtype=torch.int32),
            "lengths": [len(each.tokens) for each in self.conversations],
            "prompt_lengths": [each.prompt_length for each in self.conversations],
            "seconds": self.seconds,
        }
        store.save("conversations", content)

    def is_complete(self, seconds: float) -> bool:
        return self.seconds >= seconds and len(self.conversations) >= _FEWEST

    def write(self, llm: LLM, prompts: list[str], seconds: float, store: Store) -> None:
        """Add conversations until `seconds` have gone on them, over all runs."""
        writer = Writer(llm, prompts, random.Random(f"{store.config.seed} {len(self.conversations)}"))
        began, saved = time.monotonic() - self.seconds, self.seconds
        with progress_bar("Writing conversations", seconds, self.seconds) as bar:
            try:
                for conversation in writer:
                    self.conversations.append(conversation)
                    self.seconds = time.monotonic() - began
                    bar.set_postfix_str(f"{len(self.conversations)} written", refresh=False)
                    bar.update(min(self.seconds, seconds) - bar.n)
                    if self.is_complete(seconds):
                        break
                    if self.seconds - saved > SAVE_EVERY:
                        self.save(store)
                        saved = self.seconds
            finally:
                if self.conversations:
                    self.save(store)

    def split(self) -> tuple[list[Conversation], list[Conversation]]:
        """Conversations to train on, and some to hold out whose prompts are none of theirs."""
        count = len(self.conversations)
        held_out = self.conversations[:: max(count // _MOST_HELD_OUT, min(count, 16))]
        prompts = {tuple(each.prompt) for each in held_out}
        return [each for each in self.conversations if tuple(each.prompt) not in prompts], held_out


def progress_bar(title: str, seconds: float, spent: float) -> tqdm:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"
    return tqdm(desc=title, total=seconds, initial=min(spent, seconds), bar_format=layout, mininterval=1)
