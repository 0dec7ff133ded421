"""A sketch's plan: which channels are coded, and with what gains. A block has 64, and 32 codes."""

import triton
import triton.language as tl

from .. import layout
from .codec import moments

PLAN_BITS, GAIN_OCTAVES = tl.constexpr(layout.PLAN_BITS), tl.constexpr(layout.GAIN_OCTAVES)
CONSTANT, FLAT_RATIO = tl.constexpr(layout.CONSTANT), tl.constexpr(layout.FLAT_RATIO)
WIDE, WIDER, FLIPS = map(tl.constexpr, (layout.WIDE, layout.WIDER, layout.FLIPS))


@triton.jit
def coded_logs(keys: tl.tensor, start: int, L: tl.constexpr) -> tl.tensor:
    """int32 [1, 64], from the block at `start` of a run's first group: the fp16 bits of the
    coded channels' deviations, and 0 for the others."""
    mean, deviation = moments(keys)
    variance, count = deviation * deviation, tl.minimum(L.coded - start // 2, 32)
    worth = (variance * (variance + mean * mean)).to(tl.int32, bitcast=True)
    other, earlier = tl.trans(worth), tl.arange(0, 64)[:, None] < tl.arange(0, 64)[None, :]
    ahead = (other > worth) | ((other == worth) & earlier)
    better = tl.sum(ahead.to(tl.int32), 0, keep_dims=True) < count
    excess = tl.sum(variance.to(tl.float64) * tl.where(better, 1, -FLAT_RATIO), 1, keep_dims=True)
    coded = tl.where(excess < 0, 1, 0) * (start + 64 <= L.width) + better.to(tl.int32) != 0
    return tl.where(coded, deviation.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32), 0)


@triton.jit
def make_plan(logs: tl.tensor, varying: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """From `coded_logs`, and the count and the sum of those above CONSTANT in all blocks."""
    excess = logs * varying - sums
    wide, wider = (excess > varying * WIDE).to(tl.int32), (excess > varying * WIDER).to(tl.int32)
    return tl.where(logs != 0, 1 + wide + wider, 0)


@triton.jit
def split_mean(bits: tl.tensor) -> tl.tuple:
    """The float32 mean and the int32 plan that some int16 of a sketch hold."""
    return bits.to(tl.float16, bitcast=True).to(tl.float32), bits.to(tl.int32) & PLAN_BITS


@triton.jit
def gains(plan: tl.tensor) -> tl.tensor:
    return (tl.maximum(plan - 1, 0) * GAIN_OCTAVES + 127 << 23).to(tl.float32, bitcast=True)


@triton.jit
def is_flat(plan: tl.tensor) -> tl.tensor:
    """[blocks, 1], for a plan [blocks, 64]."""
    return tl.min(plan, 1, keep_dims=True) != 0


@triton.jit
def coded_channels(plan: tl.tensor) -> tl.tensor:
    """int32 [blocks * 32]: the first 32 of each block."""
    counts = tl.cumsum((plan != 0).to(tl.int32), 1)[:, None, :]
    within = tl.sum((counts <= tl.arange(0, 32)[None, :, None]).to(tl.int32), 2)
    return tl.ravel(64 * tl.arange(0, plan.shape[0])[:, None] + within)


@triton.jit
def unrotation(plan: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """float16 [32, 64] of 0, 1 and -1, for a block's plan [1, 64]: it takes rotated coded
    channels back to their places. Its transpose picks them out and rotates them. It holds both
    halves of a flat block, side by side."""
    slot, row = (tl.cumsum((plan != 0).to(tl.int32), 1) - 1) & 31, tl.arange(0, 32)[:, None]
    common = row & slot & (L.rotation - 1)
    odd = (tl.full((), 0b10010110, tl.int32) >> ((common ^ common >> 3) & 7)) ^ (
        tl.full((), FLIPS, tl.int32) >> slot
    )
    mixed = (plan != 0) & ((row ^ slot) < L.rotation)
    return tl.where(mixed, 1 - 2 * (odd & 1), 0).to(tl.float16)


@triton.jit
def rotated(x: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Rotates [n, coded channels]."""
    y = tl.where(
        (tl.full((), FLIPS, tl.int32) >> tl.arange(0, x.shape[1]) % 32 & 1)[None, :] != 0, -x, x
    )
    for stage in tl.static_range(5):
        if 1 << stage < L.rotation:
            y = _butterflies(y, 1 << stage)
    return y


@triton.jit
def _butterflies(x: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Channels that lie SPAN apart become their sum and their difference."""
    pairs = tl.reshape(x, (x.numel // (2 * SPAN), 2, SPAN))
    upper, sums = tl.arange(0, 2)[None, :, None] == 1, tl.sum(pairs, 1, keep_dims=True)
    return tl.reshape(tl.where(upper, sums - 2 * pairs, sums), x.shape)
