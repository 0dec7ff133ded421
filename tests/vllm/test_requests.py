"""What vLLM's scheduler does to requests. With exact pages, every answer is transformers'."""

import random

import pytest
from vllm import SamplingParams

from kvstream_torch._vllm.backend import WorkerPasses

from .engines import (
    BLOCK,
    EXACT,
    assert_as_transformers,
    engine,
    generate,
    greedy,
    metric,
    stats,
    text,
    worker,
)

GROUP_BYTES = 2**15  # of the tiny model's two layers, in fp16


@pytest.fixture
def feeds(monkeypatch):
    """Those of each pass."""
    seen, prepare = [], WorkerPasses.prepare

    def watched(self, batch):
        prepare(self, batch)
        seen.extend([self.plan.feeds] if self.plan else [])

    monkeypatch.setattr(WorkerPasses, "prepare", watched)
    return seen


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        with engine() as llm:
            yield llm

    def test_prompts_are_read_in_chunks_beside_decoding_and_know_their_end(self, llm, feeds):
        lengths = [1, 40, 700, 12, 300]
        assert_as_transformers(generate(llm, [text(n, seed=n) for n in lengths]))
        assert any(min(f.tokens for f in one) == 1 < max(f.tokens for f in one) for one in feeds)
        assert {feed.prompt_length for one in feeds for feed in one} == set(lengths)
        assert stats(llm)["misses"] > 0

    def test_a_prefix_hit_shares_pages(self, llm):
        document = text(5 * BLOCK + 3, seed=1)  # its last full block is not all sealed
        generate(llm, [document], greedy(1))
        generate(llm, [[5]], greedy(1))  # the worker hears of an end with the next step
        before = stats(llm)["host_bytes"]
        prompts = [document + text(9), document[: 2 * BLOCK + 1], document[:BLOCK] + text(20)]
        outputs = generate(llm, prompts)
        assert [o.num_cached_tokens for o in outputs] == [5 * BLOCK, 2 * BLOCK, BLOCK]
        assert_as_transformers(outputs)
        generate(llm, [[5]], greedy(1))
        assert stats(llm)["host_bytes"] == before

    def test_several_samples_read_their_prompt_once(self, llm, feeds):
        params = SamplingParams(n=3, seed=0, max_tokens=5, logprobs=0)
        (output,) = generate(llm, [text(3 * BLOCK + 20, seed=2)], params)
        assert len({tuple(answer.token_ids) for answer in output.outputs}) == 3
        assert_as_transformers([output], sampled=True)
        assert sum(feed.tokens for one in feeds for feed in one) == 3 * BLOCK + 3 * (20 + 4)

    def test_tenants_share_nothing(self, llm):
        prompt = text(BLOCK + 9, seed=3)
        cached = [generate(llm, [prompt], greedy(1), cache_salt=salt)[0] for salt in "aba"]
        assert [output.num_cached_tokens for output in cached] == [0, 0, BLOCK]


def test_without_prefix_caching_an_ended_request_holds_nothing():
    with engine(enable_prefix_caching=False, block_size=None) as llm:
        assert_as_transformers(generate(llm, [text(600)] * 2, greedy(2)))
        generate(llm, [[5]], greedy(1))
        assert stats(llm)["host_bytes"] <= 2 * GROUP_BYTES  # that last request's spare groups


def test_rows_and_the_chunk_shrink_to_what_fits_and_other_requests_wait(feeds):
    ours = EXACT | {"resident": 2048}
    defaults = {"max_num_seqs": None, "max_num_batched_tokens": None}
    with engine(ours=ours, kv_cache_memory_bytes=12 * 2**20, **defaults) as llm:
        rows = stats(llm)["rows"]
        assert 1 < rows < 6
        assert_as_transformers(generate(llm, [text(30, seed) for seed in range(7)], greedy(3)))
        assert max(map(len, feeds)) == rows
        assert stats(llm)["device_bytes"] <= stats(llm)["device_limit"] <= 12 * 2**20
        chunk = worker(llm).model_runner.max_num_tokens
        assert_as_transformers(generate(llm, [text(1500), text(1500, seed=1)], greedy(1)))
        assert max(sum(feed.tokens for feed in one) for one in feeds) == chunk < 3000


@pytest.mark.parametrize("overlapped", [False, True], ids=["in turn", "async scheduling"])
def test_rejected_drafts_are_taken_back(overlapped, feeds):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
    with engine(speculative_config=drafts, async_scheduling=overlapped) as llm:
        prompts = [text(2 * BLOCK - 6), text(BLOCK + 75, seed=1)]  # past a block, and a seal
        outputs = generate(llm, prompts, greedy(10))
        assert_as_transformers(outputs)
        proposed = metric(llm, "spec_decode_num_draft_tokens")
        assert proposed > metric(llm, "spec_decode_num_accepted_tokens")
        assert worker(llm).passes.cache.events["rollback"]
        (later,) = generate(llm, [prompts[0] + list(outputs[0].outputs[0].token_ids)], greedy(2))
        assert later.num_cached_tokens == 2 * BLOCK
        assert_as_transformers([later])


def test_a_compiled_model_after_vllms_own_warm_up(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # Dynamo, without Inductor's C++
    with engine(enforce_eager=False) as llm:
        assert worker(llm).passes.cache.free_rows == 4
        assert_as_transformers(generate(llm, [text(300), text(5)], greedy(3)))


def test_200_requests_with_aborts_and_preemptions_stay_within_ram():
    limit, draw = 54 * GROUP_BYTES, random.Random(0)
    settings = {
        "max_model_len": 512,
        "max_num_batched_tokens": 512,
        "scheduling_policy": "priority",
    }
    with engine(ours=EXACT | {"ram": limit}, **settings) as llm:
        core, finished, sent, aborted = llm.llm_engine, [], 0, 0
        arena = next(iter(worker(llm).passes.cache.layers.values())).store.arena
        while sent < 200 or core.has_unfinished_requests():
            while sent < 200 and core.get_num_unfinished_requests() < 7:
                length = draw.randint(2, 3) * BLOCK - draw.randint(0, 1)  # an answer needs a block
                shared = draw.randint(0, length)
                prompt = text(length, draw.randrange(3))[:shared] + text(length, 9 + sent)[shared:]
                params, priority = greedy(draw.randint(1, 4)), draw.randrange(3)
                core.add_request(str(sent), {"prompt_token_ids": prompt}, params, priority=priority)
                sent += 1
            for output in core.step():
                if output.finished:
                    finished.append(output)
                elif draw.random() < 0.12:
                    core.abort_request([output.request_id])
                    aborted += 1
            llm.collective_rpc("kvstream_check")
            assert sum(chunk.pages.nbytes for chunk in arena._chunks) <= limit
        assert len(finished) + aborted == 200 and aborted > 10
        assert metric(llm, "num_preemptions") > 10 and metric(llm, "prefix_cache_hits") > 10 * BLOCK
        assert limit / 2 < stats(llm)["host_limit"] <= limit
        assert_as_transformers(finished)
