"""The kernels of Gated DeltaNet, against the rule worked row by row over each request's whole text."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize, silu, softplus

from engine.integers import next_power_of_2
from engine.kernels.recurrent.convolution import causal_conv1d_torch, causal_conv1d_triton
from engine.kernels.recurrent.delta import delta_rule_torch, delta_rule_triton
from engine.kernels.recurrent.gate import gate_torch, gate_triton
from engine.kernels.recurrent.state import RecurrentState
from engine.metadata import MIXED_KINDS, Ragged
from tests.engine.kernels.cases import assert_near, ints, make_rows

CONV_KERNEL_SIZE = 4
SMALL = (1, 2, 8, 40)
PUBLISHED = (16, 32, 128, 128)
sizes_of_heads = pytest.mark.parametrize(
    "heads", [SMALL, pytest.param(PUBLISHED, marks=pytest.mark.gpu)], ids=["small", "published"]
)
twins = pytest.mark.parametrize(
    ("causal_conv1d", "delta_rule"),
    [(causal_conv1d_torch, delta_rule_torch), (causal_conv1d_triton, delta_rule_triton)],
    ids=["torch", "triton"],
)


class Texts:
    """Requests with `context_lens` rows behind them. Whatever the kernels should not read is NaN."""

    def __init__(self, heads, context_lens, sizes, dtype):
        self.key_heads, self.heads, self.key_dim, self.value_dim = heads
        self.metadata = make_rows(context_lens, sizes)
        self.context_lens = context_lens
        self.dtype = dtype
        self.ring = next_power_of_2(CONV_KERNEL_SIZE + max(self.metadata.query_len - 1, 1))
        self.slots = self.metadata.slots.tolist()
        seq_lens = self.metadata.seq_lens.tolist()
        self.channels = 2 * self.key_heads * self.key_dim + self.heads * self.value_dim
        self.conv_weight = (torch.randn(CONV_KERNEL_SIZE, self.channels) / 2).to(dtype)
        self.decays = torch.stack([-torch.logspace(-3, 0.5, self.heads), torch.randn(self.heads)])
        self.texts = [torch.randn(end, self.channels + 2 * self.heads).to(dtype) for end in seq_lens]
        self.texts[-1][:, : self.channels] = self.texts[-1][0, : self.channels]  # one token repeated: the hardest solve
        entries = 3 + len(context_lens)
        self.cache = RecurrentState(
            torch.full((entries, self.heads, self.key_dim, self.value_dim), torch.nan),
            torch.full((entries, self.ring, self.channels), torch.nan, dtype=dtype),
            torch.zeros(1 + len(context_lens), 2, 2, dtype=torch.int32),
        )
        self.expected = [self._work_out(text) for text in self.texts]
        for slot, context_len, text, (_, _, states) in zip(
            self.slots, context_lens, self.texts, self.expected, strict=True
        ):
            held = torch.arange(max(context_len - CONV_KERNEL_SIZE + 1, 0), context_len)
            self.cache.conv_inputs[slot, held % self.ring] = text[held, : self.channels]
            self.cache.states[slot] = states[context_len] if context_len else torch.nan
        self.x, self.gates = torch.cat([t[p:] for t, p in zip(self.texts, context_lens, strict=True)]).tensor_split(
            [self.channels], dim=1
        )

    def _work_out(self, text):
        padded = torch.cat([torch.zeros(CONV_KERNEL_SIZE - 1, self.channels), text[:, : self.channels].float()])
        mixed = silu(
            sum(padded[index : index + len(text)] * self.conv_weight[index] for index in range(CONV_KERNEL_SIZE))
        ).to(self.dtype)
        states = [torch.zeros(self.heads, self.key_dim, self.value_dim)]
        outs = []
        for row, (rate, decay) in zip(
            mixed.float(), text[:, self.channels :].float().unflatten(1, (2, -1)), strict=True
        ):
            both, v = row.tensor_split([2 * self.key_heads * self.key_dim])
            both = both.view(2, self.key_heads, -1).repeat_interleave(self.heads // self.key_heads, dim=1)
            q, k = normalize(torch.cat([both, torch.full((2, self.heads, 1), 1e-3)], 2), dim=2)[..., :-1, None]
            state = states[-1] * (self.decays[0] * softplus(decay + self.decays[1])).exp()[:, None, None]
            error = rate.sigmoid()[:, None] * (v.view(self.heads, -1) - (k * state).sum(1))
            states.append(state + k * error[:, None])
            outs.append((q * states[-1]).sum(1).flatten() * self.key_dim**-0.5)
        return mixed, torch.stack(outs).to(self.dtype), states

    def assert_rows(self, actual, part):
        expected = torch.cat(
            [each[part][context_len:] for each, context_len in zip(self.expected, self.context_lens, strict=True)]
        )
        assert_near(actual, expected, self.dtype)

    def assert_holds(self, entry, request, length):
        held = torch.arange(max(length - CONV_KERNEL_SIZE + 1, 0), length)
        assert torch.equal(self.cache.conv_inputs[entry, held % self.ring], self.texts[request][held, : self.channels])
        assert_near(self.cache.states[entry].flatten(1), self.expected[request][2][length].flatten(1), self.dtype)


@twins
@sizes_of_heads
def test_a_prefill_goes_on_from_the_state_and_saves_it_at_its_save_points(causal_conv1d, delta_rule, heads, dtype):
    texts = Texts(heads, [0, 7, 2, 30, 0], [2, 1, 70, 3, 33], dtype)
    texts.cache.save_points[texts.slots[2]] = ints([[3, 6], [48, 7]])
    texts.cache.save_points[texts.slots[3]] = ints([[30, 6], [34, 7]])  # one already passed, and one not yet reached
    qkv = causal_conv1d(texts.x, texts.conv_weight, texts.metadata, texts.cache)
    texts.assert_rows(qkv, 0)
    texts.assert_rows(delta_rule(qkv, texts.gates, texts.decays, texts.metadata, texts.cache, update_state=True), 1)
    for request, (slot, text) in enumerate(zip(texts.slots, texts.texts, strict=True)):
        texts.assert_holds(slot, request, len(text))
    texts.assert_holds(6, 2, 3)
    texts.assert_holds(7, 2, 48)


@twins
@sizes_of_heads
@pytest.mark.parametrize("kept", [[1, 2, 3, 4, 5], [17, 1, 9], [1, 1]], ids=["row by row", "in blocks", "one row"])
def test_a_round_commits_just_its_accepted_rows(causal_conv1d, delta_rule, heads, kept, dtype):
    texts = Texts(heads, [1, 9, 20, 3, 14][: len(kept)], max(kept), dtype)
    qkv = causal_conv1d(texts.x, texts.conv_weight, texts.metadata, texts.cache)
    texts.assert_rows(qkv, 0)
    texts.assert_rows(delta_rule(qkv, texts.gates, texts.decays, texts.metadata, texts.cache, update_state=False), 1)
    delta_rule(qkv, texts.gates, texts.decays, texts.metadata, texts.cache, update_state=True, num_kept=ints(kept))
    for request, slot in enumerate(texts.slots):
        texts.assert_holds(slot, request, texts.context_lens[request] + kept[request])


@twins
@sizes_of_heads
def test_beside_a_prefill_drafts_still_wait_for_the_commit(causal_conv1d, delta_rule, heads, dtype):
    texts = Texts(heads, [7, 3, 2], [2, 1, 20], dtype)
    ragged = Ragged(2, ints([0, 2, 3, 4]), ints([0, 0, 1, 2]), ints([2]))
    metadata = replace(texts.metadata, kinds=MIXED_KINDS, ragged=ragged)
    qkv = causal_conv1d(texts.x, texts.conv_weight, metadata, texts.cache)
    texts.assert_rows(delta_rule(qkv, texts.gates, texts.decays, metadata, texts.cache, update_state=True), 1)
    leading = qkv[:4].clone(), texts.gates[:4].clone()
    delta_rule(*leading, texts.decays, metadata, texts.cache, update_state=True, num_kept=ints([1, 1, 20]))
    for request, (slot, length) in enumerate(zip(texts.slots, [8, 4, 22], strict=True)):
        texts.assert_holds(slot, request, length)


@twins
@pytest.mark.parametrize("sizes", [3, [4, 0, 2]], ids=["round", "prefill"])
def test_pad_rows_are_finite_and_touch_no_state(causal_conv1d, delta_rule, sizes):
    texts = Texts(SMALL, [1, 1, 1], sizes, torch.float32)
    for slots in (texts.metadata.slots, texts.metadata.token_slots):
        slots.zero_()
    qkv = causal_conv1d(texts.x, texts.conv_weight, texts.metadata, texts.cache)
    assert delta_rule(qkv, texts.gates, texts.decays, texts.metadata, texts.cache, update_state=True).isfinite().all()
    assert texts.cache.states[0].isnan().all()
    assert texts.cache.conv_inputs[0].isnan().all()


@pytest.mark.parametrize("eps", [None, 1e-6])
def test_gate_matches_its_twin(eps, dtype):
    x = torch.randn(5, 240, dtype=dtype)
    gates = torch.randn(5, 300, dtype=dtype)[:, 20:260]
    assert_near(gate_triton(x, gates, 24, eps), gate_torch(x, gates, 24, eps), dtype)
