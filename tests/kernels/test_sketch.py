"""What the sketch says of logits. The twins' tests hold the other backends to the reference."""

import pytest
import torch
from torch.nn.functional import pad

from kvstream_torch._stream.sealing import sealed_prefix
from kvstream_torch._stream.snapshot import imported
from kvstream_torch.kernels.layout import FIRST, GROUP, RUN
from kvstream_torch.kernels.reference.sketch import sketched_logits
from tests.helpers import BACKENDS, decode, filled, random_qkv

GROUPS = 8


def keys(dim):
    """The even channels are the wider, and so get the codes."""
    return torch.randn(GROUPS * GROUP, dim) * torch.tensor([1, 0.3]).repeat(dim // 2)


def estimated(q, k):
    """[queries, cells]"""
    cells = pad(k, (0, 0, FIRST, GROUP))[None, None]
    store = filled([cells] * 3, cells.shape[2], format="fp16")._layer.store
    sketches = torch.stack([group.digest for group in store.groups[0][:GROUPS]], 1)
    q = pad(q, (0, store.layout.width - q.shape[1]))
    return sketched_logits(store.layout, q[None], sketches)[0].flatten(1)


@pytest.mark.parametrize("dim", [64, 72, 96, 256])
def test_a_key_that_stands_out_in_one_channel_keeps_its_logit(dim):
    """Two bits on the raw channel would give it under a quarter. A scale rounds by up to 6%."""
    k = keys(dim)
    k[100, 6] = 30
    q = k[100:101] / k[100].norm()
    assert float(estimated(q, k)[0, 100]) == pytest.approx(float(k[100].norm()), rel=0.08)


@pytest.mark.parametrize("gain", [1, 1e-2, 30, 300])
def test_logits_are_unbiased_and_near_however_a_model_scales_its_channels(gain):
    """A norm's weights can widen some channels of the keys, and narrow those of the queries."""
    q, k, gains = keys(128)[:50], keys(128), torch.ones(128)
    gains[slice(0, 6, 2) if gain > 1 else slice(None)] = gain
    exact, ours = q @ k.T, estimated(q / gains, k * gains)
    assert float((ours * exact).sum() / exact.square().sum()) == pytest.approx(1, abs=0.04)
    assert (ours - exact).std() < 0.45 * exact.std()


@pytest.mark.parametrize("dim", [64, 128])
def test_a_flat_block_sees_a_key_that_stands_out_in_any_channel(dim):
    """Codes for half of its channels would miss half of these keys. Signs count for 0.8."""
    k, q, cells = torch.randn(GROUPS * GROUP, dim), torch.eye(dim), GROUP + 3 * torch.arange(dim)
    k[cells, torch.arange(dim)] = 30
    torch.testing.assert_close(
        estimated(q, k)[:, cells].diagonal(), torch.full([dim], 24.0), atol=6, rtol=0
    )


def test_each_block_of_a_head_is_flat_or_not_by_itself():
    """As where only a part of the head is rotary."""
    k, q = torch.cat([keys(64), torch.randn(GROUPS * GROUP, 64)], 1), torch.eye(128)
    ours, exact = (x.unflatten(1, (GROUPS, -1)) for x in (estimated(q, k), q @ k.T))
    seen = (ours - ours.mean(2, keepdim=True)).mul(exact).mean((1, 2)) > 0.3
    assert seen.tolist() == [True, False] * 32 + [True] * 64


def test_a_narrow_channel_with_a_large_mean_gets_codes():
    k, q = keys(64), torch.eye(64)[9:10]
    k[:, 9] += 20
    assert torch.corrcoef(torch.cat([estimated(q, k), q @ k.T]))[0, 1] > 0.5


def test_equal_keys_get_their_own_logit():
    q, k = torch.randn(5, 64), torch.randn(64).expand(GROUPS * GROUP, -1)
    torch.testing.assert_close(estimated(q, k), q @ k.T, atol=0.05, rtol=0)


def test_a_group_has_one_sketch_however_it_was_sealed():
    cells = FIRST + (RUN + 5) * GROUP
    qkv = random_qkv(cells + GROUP)
    whole, early = (filled(qkv, count)._layer for count in (cells + GROUP, cells))
    snapshot = whole.snapshot(0, cells + GROUP)
    shared = snapshot.groups[: RUN + 2]
    loaded = imported(snapshot.exported(len(shared)), whole.options, snapshot.device, shared)
    for groups in (loaded.groups, sealed_prefix(early, 0, cells, cells)):
        assert groups[-1] is not snapshot.groups[-1]
        assert all(a.digest.equal(b.digest) for a, b in zip(groups, snapshot.groups, strict=True))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_scan_follows_each_groups_own_plan(backend):
    """vLLM can put a prefix together from the groups of several requests."""
    q, k, v = qkv = random_qkv(465, heads=1, members=1, dim=64, backend=backend)
    k[:, :, 300] = 3 * q[:, :, -1]
    other = k.clone()
    k[:, :, :144, :32] *= 2
    other[:, :, :144, 32:] *= 2
    q[..., :32] = 0  # so that under the first groups' plan it sees nothing
    ours, theirs = (filled((q, x, v), 464, budget=256, backend=backend) for x in (k, other))
    with torch.inference_mode():
        ours._layer.store.groups[0][4].digest.copy_(theirs._layer.store.groups[0][4].digest)
    ours.register_select_hook((calls := []).append)
    decode(ours, qkv)
    assert (300 - FIRST) // 16 in calls[0].pages and ours.stats().coverage > 0.9
