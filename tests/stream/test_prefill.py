"""Calls of more than 16 tokens."""

from dataclasses import replace

import pytest
import torch

from kvstream_torch import KVStream, dump_kv_select, read_trace
from kvstream_torch._stream.prefill import fused, tiling
from kvstream_torch.kernels.layout import FORMATS
from tests.helpers import (
    BACKENDS,
    FAST_BACKENDS,
    decode,
    dense_attention,
    filled,
    part,
    random_qkv,
    relative_error,
    same_bits,
)
from tests.stream.test_accuracy import LIMITS


def looking_back(tokens, distance, **shape):
    """Each query attends to the cell `distance` before it, as a head that copies does."""
    q, k, v = random_qkv(tokens, dim=64, **shape)
    k *= 8 / k.norm(dim=-1, keepdim=True)
    q[:, :, distance:] = 3 * k[:, :, :-distance].repeat_interleave(q.shape[1] // k.shape[1], 1)
    return q, k, v


@pytest.mark.parametrize("backend", [*FAST_BACKENDS, "reference"])
@pytest.mark.parametrize("format", FORMATS)
def test_tiles_find_the_cells_that_matter_and_read_few_others(backend, format):
    q, k, v = qkv = looking_back(4400, 3000, backend=backend)
    stream = filled(qkv, 4000, format=format, budget=256, threshold=1e-4, backend=backend)
    error = relative_error(decode(stream, qkv, 400), dense_attention(q[:, :, 4000:], k, v))
    assert error < LIMITS[format]
    assert stream._prefill_cells < 1200  # four budgets, and the window


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_long_call_is_sparse_within_itself(backend, dtype):
    shape = {"heads": 1, "members": 5, "dtype": dtype, "backend": backend}
    q, k, v = qkv = looking_back(3000, 1000, **shape)
    stream = KVStream(1, 64, budget=256)
    out = stream(*qkv)[:, :, -200:]
    assert relative_error(out, dense_attention(q[:, :, -200:], k, v)) < 0.02
    assert stream._prefill_cells < 1150  # dense attention's is 1500


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_the_last_query_selects_for_itself(backend):
    q, k, v = qkv = looking_back(4128, 3000, members=1, backend=backend)
    q[:, :, -1] = 3 * k[:, :, 100]  # no sample of its tile looks there
    out = decode(filled(qkv, 4000, budget=256), qkv, 128)
    assert relative_error(out[:, :, -1], v[:, :, 100]) < 0.02


def test_a_prompts_ending_takes_more_pages_however_it_is_chunked():
    qkv, cells = random_qkv(7168, heads=1), []
    for chunk in (1024, 2048):
        stream = filled(qkv, 1024, budget=256, threshold=0.9)
        stream._prompt_length = 7168
        decode(stream, part(qkv, 0, 3072), chunk)
        body = stream._prefill_cells
        decode(stream, qkv, chunk)
        cells.append((body, (3 * stream._prefill_cells - body) / 2))
    assert cells[0] == pytest.approx(cells[1], abs=1)
    assert cells[0][0] < 256 and cells[0][1] == pytest.approx(cells[0][0] + 256 * 7 / 8, abs=1)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_half_the_samples_find_the_cells_that_matter_in_a_long_prompts_body(backend):
    q, k, v = qkv = looking_back(20_256, 9000, heads=1, members=4, backend=backend)
    stream, samples = filled(qkv, 20_000, budget=256), []
    store = stream._layer.store

    def weigh_tiles(*args, weigh=store.kernels.weigh_tiles):
        samples.append(args[-1].q.shape[2])
        return weigh(*args)

    store.kernels = replace(store.kernels, weigh_tiles=weigh_tiles)
    out = decode(stream, qkv, 256)
    assert samples == [32, 64, 16]  # a tile, one in the ending, and the last query
    assert relative_error(out, dense_attention(q[:, :, 20_000:], k, v)) < 0.02


def test_the_threshold_spares_the_heads_that_need_little():
    sharp, flat, cells = looking_back(4200, 3000), random_qkv(4200, dim=64), []
    for qkv, threshold in ((sharp, 1e-3), (flat, 1e-3), (sharp, 0)):
        stream = filled(qkv, 4000, budget=1024, threshold=threshold)
        stream._prompt_length = 100_000  # a prompt's ending takes more
        decode(stream, qkv, 200)
        cells.append(stream._prefill_cells)
    assert cells[0] < 1024 and cells[1] == cells[2] > 2048


def test_the_ending_of_a_prompt_takes_a_whole_budget():
    qkv, cells = looking_back(4200, 3000), []
    for length in (4200, 100_000):
        stream = filled(qkv, 4000, budget=1024, threshold=0.1)
        stream._prompt_length = length
        decode(stream, qkv, 200)
        cells.append(stream._prefill_cells)
    assert cells[0] > 1024 > 2 * cells[1]


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("options", [{"budget": 1024}, {"budget": 256, "prefill": "dense"}])
def test_within_the_budget_or_when_dense_every_cell_is_attended(backend, options):
    qkv = random_qkv(1000, dim=40, backend=backend)
    stream = KVStream(2, 40, format="fp16", **options)
    assert relative_error(decode(stream, qkv, [40, 600, 360]), dense_attention(*qkv)) < 0.001
    assert stream._prefill_cells == 500.5


def test_a_long_past_streams_to_the_result_of_a_short_one(monkeypatch):
    qkv = random_qkv(2300)
    expanded = decode(filled(qkv, 2000, prefill="dense"), qkv, 300)
    monkeypatch.setattr(fused, "_EXPANDED_BYTES", 0)
    monkeypatch.setattr(tiling, "_MOST_TILES", 2)
    assert 0 < relative_error(decode(filled(qkv, 2000, prefill="dense"), qkv, 300), expanded) < 1e-5


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_pool_policy_and_threads_change_no_bit(backend):
    qkv, threads, outputs = random_qkv(1500, batch=2, backend=backend), torch.get_num_threads(), []
    try:
        for count, resident, evict in ((1, 4096, "clock"), (2, 16, "lrfu"), (2, 256, "forecast")):
            torch.set_num_threads(count)
            stream = KVStream(2, 32, budget=256, resident=resident, evict=evict)
            outputs.append(decode(stream, qkv, [700, 1, 1, 300, 5, 20, 473]))
    finally:
        torch.set_num_threads(threads)
    assert all(same_bits(out, outputs[0]) for out in outputs)


def test_prefill_stays_out_of_the_counters_and_the_trace(tmp_path):
    stream = KVStream(2, 32, budget=256)
    with dump_kv_select(stream, tmp_path / "trace"):
        decode(stream, random_qkv(1000), [600, 17, 383])
    assert (stream.stats().lookups, len(read_trace(tmp_path / "trace"))) == (0, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("faulty", ["key", "value"])
@pytest.mark.parametrize(
    ("past", "tokens", "prefill"),
    [
        (0, 60, "sparse"),
        (0, 60, "dense"),
        (350, 60, "sparse"),
        (350, 60, "dense"),
        (350, 3, "sparse"),
    ],
)
def test_a_nan_or_infinity_reaches_later_outputs_and_no_earlier_one(
    backend, faulty, past, tokens, prefill
):
    q, k, v = qkv = random_qkv(past + tokens, members=1, backend=backend)
    q[..., 0], at = q[..., 0].abs(), tokens // 2
    (k if faulty == "key" else v)[0, :, past + at, 0] = q.new_tensor([torch.nan, torch.inf])
    out = decode(filled(qkv, past, budget=256, prefill=prefill, backend=backend), qkv, tokens)
    assert out[:, :, :at].isfinite().all()
    assert not out[:, :, at:].isfinite().all(-1).any()
