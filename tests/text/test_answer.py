import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, GenerationConfig, PreTrainedTokenizerFast

from kvstream_torch._text.answer import Answer, Ends
from kvstream_torch._text.stops import Mark
from tests.hf.tokenizer import byte_tokenizer


def streamed(tokenizer, ids, **settings):
    pieces = []
    answer = Answer(tokenizer, pieces.append, **settings)
    any(map(answer.add, ids))
    answer.end()
    assert "".join(pieces) == answer.text
    return answer.text


def test_any_bytes_stream_as_they_decode():
    tokenizer, rng = byte_tokenizer(), random.Random(0)
    for _ in range(200):
        ids = [rng.randrange(257) for _ in range(20)]
        assert streamed(tokenizer, ids) == tokenizer.decode(ids, skip_special_tokens=True)


def test_the_text_ends_before_the_first_stop_string_to_complete():
    tokenizer, rng = byte_tokenizer(), random.Random(0)
    for _ in range(200):
        text, *stops = ("".join(rng.choices("aé😀", k=size)) for size in (12, 3, 4))
        heads = (text[:end] for end in range(13))
        cuts = (head[: head.find(stop)] for head in heads for stop in stops[::-1] if stop in head)
        assert streamed(tokenizer, tokenizer.encode(text), ends=Ends(strings=stops)) == next(
            cuts, text
        )


def test_a_sentencepiece_space_is_kept_within_a_text_and_dropped_at_its_start():
    words = ["<s>", "▁one", "▁two", "<0xC3>", "<0xA9>"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<s>"))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    assert streamed(tokenizer, [1, 0, 2, 3, 4, 3, 4, 1]) == "one twoéé one"
    assert streamed(tokenizer, [2], follows=[1, 0]) == " two"
    assert streamed(tokenizer, [3, 4, 2], follows=[1, 3, 4]) == "é two"
    assert streamed(tokenizer, [2], follows=[1, 3]) == " two"  # after half a character
    assert streamed(tokenizer, [3, 4, 3, 2, 1]) == "é\ufffd\ufffd two one"


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer()
    assert streamed(tokenizer, tokenizer.encode("né 😀 .")) == "né 😀 ."


@pytest.fixture(scope="module")
def marked():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>", "extra_special_tokens": ["<a>", "<call>"]})
    return tokenizer


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({}, "xy.z"),
        ({"eos_token_id": 0}, "xy."),
        ({"eos_token_id": [258, 0]}, "x"),
        ({"stop_strings": "."}, "xy"),
        ({"stop_strings": ["<a>"]}, "x"),
        ({"stop_strings": ["x<a>y"]}, ""),
        ({"stop_strings": ["<a>z", "a"]}, "x"),
        ({"stop_strings": ["<a>z"]}, "xy.z"),
        ({"stop_strings": [".z"]}, "xy"),
    ],
)
def test_it_ends_wherever_the_checkpoint_says(marked, config, text):
    ends = Ends.of(marked, GenerationConfig(**config))
    assert streamed(marked, marked.encode("x<a>y.<pad>z</s>more"), ends=ends) == text


def test_a_mark_comes_alone_and_no_part_of_it_is_a_stop(marked):
    pieces = []
    answer = Answer(marked, pieces.append, Ends(strings=("call", "x!")), marks={259: "<call>"})
    assert any(map(answer.add, marked.encode("x<call><a>a call")))
    assert [(piece, isinstance(piece, Mark)) for piece in pieces] == [
        ("x", False),
        ("<call>", True),
        ("a", False),
        (" ", False),
    ]
