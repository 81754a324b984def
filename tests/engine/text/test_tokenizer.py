import shutil

import pytest
import tokenizers
import transformers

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


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_prompt_gets_the_tokens_of_transformers_whatever_limits_its_file_has(
    tiny_model, tmp_path, add_special_tokens
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    assert tokenizer._encodes_in_backend
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    for text in ("", " a", "<|im_start|>user\nHello<|im_end|>\n", "naïve 🙂 \0" * 20):
        assert tokenizer.encode(text, add_special_tokens) == oracle.encode(text, add_special_tokens=add_special_tokens)


def test_a_tokenizer_class_that_encodes_in_its_own_way_is_not_bypassed(tiny_model, monkeypatch):
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

    expected = Tokenizer(tiny_model).encode("HELLO")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", Shouting.from_pretrained)
    assert Tokenizer(tiny_model).encode("hello") == expected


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
