"""All that `generate` accepts still works under `enable`, and the model is left as it was."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache, enable
from tests.helpers import SPARSE, same_bits
from tests.hf.models import build, generate, prompt
from tests.hf.tokenizer import byte_tokenizer
from tests.reuse.asking import EXACT, ask, joined, reused, settings


def test_a_new_prompt_of_one_chunk_gets_the_bits_of_a_plain_cache():
    model, ids = build("llama"), prompt(500)
    plain = model.generate(
        ids, **settings(ids, 12, past_key_values=StreamingCache(model, **SPARSE))
    )
    with enable(model, **SPARSE) as switch:
        out = model.generate(ids, **settings(ids, new=12))
        assert switch.stats().misses
    assert same_bits(torch.stack(out.logits), torch.stack(plain.logits))


def test_the_pool_changes_no_bit_of_a_resumed_answer():
    model, first, answers = build("llama"), prompt(700), []
    second = joined(first[:, :600], prompt(9))
    for pool in ({"resident": 4096}, {"resident": 256, "evict": "lrfu"}):
        with enable(model, budget=256, **pool):
            model.generate(first, **settings(first))
            answers.append(torch.stack(model.generate(second, **settings(second, new=9)).logits))
    assert same_bits(*answers)


def test_a_padded_batch_is_read_in_chunks():
    model, ids = build("gemma3_text"), prompt(150, batch=3)
    ids[0, 20:70] = 0  # between tokens, where a sliding layer counts it
    with enable(model, chunk=64, **EXACT) as switch:
        assert reused(model, ids) == 0
        assert switch.stats().host_bytes


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"num_beams": 3},
        lambda: {"do_sample": True, "num_return_sequences": 3},
        lambda: {"prompt_lookup_num_tokens": 4},
        lambda: {"assistant_model": build("llama", seed=1)},
    ],
    ids=["beams", "samples", "lookup", "assistant"],
)
def test_other_ways_of_decoding_resume(family, options):
    model, ids, options = build(family), prompt(60).repeat(1, 2), options()

    def answer():
        torch.manual_seed(0)
        return model.generate(ids, max_new_tokens=6, **{"do_sample": False} | options)

    try:
        expected = answer()
    except ValueError as error:  # older releases cannot take a draft back from a recurrent layer
        drafts = options.keys() & {"prompt_lookup_num_tokens", "assistant_model"}
        if family == "qwen3_5_text" and drafts and "stateful" in str(error):
            pytest.skip(f"transformers refuses it: {error}")
        raise
    with enable(model, chunk=32, **EXACT) as switch:
        assert torch.equal(answer(), expected)
        assert torch.equal(answer(), expected)
        assert switch.stats().reused_tokens >= 100
        assert reused(model, joined(ids, prompt(5))) >= 100


def test_hidden_states_cover_the_whole_prompt():
    model, ids = build("llama"), prompt(100)
    with enable(model, chunk=32):
        model.generate(ids, **settings(ids))
        out = model.generate(ids, **settings(ids, output_hidden_states=True))
    assert out.hidden_states[0][0].shape[1] == 100


def test_a_callers_choice_of_cache_stands_and_a_checkpoints_does_not():
    model, ids = build("llama"), prompt(50)
    with enable(model, **EXACT) as switch:
        generate(model, own := transformers.DynamicCache(), ids)
        ask(model, ids, cache_implementation="static")
        model.generate(ids, **settings(ids, use_cache=False))
        assert (own.get_seq_length(), switch.stats().requests) == (61, 0)
        model.generation_config.update(use_cache=False, cache_implementation="static")
        model.generate(ids, **settings(ids))
        assert switch.stats().host_bytes


def test_the_returned_cache_is_the_callers_to_change():
    model, ids = build("llama"), prompt(300)
    with enable(model, **EXACT):
        cache = model.generate(ids, **settings(ids)).past_key_values
        cache.crop(-200)
        model(prompt(200), past_key_values=cache)
        assert reused(model, ids) == 299


def test_a_pipeline_resumes():
    model = build("llama", vocab_size=257)
    pipe = transformers.pipeline("text-generation", model, tokenizer=byte_tokenizer(), device="cpu")
    texts = [f"{'A long document. ' * 9}{question}" for question in ("Who?", "And why?")]
    options = {"max_new_tokens": 5, "do_sample": False}
    expected = [pipe(text, **options) for text in texts]
    with enable(model, **EXACT) as switch:
        assert [pipe(text, **options) for text in texts] == expected
        assert switch.stats().reused_tokens == 17 * 9


def test_threads_take_turns():
    model, document = build("llama"), prompt(200)
    prompts = [torch.cat([document, torch.full((1, 9), token)], 1) for token in range(2, 8)]
    with enable(model, **EXACT) as switch, ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda ids: ask(model, ids), prompts))  # beside stock calls
        assert switch.stats().reused_tokens == 5 * 200


def test_disabling_copying_and_pickling_give_the_plain_model():
    model, ids = build("llama"), prompt(40)
    before = pickle.dumps(model)
    with enable(model) as switch:
        expected = model.generate(ids, **settings(ids)).sequences
        with pytest.raises(ValueError, match="already enabled"):
            enable(model)
        pickled = pickle.dumps(model)
        assert b"kvstream" not in pickled
        for other in (copy.deepcopy(model), pickle.loads(pickled)):
            assert other.generate.__self__ is other
            assert torch.equal(other.generate(ids, **settings(ids)).sequences, expected)
        assert switch.stats().requests == 1
    switch.disable()
    assert vars(model).keys() == vars(pickle.loads(before)).keys()
    assert not model._forward_pre_hooks
    assert isinstance(
        model.generate(ids, **settings(ids)).past_key_values, transformers.DynamicCache
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse_ram": "lots"}, "reuse_ram"),
        ({"reuse_disk": -1}, "reuse_disk"),
        ({"reuse_dir": __file__}, "reuse_dir"),
        ({"reuse_dir": ""}, "reuse_dir"),
        ({"chunk": 0}, "chunk"),
        ({"formta": "q4"}, "formta"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    model = build("llama")
    with pytest.raises(ValueError, match=message):
        enable(model, **options)
    assert "generate" not in vars(model)
