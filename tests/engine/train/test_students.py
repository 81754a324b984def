"""What is trained is what is served."""

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineConfig
from engine.models import find_target
from engine.train import TrainConfig
from engine.train.conversations import Conversation
from engine.train.shape import ModelShape
from engine.train.store import Store
from engine.train.teacher import Teacher, TrainingBatch
from engine.train.trainer import STUDENTS
from tests.engine.drafts.recording import record_blocks, record_rounds
from tests.engine.support import aux_hidden_in, load_oracle, make_llm, random_prompts
from tests.tiny import QWEN3_NEXT, VOCAB, save_tiny_model

VOCABULARY = torch.arange(3, 259)[torch.arange(256) % 5 > 0]
EMPTY_BATCH = TrainingBatch(*[None] * len(TrainingBatch._fields))


def batch_of(oracle, student, tokens):
    aux_hidden = aux_hidden_in(oracle, tokens, student.aux_layers)
    return EMPTY_BATCH._replace(
        tokens=torch.tensor([tokens]), aux_hidden=aux_hidden, embedding=oracle.model.embed_tokens.weight
    )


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
        predictions = student.predict(batch_of(oracle, student, text + drafts))
        expected = torch.stack([each.features[0, len(text) - 2] for each in predictions]) @ head.T
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
        assert [int(each.rows[0, len(text) - 2]) for each in predictions] == [len(text) - 1 + n for n in range(4)]


@torch.no_grad()
def test_served_dflash_logits_equal_the_training_pass_over_many_blocks(tiny_model, tmp_path):
    oracle = load_oracle(tiny_model)
    sizes = {"num_layers": 2, "block_size": 4, "num_kv_heads": 4}
    student, llm = serve_random_student(tiny_model, tmp_path, oracle, algorithm="dflash", **sizes)
    texts, logits, _ = zip(*record_rounds(llm, *random_prompts(23)), strict=True)
    features = student(batch_of(oracle, student, texts[-1]), torch.tensor([[len(text) - 1 for text in texts]]))
    torch.testing.assert_close(torch.stack(logits), oracle.lm_head(features[0, :, 1:]), atol=2e-3, rtol=0)


@torch.no_grad()
def test_served_dflash2_logits_and_drafts_equal_the_training_pass(tiny_model, tmp_path):
    oracle = load_oracle(tiny_model)
    sizes = {"num_layers": 2, "block_size": 4, "selector_rank": 24}
    student, llm = serve_random_student(tiny_model, tmp_path, oracle, algorithm="dflash2", **sizes)
    texts, served, drafts = zip(*record_blocks(llm, *random_prompts(23)), strict=True)
    features = student(batch_of(oracle, student, texts[-1]), torch.tensor([[len(text) - 1 for text in texts]]))[
        0, :, 1:
    ]
    logits = oracle.lm_head(features)
    torch.testing.assert_close(torch.stack(served), logits, atol=2e-3, rtol=0)

    best, candidates = logits.topk(16)
    previous = torch.tensor([[text[-1], *block[:-1]] for text, block in zip(texts, drafts, strict=True)])
    choices = (best + student.candidate_selector(features, previous, candidates)).argmax(-1, keepdim=True)
    assert candidates.gather(2, choices)[..., 0].tolist() == list(drafts)
    assert choices.any()


@torch.no_grad()
def test_a_hybrid_teaches_what_transformers_computes_whatever_batches_came_before(tmp_path):
    model = save_tiny_model(tmp_path, **QWEN3_NEXT)
    oracle = load_oracle(model)
    target = make_llm(model).shard.step.target
    target.aux_layers = (1, 3)
    teacher = Teacher(target, [*range(VOCAB)])
    for seed, lengths in enumerate([(40, 33), (9, 20, 5), (70,)]):
        texts = random_prompts(*lengths, seed=seed)
        batch = teacher.teach([Conversation(text, 2) for text in texts])
        rows = torch.arange(5, device=teacher.device).expand(len(texts), -1)
        columns = torch.tensor([7, 100, 8], device=teacher.device).expand(len(texts), 5, -1)
        for text, aux_hidden, labels in zip(
            texts, batch.aux_hidden, batch.probabilities_among(rows, columns), strict=True
        ):
            expected = aux_hidden_in(oracle, text, target.aux_layers)[0]
            torch.testing.assert_close(aux_hidden[: len(text)].cpu(), expected, atol=1e-3, rtol=0)
            logits = oracle(torch.tensor([text])).logits[0, :5, [7, 100, 8]]
            torch.testing.assert_close(labels.cpu(), (logits / 0.7).softmax(-1), atol=1e-3, rtol=0)


def test_the_surrogate_loss_has_the_gradient_of_cross_entropy():
    torch.manual_seed(0)
    head = torch.randn(30, 8)
    target = torch.randn(2, 5, 30).softmax(-1)
    in_reply = torch.tensor([[0, 1, 1, 1, 0], [1, 1, 0, 0, 0]])
    rows = torch.tensor([[1, 3, 9], [0, 1, 2]])
    batch = EMPTY_BATCH._replace(tokens=in_reply, labels=target @ head, in_reply=in_reply, head=head)
    features = torch.randn(2, 3, 8)
    features.requires_grad_()
    counted = [(0, 0, 1), (0, 1, 3), (1, 0, 0), (1, 1, 1)]
    entropy = sum(-0.5 * target[b, row] @ (head @ features[b, n]).log_softmax(0) for b, n, row in counted)
    gradients = [torch.autograd.grad(loss, features)[0] for loss in (batch.loss(features, rows, 0.5), entropy)]
    torch.testing.assert_close(*gradients)
