import base64
import json
import shutil

import pytest
from llguidance import LLMatcher

from engine import SamplingParams
from engine.checkpoints.eos import read_eos_tokens
from engine.text import Tokenizer
from tests.engine.support import make_llm, refusal
from tests.tiny import save_tiny_model

# Each merge from "oW" on spans a place where Kimi's pattern cuts the text, though the last not where others do.
MERGES = [b"he", b"ll", b"hell", b"hello", b"12", b"oW", b"34", b"o\xe4", b"o'"]
RANKS = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + MERGES)}
FIRST = len(RANKS)
CONFIG = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "added_tokens_decoder": {
        str(FIRST): {"content": "[BOS]", "special": True},
        str(FIRST + 1): {"content": "[EOS]", "special": True},
        str(FIRST + 4): {"content": "<|im_user|>", "special": True},
        str(FIRST + 11): {"content": "<|tool_call_begin|>", "special": False},
    },
}


@pytest.fixture
def folder(tmp_path):
    lines = [base64.b64encode(token) + b" %d\n" % rank for token, rank in RANKS.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}<|im_user|>{{ messages[0].content }}")
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('the code of the checkpoint was run')")
    return tmp_path


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("helloWo", [b"hello", b"W", b"o"]),
        ("1234", [b"12", b"3", b"4"]),
        ("o中", [b"o", b"\xe4", b"\xb8", b"\xad"]),
        ("o's", [b"o'", b"s"]),
    ],
)
def test_text_is_cut_by_kimis_pattern_and_gets_no_opening_token(folder, text, pieces):
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode(text) == [RANKS[piece] for piece in pieces]
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_added_tokens_keep_their_ids_across_the_unnamed_ones(folder):
    tokenizer = Tokenizer(folder)
    tokens = tokenizer.encode_chat([{"role": "user", "content": "hello<|tool_call_begin|>"}])
    assert tokens == [FIRST, FIRST + 4, RANKS[b"hello"], FIRST + 11]
    assert tokenizer.decode([*tokens, FIRST + 255]) == "hello<|tool_call_begin|>"
    assert read_eos_tokens(folder) == (FIRST + 1,)


@pytest.mark.parametrize("keeps_ranks", [True, False])
def test_a_converted_copy_loads_beside_kimi_k2s_config(folder, keeps_ranks):
    original = Tokenizer(folder)
    original.hf.backend_tokenizer.save(str(folder / "tokenizer.json"))
    yarn = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "rope_scaling": yarn, "rope_theta": 5e4}))
    if not keeps_ranks:
        (folder / "tiktoken.model").unlink()
    messages = [{"role": "user", "content": "helloWo 1234<|tool_call_begin|>"}]
    assert Tokenizer(folder).encode_chat(messages) == original.encode_chat(messages)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer_config.json", json.dumps(CONFIG | {"auto_map": None}), "is not Kimi's"),
        ("tokenizer_config.json", json.dumps(CONFIG | {"added_tokens_decoder": {"7": {"content": "x"}}}), "overlap"),
        ("tiktoken.model", "not ranks at all", "cannot load the tokenizer"),
    ],
    ids=["another family", "overlapping ids", "damaged"],
)
def test_files_that_are_not_kimis_are_refused(folder, name, content, words):
    (folder / name).write_text(content)
    with refusal(words):
        Tokenizer(folder)


def test_a_grammar_works_with_it(folder):
    model = save_tiny_model(folder / "model", vocab_size=FIRST + 256, eos_token_id=None, num_hidden_layers=1)
    (model / "tokenizer.json").unlink()
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(folder / name, model)
    params = SamplingParams(max_tokens=20, seed=0, grammar=LLMatcher.grammar_from_regex("hello 中"))
    (completion,) = make_llm(model).generate("he", params)
    assert (completion.text, completion.finish_reason) == ("hello 中", "stop")
