"""The one decoder loop, which runs every family."""

import logging
from dataclasses import replace

import torch
from torch import Tensor
from tqdm import tqdm

from engine.cache import KVPool, StatePool
from engine.cache.kv_pool import PagedLayer
from engine.cache.state_pool import RecurrentLayer
from engine.layers.context import BuildContext
from engine.layers.vocabulary import LMHead, VocabShard
from engine.metadata import BatchMetadata
from engine.models.spec import ModelSpec, layer_prefix
from engine.parallel import DpCommunicator
from engine.protocol import Padding

logger = logging.getLogger(__name__)


class Decoder:
    """One rank's shard of the target model."""

    def __init__(self, spec: ModelSpec, context: BuildContext, aux_layers: tuple[int, ...]) -> None:
        """`aux_layers` are those whose inputs a draft reads; `spec.num_layers` stands for the last layer's output.

        They are fixed here, before any capture, so that no graph can lack the auxiliary hidden states.
        """
        weights = context.weights
        self.spec = spec
        self.aux_layers = aux_layers
        self.ranks = context.ranks
        self.vocab_shard = VocabShard(spec.vocab_size, context.ranks.attn_tp_group)
        self.embedding = self.vocab_shard.load(weights, "model.embed_tokens.weight", spec.hidden_size)
        self.lm_head = self._load_lm_head(context)
        if spec.mtp is not None:
            weights.skip(spec.mtp.prefix)  # the draft reads these
        if spec.vision_prefix is not None and (skipped := weights.skip(spec.vision_prefix)):
            logger.warning("the model's %d vision tensors are skipped: it serves text alone", skipped)

        quiet = context.ranks.tp_group.rank > 0
        progress = tqdm(spec.layers, desc="Loading weights", unit="layer", delay=2, disable=quiet)
        self.layers = [layer.build(context, layer_prefix(n), spec.hidden_size) for n, layer in enumerate(progress)]
        mixers = [layer.mixer for layer in self.layers]
        self.kv_pool = KVPool([mixer for mixer in mixers if isinstance(mixer, PagedLayer)], weights.device)
        self.state_pool = StatePool([mixer for mixer in mixers if isinstance(mixer, RecurrentLayer)], weights.device)
        self._is_windowed = [isinstance(mixer, PagedLayer) and mixer.cache_spec.window > 0 for mixer in mixers]
        self._has_experts = spec.has_experts

    def _load_lm_head(self, context: BuildContext) -> LMHead:
        spec = self.spec
        matrix = self.embedding
        if not spec.tie_word_embeddings or "lm_head.weight" in context.weights:
            stored = self.vocab_shard.load(context.weights, "lm_head.weight", spec.hidden_size)
            if not (spec.tie_word_embeddings and torch.equal(stored, self.embedding)):
                matrix = stored
        norm = spec.final_norm.build(context.weights, "model.norm", spec.hidden_size)
        # The head is linear, so scaling its input scales the logits, at no cost in a step.
        scaled_norm = replace(norm, weight=norm.weight * spec.logit_scale)
        return LMHead(scaled_norm, matrix, self.vocab_shard, spec.logit_softcap)

    def __call__(
        self, tokens: Tensor, metadata: BatchMetadata, padding: Padding | None = None
    ) -> tuple[Tensor, Tensor]:
        """The last layer's output, [rows, hidden_size], and the auxiliary hidden states, [rows, n * hidden_size]."""
        dp = DpCommunicator(self.ranks, padding, len(tokens))
        token_slots = dp.gather(metadata.token_slots) if self._has_experts else metadata.token_slots
        hidden = self.vocab_shard.embed(self.embedding, tokens)
        if self.spec.embedding_scale != 1:
            hidden *= self.spec.embedding_scale
        aux_hidden = hidden.new_empty(len(tokens), len(self.aux_layers), self.spec.hidden_size)
        windowed = metadata.windowed or metadata
        for index, layer in enumerate(self.layers):
            if index in self.aux_layers:
                aux_hidden[:, self.aux_layers.index(index)] = hidden
            hidden = layer(hidden, windowed if self._is_windowed[index] else metadata, dp, token_slots)
        if len(self.layers) in self.aux_layers:
            aux_hidden[:, -1] = hidden
        return hidden, aux_hidden.flatten(1)
