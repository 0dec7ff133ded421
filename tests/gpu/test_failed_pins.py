"""When no more RAM can be pinned, every answer still comes, if more slowly."""

import warnings

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from kvstream_torch._stream import arena, sealing
from tests.cli.serving import serving
from tests.gpu.models import HYBRID, SPARSE, SPARSE_FLAGS, model_of
from tests.helpers import part, random_qkv, relative_error
from tests.hf.models import generated_logits, logits, prompt
from tests.simulated_gpu import card
from tests.stream.packing import packed_cache, run_pass

pytestmark = pytest.mark.filterwarnings("ignore:RAM could not be pinned")


def under_each_failure(journey, samples):
    """Lets pinning fail from each of so many points on, evenly spread over the journey's pins."""
    with card.counting() as counts:
        expected = journey()
    for pins in sorted({counts.pins * at // samples for at in range(samples)}):
        torch.accelerator.empty_host_cache()
        card.pins_left = pins
        with card.counting() as failing:
            assert relative_error(journey(), expected) < 1e-3, pins
        assert failing.refused_pins


@pytest.mark.parametrize("samples", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_rows_snapshots_and_sealed_prefixes(samples):
    qkv = random_qkv(300, backend="triton")

    def journey():
        cache = packed_cache(3, backend="triton", **SPARSE)
        layer, first = cache.layers[0], cache.admit(290)
        run_pass(cache, {first: part(qkv, 0, 290)})
        kept = cache.snapshot(first)[0].in_ram().cut(280)
        groups = sealing.sealed_prefix(layer, first, 290, 272)
        sealed = sealing.resumed(layer, sealing.first_cells(layer, first), groups, 272)
        rows = [first, *(cache.admit(0, {0: snapshot}) for snapshot in (kept, sealed))]
        out = run_pass(cache, {row: part(qkv, 290, 291 + row) for row in rows})
        cache.check()
        return torch.cat([*out.values()], 2).cpu()

    under_each_failure(journey, samples)


@pytest.mark.parametrize("samples", [2, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["cache", "enable"])
def test_generating(way, samples):
    model, ids = model_of(), prompt(160, batch=2).cuda()
    ids[0, :9] = 0

    def journey():
        if way == "cache":
            return generated_logits(model, StreamingCache(model, **SPARSE), ids, tokens=3).cpu()
        with enable(model, **SPARSE, reuse_device=0):
            answers = [generated_logits(model, None, ids[:, :end], tokens=3) for end in (150, 160)]
        return torch.cat(answers).cpu()

    under_each_failure(journey, samples)


@pytest.mark.parametrize("samples", [2, pytest.param(16, marks=pytest.mark.slow)])
def test_saving_and_loading(samples, tmp_path):
    model, ids = model_of(HYBRID), prompt(161).cuda()

    def journey():
        logits(model, cache := StreamingCache(model, **SPARSE), ids[:, :-1])
        cache.save(tmp_path / "cache")
        loaded = StreamingCache.load(tmp_path / "cache", model, **SPARSE)
        return logits(model, loaded, ids[:, -1:]).cpu()

    under_each_failure(journey, samples)


@pytest.mark.parametrize("samples", [2, pytest.param(16, marks=pytest.mark.slow)])
def test_the_server_goes_on(samples, folders, tmp_path):
    """Each prompt is new, and is asked twice, so that it is kept and then resumed."""
    room = "--context", 256, "--parallel", 2, "--reuse-dir", tmp_path
    with serving(folders(), *SPARSE_FLAGS, *room, "--device", "cuda") as server:

        def answers(salt):
            fields = {"max_tokens": 3, "extra_body": {"cache_salt": salt}}
            replies = [server.complete("A menu. " * 20 + end, **fields) for end in ".?"]
            assert replies[1].usage.prompt_tokens_details.cached_tokens
            return [reply.choices[0].text for reply in replies]

        with card.counting() as counts:
            expected = answers("first")
        for at in range(samples):
            card.pins_left = counts.pins * at // samples
            with card.counting() as failing:
                assert answers(str(at)) == expected
            assert failing.refused_pins


def test_the_fast_kernels_return_once_the_unpinned_pages_have_gone():
    qkv, cache = random_qkv(200, backend="triton"), packed_cache(1, 512, backend="triton", **SPARSE)
    arena._warn_unpinned.cache_clear()
    for pins_left, replayable in ((0, False), (10**6, True)):
        card.pins_left, row = pins_left, cache.admit(200)
        with warnings.catch_warnings(record=True, action="always") as said:
            run_pass(cache, {row: qkv})
        assert cache.replayable == replayable
        assert sum("pinned" in str(each.message) for each in said) == (not replayable)
        cache.release(row)
