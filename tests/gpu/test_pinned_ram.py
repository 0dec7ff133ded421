"""How much RAM is pinned and for how long, and that rows come and go without a wait."""

from dataclasses import replace

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._stream.snapshot import imported
from tests.gpu.models import SPARSE
from tests.helpers import part, random_qkv
from tests.simulated_gpu import card
from tests.stream.packing import next_tokens, packed_cache

ON_GPU = {"backend": "triton", **SPARSE}


@pytest.fixture
def pinned():
    """The bytes that the test has pinned and not freed."""
    before = card.pinned_bytes
    return lambda: card.pinned_bytes - before


def feed(cache, inputs):
    """A pass of {row: (q, k, v)}, whose output nobody waits for."""
    packed = [torch.cat(x, 2)[0].transpose(0, 1) for x in zip(*inputs.values(), strict=True)]
    with cache.passing([(row, qkv[0].shape[2]) for row, qkv in inputs.items()]) as plan:
        for layer in cache.layers:
            cache.attend(plan, layer, *packed)


def test_a_chat_of_short_turns_pins_little_more_than_its_pages(pinned):
    card.runs_kernels = False
    cache, qkv, kept = packed_cache(1, layers=4, **ON_GPU), random_qkv(280, backend="triton"), None
    with card.counting() as counts:
        for _ in range(15):
            row = cache.admit(0, kept)
            feed(cache, {row: qkv})
            kept = cache.snapshot(row)
            cache.release(row)
    pages = sum(group.pages.nbytes for snapshot in kept.values() for group in snapshot.groups)
    assert pages <= pinned() <= 1.25 * pages  # with spare groups, and a chunk in use
    assert not counts.waits


def test_released_rows_ram_is_used_again_and_returned_when_asked(pinned):
    cache = packed_cache(2, layers=4, **ON_GPU)
    with card.counting() as counts:
        for _ in range(3):
            row = cache.admit(0)
            cache.reserve(row, 100_000)
            assert cache.stats().host_bytes <= pinned() <= 1.1 * cache.stats().host_bytes
            cache.release(row)
    assert counts.pins < 30
    cache.trim()
    assert not pinned()


@pytest.mark.parametrize("drop", [KVStream.reset, lambda stream: vars(stream).clear()])
def test_the_last_cache_returns_its_pinned_ram(pinned, drop):
    stream = KVStream(2, 32, **SPARSE)
    stream.append(*random_qkv(500, backend="triton")[1:])
    assert pinned()
    drop(stream)
    assert not pinned()


def test_sequences_come_and_go_without_a_wait():
    qkv, cache = random_qkv(500, backend="triton"), packed_cache(3, tokens=512, **ON_GPU)
    with card.counting() as counts:
        first = cache.admit(400)
        feed(cache, {first: part(qkv, 0, 400)})
        prefix = {0: cache.snapshot(first)[0].in_ram().cut(380)}
        rows = [first, cache.admit(0, prefix), cache.admit(0)]
        for _ in range(3):
            sizes = zip(rows, (1, 5, 3), strict=True)
            feed(cache, {row: next_tokens(cache, row, qkv, tokens) for row, tokens in sizes})
            cache.truncate(rows[1], cache.length(rows[1]) - 2)
        for row in rows:
            cache.release(row)
    assert not counts.waited_at


def test_pages_leave_and_return_with_no_other_wait():
    cache = packed_cache(1, **ON_GPU)

    def read():
        row = cache.admit(0)
        feed(cache, {row: random_qkv(150, backend="triton")})
        snapshot = cache.snapshot(row)[0]
        cache.release(row)
        return snapshot

    data = read().exported()
    kept = replace(data, pieces=[(pages.clone(), headers.cpu()) for pages, headers in data.pieces])
    assert kept.pieces[0][0].equal(data.pieces[0][0])
    read()  # its kernels write the same groups, which are then free again
    back = imported(kept, cache.layers[0].options, torch.device("cuda", 0))
    assert back.pieces()[0][0].equal(kept.pieces[0][0])
