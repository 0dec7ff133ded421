"""Our backend beside vLLM's own. On a GPU this is the check of CUDA graphs and pinned RAM."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_exact_pages_answer_as_stock_vllm_and_the_pool_changes_no_bit():
    pytest.importorskip("vllm")
    from .engines import EXACT, SPARSE, answers, engine, generate, greedy, stats, text, worker

    gpu = torch.cuda.is_available()
    length, tokens = (1500, 100) if gpu else (150, 3)  # stock attention is slow when interpreted
    settings = {"dtype": "float16", "enforce_eager": False} if gpu else {}
    prompts = [text(length), text(length)[: length - 9] + text(5), text(20, seed=1)]

    with engine(ours=EXACT, **settings) as llm:
        outputs = generate(llm, prompts, greedy(tokens))
        assert outputs[1].num_cached_tokens and stats(llm)["misses"]
    # Stock vLLM scores our answers, since one near tie would part two greedy ones for good.
    with engine(ours=None, **settings) as llm:
        assert "kvstream" not in type(worker(llm)).__module__
        texts = [[*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs]
        scored = generate(llm, texts, greedy(1, prompt_logprobs=0))
    for answer, stock in zip(answers(outputs), scored, strict=True):
        steps = zip(answer, stock.prompt_logprobs[-tokens:], strict=True)
        assert max(abs(ours - step[token].logprob) for (token, ours), step in steps) < 0.03

    selected = []
    for resident, evict in ((2048, "clock"), (128, "lrfu")):
        with engine(ours=SPARSE | {"resident": resident, "evict": evict}, **settings) as llm:
            selected.append(answers(generate(llm, [text(900), text(700, 1)], greedy(tokens))))
    assert selected[0] == selected[1]
