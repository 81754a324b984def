"""Right output does not prove a right draft, so the draft's own logits are compared with a dense reference."""

import pytest
import torch
from safetensors.torch import load_file

from engine import SamplingParams
from engine.models import find_target
from engine.train import TrainConfig
from engine.train.eagle3 import Eagle3Student
from engine.train.store import Store
from tests.engine.support import load_oracle, make_llm, random_prompts, rounds_of

TAPS, DEPTH = (0, 2, 3), 4


def norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def turn(x):
    """RoPE over [rows, heads, 16], as complex numbers."""
    angles = torch.arange(len(x))[:, None, None] * 10000 ** (-torch.arange(8) / 8)
    turned = torch.complex(x[..., :8], x[..., 8:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def dense_features(w, oracle, tokens, drafts):
    """The head's input for each draft after `tokens`, recomputing every row at every step."""
    states = oracle(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    hidden = (
        torch.cat([norm(states[tap][0], w[f"fc_norm.{n}.weight"]) for n, tap in enumerate(TAPS)], 1) @ w["fc.weight"].T
    )
    layer = {name.split(".")[-2]: tensor for name, tensor in w.items() if name.startswith("midlayer")}
    features = []
    for step in range(len(drafts)):
        embedded = oracle.model.embed_tokens.weight[tokens[1:] + drafts[:step]]
        z = torch.cat([norm(embedded, layer["input_layernorm"]), norm(hidden, layer["hidden_norm"])], dim=1)
        q, k, v = ((z @ layer[f"{name}_proj"].T).view(len(z), -1, 16) for name in "qkv")
        weights = (torch.einsum("hgd,khd->hgk", turn(q)[-1].view(2, 2, 16), turn(k)) / 4).softmax(-1)
        a = hidden[-1] + layer["o_proj"] @ torch.einsum("hgk,khd->hgd", weights, v).flatten()
        x = norm(a, layer["post_attention_layernorm"])
        g = a + layer["down_proj"] @ (torch.nn.functional.silu(layer["gate_proj"] @ x) * (layer["up_proj"] @ x))
        features.append(norm(g, w["norm.weight"]))
        hidden = torch.cat([hidden, g[None]])
    return torch.stack(features)


@pytest.fixture
def student(tiny_model):
    torch.manual_seed(0)
    student = Eagle3Student(find_target(str(tiny_model)).spec, TAPS, 80)
    for tensor in student.parameters():
        tensor.data = (tensor.data * (3 if tensor.ndim == 2 else torch.rand(tensor.shape) + 0.5)).bfloat16().float()
    return student


@pytest.mark.parametrize("borrow_head", [False, True])
@torch.no_grad()
def test_served_draft_logits_equal_the_dense_reference(student, tiny_model, tmp_path, borrow_head, monkeypatch):
    oracle, vocabulary = load_oracle(tiny_model), torch.arange(3, 259)[torch.arange(256) % 5 > 0]
    store = Store(TrainConfig(out=str(tmp_path), borrow_head=borrow_head), None)
    store.save_draft(student.checkpoint_config(), student.state_dict(), oracle.lm_head.weight, vocabulary)
    saved = load_file(tmp_path / "model.safetensors")
    head = oracle.lm_head.weight[vocabulary] if borrow_head else saved["lm_head.weight"].float()

    llm = make_llm(tiny_model, tmp_path, chunked_prefill_size=7, page_size=4, disable_cuda_graph=True)
    sampler, seen = llm.shard.step.sampler, []
    guess = sampler.guess

    def recording(logits, *rest):
        seen.append((logits[0].cpu(), int(drafted := guess(logits, *rest))))
        return drafted

    monkeypatch.setattr(sampler, "guess", recording)
    (tokens,) = random_prompts(23)
    # So hot that the shared noise decides, and even this random draft is often accepted.
    rounds = rounds_of(llm, list(tokens), SamplingParams(max_tokens=60, temperature=30, seed=0, ignore_eos=True))
    assert {1, 2, DEPTH + 1} <= {len(each) for each in rounds}

    for number, emitted in enumerate(rounds[:-1]):
        tokens += emitted
        logits, drafts = zip(*seen[number * DEPTH : (number + 1) * DEPTH], strict=True)
        expected = dense_features(student.state_dict(), oracle, tokens, list(drafts)) @ head.T
        torch.testing.assert_close(torch.stack(logits), expected, atol=2e-3, rtol=0)


@torch.no_grad()
def test_the_unrolled_training_pass_equals_the_dense_reference(student, tiny_model):
    oracle, (tokens,) = load_oracle(tiny_model), random_prompts(20)
    states = oracle(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    features = student(torch.cat([states[tap] for tap in TAPS], dim=-1), states[0], DEPTH)
    for row in (0, 7, 15):
        expected = dense_features(
            student.state_dict(), oracle, tokens[: row + 2], [*tokens, 0][row + 2 : row + 2 + DEPTH]
        )
        torch.testing.assert_close(torch.stack([each[0, row] for each in features]), expected, atol=2e-4, rtol=0)
