import random

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from kvstream_torch._text.answer import Answer
from tests.hf.tokenizer import byte_tokenizer


def streamed(tokenizer, ids, **settings):
    pieces = []
    answer = Answer(tokenizer, pieces.append, **settings)
    for token in (0, *ids):  # the first call has the prompt
        answer.put(torch.tensor([token]))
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
        assert streamed(tokenizer, tokenizer.encode(text), stops=stops) == next(cuts, text)


def test_a_sentencepiece_space_is_kept_within_a_text_and_dropped_at_its_start():
    words = ["<s>", "▁one", "▁two", "<0xC3>", "<0xA9>"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<s>"))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    assert streamed(tokenizer, [1, 0, 2, 3, 4, 3, 4, 1]) == "one twoéé one"
    assert streamed(tokenizer, [2], follows=[1, 0]) == " two"
    assert streamed(tokenizer, [3, 4, 2], follows=[1, 3, 4]) == "é two"
