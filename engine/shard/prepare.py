"""The part of a shard's start that needs no weights and no CUDA context, so that a standby can do it ahead of time."""

from engine.checkpoints.eos import read_eos_tokens
from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.preflight import preflight
from engine.sampling.grammar import Compiler


def prepare(config: EngineConfig) -> Compiler | None:
    """Check the checkpoints, and make the grammar compiler with its tokenizer loaded.

    The first call takes seconds, most of them in the imports that transformers puts off until they are needed.

    Returns `None` if the files cannot be read now. A trainer may be rewriting them, and the start that follows may
    load another checkpoint, so it is left to that start to report a fault.
    """
    try:
        target = preflight(config).target
        vocab_size = target.spec.vocab_size
        listed = read_eos_tokens(target.folder, config.hf_overrides)
        eos_tokens = tuple(token for token in listed if 0 <= token < vocab_size)
        compiler = Compiler(target.folder, vocab_size, eos_tokens)
        compiler.load_tokenizer()
    except (ConfigError, OSError):
        return None
    return compiler
