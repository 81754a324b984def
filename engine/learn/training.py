"""The learner's work on the device: updates of the student, and trials of its average against the best draft."""

import copy
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.drafts.held import DraftContent
from engine.learn.samples import Samples
from engine.learn.slices import Slicer, Work
from engine.learn.students import count_accepted, load_weights, make_student
from engine.models.decoder import Decoder
from engine.shard.learning import LearningSizes
from engine.train.fit import TABLE_RATE_FACTOR
from engine.train.labels import Labels, SampledHead
from engine.train.muon import Muon
from engine.train.student import Student

_AVERAGE_WEIGHT = 1 / 24  # a running average does for the weights what a decaying learning rate would
_COUNT_DECAY = 0.9995  # for each batch
_SLICE_WEIGHTS = {"cuda": 1 << 24, "cpu": 1 << 21}  # that Muon updates in one slice, unless one matrix has more


class Contender:
    """A draft in a trial. If it borrows a part of the target's head, that part is its own to choose."""

    def __init__(self, student: Student, shortlist: Tensor | None) -> None:
        self.student = copy.deepcopy(student).requires_grad_(False)
        self.student.rope_table = student.rope_table
        self.shortlist = None if shortlist is None else shortlist.clone()

    def copy_from(self, other: "Contender") -> None:
        self.student.load_state_dict(other.student.state_dict())
        if self.shortlist is not None and other.shortlist is not None:
            self.shortlist.copy_(other.shortlist)


class _OwnVocabulary(SampledHead):
    """For a draft whose own head has rows for some tokens only."""

    served_tokens: Tensor

    def sample(self, batch_tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.served_tokens.long(), self.mean_row.new_zeros(len(self.served_tokens))


class Training:
    def __init__(
        self, source: Any, drafter: Any, target: Decoder, head: Tensor, samples: Samples, sizes: LearningSizes
    ) -> None:
        """`head` is the target's whole LM head. The student is left with random weights."""
        content: DraftContent = source.files.content
        self._device = device = head.device
        self._samples = samples
        self._drafter = drafter
        self._target_head = head
        self._has_own_head = "lm_head.weight" in content.tensors
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            student = make_student(source, target.spec).to(device)
        self._student = student
        student.norm.weight.data.copy_(target.lm_head.norm.weight)
        shortlist = None if content.shortlist is None else content.shortlist.to(device)
        self.candidate = Contender(student, shortlist)
        self.best = Contender(student, shortlist)

        self._token_counts = torch.zeros(len(head), device=device)
        num_frequent = sizes.label_tokens if shortlist is None else len(shortlist)
        head_class = _OwnVocabulary if self._has_own_head and drafter.vocabulary is not None else SampledHead
        whole_head: Any = copy.copy(target.lm_head)
        whole_head.weight = head
        self._labels_head = head_class(whole_head, list(range(num_frequent)), target.spec.logit_softcap)
        if isinstance(self._labels_head, _OwnVocabulary):
            self._labels_head.served_tokens = drafter.vocabulary

        self._rate = torch.zeros((), device=device)
        self._table_rate = torch.zeros((), device=device)
        self._weight_decay = torch.zeros((), device=device)
        self._adam, self._muons = self._make_optimizers()
        for parameter in student.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.scores = torch.zeros(2, 2, dtype=torch.int64, device=device)
        """For the best draft and then the candidate: the drafts accepted in this trial, and those tried."""

        # With a learning rate of 0 and an empty batch, these tasks change nothing.
        slicer = Slicer(device)
        self.accumulate = slicer.prepare(self._accumulate)
        self._update_parts = [slicer.prepare(self._clip_and_update_vectors)]
        self._update_parts += [slicer.prepare(partial(self._step, muon)) for muon in self._muons]
        self.score = slicer.prepare(self._score)

    def _make_optimizers(self) -> tuple[torch.optim.Optimizer, list[torch.optim.Optimizer]]:
        """As in `train-draft`, but with Muon's matrices in groups that each fit a slice."""
        student = self._student
        matrices = [module.weight for module in student.modules() if isinstance(module, nn.Linear)]
        most_weights = _SLICE_WEIGHTS[self._device.type]
        groups: list[list[Tensor]] = [[]]
        for matrix in matrices:
            if groups[-1] and sum(each.numel() for each in (*groups[-1], matrix)) > most_weights:
                groups.append([])
            groups[-1].append(matrix)
        others = [each for each in student.parameters() if each not in set(matrices)]
        adam_groups = [
            {"params": [each for each in others if each.ndim != 2], "lr": self._rate},
            {"params": [each for each in others if each.ndim == 2], "lr": self._table_rate},
        ]
        on_gpu = self._device.type == "cuda"
        adam = torch.optim.AdamW(adam_groups, betas=(0.9, 0.95), weight_decay=0, fused=on_gpu, capturable=on_gpu)
        return adam, [Muon(group, self._rate, self._weight_decay) for group in groups]

    @torch.no_grad()
    def load(self, content: DraftContent) -> None:
        """Make this the best draft, and go on from it."""
        load_weights(self.best.student, content.tensors)
        if self.best.shortlist is not None and content.shortlist is not None:
            self.best.shortlist.copy_(content.shortlist)
        self.go_back()

    @torch.no_grad()
    def go_back(self) -> None:
        """Forget all that was learned since the best draft."""
        self.candidate.copy_from(self.best)
        self._student.load_state_dict(self.best.student.state_dict())
        self._student.zero_grad(set_to_none=False)
        for optimizer in (self._adam, *self._muons):
            for state in optimizer.state.values():
                for value in state.values():
                    value.zero_()
        self.follow_traffic()

    def follow_traffic(self) -> None:
        """Give the loss, and the candidate's shortlist, the tokens that have been most frequent lately."""
        counts = self._token_counts
        # Among tokens that have not been seen, those that the best draft has come first, and then the lowest ids.
        ranks = counts - torch.linspace(0, 1e-3, len(counts), device=counts.device)
        if self.best.shortlist is not None:
            ranks = ranks + torch.zeros_like(ranks).index_fill_(0, self.best.shortlist, 2e-3)
        frequent = ranks.topk(len(self._labels_head.vocabulary)).indices.sort().values
        self._labels_head.set_vocabulary(frequent)
        if self.candidate.shortlist is not None:
            self.candidate.shortlist.copy_(frequent)

    def update(self, rate: float, weight_decay: float) -> Work:
        """Take one step along the accumulated gradient."""
        self._rate.fill_(rate)
        self._table_rate.fill_(rate * TABLE_RATE_FACTOR)
        self._weight_decay.fill_(weight_decay)
        for part in self._update_parts:
            yield from part()

    def is_finite(self) -> Tensor:
        norms = torch._foreach_norm(list(self.candidate.student.parameters()))
        return torch.stack(norms).isfinite().all()

    def _autocast(self) -> torch.autocast:
        is_narrow = self._samples.compute_dtype == torch.bfloat16
        return torch.autocast(self._device.type, torch.bfloat16, enabled=is_narrow, cache_enabled=False)

    def _accumulate(self) -> Work:
        student = self._student
        batch = self._samples.batch()
        self._token_counts.mul_(_COUNT_DECAY)
        self._token_counts.index_add_(0, batch.tokens.roll(-1, 1).flatten(), batch.in_reply.flatten().float())
        with self._autocast():
            predictions = student.predict(batch, self._drafter.embedding)
        yield
        labels = Labels(batch, self._labels_head, student.label_temperature)
        if self._has_own_head:
            own = self._drafter.lm_head.weight
            labels.use_draft_head(own[labels.tokens] if self._drafter.vocabulary is None else own)
        yield
        loss = student.loss(batch, labels, predictions) / batch.in_reply.sum().clamp(min=1)
        yield
        loss.backward()
        yield

    def _clip_and_update_vectors(self) -> Work:
        nn.utils.clip_grad_norm_(self._student.parameters(), 1.0)
        yield from self._step(self._adam)

    def _step(self, optimizer: torch.optim.Optimizer) -> Work:
        with self._autocast() if self._device.type == "cpu" else nullcontext():  # a GPU's Muon is always 16-bit
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        stepped = {each for group in optimizer.param_groups for each in group["params"]}
        with torch.no_grad():
            for average, each in zip(self.candidate.student.parameters(), self._student.parameters(), strict=True):
                if each in stepped:
                    average.lerp_(each, _AVERAGE_WEIGHT)
        yield

    def _score(self) -> Work:
        batch = self._samples.batch()
        for scores, contender in zip(self.scores, (self.best, self.candidate), strict=True):
            head = self._drafter.lm_head.weight
            vocabulary = self._drafter.vocabulary
            if contender.shortlist is not None:
                head = self._target_head[contender.shortlist]
                vocabulary = contender.shortlist
            head = head.to(self._samples.compute_dtype)  # or autocast would convert it for each draft position
            with self._autocast():
                scores += count_accepted(contender.student, batch, self._drafter.embedding, head, vocabulary)
            yield
