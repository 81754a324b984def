"""What is trained is what is served."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineConfig
from engine.models import find_target
from engine.train import TrainConfig, dflash2, teacher
from engine.train.batch import ReplayBuffer, TrainingBatch, pack
from engine.train.conversations import Conversation
from engine.train.fusion import attention_mask, masked_attention, visible_tiles
from engine.train.labels import LABEL_TEMPERATURE, Labels, SampledHead, likeliest_columns
from engine.train.muon import Muon
from engine.train.shape import ModelShape
from engine.train.store import Store
from engine.train.teacher import Teacher
from engine.train.trainer import STUDENTS
from tests.engine.drafts.recording import record_blocks, record_rounds
from tests.engine.support import aux_hidden_in, load_oracle, make_llm, random_prompts
from tests.tiny import QWEN3_NEXT, VOCAB, save_tiny_model

VOCABULARY = torch.arange(3, 259)[torch.arange(256) % 5 > 0]
EMPTY_BATCH = TrainingBatch(*[None] * len(TrainingBatch._fields))


OTHER = [9, 4, 200]  # the conversation that comes first in each row, and that nothing may see


def batch_of(oracle, student, tokens):
    """The batch and the embedding that a student takes."""
    aux_hidden = torch.cat([aux_hidden_in(oracle, text, student.aux_layers) for text in (OTHER, tokens)], dim=1)
    row = torch.tensor([OTHER + tokens])
    starts = torch.tensor([[0] * len(OTHER) + [len(OTHER)] * len(tokens)])
    return TrainingBatch(row, starts, torch.ones_like(row), aux_hidden, None), oracle.model.embed_tokens.weight


def block_features(oracle, student, texts):
    anchors = torch.tensor([[len(OTHER) + len(text) - 1 for text in texts]])
    return student(*batch_of(oracle, student, texts[-1]), anchors)[0, :, 1:]


def serve_random_student(model, folder, oracle, **fields):
    torch.manual_seed(0)
    config = TrainConfig(out=str(folder), intermediate_size=80, **fields)
    spec = ModelShape.of(find_target(EngineConfig(model=str(model))).spec)
    student = STUDENTS[config.algorithm](spec, config)
    for tensor in student.parameters():
        if tensor.ndim == 3 or not tensor.any():  # DFlash 2's additions start without effect
            tensor.data += 0.05 * torch.randn(tensor.shape)
        tensor.data = (tensor.data * (3 if tensor.ndim == 2 else torch.rand(tensor.shape) + 0.5)).bfloat16().float()
    for tensor in student.buffers():
        tensor.copy_(2.0 ** torch.randint(-2, 2, tensor.shape))
    Store(config, spec, None).save_draft(student.export(oracle.lm_head.weight, VOCABULARY))
    return student, make_llm(model, folder, chunked_prefill_size=7, page_size=4, disable_cuda_graph=True)


@pytest.mark.parametrize("borrow_head", [False, True])
@torch.no_grad()
def test_served_eagle3_logits_equal_the_unrolled_training_pass(tiny_model, tmp_path, borrow_head):
    oracle = load_oracle(tiny_model)
    student, llm = serve_random_student(tiny_model, tmp_path, oracle, borrow_head=borrow_head)
    head = load_file(tmp_path / "model.safetensors").get("lm_head.weight", oracle.lm_head.weight[VOCABULARY]).float()
    for text, logits, drafts in record_rounds(llm, *random_prompts(23)):
        predictions = student.predict(*batch_of(oracle, student, text + drafts))
        row = len(OTHER) + len(text) - 2
        expected = torch.stack([each.features[0, row] for each in predictions]) @ head.T
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
        assert [int(each.rows[0, row]) for each in predictions] == [row + 1 + n for n in range(4)]


@torch.no_grad()
def test_served_dflash_logits_equal_the_training_pass_over_many_blocks(tiny_model, tmp_path):
    oracle = load_oracle(tiny_model)
    sizes = {"num_layers": 2, "block_size": 4, "num_kv_heads": 4}
    student, llm = serve_random_student(tiny_model, tmp_path, oracle, algorithm="dflash", **sizes)
    texts, logits, _ = zip(*record_rounds(llm, *random_prompts(23)), strict=True)
    features = block_features(oracle, student, texts)
    torch.testing.assert_close(torch.stack(logits), oracle.lm_head(features), atol=2e-3, rtol=0)


@torch.no_grad()
def test_served_dflash2_logits_and_drafts_equal_the_training_pass(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(dflash2, "SHARPENING", 2)  # exact in bfloat16
    oracle = load_oracle(tiny_model)
    sizes = {"num_layers": 2, "block_size": 4, "selector_rank": 24}
    student, llm = serve_random_student(tiny_model, tmp_path, oracle, algorithm="dflash2", **sizes)
    texts, served, drafts = zip(*record_blocks(llm, *random_prompts(23)), strict=True)
    features = 2 * block_features(oracle, student, texts)
    logits = oracle.lm_head(features)
    torch.testing.assert_close(torch.stack(served), logits, atol=2e-3, rtol=0)

    best, candidates = logits.topk(16)
    previous = torch.tensor([[text[-1], *block[:-1]] for text, block in zip(texts, drafts, strict=True)])
    edges = student.candidate_selector(features, previous, candidates, oracle.lm_head.weight)
    choices = (best + edges).argmax(-1, keepdim=True)
    assert candidates.gather(2, choices)[..., 0].tolist() == list(drafts)
    assert choices.any()


@pytest.mark.parametrize("softcap", [None, 0.5])
@torch.no_grad()
def test_a_hybrid_teaches_what_transformers_computes_with_few_states(tmp_path, monkeypatch, softcap):
    monkeypatch.setattr(teacher, "_MAX_RECURRENT_CONVERSATIONS", 2)
    model = save_tiny_model(tmp_path, **QWEN3_NEXT)
    oracle = load_oracle(model)
    target = make_llm(model).shard.step.target
    target.aux_layers = (1, 3)
    texts = random_prompts(40, 33, 9, 59, 5)
    rows = [[Conversation(text, 2) for text in row] for row in (texts[:2], texts[2:])]
    batch = Teacher(target, 2 * 73).teach(rows)
    assert target.state_pool.states.shape[1] == 1 + 2
    assert batch.starts[1].tolist() == [0] * 9 + [9] * 59 + [68] * 5
    assert batch.in_reply[1, :12].tolist() == [0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 1, 1]

    aux_hidden = torch.cat([aux_hidden_in(oracle, text, target.aux_layers)[0] for text in texts])
    torch.testing.assert_close(batch.aux_hidden.flatten(0, 1).cpu(), aux_hidden, atol=1e-3, rtol=0)
    labels = Labels(batch, SampledHead(target.lm_head, [*range(VOCAB)], softcap))
    positions = torch.arange(73, device=labels.tokens.device).expand(2, -1)
    given = labels.probabilities(positions, labels.tokens.argsort().expand(2, 73, -1))
    logits = torch.cat([oracle(torch.tensor([text])).logits[0] for text in texts])
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    expected = (logits / LABEL_TEMPERATURE).softmax(-1)
    torch.testing.assert_close(given.flatten(0, 1).cpu(), expected, atol=1e-5, rtol=1e-2)


def test_the_surrogate_loss_has_the_gradient_of_cross_entropy():
    torch.manual_seed(0)
    head = torch.randn(30, 8)
    batch = EMPTY_BATCH._replace(tokens=torch.zeros(2, 5).long(), target_features=torch.randn(2, 5, 8))
    labels = Labels(batch, SampledHead(SimpleNamespace(weight=head), [*range(30)], None))
    rows = torch.tensor([[1, 3, 4], [0, 1, 2]])
    weights = torch.rand(2, 3)
    features = torch.randn(2, 3, 8, requires_grad=True)
    target = (batch.target_features @ head.T / LABEL_TEMPERATURE).softmax(-1).take_along_dim(rows[..., None], 1)
    entropy = -(weights[..., None] * target * (features @ head.T).log_softmax(-1)).sum()
    surrogate = labels.loss(features, labels.logits(features), rows, weights)
    torch.testing.assert_close(*(torch.autograd.grad(loss, features)[0] for loss in (surrogate, entropy)))


def test_a_step_scores_frequent_tokens_its_own_and_a_sample_that_stands_for_the_rest():
    head = SampledHead(SimpleNamespace(weight=torch.zeros(5000, 2)), [*range(384)], None)
    tokens, log_shares = head.sample(torch.tensor([[3, 4000, 4999]]))
    assert len(set(tokens.tolist())) == 448
    assert set(tokens[log_shares == 0].tolist()) == {*range(384), 4000, 4999}
    assert log_shares.exp().sum() == pytest.approx(5000)


def test_a_draft_that_equals_its_target_gets_no_gradient_from_a_sampled_head():
    torch.manual_seed(0)
    head = SampledHead(SimpleNamespace(weight=torch.randn(5000, 8)), [*range(384)], None)
    batch = EMPTY_BATCH._replace(tokens=torch.tensor([[3, 4000]]), target_features=torch.randn(1, 2, 8))
    labels = Labels(batch, head, temperature=1)
    features = batch.target_features.clone().requires_grad_()
    labels.loss(features, labels.logits(features), torch.tensor([[0, 1]]), torch.ones(1, 2)).backward()
    assert features.grad.abs().max() < 1e-5


def test_the_candidates_of_a_wide_head_are_nearly_its_top_k():
    logits, noise = torch.randn(2, 50, 8192, generator=torch.Generator().manual_seed(0))
    found = (likeliest_columns(logits, noise, 16)[:, None] == (logits + noise).topk(16).indices[..., None]).any(2)
    assert found[:, 0].all()
    assert found.float().mean() > 0.95


def test_a_prediction_counts_only_within_its_own_reply():
    starts = torch.tensor([[0, 0, 0, 0, 4, 4, 4]])
    batch = EMPTY_BATCH._replace(tokens=starts, starts=starts, in_reply=torch.tensor([[0, 1, 1, 0, 1, 1, 0]]))
    _, counted = batch.ahead(torch.ones(1, 8).long(), torch.arange(8))
    assert counted.tolist() == [[1, 1, 0, 0, 0, 0, 0, 0]]


def test_packed_rows_are_full_and_hold_the_start_of_every_conversation():
    conversations = [Conversation([n] * n, 1) for n in range(3, 20)]
    batches = pack(conversations, 3, 32, random.Random(0))
    rows = next(batches) + next(batches)
    assert [sum(len(each.tokens) for each in row) for row in rows] == [32] * 6
    assert {each.tokens[0] for row in rows for each in row} == {*range(3, 20)}


def test_the_replay_buffer_draws_only_its_latest_rows():
    def batch(first):
        return TrainingBatch(*[torch.tensor([[first], [first + 1]])] * 5)

    def drawn():
        return {token for _ in range(40) for token in replay.draw().tokens.flatten().tolist()}

    torch.manual_seed(0)
    replay = ReplayBuffer(batch(0), max_bytes=200, max_batches=9)
    assert drawn() == {0, 1}
    replay.add(batch(2))
    replay.add(batch(4))
    assert drawn() == {2, 3, 4, 5}


@pytest.mark.parametrize("key_groups", [[-1] * 16 + [n // 3 for n in range(24)], [*range(24)] * 3])
def test_the_tiles_that_a_gpu_skips_hold_no_visible_key(key_groups):
    ends = torch.randint(17, (5, 24), generator=torch.Generator().manual_seed(0)).sort().values
    arguments = (ends // 6 * 6, ends, torch.tensor(key_groups))
    needed = attention_mask(*arguments).view(5, 6, 4, -1, 4).any(4).any(2)
    tiles = visible_tiles(*arguments, 4)
    assert (tiles >= needed).all()
    assert tiles.float().mean() < 0.5


@pytest.mark.gpu
def test_sparse_attention_on_a_gpu_equals_dense_attention_with_its_gradients():
    torch.manual_seed(0)
    ends = torch.randint(512, (2, 32)).sort().values.repeat_interleave(8, dim=1)
    key_groups = torch.tensor([-1] * 512 + [n // 8 for n in range(256)])
    inputs = [torch.randn(2, heads, rows, 64).bfloat16() for heads, rows in [(6, 256), (2, 768), (2, 768)]]
    results = []
    for device, dtype in [("cpu", torch.float32), ("cuda", torch.bfloat16)]:
        mask = attention_mask(*(each.to(device) for each in (ends // 200 * 200, ends, key_groups)))
        leaves = [each.to(device, dtype).requires_grad_() for each in inputs]
        attended = masked_attention(*leaves, mask)
        gradients = torch.autograd.grad(attended.square().sum(), leaves)
        results.append([each.float().cpu() for each in (attended, *gradients)])
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


def test_muon_steps_as_torchs_does_from_its_saved_state():
    torch.manual_seed(0)
    theirs = [torch.randn(shape) for shape in [(8, 24), (24, 8), (8, 24)]]
    reference = torch.optim.Muon(theirs, lr=0.1, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    for matrix in theirs:
        matrix.grad = torch.randn_like(matrix)
    reference.step()
    ours = [matrix.clone() for matrix in theirs]
    muon = Muon(ours, torch.tensor(0.1), 0.05)
    muon.load_state_dict(muon.state_dict() | {"state": copy.deepcopy(reference.state_dict()["state"])})
    for own, matrix in zip(ours, theirs, strict=True):
        own.grad = matrix.grad = torch.randn_like(matrix)
    muon.step()
    reference.step()
    torch.testing.assert_close(ours, theirs, atol=3e-3, rtol=0)  # torch's orthogonalises in bfloat16
