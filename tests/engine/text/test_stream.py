import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from engine.checkpoints.hub import resolve
from engine.config import DEFAULT_MODEL
from engine.text import TextStream, Tokenizer

TEXTS = st.text("ab é語😀\n", max_size=30)


@pytest.fixture(scope="module")
def real():
    return Tokenizer(resolve(DEFAULT_MODEL, weights=False))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """In the manner of Mistral's: spaces belong to the next word, and rare characters fall back to bytes."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    return Tokenizer(folder)


def run(tokenizer, tokens, size, stop=(), reason="length"):
    stream = TextStream(tokenizer, tokenizer.encode("a"), stop)
    starts = range(0, max(1, len(tokens)), size)
    pieces = [stream.push(tokens[start : start + size], reason if start == starts[-1] else None) for start in starts]
    assert "".join(pieces) == stream.text
    return stream


@given(tokens=st.lists(st.integers(0, 400) | st.integers(0, 49_200), max_size=30), size=st.integers(1, 6))
def test_any_tokens_stream_to_what_they_decode_to(real, tokens, size):
    assert run(real, tokens, size).text == real.decode(tokens)


@given(text=TEXTS, size=st.integers(1, 6))
def test_sentencepiece_keeps_the_space_after_the_prompt_and_joins_bytes(sentencepiece, text, size):
    tokens = sentencepiece.encode("b" + text)
    assert run(sentencepiece, tokens, size).text == " b" + text


@given(text=TEXTS, stop=st.lists(st.text("ab é😀", min_size=1, max_size=4), min_size=1, max_size=3))
def test_the_cut_is_at_the_first_token_that_completes_a_stop_however_tokens_are_grouped(real, text, stop):
    tokens = real.encode(text)
    expected = (text, tokens, "length")
    for count in range(1, len(tokens) + 1):
        seen = real.decode(tokens[:count])
        if starts := [seen.index(each) for each in stop if each in seen]:
            expected = (seen[: min(starts)], tokens[:count], "stop")
            break
    for size in (1, 2, 5, 100):
        stream = run(real, tokens, size, stop)
        assert (stream.text, stream.tokens, stream.finish_reason) == expected


def test_only_what_may_begin_a_stop_string_is_held_back(real):
    stream = TextStream(real, [1], ["END."])
    assert [stream.push(real.encode(text), None) for text in ("The E", "ND", " is E", "ND. No", "more")] == [
        *("The ", "", "END is ", "", "")
    ]
    assert stream.matched_stop == "END."


def test_a_stop_token_is_counted_but_not_shown(real):
    tokens = real.encode("one two three")
    stream = run(real, tokens, 2, stop=["two!"], reason="stop")
    assert (stream.text, stream.tokens, stream.matched_stop) == ("one two", tokens, None)


def test_output_may_complete_a_character_that_the_prompt_began(sentencepiece):
    tokens = sentencepiece.encode("a😀")
    assert TextStream(sentencepiece, tokens[:-1], ()).push(tokens[-1:], None) == "😀"


@pytest.mark.parametrize("stop", [(), ["never"]])
@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("begun", "output", "text"),
    [
        (b"\xf0\x9f", b"ab", "ab"),
        (b"\xf0\x9f", "é".encode(), "é"),
        (b"\xf0\x9f", b"", ""),
        (b"\xe0", b"\x80a", "\ufffda"),
        (b"\xf0", b"\x9f\x98\x80a", "😀a"),
    ],
)
def test_the_prompts_last_bytes_are_dropped_unless_the_output_completes_them(
    sentencepiece, begun, output, text, size, stop
):
    prompt, tokens = (sentencepiece.hf.convert_tokens_to_ids([f"<0x{b:02X}>" for b in x]) for x in (begun, output))
    stream = TextStream(sentencepiece, prompt, stop)
    for start in range(0, len(tokens), size):
        stream.push(tokens[start : start + size])
    stream.push([], "length")
    assert stream.text == text


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(("min_tokens", "text"), [(1, "a"), (2, "a. b"), (4, "a. b. c"), (6, "a. b. c.")])
def test_a_stop_string_counts_only_after_min_tokens(real, size, min_tokens, text):
    tokens = real.encode("a. b. c.")
    stream = TextStream(real, [1], ["."], min_tokens=min_tokens)
    for start in range(0, len(tokens), size):
        stream.push(tokens[start : start + size], "length" if start + size >= len(tokens) else None)
    assert (stream.text, stream.finish_reason) == (text, "length" if min_tokens == 6 else "stop")


def push_all(tokenizer, text, size, stop=(), reason="length", **options):
    tokens = tokenizer.encode(text)
    stream = TextStream(tokenizer, [1], stop, **options)
    for start in range(0, len(tokens), size):
        stream.push(tokens[start : start + size], reason if start + size >= len(tokens) else None)
    return stream


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(
    ("stop", "options", "text"),
    [
        ("<|im_start|>", {}, "one\n"),
        ("\n<|im_start|>user", {}, "one"),
        ("<|im_start|>assistant", {}, "one\nuser two"),
        ("im_start", {}, "one\nuser two"),
        ("\nuser", {}, "one"),
        ("<|im_start|>", {"include_stop": True}, "one\n<|im_start|>"),
        (" tw", {"include_stop": True}, "one\nuser tw"),
        ("start", {"skip_special_tokens": False}, "one\n<|im_"),
        (" two", {"skip_special_tokens": False}, "one\n<|im_start|>user"),
    ],
)
def test_a_stop_string_may_name_a_special_token(real, size, stop, options, text):
    stream = push_all(real, "one\n<|im_start|>user two", size, [stop], **options)
    assert stream.text == text
    assert stream.matched_stop == (None if text.endswith("two") else stop)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("text", "stop", "options", "expected", "stopped"),
    [
        ("one two", [], {"include_stop": True}, "one two", True),
        ("one<|im_end|>", [], {"include_stop": True}, "one", True),
        ("one<|im_end|>", [], {"skip_special_tokens": False}, "one", True),
        ("one<|im_end|>", [], {"include_stop": True, "skip_special_tokens": False}, "one<|im_end|>", True),
        ("one.<|im_end|>", ["<|im_end|>"], {}, "one.", True),
        ("one.<|im_end|>", [".<|im_end|>"], {}, "one", False),
    ],
)
def test_the_stop_token_is_kept_on_request_and_may_end_a_stop_string(
    real, size, text, stop, options, expected, stopped
):
    stream = push_all(real, text, size, stop, "stop", **options)
    assert (stream.text, stream.stopped) == (expected, stopped)


def test_spaces_that_a_decoder_puts_before_special_tokens_can_be_dropped(tmp_path):
    backend = Backend(models.WordLevel({"<s>": 0, "a": 1}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(tmp_path)
    texts = [
        push_all(Tokenizer(tmp_path), "<s><s>", 1, skip_special_tokens=False, spaces_between_special_tokens=each).text
        for each in (True, False)
    ]
    assert texts == [" <s> <s>", "<s><s>"]
