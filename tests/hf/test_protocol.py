"""The rest of transformers' Cache protocol, and masks, each beside a DynamicCache."""

import copy

import pytest
import torch

from kvstream_torch import StreamingCache
from tests.helpers import relative_error, same_bits
from tests.hf.models import (
    EXACT,
    both,
    build,
    gemma3,
    generated_logits,
    logits,
    prompt,
    stock,
    tiny,
)

CLOSE = 0.004


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_cache_filled_by_hand(family):
    model, ids = (
        build(family, **({"sliding_window": 999} if "gemma" in family else {})),
        prompt(320),
    )
    logits(model, source := stock(model), ids[:, :300], 300)
    cache = StreamingCache(model, **EXACT)
    for part in (slice(0, 200), slice(200, 300)):
        for index, (k, v, _) in enumerate(source):
            keys, values = cache.update(k[:, :, part], v[:, :, part], index)
            assert relative_error(keys, k[:, :, : part.stop]) < 0.001
            assert relative_error(values, v[:, :, : part.stop]) < 0.001
    assert cache.get_seq_length() == 300
    assert cache.tokens is None
    assert relative_error(*(logits(model, c, ids[:, 300:], 10) for c in (cache, source))) < CLOSE


def cut(layer):
    layer.keys, layer.values = layer.keys[:, :, 50:], layer.values[:, :, 50:]


def halve(layer):
    layer.values[:, :, 100:200] *= 0.5


def drop(layer):
    layer.keys, layer.values, layer.is_initialized = None, None, False


@pytest.mark.parametrize("edit", [cut, halve, drop])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_keys_and_values_can_be_edited(edit, mode):
    model, ids = tiny(), prompt(310)

    def edited(cache):
        logits(model, cache, ids[:, :300], 300)
        for layer in cache.layers:
            edit(layer)
        return logits(model, copy.deepcopy(cache), ids[:, 300:], 5)

    with mode():
        assert relative_error(*both(model, edited)) < CLOSE


def test_reading_keys_changes_nothing_and_editing_them_forgets_the_tokens():
    model, ids = tiny(), prompt(301)
    read, unread = StreamingCache(model), StreamingCache(model)
    for cache in (read, unread):
        logits(model, cache, ids[:, :300], 300)
    assert [k.shape[2] for k, _, _ in read] == [300, 300]
    assert same_bits(*(logits(model, cache, ids[:, 300:]) for cache in (read, unread)))
    assert torch.equal(read.tokens, ids)
    read.layers[0].keys = read.layers[0].keys[:, :, :9]
    with pytest.raises(ValueError, match="set both"):
        logits(model, read, ids[:, :1])
    read.layers[0].keys = unread.layers[0].keys
    assert read.tokens is None


def test_layers_that_were_filled_unequally_are_refused():
    cache = StreamingCache(tiny())
    cache.update(torch.randn(1, 2, 5, 32), torch.randn(1, 2, 5, 32), 0)
    with pytest.raises(RuntimeError, match="only some were filled by hand"):
        logits(tiny(), cache, prompt(1))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_rows_can_be_repeated_and_selected(family):
    model, ids, more = tiny(family), prompt(200, batch=2), prompt(3, batch=3)

    def picked(cache):
        logits(model, cache, ids, 200)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([-1, 0, 2]))
        if isinstance(cache, StreamingCache):
            assert torch.equal(cache.tokens, ids[[1, 0, 1]])
        return logits(model, cache, more)

    assert relative_error(*both(model, picked)) < CLOSE


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"prefill_chunk_size": 99}), ("gpt_oss", {}), ("gemma2", {})],
)
def test_generating_from_a_right_padded_batch(family, options):
    model, ids = tiny(family), prompt(100, batch=2)
    ids[0, 85:] = 0
    ours, theirs = both(model, lambda cache: generated_logits(model, cache, ids, **options))
    assert relative_error(ours[0], theirs[0]) < CLOSE
    assert relative_error(ours, theirs) < CLOSE


def test_scoring_a_right_padded_batch_with_the_base_model():
    model, ids = tiny(), prompt(100, batch=2)
    ids[0, 60:] = 0
    call = {"input_ids": ids, "attention_mask": ids != 0}
    for run in (model.model, model.model.forward):
        cache = StreamingCache(model, **EXACT)
        hidden = run(**call, past_key_values=cache).last_hidden_state
        assert relative_error(hidden[ids != 0], run(**call).last_hidden_state[ids != 0]) < CLOSE
        assert torch.equal(cache.tokens, ids)


def test_an_image_whose_tokens_see_each_other():
    model, ids = gemma3(), prompt(260, batch=2) % 80 + 2
    ids[0, :7], ids[:, 210:226] = 0, 90
    marks = (ids == 90).long()
    image = {"pixel_values": torch.randn(2, 3, 32, 32), "token_type_ids": marks}

    def answer(cache):  # the image comes after cached text
        model(ids[:, :200], attention_mask=ids[:, :200] != 0, past_key_values=cache)
        given = image | {"token_type_ids": marks[:, 200:], "attention_mask": ids != 0}
        return model(ids[:, 200:], past_key_values=cache, **given).logits

    assert relative_error(*both(model, answer)) < CLOSE
    ours, theirs = both(model, lambda cache: generated_logits(model, cache, ids, **image))
    assert relative_error(ours, theirs) < CLOSE


def test_streams_show_one_cache_and_may_still_change_one_by_one():
    model, ids = tiny(), prompt(402, batch=2)
    ids[0, :7] = 0
    whole, apart = (StreamingCache(model, budget=256, resident=256) for _ in range(2))
    for cache in (whole, apart):
        model(ids[:, :400], attention_mask=ids[:, :400] != 0, past_key_values=cache)
    whole.crop(-3)
    whole.reorder_cache(torch.tensor([1, 0]))
    for stream in apart.streams.values():
        stream.truncate(397)
        stream.reorder([1, 0])
    assert [len(cache.contents.rows) for cache in (whole, apart)] == [1, 2]
    step = {"input_ids": ids[:, 400:], "attention_mask": ids.flip(0)[:, :399] != 0}
    assert same_bits(*(model(**step, past_key_values=cache).logits for cache in (whole, apart)))
    assert len(apart.contents.rows) == 1 and apart.stats() == whole.stats()
