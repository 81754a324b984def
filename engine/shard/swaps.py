"""Replaces the draft's weights between two steps, on every rank or on none.

No token depends on the draft, so running requests go on. The draft KV that they have only lowers acceptance.
"""

import logging
import time
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from engine.draft_methods import takes_checkpoint
from engine.drafts.base import DraftContext
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.held import DraftContent, HeldDraft, read_content
from engine.drafts.learnable import HISTORY_KEY, History, check_apart
from engine.drafts.replacement import Replacement, unwrapped
from engine.errors import ConfigError
from engine.layers.context import BuildOptions
from engine.protocol import LEARNED, DraftStatus
from engine.shard.learning import Learner
from engine.shard.setup import ShardSetup
from engine.shard.step import Step

logger = logging.getLogger(__name__)

_NEWS_PERIOD_S = 0.25
_INCIDENTAL_KEYS = (HISTORY_KEY, "_name_or_path", "transformers_version", "dtype", "torch_dtype")


class DraftSwapper:
    def __init__(self, setup: ShardSetup, step: Step, options: BuildOptions, learner: Learner | None) -> None:
        self._setup = setup
        self._step = step
        self._context = DraftContext(step.target, step.sampler, options)
        self._learner = learner
        self._ranks = setup.ranks.tp_group
        self._staged: dict[str, HeldDraft] = {}
        self._status = DraftStatus()
        self._told: DraftStatus | None = None
        self._tell_at = 0.0
        self._source: Any = None
        self._in_transit = DraftContent({})
        if setup.draft is None or not takes_checkpoint(setup.draft.algorithm):
            return
        self._source = unwrapped(setup.draft)
        files = self._source.files
        # Read now, since the folder may be written over later.
        self._shapes = {} if setup.config.load_format == "dummy" else _shapes(self._content_of(files))
        if setup.config.speculative_learn:
            self._status = DraftStatus(version=History.of(files).version)
            content = files.content.trainable
            self._in_transit = content.with_parts([each.to(options.device, copy=True) for each in content.parts])
            if self._ranks.size > 1:
                # Another engine may have saved a draft while the ranks were starting, or their disks may differ.
                self._swap_in(self._broadcast())

    def take_news(self) -> DraftStatus | None:
        """On the first rank, the status if it has changed. Changes of the running totals alone are spaced out."""
        status = self._status
        learner = self._learner
        if learner is not None:
            now = time.monotonic()
            if now >= self._tell_at or learner.version != status.best_version:
                self._tell_at = now + _NEWS_PERIOD_S
                status = self._status = replace(status, best_version=learner.version, learning=learner.stats())
        if status is self._told or self._ranks.rank:
            return None
        self._told = status
        return status

    def hurry_news(self) -> None:
        self._tell_at = 0.0

    def stage(self, name: str, path: str) -> str:
        """Read and check a draft for the swap of this name, and return its digest. Any thread may call this."""
        if self._source is None:
            raise ConfigError("this engine runs no draft from a checkpoint; redeploy to give it one")
        folder = Path(path).expanduser()
        if not (folder / "config.json").is_file():
            raise ConfigError(f"{path} is not a folder with a config.json on every node of the engine")
        check_apart(self._setup.config, folder)
        files = DraftFiles(folder)
        mapped = self._content_of(files)
        self._check_alike(files, mapped)
        content = mapped.with_parts([each.clone() for each in mapped.parts])
        digest = blake2b(digest_size=8)
        for each in content.parts:
            digest.update(each.flatten().view(torch.uint8).numpy().data)
        self._staged = {name: HeldDraft(folder, files.name, files.config, content)}
        return digest.hexdigest()

    def apply(self, swap: str) -> None:
        """Every rank calls this before the same step."""
        if swap == LEARNED:
            self._apply_learned()
            return
        draft = self._staged.pop(swap)
        error = self._swap_in(draft.content)
        version = self._status.version
        if error is None:
            version = 1 + max(version, self._learner.version if self._learner else 0)
            if self._learner is not None:
                self._learner.restart_from(draft, version)
            logger.info("%s is being served, as version %d", draft.name, version)
        self._status = replace(self._status, version=version, last_load=swap, load_error=error)

    def _apply_learned(self) -> None:
        learner = self._learner
        if learner is not None:
            learner.export(self._in_transit)
        if error := self._swap_in(self._broadcast()):
            logger.warning("the learned draft could not be loaded, so the last one stays: %s", error)
        elif learner is not None:
            self._status = replace(self._status, version=learner.version, best_version=learner.version)

    def _broadcast(self) -> DraftContent:
        for each in self._in_transit.parts:
            self._ranks.broadcast(each)
        return self._in_transit

    def _swap_in(self, content: DraftContent) -> str | None:
        """Returns the reason if nothing was changed."""
        assert self._step.drafter is not None
        replacement = Replacement(self._source.files, content, unwrapped(self._step.drafter), self._step.target)
        writes = []
        error = None
        try:
            writes = replacement.prepare(self._source, self._context)
        except (ConfigError, torch.OutOfMemoryError) as cause:
            error = str(cause)
        if self._ranks.size > 1:
            failures = torch.full((), int(error is not None), device=self._context.options.device)
            if self._ranks.all_reduce(failures).item():
                error = error or "another rank could not load it"
        if error is None:
            for write in writes:
                write()
        return error

    def _content_of(self, files: DraftFiles) -> DraftContent:
        is_held = isinstance(files, HeldDraft)
        return files.content if is_held else read_content(files, self._setup.target.spec.vocab_size)  # type: ignore[attr-defined]

    def _check_alike(self, files: DraftFiles, content: DraftContent) -> None:
        running = self._source.files.config
        fix = "only a draft of the same design and sizes can be loaded in place, so redeploy for this one"
        for key in sorted((files.config.keys() | running.keys()) - set(_INCIDENTAL_KEYS)):
            if files.config.get(key) != running.get(key):
                raise ConfigError(
                    f"{key} is {files.config.get(key)!r:.80} in {files.name}, and {running.get(key)!r:.80} in the "
                    f"running one; {fix}"
                )
        shapes = _shapes(content)
        for key in sorted(shapes.keys() | self._shapes.keys()):
            if shapes.get(key) != self._shapes.get(key):
                raise ConfigError(
                    f"{key} is {shapes.get(key, 'absent')} in {files.name}, and {self._shapes.get(key, 'absent')} in "
                    f"the running one; {fix}"
                )


def _shapes(content: DraftContent) -> dict[str, list[int]]:
    shapes = {name: list(tensor.shape) for name, tensor in content.tensors.items()}
    return shapes if content.shortlist is None else shapes | {"the shortlist": [len(content.shortlist)]}
