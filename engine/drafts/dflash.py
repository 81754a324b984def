"""DFlash, in the z-lab and `speculators` layouts.

The target's taps become every layer's context KV. One pass over a block of the root and then mask tokens, whose rows
all see each other, predicts the token at each of the masks.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec, check_positive
from engine.checkpoints.weights import Weights
from engine.config import MAX_VERIFY_ROWS, EngineConfig
from engine.drafts.base import Proposal
from engine.drafts.checkpoint import DraftFiles
from engine.errors import ConfigError
from engine.kernels.attention.rope import rope_store
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.accept import Accepted
from engine.layers.attention import Attention
from engine.layers.pool import KVPool
from engine.layers.projection import MLP, Head, Projection
from engine.layers.rotary import rope_table
from engine.metadata import BatchMetadata, PageTables
from engine.models.base import Target
from engine.sampling import Sampler


def default_taps(layers: int, count: int) -> tuple[int, ...]:
    if count == 1:
        return (layers // 2 + 1,)
    return tuple(1 + round(1 + index * (layers - 4) / (count - 1)) for index in range(count))


class DFlashSource:
    algorithm = "dflash"
    kv_lookahead = 0

    def __init__(self, files: DraftFiles, target: DecoderSpec, config: EngineConfig) -> None:
        # The layers are Qwen3's, even where `speculators` describes them with a Llama config.
        self.files, self.spec = files, replace(files.read_spec(target), qk_norm=True, mlp_bias=False)
        files.check_fit("hidden size", self.spec.width, target.width)
        files.check_fit("layer count", self.option("num_target_layers", target.layers), target.layers)
        listed = (self.option("target_layer_ids"), 1), (self.option("aux_hidden_state_layer_ids"), 0)
        default = default_taps(target.layers, self.spec.layers)
        self.taps = files.read_taps(listed, default, config.speculative_taps, target.layers)

        self.mask_token, self.scratch_rows = self.option("mask_token_id"), self.option("block_size", 16)
        if type(self.mask_token) is not int or not 0 <= self.mask_token < target.vocab_size:
            raise ConfigError(f"{files.name} needs a mask_token_id in the vocabulary, not {self.mask_token!r}")
        most = min([MAX_VERIFY_ROWS, *filter(None, self.spec.windows)])
        if type(self.scratch_rows) is not int or not 2 <= self.scratch_rows <= most:
            raise ConfigError(f"{files.name} has a block_size of {self.scratch_rows!r}; it must be from 2 to {most}")
        if self.option("sample_from_anchor"):
            raise ConfigError(f"{files.name} sets sample_from_anchor, which is not supported")
        self.embedding_scale, self.logit_scale = self.scale("input_embedding_scale"), self.scale("output_multiplier")
        self.logit_cap = self.scale("final_logit_softcapping") if self.option("final_logit_softcapping") else None
        self.draft_length = config.chain_length(self.scratch_rows - 1)
        if self.draft_length >= self.scratch_rows:
            raise ConfigError(
                f"{files.name} has a block of {self.scratch_rows}, so it drafts at most {self.scratch_rows - 1} "
                f"tokens, not {self.draft_length}; lower --speculative-num-steps or --speculative-num-draft-tokens"
            )

    def option(self, key: str, default: Any = None) -> Any:
        given = self.files.section("dflash_config").get(key, self.files.config.get(key))
        return default if given is None else given

    def scale(self, key: str) -> float:
        return check_positive(self.option(key, 1), key, self.files.name)

    def is_causal(self, window: int) -> bool:
        """Unless the config says otherwise, windowed layers are causal and the others are not."""
        default = bool(window) and not self.option("sliding_window_non_causal")
        return self.option("is_causal", self.option("causal", default))

    def load(self, target: Target, sampler: Sampler, positions: int) -> "DFlash":
        with self.files.open(target.embedding) as weights:
            return DFlash(self, weights, target, sampler, positions)


class DFlash:
    state_size = 0

    def __init__(
        self, source: DFlashSource, weights: Weights, target: Target, sampler: Sampler, positions: int
    ) -> None:
        spec, self.sampler = source.spec, sampler
        self.eps, self.embedding = spec.eps, source.files.read_embedding(weights, spec, target)
        self.masks = torch.full((1, source.scratch_rows - 1), source.mask_token, device=weights.device).int()
        self.embedding_scale = source.embedding_scale
        self.logit_scale, self.logit_cap = source.logit_scale, source.logit_cap

        layers, rope = [f"layers.{index}" for index in range(spec.layers)], rope_table(spec, positions, weights.device)
        self.fuse = Projection.load(weights, {"fc": spec.width}, len(source.taps) * spec.width)
        # Context rows skip each layer's own input norm, so their KV comes from one product for all layers.
        parts = {f"{layer}.self_attn.{x}_proj": spec.kv_heads * spec.head_dim for layer in layers for x in "kv"}
        context_norm = weights.stored("hidden_norm.weight", spec.width)
        self.context_kv = Projection.load(weights, parts, spec.width, spec.qkv_bias, context_norm)
        self.attentions = [
            Attention(weights, layer, spec, weights.stored(f"{layer}.input_layernorm.weight", spec.width), rope, window)
            for layer, window in zip(layers, spec.windows, strict=True)
        ]
        self.causal = [source.is_causal(window) for window in spec.windows]
        self.mlps = [MLP(weights, layer, spec) for layer in layers]
        matrix, self.vocabulary = source.files.read_head(weights, spec, target)
        self.head = Head(weights.take("norm.weight", spec.width), matrix, spec.eps)
        self.pool = KVPool(self.attentions)

    def extend(self, rows: BatchMetadata, taps: Tensor, accepted: Accepted) -> None:
        context = self.context_kv(self.fuse(taps), norm_eps=self.eps)
        for layer, kv in zip(self.attentions, context.chunk(len(self.attentions), dim=1), strict=True):
            rope_store(kv, rows, layer.rope, layer.kv, layer.qk_norms, self.eps)

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, draft_length: int
    ) -> Proposal:
        """The block is always whole, as it was in training, however few of its drafts are verified."""
        tokens = torch.cat([roots[:, None], self.masks.expand(len(slots), -1)], dim=1)
        causal_rows = build_metadata(slots, page_tables, tokens.numel())
        open_rows = replace(causal_rows, span=causal_rows.query_len, scratch={})
        hidden = self.embedding.index_select(0, tokens.flatten())
        if self.embedding_scale != 1:
            hidden *= self.embedding_scale
        for attention, mlp, causal in zip(self.attentions, self.mlps, self.causal, strict=True):
            attention.mix(hidden, causal_rows if causal else open_rows)
            mlp(hidden, residual=hidden)

        logits = self.head(hidden.view(*tokens.shape, -1)[:, 1 : 1 + draft_length].flatten(0, 1))
        if self.logit_scale != 1:
            logits *= self.logit_scale
        if self.logit_cap:
            logits = (logits / self.logit_cap).tanh() * self.logit_cap
        drafted = build_metadata(slots, page_tables, len(logits), offset=1)
        return Proposal(self.sampler.guess(logits, drafted, 0, self.vocabulary).view(-1, draft_length))
