"""The part of a shard's start that needs no weights and no CUDA context, so that a standby can do it ahead of time."""

import contextlib
from typing import NamedTuple

from engine.checkpoints.eos import read_eos_tokens
from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.preflight import preflight
from engine.sampling.grammar import Compiler


class Prepared(NamedTuple):
    config: EngineConfig
    eos_tokens: tuple[int, ...]
    compiler: Compiler


def prepare(config: EngineConfig) -> Prepared:
    """Check the checkpoints, and make the grammar compiler with its tokenizer loaded.

    The first call takes seconds, most of them in the imports that transformers puts off until they are needed.
    """
    target = preflight(config).target
    vocab_size = target.spec.vocab_size
    listed = read_eos_tokens(target.folder, config.hf_overrides)
    eos_tokens = tuple(token for token in listed if 0 <= token < vocab_size)
    compiler = Compiler(target.folder, vocab_size, eos_tokens)
    with contextlib.suppress(ConfigError):  # the first request with a grammar gets this error
        compiler.load_tokenizer()  # loading it only then would stall every stream
    return Prepared(config, eos_tokens, compiler)
