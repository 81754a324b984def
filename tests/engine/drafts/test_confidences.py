"""Every method rates its drafts when it is asked to. `test_makers.py` checks DSpark's confidence head."""

import torch

from engine import SamplingParams
from tests.engine.drafts.recording import record_confidences
from tests.engine.support import random_prompts


def test_confidences_are_chances_that_vary_and_change_no_draft(speculate):
    llm = speculate(disable_cuda_graph=True)
    params = SamplingParams(max_tokens=10, temperature=0.5, seed=0, ignore_eos=True)
    proposals = [proposal for _, proposal, _ in record_confidences(llm, *random_prompts(9), params)]
    confidences = torch.cat([each.confidences for each in proposals])
    assert confidences.shape == (len(proposals), llm.shard.report.draft_length)
    assert confidences.dtype == torch.float32
    assert 0 <= confidences.min() < confidences.max() <= 1
