"""Pool size and policy change what is re-read, and never a bit of the output."""

import pytest
import torch

from kvstream_torch.kernels.layout import FORMATS
from kvstream_torch.kernels.policy import POLICIES
from tests.helpers import BACKENDS, FAST_BACKENDS, GPU, decode, filled, random_qkv, same_bits


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", FORMATS)
def test_streamed_equals_resident(backend, format):
    brief = backend == "triton" and not GPU
    heads, start, steps = (1, 398, [1, 1]) if brief else (2, 580, [1, 1, 3, 1, 8, 1, 16, 1, 1])
    qkv = random_qkv(start + sum(steps), heads=heads, backend=backend)

    def play(**pool):
        stream = filled(
            qkv, start, backend=backend, format=format, budget=256, stickiness=1, **pool
        )
        return decode(stream, qkv, steps), stream.stats()

    expected, ample = play()
    assert not ample.overflows
    for evict in POLICIES:
        for resident in (176, 16) if brief else (32768, 176, 16):  # ample, tight and overflowing
            out, stats = play(evict=evict, resident=resident)
            assert same_bits(out, expected), (evict, resident)
            assert stats.lookups == ample.lookups
            assert resident > 16 or stats.overflows
            assert resident > 176 or brief or stats.misses > ample.misses


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{"budget": None}, {"page": 4}, {}])
def test_the_invariant_holds_under_other_options(backend, dtype, options):
    qkv = random_qkv(900, batch=2, dtype=dtype, backend=backend)
    expected, *others = (
        decode(filled(qkv, 700, **{"budget": 320} | options, resident=resident, evict=evict), qkv)
        for resident, evict in ((4096, "clock"), (320, "lrfu"), (400, "forecast"), (1, "clock"))
    )
    assert all(same_bits(out, expected) for out in others)


def test_threads_and_reserved_room_change_no_bit():
    qkv, threads, outputs = random_qkv(1300, heads=1), torch.get_num_threads(), []
    try:
        for count, room in ((1, 0), (2, 0), (2, 9000)):
            torch.set_num_threads(count)
            stream = filled(qkv, 1200, budget=1024)
            stream.reserve(room)
            outputs.append(decode(stream, qkv))
    finally:
        torch.set_num_threads(threads)
    assert all(same_bits(out, outputs[0]) for out in outputs)
