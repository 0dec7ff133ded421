"""What only a GPU would show, forced on a CPU: pinned RAM, and waits for the device."""

import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvstream_torch import KVStream
from kvstream_torch._stream import arena
from tests.helpers import SPARSE, part, random_qkv
from tests.stream.packing import next_tokens, packed_cache, run_pass


class Pinning:
    def __init__(self):
        self.blocks, self.waits, self.returns = [], 0, []

    @property
    def bytes(self):
        return sum(storage.nbytes() for block in self.blocks if (storage := block()) is not None)

    def wait(self, device):
        self.waits += 1


@pytest.fixture
def pinning(monkeypatch):
    empty, seen = torch.empty, Pinning()

    def pin(*size, pin_memory=False, **options):
        memory = empty(*size, **options)
        if pin_memory:
            assert memory.nbytes.bit_count() == 1  # torch would round it up
            seen.blocks.append(weakref.ref(memory.untyped_storage()))
        return memory

    monkeypatch.setattr(torch, "empty", pin)
    monkeypatch.setattr(arena, "_arenas", weakref.WeakValueDictionary())
    monkeypatch.setattr(arena, "needs_pinning", lambda device: True)
    monkeypatch.setattr(arena, "synchronize", seen.wait)
    monkeypatch.setattr(arena, "empty_host_cache", lambda: seen.returns.append(seen.bytes))
    return seen


def test_a_chat_of_short_turns_pins_little_more_than_its_pages(pinning):
    cache, qkv, kept = packed_cache(1, layers=8), random_qkv(70), None
    for _ in range(30):
        row = cache.admit(0, kept)
        run_pass(cache, {row: qkv})
        kept = cache.snapshot(row)
        cache.release(row)
    pages = sum(group.pages.nbytes for snapshot in kept.values() for group in snapshot.groups)
    assert pages <= pinning.bytes <= 1.25 * pages  # with spare groups, and a chunk in use
    assert not pinning.waits


def test_released_rows_ram_is_used_again_and_returned_when_asked(pinning):
    cache = packed_cache(2, layers=4)
    for _ in range(3):
        row = cache.admit(0)
        cache.reserve(row, 100_000)
        assert cache.stats().host_bytes <= pinning.bytes <= 1.1 * cache.stats().host_bytes
        cache.release(row)
    assert len(pinning.blocks) < 30 and not pinning.waits
    cache.trim()
    assert pinning.waits == 1 and pinning.returns == [0]


@pytest.mark.parametrize("drop", [KVStream.reset, lambda stream: vars(stream).clear()])
def test_the_last_cache_returns_its_pinned_ram(pinning, drop):
    """torch can return only what no tensor uses any more."""
    stream = KVStream(2, 32)
    stream.append(*random_qkv(5000)[1:])
    assert pinning.bytes and not pinning.returns
    drop(stream)
    assert pinning.waits == 1 and pinning.returns == [0]


class Reads(TorchFunctionMode):
    """Notes each call that would bring a device's value to the host."""

    WAITING = ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__index__", "equal")

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.WAITING:
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_sequences_come_and_go_without_a_wait(pinning):
    qkv, cache = random_qkv(1000), packed_cache(3, tokens=1024, **SPARSE)
    first = cache.admit(700)
    run_pass(cache, {first: part(qkv, 0, 700)})
    with Reads() as reads:
        prefix = {0: cache.snapshot(first)[0].in_ram().cut(500)}
        rows = [first, cache.admit(0, prefix), cache.admit(0)]
        for _ in range(30):
            inputs = [
                next_tokens(cache, row, qkv, n) for row, n in zip(rows, (1, 5, 3), strict=True)
            ]
            with cache.passing([(row, n) for row, n in zip(rows, (1, 5, 3), strict=True)]) as plan:
                cache.attend(
                    plan,
                    0,
                    *(torch.cat(x, 2)[0].transpose(0, 1) for x in zip(*inputs, strict=True)),
                )
            cache.truncate(rows[1], cache.length(rows[1]) - 2)
        for row in rows:
            cache.release(row)
        assert not reads.names and not pinning.waits
        cache.stats()
        assert reads.names
