"""The settings of `outrider train-draft`."""

import math
from dataclasses import dataclass

from engine.config import DEFAULT_MODEL, MAX_VERIFY_ROWS, Settings, flag, setting
from engine.errors import ConfigError

_ONLY_FOR = {
    "borrow_head": ("eagle3",),
    "num_layers": ("dflash", "dflash2"),
    "block_size": ("dflash", "dflash2"),
    "selector_rank": ("dflash2",),
    "init_draft": ("dflash", "dflash2"),
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    model: str = setting(DEFAULT_MODEL, "Hugging Face name or folder of the target.", aliases=("model_path",))
    algorithm: str = setting("eagle3", "Draft method.", choices=("eagle3", "dflash", "dflash2"))
    out: str | None = setting(None, "Folder for the draft (required). The same command again resumes from it.")
    minutes: float = setting(10.0, "Time budget over all runs. A quarter is spent generating conversations.")
    prompts: str | None = setting(
        None, 'File of your own user messages, to add to those the target writes: one a line, or JSONL with "prompt".'
    )
    device: str = setting("auto", "auto takes a GPU if there is one.", choices=("auto", "cuda", "cpu"))
    draft_vocab_size: int = setting(
        32000, "How many of the most frequent tokens to train on. An eagle3 draft proposes no others.", minimum=2
    )
    intermediate_size: int | None = setting(
        None, "Intermediate size of the draft's MLP. Default: the target's.", minimum=1
    )
    num_kv_heads: int | None = setting(None, "KV heads of the draft. Default: the target's.", minimum=1)
    borrow_head: bool = setting(False, "eagle3: save no output head, for a smaller file, and use the target's.")
    num_layers: int | None = setting(None, "dflash, dflash2: layers of the draft. Default: 5.", minimum=1)
    block_size: int | None = setting(
        None, "dflash, dflash2: tokens in a block: drafts plus one. Default: 16.", minimum=2
    )
    selector_rank: int | None = setting(
        None, "dflash2: columns of the selector's two tables, which have a row for each token. Default: 256.", minimum=1
    )
    init_draft: str | None = setting(
        None, "dflash, dflash2: start from the weights of this block draft, which train-draft made with the same sizes."
    )
    seed: int = setting(0, "Seed for the conversations, the initial weights and the batches.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.out:
            raise ConfigError("--out is required: the folder to save the draft in")
        if self.prompts == "":
            raise ConfigError("--prompts is empty; give a file, or drop the flag")
        if self.init_draft == "":
            raise ConfigError("--init-draft is empty; give a draft's folder, or drop the flag")
        if not 0 < self.minutes < math.inf:
            raise ConfigError(f"--minutes must be above 0, not {self.minutes}")
        if self.seed >= 2**32:
            raise ConfigError(f"--seed must be below 2**32, not {self.seed}")
        if (self.block_size or 0) > MAX_VERIFY_ROWS:
            raise ConfigError(f"--block-size can be at most {MAX_VERIFY_ROWS}, not {self.block_size}")
        for name, algorithms in _ONLY_FOR.items():
            if getattr(self, name) and self.algorithm not in algorithms:
                raise ConfigError(f"{flag(name)} is for --algorithm {' or '.join(algorithms)} alone")
