"""Forks, and the memory that streams hold, share and give back."""

import weakref

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._base import ram
from kvstream_torch._base.options import Options
from kvstream_torch._stream import arena
from kvstream_torch._stream.memory import held_bytes, planned_bytes
from tests.helpers import SPARSE, decode, filled, part, random_qkv, relative_error, same_bits


def test_reading_gives_every_position_with_zeros_at_padding():
    _, k, v = random_qkv(5000, batch=2, dim=24)
    real = torch.stack([torch.ones(5000, dtype=torch.bool), torch.rand(5000) > 0.3])
    stream = KVStream(2, 24, format="fp16")
    stream.append(k, v, real)
    assert stream._padded and torch.equal(stream._real(), real)
    for read, given in zip(stream._read(), (k, v), strict=True):
        assert relative_error(read, given * real[:, None, :, None]) < 1e-3
        assert torch.equal(read[0, :, -64:], given[0, :, -64:])
    whole = torch.stack(stream._read(), 2)[0]
    for start, count in ((0, 7), (9, 100), (77, 4500), (4850, 150), (4990, 10)):
        piece = torch.empty(2, 2, count, 24)
        stream._engine.store.read(0, start, piece)
        assert torch.equal(piece, whole[:, :, start : start + count])


def test_padding_in_a_steps_mask_is_seen():
    stream = filled(random_qkv(20), 20)
    for real in (True, False):
        stream(*random_qkv(1), mask=torch.tensor([[real]]))
        assert stream._padded != real


@pytest.mark.parametrize("length", [None, 650, 300])
def test_a_fork_goes_on_as_its_original_would(length):
    qkv = random_qkv(720)
    original = filled(qkv, 650, **SPARSE)
    original(*part(qkv, 650, 655))
    fork, taker = original._fork(length), KVStream(1, 8, **SPARSE)
    assert not fork.stats().lookups and not fork._engine.pool.data.numel()
    taker._take(fork._fork())
    original.truncate(fork.length)
    expected = decode(original, qkv, 5)
    for stream in (fork, taker):
        assert same_bits(decode(stream, qkv, 5), expected)
        stream._check()


def test_forks_keep_little_that_they_do_not_use():
    qkv, group_bytes = random_qkv(8192), 2 * 4 * Options().layout(32).page_bytes
    original = KVStream(2, 32)
    original.reserve(100_000)
    original.append(*qkv[1:])
    forks = [original._fork(), original._fork(4096)]
    assert held_bytes([original, *forks])[0] == original.stats().host_bytes
    del original
    assert held_bytes(forks)[0] == held_bytes(forks[:1])[0] == 128 * group_bytes
    assert held_bytes(forks[1:])[0] == 64 * group_bytes
    assert held_bytes(forks[1:])[1] < 64 * group_bytes
    forks[0].append(*part(qkv, 0, 100)[1:])
    assert held_bytes([forks[0]._fork()])[0] <= 132 * group_bytes


def test_groups_are_used_again_once_no_copy_holds_them():
    qkv = random_qkv(2000)
    stream = filled(qkv, 2000)
    fork, held = stream._fork(), stream.stats().host_bytes
    for shared in (True, False):
        stream.truncate(300)
        stream.append(*part(qkv, 300)[1:])
        assert (stream.stats().host_bytes > held) == shared
        fork.reset()


@pytest.mark.parametrize("fail", [lambda s: s.reserve("1m"), lambda s: s.reorder([0] * 256)])
def test_an_operation_that_runs_out_of_memory_keeps_none(monkeypatch, fail):
    qkv = random_qkv(700)
    stream, untouched = (filled(qkv, 600, **SPARSE) for _ in range(2))
    before, taken, allocate = stream.stats(), [], arena._pageable

    def under_a_cap(size):
        if len(taken) == 3:
            raise MemoryError
        taken.append(weakref.ref(memory := allocate(size)))
        return memory

    with monkeypatch.context() as patch, pytest.raises(MemoryError) as caught:
        patch.setattr(arena, "_pageable", under_a_cap)
        fail(stream)
    assert caught.tb  # a caller may try again in its handler, while the traceback lives
    assert len(taken) == 3 and not any(memory() is not None for memory in taken)
    assert stream.stats() == before
    assert same_bits(decode(stream, qkv), decode(untouched, qkv))


def test_pools_that_ram_cannot_hold_are_refused(monkeypatch):
    stream = filled(qkv := random_qkv(9001), 9000)
    decode(stream, qkv)
    monkeypatch.setattr(ram, "available_ram", lambda: 2**26)
    with pytest.raises(MemoryError, match="more RAM"):
        stream.reorder([0] * 64)
    assert stream._batch == 1
    stream._check()


@pytest.mark.parametrize("drop", [KVStream.reset, lambda stream: vars(stream).clear()])
def test_pinned_ram_goes_back_to_the_system(monkeypatch, drop):
    """torch can return only what no tensor uses any more."""
    empty, pinned, in_use = torch.empty, [], []

    def pin(*size, pin_memory=False, **options):
        memory = empty(*size, **options)
        pinned.extend([weakref.ref(memory.untyped_storage())] * pin_memory)
        return memory

    monkeypatch.setattr(torch, "empty", pin)
    monkeypatch.setattr(
        arena, "empty_host_cache", lambda: in_use.append(sum(r() is not None for r in pinned))
    )
    stream = filled(random_qkv(20), 20)
    stream._engine.store.arena.pinned = True
    stream.append(*random_qkv(5000)[1:])
    assert len(pinned) == 3 and not in_use
    drop(stream)
    assert in_use == [2, 1, 0]


@pytest.mark.parametrize("tokens", [40, 2100, 9000])
@pytest.mark.parametrize(
    "options",
    [{}, {"format": "q4", "resident": 4096, "evict": "lrfu"}, {"budget": None, "page": 4}],
)
def test_the_plan_is_near_the_stats(tokens, options):
    qkv = random_qkv(tokens, batch=2, members=3, dim=40, dtype=torch.float16)
    stream = KVStream(2, 40, **options)
    for start in range(0, tokens - 1, 256):
        stream.append(*part(qkv, start, min(start + 256, tokens - 1))[1:])
    decode(stream, qkv)
    host, device = planned_bytes(Options.parse(**options), 2, 40, 6, torch.float16, 2, tokens)
    assert host == stream.stats().host_bytes
    assert device == pytest.approx(stream.stats().device_bytes, rel=0.07)
