"""What a cache knows of its tokens and their positions."""

import copy

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from kvstream_torch._hf import generation
from kvstream_torch._hf.feeding import feed
from kvstream_torch._hf.rotary import regime
from kvstream_torch._stream import prefill
from tests.helpers import SPARSE, relative_error
from tests.hf.models import EXACT, build, generate, generated_logits, logits, prompt, qwen_vl, tiny

CLOSE = 0.004
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "short_factor": [1.0] * 16,
    "long_factor": [1.0 + 2 * i for i in range(16)],
}


def switching(family):
    """Each changes its rotation past 128 tokens."""
    if family == "dynamic":
        rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
        return build("llama", rope_parameters=rope, max_position_embeddings=128)
    own = {} if family == "llama" else {"original_max_position_embeddings": 128}
    rope = LONGROPE | ({"short_mscale": 1.0, "long_mscale": 1.3} if family == "phimoe" else {})
    own |= {"num_local_experts": 2} if family == "phimoe" else {}
    return build(family, rope_parameters=rope, hidden_size=128, **own)


def exact(model):
    return StreamingCache(model, **EXACT)


def test_tokens_follow_every_change(tmp_path):
    model, cache = tiny(), exact(tiny())
    assert cache.tokens.numel() == 0
    out = generate(model, cache, prompt(1100, batch=2), tokens=3)
    assert torch.equal(cache.tokens, out[:, :-1])
    cache.crop(-50)
    cache.reorder_cache(torch.tensor([1, 1]))
    kept = out[[1, 1], :-51]
    cache.save(tmp_path / "cache")
    for each in (cache, copy.deepcopy(cache), StreamingCache.load(tmp_path / "cache", model)):
        assert torch.equal(each.tokens, kept)
    model(inputs_embeds=torch.randn(2, 4, 64), past_key_values=cache)
    assert cache.tokens is None
    cache.crop(-4)
    assert torch.equal(cache.tokens, kept)
    cache.reset()
    assert cache.tokens.numel() == 0


@pytest.mark.parametrize(
    ("family", "held", "kept"),
    [("llama", 200, 15), ("gemma3_text", 20, 15), ("gemma3_text", 200, 0), ("qwen3_5_text", 20, 0)],
)
def test_another_prompt_is_refused_until_keep_prefix(family, held, kept):
    model, ids = tiny(family), prompt(210)
    logits(model, cache := exact(model), ids[:, :held], held)
    assert cache.keep_prefix(ids) == held
    ids[0, 15] = 1
    with pytest.raises(ValueError, match=r"differs at position 15.*keep_prefix"):
        generate(model, cache, ids)
    assert cache.keep_prefix(ids[0].tolist()) == kept == cache.get_seq_length()
    expected = generated_logits(model, None, ids)
    assert relative_error(generated_logits(model, cache, ids), expected) < CLOSE


def test_the_same_prompt_again_keeps_all_but_its_last_token():
    model, ids, cache = tiny(), prompt(50), exact(tiny())
    first = generate(model, cache, ids)
    with pytest.raises(ValueError, match=r"add none.*keep_prefix"):
        generate(model, cache, ids)
    assert cache.keep_prefix(ids) == 49
    assert torch.equal(generate(model, cache, ids), first)
    with pytest.raises(ValueError, match="input_ids must be"):
        cache.keep_prefix([])


def test_a_prompt_of_only_the_new_tokens():
    model, ids, cache = tiny(), prompt(60), exact(tiny())
    logits(model, cache, ids[:, :40], 40)
    out = generate(model, cache, ids[:, 40:], attention_mask=torch.ones_like(ids))
    assert torch.equal(out, generate(model, None, ids)[:, 40:])
    assert torch.equal(cache.tokens[:, :60], ids)


def test_what_would_feed_the_prompt_twice_is_refused():
    model, ids, cache = tiny(), prompt(60), exact(tiny())
    logits(model, cache, ids[:, :40], 40)
    with pytest.raises(ValueError, match=r"speculative.*reset"):
        generate(model, cache, ids, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("padded", [False, True])
def test_chunks_go_on_from_a_filled_cache(padded, monkeypatch):
    """Both by this release of transformers, and as for one that cannot."""
    model, ids = tiny(), prompt(61, batch=2)
    ids[0, : 5 * padded] = 0
    expected = generated_logits(model, None, ids)
    for resumes in {generation._CHUNKS_RESUME, False}:
        monkeypatch.setattr(generation, "_CHUNKS_RESUME", resumes)
        generate(model, cache := exact(model), ids[:, :40], tokens=1)
        actual = generated_logits(model, cache, ids, prefill_chunk_size=8)
        assert relative_error(actual, expected) < CLOSE


CALLS = {
    "all logits": lambda model, **given: model(**given).logits,
    "some": lambda model, **given: model(**given, logits_to_keep=300).logits,
    "named ones": lambda model, **given: model(**given, logits_to_keep=torch.arange(900)).logits,
    "hidden states": lambda model, **given: model.model(**given).last_hidden_state,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_later_token_changes_a_result(call):
    model, ids = tiny(), prompt(900)
    other = torch.cat([ids[:, :700], ids[:, 700:].flip(1)], 1)
    results = [
        call(model, input_ids=each, past_key_values=StreamingCache(model, **SPARSE))[:, :-200]
        for each in (ids, other)
    ]
    assert torch.equal(*results)


def test_a_prompt_that_is_read_for_its_last_logits_stays_sparse():
    model, ids, cells = tiny(), prompt(1500), []
    for given in ({"logits_to_keep": 1}, {"logits_to_keep": 4}, {"labels": ids}):
        cache = StreamingCache(model, threshold=0.5, **SPARSE)
        model(ids, past_key_values=cache, **given)
        cells.append(cache.streams[0]._prefill_cells)
    assert max(cells[:2]) < 650 and cells[2] == 750.5


@pytest.mark.parametrize("family", ["llama", "phi3", "phimoe", "dynamic"])
def test_chunks_rotate_as_the_whole_prompt_does(family):
    model, ids = switching(family), prompt(200)
    expected = model(ids, use_cache=False).logits
    assert (
        relative_error(feed(model, exact(model), ids, keep=70, chunk=48), expected[:, -70:]) < CLOSE
    )
    first = generated_logits(model, cache := exact(model), ids, tokens=1, prefill_chunk_size=48)
    assert relative_error(first[0], expected[:, -1]) < CLOSE
    assert cache.keep_prefix(ids) == 199
    assert cache.keep_prefix(ids[:, :100]) == 0
    assert regime(model, 128) == "" != regime(model, 129)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(("held", "length"), [(0, 126), (0, 200), (100, 200)])
def test_phi3_keeps_our_cache_past_its_switch(held, length):
    model, ids = switching("phi3"), prompt(length)
    cache = exact(model)
    if held:
        feed(model, cache, ids[:, :held])
    out = generate(model, cache, ids, tokens=6, output_logits=True, return_dict_in_generate=True)
    assert torch.equal(cache.tokens, out.sequences[:, :-1])
    expected = model(out.sequences[:, :-1], use_cache=False).logits[:, -1]
    assert relative_error(out.logits[-1], expected) < CLOSE


def test_an_images_offset_belongs_to_the_cache(tmp_path):
    model, ids = qwen_vl(), prompt(100) % 80 + 2
    ids[0, 19], ids[0, 20:36], ids[0, 36] = 92, 90, 93
    image = {"pixel_values": torch.randn(64, 96), "image_grid_thw": torch.tensor([[1, 8, 8]])}

    def seen(ids):
        return image | {"mm_token_type_ids": (ids == 90).int()}

    expected = generated_logits(model, None, ids, **seen(ids))
    cache = exact(model)
    generate(model, cache, ids[:, :60], tokens=1, **seen(ids[:, :60]))
    assert cache.tokens is None
    cache.save(tmp_path / "cache")
    for resumed in (copy.deepcopy(cache), StreamingCache.load(tmp_path / "cache", model)):
        generate(model, None, prompt(5), tokens=1)  # another conversation, with no image
        assert relative_error(generated_logits(model, resumed, ids), expected) < CLOSE
    generate(model, None, prompt(5), tokens=1)
    assert relative_error(feed(model, cache, ids[:, 60:])[:, 0], expected[0]) < CLOSE
    assert cache.keep_prefix(ids) == 0  # the same placeholders may stand for another image


@pytest.mark.parametrize("how", ["generate", "enable", "feed"])
def test_every_way_of_chunking_says_where_the_prompt_ends(how, monkeypatch):
    monkeypatch.setattr("kvstream_torch._stream.prefill.ending._ENDING", 512)
    model, ids, options = tiny(), prompt(2048), {"budget": 256, "threshold": 0}
    chunked, endings = StreamingCache(model, **options), {}

    def noting(past, tokens, length, ending_tokens=prefill.ending_tokens):
        return endings.setdefault((past, tokens), ending_tokens(past, tokens, length))

    monkeypatch.setattr(prefill, "ending_tokens", noting)
    if how == "generate":
        generate(model, chunked, ids, tokens=1, prefill_chunk_size=512)
    elif how == "enable":
        with enable(model, chunk=512, **options) as switch, switch.request(cache=chunked):
            model.generate(ids, max_new_tokens=1)
    else:
        feed(model, chunked, ids, chunk=512)
    begins = [past + tokens - ending for (past, tokens), ending in endings.items() if ending]
    assert len(endings) >= 4 and min(begins) == 2048 - 512
