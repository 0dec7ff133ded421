"""What people do with a cache, with selection and eviction active."""

import copy
import gc
import json
import weakref

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache, dump_kv_select
from tests.helpers import SPARSE, output_of, relative_error, same_bits
from tests.hf.models import build, generate, logits, prompt, tiny
from tests.hf.tokenizer import byte_tokenizer


def sparse(model, **options):
    return StreamingCache(model, **SPARSE | options)


def test_sampling_with_several_sequences_and_chunked_prefill():
    model, ids, outputs = tiny(), prompt(600), []
    for cache in (sparse(model), sparse(model, resident=4096, evict="forecast")):
        torch.manual_seed(1)
        options = {"do_sample": True, "num_return_sequences": 3, "prefill_chunk_size": 256}
        outputs.append(generate(model, cache, ids, **options))
        assert cache.stats().misses
    assert torch.equal(*outputs)
    assert len(outputs[0].unique(dim=0)) == 3


def test_pipeline():
    model, tokenizer = build("llama", vocab_size=257), byte_tokenizer()
    text, cache = "Pages stream from RAM. " * 25, sparse(model)
    ids = tokenizer(text, return_tensors="pt").input_ids
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    options = {"max_new_tokens": 12, "do_sample": False, "return_tensors": True}
    (result,) = pipe(text, past_key_values=cache, **options)
    assert result["generated_token_ids"] == generate(model, sparse(model), ids)[0].tolist()
    assert cache.stats().misses


def test_each_beams_score_is_what_its_tokens_earn_alone():
    model, ids = tiny(), prompt(585)  # a group is sealed during the search
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    result = generate(model, sparse(model, evict="forecast"), ids, **options)
    for sequence, score in zip(result.sequences, result.sequences_scores, strict=True):
        first = model(ids, past_key_values=(cache := sparse(model)), logits_to_keep=1).logits
        alone = torch.cat([first, logits(model, cache, sequence[None, 585:-1])], 1)[0]
        earned = alone.log_softmax(-1).gather(1, sequence[-12:, None]).sum()
        assert float(score) == pytest.approx(float(earned), abs=0.01)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("drafter", ["assistant", "lookup"])
def test_speculative_decoding_gives_the_greedy_tokens(family, drafter):
    model, ids = tiny(family), prompt(230)  # the first draft is part of the dense prefill
    drafts = {"prompt_lookup_num_tokens": 5}
    if drafter == "assistant":
        drafts = {"assistant_model": build("llama", seed=1, num_hidden_layers=1)}
    plain, drafting = (sparse(model, format="fp16", resident=176) for _ in range(2))
    expected = generate(model, plain, ids, tokens=120)
    assert torch.equal(generate(model, drafting, ids, tokens=120, **drafts), expected)
    assert drafting.stats().coverage < 1
    assert any(stream._events["rollback"] for stream in drafting.streams.values())


def test_a_rejected_draft_leaves_no_trace_and_a_deep_crop_works():
    model, ids = tiny(), prompt(600)
    clean, drafting = (sparse(model, format="fp16", stickiness=4) for _ in range(2))
    for cache in (clean, drafting):
        logits(model, cache, ids[:, :590], [585, 5])
    logits(model, drafting, prompt(16), 16)
    drafting.crop(-16)
    assert same_bits(*(logits(model, cache, ids[:, 590:]) for cache in (clean, drafting)))
    drafting.crop(torch.tensor(-400))
    expected = model(ids[:, :210], use_cache=False).logits[:, 200:]
    assert relative_error(logits(model, drafting, ids[:, 200:210]), expected) < 0.004


def test_a_chat_over_many_turns_reuses_a_copied_prompt():
    model, system, turns = tiny(), prompt(500), [prompt(n) for n in (5, 40, 9, 70, 3)]
    prefilled = sparse(model)
    logits(model, prefilled, system, 500)

    def chat(cache):
        ids = system
        for turn in turns:
            ids = generate(model, cache, torch.cat([ids, turn], 1), tokens=6)
        assert cache.get_seq_length() == ids.shape[1] - 1
        return ids

    assert torch.equal(chat(copy.deepcopy(prefilled)), chat(prefilled))


def test_autocast_and_inference_mode_may_change_between_calls():
    model, ids = tiny(), prompt(402)
    cache, plain = (sparse(model, budget=None) for _ in range(2))  # rounding would move a sample
    with torch.autocast("cpu", torch.bfloat16):
        with torch.inference_mode():
            logits(model, cache, ids[:, :401], [400, 1])
        out = logits(model, cache, ids[:, 401:])
    assert relative_error(out, logits(model, plain, ids, [400, 1, 1])[:, -1:]) < 0.1


def test_device_map_with_an_offloaded_layer(tmp_path):
    pytest.importorskip("accelerate")
    model, ids = tiny(), prompt(400)
    model.save_pretrained(tmp_path)
    names = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(names, 0 if torch.cuda.is_available() else "cpu")
    mapped = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk"
    )
    cache = sparse(mapped)
    assert torch.equal(generate(mapped, cache, ids), generate(model, sparse(model), ids))
    cache.save(tmp_path / "cache")
    loaded = StreamingCache.load(tmp_path / "cache", mapped)
    assert same_bits(*(logits(mapped, each, ids[:, :2]) for each in (cache, loaded)))


@pytest.mark.slow
def test_tensor_parallel_ranks_stream_their_own_heads(tmp_path):
    pytest.importorskip("accelerate")
    model, ids = tiny(), prompt(410)
    model.save_pretrained(tmp_path)
    torch.save(ids, tmp_path / "ids.pt")
    cache = sparse(model)
    with dump_kv_select(cache, tmp_path / "whole.bin"):
        expected = logits(model, cache, ids, [400, *[1] * 10])
    output_of("-m", "tests.programs.tensor_parallel", tmp_path)
    for rank in range(2):
        assert relative_error(torch.load(tmp_path / f"logits{rank}.pt"), expected) < 0.005
        sidecar = json.loads((tmp_path / f"trace{rank}.bin.json").read_text())
        assert (sidecar["rank"], len(sidecar["pools"])) == (rank, 2)  # two layers of one head
    sizes = [(tmp_path / f"{name}.bin").stat().st_size for name in ("trace0", "trace1", "whole")]
    assert sizes[0] + sizes[1] == sizes[2] > 0


def test_a_dropped_cache_is_freed_while_its_model_lives():
    model = tiny()
    cache = sparse(model)
    generate(model, cache, prompt(400), tokens=2)
    store = weakref.ref(cache.streams[0]._layer.store)
    del cache
    gc.collect()
    assert store() is None
