"""What a user does first, on the simulated GPU and then on the CPU. The answers must agree."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from tests.cli.running import kvstream
from tests.cli.serving import serving
from tests.gpu.models import HYBRID, PLAIN, SPARSE, SPARSE_FLAGS, model_of
from tests.helpers import relative_error
from tests.hf.models import prompt
from tests.simulated_gpu import card

TEXT = "".join(f"Line {number} of the menu.\n" for number in range(19))  # 389 tokens
both_families = pytest.mark.parametrize("family", [PLAIN, HYBRID])


def on_both(journey, family, gpu="cuda"):
    """`journey(model, ids, options)` returns a list of logits. Returns the GPU's counts."""
    ids = prompt(400)
    with card.counting() as counts:
        ours = torch.cat(journey(model_of(family, gpu), ids.to(gpu), SPARSE)).cpu()
    theirs = torch.cat(journey(model_of(family, "cpu"), ids, SPARSE | {"backend": "reference"}))
    assert torch.equal(ours.argmax(-1), theirs.argmax(-1))
    assert relative_error(ours, theirs) < 1e-3
    assert counts.kernels["_attend"]
    return counts


def answer(model, ids, tokens, **more):
    more |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    mask = torch.ones_like(ids)
    return [*model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **more).logits]


@both_families
def test_generate_save_and_load(family, tmp_path):
    def journey(model, ids, options):
        cache = StreamingCache(model, **options)
        logits = answer(model, ids[:, :-8], 2, past_key_values=cache)
        assert cache.stats().misses
        cache.save(tmp_path / "cache")
        loaded = StreamingCache.load(tmp_path / "cache", model, **options)
        return [*logits, model(ids[:, -1:], past_key_values=loaded).logits[0]]

    on_both(journey, family)


@pytest.mark.parametrize(("family", "gpu"), [(PLAIN, "cuda:1"), (HYBRID, "cuda")])
def test_enable_twice_with_one_graph(family, gpu):
    def journey(model, ids, options):
        with enable(model, **options) as switch:
            logits = answer(model, ids[:, :397], 6)  # a replay seals a group, at 400
            logits += answer(model, ids, 3)
            assert switch.stats().reused_tokens > 300
        return logits

    counts = on_both(journey, family, gpu)
    assert counts.captures == 1 and counts.replays >= 5


@pytest.mark.parametrize("kept_in", ["ram", "a folder"])
def test_a_prompt_comes_back_to_the_gpu(kept_in, tmp_path):
    def journey(model, ids, options):
        folder = {"reuse_ram": 0, "reuse_dir": tmp_path / ids.device.type}
        place = {"reuse_device": 0} if kept_in == "ram" else folder
        with enable(model, **options, **place) as switch:
            logits = answer(model, ids[:, :240], 1) + answer(model, ids[:, :244], 1)
            assert switch.stats().reused_tokens > 200
        return logits

    on_both(journey, PLAIN)


@both_families
def test_the_generate_command_and_its_trace(family, folders, tmp_path):
    def run(device, *flags):
        job = "--model", folders(family), "--prompt", TEXT, "--raw", "--max-new-tokens", 3
        trace = tmp_path / f"{device}.bin"
        flags += "--device", device, "--dump-kv-select", trace
        generated = kvstream("generate", *job, *SPARSE_FLAGS, *flags)
        assert generated.status == 0, generated.err
        assert kvstream("replay", trace).status == 0
        return generated.out, trace.stat().st_size

    assert run("cuda") == run("cpu", "--kv-backend", "reference")


@both_families
def test_the_server(family, folders):
    def run(*flags):
        room = "--context", 448, "--parallel", 2
        with serving(folders(family), *SPARSE_FLAGS, *room, *flags) as server:

            def ask(text, **fields):
                return server.complete(text, max_tokens=4, **fields).choices[0]

            with ThreadPoolExecutor() as pool:
                answers = [each.text for each in pool.map(ask, [TEXT, "Hello"])]
            sampled = ask(TEXT + "?", temperature=1, top_p=0.9, seed=1, presence_penalty=1)
            return *answers, sampled.finish_reason

    with card.counting() as counts:
        ours = run("--device", "cuda")
    assert ours == run("--kv-backend", "reference")
    assert counts.kernels["_attend"]
