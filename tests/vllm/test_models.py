"""Other kinds of model. Sliding and recurrent layers stay with vLLM, and full ones are ours."""

import pytest

from .engines import (
    BLOCK,
    EXACT,
    assert_as_transformers,
    checkpoint,
    engine,
    generate,
    greedy,
    metric,
    stats,
    text,
    worker,
)


@pytest.mark.parametrize(
    ("family", "streamed"),
    [
        ("qwen3_5_text", [1, 3]),  # recurrent layers
        ("gemma2", [1]),  # a soft cap
        ("gemma4_text", [1]),  # layers that read an earlier one's keys
        ("gpt_oss", [1]),  # sinks
    ],
)
def test_a_hybrid_answers_as_transformers_with_prefix_caching(family, streamed):
    with engine(family, block_size=64) as llm:  # vLLM's sliding layers are slow when interpreted
        assert list(worker(llm).passes.cache.layers) == streamed
        document = text(150)
        first = generate(llm, [document, text(9, seed=1)], greedy(3))
        (second,) = generate(llm, [document + text(7, seed=2)], greedy(3))
        assert second.num_cached_tokens == 128 and stats(llm)["lookups"]
        assert_as_transformers([*first, second], family)


def test_a_hybrid_is_preempted_when_ram_is_full_and_vllms_own_pool_is_not():
    ours = EXACT | {"ram": 39 * 2**15}
    with engine("qwen3_5_text", ours, max_model_len=3 * BLOCK) as llm:
        assert stats(llm)["capacity"] == 7 * BLOCK
        assert llm.llm_engine.vllm_config.cache_config.num_gpu_blocks > 100
        outputs = generate(llm, [text(2 * BLOCK - 3, seed) for seed in range(3)], greedy(8))
        assert metric(llm, "num_preemptions")
        assert_as_transformers(outputs, "qwen3_5_text")


def test_a_draft_model_keeps_its_own_cache():
    drafts = {"method": "draft_model", "model": checkpoint("qwen2"), "num_speculative_tokens": 2}
    with engine(speculative_config=drafts, block_size=64) as llm:
        assert len(worker(llm).layers.modules) == 2
        assert "StreamingBackend" in str(llm.llm_engine.vllm_config.compile_factors())
        prompt = text(70)
        outputs = generate(llm, [prompt], greedy(3)) + generate(llm, [prompt], greedy(1))
        assert outputs[1].num_cached_tokens == 64
        assert worker(llm).passes.cache.events["rollback"]
        assert_as_transformers(outputs)


def test_latent_attention_keeps_one_vector_a_token():
    with engine("deepseek_v3") as llm:
        layer = worker(llm).passes.cache.layers[0]
        assert (layer.shape.kv_heads, layer.shape.latent) == (1, 48)
        document = text(2 * BLOCK + 40)
        outputs = generate(llm, [document, document + text(5), text(9, seed=1)], greedy(3))
        assert outputs[1].num_cached_tokens == 2 * BLOCK and stats(llm)["lookups"]
        assert_as_transformers(outputs, "deepseek_v3")
