"""EAGLE-3 chains.

Draft row t pairs the target's taps at t with token t + 1, and predicts token t + 2. Catching up needs only each
row's KV; the rest of the layer matters for the last row alone, so that row's input and query are the state, and
the next proposal finishes it.
"""

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.drafts.eagle3_checkpoint import Eagle3Checkpoint
from engine.kernels.accept import Accepted
from engine.kernels.norm import rms_norm
from engine.kernels.rows import Paging, Rows, locate
from engine.layers.attention import Attention
from engine.layers.projection import MLP, Head, Projection
from engine.layers.rotary import rope_table
from engine.models.base import Target
from engine.sampling import Sampler


class Eagle3Source(Eagle3Checkpoint):
    algorithm = "eagle3"
    lookahead = 1

    def load(self, weights: Weights, target: Target, sampler: Sampler, positions: int) -> "Eagle3":
        return Eagle3(self, weights, target, sampler, positions)


class Eagle3:
    def __init__(
        self, checkpoint: Eagle3Checkpoint, weights: Weights, target: Target, sampler: Sampler, positions: int
    ) -> None:
        self.spec = spec = checkpoint.spec
        self.sampler, self.tap_width, self.norms_taps = sampler, target.spec.width, checkpoint.norms_taps
        self.embedding = target.embedding
        if "embed_tokens.weight" in weights or spec.width != target.spec.width:
            own = weights.take("embed_tokens.weight", spec.vocab_size, spec.width)
            self.embedding = target.embedding if torch.equal(own, target.embedding) else own

        taps, tap_norms = range(len(checkpoint.taps)), None
        if self.norms_taps:
            tap_norms = torch.cat([weights.stored(f"fc_norm.{tap}.weight", self.tap_width) for tap in taps])
        self.fuse = Projection.load(weights, {"fc": spec.width}, len(taps) * self.tap_width, norm=tap_norms)
        norms = [weights.stored(f"midlayer.{name}.weight", spec.width) for name in ("input_layernorm", "hidden_norm")]
        rope = rope_table(spec, positions, weights.device)
        self.attention = Attention(weights, "midlayer", spec, torch.cat(norms), rope)
        self.mlp = MLP(weights, "midlayer", spec)
        matrix, self.vocabulary = checkpoint.read_head(weights, target.head.weight)
        self.head = Head(weights.take("norm.weight", spec.width), matrix, spec.eps)

        self.attentions = [self.attention]
        self.state_width = spec.width + spec.heads * spec.head_dim

    def propose(self, slots: Tensor, paging: Paging, state: Tensor, depth: int) -> list[Tensor]:
        hidden, queries = (part.contiguous() for part in state.tensor_split([self.spec.width], dim=1))
        drafts: list[Tensor] = []
        for step in range(depth):
            rows = locate(slots, paging, len(slots), offset=step - 1)
            if drafts:
                queries = self._store(drafts[-1], hidden, rows)
            self.attention.add_to(hidden, queries, rows)
            self.mlp.add_to(hidden)
            drafts.append(self.sampler.guess(self.head(hidden), rows, 2, self.vocabulary))
        return drafts

    def extend(self, rows: Rows, taps: Tensor, accepted: Accepted) -> Tensor:
        if self.norms_taps:
            taps = rms_norm(taps.view(-1, self.tap_width), self.spec.eps).view(taps.shape)
        hidden = self.fuse(taps)
        queries = self._store(accepted.following, hidden, rows)
        return torch.cat([part.index_select(0, accepted.last_rows) for part in (hidden, queries)], dim=1)

    def _store(self, tokens: Tensor, hidden: Tensor, rows: Rows) -> Tensor:
        both = hidden.new_empty(len(hidden), 2, self.spec.width)
        rms_norm(self.embedding, self.spec.eps, index=tokens, out=both[:, 0])
        rms_norm(hidden, self.spec.eps, out=both[:, 1])
        return self.attention.store(both.flatten(1), rows, normed=True)
