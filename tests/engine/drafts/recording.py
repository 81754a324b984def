"""Right output does not prove a right draft, so these tests look at the draft's own logits."""

import torch

from engine import SamplingParams
from tests.engine.support import greedy, rounds_of


def record_rounds(llm, prompt, tokens=60):
    """For each round: the text before it, the draft's logits [depth, columns], and the drafts.

    The engine must run a chain, without graphs. The request is so hot that the shared noise decides, and so even a
    random draft is often accepted.
    """
    sampler = llm.shard.step.sampler
    logits = []
    drafts = []
    guess = sampler.guess
    draft_length = llm.shard.report.draft_length

    def recording(scores, *rest):
        guessed = guess(scores, *rest)
        logits.extend(scores.cpu())
        drafts.extend(guessed.tolist())
        return guessed

    sampler.guess = recording
    rounds = rounds_of(llm, prompt, SamplingParams(max_tokens=tokens, temperature=30, seed=0, ignore_eos=True))
    assert {1, draft_length + 1} <= {len(each) for each in rounds}, "the rounds should cover none accepted and all"
    text = prompt
    for number, emitted in enumerate(rounds[:-1]):
        text = text + emitted
        own = slice(number * draft_length, (number + 1) * draft_length)
        yield text, torch.stack(logits[own]), drafts[own]


def record_blocks(llm, prompt, tokens=40):
    """The same for a block draft and a greedy request, with the logits as they are before the drafts are chosen."""
    drafter = llm.shard.step.drafter
    blocks = []
    choose = drafter.choose

    def recording(block, spec):
        proposal = choose(block, spec)
        blocks.append((block.logits.cpu(), proposal.tokens[0].tolist()))
        return proposal

    drafter.choose = recording
    text = prompt
    for emitted, block in zip(rounds_of(llm, prompt, greedy(tokens))[:-1], blocks, strict=False):
        text = text + emitted
        yield text, *block


def record_confidences(llm, prompt, params):
    """For each round: the text before it, its proposal with confidences, and the tokens that it gave."""
    drafter = llm.shard.step.drafter
    proposals = []
    propose = drafter.propose

    def recording(slots, page_tables, roots, state, spec):
        unrated = propose(slots, page_tables, roots, state.clone(), spec._replace(with_confidences=False))
        proposals.append(propose(slots, page_tables, roots, state, spec._replace(with_confidences=True)))
        assert unrated.confidences is None
        assert torch.equal(proposals[-1].tokens, unrated.tokens)
        return unrated

    drafter.propose = recording
    first, *rounds = rounds_of(llm, prompt, params)
    drafter.propose = propose
    text = prompt + first
    for emitted, proposal in zip(rounds, proposals, strict=False):
        yield text, proposal, emitted
        text = text + emitted
