"""What kept prompts hold on a GPU, with the CPU's sketches counted as a GPU's."""

import gc
import weakref

import pytest
import torch

from kvstream_torch import enable
from kvstream_torch._reuse import offload, ram
from kvstream_torch._stream.snapshot import Snapshot
from tests.helpers import SPARSE, same_bits
from tests.hf.models import build, prompt
from tests.reuse.asking import joined
from tests.reuse.test_tiers import documents, read


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(ram, "has_own_memory", lambda device: True)


def sketch_bytes(switch):
    """Of the groups that kept sequences refer to, not as the catalog counts them."""
    layers = [each for held in switch._library._ram.catalog.blocks for each in held.layers.values()]
    groups = {group for each in layers if isinstance(each, Snapshot) for group in each.groups}
    return sum(group.digest.nbytes for group in groups)


def test_short_prompts_hold_nothing_on_the_device():
    with enable(model := build("llama")) as switch:
        for ids in documents(5, 40):
            read(model, ids)
        assert switch.stats().ram_bytes and not switch._library.device_bytes


def test_kept_sequences_keep_to_the_limit():
    model, texts = build("llama"), documents(6)
    with enable(model) as switch:
        read(model, texts[0])
        one = sketch_bytes(switch)
    with enable(model, reuse_device=one * 5 // 2) as switch:
        held = []
        for ids in texts:
            with switch.request(lambda *_: held.append(sketch_bytes(switch))):
                read(model, ids)
        assert (max(held), sketch_bytes(switch)) == (2 * one, 2 * one)
        read(model, texts[0])
        assert switch.stats().reused_tokens == 599
    with enable(model, reuse_device=one // 2) as switch:  # the newest is no exception
        read(model, texts[0])
        assert sketch_bytes(switch) == 0
        read(model, texts[0])
        assert switch.stats().reused_tokens == 599


@pytest.mark.parametrize(("family", "format"), [("llama", "q4"), ("gemma3_text", "int8")])
def test_the_limit_changes_no_bit(family, format):
    model, (a, b), answers = build(family), documents(2, 900), []
    prompts = [a, b, joined(a[:, :890], prompt(9)), joined(b[:, :400], prompt(50)), a]
    for limit in ("1g", 0):
        with enable(model, format=format, reuse_device=limit, **SPARSE) as switch:
            answers.append(torch.stack([read(model, ids) for ids in prompts]))
            assert switch.stats().reused_tokens > 1700
            assert bool(sketch_bytes(switch)) == bool(limit)
    assert same_bits(*answers)


def test_offloaded_sequences_share_a_document():
    model, document, sizes = build("llama"), prompt(3000), []
    with enable(model, reuse_device=0, format="fp16") as switch:
        for _ in range(3):
            read(model, joined(document, prompt(20)))
            sizes.append(switch.stats().ram_bytes)
    assert sizes[0] < sizes[2] < 1.5 * sizes[0]


def test_restored_groups_go_with_their_request_and_not_with_the_cycle_collector(monkeypatch):
    groups, imported = [], offload.imported

    def watched(*args):
        snapshot = imported(*args)
        groups.extend(map(weakref.ref, snapshot.groups))
        return snapshot

    monkeypatch.setattr(offload, "imported", watched)
    with enable(model := build("llama"), reuse_device=0) as switch:
        read(model, prompt(600))
        (held,) = switch._library._ram.catalog.blocks
        gc.disable()
        try:
            assert switch._library.look_up(held.scope, held.tokens).wait().length == 602
            assert groups and not any(group() for group in groups)
        finally:
            gc.enable()
