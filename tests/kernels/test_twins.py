"""Each tuned kernel against its reference, on the same inputs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import triton.language as tl

from kvstream_torch.kernels.backend import load_kernels
from kvstream_torch.kernels.buffers import Query, Step
from kvstream_torch.kernels.layout import PLAN_BITS, sealed_groups
from tests.helpers import (
    TRITON,
    decode,
    device_of,
    filled,
    needs_interpreter,
    part,
    random_qkv,
    relative_error,
    same_bits,
)

CASES = {  # dtype, head size, query heads for each KV head, options
    "int8": (torch.float32, 80, 3, {}),
    "fp16": (torch.float16, 32, 1, {"page": 4}),
    "bf16": (torch.bfloat16, 96, 2, {"page": 64}),
    "fp8": (torch.float32, 256, 5, {"page": 32}),
    "q4": (torch.float16, 80, 2, {"page": 8}),
    "k8v4": (torch.bfloat16, 64, 4, {"selector": None}),
}
LENGTH, DRAFT = 336, 2  # the draft's second token seals a group


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize("format", CASES)
def test_each_kernel_of_a_step(backend, format):
    dtype, dim, members, options = CASES[format]
    heads = 1 if backend == "triton" and device_of(backend).type == "cpu" else 3
    qkv = random_qkv(LENGTH, heads=heads, members=members, dim=dim, dtype=dtype)
    for channel, gain in ((3, 20), (8, 200)):  # so that the sketch's plan has both gains
        qkv[1][..., channel] *= gain
        qkv[0][..., channel] /= gain
    indices = torch.randint(-1, LENGTH, (1, heads, DRAFT, 20)) if format == "k8v4" else None
    sinks = torch.randn(heads * members) if format == "int8" else None
    sides = []
    for name in (backend, "reference"):
        device = device_of(name)
        own = tuple(tensor.to(device) for tensor in qkv)
        stream = filled(
            own,
            LENGTH - DRAFT,
            backend=name,
            format=format,
            budget=256,
            resident=64,
            evict="forecast",
            **options,
        )
        q, k, v = part(own, LENGTH - DRAFT)
        query = Query(
            q, dim**-0.5, 3.0 * (format == "fp16"), sinks if sinks is None else sinks.to(device)
        )
        with torch.inference_mode():
            stream.reserve(LENGTH)
            layer, positions = stream._layer, stream._positions
            step, kernels = Step(positions.counts.new_empty(1, 2 + DRAFT)), layer.store.kernels
            kernels.advance(positions, None, step)
            assert step.entries.tolist() == [[0, *range(LENGTH - DRAFT, LENGTH + 1)]]
            assert positions.counts[0, : LENGTH + 1].tolist() == [*range(LENGTH + 1)]
            assert positions.lengths.tolist() == [LENGTH]
            kernels.append(layer.store, step, k, v)
            mark = None if indices is None else partial(kernels.mark, positions, indices.to(device))
            sides.append((layer, query, layer.selector.pick(step, query, 0, mark, heads)))
    with torch.inference_mode():
        check_append_seal_and_sketch(*(layer.store for layer, _, _ in sides))
        check_scan_mark_and_select(*sides)
        check_fetch_and_attend(
            sides, 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        )


@pytest.mark.parametrize("backend", ["cpu", TRITON])
def test_the_sketch_of_flat_and_uneven_blocks_with_gains(backend):
    _, k, _ = qkv = random_qkv(LENGTH, heads=1, dim=192)
    k[..., 64:128:2] *= 0.3
    k[..., 128:] *= 200  # flat, with gains in both halves
    stores = []
    for name in (backend, "reference"):
        own = [tensor.to(device_of(name)) for tensor in qkv]
        stores.append(filled(own, LENGTH, backend=name)._layer.store)
    plan = stores[1].groups[0][0].digest[0, : 2 * 192].view(torch.int16).view(3, 64) & PLAN_BITS
    assert plan.count_nonzero(1).tolist() == [64, 32, 64] and plan[2].min() > 1
    check_append_seal_and_sketch(*stores)


def check_append_seal_and_sketch(ours, theirs):
    assert torch.equal(ours.window.cpu(), theirs.window)
    layout = ours.layout
    used = layout.value_scales_at + 2 * layout.page * layout.value_scales
    for index in range(sealed_groups(LENGTH)):
        a, b = ours.groups[0][index], theirs.groups[0][index]
        assert torch.equal(a.pages[..., :used], b.pages[..., :used])
        assert torch.equal(a.header.cpu(), b.header) and torch.equal(a.digest.cpu(), b.digest)


def check_scan_mark_and_select(ours, theirs):
    (_, _, a), (layer, _, b) = ours, theirs
    if b.choice.visible is not None:
        assert torch.equal(*(x.choice.visible.cpu()[..., :LENGTH] for x in (a, b)))
    else:
        for token in range(DRAFT):
            pages = sealed_groups(LENGTH - DRAFT + token + 1) * layer.store.layout.group_pages
            columns = [*range(pages), -1]
            scores = (x.estimate.scores.cpu()[:, :, token][..., columns] for x in (a, b))
            torch.testing.assert_close(*scores, atol=0.06, rtol=1e-3)
        b.estimate.scores.copy_(a.estimate.scores)  # so that select sees no difference in rounding
        b.past.history.zero_()
        b.past.coverage.zero_()
        load_kernels("reference").select(layer.store, b)
    check_same_choice(a, b)


def check_same_choice(a, b):
    assert torch.equal(a.past.history.cpu(), b.past.history)
    assert torch.equal(a.call.sealed_counts.cpu(), b.call.sealed_counts)
    for x, y in ((a.choice, b.choice), (a.call, b.call)):
        assert torch.equal(x.counts.cpu(), y.counts)
        listed = torch.arange(y.pages.shape[-1]) < y.counts[..., None]
        assert torch.equal(x.pages.cpu()[listed], y.pages[listed])
    listed = torch.arange(b.choice.pages.shape[-1]) < b.choice.counts[..., None]
    boosts = a.choice.boosts.cpu()[listed], b.choice.boosts[listed]
    torch.testing.assert_close(*boosts, atol=2e-3, rtol=0)
    assert boosts[1].any() == (b.choice.visible is None)
    sealed = int(b.call.sealed_counts.max())
    for name in ("weights", "nearness"):
        values = (getattr(x.call, name).cpu()[..., :sealed] for x in (a, b))
        torch.testing.assert_close(*values, atol=1e-6, rtol=1e-4)
    torch.testing.assert_close(a.past.coverage.cpu(), b.past.coverage, atol=0, rtol=1e-4)


def check_fetch_and_attend(sides, tolerance):
    outputs = []
    for layer, query, selection in sides:
        store, pool = layer.store, layer.pool
        pool.data.fill_(255)  # NaN, in every format's scales
        store.kernels.resolve(pool, selection)
        store.kernels.fetch(store, pool, selection)
        for (_, head, slot), page in zip(
            (pool.page_in >= 0).nonzero(), pool.page_in[pool.page_in >= 0], strict=True
        ):
            group, within = divmod(int(page), store.layout.group_pages)
            stored = store.groups[0][group].pages[int(head), within]
            assert torch.equal(pool.data[0, head, slot].cpu(), stored)
        assert pool.counters[..., 2].all()  # some pages are read in place
        out = torch.full_like(query.q.transpose(1, 2).contiguous(), torch.nan)
        selection = replace(selection, partials=selection.partials.fill_(torch.nan))
        store.kernels.attend(store, pool, query, selection, out)
        outputs.append(out)
    assert relative_error(*outputs) < tolerance


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize(
    ("groups", "dim", "members", "page", "softcap"),
    [(140, 80, 5, 4, 0.0), (21, 64, 2, 16, 9.0), (21, 128, 4, 16, 0.0)],
)
def test_a_long_scan_and_the_threshold(backend, groups, dim, members, page, softcap):
    """The first case has more pages than one program ranks. The draft's third query seals."""
    length, draft = 81 + 64 * groups, 4
    q, k, v = random_qkv(length, heads=1, members=members, dim=dim)
    k *= torch.rand(1, 1, groups + 2, 1).repeat_interleave(64, 2).roll(16, 2)[:, :, :length] + 1
    k[:, :, 300:400, 5] *= 20  # some groups are uneven
    q[..., 5] /= 20
    k[:, :, :1040, 64::2] *= 0.3  # under the first plan, a second block is not flat
    q = q[:, :, -1:] + 0.3 * q[:, :, -draft:]
    threshold = 0.128 if groups > 100 else 0.2  # between the minimum and the budget
    options = {"budget": 512, "threshold": threshold, "page": page, "evict": "forecast"}
    sides = []
    for name in (backend, "reference"):
        device = device_of(name)
        stream = filled([x.to(device) for x in (q, k, v)], length, **options)
        with torch.inference_mode():
            stream.reserve(length)
            entries = torch.tensor([[0, *range(length - draft, length + 1)]], device=device)
            selection = stream._layer.selector.buffers(Step(entries.int()), members)
            selection.rule = selection.rule._replace(first_head=3)
            selection.past.history[..., ::7] = 1 << (length - draft) % 64
            query = Query(q.to(device), dim**-0.5, softcap, None)
            load_kernels(name).scan(stream._layer.store, query, selection)
        sides.append((stream._layer.store, selection))
    (our_store, a), (their_store, b) = sides
    pages = 64 // page
    for token, sealed in enumerate(map(sealed_groups, range(length - draft + 1, length + 1))):
        scores = (
            x.estimate.scores.cpu()[0, 0, token][:, [*range(sealed * pages), -1]] for x in (a, b)
        )
        torch.testing.assert_close(*scores, atol=0.06, rtol=1e-3)
    with torch.inference_mode():
        if members > 2:  # one head in doubt, and one with a NaN
            spread = a.estimate.scores[0, 0, 0, 1, : (groups - 1) * pages].std()
            query.q[:, 1] *= 4.7 / float(spread)
            query.q[:, 2, 1, 0] = torch.nan
            load_kernels(backend).scan(our_store, replace(query, q=query.q.to(spread.device)), a)
        b.estimate.scores.copy_(a.estimate.scores)
        load_kernels(backend).select(our_store, a)
        load_kernels("reference").select(their_store, b)
    check_same_choice(a, b)
    assert (b.choice.counts * page < 512 - 144).any()  # so the threshold has left pages out


@needs_interpreter
def test_the_scan_of_a_gpu_that_cannot_multiply_int8(monkeypatch):
    qkv, outputs = random_qkv(601, heads=1, dim=80), []
    for kind in (tl.int8, tl.float16):
        monkeypatch.setattr("kvstream_torch.kernels.triton.scan.code_type", lambda kind=kind: kind)
        outputs.append(decode(filled(qkv, 600, budget=256, backend="triton"), qkv))
    assert same_bits(*outputs)
