"""Running the target on batches of conversations."""

from collections import Counter
from itertools import accumulate, chain

import numpy as np
import torch

from engine.integers import ceil_div
from engine.kernels.attention.slot_mapping import build_metadata
from engine.metadata import PREFILL_KINDS, BatchMetadata, PageTables
from engine.models.decoder import Decoder
from engine.train.batch import Rows, TrainingBatch
from engine.train.conversations import Conversation
from engine.transfer import upload

_PAGE_SIZE = 16
# In one forward pass. Each conversation of a hybrid has a recurrent state, which may be as large as a batch's KV.
_MAX_CONVERSATIONS = 128
_MAX_RECURRENT_CONVERSATIONS = 16


def most_frequent_tokens(conversations: list[Conversation], vocab_size: int, count: int) -> list[int]:
    counts = Counter(chain.from_iterable(each.tokens[each.prompt_length :] for each in conversations))
    return sorted(sorted(range(vocab_size), key=lambda token: -counts[token])[:count])


class Teacher:
    def __init__(self, target: Decoder, batch_tokens: int) -> None:
        self.target = target
        self.device = target.embedding.device
        self._max_conversations = _MAX_RECURRENT_CONVERSATIONS if target.state_pool.layers else _MAX_CONVERSATIONS
        self._num_pages = ceil_div(batch_tokens, _PAGE_SIZE) + self._max_conversations
        target.kv_pool.allocate(self._num_pages, _PAGE_SIZE)
        # A prefill from position 0 ignores the state that its slot holds, so the slots are reused as they are.
        target.state_pool.allocate(1 + self._max_conversations, num_saved=0, max_round_rows=1)

    @torch.no_grad()
    def teach(self, rows: Rows) -> TrainingBatch:
        tokens, starts, in_reply = self._upload(rows)
        lengths = [len(each.tokens) for each in chain.from_iterable(rows)]
        passes = [
            lengths[first : first + self._max_conversations]
            for first in range(0, len(lengths), self._max_conversations)
        ]
        inputs = tokens.flatten().split([sum(each) for each in passes])
        outputs = [self.target(part, self._prefill_metadata(each)) for part, each in zip(inputs, passes, strict=True)]
        hidden, aux_hidden = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        features = self.target.lm_head.norm(hidden)
        return TrainingBatch(
            tokens.long(), starts, in_reply, aux_hidden.unflatten(0, tokens.shape), features.unflatten(0, tokens.shape)
        )

    def _upload(self, rows: Rows) -> torch.Tensor:
        """[3, batch, length]: the batch's `tokens`, `starts` and `in_reply`."""
        table = np.zeros((3, len(rows), sum(len(each.tokens) for each in rows[0])), np.int32)
        for index, row in enumerate(rows):
            start = 0
            for each in row:
                end = start + len(each.tokens)
                table[0, index, start:end] = each.tokens
                table[1, index, start:end] = start
                table[2, index, start + each.prompt_length - 1 : end - 1] = 1
                start = end
        host = torch.from_numpy(table)
        return host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else host

    def _prefill_metadata(self, lengths: list[int]) -> BatchMetadata:
        """Give each conversation a slot and a run of pages."""
        # Slots start at 1, because the rows of slot 0 are padding and would reach no expert. Its table is never read.
        first_pages = upload([0, 0, *accumulate(ceil_div(length, _PAGE_SIZE) for length in lengths[:-1])], self.device)
        counting = torch.arange(self._num_pages, dtype=torch.int32, device=self.device)
        page_ids = (first_pages[:, None] + counting).clamp(max=self._num_pages - 1)
        page_tables = PageTables(torch.zeros_like(first_pages), page_ids, _PAGE_SIZE)
        cu_seqlens_q = upload([0, *accumulate(lengths)], self.device)
        return build_metadata(1 + counting[: len(lengths)], page_tables, PREFILL_KINDS, sum(lengths), cu_seqlens_q)
