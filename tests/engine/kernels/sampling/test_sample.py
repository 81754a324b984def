import pytest
import torch
import triton
import triton.language as tl
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.kernels.sampling.noise import uniform_torch, uniform_triton
from engine.kernels.sampling.sample import (
    SamplingTable,
    best_candidates_torch,
    best_candidates_triton,
    perturb_torch,
    perturb_triton,
    sample_torch,
    sample_triton,
)
from tests.engine.kernels.cases import ints

# temperature, top-k, top-p, min-p
SETTINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 20, 1, 0),
    (1.3, 0, 0.5, 0),
    (1, 0, 1, 0.2),
    (0.9, 8, 0.6, 0.05),
    (2, 1, 1, 0),
    (2, 0, 0, 0),
    (1, 10**6, 0.9, 0),
    (3, 0, 1, 1),
]


def filtered(logits, temperature, top_k, top_p, min_p):
    """The scaled logits that transformers would sample from."""
    scores = logits / temperature
    for warper in [TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    return scores


def table_of(settings):
    settings = [(0, 0, 1, 0), *settings]
    return SamplingTable(
        torch.randint(-(2**63), 2**63 - 1, (len(settings),)), torch.tensor(settings, dtype=torch.float32)
    )


@triton.jit
def _uniforms(seeds, positions, tokens, out, N: tl.constexpr):
    lane = tl.arange(0, N)
    tl.store(out + lane, uniform_triton(tl.load(seeds + lane), tl.load(positions + lane), tl.load(tokens + lane)))


def test_the_twins_make_the_same_noise_bit_for_bit():
    seeds = torch.randint(-(2**63), 2**63 - 1, (1024,))
    positions, tokens = torch.randint(0, 2**20, (2, 1024), dtype=torch.int32)
    out = torch.empty(1024)
    _uniforms[(1,)](seeds, positions, tokens, out, 1024)
    assert torch.equal(out, uniform_torch(seeds, positions, tokens))


def test_uniforms_stay_strictly_inside_the_unit_interval():
    count = 2**13
    uniforms = uniform_torch(torch.tensor([[5]]), ints(range(count))[:, None], ints(range(count)))
    # So many draws reach both ends of the 23-bit range.
    assert (uniforms.min().item(), uniforms.max().item()) == (2.0**-24, 1 - 2.0**-24)


def test_neighbouring_seeds_positions_and_tokens_get_unrelated_noise():
    axis = ints(range(64))
    cube = uniform_torch(axis.long()[:, None, None], axis[:, None], axis).cpu()
    for dim in range(3):
        pairs = (cube.narrow(dim, 0, 63) * 8).long() * 8 + (cube.narrow(dim, 1, 63) * 8).long()
        assert stats.chisquare(pairs.flatten().bincount().numpy()).pvalue > 1e-3


@pytest.mark.parametrize("sample", [sample_torch, sample_triton])
def test_the_draw_is_the_greatest_key_among_the_tokens_that_transformers_keeps(sample):
    table = table_of(SETTINGS)
    slots = ints(range(1, len(SETTINGS) + 1)).repeat(3)
    logits = torch.randn(len(slots), 4500) * 2
    positions = ints(range(len(slots)))
    logits[:, 100:2100] = -torch.inf
    drawn = sample(logits, table, slots, positions).tolist()
    for row, slot in enumerate(slots.tolist()):
        keys = logits[row]
        if SETTINGS[slot - 1][0]:
            uniforms = uniform_torch(table.seeds[slot, None], positions[row, None] + 1, ints(range(4500)))
            keys = filtered(logits[row, None], *SETTINGS[slot - 1])[0] - (-uniforms.log()).log()
        assert drawn[row] == keys.argmax(), SETTINGS[slot - 1]


@pytest.mark.parametrize("sample", [sample_torch, sample_triton])
def test_a_draft_with_a_reduced_vocabulary_uses_the_targets_noise(sample):
    vocabulary = ints(range(5, 3000, 7))
    table = table_of([(1, 0, 1, 0)])
    slots = ints([1] * 12 + [0])
    positions = ints(range(13))
    logits = torch.full((13, 3000), -torch.inf)
    logits[:, vocabulary] = torch.randn(13, len(vocabulary))
    guessed = sample(logits[:, vocabulary], table, slots, positions - 1, 2, vocabulary, False)
    assert guessed.tolist() == sample_torch(logits, table, slots, positions).tolist()
    assert guessed[-1] == 0


@pytest.mark.parametrize("sample", [sample_torch, sample_triton])
@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_degenerate_logits_still_give_a_token_in_the_vocabulary(sample, value):
    slots = ints(range(1, len(SETTINGS) + 1))
    drawn = sample(torch.full((len(slots), 300), value), table_of(SETTINGS), slots, slots)
    assert all(0 <= token < 300 for token in drawn.tolist())


@pytest.mark.parametrize("sample", [sample_torch, pytest.param(sample_triton, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [(1, 0, 1, 0), (0.6, 0, 1, 0), (1.2, 12, 0.9, 0), (1, 0, 1, 0.1)])
def test_draws_follow_the_softmax(sample, settings):
    draws = 40_000
    logits = torch.linspace(-2, 2, 40)[torch.randperm(40)][None]
    drawn = sample(logits.repeat(draws, 1), table_of([settings]), ints([1] * draws), ints(range(draws)))
    expected = filtered(logits, *settings)[0].double().softmax(0).cpu() * draws
    counts = drawn.bincount(minlength=40).cpu()
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0].numpy(), expected[expected > 0].numpy()).pvalue > 1e-3


@pytest.mark.parametrize("vocabulary", [False, True])
def test_perturb_matches_its_twin(vocabulary):
    arguments = torch.randn(3, 1500), table_of(SETTINGS), ints([1, 2, 3]), ints([4, 5, 6]), 2
    vocabulary = ints(range(0, 3000, 2)) if vocabulary else None
    expected = perturb_torch(*arguments, vocabulary)
    torch.testing.assert_close(perturb_triton(*arguments, vocabulary), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("best_candidates", [best_candidates_torch, best_candidates_triton])
def test_the_best_candidate_of_all_parts_of_the_vocabulary_is_the_sample(best_candidates):
    table = table_of([(0, 0, 1, 0), (1, 0, 1, 0), (0.5, 0, 1, 0)])
    slots = ints([1, 2, 3, 0, 2])
    positions = ints([4, 9, 2, 0, 10])
    logits = torch.randn(5, 2 * 2100)
    parts = zip(logits.chunk(2, dim=1), torch.arange(2 * 2100).int().chunk(2), strict=True)
    first, second = (best_candidates(part.contiguous(), table, slots, positions, tokens) for part, tokens in parts)
    sampled = torch.where(first[:, 0] >= second[:, 0], first[:, 1], second[:, 1])
    assert sampled.int().tolist() == sample_torch(logits, table, slots, positions).tolist()
    assert torch.equal(first[:, 2], logits[:, 0])
