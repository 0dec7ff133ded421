"""Past the budget, where pages are selected."""

import json

import pytest
import torch
from vllm import SamplingParams

from kvstream_torch import StreamingCache, replay
from tests.hf.models import build

from .engines import SPARSE, answers, engine, generate, greedy, stats, text


def test_the_pools_size_and_policy_change_no_bit():
    document = text(900)
    prompts = [document, document[:600] + text(50, seed=1), text(500, seed=2)]
    params = SamplingParams(seed=0, max_tokens=8, logprobs=0)
    results, misses = [], set()
    for resident, evict in ((2048, "clock"), (64, "lrfu"), (128, "forecast")):
        with engine(ours=SPARSE | {"resident": resident, "evict": evict}) as llm:
            results.append(answers(generate(llm, prompts, params)))
            assert stats(llm)["coverage"] < 0.9
            misses.add(stats(llm)["misses"])
    assert all(result == results[0] for result in results) and len(misses) > 1


def test_no_later_token_sways_a_prompts_logprobs():
    prompts = [text(760), text(700) + text(60, seed=1)]  # they part within a chunk, past the budget
    with engine(ours=SPARSE) as llm:
        for first in (0, 600):
            params = greedy(1, prompt_logprobs=0, prompt_logprob_start=first)
            outputs = [generate(llm, [prompt], params)[0] for prompt in prompts]
            one, other = (
                [output.prompt_logprobs[at][prompts[0][at]].logprob for at in range(first + 1, 700)]
                for output in outputs
            )
            assert one == pytest.approx(other, abs=1e-5)


@pytest.mark.parametrize("format", ["int8", "fp16", "bf16", "fp8", "q4", "k8v4"])
def test_each_format_selects_as_it_does_in_transformers(format):
    options, prompt, model = SPARSE | {"format": format}, text(700), build("llama")
    with engine(ours=options, max_num_batched_tokens=1024) as llm:
        (answer,) = answers(generate(llm, [prompt], greedy(4)))
    expected = model.generate(
        torch.tensor([prompt]),
        past_key_values=StreamingCache(model, **options),
        max_new_tokens=4,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(expected.logits).log_softmax(-1).max(-1)
    assert [token for token, _ in answer] == best.indices.tolist()
    assert [logprob for _, logprob in answer] == pytest.approx(best.values.tolist(), abs=0.01)


def test_a_trace_replays_to_the_pools_own_counts(tmp_path):
    path = tmp_path / "trace.bin"
    with engine(ours=SPARSE | {"dump_kv_select": path}) as llm:
        generate(llm, [text(700), text(600, seed=1)], greedy(8))
        counted = stats(llm)
    pools = json.loads((tmp_path / "trace.bin.json").read_text())["pools"]
    assert {pool["layer"] for pool in pools} == {0, 1}
    report = replay(path)
    assert report["lookups"] == counted["lookups"] > 0
    assert report["policies"]["clock"]["misses"] == counted["misses"]
