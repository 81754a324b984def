import pytest

from engine.errors import ConfigError
from engine.text import read_prompts

JSON_LINES = '{"prompt": "Café?", "id": 1}\n{"prompt": "a\u2028b"}\n'


@pytest.mark.parametrize(("name", "text"), [("p.jsonl", JSON_LINES), ("p.txt", JSON_LINES), ("p", "Café?\na\u2028b")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n\n"])
def test_prompts_are_the_same_however_the_file_was_saved(tmp_path, name, text, encoding, line_end):
    (tmp_path / name).write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_prompts(tmp_path / name) == ["Café?", "a\u2028b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not JSON"),
        (b'{"text": "a"}', 'line 1: no "prompt" key'),
        (b'[{"prompt": "a"}]', "each line must be one JSON object"),
        (b'{"prompt": 5}', 'line 1: "prompt" must be some text'),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b"a\nCaf\xe9", "line 2: not UTF-8"),
        ("a".encode("utf-16-le"), "NUL"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, content, message):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_prompts(tmp_path / "prompts")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="cannot read the prompt file"):
        read_prompts(tmp_path / "absent")
