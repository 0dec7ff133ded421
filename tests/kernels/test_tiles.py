"""The prefill kernels against their references, on the same inputs."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from kvstream_torch.kernels.backend import load_kernels
from kvstream_torch.kernels.buffers import Query
from kvstream_torch.kernels.reference import weigh_tiles as reference_scan
from kvstream_torch.kernels.tiles import Quota, Samples, Span, TilePages, Tiles
from kvstream_torch.kernels.triton import staging
from tests.helpers import TRITON, device_of, filled, part, random_qkv, relative_error

CASES = {  # dtype, head size, query heads for each KV head, options
    "int8": (torch.float32, 80, 3, {}),
    "fp16": (torch.float16, 32, 1, {"page": 4}),
    "bf16": (torch.bfloat16, 48, 2, {"page": 64}),
    "fp8": (torch.bfloat16, 64, 5, {"page": 32}),
    "q4": (torch.float16, 80, 2, {"page": 8}),
    "k8v4": (torch.float16, 64, 2, {"selector": None}),
}
PAST, TOKENS = 400, 36


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize("format", CASES)
def test_each_kernel_of_a_prefill(backend, format, monkeypatch):
    dtype, dim, members, options = CASES[format]
    heads = 2 if backend == "cpu" or format in ("fp16", "k8v4") else 1
    qkv = random_qkv(PAST + TOKENS, 1, heads, members, dim, dtype, backend)
    options = {"budget": 256, "threshold": 0.16, **options}  # about half the pages
    stream = filled(qkv, PAST, backend=backend, format=format, **options)
    ours, reference, compared = load_kernels(backend), load_kernels("reference"), []
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    monkeypatch.setattr(staging, "_PIECE_BYTES", 15_000)

    def weigh_tiles(*args):
        weights = ours.weigh_tiles(*args)
        compared.append(relative_error(weights, reference.weigh_tiles(*args)) < 0.03)
        return weights

    def attend_tiles(store, query, tiles, chosen, out):
        chosen = chosen._replace(boosts=4 * torch.rand_like(chosen.boosts))
        own, expected = (
            slice(tiles.spans[0].start, tiles.spans[-1].end),
            out.fill_(torch.nan).clone(),
        )
        ours.attend_tiles(store, query, tiles, chosen, out)
        reference.attend_tiles(store, query, tiles, chosen, expected)
        limit = max(tolerance, 1e-3 * chosen.rough)  # int16 products
        compared.append(relative_error(out[own], expected[own]) < limit)

    stream._layer.store.kernels = replace(ours, weigh_tiles=weigh_tiles, attend_tiles=attend_tiles)
    extras = {
        "int8": {"sinks": 5 + torch.randn(heads * members).to(device_of(backend))},
        "fp16": {"softcap": 3.0},
        "k8v4": {"indices": torch.randint(-1, 436, (1, heads, TOKENS, 20)).to(device_of(backend))},
    }
    stream(*part(qkv, PAST), **extras.get(format, {}))
    assert compared == [True] * (1 if format == "k8v4" else 3)


def tiles_of(pages, page=16, raw=None, backend="cpu"):
    """A tile of 20 queries for each count of stored pages."""
    cells = 16 + max(pages) * page + 20 * len(pages)
    spans = [Span(20 * at, 20 * at + 20, count, cells) for at, count in enumerate(pages)]
    bounds = torch.tensor(spans, dtype=torch.int32, device=device_of(backend))
    return Tiles(0, spans, bounds, cells - 20 * len(pages), raw, max(pages) * page, None)


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize(
    ("dim", "samples", "softcap"), [(80, 16, 0.0), (48, 48, 4.0), (144, 64, 0.0)]
)
def test_rough_weights_of_tiles_that_share_a_scan(backend, dim, samples, softcap, monkeypatch):
    if backend == "cpu":  # it multiplies in int8
        rounded = partial(reference_scan.sketched_logits, rounded=True)
        monkeypatch.setattr(reference_scan, "sketched_logits", rounded)
    _, k, _ = qkv = random_qkv(400, heads=2, dim=dim, backend=backend)
    k.mul_(torch.rand_like(k[:, :, :1]) * 2).add_(torch.randn_like(k[:, :, :1]))
    k[:, 1] = torch.randn_like(k[:, 1])  # one head's whole blocks are flat
    k[:, :, 150:200, 3] *= 40  # an uneven group
    store = filled(qkv, 400, backend=backend, budget=256)._layer.store
    tiles = tiles_of([12, 12, 16], raw=k, backend=backend)
    q = 2 * dim**-0.5 * torch.randn(2, 3, samples, dim).to(k)
    q[..., 3] /= 40
    q[0, 1, 3] = torch.nan
    given = Samples(q, torch.randn(2, 3, samples).to(k), softcap)
    weights = load_kernels(backend).weigh_tiles(store, tiles, given)
    expected = load_kernels("reference").weigh_tiles(store, tiles, given)
    assert not expected[:, 0, -4:].any() and expected[:, 2].all()
    # A page's mass and the total each have exponentials that are within 3%.
    torch.testing.assert_close(weights, expected, rtol=0.06, atol=0)


@pytest.mark.parametrize("backend", ["cpu", TRITON])
def test_the_choice_of_pages_is_the_references(backend):
    """Tiles that take all, the most, what the threshold says and the least, with many ties."""
    tiles = tiles_of([30, 1100, 2500, 1500], backend=backend)
    sizes = torch.tensor([1, 9, 0.03, 1e-4])
    weights = (16 * torch.rand(2, 4, 2500) ** 8).round() * sizes[:, None]
    weights = (weights * (torch.arange(2500) < tiles.bounds[:, 2:3].cpu())).to(device_of(backend))
    quota = Quota(least=40, most=600, threshold=1.01, reach=2, first_head=3)
    chosen = load_kernels(backend).choose_tiles(tiles, weights, quota)
    expected = load_kernels("reference").choose_tiles(tiles, weights, quota)
    counts = expected.counts[0].tolist()
    assert counts[:2] + counts[3:] == [30, 600, 40] and 40 < counts[2] < 600
    assert chosen.pages.equal(expected.pages) and chosen.counts.equal(expected.counts)
    assert expected.boosts.any()
    torch.testing.assert_close(chosen.boosts, expected.boosts)


@pytest.mark.parametrize("softcap", [0.0, 5.0])
@pytest.mark.parametrize("flat", [False, True])
def test_int16_products_round_about_as_fp16_does(softcap, flat, monkeypatch):
    """Flat attention to equal values makes the largest sums that int32 must hold."""
    q, k, v = qkv = random_qkv(1100, members=3, dim=80)
    k[..., 3] += 10
    v[..., 5] *= 1e3
    if flat:
        q[:], k[:], v[:] = 1, 1, -7
    store = filled(qkv, 1100, format="fp16", budget=256)._layer.store
    tiles = tiles_of([60], raw=torch.stack([k[0, :, :36], v[0, :, :36]], 1))
    pages = torch.arange(3, 60, 2, dtype=torch.int32)[None, None]
    counts = torch.tensor([[29], [22]], dtype=torch.int32)
    chosen = TilePages(pages, (not flat) * 5 * torch.rand(pages.shape), counts, rough=True)
    query, outs = Query(q[:, :, :20], 0.2, softcap, None), torch.empty(2, 20, 6, 80)
    monkeypatch.setattr("kvstream_torch.kernels.cpu.attend_tiles.FAST_INT16", True)
    for backend, out in zip(("cpu", "reference"), outs, strict=True):
        load_kernels(backend).attend_tiles(store, query, tiles, chosen, out)
    errors = (outs[0] - outs[1]).norm(dim=(0, 1)) / outs[1].norm(dim=(0, 1))
    assert errors.max() < 1e-3 and (flat or errors.min() > 1e-5)  # and float32 did not run
