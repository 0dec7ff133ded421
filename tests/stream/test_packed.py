"""Sequences that come and go. Each gives the bits that it would give alone in a KVStream."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._base import ram
from kvstream_torch.kernels.triton.launch import Entry
from tests.helpers import BACKENDS, GPU, SPARSE, filled, part, random_qkv, same_bits
from tests.kernels.sanitizer import sanitized
from tests.stream.packing import next_tokens, pack, packed_cache, run_pass
from tests.stream.test_interrupts import failures, run_failing


def admit(cache, stream, prompt_length=0):
    return cache.admit(prompt_length, dict.fromkeys(cache.layers, stream._snapshots()[0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_mix_of_rows_gives_each_the_bits_it_has_alone(backend):
    options = {"budget": 256, "resident": 96, "evict": "lrfu", "backend": backend}
    starts = [335, 20, 398, 290]  # two of them seal on the way
    sequences = [random_qkv(460, heads=1, backend=backend) for _ in starts]
    alone = [filled(qkv, start, **options) for qkv, start in zip(sequences, starts, strict=True)]
    passes = [({2: 1, 0: 1}, 3), ({3: 40, 2: 3, 1: 1, 0: 2}, None), ({0: 1, 1: 2, 2: 1}, None)]
    with sanitized() if backend == "triton" and not GPU else nullcontext():
        cache = packed_cache(5, heads=1, **options)
        rows = []
        for qkv, start, stream in zip(sequences, starts, alone, strict=True):
            rows.append(admit(cache, filled(qkv, start, **options), 330))
            stream._prompt_length = 330
        outputs = []
        for counts, pad_to in passes:
            inputs = {
                rows[n]: next_tokens(cache, rows[n], sequences[n], c) for n, c in counts.items()
            }
            outputs.append((inputs, run_pass(cache, inputs, pad_to, softcap=20.0)))
    cache.check()
    for inputs, output in outputs:
        for row, qkv in inputs.items():
            assert same_bits(output[row], alone[rows.index(row)](*qkv, softcap=20.0))
    for counter in ("lookups", "misses"):
        assert getattr(cache.stats(), counter) == sum(getattr(s.stats(), counter) for s in alone)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_padded_pass_of_drafts(backend):
    options = SPARSE | {"backend": backend}
    qkv, cache = random_qkv(410, heads=1, backend=backend), packed_cache(3, 512, heads=1, **options)
    alone = [filled(qkv, start, **options) for start in (398, 30)]
    rows, counts = [admit(cache, stream) for stream in alone], (3, 1)
    inputs = [next_tokens(cache, row, qkv, count) for row, count in zip(rows, counts, strict=True)]
    lines = [pack([own], 4 - count) for own, count in zip(inputs, counts, strict=True)]
    lines.append([torch.full_like(x, torch.nan) for x in lines[0]])
    with cache.passing([], 3, 4) as idle:
        pass
    with cache.passing(list(zip(rows, counts, strict=True)), 3, 4) as plan:
        out = cache.attend(plan, 0, *map(torch.cat, zip(*lines, strict=True))).unflatten(0, (3, 4))
    assert [s.step for s in plan.steps[out.device]] == [s.step for s in idle.steps[out.device]]
    for line, stream, own, count in zip(out, alone, inputs, counts, strict=False):
        assert same_bits(line[:count].transpose(0, 1)[None], stream(*own))
        assert not line[count:].any()
    assert not out[2].any()
    cache.check()


@pytest.mark.parametrize("read", [1200, 240, 1])
def test_no_later_token_sways_an_output_that_is_read(read):
    qkv, outputs = random_qkv(1200), []
    for inputs in (qkv, [torch.cat([x[:, :, :1000], -3 * x[:, :, 1000:]], 2) for x in qkv]):
        cache = packed_cache(1, threshold=0.02, **SPARSE)
        row = cache.admit(100_000)
        with cache.passing([(row, 1200)], causal={row: read}) as plan:
            outputs.append(cache.attend(plan, 0, *pack([inputs]))[:1000])
    assert same_bits(*outputs) == (read > 1)


def test_a_rank_that_holds_the_second_head_samples_as_the_whole_layer_does():
    qkv, outputs = random_qkv(1204, members=1), []
    for heads, first_head in ((2, 0), (1, 1), (1, 0)):
        cache = packed_cache(1, heads=heads, first_head=first_head, budget=256)
        row, own = cache.admit(1200), [x[:, -heads:] for x in qkv]
        parts = [run_pass(cache, {row: next_tokens(cache, row, own, n)})[row] for n in (1200, 4)]
        outputs.append([out[:, -1] for out in parts])
    for whole, second, misnumbered in zip(*outputs, strict=True):
        assert same_bits(second, whole) and not same_bits(misnumbered, whole)


@pytest.mark.gpu
def test_decoding_rows_take_the_same_launches_at_the_same_addresses(monkeypatch):
    """So a graph that was captured on an idle pass is good for any later sequences."""
    cache, launches = packed_cache(4, tokens=1024, heads=1, backend="triton", budget=256), []
    qkv = random_qkv(700, heads=1, backend="triton")
    snapshot = filled(qkv, 600, backend="triton", budget=256)._snapshots()[0]
    inputs = [x[0, :, :4].transpose(0, 1) for x in qkv]
    out = torch.empty_like(inputs[0], memory_format=torch.contiguous_format)

    def record(kernel, grid):
        def launch(*args, **options):
            values = [x.data_ptr() if torch.is_tensor(x) else x for x in args]
            launches[-1].append((kernel.name, grid, values, options))

        return launch

    def one_pass(rows, pad_to=4):
        launches.append([])
        with (
            cache.passing([(row, 1) for row in rows], pad_to) as plan,
            monkeypatch.context() as patch,
        ):
            patch.setattr(Entry, "__getitem__", record)
            cache.attend(plan, 0, *inputs, out=out)

    one_pass([])
    for length in (600, 10, 333):
        rows = [cache.admit(0, {0: snapshot.cut(length + n)}) for n in (0, -5, -9)]
        one_pass(rows[::-1])
        for row in rows:
            cache.release(row)
    assert len(launches[0]) == 7 and all(each == launches[0] for each in launches)
    rows = [cache.admit(0) for _ in range(4)]
    for count in (1, 4):
        one_pass(rows[:count], None)
        assert len(launches[-1]) == 7


def test_a_released_row_starts_as_a_new_one_and_shared_pages_outlive_it():
    qkv, cache = random_qkv(900), packed_cache(2, evict="forecast", **SPARSE)
    first = cache.admit(800)
    for count in (800, 3, 1):
        run_pass(cache, {first: next_tokens(cache, first, qkv, count)})
    held = cache.stats().host_bytes
    second = cache.admit(0, cache.snapshot(first))
    assert cache.stats().host_bytes == held and not cache.free_rows
    with pytest.raises(RuntimeError, match="rows are in use"):
        cache.admit(0)
    expected = run_pass(cache, {first: part(qkv, 804, 810)})[first]
    cache.release(first)
    again = cache.admit(0, cache.snapshot(second))
    assert again == first
    out = run_pass(cache, dict.fromkeys((second, again), part(qkv, 804, 810)))
    assert same_bits(out[second], expected) and same_bits(out[again], expected)
    for row in (second, again):
        cache.release(row)
    lookups, before = cache.stats().lookups, cache.stats().device_bytes
    cache.trim()
    cache.check()
    assert (cache.stats().host_bytes, cache.stats().lookups) == (0, lookups)
    assert cache.stats().device_bytes < before - 2 * 2 * 256 * 64


@pytest.mark.parametrize("prefill", ["sparse", "stepwise"])
def test_later_readers_of_the_same_keys(prefill):
    qkv, options = random_qkv(700), SPARSE | {"prefill": prefill}
    cache, stream = packed_cache(1, **options), filled(qkv, 500, **options)
    row, stream._prompt_length = admit(cache, stream, 600), 600
    for count in (100, 4, 1):
        q, k, v = next_tokens(cache, row, qkv, count)
        with cache.passing([(row, count)]) as plan:
            for reader, own in enumerate((q, -q)):
                inputs = (x[0].transpose(0, 1) for x in (own, k, v))
                out = cache.attend(plan, 0, *inputs, reader=reader).transpose(0, 1)[None]
                assert same_bits(out, stream._attend(own, (k, v), *[None] * 5, reader))
    cache.check()


def test_mistakes_are_named_and_change_nothing(monkeypatch):
    cache = packed_cache(2, tokens=2**17, layers=4, dim=128)
    row, q = cache.admit(10), torch.zeros(1, 4, 128)
    for message, mistake in (
        ("each row once", lambda: cache.begin([(row, 1), (row, 1)])),
        ("holds no sequence", lambda: cache.begin([(1, 1)])),
        ("past this cache's", lambda: cache.begin([(row, 2**17 + 1)])),
        ("pad_to", lambda: cache.begin([(row, 2)], pad_to=2)),
        ("another format", lambda: admit(cache, filled(random_qkv(9), 9))),
    ):
        with pytest.raises(ValueError, match=message):
            mistake()
    with pytest.raises(ValueError, match="2 KV heads"), cache.passing([(row, 1)]) as plan:
        cache.attend(plan, 0, q, q, q)
    with (
        pytest.raises(RuntimeError, match=r"layers \[1, 2, 3\]"),
        cache.passing([(row, 1)]) as plan,
    ):
        cache.attend(plan, 0, q, q[:, :2], q[:, :2])
    monkeypatch.setattr(ram, "available_ram", lambda: 2**27)  # enough for one layer
    with pytest.raises(MemoryError, match="more RAM"):
        cache.reserve(row, 2**17)
    assert cache.length(row) == 0 and cache.stats().host_bytes < 2**20
    cache.check()


def test_hooks_see_the_caches_own_rows():
    qkv, cache, seen = random_qkv(601), packed_cache(3, **SPARSE), []
    stream = filled(qkv, 600, **SPARSE)
    _, row = cache.admit(0), admit(cache, stream)
    cache.hooks[0].append(seen.append)
    stream.register_select_hook(seen.append)
    run_pass(cache, {row: part(qkv, 600)}, pad_to=3)
    stream(*part(qkv, 600))
    assert seen[0].counts.any(1).tolist() == [False, True, False]
    assert torch.equal(seen[0].pages[[row]], seen[1].pages)


QKV = random_qkv(520, heads=1, dim=16)
OPERATIONS = {
    "pass": lambda cache: run_pass(cache, {0: part(QKV, 463, 465), 1: part(QKV, 400, 440)}),
    "release": lambda cache: cache.release(0),
    "admit": lambda cache: cache.admit(0, cache.snapshot(0)),
    "truncate": lambda cache: cache.truncate(0, 200),
}


@pytest.mark.parametrize("name", OPERATIONS)
@torch.inference_mode()
def test_a_failure_at_each_line(name):
    options = SPARSE | {"evict": "forecast"}
    stream = KVStream(1, 16, **options)
    stream.append(*part(QKV, 0, 462)[1:])
    stream(*part(QKV, 462, 463))
    (snapshot,) = stream._snapshots()

    def fresh():
        cache = packed_cache(3, 512, heads=1, dim=16, **options)
        for length in (463, 400):
            cache.admit(0, {0: snapshot.cut(length)})
        return cache

    def answer(cache):
        cache.check()
        while cache.free_rows:
            cache.admit(0, {0: snapshot.cut(380)})
        return torch.cat([*run_pass(cache, dict.fromkeys(range(3), part(QKV, 518))).values()])

    operation, finished = OPERATIONS[name], fresh()
    operation(finished)
    old, new = answer(fresh()), answer(finished)
    assert not same_bits(old, new)
    for error, at in failures(partial(operation, fresh())):
        cache = fresh()
        with pytest.raises(error):
            run_failing(partial(operation, cache), error, at)
        result = answer(cache)
        assert same_bits(result, old) or same_bits(result, new), (error, at)
