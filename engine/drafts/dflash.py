"""DFlash, in the z-lab and `speculators` layouts.

The target's auxiliary hidden states become every layer's context KV. One pass over a block, which holds the root and
then mask tokens, predicts the token at each mask. DFlash 2 and DSpark extend the classes here.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.cache import KVPool, PagedCacheSpec
from engine.config import MAX_VERIFY_ROWS, EngineConfig
from engine.drafts.base import DraftContext, Proposal, ProposalSpec
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.guess import guess
from engine.drafts.tree import TreeSize
from engine.errors import ConfigError
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.accept import Accepted
from engine.kernels.speculation.candidates import top_candidates
from engine.kernels.speculation.selector import Lattice, select_tree
from engine.layers.attention import AttentionSpec
from engine.layers.context import BuildContext
from engine.layers.linear import LinearPart, LinearSpec
from engine.layers.norm import RMSNorm
from engine.layers.vocabulary import LMHead
from engine.metadata import VERIFY_KINDS, BatchMetadata, PageTables
from engine.models import TargetSource
from engine.models.hf_config import check_positive
from engine.parallel import ONE_RANK, Ranks
from engine.protocol import Admission, Padding

_OWN_KEYS = {"markov_rank": "dspark", "selector_rank": "dflash2"}
MAX_CANDIDATES = 256  # of a position: one program of the selector's kernels holds them all


def default_aux_layers(num_layers: int, count: int) -> tuple[int, ...]:
    if count == 1:
        return (num_layers // 2 + 1,)
    return tuple(1 + round(1 + index * (num_layers - 4) / (count - 1)) for index in range(count))


class DFlashSource:
    algorithm = "dflash"
    kv_lookahead = 0
    drafts_in_one_pass = True
    default_sample_from_anchor = False

    @staticmethod
    def matches(files: DraftFiles) -> bool:
        return files.speculators_type == "dflash" or files.architecture == "DFlashDraftModel"

    def __init__(self, target: TargetSource, config: EngineConfig, files: DraftFiles) -> None:
        self.files = files
        self.target = target.spec
        self._refuse_look_alikes()
        layers = files.read_layers(target.spec)
        # The layers are Qwen3's, even where `speculators` describes them with a Llama config.
        self.layers = layers._replace(
            attention=tuple(replace(attention, qk_norm=layers.norm) for attention in layers.attention),
            mlp=replace(layers.mlp, bias=False),
        )
        num_layers = target.spec.num_layers
        files.check_fit("hidden size", layers.hidden_size, target.spec.hidden_size)
        files.check_fit("layer count", self.option("num_target_layers", num_layers), num_layers)
        listed = [(self.option("target_layer_ids"), 1), (self.option("aux_hidden_state_layer_ids"), 0)]
        default = default_aux_layers(num_layers, len(layers.attention))
        self.aux_layers = files.read_aux_layers(listed, default, config.speculative_taps, num_layers)

        self.mask_token = self.option("mask_token_id")
        if type(self.mask_token) is not int or not 0 <= self.mask_token < target.spec.vocab_size:
            raise ConfigError(f"{files.name} needs a mask_token_id in the vocabulary, not {self.mask_token!r}")
        self.block_size = self.option("block_size", 16)
        largest = min([MAX_VERIFY_ROWS, *(attention.window for attention in layers.attention if attention.window)])
        if type(self.block_size) is not int or not 2 <= self.block_size <= largest:
            raise ConfigError(f"{files.name} has a block_size of {self.block_size!r}; it must be from 2 to {largest}")
        # With `sample_from_anchor` each row predicts the token after it, so the root's row gives a draft too.
        self.first_draft_row = 0 if self.option("sample_from_anchor", self.default_sample_from_anchor) else 1
        self.embedding_scale = self._scale("input_embedding_scale")
        self.logit_scale = self._scale("output_multiplier")
        self.logit_cap = self._scale("final_logit_softcapping") if self.option("final_logit_softcapping") else None

        self.scratch_rows = self.block_size
        max_drafts = min(self.block_size - self.first_draft_row, MAX_VERIFY_ROWS - 1)
        self.size = TreeSize.of_block(config, max_drafts)
        if self.size.num_steps > max_drafts:
            raise ConfigError(
                f"{files.name} has a block of {self.block_size}, so it drafts at most {max_drafts} tokens, "
                f"not {self.size.num_steps}; lower --speculative-num-steps or --speculative-num-draft-tokens"
            )
        self.grows_trees = self.size.topk > 1
        self.draft_length = self.size.num_nodes
        self.chain_length = min(self.size.num_steps, self.draft_length)

    def is_causal(self, window: int) -> bool:
        """Unless the config says otherwise, windowed layers are causal and the others are not."""
        default = bool(window) and not self.option("sliding_window_non_causal")
        return self.option("is_causal", self.option("causal", default))

    @property
    def num_candidates(self) -> int:
        """How many of each position's likeliest tokens a selector or a tree chooses among."""
        return self.size.topk

    def state_size(self, ranks: Ranks) -> int:
        return 0

    def cache_specs(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[PagedCacheSpec]:
        return [attention.cache_spec(ONE_RANK, dtype, kv_dtype) for attention in self.layers.attention]

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        kv_size = sum(2 * attention.num_kv_heads * attention.head_dim for attention in self.layers.attention)
        fc_and_context_kv = (len(self.aux_layers) * self.layers.hidden_size + kv_size) * self.layers.hidden_size
        return fc_and_context_kv * dtype.itemsize + self.files.weight_bytes(self.layers, self.target, ranks, dtype)

    def load(self, context: DraftContext) -> "DFlash":
        with self.files.open(context.options) as build:
            return DFlash(self, build, context)

    def option(self, key: str, default: Any = None) -> Any:
        """Some layouts keep their keys under `dflash_config`, and others at the top level."""
        given = self.files.section("dflash_config").get(key, self.files.config.get(key))
        return default if given is None else given

    def size_option(self, key: str, minimum: int = 1, maximum: float = math.inf) -> int:
        size = self.option(key)
        if type(size) is not int or not minimum <= size <= maximum:
            bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise ConfigError(f"{self.files.name} has a {key} of {size!r}; it must be a whole number {bounds}")
        return size

    def _refuse_look_alikes(self) -> None:
        """Other methods keep DFlash's architecture name, and differ by a key."""
        name = self.files.name
        projector = self.option("projector_type", self.algorithm)
        if projector != self.algorithm:
            raise ConfigError(
                f"{name} is a {self.files.architecture} with projector_type {projector}, which is not supported"
            )
        for key, algorithm in _OWN_KEYS.items():
            if self.option(key) and algorithm != self.algorithm:
                raise ConfigError(
                    f"{name} is a {self.files.architecture} with {algorithm}'s {key}, which is not supported"
                )

    def _scale(self, key: str) -> float:
        return check_positive(self.option(key, 1), key, self.files.name)


class DFlashLayer:
    def __init__(self, source: DFlashSource, spec: AttentionSpec, build: BuildContext, layer: str) -> None:
        layers = source.layers
        input_norm = layers.norm.build(build.weights, f"{layer}.input_layernorm", layers.hidden_size)
        mlp_norm = layers.norm.build(build.weights, f"{layer}.post_attention_layernorm", layers.hidden_size)
        self.attention = spec.build(build, layer, input_norm)
        self.mlp = layers.mlp.build(build, layer, mlp_norm)

    def __call__(self, hidden: Tensor, metadata: BatchMetadata) -> None:
        """Updates `hidden` in place."""
        self.attention(hidden, metadata, residual=hidden)
        self.mlp(hidden, metadata.token_slots, residual=hidden)


class Block(NamedTuple):
    """What the pass over a block gives, for the drafts to be chosen from."""

    logits: Tensor  # [segments * depth, columns]
    normed: Tensor  # [segments * depth, hidden_size]: the LM head's input
    roots: Tensor
    slots: Tensor
    page_tables: PageTables


class DFlash:
    layer_class: type[DFlashLayer] = DFlashLayer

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

        self.layers = []
        kv_parts = []
        for index, attention in enumerate(layers.attention):
            layer = f"layers.{index}"
            self.layers.append(self.layer_class(source, attention, build, layer))
            kv_size = attention.num_kv_heads * attention.head_dim
            kv_parts += [LinearPart(f"{layer}.self_attn.{name}", kv_size) for name in ("k_proj", "v_proj")]
        self.attentions = [layer.attention for layer in self.layers]
        self.causal = [source.is_causal(attention.window) for attention in layers.attention]
        # Context rows skip each layer's own input norm, so one product gives their KV for all layers.
        context_kv = LinearSpec(tuple(kv_parts), hidden_size, layers.attention[0].qkv_bias)
        self.context_kv_proj = build.linear(context_kv, norm("hidden_norm").weight)

        matrix, self.vocabulary = source.files.read_head(weights, hidden_size, context.target)
        self.lm_head = LMHead(norm("norm"), matrix)
        self.kv_pool = KVPool(self.attentions, weights.device)
        self.top_k = min(source.num_candidates, len(matrix), MAX_CANDIDATES)
        if source.size.topk > self.top_k:
            raise ConfigError(
                f"--speculative-eagle-topk {source.size.topk} is more than the {self.top_k} candidates "
                f"that {source.files.name} has at each position"
            )

    def admit(self, admissions: list[Admission]) -> None:
        """It keeps nothing by slot."""

    def extend(self, metadata: BatchMetadata, aux_hidden: Tensor, accepted: Accepted) -> None:
        context_kv = self.context_kv_proj(self.fc(aux_hidden), norm_eps=self.source.layers.norm.eps)
        for attention, kv in zip(self.attentions, context_kv.chunk(len(self.attentions), dim=1), strict=True):
            attention.store_projected(kv, metadata)

    def sit_out(self, draft_length: int, padding: Padding) -> None:
        """It has no collectives."""

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, spec: ProposalSpec
    ) -> Proposal:
        """The block is always whole, as it was in training, however few of its drafts are verified."""
        source = self.source
        tokens = torch.cat([roots[:, None], self.mask_tokens.expand(len(slots), -1)], dim=1)
        causal = build_metadata(slots, page_tables, VERIFY_KINDS, tokens.numel())
        bidirectional = replace(causal, span=source.block_size, scratch={})
        hidden = self.embedding.index_select(0, tokens.flatten())
        if source.embedding_scale != 1:
            hidden *= source.embedding_scale
        for layer, is_causal in zip(self.layers, self.causal, strict=True):
            layer(hidden, causal if is_causal else bidirectional)

        depth = source.chain_length if spec.tree else spec.length
        draft_rows = hidden.view(*tokens.shape, -1).narrow(1, source.first_draft_row, depth)
        normed = self.lm_head.norm(draft_rows.flatten(0, 1))
        logits = self.lm_head.logits(normed)
        if source.logit_scale != 1:
            logits *= source.logit_scale
        if source.logit_cap:
            logits = (logits / source.logit_cap).tanh() * source.logit_cap
        return self.choose(Block(logits, normed, roots, slots, page_tables), spec)

    def choose(self, block: Block, spec: ProposalSpec) -> Proposal:
        if not spec.tree:
            return self.draw_chain(block, spec)
        table = self.sampler.table
        sizes = (spec.length, self.source.size.topk)
        lattice = self.lattice(block)
        tokens, parents, confidences = select_tree(
            block.roots, lattice, table, block.slots, block.page_tables.kv_lens, *sizes
        )
        return Proposal(tokens, parents, confidences if spec.with_confidences else None)

    def draw_chain(self, block: Block, spec: ProposalSpec) -> Proposal:
        shape = (len(block.slots), -1)
        drafted = build_metadata(block.slots, block.page_tables, VERIFY_KINDS, len(block.logits), offset=1)
        tokens, confidences = guess(self.sampler, block.logits, drafted, 0, self.vocabulary, spec)
        return Proposal(tokens.view(shape), confidences=None if confidences is None else confidences.view(shape))

    def lattice(self, block: Block) -> Lattice:
        logits = block.logits.unflatten(0, (len(block.slots), -1))
        kv_lens = block.page_tables.kv_lens
        return Lattice(*top_candidates(logits, self.top_k, self.vocabulary, self.sampler.table, block.slots, kv_lens))
