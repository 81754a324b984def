"""Replaces the draft's weights between two steps, on every rank or on none.

No token depends on the draft, so running requests go on. The draft KV that they have only lowers acceptance.
"""

import logging
import time
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar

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

T = TypeVar("T")

_NEWS_PERIOD_S = 0.25
_INCIDENTAL_KEYS = (HISTORY_KEY, "_name_or_path", "transformers_version", "dtype", "torch_dtype")


class _SwapError(ConfigError):
    pass


class DraftSwapper:
    def __init__(self, setup: ShardSetup, step: Step, options: BuildOptions, learner: Learner | None) -> None:
        self._setup = setup
        self._step = step
        self._context = DraftContext(step.target, step.sampler, options)
        self._learner = learner
        self._ranks = setup.ranks.tp_group
        self._num_failed = torch.zeros((), dtype=torch.int32, device=options.device)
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
        try:
            self._swap_in(draft.content)
        except _SwapError as error:
            self._status = replace(self._status, last_load=swap, load_error=str(error))
            return
        version = 1 + max(self._status.version, self._learner.version if self._learner else 0)
        if self._learner is not None:
            self._learner.restart_from(draft, version)
        logger.info("%s is being served, as version %d", draft.name, version)
        self._status = replace(self._status, version=version, last_load=swap, load_error=None)

    def _apply_learned(self) -> None:
        learner = self._learner
        try:
            self._together(lambda: None if learner is None else learner.export(self._in_transit))
            self._swap_in(self._broadcast())
        except _SwapError as error:
            logger.warning("the learned draft could not be loaded, so the last one stays: %s", error)
            return
        if learner is not None:
            self._status = replace(self._status, version=learner.version, best_version=learner.version)

    def _broadcast(self) -> DraftContent:
        for each in self._in_transit.parts:
            self._ranks.broadcast(each)
        return self._in_transit

    def _swap_in(self, content: DraftContent) -> None:
        """Raises `_SwapError` on every rank, with nothing changed, if any rank cannot."""
        assert self._step.drafter is not None
        running = unwrapped(self._step.drafter)
        replacement = self._together(lambda: Replacement(self._source.files, content, running, self._step.target))
        replacement.gather_head()
        for write in self._together(lambda: replacement.prepare(self._source, self._context)):
            write()

    def _together(self, work: Callable[[], T]) -> T:
        """`work` has no collective. With several ranks, the host then waits to hear whether it failed on any."""
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = str(error).partition("\n")[0] or type(error).__name__
        if self._ranks.size > 1 and self._ranks.all_reduce(self._num_failed.fill_(failure is not None)).item():
            failure = failure or "another rank could not load it"
        if failure is not None:
            raise _SwapError(failure)
        return result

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
