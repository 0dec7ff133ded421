import pytest
import torch

from kvstream_torch import KVStream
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
)

LIMITS = {"fp16": 0.002, "bf16": 0.01, "int8": 0.02, "fp8": 0.08, "q4": 0.25, "k8v4": 0.2}
EXACT = {"format": "fp16", "budget": None}


def decode_error(qkv, start, steps=1, **options):
    out = decode(filled(qkv, start, **options), qkv, steps)
    return relative_error(out, dense_attention(qkv[0][:, :, start:], *qkv[1:]))


@pytest.mark.parametrize("backend", [*FAST_BACKENDS, "reference"])
@pytest.mark.parametrize("format", FORMATS)
def test_error_against_dense_attention(backend, format):
    qkv = random_qkv(2008, dim=64, backend=backend)
    assert decode_error(qkv, 2000, format=format, budget=None, backend=backend) < LIMITS[format]


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize(
    ("batch", "heads", "members", "dim", "dtype"),
    [
        (1, 1, 1, 32, torch.float32),
        (3, 2, 7, 80, torch.float16),
        (2, 3, 3, 96, torch.bfloat16),
        (1, 1, 16, 128, torch.float32),
        (1, 2, 2, 256, torch.bfloat16),
        (1, 2, 2, 40, torch.float32),
    ],
)
@pytest.mark.parametrize("format", ["int8", "q4"])
def test_shapes_and_dtypes(backend, batch, heads, members, dim, dtype, format):
    qkv = random_qkv(420, batch, heads, members, dim, dtype, backend)
    assert decode_error(qkv, 390, 5, format=format) < LIMITS[format]


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("steps", [1, 16, 17, [100, 1, 300, 5, 2500]])
@pytest.mark.parametrize("extras", [False, True])
def test_any_chunking_is_causal_attention(backend, steps, extras):
    qkv = random_qkv(300 if isinstance(steps, int) else 2300, backend=backend)
    more = {"softcap": 2.0, "sinks": 4 + torch.randn(4).to(qkv[0])} if extras else {}
    out = decode(KVStream(2, 32, **EXACT), qkv, steps, **more)
    assert relative_error(out, dense_attention(*qkv, **more)) < 0.001


def test_scale_and_strided_inputs():
    q, k, v = (x.permute(0, 3, 2, 1).contiguous().permute(0, 3, 2, 1) for x in random_qkv(220))
    out = decode(KVStream(2, 32, **EXACT), (q, k, v), [100, 110, 4, 6], scale=0.05)
    assert relative_error(out, dense_attention(q * 0.05 * 32**0.5, k, v)) < 0.001


def flawed(flaw, size):
    q, k, v = random_qkv(2008, dim=128)
    if flaw == "bias":
        k += size * torch.randn(128)
    elif flaw == "few biased channels":
        k[..., 56:64] += size * torch.randn(8)
    elif flaw == "rotated bias":  # as RoPE leaves the bias of Qwen2's key projection
        angles = torch.arange(2008)[:, None] * 1e6 ** -(torch.arange(64) / 64)
        turned = size * torch.randn(64, dtype=torch.cfloat) * (1j * angles).exp()
        k += torch.cat([turned.real, turned.imag], -1)
        q /= size**0.5
    else:
        k[..., ::16] *= size
        q[..., ::16] /= size
    return q, k, v


@pytest.mark.parametrize("size", [3, 10, 30, 300])
@pytest.mark.parametrize("flaw", ["bias", "few biased channels", "rotated bias", "outliers"])
def test_no_format_is_worse_than_a_smaller_one_on_uneven_keys(flaw, size):
    qkv = flawed(flaw, size)
    int8, fp8, k8v4, q4 = (
        decode_error(qkv, 2000, format=format, budget=None)
        for format in ("int8", "fp8", "k8v4", "q4")
    )
    assert max(int8, fp8) < k8v4 < q4
    if size >= 30:
        assert int8 < q4 / 3
    if flaw != "rotated bias":
        assert q4 < LIMITS["q4"] or size > 30


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e6, 1e9])
def test_a_soft_cap_of_any_size(backend, softcap):
    q, k, v = random_qkv(100, heads=1, backend=backend)
    out = decode(filled((q, k, v), 99, backend=backend), (4 * q, k, v), softcap=softcap)
    assert relative_error(out, dense_attention(4 * q[:, :, 99:], k, v, softcap=softcap)) < 5e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", FORMATS)
def test_values_beyond_fp16_stay_finite(backend, format):
    q, k, v = random_qkv(273, heads=1, backend=backend)
    k[:, :, 30:200, 3], v[:, :, 30:200, 5], v[:, :, 50] = 1e6, -3e9, 1e30
    stream = filled((q, k, v), 272, format=format, budget=256, backend=backend)
    assert decode(stream, (q, k, v)).isfinite().all()


def test_a_context_within_the_budget_is_attended_whole():
    qkv = random_qkv(512)
    outputs = (decode(filled(qkv, 480, budget=budget), qkv) for budget in (512, None))
    assert relative_error(*outputs) < 1e-6


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("steps", [1, 7, 40])
def test_a_callers_indices_alone_say_what_is_seen(backend, steps):
    qkv = random_qkv(640, batch=2, backend=backend)
    stream = filled(qkv, 600, selector=None, format="fp16", resident=64)
    while stream.length < 640:
        start, end = stream.length, min(stream.length + steps, 640)
        indices = torch.randint(end, (2, end - start, 50)).to(qkv[0].device)  # unsorted, repeating
        indices[..., ::7] = indices[0, 0] = -1
        visible = indices.new_zeros(2, end - start, end + 1, dtype=torch.bool)
        visible = visible.scatter(2, indices + 1, True)[:, None, :, 1:]
        expected = dense_attention(qkv[0][:, :, start:end], *part(qkv[1:], 0, end), visible)
        assert relative_error(stream(*part(qkv, start, end), indices=indices), expected) < 0.002
    assert stream._layer.store.layout.digest_bytes == 0
