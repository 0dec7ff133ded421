"""A latent layer: one KV head, whose values are the first channels of its keys."""

from contextlib import nullcontext

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._base.options import Options
from kvstream_torch._stream.packed import LayerShape, PackedCache
from kvstream_torch.kernels.layout import FORMATS
from tests.helpers import (
    BACKENDS,
    GPU,
    TRITON,
    decode,
    dense_attention,
    part,
    random_qkv,
    relative_error,
    same_bits,
)
from tests.kernels.sanitizer import sanitized
from tests.stream.packing import run_pass

LATENT, SIZE = 64, 80


def latent_qkv(tokens, members=3, backend="cpu"):
    """The latent has a large bias, so it is levelled, and the rotated channels are far larger."""
    q, k, _ = random_qkv(tokens, heads=1, members=members, dim=SIZE, backend=backend)
    k[..., 5] += 200
    k[..., LATENT:] *= 30
    q[..., LATENT:] /= 30
    return q, k, k[..., :LATENT]


def latent_stream(qkv, tokens, **options):
    stream = KVStream(1, 1, **options)
    stream._adopt_shape(1, qkv[1].shape[3], qkv[2].shape[3])
    stream.append(*part(qkv, 0, tokens)[1:])
    return stream


def spread_error(out, expected):
    """Against the part of the output that is not the bias."""
    bias = torch.zeros(LATENT).index_fill(0, torch.tensor(5), 200)
    return relative_error(out.cpu() - bias, expected.cpu() - bias)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("format", FORMATS)
def test_steps_and_chunks_match_dense_attention(backend, format):
    qkv = latent_qkv(400)
    stream = latent_stream(qkv, 290, format=format, backend=backend, resident=64, budget=512)
    out = decode(stream, qkv, [1, 100, 8, 1])
    expected = dense_attention(qkv[0][:, :, 290:], *qkv[1:])
    limit = {"q4": 0.25, "bf16": 0.06}.get(format, 0.03)
    assert out.shape == expected.shape and spread_error(out, expected) < limit
    stream._check()


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize(("format", "members"), [("int8", 18), ("q4", 2)])
def test_sparse_steps_and_chunks_match_the_reference(backend, format, members):
    """Eighteen heads are two blocks of the Triton kernels. The draft seals a group."""
    qkv, options = latent_qkv(401, members, backend), {"format": format, "budget": 256}
    qkv[1][:, :, 16:48, :LATENT] += 3 * qkv[0][:, :1, -1:, :LATENT]  # so that no page is a toss-up
    theirs = latent_stream(qkv, 358, backend="reference", **options)
    with sanitized() if backend == "triton" and not GPU else nullcontext():
        ours = latent_stream(qkv, 358, backend=backend, resident=32, **options)
        out = decode(ours, qkv, [40, 2, 1], softcap=50.0)
    (a,), (b,) = ours._snapshots(), theirs._snapshots()
    for mine, other in zip(a.groups, b.groups, strict=False):
        assert torch.equal(mine.pages, other.pages) and torch.equal(mine.digest, other.digest)
    assert spread_error(out, decode(theirs, qkv, [40, 2, 1], softcap=50.0)) < 0.02
    assert ours.stats().overflows and ours.stats().coverage < 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_indexer_chooses_the_cells(backend):
    qkv = latent_qkv(260, backend=backend)
    stream = latent_stream(qkv, 240, format="fp16", selector=None, backend=backend)
    for count in (19, 1):
        q, k, v = part(qkv, stream.length, stream.length + count)
        indices = torch.rand(1, count, 240).argsort()[..., :9].to(q.device)
        visible = q.new_zeros(1, 1, count, 260, dtype=torch.bool).scatter_(3, indices[None], True)
        out = stream(q, k, v, indices=indices)
        assert spread_error(out, dense_attention(q, *qkv[1:], visible)) < 0.03


def test_a_needle_that_one_of_many_heads_wants_is_found():
    q, k, _ = random_qkv(12_001, heads=1, members=1, dim=576)
    q = torch.randn(1, 128, 1, 576)
    k[0, 0, 7000] += 0.6 * q[0, 77, 0]
    qkv = q.expand(-1, -1, 12_001, -1), k, k[..., :512]
    stream = latent_stream(qkv, 12_000, budget=512)
    out = stream(*part(qkv, 12_000))
    assert relative_error(out[0, 77, 0], k[0, 0, 7000, :512]) < 0.1
    assert stream.stats().host_bytes < 1.1 * k.numel()


def test_the_pool_and_the_other_rows_change_no_bit():
    qkv, options = latent_qkv(700), {"budget": 256, "evict": "lrfu"}
    alone = latent_stream(qkv, 600, **options)
    shape = LayerShape(Options.parse(resident=64, **options), 1, SIZE, qkv[0].dtype, qkv[0].device)
    cache = PackedCache({0: shape._replace(latent=LATENT)}, 2)
    rows = [cache.admit(650, {0: alone._snapshots()[0].cut(length)}) for length in (300, 600)]
    alone._prompt_length = 650
    for count in (50, 3, 1):
        own = part(qkv, alone.length, alone.length + count)
        out = run_pass(cache, {rows[0]: part(qkv, 0, 1), rows[1]: own})
        assert same_bits(out[rows[1]], alone(*own))
    cache.check()


def test_heads_side_by_side_match_the_reference():
    """Seventy heads are two panels of the CPU kernel."""
    qkv, options = latent_qkv(1003, 70), {"budget": 640, "threshold": 0}
    qkv[1][:, :, 16:528, :LATENT] *= 2  # so that no page is a toss-up
    qkv[1][:, :, 16:528, 5] -= 200
    streams = [latent_stream(qkv, 1000, backend=b, **options) for b in ("cpu", "reference")]
    sinks = torch.full((70,), 20.0)
    assert spread_error(*(decode(each, qkv, [2, 1], sinks=sinks) for each in streams)) < 0.02


@pytest.mark.parametrize("q_offset", [0, 50])
def test_the_cpu_scan_rounds_little_and_never_overflows(q_offset):
    """Some groups are far wider than the rest of their stretch, and some channels are. With the
    offset every level has one sign, and the cells that are high in all channels take every sum to
    its limit."""
    q, k, _ = random_qkv(1400, heads=1, members=6, dim=576)
    k[:, :, 300:340] *= 20
    k[:, :, 700:900, 7] *= 10
    k[:, :, 1000:1100:7] = 3
    qkv, scores = (q + q_offset, k, k[..., :512]), []
    for backend in ("cpu", "reference"):
        stream = latent_stream(qkv, 1399, backend=backend, budget=256)
        stream(*part(qkv, 1399))
        selector = stream._layer.selector
        estimate = selector.buffers(stream._rows._single, 6).estimate
        # A page far below its group's best is cut off at float32's range, so compare the best.
        scores.append(estimate.scores[0, 0, 0, :, :80].unflatten(1, (20, 4)).amax(2))
    assert relative_error(*scores) < 0.03
    assert relative_error(*(each[:, 6:] for each in scores)) < 0.03
