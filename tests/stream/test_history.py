"""Rollback, beams, copies and reset."""

import copy

import pytest
import torch

from kvstream_torch import KVStream
from tests.helpers import (
    FAST_BACKENDS,
    SPARSE,
    decode,
    dense_attention,
    filled,
    part,
    random_qkv,
    relative_error,
    same_bits,
)

pytestmark = pytest.mark.parametrize("backend", [*FAST_BACKENDS, "reference"])


@pytest.mark.parametrize("evict", ["clock", "lrfu", "forecast"])
def test_a_rejected_draft_leaves_no_trace(backend, evict):
    qkv = random_qkv(670, backend=backend)
    options = SPARSE | {"backend": backend, "evict": evict, "format": "q4"}
    clean, drafting = (filled(qkv, 640, **options) for _ in range(2))
    for position in range(640, 670, 3):  # a group is sealed at 656
        drafting(*(3 * x for x in random_qkv(16, backend=backend)))
        drafting.truncate(position)
        step = part(qkv, position, position + 3)
        assert same_bits(drafting(*step), clean(*step))
        drafting._check()


@pytest.mark.parametrize("length", [0, 5, 16, 100, 333, 500])
def test_a_deep_truncation_refills_the_window_and_empties_stale_slots(backend, length):
    first, second = random_qkv(700, backend=backend), random_qkv(700, backend=backend)
    stream = filled(first, 695, format="fp16", budget=None, backend=backend)
    decode(stream, first)
    stream.truncate(length)
    q, k, v = (
        torch.cat([a[:, :, :length], b[:, :, length:]], 2)
        for a, b in zip(first, second, strict=True)
    )
    out = decode(stream, (q, k, v), [1, 690 - length, 9])
    assert relative_error(out[:, :, -9:], dense_attention(q[:, :, -9:], k, v)) < 0.002
    assert relative_error(out, dense_attention(q[:, :, length:], k, v)) < 0.002


@pytest.mark.parametrize("evict", ["clock", "forecast"])
def test_reordered_rows_continue_as_their_sources_would(backend, evict):
    options = SPARSE | {"backend": backend, "evict": evict}
    qkv = random_qkv(580, batch=2, backend=backend)
    stream = filled(qkv, 580, **options)
    for rows in ([1, 0], [0, 0, 1], [2, 0, 0], [1]):
        stream.reorder(rows)
        new = random_qkv(5, batch=len(rows), backend=backend)
        qkv = tuple(torch.cat([a[rows], b], 2) for a, b in zip(qkv, new, strict=True))
        expected = decode(filled(qkv, 580, **options), qkv, 5)[:, :, -5:]
        assert same_bits(stream(*new), expected)
        stream._check()


def test_beams_share_the_prompts_pages(backend):
    stream = filled(random_qkv(5000, backend=backend), 5000, backend=backend, **SPARSE)
    before = stream.stats().host_bytes
    stream.reorder([0] * 4)
    for _ in range(5):
        stream(*random_qkv(16, batch=4, backend=backend))
        stream.reorder([1, 1, 0, 3])
    assert stream.stats().host_bytes < 1.5 * before
    rows = stream._layer.store.groups
    assert all(row[70] is rows[0][70] for row in rows)


def test_a_copy_and_its_original_go_their_own_ways(backend):
    qkv = random_qkv(660, backend=backend)
    original = filled(qkv, 640, backend=backend, **SPARSE)
    original(*part(qkv, 640, 645))
    first, second = copy.deepcopy(original), copy.deepcopy(original)
    expected = decode(original, qkv, 5)
    for other in (original, first):
        other.truncate(200)
        other.append(*random_qkv(600, backend=backend)[1:])
    del original, first, other
    assert same_bits(decode(second, qkv, 5), expected)


def test_nothing_leaks_past_a_reset(backend):
    options = SPARSE | {"backend": backend, "evict": "lrfu"}
    used, fresh = KVStream(2, 32, **options), KVStream(2, 32, **options)
    decode(used, random_qkv(510, batch=2, dtype=torch.float16, backend=backend), [500, 10])
    used.reset()
    assert used.length == 0
    qkv = random_qkv(510, backend=backend)
    assert same_bits(decode(used, qkv, [500, 5, 5]), decode(fresh, qkv, [500, 5, 5]))
    assert used.stats() == fresh.stats()
