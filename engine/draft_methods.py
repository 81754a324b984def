"""The registry of draft methods. It names their classes without importing them, so the flags need no torch."""

from typing import NamedTuple


class DraftMethod(NamedTuple):
    source: str
    """The method's `DraftSource`, as "module:class"."""
    has_checkpoint: bool
    """Whether it loads the folder that `--speculative-draft-model-path` names."""
    aliases: tuple[str, ...] = ()
    variant_of: str | None = None
    """Another method whose name also accepts this one's checkpoints, as it does in SGLang and vLLM."""


DRAFT_METHODS = {
    "eagle": DraftMethod("engine.drafts.eagle:EagleSource", has_checkpoint=True),
    "eagle3": DraftMethod("engine.drafts.eagle3:Eagle3Source", has_checkpoint=True),
    "dflash": DraftMethod("engine.drafts.dflash:DFlashSource", has_checkpoint=True),
    "dflash2": DraftMethod("engine.drafts.dflash2:DFlash2Source", has_checkpoint=True, variant_of="dflash"),
    "dspark": DraftMethod("engine.drafts.dspark:DSparkSource", has_checkpoint=True),
    "mtp": DraftMethod("engine.drafts.mtp:MtpSource", has_checkpoint=False, aliases=("nextn",)),
    "ngram": DraftMethod("engine.drafts.ngram:NgramSource", has_checkpoint=False),
    "suffix": DraftMethod("engine.drafts.suffix:SuffixSource", has_checkpoint=False),
}

ALGORITHM_NAMES = {"none": "none"} | {
    spelling: name for name, method in DRAFT_METHODS.items() for spelling in (name, *method.aliases)
}
"""Each value of `--speculative-algorithm`, and the method that it means."""


def takes_checkpoint(algorithm: str) -> bool:
    return algorithm in DRAFT_METHODS and DRAFT_METHODS[algorithm].has_checkpoint
