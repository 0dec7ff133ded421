"""Where a request resumes, and that it never answers from other text."""

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from kvstream_torch._hf.feeding import feed
from kvstream_torch._reuse import prefix
from kvstream_torch._run import progress
from tests.hf.models import build, gemma3, prompt, qwen_vl
from tests.reuse.asking import EXACT, ask, counting, joined, reused, settings

STATEFUL = ["gemma3_text", "gemma4_text", "qwen3_5_text", "lfm2", "qwen4_text"]


@pytest.fixture
def close_checkpoints(monkeypatch):
    for module in (prefix, progress):
        monkeypatch.setattr(module, "CHECKPOINT_TOKENS", 64)


def test_questions_edits_and_turns_resume_at_the_first_new_token():
    model, document, other = build("llama"), prompt(700), joined(prompt(1), prompt(300))[:, 1:]
    with enable(model, chunk=256, **EXACT) as switch:
        first, count = ask(model, torch.cat([document, prompt(20)], 1))
        assert count == 0
        assert reused(model, joined(document, prompt(20))) == 700
        second, count = ask(model, other)
        assert count == 0
        assert reused(model, joined(first, prompt(9))) == first.shape[1] - 1
        assert reused(model, joined(second, prompt(9))) == second.shape[1] - 1
        assert reused(model, joined(document[:, :333], document[:, 333:])) == 333
        assert reused(model, document) == 699
        stats = switch.stats()
        assert (stats.requests, stats.reused_tokens) == (7, 700 + 722 + 302 + 333 + 699)
        switch.clear()
        assert (switch.stats().ram_bytes, reused(model, document)) == (0, 0)


def test_a_prompt_is_read_in_chunks():
    model, ids = build("llama"), prompt(300)
    with enable(model, chunk=128), counting(model) as widths:
        model.generate(ids, **settings(ids, new=1))
        model.generate(ids.flip(1), **settings(ids, new=1, prefill_chunk_size=200))
    assert widths == [128, 128, 44, 200, 100]


@pytest.mark.parametrize("family", STATEFUL)
@pytest.mark.parametrize("on_disk", [False, True])
def test_sliding_and_recurrent_layers_resume_at_checkpoints(
    family, on_disk, tmp_path, close_checkpoints
):
    model, document = build(family), prompt(150)
    where = {"reuse_ram": 0, "reuse_dir": tmp_path} if on_disk else {}
    with enable(model, **where, **EXACT):
        turn = ask(model, torch.cat([document, prompt(40)], 1))[0]
        assert reused(model, joined(turn, prompt(5))) == turn.shape[1] - 1
        assert reused(model, joined(turn[:, :188], prompt(9))) == 189 - 16  # a rewritten answer
        assert reused(model, joined(document[:, :120], prompt(30))) == 64
        assert reused(model, joined(document[:, :115], prompt(30))) == 88  # near where they parted


def test_layers_that_cannot_continue_read_each_prompt_whole():
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    model, ids = build("jamba", use_mamba_kernels=False, **layers), prompt(40)
    with pytest.warns(UserWarning, match="Mamba-1"), enable(model, chunk=8, **EXACT):
        assert [reused(model, ids), reused(model, ids)] == [0, 0]


def test_a_long_answer_has_checkpoints_too(close_checkpoints):
    model = build("gemma3_text")
    with enable(model, **EXACT):
        turn = ask(model, prompt(50), new=40)[0]
        assert reused(model, joined(turn[:, :80], prompt(5))) == 64


def test_thinning_keeps_checkpoints_close_and_few():
    kept = prefix.thinned(dict.fromkeys(range(100, 20_001, 100), 1))
    assert max(b - a for a, b in zip([0, *kept], kept, strict=False)) <= 4096
    assert len(kept) <= 11
    assert kept[-1] == 20_000


def test_adapters_and_edited_weights_are_told_apart():
    peft = pytest.importorskip("peft")
    config = {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}
    model, ids = peft.get_peft_model(build("llama"), peft.LoraConfig(**config), "one"), prompt(90)
    model.add_adapter("two", peft.LoraConfig(**config))
    inner = model.eval().get_base_model()
    with enable(model, **EXACT) as switch:
        model.generate(ids, **settings(ids))
        assert reused(inner, ids) == 89
        model.set_adapter("two")
        assert reused(inner, ids) == 0
        with model.disable_adapter():
            assert reused(inner, ids) == 0
        model.set_adapter("one")
        assert reused(inner, ids) == 89
        with switch.request() as chosen_by_row:
            model.generate(ids, adapter_names=["two"], **settings(ids))
        assert chosen_by_row.reused == 0
        inner.model.layers[0].mlp.up_proj.weight.data[7] += 1  # which torch does not count
        assert reused(inner, ids) == 0
        with torch.autocast("cpu"), switch.request() as cast:
            model.generate(ids, **settings(ids))
        assert cast.reused == 0


def test_nothing_is_reused_across_a_rotary_switch():
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128}
    model, ids = build("llama", rope_parameters=rope | factors | {"factor": 4.0}), prompt(300)
    with enable(model, chunk=64, **EXACT):
        counts = [reused(model, ids[:, :length]) for length in (100, 200, 300, 90)]
    assert counts == [0, 0, 200, 89]


def test_what_ids_do_not_determine_is_neither_matched_nor_kept():
    model, ids = build("llama"), prompt(100)
    padded = ids.clone()
    padded[0, -10:] = 0
    unusual = [
        (ids, {"inputs_embeds": model.get_input_embeddings()(prompt(100))}),
        (ids, {"position_ids": 2 * torch.arange(100)[None]}),
        (ids, {"attention_mask": (padded != 0).long()}),
    ]
    with enable(model, chunk=32, **EXACT) as switch:
        for _ in range(2):
            for given, options in unusual:
                with switch.request() as made:
                    ask(model, given, **options)
                assert made.reused == 0
            before = switch.stats().ram_bytes
            assert reused(model, ids) == (99 if before else 0)


@pytest.mark.parametrize("make", [gemma3, qwen_vl])
def test_images_behind_the_same_ids_are_read_afresh_and_text_resumes(make):
    model, text = make(), prompt(100) % 80 + 2
    ids = text.clone()
    ids[0, 19], ids[0, 20:36], ids[0, 36] = 92, 90, 93
    marks = "token_type_ids" if make is gemma3 else "mm_token_type_ids"

    def image():
        if make is gemma3:
            return {"pixel_values": torch.randn(1, 3, 32, 32)}
        return {"pixel_values": torch.randn(64, 96), "image_grid_thw": torch.tensor([[1, 8, 8]])}

    with enable(model, chunk=32, **EXACT) as switch:
        ask(model, text, **{marks: torch.zeros_like(text)})
        for _ in range(2):
            ask(model, ids, **image(), **{marks: (ids == 90).long()})
        assert switch.stats().reused_tokens == 0
        assert reused(model, text, **{marks: torch.zeros_like(text)}) > 80


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_what_was_read_before_a_cancellation_is_kept(family):
    model, ids, seen = build(family), prompt(300), []

    def cancel(held, total):
        seen.append((held, total))
        if held > 150:
            raise TimeoutError

    with enable(model, chunk=96, **EXACT) as switch:
        with pytest.raises(TimeoutError), switch.request(cancel):
            model.generate(ids, **settings(ids))
        assert seen == [(0, 300), (96, 300), (192, 300)]
        assert reused(model, ids) == 192


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_interrupt_between_layers_keeps_what_is_whole(family):
    model, ids = build(family), prompt(300)

    def interrupt(*args):
        if sum(widths) > 100:
            raise KeyboardInterrupt

    with enable(model, chunk=96, trust_hooks=True, **EXACT):
        hook = model.model.layers[1].register_forward_pre_hook(interrupt)
        with hook, counting(model) as widths, pytest.raises(KeyboardInterrupt):
            model.generate(ids, **settings(ids))
        assert reused(model, ids) == 96


def test_a_loaded_cache_is_remembered_and_a_given_one_is_refilled(tmp_path):
    model, ids = build("llama"), prompt(200)
    feed(model, cache := StreamingCache(model, **EXACT), ids[:, :150])
    cache.save(tmp_path / "cache")
    with enable(model, **EXACT) as switch:
        switch.remember(StreamingCache.load(tmp_path / "cache", model))
        with switch.request(cache=cache) as made:
            assert reused(model, ids) == made.reused == 150
        assert cache.get_seq_length() == 202
    with pytest.raises(ValueError, match="another model"):
        enable(build("llama", seed=1), **EXACT).remember(cache)
