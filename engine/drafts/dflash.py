"""DFlash, in the z-lab and `speculators` layouts.

The target's auxiliary hidden states become every layer's context KV. One pass over a block, which holds the root and
then mask tokens, predicts the token at each mask.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.cache import KVPool, PagedCacheSpec
from engine.config import MAX_VERIFY_ROWS, EngineConfig
from engine.drafts.base import DraftContext, Proposal
from engine.drafts.checkpoint import DraftFiles
from engine.errors import ConfigError
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.accept import Accepted
from engine.layers.context import BuildContext
from engine.layers.linear import LinearPart, LinearSpec
from engine.layers.norm import RMSNorm
from engine.layers.vocabulary import LMHead
from engine.metadata import VERIFY_KINDS, BatchMetadata, PageTables
from engine.models import TargetSource
from engine.models.hf_config import check_positive
from engine.parallel import ONE_RANK, Ranks
from engine.protocol import Padding


def default_aux_layers(num_layers: int, count: int) -> tuple[int, ...]:
    if count == 1:
        return (num_layers // 2 + 1,)
    return tuple(1 + round(1 + index * (num_layers - 4) / (count - 1)) for index in range(count))


class DFlashSource:
    algorithm = "dflash"
    kv_lookahead = 0

    @staticmethod
    def matches(files: DraftFiles) -> bool:
        return files.speculators_type == "dflash" or files.architecture == "DFlashDraftModel"

    def __init__(self, target: TargetSource, config: EngineConfig, files: DraftFiles) -> None:
        self.files = files
        self._target = target.spec
        layers = files.read_layers(target.spec)
        # The layers are Qwen3's, even where `speculators` describes them with a Llama config.
        self.layers = layers._replace(
            attention=tuple(replace(attention, qk_norm=layers.norm) for attention in layers.attention),
            mlp=replace(layers.mlp, bias=False),
        )
        num_layers = target.spec.num_layers
        files.check_fit("hidden size", layers.hidden_size, target.spec.hidden_size)
        files.check_fit("layer count", self._option("num_target_layers", num_layers), num_layers)
        listed = [(self._option("target_layer_ids"), 1), (self._option("aux_hidden_state_layer_ids"), 0)]
        default = default_aux_layers(num_layers, len(layers.attention))
        self.aux_layers = files.read_aux_layers(listed, default, config.speculative_taps, num_layers)

        self.mask_token = self._option("mask_token_id")
        if type(self.mask_token) is not int or not 0 <= self.mask_token < target.spec.vocab_size:
            raise ConfigError(f"{files.name} needs a mask_token_id in the vocabulary, not {self.mask_token!r}")
        self.block_size = self._option("block_size", 16)
        largest = min([MAX_VERIFY_ROWS, *(attention.window for attention in layers.attention if attention.window)])
        if type(self.block_size) is not int or not 2 <= self.block_size <= largest:
            raise ConfigError(f"{files.name} has a block_size of {self.block_size!r}; it must be from 2 to {largest}")
        if self._option("sample_from_anchor"):
            raise ConfigError(f"{files.name} sets sample_from_anchor, which is not supported")
        self.embedding_scale = self._scale("input_embedding_scale")
        self.logit_scale = self._scale("output_multiplier")
        self.logit_cap = self._scale("final_logit_softcapping") if self._option("final_logit_softcapping") else None

        self.scratch_rows = self.block_size
        self.draft_length = config.chain_length(self.block_size - 1)
        if self.draft_length >= self.block_size:
            raise ConfigError(
                f"{files.name} has a block of {self.block_size}, so it drafts at most {self.block_size - 1} tokens, "
                f"not {self.draft_length}; lower --speculative-num-steps or --speculative-num-draft-tokens"
            )

    def is_causal(self, window: int) -> bool:
        """Unless the config says otherwise, windowed layers are causal and the others are not."""
        default = bool(window) and not self._option("sliding_window_non_causal")
        return self._option("is_causal", self._option("causal", default))

    def state_size(self, ranks: Ranks) -> int:
        return 0

    def cache_specs(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[PagedCacheSpec]:
        return [attention.cache_spec(ONE_RANK, dtype, kv_dtype) for attention in self.layers.attention]

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        kv_size = sum(2 * attention.num_kv_heads * attention.head_dim for attention in self.layers.attention)
        fc_and_context_kv = (len(self.aux_layers) * self.layers.hidden_size + kv_size) * self.layers.hidden_size
        return fc_and_context_kv * dtype.itemsize + self.files.weight_bytes(self.layers, self._target, ranks, dtype)

    def load(self, context: DraftContext) -> "DFlash":
        with self.files.open(context.options) as build:
            return DFlash(self, build, context)

    def _option(self, key: str, default: Any = None) -> Any:
        given = self.files.section("dflash_config").get(key, self.files.config.get(key))
        return default if given is None else given

    def _scale(self, key: str) -> float:
        return check_positive(self._option(key, 1), key, self.files.name)


class DFlash:
    def __init__(self, source: DFlashSource, build: BuildContext, context: DraftContext) -> None:
        layers = source.layers
        weights = build.weights
        hidden_size = layers.hidden_size

        def norm(module: str) -> RMSNorm:
            return layers.norm.build(weights, module, hidden_size)

        self.source = source
        self.sampler = context.sampler
        self.embedding = source.files.read_embedding(weights, hidden_size, context.target)
        self.mask_tokens = torch.full((1, source.block_size - 1), source.mask_token, device=weights.device).int()
        self.fc = build.linear(LinearSpec.single("fc", hidden_size, len(source.aux_layers) * hidden_size))

        self.attentions = []
        self.mlps = []
        kv_parts = []
        for index, attention in enumerate(layers.attention):
            layer = f"layers.{index}"
            self.attentions.append(attention.build(build, layer, norm(f"{layer}.input_layernorm")))
            self.mlps.append(layers.mlp.build(build, layer, norm(f"{layer}.post_attention_layernorm")))
            kv_size = attention.num_kv_heads * attention.head_dim
            kv_parts += [LinearPart(f"{layer}.self_attn.{name}", kv_size) for name in ("k_proj", "v_proj")]
        self.causal = [source.is_causal(attention.window) for attention in layers.attention]
        # Context rows skip each layer's own input norm, so one product gives their KV for all layers.
        context_kv = LinearSpec(tuple(kv_parts), hidden_size, layers.attention[0].qkv_bias)
        self.context_kv_proj = build.linear(context_kv, norm("hidden_norm").weight)

        matrix, self.vocabulary = source.files.read_head(weights, hidden_size, context.target)
        self.lm_head = LMHead(norm("norm"), matrix)
        self.kv_pool = KVPool(self.attentions, weights.device)

    def extend(self, metadata: BatchMetadata, aux_hidden: Tensor, accepted: Accepted) -> None:
        context_kv = self.context_kv_proj(self.fc(aux_hidden), norm_eps=self.source.layers.norm.eps)
        for attention, kv in zip(self.attentions, context_kv.chunk(len(self.attentions), dim=1), strict=True):
            attention.store_projected(kv, metadata)

    def sit_out(self, draft_length: int, padding: Padding) -> None:
        """It has no collectives."""

    def propose(
        self,
        slots: Tensor,
        page_tables: PageTables,
        roots: Tensor,
        state: Tensor,
        draft_length: int,
        padding: Padding | None,
    ) -> Proposal:
        """The block is always whole, as it was in training, however few of its drafts are verified."""
        source = self.source
        tokens = torch.cat([roots[:, None], self.mask_tokens.expand(len(slots), -1)], dim=1)
        causal = build_metadata(slots, page_tables, VERIFY_KINDS, tokens.numel())
        bidirectional = replace(causal, span=source.block_size, scratch={})
        hidden = self.embedding.index_select(0, tokens.flatten())
        if source.embedding_scale != 1:
            hidden *= source.embedding_scale
        for attention, mlp, is_causal in zip(self.attentions, self.mlps, self.causal, strict=True):
            attention(hidden, causal if is_causal else bidirectional, residual=hidden)
            mlp(hidden, causal.token_slots, residual=hidden)

        logits = self.lm_head(hidden.view(*tokens.shape, -1)[:, 1 : 1 + draft_length].flatten(0, 1))
        if source.logit_scale != 1:
            logits *= source.logit_scale
        if source.logit_cap:
            logits = (logits / source.logit_cap).tanh() * source.logit_cap
        drafted = build_metadata(slots, page_tables, VERIFY_KINDS, len(logits), offset=1)
        return Proposal(self.sampler.guess(logits, drafted, 0, self.vocabulary).view(-1, draft_length))
