"""The sizes that are chosen, and the advice where none fit."""

from functools import cache

import pytest
import torch

from kvstream_torch import plan
from kvstream_torch._base.advice import naming_flags
from kvstream_torch._base.options import Options
from kvstream_torch._memory import machine
from kvstream_torch._memory.choose import choose, grown, least_job
from kvstream_torch._memory.shapes import Shapes, outline
from kvstream_torch._memory.weights import Weights
from tests.hf.models import tiny
from tests.memory.models import FOUR_BITS, GEMMA_27B, LLAMA_8B, QWEN_9B, QWEN_27B, quantised

K, MIB, GIB = 2**10, 2**20, 2**30


@cache
def llama():
    return outline(LLAMA_8B)


def on_a_gpu(model, gib, **given):
    card = machine.Machine(int(gib * GIB * machine.USABLE), 32 * GIB)
    settings = card, torch.bfloat16, Options()
    least = least_job(Shapes(model), Weights(model, elsewhere=True), *settings, given)
    assert least.fits
    return grown(least)


@pytest.mark.parametrize(
    ("config", "context", "users"),
    [(GEMMA_27B, 128 * K, 1), (QWEN_27B, 128 * K, 1), (QWEN_9B, MIB, 1), (QWEN_9B, 128 * K, 4)],
)
def test_with_only_a_context_these_fit_24_gb_and_their_prompts_are_kept(config, context, users):
    job = on_a_gpu(outline(config), 24, context=context)
    sizes = job.sizes
    assert job.fits and sizes.rows >= users and sizes.capacity >= users * context
    assert users * job.kept_prompt_bytes <= sizes.reuse_ram <= sizes.ram <= 32 * GIB
    assert job.kept_sketch_bytes <= sizes.reuse_device and sizes.chunk >= 2048


@pytest.mark.parametrize(("gpu", "chunk"), [("200g", 8192), (None, 1024)])
def test_ample_memory_gives_the_largest_sizes(gpu, chunk):
    planned = plan(llama(), "128k", device_memory=gpu, ram="256g", device="cpu", dtype="float32")
    assert (planned.most_parallel, planned.prefill_chunk, planned.resident) == (8, chunk, 32768)
    assert planned.capacity == 8 * 128 * K
    assert planned.reuse_ram > 64 * GIB and planned.reuse_device >= GIB // 2
    assert planned.weight_copy_bytes == (0 if gpu else 2 * 7_504_658_432)
    assert bool(planned.device_bytes) == bool(gpu)


def test_sizes_are_given_up_in_order_and_the_context_last():
    model = outline(GEMMA_27B)
    ends = {"resident": (8192, 32768), "rows": (1, 8), "chunk": (512, 8192)}
    seen = [on_a_gpu(model, gib).sizes for gib in (18.5, 20, 22, 24, 28, 32, 50)]
    for sizes in seen:
        assert all(low <= getattr(sizes, name) <= high for name, (low, high) in ends.items())
        assert sizes.context == 128 * K or (sizes.rows, sizes.chunk) == (1, 512)
        assert sizes.resident == 8192 or (sizes.rows, sizes.chunk) == (8, 8192)
    assert seen[0].context < 128 * K and seen[-1].resident == 32768


def test_a_million_tokens_of_an_8b_model_fit_24_gb():
    assert plan(llama(), 1_000_000, device_memory="24g", ram="96g").fits


def test_a_given_size_rules():
    given = {"context": 5000, "rows": 11, "chunk": 300, "resident": 512}
    given |= {"ram": 3 * GIB, "reuse_ram": 0, "reuse_device": 5}
    assert vars(on_a_gpu(llama(), 24, **given).sizes).items() >= given.items()
    assert on_a_gpu(llama(), 24, ram="1g").sizes.context < 16 * K
    assert on_a_gpu(llama(), 24, context="8k", ram="1g").sizes.reuse_ram == GIB


@pytest.mark.parametrize(
    ("device_memory", "ram", "given", "changed"),
    [
        ("24g", "64g", {}, []),
        ("19g", "64g", {"resident": "32k"}, ["resident"]),
        ("24g", "64g", {"reuse_device": "8g"}, ["reuse_device"]),
        ("24g", "64g", {"parallel": 16}, ["parallel"]),
        ("19g", "64g", {"prefill_chunk": "16k"}, ["prefill_chunk"]),
        ("80g", "14g", {}, ["format"]),
    ],
)
def test_the_remedy_is_the_least_harmful_that_fits(device_memory, ram, given, changed):
    job = llama(), "256k", 1, device_memory, ram
    planned = plan(*job, **given)
    assert (planned.fits, list(planned.changes)) == (not changed, changed)
    assert planned.changes_output == bool({"prefill_chunk", "format"} & {*changed})
    assert plan(*job, **given | planned.changes).fits
    for name in {"resident", "prefill_chunk", "parallel"} & set(changed):
        assert not plan(*job, **{name: 2 * planned.changes[name]}).fits


def test_when_nothing_fits_and_the_longest_context():
    planned = plan(llama(), "2m", device_memory="24g", ram="16g")
    assert (planned.fits, planned.changes, planned.flags) == (False, None, None)
    assert "1,048,576" in planned.notes[0]
    for more, fits in ((0, True), (1, False)):
        assert plan(llama(), planned.longest_context + more, 1, "24g", "16g").fits == fits
    assert plan(llama(), 100, device_memory="8g").longest_context == 0


def test_a_model_in_four_bits_is_planned_as_its_checkpoint_is():
    job = "128k", 1, "8g", "64g"
    real = plan(quantised(LLAMA_8B, FOUR_BITS), *job)
    assert plan(llama(), *job, bits=4) == plan(llama(), *job).four_bit == real
    assert real.four_bit is None and real.weights_fit


def test_a_refusal_names_the_limit_that_is_too_low_and_no_format(monkeypatch):
    def refusal(**sizes):
        with pytest.raises(MemoryError) as raised:
            choose(tiny(), Options(), context=4096, **sizes)
        return str(raised.value)

    assert "give ram='2m', or keep to" in refusal(ram="1m")
    with naming_flags():
        assert "give --ram 2m, or keep to" in refusal(ram="1m")
    monkeypatch.setattr(machine, "available_ram", lambda: 16 * MIB - machine.held_ram())
    assert "; give rows=" in refusal(rows=64)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("a/name", 9), "AutoConfig"), ((LLAMA_8B, 0), "context"), ((LLAMA_8B, 9, 1, "x"), "device")],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        plan(*arguments)
