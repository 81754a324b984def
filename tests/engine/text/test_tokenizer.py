import shutil

import pytest

from engine.errors import ConfigError, RequestError
from engine.text import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_chat_ends_with_the_opening_of_the_reply(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    assert tokenizer.encode_chat(HELLO) == tokenizer.encode(
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('roles must alternate') }}", "roles must alternate")],
)
def test_a_missing_or_failing_template_is_the_requests_error(tiny_model, template, message):
    tokenizer = Tokenizer(tiny_model)
    tokenizer.hf.chat_template = template
    with pytest.raises(RequestError, match=message):
        tokenizer.encode_chat(HELLO)


def test_lone_surrogates_are_refused(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    with pytest.raises(RequestError, match="D800"):
        tokenizer.encode("a\ud800")
    with pytest.raises(RequestError, match="D800"):
        tokenizer.encode_chat([{"role": "user", "content": "\ud800"}])


def test_a_missing_or_broken_tokenizer_is_refused(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ConfigError, match="cannot load the tokenizer"):
        Tokenizer(tmp_path)
