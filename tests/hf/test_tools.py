"""The model is left as it was, and the tools that people use beside a cache work."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kvstream_torch import StreamingCache
from tests.helpers import SPARSE, relative_error, same_bits
from tests.hf.models import EXACT, both, build, generate, generated_logits, logits, prompt, tiny
from tests.hf.tokenizer import byte_tokenizer

CLOSE = 0.004


def test_the_model_carries_no_trace():
    model, ids = build("llama"), prompt(40)
    expected, before = generate(model, None, ids), set(vars(model))
    cache = StreamingCache(model, **EXACT)
    generate(model, cache, ids, tokens=1)
    assert b"kvstream" not in pickle.dumps(model)
    assert (set(vars(model)), model.config._attn_implementation) == (before, "sdpa")
    twin = copy.deepcopy(model)
    assert torch.equal(generate(twin, None, ids), expected)
    assert torch.equal(generate(twin, cache, expected[:, :41], tokens=11), expected)


def test_sliding_layers_and_other_caches_keep_the_models_own_attention(monkeypatch):
    layers = []

    def attention(module, *args, **kwargs):
        layers.append(module.layer_idx)
        return sdpa_attention_forward(module, *args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "own", attention)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "own", sdpa_mask)
    model, ids = build("gemma3_text"), prompt(50)
    cache = StreamingCache(model, **EXACT)
    model.set_attn_implementation("own")
    assert relative_error(logits(model, cache, ids, 50), model(ids).logits) < CLOSE
    assert layers == [0, 0, 1]


def test_continuous_batching_still_runs():
    model, ids = build("llama"), prompt(20)
    expected = generate(model, StreamingCache(model, **EXACT), ids, tokens=3)[0, 20:].tolist()
    answers = model.generate_batch(
        ids.tolist(),
        transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=8, block_size=32, max_batch_tokens=32),
        progress_bar=False,
    )
    assert [answer.generated_tokens for answer in answers.values()] == [expected]


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
def test_either_keyword_reaches_the_model(keyword):
    model, ids, cache = tiny(), prompt(30), StreamingCache(tiny())
    model(ids[:, :20], **{keyword: cache})
    model.generate(ids, max_new_tokens=1, **{keyword: cache})
    assert torch.equal(cache.tokens, ids)


def test_threads_share_a_model_each_with_its_own_kind_of_cache():
    model, ids = tiny(), prompt(300, batch=2)
    ids[0, :9] = 0

    def answer(ours):
        return generated_logits(model, StreamingCache(model, **SPARSE) if ours else None, ids, 20)

    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(answer, (True, False, True)))
    assert same_bits(answers[0], answer(True))
    assert same_bits(answers[2], answers[0])
    assert relative_error(answers[1], answer(False)) < 1e-5


def test_a_streamer_in_another_thread():
    model, ids, tokenizer = build("llama", vocab_size=257), prompt(300), byte_tokenizer()
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(generate, model, StreamingCache(model, **EXACT), ids, streamer=streamer)
        assert torch.equal(done.result(), generate(model, None, ids))
    assert "".join(streamer) == tokenizer.decode(done.result()[0, 300:])


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("LoraConfig", {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}),
        ("PrefixTuningConfig", {"num_virtual_tokens": 8}),
        ("PromptTuningConfig", {"num_virtual_tokens": 8}),
    ],
)
@pytest.mark.filterwarnings("ignore:Position ids")
def test_peft(method, settings):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(task_type="CAUSAL_LM", **settings)
    model, ids = peft.get_peft_model(build("llama"), config).eval(), prompt(200, batch=2)
    ids[0, :9] = 0
    cache = StreamingCache(model, **EXACT)
    expected = generated_logits(model, None, ids)
    assert relative_error(generated_logits(model, cache, ids), expected) < CLOSE
    assert cache.get_seq_length() == 203 + settings.get("num_virtual_tokens", 0)
    assert (cache.tokens is None) == (method != "LoraConfig")


def test_quantised_weights():
    quantization = pytest.importorskip("torchao.quantization")
    model, ids = build("llama"), prompt(200)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert relative_error(*both(model, lambda cache: generated_logits(model, cache, ids))) < CLOSE
