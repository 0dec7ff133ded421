import copy

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache
from tests.helpers import SPARSE, needs_gpu, relative_error, same_bits
from tests.hf.models import EXACT, FAMILIES, build, generate, logits, prompt, tiny

CALLS = [200, 1, 120, 7, 1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_the_models_own_eager_attention(family):
    model, ids = build(family, attention="eager"), prompt(sum(CALLS))
    expected = model(ids, use_cache=False).logits
    cache = StreamingCache(model, **EXACT)
    actual = logits(model, cache, ids, CALLS)
    assert relative_error(actual, expected) < 0.004
    assert relative_error(actual[:, -9:], expected[:, -9:]) < 0.004
    assert cache.stats().lookups

    ordinary = transformers.DynamicCache(config=model.config)
    assert relative_error(logits(model, ordinary, ids, CALLS), expected) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_pool_and_policy_change_no_bit(family):
    model, ids = tiny(family), prompt(520)
    ample = StreamingCache(model, budget=256)
    small = StreamingCache(model, budget=256, resident=96, evict="lrfu")
    assert same_bits(
        *(logits(model, cache, ids, [500, 1, 1, 15, 1, 1, 1]) for cache in (ample, small))
    )
    assert small.stats().misses > ample.stats().misses > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_left_padded_row_gives_what_it_gives_alone(family):
    model, ids = tiny(family), prompt(480, batch=2)
    ids[1, :77] = 0
    options = {"tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    both = generate(model, StreamingCache(model, **SPARSE, format="fp16"), ids, **options)
    alone = generate(model, StreamingCache(model, **SPARSE, format="fp16"), ids[1:, 77:], **options)
    assert relative_error(torch.stack(both.logits)[:, 1], torch.cat(alone.logits)) < 0.002


@pytest.mark.parametrize("family", FAMILIES)
def test_copies_saves_and_resets_continue_with_the_same_bits(family, tmp_path):
    model, ids = tiny(family), prompt(470)
    cache = StreamingCache(model, **SPARSE, evict="forecast", format="q4")
    head = logits(model, cache, ids[:, :460], [455, 5])
    cache.save(tmp_path / "cache")
    loaded = StreamingCache.load(tmp_path / "cache", model, resident=32, evict="lrfu")
    copied = copy.deepcopy(cache)
    expected = logits(model, cache, ids[:, 460:])
    assert same_bits(logits(model, loaded, ids[:, 460:]), expected)
    assert same_bits(logits(model, copied, ids[:, 460:]), expected)
    cache.reset()
    assert same_bits(logits(model, cache, ids[:, :460], [455, 5]), head)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text", "qwen4_text"])
def test_beam_search_matches_an_ordinary_cache(family):
    model, ids = tiny(family), prompt(200, batch=2)
    ids[0, :9] = 0
    options = {"num_beams": 3, "num_return_sequences": 2}
    expected = generate(model, None, ids, **options)
    assert torch.equal(generate(model, StreamingCache(model, **EXACT), ids, **options), expected)


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text"])
def test_a_models_own_indexer_replaces_the_sketch(family):
    model = tiny(family)
    cache = StreamingCache(model)
    generate(model, cache, prompt(400), tokens=2)
    assert list(cache.streams) == [1, 3]
    assert all(not stream._layer.store.layout.sketch for stream in cache.streams.values())


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bloom", {"head_dim": ...}, "ALiBi"),
        ("falcon", {"head_dim": ..., "alibi": True}, "ALiBi"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
    ],
)
def test_a_model_that_would_be_answered_wrongly_is_refused_by_name(family, changes, reason):
    model = build(family, attention="eager", **changes)
    with pytest.raises(ValueError, match=f"{family}.*{reason}"):
        generate(model, StreamingCache(model), prompt(20))


def test_an_encoder_decoder_is_refused():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1, num_heads=1)
    with pytest.raises(ValueError, match=r"t5.*encoder-decoder"):
        StreamingCache(transformers.T5ForConditionalGeneration(config))


def test_a_model_with_no_layer_to_stream_says_so():
    model, ids = build("mistral", sliding_window=16), prompt(40)
    with pytest.warns(UserWarning, match="no layer of mistral"):
        cache = StreamingCache(model)
    assert torch.equal(generate(model, cache, ids), generate(model, None, ids))


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma4_text"])
def test_a_model_on_the_gpu(family, tmp_path):
    model, ids = build(family, attention="eager").cuda(), prompt(sum(CALLS)).cuda()
    expected, cache = model(ids, use_cache=False).logits, StreamingCache(model, **EXACT)
    assert relative_error(logits(model, cache, ids, CALLS), expected) < 0.004
    cache.save(tmp_path / "cache")
    loaded = StreamingCache.load(tmp_path / "cache", model)
    assert same_bits(*(logits(model, each, ids[:, :8]) for each in (cache, loaded)))
