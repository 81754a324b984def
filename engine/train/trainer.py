"""`outrider train-draft`: write conversations, train on them, save the draft and measure it."""

import gc
import hashlib
import json
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.config import Default, EngineConfig
from engine.errors import ConfigError
from engine.layers.context import BuildContext, BuildOptions
from engine.llm import LLM
from engine.models import TargetSource, find_target
from engine.models.decoder import Decoder
from engine.sampling_params import SamplingParams
from engine.shard.device import pick_device
from engine.text import read_prompts
from engine.train.config import TrainConfig
from engine.train.conversations import Conversation
from engine.train.corpus import Corpus
from engine.train.dflash import DFlashStudent
from engine.train.dflash2 import DFlash2Student
from engine.train.eagle3 import Eagle3Student
from engine.train.fit import Fit
from engine.train.initial import read_initial_weights
from engine.train.shape import ModelShape
from engine.train.store import Store
from engine.train.student import Student
from engine.train.teacher import most_frequent_tokens

STUDENTS: dict[str, Callable[[ModelShape, TrainConfig], Student]] = {
    "eagle3": Eagle3Student,
    "dflash": DFlashStudent,
    "dflash2": DFlash2Student,
}
_WRITING_SHARE = 0.25
_MAX_CONTEXT_LENGTH = 2048
_MAX_RUNNING_REQUESTS = {"cuda": 768, "cpu": 8}
_TEST_TOKENS = {"cuda": 256, "cpu": 64}
_MIN_USEFUL_TOKENS_PER_ROUND = 1.3  # below this, drafting tends to cost as much as it saves


def train_draft(config: TrainConfig) -> float:
    """Return the draft's tokens per round on held-out prompts."""
    prompts = read_prompts(config.prompts) if config.prompts else []
    device = pick_device(config.device)
    source = find_target(EngineConfig(model=config.model))
    if source.spec.latent_attention:
        raise ConfigError(
            f"drafts cannot be trained for a model with latent attention such as {config.model}; "
            "serve it with mtp, ngram or a published draft"
        )
    torch.manual_seed(config.seed)
    shape = ModelShape.of(source.spec)
    student = STUDENTS[config.algorithm](shape, config)
    store = Store(config, shape, hashlib.sha256(json.dumps(prompts).encode()).hexdigest() if prompts else None)
    # Training runs in bfloat16 on a GPU whatever the checkpoint's type, since float16 would need loss scaling.
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    engine = EngineConfig(
        model=config.model,
        device=device.type,
        dtype=dtype,
        context_length=min(source.spec.max_positions, _MAX_CONTEXT_LENGTH),
        # As a default it is lowered if memory is short, which it is when each request has a recurrent state.
        max_running_requests=Default(_MAX_RUNNING_REQUESTS[device.type]),
        speculative_adaptive=False,
    )

    with store.claim(), _explaining_stops(store):
        initial = None
        if config.init_draft and isinstance(student, DFlashStudent) and not store.has("state"):
            initial = read_initial_weights(config.init_draft, student)
        corpus = Corpus.load(store)
        budget = 60 * config.minutes
        # Once training has begun the corpus is closed, so that held-out prompts stay held out.
        if not corpus.conversations or not (store.has("state") or corpus.is_complete(budget * _WRITING_SHARE)):
            corpus.write(LLM(engine, speculative_algorithm="none"), prompts, budget * _WRITING_SHARE, store)
            _release_memory()
        training, held_out = corpus.split()
        # On a slow machine the minimum of conversations can overrun its share. Training still gets half of the budget.
        seconds = max(budget - corpus.seconds, budget / 2)
        steps = _train(student, initial, source, store, training, seconds, getattr(torch, dtype), device)
        del student, initial
        _release_memory()
        return _measure(engine, store, steps, training, held_out)


@contextmanager
def _explaining_stops(store: Store) -> Iterator[None]:
    """SIGTERM, which is how a cluster ends a job, saves the run as Ctrl-C does."""
    takes_signals = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if takes_signals else None
    try:
        yield
    except KeyboardInterrupt:
        if store.has("conversations"):
            print(f"Stopped. The same command resumes from {store.folder}.", file=sys.stderr)
        raise
    except torch.OutOfMemoryError:
        raise ConfigError(
            "too little GPU memory to train; free the GPU and resume, or use a new --out with a smaller "
            "--draft-vocab-size, --intermediate-size or --num-layers"
        ) from None
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def _measure(
    engine: EngineConfig, store: Store, steps: int, training: list[Conversation], held_out: list[Conversation]
) -> float:
    """Serve the saved draft, measure its tokens per round, and write its model card."""
    llm = LLM(engine, speculative_draft_model_path=str(store.folder), max_running_requests=Default(len(held_out)))
    params = SamplingParams(temperature=0, max_tokens=_TEST_TOKENS[engine.device])
    completions = llm.generate([each.prompt for each in held_out], params)
    num_accepted = sum(completion.accepted_drafts for completion in completions)
    num_rounds = sum(completion.rounds for completion in completions)
    tokens_per_round = 1 + num_accepted / max(num_rounds, 1)
    facts = [
        f"Trained for {steps:,} steps on {len(training):,} conversations ({sum(len(c.tokens) for c in training):,} "
        f"tokens) whose replies the target wrote. Device: {llm.shard.report.device}.",
        f"{tokens_per_round:.2f} tokens a round at draft length {llm.shard.report.draft_length}, greedy, "
        f"on {len(held_out)} held-out prompts.",
    ]
    store.save_card(facts)
    serve = ["outrider", "serve", "--model", engine.model, "--speculative-draft-model-path", str(store.folder)]
    print(*facts, f"Serve it with: {shlex.join(serve)}", sep="\n")
    if tokens_per_round < _MIN_USEFUL_TOKENS_PER_ROUND:
        where = ", on a GPU if you can" if engine.device == "cpu" else ""
        print(f"This draft is too weak to save time. Train it for more --minutes{where}.")
    return tokens_per_round


def _train(
    student: Student,
    initial: dict[str, Tensor] | None,
    source: TargetSource,
    store: Store,
    conversations: list[Conversation],
    seconds: float,
    dtype: torch.dtype,
    device: torch.device,
) -> int:
    """Train and save the draft. Returns the steps taken over all runs."""
    spec = source.spec
    saved = store.load("state")
    options = BuildOptions(device=device, dtype=dtype, kv_dtype=dtype, max_positions=_MAX_CONTEXT_LENGTH)
    with Weights(source.folder, dtype, device, spec.quantization).exactly() as weights:
        target = Decoder(spec, BuildContext(weights, options), student.aux_layers)
    vocabulary = (
        saved["vocabulary"]
        if saved
        else most_frequent_tokens(conversations, spec.vocab_size, store.config.draft_vocab_size)
    )
    student.to(device).norm.weight.data.copy_(target.lm_head.norm.weight)
    if initial and isinstance(student, DFlashStudent):
        student.start_from(initial, target.lm_head.weight)

    fit = Fit(student, target, vocabulary, saved)
    fit.run(conversations, seconds, store)
    store.save_draft(student.export(target.lm_head.weight, fit.head.vocabulary))
    return fit.steps


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
