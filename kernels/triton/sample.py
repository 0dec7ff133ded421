"""The priority sample's arithmetic, as `rule` defines it."""

import triton
import triton.language as tl

from .. import rule
from .common import both_sums

DRAWS, MAX_FACTOR = tl.constexpr(rule.DRAWS), tl.constexpr(rule.MAX_FACTOR)
LEVEL_STEPS, STANDOUT = tl.constexpr(rule.LEVEL_STEPS), tl.constexpr(rule.STANDOUT)
PAGE_STEP, HEAD_STEP = tl.constexpr(rule.PAGE_STEP), tl.constexpr(rule.HEAD_STEP)
CALM_SPREAD, MAX_DOUBT = tl.constexpr(rule.CALM_SPREAD), tl.constexpr(rule.MAX_DOUBT)
PROBES = tl.constexpr(rule.PROBES)


@triton.jit
def draw(page: tl.tensor, head: tl.tensor) -> tl.tensor:
    step = ((page + 1) * PAGE_STEP + head * HEAD_STEP) & (DRAWS - 1)
    return (step + 1).to(tl.float32) * (1 / DRAWS)


@triton.jit
def emphasis_rate(pages: tl.tensor, members: int, weighed: tl.tensor) -> tl.tensor:
    """0 for a query that weighs no pages, and so draws no sample."""
    return tl.where(weighed, pages.to(tl.float32) / members * (1 / STANDOUT), 0.0)


@triton.jit
def drawn(weight: tl.tensor, page: tl.tensor, head: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """A page's rank before stickiness."""
    return tl.where(rate > 0, weight * tl.maximum(weight * rate, 1.0) / draw(page, head), weight)


@triton.jit
def doubts(scores: tl.tensor, pages: tl.tensor, real: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """[G, 1], from the start of each head's page scores. A head with a NaN has the least."""
    origin = tl.load(scores, real, 0.0)  # offsets are small, so their squares keep their digits
    sums, squares = tl.zeros_like(origin), tl.zeros_like(origin)
    for start in range(0, PROBES, BLOCK):
        probe = start + tl.arange(0, BLOCK)[None, :]
        offset = tl.load(scores + probe * pages // PROBES, real, 0.0) - origin
        sums += tl.sum(offset, 1, keep_dims=True) * (1 / PROBES)
        squares += tl.sum(offset * offset, 1, keep_dims=True) * (1 / PROBES)
    ratio = (squares - sums * sums) * (1 / CALM_SPREAD / CALM_SPREAD)
    doubt = (ratio * ratio) * (ratio * ratio)
    return tl.where(doubt > 1, tl.minimum(doubt, MAX_DOUBT), 1.0)


@triton.jit
def boost(
    boosts: tl.tensor,
    count: tl.tensor,
    rate: tl.tensor,
    left_out: tl.tensor,
    cut: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Replaces the chosen pages' weights by log2 of what raises them to one level, at which they
    make up for the weight left out."""
    level = cut
    for _ in range(LEVEL_STEPS):
        start, shared, shares = 0, left_out, 0.0
        while start < count:
            index = start + tl.arange(0, BLOCK)
            weight = tl.load(boosts + index, index < count, float("inf"))
            emphasis = tl.maximum(weight * rate, 1.0)
            light = weight * emphasis <= level
            held, parts = both_sums(tl.where(light, weight, 0), tl.where(light, 1 / emphasis, 0))
            shared, shares = shared + held, shares + parts
            start += BLOCK
        level = shared / tl.where(shares > 0, shares, 1.0)
    first = 0
    while first < count:
        at = first + tl.arange(0, BLOCK)
        own = tl.load(boosts + at, at < count, 1.0)
        factor = level / tl.maximum(own * tl.maximum(own * rate, 1.0), 1e-30)
        tl.debug_barrier()
        tl.store(boosts + at, tl.log2(tl.minimum(tl.maximum(factor, 1.0), MAX_FACTOR)), at < count)
        first += BLOCK
