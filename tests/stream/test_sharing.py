"""Forks, and the memory that streams hold, share and give back."""

import weakref

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._base import ram
from kvstream_torch._stream import arena
from tests.helpers import SPARSE, decode, filled, part, random_qkv, relative_error, same_bits
from tests.stream.packing import next_tokens, packed_cache, run_pass


def test_reading_gives_every_position_with_zeros_at_padding():
    _, k, v = random_qkv(5000, batch=2, dim=24)
    real = torch.stack([torch.ones(5000, dtype=torch.bool), torch.rand(5000) > 0.3])
    stream = KVStream(2, 24, format="fp16")
    stream.append(k, v, real)
    assert stream._rows.padded() and torch.equal(stream._real(), real)
    for read, given in zip(stream._read(), (k, v), strict=True):
        assert relative_error(read, given * real[:, None, :, None]) < 1e-3
        assert torch.equal(read[0, :, -64:], given[0, :, -64:])
    whole = torch.stack(stream._read(), 2)[0]
    for start, count in ((0, 7), (9, 100), (77, 4500), (4850, 150), (4990, 10)):
        piece = torch.empty(2, 2, count, 24)
        stream._layer.store.read(0, 5000, start, piece)
        assert torch.equal(piece, whole[:, :, start : start + count])


def test_padding_in_a_steps_mask_is_seen():
    stream = filled(random_qkv(20), 20)
    for real in (True, False):
        stream(*random_qkv(1), mask=torch.tensor([[real]]))
        assert stream._rows.padded() != real


@pytest.fixture(autouse=True)
def own_arenas(monkeypatch):
    monkeypatch.setattr(arena, "_arenas", weakref.WeakValueDictionary())


@pytest.mark.parametrize("length", [655, 650, 300])
def test_a_snapshot_goes_on_as_its_original_would(length):
    qkv = random_qkv(720)
    original = filled(qkv, 650, **SPARSE)
    original(*part(qkv, 650, 655))
    snapshot = original._snapshots()[0].in_ram().cut(length)
    fresh, used = KVStream(1, 8, **SPARSE), filled(other := random_qkv(1000), 990, **SPARSE)
    decode(used, other)
    original.truncate(length)
    expected = decode(original, qkv, 5)
    for stream in (fresh, used):
        stream._hold([snapshot])
        assert same_bits(decode(stream, qkv, 5), expected)
        stream._check()


def test_snapshots_of_different_lengths_make_a_padded_batch():
    qkv, lengths = random_qkv(620, batch=2), (600, 411)
    alone = [filled([t[[row]] for t in qkv], n, **SPARSE) for row, n in enumerate(lengths)]
    batch = KVStream(2, 32, **SPARSE)
    batch._hold([stream._snapshots()[0] for stream in alone])
    assert batch._real().sum(1).tolist() == [600, 411] and batch._real()[1, -411:].all()
    out = batch(*part(qkv, 600, 605))
    for row, stream in enumerate(alone):
        assert same_bits(out[[row]], stream(*(t[[row]] for t in part(qkv, 600, 605))))
    batch._hold([])
    assert batch.length == batch.stats().host_bytes == 0
    batch._check()


def mapped_groups(snapshots):
    return sum(len(chunk.pages) for chunk in {g.chunk for s in snapshots for g in s.groups})


def test_snapshots_keep_little_that_they_do_not_use():
    original = KVStream(2, 32)
    original.reserve(100_000)
    original.append(*random_qkv(8192)[1:])
    chunks = weakref.WeakSet(group.chunk for group in original._layer.store.groups[0])
    (whole,) = original._snapshots()
    del original
    assert len(chunks) == 2 and mapped_groups([whole]) == 128
    half = whole.cut(4096)
    assert len(whole.blocks() | half.blocks()) == len(whole.groups) + 2
    del whole
    assert len(chunks) == 1 and mapped_groups([half]) == 64


def test_groups_are_used_again_once_nothing_holds_them():
    qkv = random_qkv(2000)
    stream = filled(qkv, 2000)
    kept = stream._snapshots()
    first = {(group.chunk, group.index) for group in stream._layer.store.groups[0]}
    for shared in (True, False):
        stream.truncate(300)
        stream.append(*part(qkv, 300)[1:])
        places = {(group.chunk, group.index) for group in stream._layer.store.groups[0]}
        assert (len(places & first) < 6) == shared
        kept.clear()


def test_ram_that_is_reserved_and_not_yet_used_counts_as_taken():
    before, stream = ram._promised(), KVStream(8, 128, format="fp16")
    stream.reserve(65536)
    stream.append(*torch.zeros(2, 1, 8, 8192, 128))
    assert ram._promised() - before == pytest.approx(stream.stats().host_bytes * 7 / 8, rel=0.15)
    stream.reset()
    assert ram._promised() <= before


@pytest.mark.parametrize("fail", [lambda s: s.reserve("1m"), lambda s: s.reorder([0] * 256)])
def test_an_operation_that_runs_out_of_memory_keeps_none(monkeypatch, fail):
    qkv = random_qkv(700)
    stream, untouched = (filled(qkv, 600, **SPARSE) for _ in range(2))
    before, taken, allocate = stream.stats(), [], arena.mapped

    def under_a_cap(size):
        if len(taken) == 3:
            raise MemoryError
        taken.append(weakref.ref(memory := allocate(size)))
        return memory

    with monkeypatch.context() as patch, pytest.raises(MemoryError) as caught:
        patch.setattr(arena, "mapped", under_a_cap)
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


def test_trimming_returns_the_free_groups_of_a_chunk_that_is_still_in_use():
    cache, qkv = packed_cache(1, heads=8, dim=128), random_qkv(1, heads=8, members=1, dim=128)
    stream = KVStream(8, 128)
    stream.append(*torch.randn(2, 1, 8, 4176, 128))  # one chunk of 64 groups, 8 MiB
    row = cache.admit(0, {0: stream._snapshots()[0].cut(400)})
    expected = run_pass(cache, {row: qkv})[row]
    cache.truncate(row, 400)
    del stream
    before = ram.process_bytes("RssAnon")
    cache.trim()
    assert before - ram.process_bytes("RssAnon") > 6 * 2**20
    assert same_bits(run_pass(cache, {row: qkv})[row], expected)


def test_a_group_that_a_snapshot_holds_is_not_sealed_again():
    qkv, cache = random_qkv(410), packed_cache(2, **SPARSE)
    row = cache.admit(0)
    for count in (398, 4):  # a group is sealed at 400
        run_pass(cache, {row: next_tokens(cache, row, qkv, count)})
    kept = cache.snapshot(row)
    pages = kept[0].groups[-1].pages.clone()
    cache.truncate(row, 60)
    run_pass(cache, {row: part(random_qkv(410), 60)})
    row = cache.admit(0, kept)
    cache.truncate(row, 398)
    assert cache.layers[0].store.groups[row] == kept[0].groups[:-1]
    assert kept[0].groups[-1].pages.equal(pages)
    cache.check()
