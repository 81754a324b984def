"""An MTP head made of transformers' own layers: a reference, and something to train."""

import copy

import torch
from torch import nn

from tests.engine.support import load_oracle, random_prompts
from tests.tiny import WIDTH, edit_checkpoint


class Head(nn.Module):
    """Its parameters have the checkpoint's names, without their `mtp.`."""

    def __init__(self, target):
        super().__init__()
        generator = torch.Generator().manual_seed(2)
        self._target = [target.requires_grad_(False)]
        self.layers = nn.ModuleList([copy.deepcopy(target.model.layers[-1]).requires_grad_()])
        self.fc = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.fc.weight.data.normal_(0, 0.1, generator=generator)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, norm := type(target.model.norm)(WIDTH, target.config.rms_norm_eps))
            norm.weight.data.normal_(-0.7 * (name == "norm"), 0.2, generator=generator)

    def forward(self, following, features):
        """The logits, and the features for a further step."""
        (target,) = self._target
        count = following.shape[1]
        embedded = self.pre_fc_norm_embedding(target.model.embed_tokens(following))
        hidden = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(features)], dim=-1))
        positions = torch.arange(count)[None]
        rotary = target.model.rotary_emb
        rope = rotary(hidden, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions)
        causal = torch.full((1, 1, count, count), -torch.inf).triu(1)
        features = self.norm(self.layers[0](hidden, position_embeddings=rope, attention_mask=causal))
        return target.lm_head(features), features


def add_mtp(folder, steps=60):
    """Train a head on the target's own distribution, and save it among the target's tensors."""
    target = load_oracle(folder)
    head = Head(target)
    texts = torch.tensor(random_prompts(*[24] * 128, seed=9))
    features = target.model(texts).last_hidden_state
    labels = target.lm_head(features).softmax(-1)
    optimiser = torch.optim.Adam(head.parameters(), 1e-2)
    for step in range(steps):
        own = slice(step % 8, None, 8)
        logits, _ = head(texts[own, 1:], features[own, :-1])
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), labels[own, 1:].flatten(0, 1)).backward()
        optimiser.step()
    edit_checkpoint(folder, tensors={f"mtp.{name}": each.clone() for name, each in head.state_dict().items()})
    return head
