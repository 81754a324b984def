import pytest

from engine import EngineConfig
from engine.errors import ConfigError
from engine.text.settings import check_chat_settings
from tests.engine.support import greedy, make_llm

SOURCE = "{% for m in messages %}\n{% generation %}{{ m.content }}{% endgeneration %}\n{% endfor %}!"


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_template_file_gives_the_same_prompt_however_it_was_saved(tiny_model, tmp_path, encoding, line_end):
    path = tmp_path / "chat.jinja"
    path.write_text(SOURCE + "\n", encoding=encoding, newline=line_end)
    llm = make_llm(tiny_model, chat_template=str(path))
    chat, plain = llm.generate([[{"role": "user", "content": "Hi"}], "Hi!"], greedy(4))
    assert (chat.prompt_tokens, chat.token_ids) == (3, plain.token_ids)


def test_checked_settings_hold_the_templates_text_so_that_other_nodes_need_no_file(tmp_path):
    (tmp_path / "chat.jinja").write_text(SOURCE)
    config = check_chat_settings(EngineConfig(chat_template=str(tmp_path / "chat.jinja")))
    assert config.chat_template == SOURCE
    assert check_chat_settings(config) == config


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"tool_call_parser": "pythonic"}, "--tool-call-parser 'pythonic' is not a format.*hermes"),
        ({"reasoning_parser": "granite"}, "--reasoning-parser 'granite' is not a format.*qwen3"),
        ({"chat_template": "chatml"}, "'chatml' is not a file.*no built-in templates"),
        ({"chat_template": "a" * 5000}, "is not a file"),
        ({"chat_template": "\n{% for m in messages %}"}, "not valid Jinja: line 2"),
    ],
)
def test_a_bad_setting_is_refused_by_name(fields, error):
    with pytest.raises(ConfigError, match=error):
        check_chat_settings(EngineConfig(**fields))
