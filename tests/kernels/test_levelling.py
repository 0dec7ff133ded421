"""Keys with large constant channels, which int8 and fp8 pages store relative to their group."""

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch.kernels.layout import FIRST, GROUP, make_layout
from kvstream_torch.kernels.reference.codec import decode_pages, encode_groups
from tests.helpers import (
    TRITON,
    decode,
    dense_attention,
    device_of,
    filled,
    random_qkv,
    relative_error,
)


def is_levelled(layout, pages):
    """bool [..., blocks], from each page's first row."""
    scales = pages[..., layout.key_scales_at :][..., : 2 * layout.key_scales]
    return scales.view(torch.int16) < 0


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize("format", ["int8", "fp8", "k8v4"])
def test_backends_level_the_same_blocks_alike(backend, format):
    """The second group has a bias in its first block, and the third, sealed by a step, in both."""
    q, k, v = random_qkv(272, heads=1, dim=80)
    k[:, :, FIRST + GROUP :, 5] += 300
    k[:, :, FIRST + 2 * GROUP :, 70] -= 200
    q[..., [5, 70]] /= 100
    stores, outputs = [], []
    for name in (backend, "reference"):
        qkv = [tensor.to(device_of(name)) for tensor in (q, k, v)]
        stream = filled(qkv, 271, backend=name, format=format, budget=400)
        outputs.append(decode(stream, qkv))
        stores.append(stream._layer.store)
    layout = stores[0].layout
    for index, blocks in enumerate([[False, False], [True, False], [True, True]]):
        ours, theirs = (store.groups[0][index] for store in stores)
        assert is_levelled(layout, ours.pages)[0].tolist() == [blocks] * layout.group_pages
        assert torch.equal(ours.pages, theirs.pages)
        assert torch.equal(ours.header, theirs.header)
        assert torch.equal(ours.digest.cpu(), theirs.digest)
    assert relative_error(*outputs) < 1e-5
    limit = {"int8": 0.015, "fp8": 0.05, "k8v4": 0.15}[format]
    assert relative_error(outputs[0], dense_attention(q[:, :, 271:], k, v)) < limit


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("odd_cell", [0.0, 1e4, float("inf"), float("nan")])
def test_ordinary_keys_are_not_levelled_for_one_odd_cell(format, odd_cell):
    layout = make_layout(72, format, 16, "sketch")
    kv = torch.nn.functional.pad(torch.randn(2, 50, GROUP, 72), (0, layout.width - 72))
    kv[0, :25, 9, 3] = kv[0, 25:, 9, :72] = odd_cell
    pages, headers = encode_groups(layout, kv)
    assert not is_levelled(layout, pages).any()
    keys = decode_pages(layout, pages[:, 1], torch.full_like(headers, 255))[0]
    assert relative_error(keys, kv[0, :, 16:32]) < 0.03


@pytest.mark.parametrize("options", [{}, {"budget": None}])
def test_levelled_keys_survive_saving_rollback_and_prefill(options, tmp_path):
    q, k, v = qkv = random_qkv(700, dim=80)
    k += 100 * torch.randn(80)
    filled(qkv, 650, budget=1024).save(tmp_path / "stream")
    stream = KVStream.load(tmp_path / "stream", **options)
    stream.truncate(300)  # refills the window from pages
    out = decode(stream, qkv, [1, 390, 9])
    assert relative_error(out, dense_attention(q[:, :, 300:], k, v)) < 0.02


@pytest.mark.parametrize("dim", [64, 96, 128, 256])
@pytest.mark.parametrize("format", ["int8", "fp8", "k8v4", "fp16"])
def test_the_header_takes_no_room_on_the_device_beside_a_sketch_of_under_1_4_bits(format, dim):
    assert 8 * make_layout(dim, format, 16, "sketch").digest_bytes < 1.4 * GROUP * dim
