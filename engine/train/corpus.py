"""The conversations of one training run."""

import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

import torch
from tqdm import tqdm

from engine.integers import ceil_div
from engine.llm import LLM
from engine.train.conversations import Conversation, Writer
from engine.train.store import Store

SAVE_EVERY = 120  # seconds
_MIN_CONVERSATIONS = 8
_HELD_OUT_EVERY = 16
_MAX_HELD_OUT = 128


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
        return self.seconds >= seconds and len(self.conversations) >= _MIN_CONVERSATIONS

    def write(self, llm: LLM, prompts: list[str], seconds: float, store: Store) -> None:
        """Add conversations until `seconds` have been spent on them, counting earlier runs."""
        writer = Writer(llm, prompts, random.Random(f"{store.config.seed} {len(self.conversations)}"))
        start = time.monotonic() - self.seconds
        last_save = self.seconds
        with progress_bar("Writing conversations", seconds, self.seconds) as bar:
            try:
                for conversation in writer:
                    if conversation:
                        self.conversations.append(conversation)
                    self.seconds = time.monotonic() - start
                    bar.set_postfix_str(f"{len(self.conversations)} written", refresh=False)
                    bar.update(min(self.seconds, seconds) - bar.n)
                    if (
                        self.seconds >= seconds
                        and len(self.conversations) + len(writer.unfinished()) >= _MIN_CONVERSATIONS
                    ):
                        break
                    if self.seconds - last_save > SAVE_EVERY and self.conversations:
                        self.save(store)
                        last_save = self.seconds
            finally:
                self.conversations += writer.unfinished()
                bar.set_postfix_str(f"{len(self.conversations)} written", refresh=False)
                if self.conversations:
                    self.save(store)

    def split(self) -> tuple[list[Conversation], list[Conversation]]:
        """Return the conversations to train on, and those to hold out. The two share no prompt.

        Only prompts that were answered once are held out. If `--prompts` has few, each is answered many times, and
        holding one out would take all of its answers out of training.
        """
        answers = Counter(tuple(each.prompt) for each in self.conversations)
        unique = [index for index, each in enumerate(self.conversations) if answers[tuple(each.prompt)] == 1] or [0]
        num_held_out = min(ceil_div(len(self.conversations), _HELD_OUT_EVERY), _MAX_HELD_OUT)
        held_out = {unique[number * len(unique) // num_held_out] for number in range(num_held_out)}
        training = [each for index, each in enumerate(self.conversations) if index not in held_out]
        return training, [self.conversations[index] for index in sorted(held_out)]


def progress_bar(title: str, seconds: float, spent: float) -> tqdm:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"
    return tqdm(desc=title, total=seconds, initial=min(spent, seconds), bar_format=layout, mininterval=1)
